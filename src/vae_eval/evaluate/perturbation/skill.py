"""Skill: the share of the best baseline's squared error that the model removes, with its interval."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from vae_eval.evaluate.perturbation.jackknife import Jackknife, LeftOut
from vae_eval.evaluate.perturbation.screen import Screen
from vae_eval.evaluate.setup.setup import Setup
from vae_eval.evaluate.setup.streams import Stream
from vae_eval.kernels.threads import spans
from vae_eval.metrics.perturbation.baselines import Baseline, TrainingShifts
from vae_eval.metrics.perturbation.blockwise import BLOCK_VALUES, by_rows
from vae_eval.metrics.perturbation.shifts import squares
from vae_eval.metrics.stats import intervals
from vae_eval.results import Estimate

FEWEST_CONDITIONS = 10

_INFLUENTIAL_WEIGHT = 0.02
_MOST_KEPT = 20_000  # conditions whose bootstrap samples are drawn only once
_ROUNDING = 1e-6  # of the true shifts' sum of squares: smaller errors are all alike


def training_shifts(screen: Screen, seen: np.ndarray, genes: np.ndarray) -> TrainingShifts:
    """Gather what the baselines are fitted on. They start from all controls, as a model trained on them does."""
    conditions = screen.design.conditions[seen]
    if (cells := screen.cells) is None:
        return TrainingShifts(
            conditions, screen.true[seen], lambda _: 0.0 * seen, np.zeros(screen.design.n_groups), genes
        )

    def noise(weights: np.ndarray) -> np.ndarray:
        return by_rows(lambda some: cells.noise(seen[some]) @ weights, len(seen), len(weights))

    return TrainingShifts(conditions, cells.shifts(seen, cells.whole), noise, cells.total_noise[cells.whole], genes)


@dataclass(frozen=True)
class BaselineErrors:
    """The squared errors of the model and of the baselines, on some held-out conditions.

    With cells, a baseline's sampling variance is subtracted from its error, so a denoised copy gains nothing.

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
        cells = self.screen.cells
        errors = self._squares(lambda some: self.screen.true[self.rows[some]], None)
        return errors if cells is None else errors - self._baseline_noise(cells.total_noise[:, None])[0]

    @property
    def influential(self) -> np.ndarray:
        """The training conditions that weigh enough in some baseline for their noise to matter."""
        return self.seen[
            np.max([baseline.weights.largest for baseline in self.baselines.values()], axis=0) >= _INFLUENTIAL_WEIGHT
        ]

    def errors_without(self, left_out: LeftOut) -> np.ndarray:
        """Return the errors without each fold of cells, the baselines' weights staying as they were fitted."""
        cells = left_out.cells
        place = np.full(len(cells.rates), -1)
        place[left_out.rows] = np.arange(len(left_out.rows))
        treated = place[self.rows]
        controls = place[cells.half[self.screen.design.conditions.groups[self.rows]]]
        # How each of a baseline's averages follows the rows that change: its members, less their controls.
        select = sparse.eye_array(len(cells.rates), dtype=np.float32, format="csr")[:, left_out.rows]
        to_shifts = select[self.seen] - select[cells.whole[self.training.conditions.groups]]
        influences = [baseline.weights.averages @ to_shifts for baseline in self.baselines.values()]

        def without(change: np.ndarray) -> np.ndarray:
            def true(some: slice) -> np.ndarray:
                shifts = self.screen.true[self.rows[some]] - change[controls[some]]
                shifts[treated[some] >= 0] += change[treated[some][treated[some] >= 0]]
                return shifts

            return self._squares(true, [table @ change for table in influences])

        errors, noise = zip(*((without(change), noise) for change, noise in left_out), strict=True)
        return np.array(errors) - self._baseline_noise(np.column_stack(noise))

    def _squares(self, true: Callable[[slice], np.ndarray], changes: list[np.ndarray] | None) -> np.ndarray:
        """Sum the squared residuals from the `true` shifts, after any `changes` in each baseline's averages."""

        def block(some: slice) -> np.ndarray:
            shifts, scored = true(some), self.scored[some].astype(np.float32)
            errors = [squares((shifts - self.predicted[some]) * scored)]
            for place, baseline in enumerate(self.baselines.values()):
                residuals = shifts - baseline.shifts[some]
                if changes is not None:
                    residuals -= baseline.weights.factors[some] @ changes[place]
                errors.append(squares(np.multiply(residuals, scored, out=residuals)))
            return np.column_stack(errors)

        return by_rows(block, *self.predicted.shape)

    def _baseline_noise(self, noise: np.ndarray) -> np.ndarray:
        """Return the part of each error that is due to the `noise` of the training cells; the model's is not known.

        `noise` has a column for each fold. Sharing controls with the truth may lower an error instead,
        and that gain is left to the baseline.
        """
        assert self.screen.cells is not None
        groups = self.screen.design.conditions.groups[self.rows]
        controls = noise[self.screen.cells.whole]
        parts = [np.zeros((len(groups), noise.shape[1]))]
        for baseline in self.baselines.values():
            times = baseline.weights.by_group(self.training.conditions.groups, len(controls))
            from_controls = times**2 @ controls - 2 * times[np.arange(len(groups)), groups, None] * controls[groups]
            projected = np.reshape(baseline.projected_noise, (-1, 1))
            parts.append(baseline.weights.noise(noise[self.seen]) + np.maximum(from_controls, 0) + projected)
        return np.transpose(parts)


@dataclass(frozen=True)
class Skills:
    """Skill and its interval. Each kind of condition is compared with the baseline that does best on that kind."""

    setup: Setup
    losses: BaselineErrors
    kinds: np.ndarray
    jackknife: Jackknife | None

    @functools.cached_property
    def best(self) -> np.ndarray:
        """For each condition, the place of the baseline that does best on its kind."""
        best = np.zeros(len(self.kinds), int)
        for kind in self._masks:
            best[kind] = self.losses.errors[kind, 1:].sum(axis=0).argmin()
        return best

    def over(self, chosen: np.ndarray) -> Estimate:
        """Return the skill on the masked conditions.

        With enough conditions these are resampled, and the interval is widened for the cells that they share.
        With few, cells or replicates are left out in turn; without cells there is then no interval.
        """
        value = self.with_errors(self.losses.errors[:, 0], chosen)
        few = chosen.sum() < FEWEST_CONDITIONS
        reach = math.nan if few else 0.0
        if self.jackknife is not None:
            tables = self._jackknifed_errors(self.jackknife.of_all if few else self.jackknife.of_shared)
            reach = intervals.of_jackknife(0, np.array([self._skill(errors, chosen[None]) for errors in tables])).high
        low = high = value
        if not few:
            counts = np.zeros((self.setup.preset.resamples, len(chosen)))
            counts[:, chosen] = _resampled(self.setup, int(chosen.sum()))
            _, low, high = intervals.of_draws(value, self._skill(self.losses.errors, counts))
        return Estimate(value, value - math.hypot(value - low, reach), min(value + math.hypot(high - value, reach), 1))

    def with_errors(self, errors: np.ndarray, chosen: np.ndarray) -> float:
        """Return the skill on the masked conditions of a prediction with these squared errors."""
        return float(self._skill(np.column_stack([errors, self.losses.errors[:, 1:]]), chosen[None])[0])

    def _skill(self, errors: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Compute the skill for each row of `counts`, choosing the best baselines anew."""
        best = sum(np.maximum((counts[:, kind] @ errors[kind, 1:]).min(axis=1), 0) for kind in self._masks)
        rounding = _ROUNDING * (counts @ errors[:, 1])
        return 1 - (counts @ errors[:, 0] + rounding) / (best + rounding)

    @functools.cached_property
    def _masks(self) -> list[np.ndarray]:
        return [self.kinds == kind for kind in np.unique(self.kinds)]

    @functools.cached_property
    def _jackknifed_errors(self) -> Callable[[LeftOut], np.ndarray]:
        return functools.cache(self.losses.errors_without)


def mean_of(setup: Setup, values: np.ndarray) -> Estimate:
    """Average over the conditions where a score is defined, with a bootstrap interval if there are enough of them."""
    values = values[~np.isnan(values)]
    if len(values) < FEWEST_CONDITIONS:
        return Estimate(values.mean() if len(values) else math.nan)
    return intervals.of_draws(values.mean(), _resampled(setup, len(values)) @ values / len(values))


def _resampled(setup: Setup, n: int) -> np.ndarray:
    """Return how often each of `n` conditions is drawn in each bootstrap sample."""

    def draw() -> np.ndarray:
        rng = setup.rng(Stream.CONDITION_BOOTSTRAP)
        counts = np.empty((setup.preset.resamples, n))
        for draws in spans(len(counts), max(1, BLOCK_VALUES // n)):
            n_draws = draws.stop - draws.start
            picks = rng.integers(n, size=(n_draws, n)) + n * np.arange(n_draws)[:, None]
            counts[draws] = np.bincount(picks.ravel(), minlength=n_draws * n).reshape(n_draws, n)
        return counts

    return setup.cache.get(("resampled conditions", n), draw) if n <= _MOST_KEPT else draw()
