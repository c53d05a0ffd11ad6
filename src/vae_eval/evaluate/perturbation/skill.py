"""Skill: the share of the best baseline's squared error that the model removes, and how sure that is."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from vae_eval.data.labels import Labels
from vae_eval.evaluate.context import Context
from vae_eval.evaluate.perturbation.screen import Screen, on_log_scale
from vae_eval.metrics import intervals
from vae_eval.metrics.response_baselines import Baseline, TrainingShifts, fit_baselines
from vae_eval.metrics.shifts import squares
from vae_eval.results import Estimate

FEWEST_CONDITIONS = 10

_FOLDS = 10
_WEIGHTY = 0.1
_ROUNDING = 1e-6  # of the true shifts' sum of squares: smaller errors are all alike
_MODEL, _CEILING, _NO_CHANGE = 0, 1, 2


class Contest:
    """The model against the baselines, on some held-out conditions.

    Baselines start from all controls, as a model that was trained on them does. Where cells are at hand their
    errors are those that they would have without noise of their own, so that a cleaner copy of one gains nothing.

    Attributes
    ----------
    errors
        Squared errors, conditions × (the model, the ceiling, then each baseline).
    """

    def __init__(
        self, screen: Screen, seen: np.ndarray, rows: np.ndarray, predicted: np.ndarray, scored: np.ndarray
    ) -> None:
        self.screen, self.seen, self.rows, self.scored = screen, seen, rows, scored
        conditions, cells = screen.design.conditions, screen.cells
        if cells is None:
            zeros = np.zeros((len(seen), screen.true.shape[1]), np.float32)
            self.training = TrainingShifts(conditions[seen], screen.true[seen], zeros, np.zeros(screen.design.n_groups))
        else:
            shifts = cells.profiles[seen] - cells.profiles[cells.whole[conditions.groups[seen]]]
            self.training = TrainingShifts(
                conditions[seen], shifts, cells.noise[seen], cells.noise[cells.whole].sum(axis=1)
            )
        self.baselines, self.shrinkage = fit_baselines(self.training, conditions[rows])
        self._residuals = [
            (screen.true[rows] - guess) * scored for guess in (predicted, *(b.shifts for b in self.baselines.values()))
        ]
        self.errors = self._errors(self._residuals, None if cells is None else cells.noise)

    def own_noise(self, baseline: Baseline, noise: np.ndarray | None = None) -> np.ndarray:
        """Return the part of a baseline's squared error that is due to noise in the training cells.

        Sharing controls with the truth may lower the error instead; that gain is left to the baseline.
        """
        cells = self.screen.cells
        if cells is None:
            return np.zeros(len(self.rows))
        noise = cells.noise.sum(axis=1) if noise is None else noise
        groups, by_group = self.screen.design.conditions.groups[self.rows], self._by_group(baseline)
        controls = (
            by_group**2 @ noise[cells.whole] - 2 * by_group[np.arange(len(groups)), groups] * noise[cells.whole[groups]]
        )
        return baseline.weights**2 @ noise[self.seen] + np.maximum(controls, 0) + baseline.further_noise

    def left_out(self, folds: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the errors without each fold of cells, the baselines' weights staying as they were fitted."""
        cells = self.screen.cells
        assert cells is not None
        changed = np.union1d(cells.codes[(folds >= 0) & (cells.codes >= 0)], [cells.half, cells.whole])
        before, influences = cells.sums[changed], [table[:, changed] for table in self._influences]
        for fold in np.unique(folds[folds >= 0]):
            rest = before - cells.summed(np.where(folds == fold, cells.codes, -1), changed)
            profiles, variances = on_log_scale(rest.rates(), rest.variances())
            left = (rest.sizes > 1)[:, None]  # a row that would vanish stays whole
            change = (profiles - cells.profiles[changed]) * left
            noise = cells.noise.copy()
            noise[changed] = np.where(left, variances, noise[changed])
            moved = [
                residual + table @ change * self.scored
                for residual, table in zip(self._residuals, influences, strict=True)
            ]
            yield self._errors(moved, noise)

    @functools.cached_property
    def _influences(self) -> list[np.ndarray]:
        """For the model and each baseline, the weight of every row of the cells' sums in its residuals."""
        cells, places = self.screen.cells, np.arange(len(self.rows))
        assert cells is not None
        truth = np.zeros((len(self.rows), len(cells.profiles)), np.float32)
        truth[places, self.rows], truth[places, cells.half[self.screen.design.conditions.groups[self.rows]]] = 1, -1
        tables = [truth]
        for baseline in self.baselines.values():
            tables.append(truth.copy())
            tables[-1][:, self.seen], tables[-1][:, cells.whole] = -baseline.weights, self._by_group(baseline)
        return tables

    def _by_group(self, baseline: Baseline) -> np.ndarray:
        return baseline.weights @ np.eye(self.screen.design.n_groups, dtype=np.float32)[self.training.conditions.groups]

    def _errors(self, residuals: list[np.ndarray], noise: np.ndarray | None) -> np.ndarray:
        errors = np.column_stack([squares(residuals[0]), np.full(len(self.rows), np.nan), *map(squares, residuals[1:])])
        if (cells := self.screen.cells) is not None and noise is not None:
            controls = cells.half[self.screen.design.conditions.groups[self.rows]]
            errors[:, _CEILING] = np.einsum("ij,ij->i", noise[self.rows] + noise[controls], self.scored)
            totals = noise.sum(axis=1)
            errors[:, _NO_CHANGE:] -= np.column_stack([self.own_noise(b, totals) for b in self.baselines.values()])
        return errors


@dataclass(frozen=True)
class Skills:
    """The errors of a contest, the kind of each condition, and the errors with folds of cells left out."""

    contest: Contest
    kinds: np.ndarray
    context: Context
    replicates: Labels | None

    @functools.cached_property
    def best(self) -> np.ndarray:
        """For each condition, the place of the baseline that does best on its kind."""
        errors, best = self.contest.errors[:, _NO_CHANGE:], np.zeros(len(self.kinds), int)
        for kind in np.unique(self.kinds):
            best[self.kinds == kind] = errors[self.kinds == kind].sum(axis=0).argmin()
        return best

    @property
    def by_condition(self) -> dict[str, np.ndarray]:
        """The squared errors of the model, the best baseline and the ceiling."""
        errors = self.contest.errors
        baseline = errors[np.arange(len(errors)), _NO_CHANGE + self.best]
        return {"error": errors[:, _MODEL], "baseline_error": baseline, "ceiling_error": errors[:, _CEILING]}

    @property
    def unit(self) -> str:
        """What is resampled where the conditions are too few: replicates if the held-out cells span several."""
        held_out = np.isin(self.contest.screen.design.codes, self.contest.rows)
        return "cells" if self.replicates is None or len(self.replicates.take(held_out).names) < 2 else "replicates"

    def over(self, chosen: np.ndarray) -> tuple[Estimate, float]:
        """Return the skill on the masked conditions, and the ceiling's.

        With enough conditions these are resampled, and the interval is widened for the cells that they
        share. With few, cells or replicates are left out in turn. Without cells there is then no interval.
        """
        errors, once = self.contest.errors, chosen[None].astype(float)
        value, ceiling = (float(self._skill(errors, once, column)[0]) for column in (_MODEL, _CEILING))
        if chosen.sum() < FEWEST_CONDITIONS:
            if self.contest.screen.cells is None:
                return Estimate(value), ceiling
            found = self._jackknife(value, self._without_cells, once)
            return found._replace(high=min(found.high, 1.0)), ceiling
        counts = np.zeros((self.context.preset.resamples, len(chosen)))
        counts[:, chosen] = resampled(self.context, int(chosen.sum()))
        _, low, high = intervals.of_draws(value, self._skill(errors, counts, _MODEL))
        reach = 0.0 if self.contest.screen.cells is None else self._jackknife(0.0, self._without_shared, once).high
        return Estimate(
            value, value - math.hypot(value - low, reach), min(value + math.hypot(high - value, reach), 1.0)
        ), ceiling

    def _skill(self, errors: np.ndarray, counts: np.ndarray, column: int) -> np.ndarray:
        """Compute the skill for each row of `counts`, choosing the best baseline anew for each kind."""
        kinds = [self.kinds == kind for kind in np.unique(self.kinds)]
        best = sum(np.maximum((counts[:, kind] @ errors[kind, _NO_CHANGE:]).min(axis=1), 0) for kind in kinds)
        rounding = _ROUNDING * counts @ errors[:, _NO_CHANGE]
        return 1 - (counts @ errors[:, column] + rounding) / (best + rounding)

    def _jackknife(self, value: float, left_out: list[np.ndarray], once: np.ndarray) -> Estimate:
        return intervals.of_jackknife(value, np.concatenate([self._skill(errors, once, _MODEL) for errors in left_out]))

    @functools.cached_property
    def _without_shared(self) -> list[np.ndarray]:
        """Leave out the cells whose noise many conditions share: controls, and the singles of the doubles."""
        contest, design = self.contest, self.contest.screen.design
        weights = np.max([baseline.weights.max(axis=0, initial=0) for baseline in contest.baselines.values()], axis=0)
        shared = np.isin(design.codes, contest.seen[weights >= _WEIGHTY]) | (design.control_groups >= 0)
        return list(contest.left_out(self._folds(np.flatnonzero(shared))))

    @functools.cached_property
    def _without_cells(self) -> list[np.ndarray]:
        if self.replicates is not None and self.unit == "replicates":
            return list(self.contest.left_out(self.replicates.codes))
        return list(self.contest.left_out(self._folds(np.arange(self.context.data.n_obs))))

    def _folds(self, rows: np.ndarray) -> np.ndarray:
        """Deal these cells into folds, evenly within each condition."""
        cells = self.contest.screen.cells
        assert cells is not None
        rows = self.context.sample(rows, len(rows), "folds")
        rows = rows[np.argsort(cells.codes[rows], kind="stable")]
        folds = np.full(len(cells.codes), -1)
        folds[rows] = (np.arange(len(rows)) - np.searchsorted(cells.codes[rows], cells.codes[rows])) % _FOLDS
        return folds


def resampled(context: Context, n: int) -> np.ndarray:
    """Return how often each of `n` conditions is drawn in each bootstrap sample."""

    def draw() -> np.ndarray:
        n_draws = context.preset.resamples
        picks = context.rng("conditions").integers(n, size=(n_draws, n)) + n * np.arange(n_draws)[:, None]
        return np.bincount(picks.ravel(), minlength=n_draws * n).reshape(n_draws, n).astype(np.float64)

    return context.once(("resampled conditions", n), draw)


def mean_of(context: Context, values: np.ndarray) -> Estimate:
    """Average over the conditions where a score is defined, with a bootstrap interval if there are enough of them."""
    values = values[~np.isnan(values)]
    if len(values) < FEWEST_CONDITIONS:
        return Estimate(values.mean() if len(values) else math.nan)
    return intervals.of_draws(values.mean(), resampled(context, len(values)) @ values / len(values))
