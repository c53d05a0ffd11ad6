"""Tell a noisy copy of a cell from another cell of the same kind."""

import numpy as np
from scipy import sparse
from scipy.special import chdtr


def poisson_distance(first: sparse.csr_array, second: sparse.csr_array) -> tuple[np.ndarray, np.ndarray]:
    """Compare each pair of rows of counts with what Poisson noise alone would give.

    Returns the chi-square statistic per degree of freedom, which is about 1 or more for independent cells even if
    they have the very same expression, and the chance that such cells would agree as well as these.
    """
    totals = [np.maximum(rows.sum(axis=1, dtype=np.float64), 1e-12)[:, None] for rows in (first, second)]
    pooled = first + second
    difference = sparse.csr_array(first * totals[1] - second * totals[0])
    statistic = (difference.power(2) * pooled.astype(np.float64).power(-1.0)).sum(axis=1) / (totals[0] * totals[1])[
        :, 0
    ]
    freedom = np.maximum((pooled > 0).sum(axis=1) - 1, 1)
    return statistic / freedom, chdtr(freedom, statistic)
