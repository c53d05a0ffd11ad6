"""Skill: the share of the best baseline's squared error that the model removes, and how sure that is."""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from vae_eval.evaluate.perturbation.jackknife import Jackknife, LeftOut
from vae_eval.evaluate.perturbation.screen import Cells, Screen
from vae_eval.evaluate.setup.setup import Setup
from vae_eval.evaluate.setup.streams import Stream
from vae_eval.kernels.threads import spans
from vae_eval.metrics.perturbation.baselines import Baseline, TrainingShifts
from vae_eval.metrics.perturbation.blockwise import BLOCK_VALUES, by_rows
from vae_eval.metrics.perturbation.shifts import squares
from vae_eval.metrics.stats import intervals
from vae_eval.results import Estimate

FEWEST_CONDITIONS = 10

_WEIGHTY = 0.02
_MOST_KEPT = 20_000  # conditions whose bootstrap samples are drawn only once
_ROUNDING = 1e-6  # of the true shifts' sum of squares: smaller errors are all alike


def training_shifts(screen: Screen, seen: np.ndarray, genes: np.ndarray) -> TrainingShifts:
    """Gather what the baselines are fitted on. They start from all controls, as a model trained on them does."""
    conditions, cells = screen.design.conditions[seen], screen.cells
    if cells is None:
        shifts = screen.true[seen]
        return TrainingShifts(conditions, shifts, _Noise(None, seen), np.zeros(screen.design.n_groups), genes)
    shifts = cells.shifts(seen, cells.whole)
    return TrainingShifts(conditions, shifts, _Noise(cells, seen), cells.total_noise[cells.whole], genes)


@dataclass(frozen=True)
class _Noise:
    """The noise of these rows by gene, which is zero without cells."""

    cells: Cells | None
    rows: np.ndarray

    def __matmul__(self, weights: np.ndarray) -> np.ndarray:
        if (cells := self.cells) is None:
            return np.zeros(len(self.rows))
        return by_rows(lambda some: cells.noise(self.rows[some]) @ weights, len(self.rows), len(weights))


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
        errors, cells = self._squares(lambda some: self.screen.true[self.rows[some]], None), self.screen.cells
        return errors if cells is None else errors - self._own_noise(cells, cells.total_noise[:, None])[0]

    @property
    def weighty(self) -> np.ndarray:
        """The training conditions that weigh enough in some baseline for their noise to matter."""
        return self.seen[np.max([baseline.weights.largest for baseline in self.baselines.values()], axis=0) >= _WEIGHTY]

    def errors_without(self, cells: Cells, left_out: LeftOut) -> np.ndarray:
        """Return the errors without each fold of cells, the baselines' weights staying as they were fitted."""
        place = np.full(len(cells.rates), -1)
        place[left_out.rows] = np.arange(len(left_out.rows))
        own, controls = place[self.rows], place[cells.half[self.screen.design.conditions.groups[self.rows]]]
        # How each of a baseline's averages follows the rows that change: its members, less their controls.
        changing, n_seen = np.flatnonzero(place[self.seen] >= 0), len(self.seen)
        members = (
            np.r_[changing, :n_seen],
            place[np.r_[self.seen[changing], cells.whole[self.training.conditions.groups]]],
        )
        signs = np.repeat(np.array([1, -1], np.float32), [len(changing), n_seen])
        to_shifts = sparse.csr_array((signs, members), (n_seen, len(left_out.rows)))
        influences = [baseline.weights.averages @ to_shifts for baseline in self.baselines.values()]

        def without(change: np.ndarray, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            def true(some: slice) -> np.ndarray:
                shifts = self.screen.true[self.rows[some]] - change[controls[some]]
                shifts[own[some] >= 0] += change[own[some][own[some] >= 0]]
                return shifts

            return self._squares(true, [table @ change for table in influences]), noise

        errors, noise = zip(*itertools.starmap(without, left_out), strict=True)
        return np.array(errors) - self._own_noise(cells, np.column_stack(noise))

    def _squares(self, true: Callable[[slice], np.ndarray], changes: list[np.ndarray] | None) -> np.ndarray:
        """Sum the squared residuals from the `true` shifts, after any `changes` in each baseline's averages."""

        def block(some: slice) -> np.ndarray:
            shifts, scored = true(some), self.scored[some].astype(np.float32)
            errors = [squares((shifts - self.predicted[some]) * scored)]
            for place, baseline in enumerate(self.baselines.values()):
                residuals = shifts - baseline.shifts[some]
                if changes is not None:
                    residuals -= baseline.weights.combine(changes[place], some)
                errors.append(squares(np.multiply(residuals, scored, out=residuals)))
            return np.column_stack(errors)

        return by_rows(block, *self.predicted.shape)

    @functools.cached_property
    def _by_group(self) -> list[np.ndarray]:
        """For each baseline, how many times it subtracts each group's controls."""
        groups, n_groups = self.training.conditions.groups, self.screen.design.n_groups
        return [baseline.weights.by_group(groups, n_groups) for baseline in self.baselines.values()]

    def _own_noise(self, cells: Cells, noise: np.ndarray) -> np.ndarray:
        """Return the part of each error that is due to noise in the training cells; the model's is not known.

        `noise` has a column for each fold, and the parts a table of conditions × rivals.
        Sharing controls with the truth may lower an error instead, and that gain is left to the baseline.
        """
        groups, controls = self.screen.design.conditions.groups[self.rows], noise[cells.whole]
        parts = [np.zeros((len(groups), noise.shape[1]))]
        for baseline, times in zip(self.baselines.values(), self._by_group, strict=True):
            from_controls = times**2 @ controls - 2 * times[np.arange(len(groups)), groups, None] * controls[groups]
            further = np.reshape(baseline.further_noise, (-1, 1))
            parts.append(baseline.weights.noise(noise[self.seen]) + np.maximum(from_controls, 0) + further)
        return np.transpose(parts)


@dataclass(frozen=True)
class Skills:
    """A contest, in which each kind of condition has its own best baseline."""

    setup: Setup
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
            counts = np.zeros((self.setup.preset.resamples, len(chosen)))
            counts[:, chosen] = _resampled(self.setup, int(chosen.sum()))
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


def mean_of(setup: Setup, values: np.ndarray) -> Estimate:
    """Average over the conditions where a score is defined, with a bootstrap interval if there are enough of them."""
    values = values[~np.isnan(values)]
    if len(values) < FEWEST_CONDITIONS:
        return Estimate(values.mean() if len(values) else math.nan)
    return intervals.of_draws(values.mean(), _resampled(setup, len(values)) @ values / len(values))


def _resampled(setup: Setup, n: int) -> np.ndarray:
    """Return how often each of `n` conditions is drawn in each bootstrap sample."""

    def draw() -> np.ndarray:
        rng, counts = setup.rng(Stream.CONDITION_BOOTSTRAP), np.empty((setup.preset.resamples, n))
        for draws in spans(len(counts), max(1, BLOCK_VALUES // n)):
            n_draws = draws.stop - draws.start
            picks = rng.integers(n, size=(n_draws, n)) + n * np.arange(n_draws)[:, None]
            counts[draws] = np.bincount(picks.ravel(), minlength=n_draws * n).reshape(n_draws, n)
        return counts

    return setup.cache.get(("resampled conditions", n), draw) if n <= _MOST_KEPT else draw()
