"""The scIB suite for more cells than can each be compared with all others."""

import functools
import math

import numpy as np

from vae_eval.kernels.descent import refined
from vae_eval.kernels.distances import single_precision
from vae_eval.kernels.neighbors import Neighbors, compact_order, roughly_nearest
from vae_eval.metrics.integration import label_kbet
from vae_eval.metrics.integration.label_kbet import LabelKbet
from vae_eval.metrics.integration.scib import CONNECTIVITY_NEIGHBOURS, Suite
from vae_eval.metrics.stats.intervals import Z_95
from vae_eval.results import Estimate

_MIN_CANDIDATES = 2_000
_MIN_LANDMARKS = 500

# Allowances for bias, set against exact values. benchmarks/scib_coverage.py measures the coverage.
_KBET_ALLOWANCE, _KBET_MIN_SPREAD = 0.2, 0.05
_KBET_DESIGN_EFFECT = 10
_CONNECTIVITY_ALLOWANCE = 0.07
_LIKELY_MISS = 0.025


class SampledSuite(Suite):
    """Scores `sample` against all cells. k-means, BRAS and PCR take linear time, and stay exact.

    Graph connectivity and kBET need a graph of all cells, since thinning the cells changes both. They get one in
    which each cell is compared with as many nearby cells as the sample has. The sample shows what that misses.
    """

    def kbet_per_label(self) -> Estimate:
        """Allow for the sampling error and for the bias of the approximate maps."""
        value = super().kbet_per_label().value
        scored = ~np.isnan(self._kbet.passing[:, 0])
        passing, sizes = self._kbet.passing[scored, 0], self.cells.labels.sizes[scored]
        spreads = np.maximum(np.sqrt(passing * (1 - passing)), _KBET_MIN_SPREAD)
        # How far a map is from the exact one: wholly if it rests on landmarks, else as far as its graph.
        inexact = np.where(sizes > 2 * self._landmarks, 1, np.sqrt(self._missed(self._approximate_graph)[scored]))
        # Any change of the map draws other neighbours, and close cells then pass or fail together.
        variances = self._kbet.errors[scored] ** 2 + _KBET_DESIGN_EFFECT * (inexact > 0) * spreads**2 / sizes
        sampling_error = Z_95 * math.sqrt(variances.sum()) / len(sizes)
        margin = math.hypot(sampling_error, _KBET_ALLOWANCE * np.mean(inexact * spreads))
        return Estimate(value, max(0.0, value - margin), min(1.0, value + margin))

    def graph_connectivity(self) -> Estimate:
        """Allow for the links that the graph lacks: each may be a cell's only one, or join a label's two parts."""
        value = super().graph_connectivity().value
        missed = self._missed(self._connectivity_graph)
        margin = _CONNECTIVITY_ALLOWANCE * np.sqrt(missed).mean()  # outliers' links are the first to be missed
        joined = np.mean(self._components[:, 1] * (missed > _LIKELY_MISS))
        return Estimate(value, max(0.0, value - margin), min(1.0, value + margin + joined))

    @property
    def _landmarks(self) -> int:
        return max(_MIN_LANDMARKS, 5 * self.sample.n_uniform // max(20, len(self.cells.members)))

    @functools.cached_property
    def _kbet(self) -> LabelKbet:
        return LabelKbet(self.cells, self._approximate_graph, self._batches, self._landmarks)

    @functools.cached_property
    def _approximate_graph(self) -> Neighbors:
        """The graph of all cells, which is exact for the labels that are wholly in the sample."""
        graph = roughly_nearest(self.cells.points, label_kbet.NEIGHBOURS, max(_MIN_CANDIDATES, self.sample.n_uniform))
        whole = (np.bincount(self._codes) == self.cells.labels.sizes)[self._codes]
        for approximate, exact in zip(graph, self._graph, strict=True):
            approximate[self.sample.rows[whole]] = exact[whole, : label_kbet.NEIGHBOURS]
        return graph

    @functools.cached_property
    def _connectivity_graph(self) -> Neighbors:
        (points,) = single_precision(self.cells.points)
        return refined(points, compact_order(points), *self._approximate_graph, CONNECTIVITY_NEIGHBOURS)

    def _missed(self, graph: Neighbors) -> np.ndarray:
        """Return for each label the share of true neighbours that a graph lacks, with room for unseen cells."""
        indices = graph.indices[self.sample.rows]
        n_sampled = np.bincount(self._codes)
        missed = [(indices != column[:, None]).all(axis=1) for column in self._graph.indices[:, : indices.shape[1]].T]
        return self._label_means(np.mean(missed, axis=0)) + 1 / n_sampled - 1 / self.cells.labels.sizes
