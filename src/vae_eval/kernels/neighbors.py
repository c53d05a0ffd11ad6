"""Exact nearest neighbours."""

import numpy as np


def nearest(points: np.ndarray, k: int, queries: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Return indices and distances of the `k` points nearest to each query, nearest first.

    Without `queries`, each point is one, and is left out of its own neighbours.
    """
    from sklearn.neighbors import NearestNeighbors

    distances, indices = NearestNeighbors(n_neighbors=k).fit(points).kneighbors(queries)
    return indices.astype(np.int32), distances.astype(np.float32)
