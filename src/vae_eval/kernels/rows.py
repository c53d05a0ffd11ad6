"""Single passes over CSR rows: fingerprints, totals and histograms."""

import numpy as np

from vae_eval._compiling import kernel


def summarise(
    indptr: np.ndarray, indices: np.ndarray, values: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Summarise float32 CSR rows.

    Returns each row's fingerprint, total and number of non-zero values, and for the whole block
    its minimum and the number of values that are not whole. A total is NaN or infinite
    if any value in its row is.
    """
    n_rows = len(indptr) - 1
    by_row = np.zeros(n_rows, np.uint64), np.zeros(n_rows), np.zeros(n_rows, np.int32)
    return *by_row, np.array(_summarise(indptr, indices, values, values.view(np.uint32), *by_row), np.float64)


@kernel()
def _summarise(
    indptr: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    bits: np.ndarray,
    fingerprints: np.ndarray,
    totals: np.ndarray,
    detected: np.ndarray,
) -> tuple[np.float32, int]:
    lowest = np.float32(0)
    fractional = 0
    for row in range(len(totals)):
        fingerprint, total, n_detected = np.uint64(0), 0.0, 0
        for i in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            value = values[i]
            mixed = ((np.uint64(indices[i]) << np.uint64(32)) | np.uint64(bits[i])) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)
            # A sum does not depend on the order in which the row is stored.
            fingerprint += mixed if value != 0 else np.uint64(0)
            total += value
            n_detected += value != 0
            fractional += value != np.rint(value)
            lowest = value if value < lowest else lowest
        fingerprints[row], totals[row], detected[row] = fingerprint, total, n_detected
    return lowest, fractional


@kernel()
def tally(
    indptr: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    groups: np.ndarray,
    sums: np.ndarray,
    histogram: np.ndarray,
    others: np.ndarray,
) -> int:
    """Add CSR rows to the `sums` of their groups, and count in `histogram[column, value]` the whole values that fit.

    The positions of all other values are written to `others`, and their number is returned.
    """
    n_others = 0
    for row in range(len(groups)):
        group_sums = sums[groups[row]]
        for i in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            column, value = np.uint32(indices[i]), values[i]
            group_sums[column] += value
            if 0 <= value < histogram.shape[1] and value == np.int64(value):
                histogram[column, np.int64(value)] += 1
            else:
                others[n_others] = i
                n_others += 1
    return n_others
