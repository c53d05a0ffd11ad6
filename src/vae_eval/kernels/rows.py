"""One pass over the rows of a matrix: what each holds, and a fingerprint to know it by."""

import numpy as np
from numba import njit


@njit(nogil=True, cache=True)
def summarise(
    indptr: np.ndarray, indices: np.ndarray, values: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Summarise float32 CSR rows.

    Returns each row's fingerprint, total and number of non-zero values, and for the whole block
    its minimum and the number of values that are not whole. A total is NaN or infinite
    if any value in its row is.
    """
    n_rows = len(indptr) - 1
    fingerprints = np.zeros(n_rows, np.uint64)
    totals = np.zeros(n_rows)
    detected = np.zeros(n_rows, np.int32)
    bits = values.view(np.uint32)
    lowest, fractional = np.float32(0), 0
    for row in range(n_rows):
        fingerprint, total, found = np.uint64(0), 0.0, 0
        for i in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            value = values[i]
            mixed = ((np.uint64(indices[i]) << np.uint64(32)) | np.uint64(bits[i])) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)
            # A sum does not depend on the order in which the row is stored.
            fingerprint += mixed if value != 0 else np.uint64(0)
            total += value
            found += value != 0
            fractional += value != np.rint(value)
            lowest = min(lowest, value)
        fingerprints[row], totals[row], detected[row] = fingerprint, total, found
    return fingerprints, totals, detected, np.array([lowest, fractional], np.float64)


@njit(nogil=True, cache=True)
def tally(
    indptr: np.ndarray, indices: np.ndarray, values: np.ndarray, groups: np.ndarray, sums: np.ndarray, often: np.ndarray
) -> np.ndarray:
    """Add CSR rows to the `sums` of their groups, and count in `often[column, value]` the whole values that fit.

    Returns the places of all other values.
    """
    others, n_others = np.empty(len(values), np.int64), 0
    for row in range(len(groups)):
        own = sums[groups[row]]
        for i in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            column, value = np.uint32(indices[i]), values[i]
            own[column] += value
            if 0 <= value < often.shape[1] and value == int(value):
                often[column, int(value)] += 1
            else:
                others[n_others] = i
                n_others += 1
    return others[:n_others]
