"""Score predicted against true shifts: by condition, by kind of condition, and overall."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from vae_eval.data.labels import Labels
from vae_eval.evaluate.perturbation.doubles import score_doubles
from vae_eval.evaluate.perturbation.jackknife import Jackknife
from vae_eval.evaluate.perturbation.predictions import Predictions
from vae_eval.evaluate.perturbation.screen import Screen
from vae_eval.evaluate.perturbation.skill import FEWEST_CONDITIONS, BaselineErrors, Skills, mean_of, training_shifts
from vae_eval.evaluate.setup.setup import Setup
from vae_eval.evaluate.setup.streams import Stream
from vae_eval.metrics.perturbation import shifts as metrics
from vae_eval.metrics.perturbation.baselines import LEAST_SIGNAL, fit_baselines
from vae_eval.metrics.perturbation.blockwise import by_rows, column_totals, each_block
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
    """True and predicted shifts, with masks of each condition's scored and differentially expressed genes."""

    setup: Setup
    screen: Screen
    predictions: Predictions
    scored: np.ndarray
    significant: np.ndarray | None
    n_top: int

    def by_condition(self, rows: np.ndarray, predicted: np.ndarray | None = None) -> tuple[pd.DataFrame, np.ndarray]:
        """Return the scores that concern one condition at a time, and the mask of the true top genes.

        `predicted` has a row for each of `rows`, and is by default the model's.
        """
        tops = np.empty((len(rows), self.scored.shape[1]), bool)

        def block(some: slice) -> np.ndarray:
            part = rows[some]
            pair = self.screen.true[part], self.predictions.shifts[part] if predicted is None else predicted[some]
            significant = None if self.significant is None else self.significant[part]
            *overlaps, tops[some] = metrics.top_de(
                *pair, n_top=self.n_top, significant=significant, scored=self.scored[part]
            )
            fits = [score(*pair, scored=self.scored[part]) for score in (metrics.shift_r2, metrics.shift_pearson)]
            return np.column_stack([*fits, *overlaps])

        return pd.DataFrame(by_rows(block, *tops.shape), rows, MEANS[:4]), tops

    def common(self, rows: np.ndarray) -> np.ndarray:
        """Mask the genes on which conditions are compared with each other: those that none of them targets."""
        common = self.scored[rows].all(axis=0)
        return common if common.sum() >= _FEWEST_GENES else self.scored[rows]

    def discrimination(self, rows: np.ndarray, predicted: np.ndarray, test: bool = False) -> tuple[np.ndarray, float]:
        """Return each prediction's discrimination and, if asked and given enough conditions, a permutation p-value."""
        n_shuffles = _SHUFFLES * (test and len(rows) >= FEWEST_CONDITIONS)
        orders = metrics.permutations(len(rows), n_shuffles, self.setup.rng(Stream.PERMUTATION_TEST))
        scores = metrics.permuted_discrimination(
            self.screen.true, predicted, orders, scored=self.common(rows), rows=rows
        )
        return scores[0].copy(), metrics.permutation_p_value(scores) if n_shuffles else np.nan

    def ceilings(self, rows: np.ndarray) -> pd.DataFrame:
        """Return the R², Pearson and squared error that a noise-free prediction can expect."""
        cells, groups = self.screen.cells, self.screen.design.conditions.groups

        def block(some: slice) -> np.ndarray:
            part = rows[some]
            scored = self.scored[part]
            error = np.full(len(part), np.nan)
            if cells is not None:
                error[:] = np.einsum("ij,ij->i", cells.noise(part) + cells.control_noise[groups[part]], scored)
            r2 = 1 - error / metrics.centred_squares(self.screen.true[part] * scored, np.maximum(scored.sum(axis=1), 1))
            return np.column_stack([r2, np.sqrt(np.maximum(r2, 0)), error])

        columns = ["ceiling_r2", "ceiling_pearson", "ceiling_error"]
        return pd.DataFrame(by_rows(block, len(rows), self.scored.shape[1]), rows, columns)

    def record_means(self, result: Result, table: pd.DataFrame, prefix: str = "") -> None:
        """Record the mean of each score over the conditions of a table."""
        for name in MEANS:
            values = counted(table[prefix + name] if prefix + name in table else table[name], name)
            result.record(prefix + name, mean_of(self.setup, values), or_else=_WHY_UNDEFINED[name])

    def per_gene(self, rows: np.ndarray, top: np.ndarray, deciding: np.ndarray, baseline: np.ndarray) -> pd.DataFrame:
        """Tabulate the shifts. In a large screen each condition keeps its largest and an even sample of the rest.

        `top` has a row for each of `rows`, and `baseline` for each of those that are `deciding`.
        """
        true, predicted = self.screen.true, self.predictions.shifts
        n_genes = true.shape[1]
        allowed = max(_FEWEST_STORED, _STORED_VALUES // len(rows))
        ranks = np.r_[: allowed // 2, np.linspace(allowed // 2, n_genes - 1, allowed // 2).astype(int)]

        def kept(some: slice) -> np.ndarray:
            part = rows[some]
            sampled = top[some] | (allowed >= n_genes)
            if allowed < n_genes:
                order = np.argsort(-np.maximum(abs(true[part]), abs(predicted[part])), axis=1)
                np.put_along_axis(sampled, order[:, ranks], True, axis=1)
            return np.flatnonzero(sampled & self.scored[part]) + some.start * n_genes

        places, genes = np.divmod(np.concatenate(each_block(kept, len(rows), n_genes)), n_genes)
        in_baseline = pd.Index(deciding).get_indexer(rows)[places]
        of_baseline = np.full(len(places), np.nan, np.float32)
        of_baseline[in_baseline >= 0] = baseline[in_baseline[in_baseline >= 0], genes[in_baseline >= 0]]
        index = self.screen.design.index[rows]
        columns = {name: pd.Categorical(index.get_level_values(name))[places] for name in index.names}
        columns["gene"] = pd.Categorical(self.screen.design.genes.astype(object))[genes]
        shifts = {
            "true": true[rows[places], genes],
            "predicted": predicted[rows[places], genes],
            "baseline": of_baseline,
        }
        return pd.DataFrame({**columns, **shifts, "top_de": top[places, genes]})


def counted(values: pd.Series, name: str) -> np.ndarray:
    """Prepare scores for a mean. A flat prediction among others counts as no correlation: dropping it would flatter."""
    return (values.fillna(0) if name == "pearson" and values.notna().any() else values).to_numpy()


def score_held_out(
    scorer: Scorer, table: pd.DataFrame, rows: np.ndarray, seen: np.ndarray, replicates: Labels | None, result: Result
) -> tuple[pd.DataFrame, np.ndarray]:
    """Record all that rests on the deciding `rows`. Returns their added columns, and the best baseline's shifts."""
    setup = scorer.setup
    predicted = scorer.predictions.shifts[rows]
    training = training_shifts(scorer.screen, seen, scorer.predictions.genes)
    baselines, shrinkage = fit_baselines(training, scorer.screen.design.conditions[rows])
    losses = BaselineErrors(scorer.screen, seen, training, rows, predicted, baselines, scorer.scored[rows])
    cells = scorer.screen.cells
    jackknife = None if cells is None else Jackknife(setup, cells, losses.influential, rows, replicates)
    skills = Skills(setup, losses, table["kind"].to_numpy()[rows], jackknife)
    names = np.array(list(baselines), object)
    baseline = np.array([baselines[name].shifts[row] for row, name in enumerate(names[skills.best])])

    discrimination, p_value = scorer.discrimination(rows, predicted, test=True)
    of_baseline = scorer.by_condition(rows, baseline)[0].assign(discrimination=scorer.discrimination(rows, baseline)[0])
    added = of_baseline.add_prefix("baseline_").assign(
        discrimination=discrimination,
        baseline=names[skills.best],
        error=losses.errors[:, 0],
        baseline_error=losses.errors[np.arange(len(rows)), 1 + skills.best],
    )
    held_out = table.loc[rows].join(added)
    scorer.record_means(result, held_out)
    scorer.record_means(result, held_out, "baseline_")
    few = f"Testing discrimination takes {FEWEST_CONDITIONS} held-out conditions with an effect, not {len(rows)}."
    result.record("discrimination_p", p_value, or_else=few)
    result.record("chance_discrimination", 0.5)
    result.record("variety", _variety(scorer, rows), or_else="Variety needs true shifts that differ beyond noise.")

    everything = np.ones(len(rows), bool)
    result.record("skill", skills.over(everything))
    no_cells = "The ceiling needs cells, and these data are shifts. Nor can a baseline's noise be taken off its error."
    result.record(
        "ceiling_skill", skills.with_errors(held_out["ceiling_error"].to_numpy(), everything), or_else=no_cells
    )
    for name in ("ceiling_r2", "ceiling_pearson"):
        result.record(name, mean_of(setup, held_out[name].to_numpy()), or_else=no_cells)
    resamples = "conditions" if len(rows) >= FEWEST_CONDITIONS else jackknife and jackknife.unit
    result.params |= {"resampled": resamples, "shrinkage": shrinkage if "shrunk_additive" in names else None}
    result.tables["by_kind"] = _by_kind(scorer, held_out, skills, p_value)
    result.tables["baselines"] = _baselines(losses)
    score_doubles(skills, scorer.predictions, result)
    return added, baseline


def _by_kind(scorer: Scorer, held_out: pd.DataFrame, skills: Skills, overall_p: float) -> pd.DataFrame:
    """Judge each kind of held-out condition by itself."""
    summaries = {}
    for kind in np.unique(skills.kinds):
        chosen = skills.kinds == kind
        rows = held_out.index.to_numpy()[chosen]
        skill, low, high = skills.over(chosen)
        discrimination, p_value = held_out["discrimination"].to_numpy(), overall_p
        if not chosen.all():
            discrimination, p_value = scorer.discrimination(rows, scorer.predictions.shifts[rows], test=True)
        summaries[kind] = {
            "n": len(rows),
            **{name: mean_of(scorer.setup, counted(held_out.loc[rows, name], name)).value for name in MEANS},
            "discrimination": discrimination.mean(),
            "discrimination_p": p_value,
            "baseline": held_out["baseline"][rows[0]],
            "skill": skill,
            "skill_low": low,
            "skill_high": high,
            "ceiling_skill": skills.with_errors(held_out["ceiling_error"].to_numpy(), chosen),
        }
    return pd.DataFrame.from_dict(summaries, orient="index").rename_axis("kind")


def _baselines(losses: BaselineErrors) -> pd.DataFrame:
    """Tabulate every baseline: its scores as it was measured, and the error that skill rests on."""
    true = losses.screen.true[losses.rows]
    summaries = {}
    for (name, baseline), error in zip(losses.baselines.items(), losses.errors[:, 1:].sum(axis=0), strict=True):
        r2 = pd.Series(metrics.shift_r2(true, baseline.shifts, scored=losses.scored))
        pearson = pd.Series(metrics.shift_pearson(true, baseline.shifts, scored=losses.scored)).dropna()
        summaries[name] = {
            "error": error,
            "r2": r2.mean(),
            "pearson": pearson.mean(),
            "median_pearson": pearson.median(),
        }
    return pd.DataFrame.from_dict(summaries, orient="index").rename_axis("baseline")


def _variety(scorer: Scorer, rows: np.ndarray) -> float:
    """Return how much predictions differ between conditions, as a share of how much the truths do, noise aside."""
    size = (len(rows), scorer.scored.shape[1])
    mask = np.broadcast_to(scorer.common(rows), size)
    kept = 1 - 1 / len(rows)  # the share of independent noise that remains after centring

    def scatter(table: np.ndarray) -> float:
        mean = column_totals(lambda some: table[rows[some]] * mask[some], *size) / len(rows)
        return by_rows(lambda some: metrics.squares(table[rows[some]] * mask[some] - mean), *size).sum()

    true, predicted = scatter(scorer.screen.true), scatter(scorer.predictions.shifts)
    noise = 0.0
    if (cells := scorer.screen.cells) is not None:
        groups = scorer.screen.design.conditions.groups[rows]

        def noises(some: slice) -> np.ndarray:
            both = cells.noise(rows[some]), cells.control_noise[groups[some]]
            return np.column_stack([(side * mask[some]).sum(axis=1, dtype=np.float64) for side in both])

        of_treated, of_controls = by_rows(noises, *size).T
        # Controls add to the differences between groups, and cancel within one.
        noise = kept * of_treated.sum() + (1 - np.bincount(groups)[groups] / len(rows)) @ of_controls
        if of_treated.any():  # predicted cells have about the same share of their noise in these genes as real ones
            predicted -= kept * scorer.predictions.noise[rows].sum() * of_treated.sum() / cells.total_noise[rows].sum()
    if not kept or true - noise <= LEAST_SIGNAL * true:
        return np.nan
    return max(predicted, 0) / (true - noise)
