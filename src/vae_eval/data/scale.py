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

_LARGEST_LOG = 20.0  # log2 of a million


def scale_of(block: Any) -> Scale:
    """Recognise the scale of a sample of cells (a few hundred suffice)."""
    block = sparse.csr_array(block, dtype=np.float64, copy=True)
    block.eliminate_zeros()
    values = block.data
    if (values < 0).any():
        return "signed"
    if np.array_equal(values, np.rint(values)):
        return "counts"
    if values.max() < _LARGEST_LOG:
        return "log"
    # Scaling leaves equal totals or, once genes are dropped, multiples of one step in each cell.
    lengths = np.diff(block.indptr)
    starts, lengths = block.indptr[:-1][lengths > 0], lengths[lengths > 0]
    totals, steps = np.add.reduceat(values, starts), np.minimum.reduceat(values, starts)
    multiples = values / np.repeat(steps, lengths)
    regular = np.maximum.reduceat(np.abs(multiples - np.rint(multiples)), starts) < 0.01
    rescaled = regular & (np.abs(steps - np.rint(steps)) > 1e-4)
    return "normalised" if totals.std() < 1e-3 * totals.mean() or rescaled.mean() > 0.5 else "estimates"


def log_normalise(block: Any, target: float) -> Any:
    """Scale each cell to `target` counts and take log1p. The block stays as it was, and the result as sparse."""
    totals = np.asarray(block.sum(axis=1)).ravel()
    factors = (target / np.where(totals > 0, totals, 1)).astype(np.float32)
    if not sparse.issparse(block):
        return np.log1p(block * factors[:, None])
    values = np.repeat(factors.astype(np.result_type(factors, block.dtype)), np.diff(block.indptr))
    np.log1p(np.multiply(values, block.data, out=values), out=values)
    return sparse.csr_array((values, block.indices, block.indptr), shape=block.shape)
