"""Compare real and generated cells gene by gene."""

from dataclasses import dataclass

import numpy as np

from vae_eval.data.storage.matrix import Block
from vae_eval.metrics.linalg.pca import moments

_TREND_BINS = 10


@dataclass(frozen=True)
class GeneSummary:
    """Each gene's mean, variance and share of zeros in a sample of cells."""

    mean: np.ndarray
    variance: np.ndarray
    zeros: np.ndarray

    @classmethod
    def of(cls, block: Block) -> GeneSummary:
        """Summarise a dense or CSR block."""
        mean, deviation = moments(block)
        return cls(mean, deviation**2, 1 - np.asarray((block != 0).sum(axis=0)).ravel() / block.shape[0])


def agreement(real: GeneSummary, other: GeneSummary, *, counts: bool) -> dict[str, float]:
    """Correlate means, variances and shares of zeros over genes. For `counts`, means and variances go by log1p."""
    on_scale = np.log1p if counts else np.asarray
    return {
        "mean_r": _correlation(on_scale(real.mean), on_scale(other.mean)),
        "variance_r": _correlation(on_scale(real.variance), on_scale(other.variance)),
        "zeros_r": _correlation(real.zeros, other.zeros),
        "trend_error": _trend_error(real, other) if counts else np.nan,
    }


def _correlation(first: np.ndarray, second: np.ndarray) -> float:
    return float(np.corrcoef(first, second)[0, 1]) if len(first) > 2 and np.ptp(first) and np.ptp(second) else np.nan


def _trend_error(real: GeneSummary, other: GeneSummary) -> float:
    """Average, over deciles of the real genes' means, the absolute log2 ratio of the typical variance/mean."""
    varies = (real.variance > 0) & (other.variance > 0)
    order = np.flatnonzero(varies)[np.argsort(real.mean[varies], kind="stable")]
    if len(order) == 0:
        return np.nan
    ratios = np.log2(other.variance[order] / other.mean[order] * real.mean[order] / real.variance[order])
    return float(np.mean([abs(np.median(part)) for part in np.array_split(ratios, min(_TREND_BINS, len(order)))]))
