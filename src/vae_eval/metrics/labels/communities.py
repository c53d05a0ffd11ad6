"""Leiden clustering at the resolution that best matches given labels."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np
from scipy import sparse

from vae_eval._team import Turn
from vae_eval.kernels.neighbors import nearest
from vae_eval.metrics.labels.agreement import nmi

RESOLUTIONS = (4.0, 2.8, 2.0, 1.4, 1.0, 0.7, 0.5, 0.35, 0.25, 0.17, 0.12, 0.08, 0.05, 0.03, 0.01)

_generator_in_use = Turn()  # igraph has one generator for the whole process


def best_leiden(
    graph: sparse.csr_array, nodes: np.ndarray, codes: np.ndarray, n_runs: int, rng: np.random.Generator
) -> list[tuple[np.ndarray, float]]:
    """Return, for each of several runs on a symmetric weighted graph, the cells' clusters and the resolution.

    `nodes` and `codes` hold each cell's node in the graph and its label.

    A run clusters the cells once at the finest resolution, and merges those clusters at each of the others, which
    costs next to nothing. The partition with the best NMI is then refined by Leiden on the cells themselves.
    """
    cells = _Network(graph)
    runs = []
    with _seeded(rng):
        for _ in range(n_runs):
            fine = cells.leiden(RESOLUTIONS[0])
            members = sparse.csr_array((np.ones(len(fine)), fine, np.arange(len(fine) + 1)))
            coarse = _Network(members.T @ graph @ members)
            merged = {resolution: coarse.leiden(resolution, n_iterations=2)[fine] for resolution in RESOLUTIONS}
            best = max(merged, key=lambda resolution: nmi(codes, merged[resolution][nodes]))
            runs.append((cells.leiden(best, start=merged[best])[nodes], best))
    return runs


def leiden(graph: sparse.csr_array, resolution: float, rng: np.random.Generator) -> np.ndarray:
    """Cluster the nodes of a symmetric weighted graph."""
    with _seeded(rng):
        return _Network(graph).leiden(resolution, n_iterations=2)


def extended(clusters: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Extend the clusters of the first points to all: each other point joins that of its nearest."""
    fitted, others = np.split(points, [len(clusters)])
    return np.append(clusters, clusters[nearest(fitted, 1, others).indices[:, 0]]) if len(others) else clusters


@contextlib.contextmanager
def _seeded(rng: np.random.Generator) -> Iterator[None]:
    import igraph

    with _generator_in_use:
        igraph.set_random_number_generator(random.Random(int(rng.integers(2**63))))
        try:
            yield
        finally:
            igraph.set_random_number_generator(random)


class _Network:
    """A graph in igraph's form. Loops are dropped, but still count in their node's strength."""

    def __init__(self, graph: sparse.csr_array) -> None:
        import igraph

        upper = sparse.triu(graph, 1, "coo")
        strengths = graph.sum(axis=1, dtype=np.float64)
        self.graph = igraph.GraphBase(graph.shape[0], zip(upper.row.tolist(), upper.col.tolist(), strict=True))
        self.weights = upper.data.tolist()
        self.strengths = strengths.tolist()
        self.total = strengths.sum()

    def leiden(self, resolution: float, start: np.ndarray | None = None, n_iterations: int = 1) -> np.ndarray:
        """Maximise modularity, which is the constant Potts model with nodes weighted by their strength."""
        membership, _ = self.graph.community_leiden(
            edge_weights=self.weights,
            resolution=resolution / self.total,
            normalize_resolution=False,
            initial_membership=None if start is None else start.tolist(),
            n_iterations=n_iterations,
            node_weights=self.strengths,
        )
        return np.array(membership)
