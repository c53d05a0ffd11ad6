"""Seeded k-means."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from vae_eval.kernels import threads
from vae_eval.kernels.distances import PANEL, aligned, pack, single_precision, standard_order, to_packed
from vae_eval.kernels.lloyd import reassign
from vae_eval.metrics.agreement import nmi

_STARTS, _TYPICAL_STARTS = 10, 24
_LIKE_NMI = 0.05
_START_POINTS, _START_POINTS_PER_CLUSTER = 5_000, 50
_MAX_STEPS = 300
_SETTLED_SHARE = 1e-4


class _Run(NamedTuple):
    cost: float
    centres: np.ndarray
    clusters: np.ndarray


def kmeans(points: np.ndarray, n_clusters: int, rng: np.random.Generator) -> np.ndarray:
    """Return each point's cluster, from the best of ten greedy k-means++ starts.

    On large data the starts compete on a sample, and the winner is refined on all points. The result
    does not depend on the order of the rows. Clusters can stay empty where there are too few distinct points.
    """
    return _cluster(points, n_clusters, rng, _STARTS, lambda runs, _: min(runs, key=lambda run: run.cost))


def typical_kmeans(points: np.ndarray, codes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Make a cluster per class as a single start most often does: of many, the one whose NMI most others are near."""

    def commonest(runs: list[_Run], rows: np.ndarray) -> _Run:
        scores = np.array([nmi(codes[rows], run.clusters) for run in runs])
        return runs[np.exp(-(((scores - scores[:, None]) / _LIKE_NMI) ** 2)).sum(axis=1).argmax()]

    return _cluster(points, int(codes.max()) + 1, rng, _TYPICAL_STARTS, commonest)


def _cluster(
    points: np.ndarray,
    n_clusters: int,
    rng: np.random.Generator,
    n_starts: int,
    choose: Callable[[list[_Run], np.ndarray], _Run],
) -> np.ndarray:
    if not 1 <= n_clusters <= len(points):
        raise ValueError(f"Cannot make {n_clusters} clusters of {len(points)} points.")
    order = standard_order(points)
    (points,) = single_precision(points[order])
    size = max(_START_POINTS, _START_POINTS_PER_CLUSTER * n_clusters)
    drawn = rng.choice(len(points), size, replace=False) if size < len(points) else slice(None)
    sample = points[drawn]
    panels = pack(sample)
    runs = threads.run(lambda own: _lloyd(sample, panels, _seeds(sample, panels, n_clusters, own)), rng.spawn(n_starts))
    chosen = choose(runs, order[drawn])
    found = np.empty(len(points), np.int32)
    found[order] = (_lloyd(points, pack(points), chosen.centres) if size < len(points) else chosen).clusters
    return found


def _seeds(points: np.ndarray, panels: np.ndarray, n_clusters: int, rng: np.random.Generator) -> np.ndarray:
    """Draw centres one by one, each the best of a few candidates weighted by their squared distance."""
    n = len(points)
    chosen = [rng.integers(n)]
    costs = to_packed(points[chosen], panels)[0, :n]
    for _ in range(1, n_clusters):
        ladder = np.cumsum(costs, dtype=np.float64)
        candidates = np.searchsorted(ladder, rng.random(2 + int(math.log(n_clusters))) * ladder[-1])
        options = np.minimum(to_packed(points[candidates], panels)[:, :n], costs)
        best = options.sum(axis=1, dtype=np.float64).argmin()
        chosen.append(candidates[best])
        costs = options[best]
    return points[chosen]


def _lloyd(points: np.ndarray, panels: np.ndarray, centres: np.ndarray) -> _Run:
    """Refine centres until next to no point moves."""
    clusters, costs = np.full(len(points), -1, np.int32), np.empty(len(points), np.float32)
    sums, sizes, tile = np.zeros(centres.shape), np.zeros(len(centres)), aligned(len(centres), PANEL)
    for _ in range(_MAX_STEPS):
        if reassign(points, panels, centres, clusters, sums, sizes, costs, tile) <= _SETTLED_SHARE * len(points):
            break
        np.divide(sums, sizes[:, None], out=centres, where=sizes[:, None] > 0)
    return _Run(float(costs.sum(dtype=np.float64)), centres, clusters)
