"""Tell counts from normalised values, and put counts on the log scale."""

from typing import Any, Literal

import numpy as np
from scipy import sparse

Scale = Literal["counts", "estimates", "normalised", "log", "signed"]

DESCRIPTIONS: dict[Scale, str] = {
    "counts": "raw counts",
    "estimates": "fractional count estimates",
    "normalised": "counts scaled to a common total",
    "log": "log-normalised values",
    "signed": "scaled or centred values, some of them negative",
}

LARGEST_LOG = 20.0  # log2 of a million
_NEARLY_WHOLE = 0.02  # as are small counts that were corrected for UMI collisions


def scale_of(block: Any, *, expect_counts: bool = False) -> Scale:
    """Recognise the scale of a sample of cells (a few hundred suffice).

    Small fractional values can be logs or estimated counts. They are taken for logs, unless we `expect_counts` and
    they bear no mark of logs.
    """
    block = sparse.csr_array(block, dtype=np.float64, copy=True)
    block.eliminate_zeros()
    values = block.data
    if (values < 0).any():
        return "signed"
    if np.array_equal(values, np.rint(values)):
        return "counts"
    if values.max() < LARGEST_LOG and (not expect_counts or _has_marks_of_logs(block)):
        return "log"
    # Scaling leaves equal totals or, once genes are dropped, multiples of one step in each cell.
    lengths = np.diff(block.indptr)
    starts, lengths = block.indptr[:-1][lengths > 0], lengths[lengths > 0]
    totals, steps = np.add.reduceat(values, starts), np.minimum.reduceat(values, starts)
    multiples = values / np.repeat(steps, lengths)
    regular = np.maximum.reduceat(np.abs(multiples - np.rint(multiples)), starts) < 0.01
    rescaled = regular & (np.abs(steps - np.rint(steps)) > _NEARLY_WHOLE)
    return "normalised" if totals.std() < 1e-3 * totals.mean() or rescaled.mean() > 0.5 else "estimates"


def _has_marks_of_logs(block: sparse.csr_array) -> bool:
    """Look for what normalising and logging leave: equal totals or whole numbers before the log, or tied values."""
    block = block[np.diff(block.indptr) > 0]
    starts, lengths = block.indptr[:-1], np.diff(block.indptr)
    for base in (np.e, 2, 10):
        unlogged = base**block.data - 1
        totals = np.add.reduceat(unlogged, starts)
        if (len(totals) > 1 and totals.std() < 1e-3 * totals.mean()) or np.allclose(unlogged, np.rint(unlogged), 1e-5):
            return True
    smallest = np.minimum.reduceat(block.data, starts)
    tied = np.add.reduceat(block.data == np.repeat(smallest, lengths), starts, dtype=int) > 1
    # Counts this small always include some of 1 or less.
    return bool(np.mean((tied | (smallest > 1)) & (np.abs(smallest - np.rint(smallest)) > _NEARLY_WHOLE)) > 0.5)


def log_normalise(block: Any, target: float) -> Any:
    """Scale each cell to `target` counts and take log1p. The block stays as it was, and the result as sparse."""
    totals = np.asarray(block.sum(axis=1)).ravel()
    factors = (target / np.where(totals > 0, totals, 1)).astype(np.float32)
    if not sparse.issparse(block):
        return np.log1p(block * factors[:, None])
    values = np.repeat(factors.astype(np.result_type(factors, block.dtype)), np.diff(block.indptr))
    values *= block.data
    np.log(np.add(values, 1, out=values), out=values)  # unlike log1p, this is vectorised on every processor
    return sparse.csr_array((values, block.indices, block.indptr), shape=block.shape)
