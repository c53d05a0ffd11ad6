"""Score predicted against true shifts: by condition, by kind of condition, and overall."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from vae_eval.data.labels import Labels
from vae_eval.evaluate.context import Context
from vae_eval.evaluate.perturbation.doubles import score_doubles
from vae_eval.evaluate.perturbation.jackknife import Jackknife
from vae_eval.evaluate.perturbation.predictions import Predictions
from vae_eval.evaluate.perturbation.screen import Screen
from vae_eval.evaluate.perturbation.skill import FEWEST_CONDITIONS, Contest, Skills, mean_of, training_shifts
from vae_eval.metrics import shifts as metrics
from vae_eval.metrics.response_baselines import LEAST_SIGNAL, fit_baselines
from vae_eval.results import Result

MEANS = ("r2", "pearson", "top_de_overlap", "top_de_jaccard", "discrimination")

_SHUFFLES = 999
_FEWEST_GENES = 10
_STORED_VALUES = 2**19
_FEWEST_STORED = 60
_WHY_UNDEFINED = {
    "r2": "The true shifts are the same in every gene.",
    "pearson": "The predicted or the true shifts are the same in every gene, so they have no correlation.",
    "top_de_overlap": "No single gene responds significantly.",
    "top_de_jaccard": "No single gene responds significantly.",
    "discrimination": "Discrimination needs at least two conditions to tell apart.",
}


@dataclass(frozen=True)
class Scorer:
    """Both sides of a screen, and for each condition the genes that count and those that respond."""

    context: Context
    screen: Screen
    predictions: Predictions
    scored: np.ndarray
    significant: np.ndarray | None
    n_top: int

    def by_condition(self, rows: np.ndarray, predicted: np.ndarray) -> tuple[pd.DataFrame, np.ndarray]:
        """Return the scores that concern one condition at a time, and the mask of the true top genes."""
        true, scored = self.screen.true[rows].astype(np.float64), self.scored[rows]
        predicted = predicted.astype(np.float64)
        significant = None if self.significant is None else self.significant[rows]
        top = metrics.top_de(true, predicted, n_top=self.n_top, significant=significant, scored=scored)
        columns = {
            "r2": metrics.shift_r2(true, predicted, scored=scored),
            "pearson": metrics.shift_pearson(true, predicted, scored=scored),
            "top_de_overlap": top.overlap,
            "top_de_jaccard": top.jaccard,
        }
        return pd.DataFrame(columns, rows), top.true

    def common(self, rows: np.ndarray) -> np.ndarray:
        """Mask the genes on which conditions are compared with each other: those that none of them targets."""
        common = self.scored[rows].all(axis=0)
        return common if common.sum() >= _FEWEST_GENES else self.scored[rows]

    def pairings(self, rows: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        """Compare every prediction with every truth."""
        return metrics.pairings(self.screen.true[rows], predicted, scored=self.common(rows))

    def p_value(self, pairings: np.ndarray) -> float:
        """Test discrimination by permutation, given enough conditions."""
        if len(pairings) < FEWEST_CONDITIONS:
            return np.nan
        return metrics.pairing_p_value(pairings, _SHUFFLES, self.context.rng("pairings"))

    def ceilings(self, rows: np.ndarray) -> pd.DataFrame:
        """Return the R², Pearson and squared error that a noise-free prediction can expect."""
        cells, scored, error = self.screen.cells, self.scored[rows], np.full(len(rows), np.nan)
        if cells is not None:
            noise = cells.noise[rows] + cells.noise[cells.half[self.screen.design.conditions.groups[rows]]]
            error = np.einsum("ij,ij->i", noise, scored).astype(np.float64)
        r2 = 1 - error / metrics.spread(self.screen.true[rows] * scored, np.maximum(scored.sum(axis=1), 1))
        columns = {"ceiling_r2": r2, "ceiling_pearson": np.sqrt(np.maximum(r2, 0)), "ceiling_error": error}
        return pd.DataFrame(columns, rows)

    def record_means(self, result: Result, table: pd.DataFrame, prefix: str = "") -> None:
        """Record the mean of each score over the conditions of a table."""
        for name in MEANS:
            values = counted(table[prefix + name] if prefix + name in table else table[name], name)
            better: Any = None if prefix else "higher"
            result.record(prefix + name, mean_of(self.context, values), better, or_else=_WHY_UNDEFINED[name])

    def per_gene(self, rows: np.ndarray, top: np.ndarray, baseline: np.ndarray) -> pd.DataFrame:
        """Tabulate the shifts. In a large screen each condition keeps its largest and an even sample of the rest."""
        true, predicted, kept = self.screen.true[rows], self.predictions.shifts[rows], self.scored[rows]
        allowed, n_genes = max(_FEWEST_STORED, _STORED_VALUES // len(rows)), true.shape[1]
        if allowed < n_genes:
            ranks = np.r_[: allowed // 2, np.linspace(allowed // 2, n_genes - 1, allowed // 2).astype(int)]
            sampled = top.copy()
            np.put_along_axis(
                sampled, np.argsort(-np.maximum(abs(true), abs(predicted)), axis=1)[:, ranks], True, axis=1
            )
            kept = kept & sampled
        places, genes = np.nonzero(kept)
        index = self.screen.design.index[rows]
        columns: dict[str, Any] = {name: pd.Categorical(index.get_level_values(name))[places] for name in index.names}
        columns["gene"] = pd.Categorical(self.screen.design.genes.astype(object))[genes]
        return pd.DataFrame(
            {
                **columns,
                "true": true[kept],
                "predicted": predicted[kept],
                "baseline": baseline[kept],
                "top_de": top[kept],
            }
        )


def counted(values: pd.Series, name: str) -> np.ndarray:
    """Prepare scores for a mean. A flat prediction among others counts as no correlation: dropping it would flatter."""
    return (values.fillna(0) if name == "pearson" and values.notna().any() else values).to_numpy()


def score_held_out(
    scorer: Scorer, table: pd.DataFrame, rows: np.ndarray, seen: np.ndarray, replicates: Labels | None, result: Result
) -> tuple[pd.DataFrame, np.ndarray]:
    """Record all that rests on the deciding `rows`. Returns their further columns, and the best baseline's shifts."""
    context, predicted, kinds = scorer.context, scorer.predictions.shifts[rows], table["kind"].to_numpy()[rows]
    training = training_shifts(scorer.screen, seen, scorer.predictions.genes)
    baselines, shrinkage = fit_baselines(training, scorer.screen.design.conditions[rows])
    contest = Contest(scorer.screen, seen, training, rows, predicted, baselines, scorer.scored[rows])
    cells = scorer.screen.cells
    jackknife = None if cells is None else Jackknife(context, cells, contest.weighty, rows, replicates)
    skills, names = Skills(context, contest, kinds, jackknife), np.array(list(contest.baselines), object)
    baseline = np.zeros_like(predicted)
    for place in np.unique(skills.best):
        baseline[skills.best == place] = contest.baselines[names[place]].shifts[skills.best == place]

    pairings = scorer.pairings(rows, predicted)
    beside = scorer.by_condition(rows, baseline)[0].assign(discrimination=scorer.pairings(rows, baseline).diagonal())
    further = beside.add_prefix("baseline_").assign(
        discrimination=pairings.diagonal(),
        baseline=names[skills.best],
        error=contest.errors[:, 0],
        baseline_error=contest.errors[np.arange(len(rows)), 1 + skills.best],
    )
    own = table.loc[rows].join(further)
    scorer.record_means(result, own)
    scorer.record_means(result, own, "baseline_")
    few = f"Testing discrimination takes {FEWEST_CONDITIONS} held-out conditions with an effect, not {len(rows)}."
    result.record("discrimination_p", scorer.p_value(pairings), or_else=few)
    result.record("chance_discrimination", 0.5)
    result.record("variety", _variety(scorer, rows), or_else="Variety needs true shifts that differ beyond noise.")

    everything = np.ones(len(rows), bool)
    result.record("skill", skills.over(everything), "higher")
    no_cells = (
        "The ceiling needs cells, and these data are shifts. Nor can a baseline's own noise be taken off its error."
    )
    result.record("ceiling_skill", skills.with_errors(own["ceiling_error"].to_numpy(), everything), or_else=no_cells)
    for name in ("ceiling_r2", "ceiling_pearson"):
        result.record(name, mean_of(context, own[name].to_numpy()), or_else=no_cells)
    resamples = "conditions" if len(rows) >= FEWEST_CONDITIONS else jackknife and jackknife.unit
    result.params |= {"resampled": resamples, "shrinkage": shrinkage if "shrunk_additive" in names else None}
    result.tables["by_kind"] = _by_kind(scorer, own, skills)
    result.tables["baselines"] = _baselines(contest)
    score_doubles(skills, scorer.predictions, result)
    return further, baseline


def _by_kind(scorer: Scorer, own: pd.DataFrame, skills: Skills) -> pd.DataFrame:
    """Judge each kind of held-out condition by itself."""
    summaries = {}
    for kind in np.unique(skills.kinds):
        chosen = skills.kinds == kind
        rows = own.index.to_numpy()[chosen]
        skill, low, high = skills.over(chosen)
        pairings = scorer.pairings(rows, scorer.predictions.shifts[rows])
        summaries[kind] = {
            "n": len(rows),
            **{name: mean_of(scorer.context, counted(own.loc[rows, name], name)).value for name in MEANS},
            "discrimination": pairings.diagonal().mean(),
            "discrimination_p": scorer.p_value(pairings),
            "baseline": own["baseline"][rows[0]],
            "skill": skill,
            "skill_low": low,
            "skill_high": high,
            "ceiling_skill": skills.with_errors(own["ceiling_error"].to_numpy(), chosen),
        }
    return pd.DataFrame.from_dict(summaries, orient="index").rename_axis("kind")


def _baselines(contest: Contest) -> pd.DataFrame:
    """Tabulate every baseline: its scores as it was measured, and the error that skill rests on."""
    true, summaries = contest.screen.true[contest.rows].astype(np.float64), {}
    for (name, baseline), error in zip(contest.baselines.items(), contest.errors[:, 1:].sum(axis=0), strict=True):
        shifts = baseline.shifts.astype(np.float64)
        pearson = pd.Series(metrics.shift_pearson(true, shifts, scored=contest.scored)).dropna()
        r2 = pd.Series(metrics.shift_r2(true, shifts, scored=contest.scored)).mean()
        summaries[name] = {"error": error, "r2": r2, "pearson": pearson.mean(), "median_pearson": pearson.median()}
    return pd.DataFrame.from_dict(summaries, orient="index").rename_axis("baseline")


def _variety(scorer: Scorer, rows: np.ndarray) -> float:
    """Return how much predictions differ between conditions, as a share of how much the truths do, noise aside."""
    cells, common, kept = scorer.screen.cells, scorer.common(rows), 1 - 1 / len(rows)
    true, predicted = (
        len(rows) * (side[rows] * common).var(axis=0, dtype=np.float64).sum()
        for side in (scorer.screen.true, scorer.predictions.shifts)
    )
    noise = 0.0
    if cells is not None:
        # Controls add to the differences between groups, and cancel within one.
        groups = scorer.screen.design.conditions.groups[rows]
        elsewhere = 1 - np.bincount(groups)[groups, None] / len(rows)
        noise = ((kept * cells.noise[rows] + elsewhere * cells.noise[cells.half[groups]]) * common).sum()
    if not kept or true - noise <= LEAST_SIGNAL * true:
        return np.nan
    return max(predicted - kept * scorer.predictions.noise[rows].sum(), 0) / (true - noise)
