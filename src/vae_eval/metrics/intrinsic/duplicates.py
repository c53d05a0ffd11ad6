"""Tell a noisy copy of a cell from another cell of the same kind."""

import numpy as np
from scipy import sparse
from scipy.special import chdtr


def poisson_distance(first: sparse.csr_array, second: sparse.csr_array) -> tuple[np.ndarray, np.ndarray]:
    """Compare each pair of rows of counts with what Poisson noise alone would give.

    Returns the chi-square statistic per degree of freedom, which is about 1 or more for independent cells even if
    they have the very same expression, and the chance that such cells would agree as well as these.
    """
    left, right = (np.maximum(rows.sum(axis=1, dtype=np.float64), 1e-12) for rows in (first, second))
    pairs = first + 1j * second  # one pass lines up both counts of each gene
    freedom = np.maximum(np.diff(pairs.indptr) - 1, 1)
    a, b = pairs.data.real, pairs.data.imag
    shared = sparse.csr_array((a * b / (a + b), pairs.indices, pairs.indptr), pairs.shape).sum(axis=1, dtype=np.float64)
    # The sum of (a·right − b·left)² / (a + b) over genes, divided by left·right.
    statistic = np.maximum((left + right) * (1 - shared * (left + right) / (left * right)), 0)
    return statistic / freedom, chdtr(freedom, statistic)
