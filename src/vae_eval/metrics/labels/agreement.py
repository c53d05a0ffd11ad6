"""Agreement between two partitions of the same cells."""

import math
from typing import Any

import numpy as np

from vae_eval.data.labels import encode


def nmi(first: Any, second: Any) -> float:
    """Return the mutual information of two labellings over the mean of their entropies: 0 to 1, higher is closer.

    Cells that lack either label are left out. NaN where both labellings have a single group.

    Examples
    --------
    >>> ve.metrics.nmi(adata.obs["cell_type"], adata.obs["leiden"])
    """
    rows, columns, joint = (_entropy(sizes) for sizes in _group_sizes(first, second))
    return min(1.0, max(0.0, 2 - 2 * joint / (rows + columns))) if rows + columns > 0 else math.nan


def ari(first: Any, second: Any) -> float:
    """Return the adjusted Rand index of two labellings: 0 by chance, and 1 when they are the same.

    Cells that lack either label are left out. NaN where chance alone would make the labellings agree in full.

    Examples
    --------
    >>> ve.metrics.ari(adata.obs["cell_type"], adata.obs["leiden"])
    """
    sizes = _group_sizes(first, second)
    rows, columns, joint = (int(np.sum(group * (group - 1) // 2)) for group in sizes)
    pairs = math.comb(int(sizes[0].sum()), 2)
    room = (rows + columns) * pairs - 2 * rows * columns
    return 2 * (joint * pairs - rows * columns) / room if room else math.nan


def _group_sizes(first: Any, second: Any) -> list[np.ndarray]:
    """Count the cells in each group of either labelling, and in each pair of groups that has any."""
    rows, columns = _codes(first), _codes(second)
    if len(rows) != len(columns):
        raise ValueError(f"The labellings have {len(rows):,} and {len(columns):,} cells. Pass one label per cell.")
    known = (rows >= 0) & (columns >= 0)
    rows, columns = rows[known].astype(np.int64), columns[known]
    return [_counts(codes) for codes in (rows, columns, rows * (int(columns.max(initial=0)) + 1) + columns)]


def _counts(codes: np.ndarray) -> np.ndarray:
    if codes.max(initial=0) > 8 * len(codes):
        return np.unique(codes, return_counts=True)[1]
    counts = np.bincount(codes)
    return counts[counts > 0]


def _codes(labels: Any) -> np.ndarray:
    """Take an integer array as codes already, in which a negative one is no label."""
    is_codes = isinstance(labels, np.ndarray) and labels.ndim == 1 and labels.dtype.kind == "i"
    return labels if is_codes and labels.max(initial=0) < 2**31 else encode(labels).codes


def _entropy(sizes: np.ndarray) -> float:
    shares = np.sort(sizes) / sizes.sum()
    return float(-np.sum(shares * np.log(shares)))
