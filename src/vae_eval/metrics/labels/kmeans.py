"""Seeded k-means."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from vae_eval.kernels import threads
from vae_eval.kernels.distances import PANEL, aligned, pack, single_precision, standard_order
from vae_eval.kernels.lloyd import add_seeds, reassign
from vae_eval.metrics.labels.agreement import nmi

_STARTS, _TYPICAL_STARTS = 10, 24
_NMI_BANDWIDTH = 0.05
_START_POINTS, _START_POINTS_PER_CLUSTER = 5_000, 50
_MAX_STEPS = 300
_CONVERGED_SHARE = 1e-4
_BLOCK = 2**16


class _Run(NamedTuple):
    centres: np.ndarray
    clusters: np.ndarray


def kmeans(points: np.ndarray, n_clusters: int, rng: np.random.Generator) -> np.ndarray:
    """Return each point's cluster, from the best of ten greedy k-means++ starts.

    On large data the starts compete on a sample, and the winner is refined on all points. The result
    does not depend on the order of the rows. Clusters can stay empty where there are too few distinct points.
    """

    def lowest_inertia(runs: list[_Run], sample: np.ndarray, _: np.ndarray) -> _Run:
        return min(runs, key=lambda run: np.square(sample - run.centres[run.clusters]).sum(dtype=np.float64))

    return _cluster(points, n_clusters, rng, _STARTS, lowest_inertia)


def typical_kmeans(points: np.ndarray, codes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Cluster as a typical single k-means start does: of many starts, take the one at the mode of their NMI."""

    def modal(runs: list[_Run], _: np.ndarray, rows: np.ndarray) -> _Run:
        scores = np.array([nmi(codes[rows], run.clusters) for run in runs])
        return runs[np.exp(-(((scores - scores[:, None]) / _NMI_BANDWIDTH) ** 2)).sum(axis=1).argmax()]

    return _cluster(points, int(codes.max()) + 1, rng, _TYPICAL_STARTS, modal)


def _cluster(
    points: np.ndarray,
    n_clusters: int,
    rng: np.random.Generator,
    n_starts: int,
    choose: Callable[[list[_Run], np.ndarray, np.ndarray], _Run],
) -> np.ndarray:
    if not 1 <= n_clusters <= len(points):
        raise ValueError(f"Cannot make {n_clusters} clusters of {len(points)} points.")
    order = standard_order(points)
    (points,) = single_precision(points[order])
    size = max(_START_POINTS, _START_POINTS_PER_CLUSTER * n_clusters)
    drawn = rng.choice(len(points), size, replace=False) if size < len(points) else slice(None)
    sample = points[drawn]
    panels = pack(sample)
    runs = threads.run(lambda child: _lloyd(sample, _seeds(sample, panels, n_clusters, child)), rng.spawn(n_starts))
    chosen = choose(runs, sample, order[drawn])
    clusters = np.empty(len(points), np.int32)
    clusters[order] = (_lloyd(points, chosen.centres) if size < len(points) else chosen).clusters
    return clusters


def _seeds(points: np.ndarray, panels: np.ndarray, n_clusters: int, rng: np.random.Generator) -> np.ndarray:
    """Draw centres one by one, each the best of a few candidates weighted by their squared distance."""
    seeds = points[np.full(n_clusters, rng.integers(len(points)))]
    n_trials = 2 + int(math.log(n_clusters))
    buffers = aligned(n_trials, points.shape[1]), aligned(n_trials, len(panels) * PANEL)
    add_seeds(points, panels, rng.random((n_clusters - 1, n_trials)), seeds, *buffers)
    return seeds


def _lloyd(points: np.ndarray, centres: np.ndarray) -> _Run:
    """Refine centres until almost no point moves."""
    clusters, margins = np.full(len(points), -1, np.int32), np.zeros(len(points), np.float32)
    drifts = np.zeros(len(centres), np.float32)
    spans = threads.spans(len(points), _BLOCK)
    sums = np.zeros((len(spans), len(centres), points.shape[1] + 1))
    buffers = aligned(len(spans), sum(centres.shape), PANEL)

    def step(block: int) -> int:
        span = spans[block]
        return reassign(points[span], centres, drifts, clusters[span], margins[span], sums[block], buffers[block])

    for _ in range(_MAX_STEPS):
        moved = sum(threads.run(step, range(len(spans)))) if len(spans) > 1 else step(0)
        if moved <= _CONVERGED_SHARE * len(points):
            break
        totals = sums.sum(axis=0)
        before = centres.copy()
        np.divide(totals[:, :-1], totals[:, -1:], out=centres, where=totals[:, -1:] > 0)
        before -= centres
        np.sqrt(np.einsum("ij,ij->i", before, before), out=drifts)
        drifts += drifts.max()
    return _Run(centres, clusters)
