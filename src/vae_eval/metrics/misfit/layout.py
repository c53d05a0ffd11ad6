"""Lay a few thousand points out in the plane by exact t-SNE (van der Maaten and Hinton 2008), and check a layout."""

import numpy as np

from vae_eval._compiling import compiled
from vae_eval.kernels.neighbors import nearest

_NEIGHBOURS = 15
_CHECKED = 750
_EXAGGERATED_STEPS, _STEPS = 100, 300
_EXAGGERATION = 12.0
_LATE_EXAGGERATION = 1.5  # which leaves gaps between clusters, as in a UMAP

f32 = np.float32


def principal_axes(points: np.ndarray, n_dims: int) -> np.ndarray:
    """Project points on their leading principal components, with signs that do not depend on rounding."""
    centred = points - points.mean(axis=0, dtype=np.float64)
    scores = centred @ np.linalg.svd(centred, full_matrices=False)[2][:n_dims].T
    return (scores * np.where((scores**3).sum(axis=0) < 0, -1, 1)).astype(f32)


def tsne(points: np.ndarray) -> np.ndarray:
    """Return two coordinates per point. It starts from their PCA, with equal affinities to the nearest neighbours."""
    start = np.zeros((2, len(points)), f32)
    axes = principal_axes(points, 2).T
    start[: len(axes)] = axes
    if len(points) <= 2 * _NEIGHBOURS or len(axes) < 2 or not start.any():
        return start.T
    start *= 1e-2 / start[0].std()
    return _descend(start, nearest(points, _NEIGHBOURS).indices.astype(np.int64)).T


def neighbours_kept(points: np.ndarray, layout: np.ndarray) -> float:
    """Return the share of each point's 5 nearest neighbours that are among the nearest 2% in a layout.

    The share falls with the number of points, so only the first 750 are taken.
    """
    points, layout = points[:_CHECKED], layout[:_CHECKED]
    if len(points) <= 2 * _NEIGHBOURS:
        return 0.0
    near, shown = nearest(points, 5).indices, nearest(layout, max(5, len(points) // 50)).indices
    return float((near[:, :, None] == shown[:, None]).any(axis=2).mean())


@compiled(error_model="numpy", fastmath=True)
def _repel(x: np.ndarray, y: np.ndarray, out: np.ndarray) -> float:
    """Write each point's repulsion from all others, and return the normaliser of their affinities."""
    total = 0.0
    for i in range(len(x)):
        along, across, affinity = f32(0), f32(0), f32(-1)
        for j in range(len(x)):
            dx, dy = x[i] - x[j], y[i] - y[j]
            q = f32(1) / (f32(1) + dx * dx + dy * dy)
            along, across, affinity = along + q * q * dx, across + q * q * dy, affinity + q
        out[0, i], out[1, i] = along, across
        total += float(affinity)
    return total


@compiled(error_model="numpy")
def _descend(places: np.ndarray, neighbours: np.ndarray) -> np.ndarray:
    n = places.shape[1]
    force, velocity = np.empty((2, n), f32), np.zeros((2, n), f32)
    for step in range(_STEPS):
        exaggeration = _EXAGGERATION if step < _EXAGGERATED_STEPS else _LATE_EXAGGERATION
        force *= f32(1 / _repel(places[0], places[1], force))
        for i in range(n):
            for j in neighbours[i]:
                dx, dy = places[0, i] - places[0, j], places[1, i] - places[1, j]
                pull = exaggeration / (2 * neighbours.size * (1 + dx * dx + dy * dy))
                force[0, i], force[1, i] = force[0, i] - pull * dx, force[1, i] - pull * dy
                force[0, j], force[1, j] = force[0, j] + pull * dx, force[1, j] + pull * dy
        velocity *= f32(0.8)
        velocity += force * f32(n / exaggeration)
        places += velocity
    return places
