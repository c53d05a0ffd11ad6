"""Tell two embeddings that each come from one modality from two noisy copies of one fused embedding.

Separate encoders disagree because the modalities' values do, so those values explain the difference between them.
Copies differ by noise that the values know nothing of. They also lie closer than measurements could put them, or know
more of the other modality than their own values do.
"""

from collections.abc import Sequence

import numpy as np
from scipy import linalg

from vae_eval.kernels.neighbors import nearest
from vae_eval.metrics.alignment.matching import Metric, coordinates, partner_ranks

_CELLS, _FEWEST_CELLS, _CELLS_PER_COMPONENT = 2_000, 20, 5
_MATCHED = 0.25  # a FOSCTTM above this flatters nothing
_EXPLAINED = 0.1
_NEIGHBOURS = 0.01  # as a share of the cells
_CLOSE, _CLOSE_WITHOUT_VALUES = 0.05, 0.1
_FOREIGN = 0.7
_AMPLE_COMPONENTS = 30  # fewer, from few cells, understate what sparse values know
# With independent noise, even a perfect encoder's two shares sum to less than 1.
_MUTUAL = 1.1


def sign_of_fusion(
    first: np.ndarray, second: np.ndarray, components: Sequence[np.ndarray] | None, metric: Metric
) -> str:
    """Say what shows that the embeddings are copies of one, or nothing if they are not.

    The cells are in a random order. `components` are principal components of each modality's values in these cells.
    """
    first, second = coordinates(first[:_CELLS], second[:_CELLS], metric)
    if len(first) < _FEWEST_CELLS:
        return ""
    sign = _sign(first.astype(np.float64), second.astype(np.float64), components)
    return sign if sign and partner_ranks(first, second)[0].foscttm.mean() <= _MATCHED else ""


def _sign(first: np.ndarray, second: np.ndarray, components: Sequence[np.ndarray] | None) -> str:
    difference = _residual(first - second, first + second)  # a copy may also be shifted or stretched
    # Values of no more dimensions than the embedding may be the embedding itself.
    if components is not None and max(table.shape[1] for table in components) > first.shape[1]:
        own, other = (table[:_CELLS, : len(first) // _CELLS_PER_COMPONENT] for table in components)
        if _explained(difference, np.hstack([own, other]), first + second) > _EXPLAINED:
            return ""
        sides = (first, own, other), (second, other, own)
        mutual = sum(_explained(embedding, theirs, its) for embedding, its, theirs in sides)
        ample = max(own.shape[1], other.shape[1]) >= _AMPLE_COMPONENTS
        if mutual > _MUTUAL or (ample and any(_knows_foreign_values(*side) for side in sides)):
            return "an embedding knows more of the other modality than its own modality's values do"
    gap = min(np.median(np.linalg.norm(each, axis=1)) for each in (difference, first - second))
    close = _CLOSE_WITHOUT_VALUES if components is None else _CLOSE
    # Most cells lie within this of their mean, and so have their neighbours within twice as much.
    radius = np.quantile(np.linalg.norm(first - first.mean(axis=0), axis=1), 0.6)
    if gap >= 2 * radius * close:
        return ""
    reach = np.median(nearest(first, max(1, int(_NEIGHBOURS * len(first)))).distances[:, -1])
    if gap < reach * close:
        return f"cells lie on their partner, at {gap / reach:.1%} of the distance to their neighbours"
    return ""


def _basis(table: np.ndarray) -> np.ndarray:
    return linalg.orth(table - table.mean(axis=0, dtype=np.float64), rcond=1e-6)


def _residual(table: np.ndarray, known: np.ndarray) -> np.ndarray:
    table, basis = table - table.mean(axis=0), _basis(known)
    return table - basis @ (basis.T @ table)


def _explained(table: np.ndarray, by: np.ndarray, given: np.ndarray) -> float:
    """Return the adjusted partial R² of a linear regression, over all columns."""
    before, after = (
        np.square(_residual(table, known)).sum() / max(1, len(known) - 1 - known.shape[1])
        for known in (given, np.hstack([given, by]))
    )
    return float(1 - after / before) if before else 0.0


def _knows_foreign_values(embedding: np.ndarray, own: np.ndarray, other: np.ndarray) -> bool:
    """Say whether the embedding explains most of some direction in the `other` values, beyond what its `own` do."""
    added, foreign = _basis(_residual(embedding, own)), _basis(other)
    # The best direction in a sample looks better than it is, by these factors in large samples.
    ratios = np.array([added.shape[1], foreign.shape[1]]) / (len(own) - own.shape[1])
    limit = _FOREIGN * np.prod(1 + ratios * (1 / _FOREIGN - 1))
    return bool(np.linalg.svd(added.T @ foreign, compute_uv=False).max(initial=0) ** 2 > limit)
