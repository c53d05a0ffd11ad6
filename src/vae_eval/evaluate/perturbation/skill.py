"""Skill: the share of the best baseline's squared error that the model removes, with its interval."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from vae_eval.data.labels import Labels
from vae_eval.evaluate.perturbation.errors import BaselineErrors, Terms
from vae_eval.evaluate.perturbation.jackknife import Folds, Jackknife
from vae_eval.evaluate.setup.setup import Setup
from vae_eval.evaluate.setup.streams import Stream
from vae_eval.kernels.threads import spans
from vae_eval.metrics.perturbation.baselines import LEAST_SIGNAL
from vae_eval.metrics.perturbation.blockwise import BLOCK_VALUES
from vae_eval.metrics.stats import intervals
from vae_eval.results import Estimate

FEWEST_CONDITIONS = 10

_TAILS = np.array([0.025, 0.975])
_INFLUENTIAL_WEIGHT = 0.02
_NOISE_ERROR = 0.05  # the share by which an estimate of sampling variance may be off
_MOST_KEPT = 20_000  # conditions whose bootstrap samples are drawn only once
_ROUNDING = 1e-6  # of the true shifts' sum of squares: smaller errors are all alike


class Totals(NamedTuple):
    """Sums over conditions, each with a last axis of samples.

    `gains` has the best baseline's error less four errors of the model: net of its noise, net of the most that this
    could be, with its noise, and the least that its agreement with the baselines allows. Skill is a gain over `scale`.
    """

    gains: np.ndarray
    baseline: np.ndarray
    scale: np.ndarray
    credit: np.ndarray
    baseline_noise: np.ndarray

    @property
    def skill(self) -> np.ndarray:
        """The skill of each sample."""
        return _limited(self.gains / self.scale)


class Draws(NamedTuple):
    """A score, its bootstrap and jackknife values, which pair with another model's, and any `unpaired` reach.

    A skill holds `credit` for the prediction's sampling noise, and would hold `most_credit` if all were measurable.
    """

    estimate: Estimate
    bootstrap: np.ndarray
    jackknife: np.ndarray
    unpaired: float
    credit: float = 0.0
    most_credit: float = 0.0

    def minus(self, other: Draws) -> Estimate:
        """Return the paired difference from another model's score."""
        value = self.estimate.value - other.estimate.value
        reach = np.full(
            2, math.hypot(self.unpaired, other.unpaired) if len(self.bootstrap) + len(self.jackknife) else np.nan
        )
        if len(self.jackknife):
            reach = np.hypot(reach, intervals.of_jackknife(0, self.jackknife - other.jackknife).high)
        if len(self.bootstrap) and not np.isnan(differences := self.bootstrap - other.bootstrap).all():
            reach = np.hypot(reach, np.subtract(intervals.of_draws(value, differences)[1:], value))
        return Estimate(value, value - reach[0] - other.owed(self), value + reach[1] + self.owed(other))

    def owed(self, other: Draws) -> float:
        """Return how much of the `other` model's credit this one may deserve too, as a mean of the same cells would."""
        return max(min(self.most_credit, other.credit) - self.credit, 0)


@dataclass(frozen=True)
class Skills:
    """Skill and its interval. Each of the `strata`, a kind of condition in a fold, has its own best baseline.

    With `as_model`, the baseline in that place is judged instead of the model.
    """

    setup: Setup
    errors: BaselineErrors
    strata: np.ndarray
    replicates: Labels | None
    given_jackknife: Jackknife | None = None
    as_model: int | None = None

    @functools.cached_property
    def best(self) -> np.ndarray:
        """For each condition, the place of the baseline that does best in its stratum."""
        best = np.zeros(len(self.strata), int)
        for members in self._members:
            best[members] = self.errors.terms.baselines[:, members].sum(axis=1).argmin()
        return best

    @functools.cached_property
    def granted(self) -> np.ndarray:
        """The noise that is taken off each of the model's errors, after the limit that the baselines set."""
        gains = self.totals(np.ones(len(self.strata), bool)).gains[:, 0]
        claimed = gains[0] - gains[2]
        return self.errors.terms.credit * (np.clip((gains[3] - gains[2]) / claimed, 0, 1) if claimed > 0 else 1)

    @functools.cached_property
    def jackknife(self) -> Jackknife | None:
        """The folds of cells, if there are cells."""
        errors = self.errors
        if self.given_jackknife is not None or errors.screen.bulks is None:
            return self.given_jackknife
        baselines = list(errors.baselines.values())
        shared = np.any([baselines[place].weights.exceed(_INFLUENTIAL_WEIGHT) for place in set(self.best)], axis=0)
        return Jackknife(errors.screen, errors.predictions, np.flatnonzero(shared), errors.rows, self.replicates)

    def reusing(self, other: Skills) -> Skills:
        """Take over the folds of cells of the `other` comparison, if they hold all that this one depends on."""
        ours, theirs = self.jackknife, other.jackknife
        covered = ours is not None and theirs is not None and np.isin(ours.shared, theirs.shared).all()
        return replace(self, given_jackknife=theirs) if covered else self

    def totals(self, counts: np.ndarray, terms: Terms | None = None) -> Totals:
        """Sum the terms, or those of each fold, with each row of `counts`, choosing the best baselines anew."""
        counts = np.atleast_2d(counts)
        terms = terms or Terms(*(term[None] for term in self.errors.terms))
        if self.as_model is not None:
            none = np.zeros_like(terms.model)
            terms = Terms(terms.baselines[:, self.as_model], none, none, *terms[3:6], 0 * terms.agreement)
        baseline, noise, floor, size = (np.zeros(len(counts) * len(terms.model)) for _ in range(4))
        samples = np.arange(len(baseline))
        for members in (members for members in self._members if counts[:, members].any()):
            errors, of_baselines, agreement, truth = (
                _summed(term[..., members], counts[:, members])
                for term in (terms.baselines, terms.baseline_noise, terms.agreement, terms.truth_noise)
            )
            best = errors.argmin(axis=0)
            baseline += errors[best, samples]
            noise += of_baselines[best, samples]
            size += np.abs(errors[0])
            # By the Cauchy-Schwarz inequality, a residual is at least as long as its projection on a baseline's.
            lengths = np.maximum(errors, LEAST_SIGNAL * (truth + of_baselines)) + _ROUNDING * np.abs(errors[0]) + 1e-30
            floor += (np.maximum(agreement, 0) ** 2 / lengths).max(axis=0)
        model, credit, possible, truth = (_summed(term, counts) for term in terms[:4])
        scale = np.maximum(baseline, LEAST_SIGNAL * (truth + noise)) + _ROUNDING * size + 1e-30
        return Totals(baseline - [model - credit, model - possible, model, floor], baseline, scale, credit, noise)

    def ceiling(self, chosen: np.ndarray) -> float:
        """Return the skill of a perfect prediction: 1, unless the baseline's error is lost in the noise."""
        totals = self.totals(chosen)
        return (
            np.nan
            if self.errors.screen.bulks is None
            else np.clip(totals.baseline / totals.scale, 0, 1).round(4).item()
        )

    def over(self, chosen: np.ndarray) -> Draws:
        """Return the skill on the masked conditions.

        With enough conditions these are resampled, and the interval is widened for the cells that they share.
        With few, cells or replicates are left out in turn; without cells there is then no interval.
        """
        whole = self.totals(chosen)
        values = (whole.gains / whole.scale)[:, 0]
        few = chosen.sum() < FEWEST_CONDITIONS
        systematic = (_NOISE_ERROR * (whole.credit + whole.baseline_noise) / whole.scale).item()
        reach = np.full((2, len(values)), math.nan if few and self.jackknife is None else systematic) ** 2
        bootstrap = jackknife = np.zeros(0)
        if self.jackknife is not None:
            folds = self.jackknife.of_all(self.errors.rows[chosen]) if few else self.jackknife.of_shared
            left_out = self.totals(chosen, self._without(folds))
            reach += _jackknife_reach(values, left_out, whole.scale.item()) ** 2
            jackknife = left_out.skill
        if not few:
            counts = np.zeros((self.setup.preset.resamples, len(chosen)))
            counts[:, chosen] = resampled(self.setup, int(chosen.sum()))
            drawn = self.totals(counts)
            reach += (np.quantile(drawn.gains / drawn.scale, _TAILS, axis=1) - values) ** 2
            bootstrap = drawn.skill
        low, high = values - np.sqrt(reach[0]), values + np.sqrt(reach[1])
        estimate = Estimate(float(_limited(values)), float(_limited(low)), float(_limited(high[[1, 1, 2, 3]])))
        unpaired = (_NOISE_ERROR * whole.credit / whole.scale).item()
        credits = _limited(values) - values[2], _limited(values[[1, 1, 2, 3]]) - values[2]
        return Draws(estimate, bootstrap, jackknife, unpaired, *map(float, credits))

    @functools.cached_property
    def _members(self) -> list[np.ndarray]:
        return [np.flatnonzero(self.strata == stratum) for stratum in np.unique(self.strata)]

    @functools.cached_property
    def _without(self) -> Callable[[Folds], Terms]:
        """The terms of each fold, for the baselines that are best somewhere or that limit the model's error."""
        if self.as_model is not None:
            return self.errors.without
        terms = self.errors.terms
        places = set(self.best)
        for members in self._members:
            errors, noise, agreement = (term[:, members].sum(axis=1) for term in terms[4:])
            lengths = np.maximum(errors, LEAST_SIGNAL * (terms.truth_noise[members].sum() + noise)) + 1e-30
            places.add(np.argmax(np.maximum(agreement, 0) ** 2 / lengths))
        kept = dict(item for place, item in enumerate(self.errors.baselines.items()) if place in places)
        return functools.cache(self.errors.subset(np.arange(len(self.strata)), kept).without)


def _limited(skills: np.ndarray) -> np.ndarray:
    """Choose among the four skills of `Totals.gains`: noise is taken off, but only down to the least possible error."""
    return np.minimum(np.minimum(skills[0], np.maximum(skills[2], skills[3])), 1)


def _summed(term: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Sum folds × ... × conditions with each row of `counts`, and put the folds and the rows in one last axis."""
    sums = np.moveaxis(term @ counts.T, 0, -1)
    return sums.reshape(*sums.shape[:-2], -1)


def _jackknife_reach(values: np.ndarray, left_out: Totals, scale: float) -> np.ndarray:
    """Return how far the interval of each ratio reaches down and up, by Fieller's method.

    The variance is that at the interval's end, but not beyond a skill of zero, where a noisy scale would unbound it.
    """
    reach = np.zeros((2, len(values)))
    for place, value in enumerate(np.minimum(values, 1)):
        for side, sign in enumerate((-1, 1)):
            for _ in range(3):
                end = np.clip(value + sign * reach[side, place], min(value, 0), max(value, 0))
                reach[side, place] = (
                    intervals.of_jackknife(0, left_out.gains[place] - end * left_out.scale).high / scale
                )
    return reach


def mean_of(setup: Setup, values: np.ndarray) -> Estimate:
    """Average over the conditions where a score is defined, with a bootstrap interval if there are enough of them."""
    values = values[~np.isnan(values)]
    if len(values) < FEWEST_CONDITIONS:
        return Estimate(values.mean() if len(values) else math.nan)
    draws = np.sort(resampled(setup, len(values)) @ values) / len(values)
    # The percentiles, in a tenth of the time that NumPy's own function takes for each of some forty scores.
    return Estimate(values.mean(), *np.interp(_TAILS * (len(draws) - 1), np.arange(len(draws)), draws))


def draws_of_mean(setup: Setup, values: np.ndarray) -> Draws:
    """Average a score as `mean_of` does, and resample all the conditions, so that the draws pair between models.

    Too few for the bootstrap are left out in turn, which gives a paired t interval.
    """
    n, few = len(values), len(values) < FEWEST_CONDITIONS
    counts = (1 - np.eye(n))[: n * (n > 1)] if few else resampled(setup, n)
    sizes = counts @ ~np.isnan(values)
    means = counts @ np.nan_to_num(values) / np.where(sizes > 0, sizes, np.nan)
    return Draws(mean_of(setup, values), means[:0] if few else means, means if few else means[:0], 0.0)


def resampled(setup: Setup, n: int) -> np.ndarray:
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
