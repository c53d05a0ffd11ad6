"""Graphs over nearest neighbours."""

import math

import numpy as np
from scipy import sparse

from vae_eval.kernels import threads

NEIGHBOURS = 14  # scanpy's 15 include the cell itself

_BLOCK = 2048
_SMALLEST_WIDTH = 1e-3
_MAX_STEPS = 64


def fuzzy_graph(indices: np.ndarray, distances: np.ndarray) -> sparse.csr_array:
    """Return UMAP's symmetric graph from each cell's nearest others."""
    return fuzzy_union(directed_graph(indices, memberships(distances)))


def memberships(distances: np.ndarray) -> np.ndarray:
    """Weigh each cell's `k` nearest others as UMAP does: 1 for the nearest, falling so as to sum to log2(k + 1)."""
    weights = np.empty(distances.shape, np.float32)
    k = distances.shape[1]
    target = math.log2(k + 1)

    def work(span: slice) -> None:
        block = distances[span]
        nearest = block.min(axis=1, where=block > 0, initial=np.inf, keepdims=True)
        mean = block.sum(axis=1, keepdims=True) / (k + 1)
        gaps = np.maximum(block - nearest, 0) / np.where(mean > 0, mean, 1)
        rates = np.zeros(len(block), np.float32)
        # The log of the sum is convex in the rate, so Newton's steps climb to the root from 0 without passing it.
        for _ in range(_MAX_STEPS):
            kernel = np.exp(gaps * -rates[:, None], out=weights[span])
            total = np.einsum("ij->i", kernel)
            excess = np.log(total / target)
            if not np.any((excess > 1e-6) & (rates < 1 / _SMALLEST_WIDTH)):
                break
            slope = np.maximum(np.einsum("ij,ij->i", kernel, gaps) / total, 1e-20)
            rates = np.minimum(rates + np.maximum(excess, 0) / slope, 1 / _SMALLEST_WIDTH)

    threads.run(work, threads.spans(len(distances), _BLOCK))
    return weights


def interpolated(values: np.ndarray, indices: np.ndarray, distances: np.ndarray) -> np.ndarray:
    """Give each cell the mean of its neighbours' rows of `values`, weighed by their memberships."""
    weights = memberships(distances)
    weights /= weights.sum(axis=1, keepdims=True)
    starts = np.arange(0, indices.size + 1, indices.shape[1])
    return sparse.csr_array((weights.ravel(), indices.ravel(), starts), (len(indices), len(values))) @ values


def directed_graph(indices: np.ndarray, weights: np.ndarray) -> sparse.csr_array:
    """Link each cell to its neighbours, except where the weight is 0."""
    linked = weights > 0
    starts = np.append(0, np.cumsum(linked.sum(axis=1))).astype(np.int32 if indices.size < 2**30 else np.int64)
    return sparse.csr_array((weights[linked], indices[linked], starts), shape=(len(indices),) * 2)


def fuzzy_union(graph: sparse.csr_array) -> sparse.csr_array:
    """Make weights symmetric, as the chance that either direction holds."""
    backward = graph.T.tocsr()
    forward = backward.T.tocsr()  # now with sorted rows, which SciPy merges much faster
    return forward + backward - forward.multiply(backward)
