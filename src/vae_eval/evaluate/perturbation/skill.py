"""Skill: the share of the best baseline's squared error that the model removes, and how sure that is."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from vae_eval.evaluate.context import Context
from vae_eval.evaluate.perturbation.jackknife import Jackknife, LeftOut
from vae_eval.evaluate.perturbation.screen import Cells, Screen
from vae_eval.metrics import intervals
from vae_eval.metrics.response_baselines import Baseline, TrainingShifts
from vae_eval.metrics.shifts import squares
from vae_eval.results import Estimate

FEWEST_CONDITIONS = 10

_WEIGHTY = 0.02
_ROUNDING = 1e-6  # of the true shifts' sum of squares: smaller errors are all alike


def training_shifts(screen: Screen, seen: np.ndarray, genes: np.ndarray) -> TrainingShifts:
    """Gather what the baselines are fitted on. They start from all controls, as a model trained on them does."""
    conditions, cells = screen.design.conditions[seen], screen.cells
    if cells is None:
        shifts = screen.true[seen]
        return TrainingShifts(conditions, shifts, np.zeros_like(shifts), np.zeros(screen.design.n_groups), genes)
    shifts = cells.profiles[seen] - cells.profiles[cells.whole[conditions.groups]]
    return TrainingShifts(conditions, shifts, cells.noise[seen], cells.noise[cells.whole].sum(axis=1), genes)


@dataclass(frozen=True)
class Contest:
    """The model against the baselines, on some held-out conditions.

    Where cells are at hand, a baseline's error is the one that it would have without noise of its own, so that a
    cleaner copy of it gains nothing.

    Attributes
    ----------
    seen, rows
        The places in the screen of the `training` conditions, and of the held-out ones.
    baselines
        By name, "no change" first.
    """

    screen: Screen
    seen: np.ndarray
    training: TrainingShifts
    rows: np.ndarray
    predicted: np.ndarray
    baselines: dict[str, Baseline]
    scored: np.ndarray

    @functools.cached_property
    def errors(self) -> np.ndarray:
        """Squared errors, conditions × (the model, then each baseline)."""
        errors, cells = np.column_stack([squares(residuals) for residuals in self._residuals]), self.screen.cells
        return errors if cells is None else errors - self._own_noise(cells, cells.noise.sum(axis=1))

    @property
    def weighty(self) -> np.ndarray:
        """The training conditions that weigh enough in some baseline for their noise to matter."""
        weights = [baseline.weights.max(axis=0, initial=0) for baseline in self.baselines.values()]
        return self.seen[np.max(weights, axis=0) >= _WEIGHTY]

    def errors_without(self, cells: Cells, left_out: LeftOut) -> np.ndarray:
        """Return the errors without each fold of cells, the baselines' weights staying as they were fitted."""
        places, groups = np.arange(len(self.rows)), self.screen.design.conditions.groups[self.rows]
        truth = np.zeros((len(self.rows), len(cells.profiles)), np.float32)
        truth[places, self.rows], truth[places, cells.half[groups]] = 1, -1
        influences = [truth[:, left_out.rows]]
        for baseline, by_group in zip(self.baselines.values(), self._by_group, strict=True):
            truth[:, self.seen], truth[:, cells.whole] = -baseline.weights, by_group
            influences.append(truth[:, left_out.rows])
        pairs, scored = list(zip(self._residuals, influences, strict=True)), self.scored.astype(np.float32)
        return np.array(
            [
                np.column_stack([squares(residuals + table @ change * scored) for residuals, table in pairs])
                - self._own_noise(cells, noise)
                for change, noise in zip(left_out.changes, left_out.noise, strict=True)
            ]
        )

    @functools.cached_property
    def _residuals(self) -> list[np.ndarray]:
        guesses = (self.predicted, *(baseline.shifts for baseline in self.baselines.values()))
        return [(self.screen.true[self.rows] - guess) * self.scored for guess in guesses]

    @functools.cached_property
    def _by_group(self) -> list[np.ndarray]:
        """For each baseline, how many times it subtracts each group's controls."""
        membership = np.eye(self.screen.design.n_groups, dtype=np.float32)[self.training.conditions.groups]
        return [baseline.weights @ membership for baseline in self.baselines.values()]

    def _own_noise(self, cells: Cells, noise: np.ndarray) -> np.ndarray:
        """Return the part of each error that is due to noise in the training cells; the model's is not known.

        Sharing controls with the truth may lower an error instead, and that gain is left to the baseline.
        """
        groups, controls = self.screen.design.conditions.groups[self.rows], noise[cells.whole]
        parts = [np.zeros(len(groups))]
        for baseline, times in zip(self.baselines.values(), self._by_group, strict=True):
            from_controls = times**2 @ controls - 2 * times[np.arange(len(groups)), groups] * controls[groups]
            parts.append(baseline.weights**2 @ noise[self.seen] + np.maximum(from_controls, 0) + baseline.further_noise)
        return np.column_stack(parts)


@dataclass(frozen=True)
class Skills:
    """A contest, in which each kind of condition has its own best baseline."""

    context: Context
    contest: Contest
    kinds: np.ndarray
    jackknife: Jackknife | None

    @functools.cached_property
    def best(self) -> np.ndarray:
        """For each condition, the place of the baseline that does best on its kind."""
        errors, best = self.contest.errors[:, 1:], np.zeros(len(self.kinds), int)
        for kind in self._masks:
            best[kind] = errors[kind].sum(axis=0).argmin()
        return best

    def over(self, chosen: np.ndarray) -> Estimate:
        """Return the skill on the masked conditions.

        With enough conditions these are resampled, and the interval is widened for the cells that they share.
        With few, cells or replicates are left out in turn; without cells there is then no interval.
        """
        errors, once = self.contest.errors, chosen[None].astype(float)
        value, few = self.with_errors(errors[:, 0], chosen), chosen.sum() < FEWEST_CONDITIONS
        reach = math.nan if few else 0.0
        if self.jackknife is not None:
            left_out = self._without_all if few else self._without_shared
            reach = intervals.of_jackknife(0, np.concatenate([self._skill(table, once) for table in left_out])).high
        low = high = value
        if not few:
            counts = np.zeros((self.context.preset.resamples, len(chosen)))
            counts[:, chosen] = _resampled(self.context, int(chosen.sum()))
            _, low, high = intervals.of_draws(value, self._skill(errors, counts))
        return Estimate(value, value - math.hypot(value - low, reach), min(value + math.hypot(high - value, reach), 1))

    def with_errors(self, errors: np.ndarray, chosen: np.ndarray) -> float:
        """Return the skill on the masked conditions of a prediction with these squared errors."""
        return float(self._skill(np.column_stack([errors, self.contest.errors[:, 1:]]), chosen[None].astype(float))[0])

    def _skill(self, errors: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Compute the skill for each row of `counts`, choosing the best baselines anew."""
        best = sum(np.maximum((counts[:, kind] @ errors[kind, 1:]).min(axis=1), 0) for kind in self._masks)
        rounding = _ROUNDING * (counts @ errors[:, 1])
        return 1 - (counts @ errors[:, 0] + rounding) / (best + rounding)

    @functools.cached_property
    def _masks(self) -> list[np.ndarray]:
        return [self.kinds == kind for kind in np.unique(self.kinds)]

    @functools.cached_property
    def _without_shared(self) -> np.ndarray:
        assert self.jackknife is not None
        return self.contest.errors_without(self.jackknife.cells, self.jackknife.of_shared)

    @functools.cached_property
    def _without_all(self) -> np.ndarray:
        assert self.jackknife is not None
        return self.contest.errors_without(self.jackknife.cells, self.jackknife.of_all)


def mean_of(context: Context, values: np.ndarray) -> Estimate:
    """Average over the conditions where a score is defined, with a bootstrap interval if there are enough of them."""
    values = values[~np.isnan(values)]
    if len(values) < FEWEST_CONDITIONS:
        return Estimate(values.mean() if len(values) else math.nan)
    return intervals.of_draws(values.mean(), _resampled(context, len(values)) @ values / len(values))


def _resampled(context: Context, n: int) -> np.ndarray:
    """Return how often each of `n` conditions is drawn in each bootstrap sample."""

    def draw() -> np.ndarray:
        n_draws = context.preset.resamples
        picks = context.rng("conditions").integers(n, size=(n_draws, n)) + n * np.arange(n_draws)[:, None]
        return np.bincount(picks.ravel(), minlength=n_draws * n).reshape(n_draws, n).astype(np.float64)

    return context.once(("resampled conditions", n), draw)
