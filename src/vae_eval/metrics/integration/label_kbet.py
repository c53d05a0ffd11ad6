"""scIB's kBET within each label, on neighbourhoods in the label's diffusion map."""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.sparse.csgraph import connected_components

from vae_eval.kernels import threads
from vae_eval.kernels.distances import standard_order
from vae_eval.kernels.neighbors import Neighbors, nearest, nearest_others
from vae_eval.metrics.integration.cells import EmbeddedCells
from vae_eval.metrics.integration.neighborhoods import kbet_rejections
from vae_eval.metrics.linalg.diffusion import diffusion_map
from vae_eval.metrics.linalg.graph import directed_graph, fuzzy_graph, fuzzy_union, interpolated, memberships
from vae_eval.metrics.stats.sampling import complete_sample, stratified

NEIGHBOURS = 49
SMALLEST_K = 10

_ALPHA = 0.05
_LARGEST_K = 70
_MIN_CONNECTED_SHARE = 0.75
_DIFFUSION_DIMS = 100
_NEAREST_LANDMARKS = 15


@dataclass(frozen=True)
class _LabelMap:
    """The cells of a label that are tested on `k` neighbours, and the coordinates of the last of them, or of all."""

    code: int
    rows: np.ndarray
    k: int
    coordinates: np.ndarray


class LabelKbet:
    """The test of every label, given each cell's neighbours and a function from rows to real and shuffled batches.

    A label of over twice `landmarks` cells has its map computed on that many. All its cells are placed in the map,
    and a sample is tested against them all: on fewer cells, neighbourhoods would be wider and pass more often.

    Attributes
    ----------
    passing
        Per label, the share of cells that pass with real and with shuffled batches. NaN for a skipped label.
    errors
        The standard error of the first, from sampling.
    rejected, weights
        Per cell: whether it failed, and how many cells it stands for. Those apart from their label count as failed.
    """

    def __init__(
        self,
        cells: EmbeddedCells,
        graph: Neighbors,
        batches: Callable[[np.ndarray], list[np.ndarray]],
        landmarks: int = sys.maxsize,
    ) -> None:
        self._cells, self._batches, self._landmarks = cells, batches, landmarks
        self._indices, self._distances = graph.first(NEIGHBOURS)
        self._positions = np.empty(len(cells), np.int32)
        self.passing, self.errors = np.zeros((len(cells.members), 2)), np.zeros(len(cells.members))
        self.rejected, self.weights = np.ones(len(cells)), np.ones(len(cells))

        def work(code: int) -> None:
            if (label := self._map(code)) is not None:
                self._test(label)

        threads.run(work, np.argsort(-cells.labels.sizes).tolist(), "kBET")

    def _map(self, code: int) -> _LabelMap | None:
        """Map a label, unless it cannot be tested or fails as a whole."""
        rows = self._cells.members[code]
        points = self._cells.points
        batches = self._cells.batches.codes
        n_batches = int(np.count_nonzero(np.bincount(batches[rows])))
        k = min(_LARGEST_K, max(SMALLEST_K, len(rows) // (4 * n_batches)))
        if n_batches < 2 or len(rows) <= k + 1:  # a neighbourhood of the whole label could not fail
            self.passing[code] = math.nan
            return None
        whole = len(rows) / 2 <= self._landmarks
        rows = rows[standard_order(points[rows])] if whole else rows
        self._positions[rows] = np.arange(len(rows))
        linked = self._indices[rows]
        same_label = self._cells.labels.codes[linked] == code
        linked = self._positions[linked]
        if whole:
            graph = fuzzy_union(directed_graph(linked, memberships(self._distances[rows]) * same_label))
        else:
            graph = directed_graph(linked, same_label)
        del linked, same_label
        n_components, components = connected_components(graph, connection="strong" if whole else "weak")
        if n_components > 1:
            large = np.flatnonzero(np.bincount(components)[components] >= 3 * k)
            # In the second case the other batches lie apart, in the small components.
            if len(large) < _MIN_CONNECTED_SHARE * len(rows) or np.ptp(batches[rows[large]]) == 0:
                return None
            rows = rows[large]
            if whole:
                graph, components = graph[large][:, large], np.unique(components[large], return_inverse=True)[1]
        if not whole:
            graph = fuzzy_graph(*nearest(points[rows[-self._landmarks :]], NEIGHBOURS))
            components = connected_components(graph, connection="strong")[1]
        return _LabelMap(code, rows, k, diffusion_map(graph, components, _DIFFUSION_DIMS))

    def _test(self, label: _LabelMap) -> None:
        rows, coordinates = label.rows, label.coordinates
        tested = complete_sample(len(rows))
        batches = self._batches(rows)
        if len(coordinates) < len(rows):
            points = self._cells.points[rows]
            coordinates = interpolated(coordinates, *nearest(points[-len(coordinates) :], _NEAREST_LANDMARKS, points))
            tested = stratified(len(rows), self._landmarks // 2, batches[:1])
        neighbors = np.column_stack([tested.rows, nearest_others(coordinates, label.k, tested.rows).indices])
        observed, shuffled = (kbet_rejections(neighbors, codes, _ALPHA) for codes in batches)
        self.weights[rows] = 0
        self.rejected[rows[tested.rows]], self.weights[rows[tested.rows]] = observed, tested.weights
        failing, influence = tested.mean(observed)
        self.passing[label.code] = 1 - failing, 1 - tested.mean(shuffled)[0]
        self.errors[label.code] = tested.error(influence)
