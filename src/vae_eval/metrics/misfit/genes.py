"""How far each gene's total in a group of cells is from the decoder's, and whether it scatters too much."""

from typing import NamedTuple

import numpy as np

_TOLERANCE = 0.1  # an error that every model makes, and that many cells would otherwise turn into a finding
_STRAY_COUNTS = 4.0  # added to a variance, so that a few molecules where none were expected prove little


class GeneMisfit(NamedTuple):
    """Per gene: the error in its `worst` group, its observed and expected mean there, and its excess scatter."""

    bias: np.ndarray
    worst: np.ndarray
    observed: np.ndarray
    expected: np.ndarray
    scatter: np.ndarray


def gene_misfit(sizes: np.ndarray, by_group: np.ndarray, damped: np.ndarray, *, continuous: bool) -> GeneMisfit:
    """Put both kinds of error in standard errors, each widened by a tenth of what is expected.

    `by_group` has the sums of values, means, variances and clipped residuals in groups of these `sizes`.
    `damped` has each gene's observed and expected sum of damped squared residuals.
    """
    observed, expected, variance, residual = by_group
    if continuous:  # their origin is arbitrary, so the tolerance is a share of the standard deviation
        slack = (_TOLERANCE**2 * sizes[:, None]).astype(np.float32) * variance + 1e-30
    else:
        slack = np.square(_TOLERANCE * expected) + _STRAY_COUNTS
    errors = np.abs(residual) / np.sqrt(variance + slack)
    worst = errors.argmax(axis=0)
    at = worst, np.arange(len(worst))
    scatter = (damped[0] - damped[1]) / np.sqrt(damped[1] + np.square(_TOLERANCE * damped[1]) + 1)
    n_cells = sizes[worst].astype(float)
    return GeneMisfit(errors[at].astype(float), worst, observed[at] / n_cells, expected[at] / n_cells, scatter)
