"""Find two groups of batches that do not mix with each other, however well each mixes inside."""

from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse

from vae_eval.metrics.stats.intervals import of_share
from vae_eval.results import Estimate

_FEWEST_BATCHES = 3
_DIRECTIONS = 3


class Contacts(NamedTuple):
    """Batches × batches: how many close neighbours of the same label lie in the other batch, and how many would.

    `n_cells` counts each batch's scored cells.
    """

    observed: np.ndarray
    expected: np.ndarray
    n_cells: np.ndarray

    def between(self, side: np.ndarray) -> Estimate:
        """Score the mixing of the batches of a mask with the others. Each cell of the smaller side is one trial."""
        observed, expected = (table[side][:, ~side].sum() for table in (self.observed, self.expected))
        trials = min(self.n_cells[side].sum(), self.n_cells[~side].sum(), expected)
        return of_share(min(1.0, observed / expected), trials) if trials >= 1 else Estimate(np.nan)


def contacts(
    batches: np.ndarray, labels: np.ndarray, totals: np.ndarray, neighbors: np.ndarray, weights: np.ndarray
) -> Contacts:
    """Count contacts from each scored cell's batch and label, and its neighbours' batches and weights.

    `totals` is labels × batches, over all cells.
    """
    n_batches = totals.shape[1]
    pairs = np.repeat(batches, neighbors.shape[1]), neighbors.ravel()
    observed = sparse.coo_array((weights.ravel(), pairs), (n_batches, n_batches)).toarray()
    asked = sparse.coo_array((weights.sum(axis=1), (batches, labels)), (n_batches, len(totals))).toarray()
    expected = asked @ (totals / np.maximum(totals.sum(axis=1, keepdims=True) - 1, 1))
    return Contacts((observed + observed.T) / 2, (expected + expected.T) / 2, np.bincount(batches, minlength=n_batches))


def least_mixed_groups(counts: Contacts) -> np.ndarray | None:
    """Return a mask of the smaller group, or `None` if there are too few batches for two groups.

    The cut with the lowest ratio of observed to expected contacts is sought along the generalised eigenvectors of
    their two graph Laplacians, as in spectral clustering (Shi and Malik 2000).
    """
    used = np.argsort(-counts.n_cells, kind="stable")[: np.count_nonzero(counts.n_cells)]
    if len(used) < _FEWEST_BATCHES:
        return None
    observed, expected = (np.diag(t.sum(axis=1)) - t for t in (table[np.ix_(used, used)] for table in counts[:2]))
    # A small ridge on both sides gives a ratio of 1 to the cuts across which no contact is expected.
    ridge = 1e-6 * expected.diagonal().mean() * np.eye(len(used))
    vectors = linalg.eigh(observed + ridge, expected + ridge, subset_by_index=(0, _DIRECTIONS - 1))[1]
    sides = []
    for order in np.argsort(vectors.T, axis=1, kind="stable"):
        across = [_cuts(table[np.ix_(order, order)]) for table in (observed, expected)]
        sizes = np.arange(1, len(used))
        size = sizes[((across[0] + 1) / (across[1] + 1))[sizes - 1].argmin()]
        first, second = used[order[:size]], used[order[size:]]
        sides.append(np.isin(np.arange(len(counts.n_cells)), min(first, second, key=lambda b: counts.n_cells[b].sum())))
    return min(sides, key=lambda side: np.nan_to_num(counts.between(side).high, nan=1))


def _cuts(laplacian: np.ndarray) -> np.ndarray:
    """Return the weight of the edges that leave the first 1, 2, ... nodes."""
    return np.maximum(laplacian.cumsum(axis=0).cumsum(axis=1).diagonal(), 0)
