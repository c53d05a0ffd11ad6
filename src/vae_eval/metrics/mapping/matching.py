"""Match query cells to reference cells in one space, and pool the evidence of neighbouring query cells."""

from functools import cached_property

import numpy as np
from scipy import sparse

from vae_eval.kernels.neighbors import Neighbors, nearest

MATCHED = 10
FEWEST_REFERENCE_CELLS = 50

_SEARCHED = 30
_PSEUDO_COUNT = 0.1


def averaging(indices: np.ndarray, n_columns: int) -> sparse.csr_array:
    """Return the matrix that gives each cell the mean over its row of `indices`."""
    k = indices.shape[1]
    weights = np.full(indices.size, 1 / k, np.float32)
    return sparse.csr_array((weights, indices.ravel(), np.arange(0, indices.size + 1, k)), (len(indices), n_columns))


def lengths(vectors: np.ndarray) -> np.ndarray:
    """Return the Euclidean length of each row."""
    return np.sqrt(np.einsum("ij,ij->i", vectors, vectors))


class Reference:
    """Reference cells. A cell's `scatter` is its distance from the mean of its neighbours: the unit of all gaps."""

    def __init__(self, points: np.ndarray) -> None:
        self.points = points
        self.residuals = points - averaging(nearest(points, MATCHED).indices, len(points)) @ points
        scatter = lengths(self.residuals)
        self.variance = float(points.var(axis=0, dtype=np.float64).sum())
        self.scatter = np.maximum(scatter, 1e-3 * np.sqrt(self.variance) + 1e-20)  # copies of a cell have none


class Match:
    """Query cells, in a random order, with their nearest reference cells."""

    def __init__(self, reference: Reference, points: np.ndarray) -> None:
        self.reference, self.points = reference, points
        self.neighbors = nearest(reference.points, _SEARCHED, points)
        self.mean = averaging(self.neighbors.indices[:, :MATCHED], len(reference.points))
        # A cell's neighbours lie nearer to the centre of its type than it does, and so do those of its matches.
        self.residuals = points - self.mean @ (reference.points + reference.residuals)
        self.scatter = self.mean @ reference.scatter


class Pool:
    """Each query cell's neighbourhood among the first `n_anchors` of them.

    Averaging over it cancels the noise of single cells, and leaves what a population shares. Each of the `steps`
    widens it to the neighbours' neighbours, weighted by their overlap so that it stays within a small population.
    """

    def __init__(self, points: np.ndarray, n_anchors: int, size: int, steps: int = 0) -> None:
        self.anchors = points[:n_anchors]
        self.neighbors: Neighbors = nearest(self.anchors, size, points)
        self._means = [averaging(self.neighbors.indices, len(self.anchors))]
        if steps:
            links = self._means[0][: len(self.anchors)]
            overlap = (links @ links.T) * links
            self._means[:0] = [sparse.csr_array(overlap / overlap.sum(axis=1)[:, None])] * steps

    def mean(self, values: np.ndarray) -> np.ndarray:
        """Average values of the cells, or of the anchors alone, over each neighbourhood."""
        values = values[: len(self.anchors)]
        for mean in self._means:
            values = mean @ values
        return values

    @cached_property
    def scatter(self) -> np.ndarray:
        """The scatter among the query cells themselves."""
        others = self.neighbors.indices[: len(self.anchors), 1 : MATCHED + 1]
        return self.mean(lengths(self.anchors - averaging(others, len(self.anchors)) @ self.anchors)) + 1e-20

    def gap(self, match: Match) -> np.ndarray:
        """Measure how far each neighbourhood lies from its matches, in units of their scatter."""
        return lengths(self.mean(match.residuals)) / self.mean(match.scatter)

    def round_trip(self, match: Match) -> np.ndarray:
        """Go from each neighbourhood to its matches and back to their nearest query cells, and measure the miss.

        Both ends lie in the query, so a batch effect does not count. It is large where the matches belong to
        another population of the query.
        """
        matched = match.neighbors.indices[: len(self.anchors), :MATCHED]
        used, places = np.unique(matched, return_inverse=True)
        back = nearest(self.anchors, MATCHED, match.reference.points[used]).indices
        ends = averaging(places.reshape(matched.shape), len(used)) @ (averaging(back, len(self.anchors)) @ self.anchors)
        return lengths(self.mean(self.anchors - ends)) / self.scatter

    def excess(self, match: Match) -> np.ndarray:
        """Return the log of the query's density over the reference's, around each cell."""
        own, theirs = self.neighbors.distances, match.neighbors.distances[: len(self.anchors)]
        own = own[: len(self.anchors), 1:]
        radius = np.minimum(own[:, -1:], theirs[:, -1:])
        n_query, n_reference = (self.mean((side <= radius).sum(axis=1)) + _PSEUDO_COUNT for side in (own, theirs))
        return np.log(n_query / n_reference * len(match.reference.points) / len(self.anchors))
