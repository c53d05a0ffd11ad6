"""95% intervals for means, shares and resampled statistics."""

import math

import numpy as np
from scipy.special import stdtrit

from vae_eval.results import Estimate

Z_95 = 1.959963984540054


def around(value: float, standard_error: float, degrees_of_freedom: float = math.inf) -> Estimate:
    """Put a Student interval around a value."""
    margin = standard_error * (Z_95 if math.isinf(degrees_of_freedom) else stdtrit(degrees_of_freedom, 0.975))
    return Estimate(float(value), float(value - margin), float(value + margin))


def standard_error(values: np.ndarray) -> float:
    """Return the standard error of the mean of independent values."""
    return float(np.std(values, ddof=1, dtype=np.float64) / math.sqrt(len(values))) if len(values) > 1 else math.inf


def of_mean(values: np.ndarray) -> Estimate:
    """Estimate the mean of independent values."""
    return around(float(np.mean(values, dtype=np.float64)), standard_error(values), max(1, len(values) - 1))


def of_share(share: float, n: float) -> Estimate:
    """Put Wilson's interval around a share of `n` independent trials."""
    shrinkage = Z_95**2 / n
    centre, margin = share + shrinkage / 2, math.sqrt(shrinkage * share * (1 - share) + shrinkage**2 / 4)
    return Estimate(
        float(share), max(0.0, (centre - margin) / (1 + shrinkage)), min(1.0, (centre + margin) / (1 + shrinkage))
    )


def of_draws(value: float, draws: np.ndarray) -> Estimate:
    """Take the percentile interval of a statistic's bootstrap draws."""
    low, high = np.nanpercentile(draws, [2.5, 97.5])
    return Estimate(float(value), float(low), float(high))


def of_jackknife(value: float, left_out: np.ndarray) -> Estimate:
    """Build the interval of a statistic from its values with each of several equal groups left out."""
    return around(value, float(np.std(left_out) * math.sqrt(len(left_out) - 1)), len(left_out) - 1)
