"""All that rests on the held-out conditions that decide: baselines, skill, and the scores beside their references."""

import functools
from dataclasses import dataclass

import numpy as np
import pandas as pd

from vae_eval.data.labels import Labels
from vae_eval.evaluate.perturbation.cells import CellSpace
from vae_eval.evaluate.perturbation.errors import BaselineErrors, Fitted
from vae_eval.evaluate.perturbation.scores import FURTHER, MEANS, FurtherScorer, Scorer, Side
from vae_eval.evaluate.perturbation.skill import FEWEST_CONDITIONS, Draws, Skills, mean_of
from vae_eval.evaluate.setup.setup import Setup
from vae_eval.results import Result

PAPER = (*FURTHER, "energy_distance")
NO_CELLS = "This needs cells, and these data are shifts."

_FLAT = "The predicted or the true shifts are the same in every gene, so they have no correlation."
_NO_GENES = "No single gene responds significantly."
_WHY_UNDEFINED = {
    "r2": "The true shifts are the same in every gene.",
    "pearson": _FLAT,
    "top_de_overlap": _NO_GENES,
    "top_de_jaccard": _NO_GENES,
    "discrimination": "Discrimination needs at least two conditions to tell apart.",
    "centred_pearson": "This needs training perturbations, and a prediction that differs from their mean.",
    "weighted_mse": "No gene tells the held-out conditions from the other perturbed cells.",
    "weighted_r2": "No gene tells the held-out conditions from the other perturbed cells.",
    "expression_r2": "The predicted or the true profiles are the same in every gene.",
    "top_expression_r2": "Fewer than three genes respond significantly.",
    "energy_distance": "The energy distance needs predicted cells that vary, and these predictions are shifts.",
}


@dataclass(frozen=True)
class HeldOut:
    """The model and the baselines on the deciding conditions, of which `kinds` and `folds` have one value each."""

    scorer: Scorer
    errors: BaselineErrors
    fitted: Fitted
    kinds: np.ndarray
    folds: np.ndarray
    replicates: Labels | None

    @property
    def everything(self) -> np.ndarray:
        """A mask of all the conditions."""
        return np.ones(len(self.kinds), bool)

    @functools.cached_property
    def skills(self) -> Skills:
        """Skill, with a best baseline for each kind of condition in each fold."""
        strata = pd.factorize(self.kinds)[0] * (self.folds.max() + 1) + self.folds
        return Skills(self.scorer.setup, self.errors, strata, self.replicates)

    @functools.cached_property
    def skill(self) -> Draws:
        """The skill on all the conditions."""
        return self.skills.over(self.everything)

    @functools.cached_property
    def model(self) -> Side:
        """The model's side."""
        rows, predicted = self.errors.rows, self.errors.predictions
        shared = np.full(len(rows), self.errors.noise.shared)
        return Side(rows, predicted.shifts[rows], self.skills.granted, shared, predicted.origins)

    @functools.cached_property
    def best(self) -> Side:
        """The side of the best baseline of each condition."""
        return self.baseline(self.skills.best)

    def baseline(self, places: np.ndarray | int) -> Side:
        """Return the side of the baseline in this place, or of that in each condition's place."""
        rows, baselines = self.errors.rows, list(self.errors.baselines.values())
        places, each = np.broadcast_to(places, len(rows)), np.arange(len(rows))
        shifts = baselines[places[0]].shifts
        if len(set(places)) > 1:
            shifts = np.array([baselines[place].shifts[row] for row, place in enumerate(places)])
        groups = self.errors.screen.design.conditions.groups[rows]
        noise = self.errors.terms.baseline_noise[places, each]
        return Side(rows, shifts, noise, self.errors.controls_subtracted[places, each, groups])

    @functools.cached_property
    def cells(self) -> CellSpace | None:
        """Samples of the cells, if there are any."""
        screen = self.errors.screen
        if screen.bulks is None:
            return None
        return CellSpace.of(self.scorer.setup, screen, self.errors.predictions, self.errors.rows)

    @functools.cached_property
    def further(self) -> FurtherScorer:
        """The scorer of the scores that papers report."""
        names = list(self.errors.baselines)
        mean = self.baseline(names.index("mean") if "mean" in names else 0)
        return FurtherScorer(self.errors.screen, self.scorer.effects, mean)

    def scores(self, side: Side | None, basic: pd.DataFrame | None = None) -> pd.DataFrame:
        """Return every score of each condition for a side, or the ceilings for `None`. `basic` ones may be at hand."""
        table = self.further.by_condition(side).assign(energy_distance=np.nan)
        if "mean" not in self.errors.baselines:
            table["centred_pearson"] = np.nan
        if (cells := self.cells) is not None and side is not self.model:
            table["energy_distance"] = cells.energy(None if side is None else cells.moved_controls(side.shifts))
        elif cells is not None and cells.predicted is not None:
            table["energy_distance"] = cells.energy(cells.predicted)
        if side is None:
            return table
        if basic is None:
            basic = self.scorer.by_condition(side)[0].assign(discrimination=self.scorer.discrimination(side)[0])
        return pd.concat([basic, table], axis=1)

    def record(self, per_condition: pd.DataFrame, result: Result) -> pd.DataFrame:
        """Record the scores and tables, given the deciding rows of the table of conditions. Returns its new columns."""
        setup, terms, skills = self.scorer.setup, self.errors.terms, self.skills
        discrimination, p_value = self.scorer.discrimination(self.model, test=True)
        copying = self.further.by_condition(self.baseline(0))[["expression_r2", "top_expression_r2"]]
        comparison = {
            "discrimination": discrimination,
            "fold": self.folds,
            "baseline": np.array(list(self.errors.baselines), object)[skills.best],
            "error": terms.model - skills.granted,
            "baseline_error": terms.baselines[skills.best, np.arange(len(self.kinds))],
        }
        parts = [self.scores(self.best).add_prefix("baseline_"), self.scores(None).add_prefix("ceiling_")]
        added = self.scores(self.model, pd.DataFrame(comparison, self.errors.rows))
        added = pd.concat([added, *parts, copying.add_prefix("control_")], axis=1)
        table = pd.concat([per_condition, added], axis=1)

        def why(name: str) -> str:
            return NO_CELLS if self.cells is None and name in PAPER[1:] else _WHY_UNDEFINED[name]

        for prefix in ("", "baseline_", "ceiling_", "control_"):
            for name in (name for name in (*MEANS, *PAPER) if prefix + name in table):
                reason = NO_CELLS if self.cells is None and prefix == "ceiling_" else why(name)
                result.record(prefix + name, mean_of(setup, counted(table[prefix + name], name)), or_else=reason)
        n = len(self.kinds)
        few = f"Testing discrimination takes {FEWEST_CONDITIONS} held-out conditions with an effect, not {n}."
        result.record("discrimination_p", p_value, or_else=few)
        variety = self.scorer.variety(self.model, self.errors.noise.of_cells[self.errors.rows])
        result.record("variety", variety, or_else="Variety needs true shifts that differ beyond noise.")
        result.record("skill", self.skill.estimate)
        result.record("ceiling_skill", skills.ceiling(self.everything), or_else=NO_CELLS)
        result.params["resampled"] = (
            "conditions" if n >= FEWEST_CONDITIONS else skills.jackknife and skills.jackknife.unit
        )
        result.params["shrinkage"] = self.fitted.shrinkage if "shrunk_additive" in self.errors.baselines else None
        result.params["unmeasured_noise"] = bool(
            (terms.possible - terms.credit).sum() > 0.1 * abs(table["baseline_error"].sum())
        )
        result.tables["by_kind"] = self._by_kind(table, p_value)
        result.tables["baselines"] = self._baselines()
        if self.cells is not None and self.cells.predicted is not None and self.cells.loadings.size:
            result.tables["cells"] = self.cells.view(np.argsort(-table["r2"].to_numpy(), kind="stable"))
        return added

    def _by_kind(self, table: pd.DataFrame, overall_p: float) -> pd.DataFrame:
        """Judge each kind of held-out condition by itself."""
        summaries = {}
        for kind in np.unique(self.kinds):
            chosen = self.kinds == kind
            skill = self.skill if chosen.all() else self.skills.over(chosen)
            discrimination, p_value = table["discrimination"].to_numpy(), overall_p
            if not chosen.all():
                discrimination, p_value = self.scorer.discrimination(self.model[chosen], test=True)
            summaries[kind] = {
                "n": chosen.sum(),
                **{name: _mean(counted(table[name][chosen], name)) for name in MEANS},
                "discrimination": discrimination.mean(),
                "discrimination_p": p_value,
                "baseline": " or ".join(table["baseline"][chosen].value_counts().index),
                **dict(zip(("skill", "skill_low", "skill_high"), skill.estimate, strict=True)),
                "ceiling_skill": self.skills.ceiling(chosen),
                **{name: table[name][chosen].sum() for name in ("error", "baseline_error")},
            }
        return pd.DataFrame.from_dict(summaries, orient="index").rename_axis("kind")

    def _baselines(self) -> pd.DataFrame:
        """Tabulate every baseline's net error, R² and Pearson correlation."""
        summaries = {}
        for place, name in enumerate(self.errors.baselines):
            r2, pearson = self.scorer.fits(self.baseline(place)).T
            defined = pearson[~np.isnan(pearson)]
            summaries[name] = {
                "error": self.errors.terms.baselines[place].sum(),
                "r2": _mean(r2),
                "pearson": _mean(counted(pd.Series(pearson), "pearson")),
                "median_pearson": np.median(defined) if len(defined) else np.nan,
            }
        return pd.DataFrame.from_dict(summaries, orient="index").rename_axis("baseline")


def record_seen(setup: Setup, table: pd.DataFrame, result: Result) -> None:
    """Record the mean scores of the training conditions."""
    for name in MEANS:
        result.record(f"seen_{name}", mean_of(setup, counted(table[name], name)), or_else=_WHY_UNDEFINED[name])


def counted(values: pd.Series, name: str) -> np.ndarray:
    """Prepare scores for a mean. A flat prediction among others counts as no correlation: dropping it would flatter."""
    scores = values.to_numpy(float)
    return np.nan_to_num(scores) if name in ("pearson", "centred_pearson") and not np.isnan(scores).all() else scores


def _mean(values: np.ndarray) -> float:
    return np.nan if np.isnan(values).all() else float(np.nanmean(values))
