"""The scIB suite for more cells than can each be compared with all others."""

import functools
import math

import numpy as np

from vae_eval.kernels.descent import refined
from vae_eval.kernels.distances import single_precision
from vae_eval.kernels.neighbors import Neighbors, compact_order, roughly_nearest
from vae_eval.metrics.integration import label_kbet
from vae_eval.metrics.integration.cells import EmbeddedCells
from vae_eval.metrics.integration.label_kbet import LabelKbet
from vae_eval.metrics.integration.scib import CONNECTIVITY_NEIGHBOURS, Suite
from vae_eval.metrics.stats.intervals import Z_95, around
from vae_eval.metrics.stats.sampling import Sample
from vae_eval.results import Estimate

_FEWEST_CANDIDATES = 2_000
_FEWEST_LANDMARKS = 500

# Allowances for bias, set against exact values. benchmarks/scib_coverage.py measures the coverage.
_KBET_ALLOWANCE, _KBET_LEAST_SPREAD = 0.2, 0.05
_KBET_ALIKE = 10
_CONNECTIVITY_ALLOWANCE = 0.07
_LIKELY_MISS = 0.025


class SampledSuite(Suite):
    """Scores `sample` against all cells. k-means, BRAS and PCR take linear time, and stay exact.

    Graph connectivity and kBET need a graph of all cells, since thinning the cells changes both. They get one in
    which each cell is compared with as many nearby cells as the sample has. The sample shows what that misses.
    """

    def __init__(
        self,
        cells: EmbeddedCells,
        rng: np.random.Generator,
        unintegrated: np.ndarray | str,
        notes: dict[str, str],
        sample: Sample,
    ) -> None:
        super().__init__(cells, rng, unintegrated, notes)
        self.sample = sample
        self._codes = cells.labels.codes[sample.rows]
        self._landmarks = max(_FEWEST_LANDMARKS, 5 * sample.n_uniform // max(20, len(cells.members)))

    def kbet_per_label(self) -> Estimate:
        """Allow for the sampling error and for the bias of the approximate maps."""
        value = super().kbet_per_label().value
        scored = ~np.isnan(self._kbet.passing[:, 0])
        passing, sizes = self._kbet.passing[scored, 0], self.cells.labels.sizes[scored]
        spreads = np.maximum(np.sqrt(passing * (1 - passing)), _KBET_LEAST_SPREAD)
        # How far a map is from the exact one: wholly if it rests on landmarks, else as far as its graph.
        inexact = np.where(sizes > 2 * self._landmarks, 1, np.sqrt(self._missed(self._rough)[scored]))
        # Any change of the map draws other neighbours, and close cells then pass or fail together.
        variances = self._kbet.errors[scored] ** 2 + _KBET_ALIKE * (inexact > 0) * spreads**2 / sizes
        chance, bias = Z_95 * math.sqrt(variances.sum()) / len(sizes), float(np.mean(inexact * spreads))
        reach = math.hypot(chance, _KBET_ALLOWANCE * bias)
        return Estimate(value, max(0.0, value - reach), min(1.0, value + reach))

    def graph_connectivity(self) -> Estimate:
        """Allow for the links that the graph lacks: each may be a cell's only one, or join a label's two parts."""
        value, missed = super().graph_connectivity().value, self._missed(self._close)
        reach = _CONNECTIVITY_ALLOWANCE * np.sqrt(missed).mean()  # the first links to be missed are outliers' only ones
        joined = np.mean(self._parts[:, 1] * (missed > _LIKELY_MISS))
        return Estimate(value, max(0.0, value - reach), min(1.0, value + reach + joined))

    def _over_cells(self, values: np.ndarray, shares: np.ndarray) -> Estimate:
        offsets = values - self._label_means(values)[self._codes]
        pull = (shares / shares.sum() / np.bincount(self._codes, self.sample.weights))[self._codes]
        return around(
            super()._over_cells(values, shares).value, self.sample.error(offsets * pull * self.sample.weights)
        )

    def _median(self, values: np.ndarray) -> Estimate:
        """Take the quantiles that the sampled share of cells below the median could stand for (Woodruff 1952)."""
        weights = self.sample.weights
        reach = Z_95 * self.sample.error(weights / weights.sum() / 2)
        levels = np.clip([0.5, 0.5 - reach, 0.5 + reach], 0, 1)
        order = np.argsort(values)
        return Estimate(
            *np.interp(levels, (np.cumsum(weights[order]) - weights[order] / 2) / weights.sum(), values[order])
        )

    @functools.cached_property
    def _kbet(self) -> LabelKbet:
        return LabelKbet(self.cells, self._rough, self._batches, self._landmarks)

    @functools.cached_property
    def _rough(self) -> Neighbors:
        """The graph of all cells, which is exact for the labels that are wholly in the sample."""
        graph = roughly_nearest(
            self.cells.points, label_kbet.NEIGHBOURS, max(_FEWEST_CANDIDATES, self.sample.n_uniform)
        )
        whole = (np.bincount(self._codes) == self.cells.labels.sizes)[self._codes]
        for rough, exact in zip(graph, self._graph, strict=True):
            rough[self.sample.rows[whole]] = exact[whole, : label_kbet.NEIGHBOURS]
        return graph

    @functools.cached_property
    def _close(self) -> Neighbors:
        (points,) = single_precision(self.cells.points)
        return refined(points, compact_order(points), *self._rough, CONNECTIVITY_NEIGHBOURS)

    def _missed(self, graph: Neighbors) -> np.ndarray:
        """Return for each label the share of true neighbours that a graph lacks, with room for unseen cells."""
        found, seen = graph[0][self.sample.rows], np.bincount(self._codes)
        lacking = [(found != column[:, None]).all(axis=1) for column in self._graph[0][:, : found.shape[1]].T]
        return self._label_means(np.mean(lacking, axis=0)) + 1 / seen - 1 / self.cells.labels.sizes
