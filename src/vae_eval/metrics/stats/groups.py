"""Sums and means by group. A group is an integer code, and -1 belongs to none."""

import numpy as np
import pandas as pd
from scipy import sparse

from vae_eval.kernels import threads

BINS = 20
CELLS_PER_LEVEL = 10


def levels_of(values: np.ndarray) -> np.ndarray:
    """Code a covariate's values, cutting a continuous one into quantiles."""
    levels = np.unique(values, axis=0, return_inverse=True)[1].ravel()
    if values.ndim == 1 and values.dtype.kind == "f" and levels.max() * CELLS_PER_LEVEL > len(values):
        return pd.qcut(levels, BINS, labels=False, duplicates="drop")
    return levels


def group_sums(codes: np.ndarray, values: np.ndarray, n_groups: int) -> np.ndarray:
    """Sum a vector, or each row of a matrix, within groups."""
    return np.apply_along_axis(lambda row: np.bincount(codes + 1, row, n_groups + 1)[1:], -1, values)


def group_means(codes: np.ndarray, values: np.ndarray, weights: np.ndarray, n_groups: int) -> np.ndarray:
    """Take the weighted mean of a vector, or of each row of a matrix, within groups. NaN for a group of no weight."""
    return ratio(group_sums(codes, values * weights, n_groups), group_sums(codes, weights, n_groups))


def ratio(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Divide, with NaN where the denominator is not positive."""
    return numerator / np.where(denominator > 0, denominator, np.nan)


def explained_variance(points: np.ndarray, codes: np.ndarray) -> float:
    """Return the share of variance between classes, which is the variance-weighted R² of all principal components."""
    centre = points.mean(axis=0, dtype=np.float64)
    sums = total = 0.0
    classes = sparse.csc_array((np.ones(len(codes)), codes, np.arange(len(codes) + 1)))
    for span in threads.spans(len(points), max(1, 2**20 // points.shape[1])):
        centred = points[span] - centre
        sums += classes[:, span] @ centred
        total += np.vdot(centred, centred)
    return float(np.sum(np.square(sums) / np.maximum(np.bincount(codes), 1)[:, None]) / total)
