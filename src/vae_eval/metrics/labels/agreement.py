"""Agreement between two partitions of the same cells."""

import math

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from vae_eval._docs import doc_params
from vae_eval.data.labels import encode

_LABELLINGS = """
    first, second
        One label per cell. Cells with a missing or blank label in either are left out. Any number is a label,
        including -1.
"""


@doc_params(labellings=_LABELLINGS)
def nmi(first: ArrayLike, second: ArrayLike) -> float:
    """Compute the normalised mutual information of two labellings, over the arithmetic mean of their entropies.

    Parameters
    ----------
    {labellings}

    Returns
    -------
    A score from 0 to 1, which is 1 for equal partitions. NaN if both labellings have a single group.

    References
    ----------
    Vinh, Epps and Bailey (2010). Information theoretic measures for clusterings comparison. JMLR 11, 2837–2854.

    Examples
    --------
    >>> round(ve.metrics.nmi(["B", "B", "T", "T"], [0, 0, 1, 2]), 2)
    0.8
    """
    rows, columns, joint = (_entropy(sizes) for sizes in _group_sizes(first, second))
    return min(1.0, max(0.0, 2 - 2 * joint / (rows + columns))) if rows + columns > 0 else math.nan


@doc_params(labellings=_LABELLINGS)
def ari(first: ArrayLike, second: ArrayLike) -> float:
    """Compute the adjusted Rand index of two labellings.

    Parameters
    ----------
    {labellings}

    Returns
    -------
    A score that is 0 by chance and 1 for equal partitions. NaN if chance alone would make the labellings agree.

    References
    ----------
    Hubert and Arabie (1985). Comparing partitions. Journal of Classification 2, 193–218.

    Examples
    --------
    >>> round(ve.metrics.ari(["B", "B", "T", "T"], [0, 0, 1, 2]), 2)
    0.57
    """
    sizes = _group_sizes(first, second)
    rows, columns, joint = (int(np.sum(group * (group - 1) // 2)) for group in sizes)
    pairs = math.comb(int(sizes[0].sum()), 2)
    denominator = (rows + columns) * pairs - 2 * rows * columns
    return 2 * (joint * pairs - rows * columns) / denominator if denominator else math.nan


def _group_sizes(first: ArrayLike, second: ArrayLike) -> list[np.ndarray]:
    """Count the cells in each group of either labelling, and in each pair of groups that has any."""
    rows, columns = _codes(first), _codes(second)
    if len(rows) != len(columns):
        raise ValueError(f"The labellings have {len(rows):,} and {len(columns):,} cells. Pass one label per cell.")
    if min(rows.min(initial=0), columns.min(initial=0)) < 0:
        labelled = (rows >= 0) & (columns >= 0)
        rows, columns = rows[labelled], columns[labelled]
    pairs = rows.astype(np.int64) * (int(columns.max(initial=0)) + 1) + columns
    counts = (np.bincount(_small(codes)) for codes in (rows, columns, pairs))
    return [sizes[sizes > 0] for sizes in counts]


def _codes(labels: ArrayLike) -> np.ndarray:
    """Encode labels, with -1 for a missing one. An integer array has none, so it needs no parsing."""
    if isinstance(labels, np.ndarray) and labels.ndim == 1 and labels.dtype.kind == "i":
        return _small(labels)
    return encode(labels).codes


def _small(numbers: np.ndarray) -> np.ndarray:
    """Renumber whole numbers, unless they are few enough to be counted as they are."""
    fit = numbers.min(initial=0) >= 0 and numbers.max(initial=0) <= 4 * len(numbers)
    return numbers if fit else pd.factorize(numbers)[0]


def _entropy(sizes: np.ndarray) -> float:
    shares = np.sort(sizes) / sizes.sum()
    return float(-np.sum(shares * np.log(shares)))
