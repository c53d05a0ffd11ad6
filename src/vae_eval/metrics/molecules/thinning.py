"""Split counts into two independent parts, where they are counts of molecules."""

import numpy as np
from scipy import sparse

# The encoder meets a lower depth than it was trained on, so it keeps most of the molecules.
KEPT = 0.8

_SPARSE_GENE = 0.5  # of the cells detect it
_SINGLE_MOLECULES = 0.25
_FEWEST_DETECTIONS = 200


def thin(counts: sparse.csr_array, rng: np.random.Generator) -> tuple[sparse.csr_array, sparse.csr_array]:
    """Return the kept and the withheld molecules. Given a cell's true rates, the two are independent."""
    kept, withheld = counts.copy(), counts.copy()
    kept.data = rng.binomial(counts.data.astype(np.int64), KEPT).astype(counts.dtype)
    withheld.data -= kept.data
    kept.eliminate_zeros()
    withheld.eliminate_zeros()
    return kept, withheld


def are_molecules(counts: sparse.csr_array) -> bool:
    """Tell UMI counts from fractional estimates and from reads, which count one molecule many times.

    Where most cells have no molecule of a gene, the others mostly have one. Amplified reads are seldom single.
    """
    if not np.array_equal(counts.data, np.rint(counts.data)):
        return False
    detected = np.bincount(counts.indices, minlength=counts.shape[1])
    values = counts.data[detected[counts.indices] <= _SPARSE_GENE * counts.shape[0]]
    return len(values) < _FEWEST_DETECTIONS or bool(np.mean(values == 1) >= _SINGLE_MOLECULES)
