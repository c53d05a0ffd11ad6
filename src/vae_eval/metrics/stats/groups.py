"""Sums and means by group. A group is an integer code, and -1 belongs to none."""

import numpy as np


def group_sums(codes: np.ndarray, values: np.ndarray, n_groups: int) -> np.ndarray:
    """Sum a vector, or each row of a matrix, within groups."""
    return np.apply_along_axis(lambda row: np.bincount(codes + 1, row, n_groups + 1)[1:], -1, values)


def group_means(codes: np.ndarray, values: np.ndarray, weights: np.ndarray, n_groups: int) -> np.ndarray:
    """Take the weighted mean of a vector, or of each row of a matrix, within groups. NaN for a group of no weight."""
    return ratio(group_sums(codes, values * weights, n_groups), group_sums(codes, weights, n_groups))


def ratio(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Divide, with NaN where the denominator is not positive."""
    return numerator / np.where(denominator > 0, denominator, np.nan)
