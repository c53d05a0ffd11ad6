"""How well one labelling predicts another."""

import numpy as np
from scipy import sparse


def predictability(labels: np.ndarray, groups: np.ndarray) -> float:
    """Return Goodman and Kruskal's λ: the share of errors in guessing a label that knowing the group removes.

    Both are codes, and cells with -1 in either are left out.
    """
    known = (labels >= 0) & (groups >= 0)
    if not known.any():
        return 0.0
    table = sparse.csr_array((np.ones(known.sum()), (groups[known], labels[known])))
    majority = table.sum(axis=0).max()
    return float((table.max(axis=1).sum() - majority) / max(1, known.sum() - majority))
