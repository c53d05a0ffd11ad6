"""Find the populations that batches share, without labels and without the embedding under test."""

import numpy as np
from scipy import sparse

from vae_eval.kernels.neighbors import nearest
from vae_eval.metrics.integration.cells import members_of
from vae_eval.metrics.labels.communities import extended, leiden

_WITHIN_BATCH = 10
_ACROSS_BATCHES = 30
_FEWEST_ACROSS = 3
_RESOLUTION = 0.5


def shared_populations(
    components: np.ndarray, batches: np.ndarray, n_fitted: int, rng: np.random.Generator
) -> np.ndarray:
    """Cluster cells, in random order, on a graph that links them within batches and by mutual nearest neighbours.

    Mutual neighbours (Haghverdi et al. 2018) join a cell type across batches however far the batches lie apart. A
    type that only one batch has finds few of them, and stays a population of its own. Cells after the first
    `n_fitted` take the population of their nearest fitted cell.
    """
    points = np.zeros_like(components)
    for rows in members_of(batches, batches.max() + 1):
        points[rows] = components[rows] - components[rows].mean(axis=0) if len(rows) else 0
    points /= np.maximum(np.linalg.norm(points, axis=1, keepdims=True), 1e-12)
    fitted = points[:n_fitted]
    members = [rows for rows in members_of(batches[:n_fitted], batches.max() + 1) if len(rows) > 1]
    if len(members) < 2:
        return np.zeros(len(points), int)

    k_across = max(_FEWEST_ACROSS, _ACROSS_BATCHES // max(1, len(members) - 1))
    within, across = [], []
    for rows in members:
        within.append((rows, rows[nearest(fitted[rows], min(_WITHIN_BATCH, len(rows) - 1)).indices]))
        others = np.setdiff1d(np.arange(len(fitted)), rows)
        across.append((others, rows[nearest(fitted[rows], min(k_across, len(rows)), queries=fitted[others]).indices]))
    one_way = _graph(across, len(fitted))
    graph = _graph(within, len(fitted)) / 2 + one_way.minimum(one_way.T)
    return extended(leiden(sparse.csr_array(graph + graph.T), _RESOLUTION, rng), points)


def _graph(searches: list[tuple[np.ndarray, np.ndarray]], n_cells: int) -> sparse.csr_array:
    """Link each search's cells to their rows of neighbours."""
    sources = np.concatenate([np.repeat(cells, neighbors.shape[1]) for cells, neighbors in searches])
    targets = np.concatenate([neighbors.ravel() for _, neighbors in searches])
    return sparse.csr_array((np.ones(len(sources)), (sources, targets)), (n_cells, n_cells))
