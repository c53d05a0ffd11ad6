"""Tell a noisy copy of a cell from another cell of the same kind."""

import numpy as np
from scipy import sparse
from scipy.special import chdtr


def poisson_distance(first: sparse.csr_array, second: sparse.csr_array) -> tuple[np.ndarray, np.ndarray]:
    """Compare each pair of rows of counts with what Poisson noise alone would give.

    Returns the chi-square statistic per degree of freedom, which is about 1 or more for independent cells even if
    they have the very same expression, and the chance that such cells would agree as well as these.
    """
    totals = [np.maximum(rows.sum(axis=1).astype(np.float64), 1e-12) for rows in (first, second)]
    pooled = first + second
    difference = _scaled(first, totals[1]) - _scaled(second, totals[0])
    difference.data **= 2
    freedom = np.maximum(np.diff(pooled.indptr) - 1, 1)
    pooled.data = 1 / pooled.data.astype(np.float64)
    statistic = (difference * pooled).sum(axis=1) / (totals[0] * totals[1])
    return statistic / freedom, chdtr(freedom, statistic)


def _scaled(rows: sparse.csr_array, factors: np.ndarray) -> sparse.csr_array:
    return sparse.csr_array(
        (rows.data * np.repeat(factors, np.diff(rows.indptr)), rows.indices, rows.indptr), rows.shape
    )
