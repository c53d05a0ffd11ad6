"""Predict withheld molecules from the counts of neighbours, and score any prediction of them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from vae_eval._compiling import kernel
from vae_eval.kernels import threads
from vae_eval.kernels.neighbors import nearest
from vae_eval.metrics.integration.cells import members_of
from vae_eval.metrics.stats import intervals
from vae_eval.results import Estimate

MOST_NEIGHBOURS = 100
_RANKS = np.arange(MOST_NEIGHBOURS)
WEIGHTINGS = {
    **{f"{k} neighbours": k > _RANKS for k in (10, 30, MOST_NEIGHBOURS)},
    "neighbours weighted by rank": 1 / (1 + _RANKS / 5),
}
# Where cells differ little, even 100 neighbours are mostly noise, and the best smoother stays near the mean profile.
PRIOR_MOLECULES = (100, 400, 1_600, 12_800, 102_400)
SHARED_MOLECULES_PER_GENE = (1, 8, 64, 512)

_FOLDS = 5
_POOLED_CELLS = 250
_SMALLEST_SHARE = 1e-12


@dataclass(frozen=True)
class Withheld:
    """The withheld molecules of some cells, and the `reference` counts of others, with the batch of each cell."""

    counts: sparse.csr_array
    batches: np.ndarray
    reference: sparse.csr_array
    reference_batches: np.ndarray

    def gain(self, shares: np.ndarray) -> np.ndarray:
        """Return each cell's nats per withheld molecule over its batch's mean profile.

        `shares` are the predicted shares of the genes, at the stored entries of `counts` along the last axis.
        """
        log_ratios = np.log(np.maximum(shares, np.float32(_SMALLEST_SHARE)) / self._profile)
        return np.add.reduceat(log_ratios * self.counts.data, self.counts.indptr[:-1], axis=-1) / self._totals

    def neighbours(self, queries: np.ndarray, points: np.ndarray, limits: np.ndarray | None) -> np.ndarray:
        """Find each cell's nearest reference cells, padded with -1: `limits[b]` in its batch `b`, or else anywhere."""
        if limits is None:
            return nearest(points, min(MOST_NEIGHBOURS, len(points)), queries).indices
        found = np.full((len(queries), limits.max()), -1, np.int32)
        for cells, others, k in zip(*self._members, limits, strict=True):
            if len(cells) and k:
                found[cells, :k] = others[nearest(points[others], k, queries[cells]).indices]
        return found

    def smoothed(self, neighbours: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Score the neighbours' summed counts plus some of the mean profile, for each weighting and then each prior."""
        reference, counts = self.reference, self.counts
        sums, totals = (np.zeros((len(weights), n), np.float32) for n in (counts.nnz, len(neighbours)))
        arrays = reference.indptr, reference.indices, reference.data, counts.indptr, counts.indices
        chosen = np.ascontiguousarray(neighbours, np.int32), weights.astype(np.float32)

        def pool(cells: slice) -> None:
            _pool(*arrays, *chosen, cells.start, cells.stop, np.zeros((2, counts.shape[1]), np.float32), sums, totals)

        threads.run(pool, threads.spans(len(neighbours), _POOLED_CELLS))
        totals = np.repeat(totals, np.diff(counts.indptr), axis=1)
        gains = [self.gain((sums + n * self._profile) / (totals + n)) for n in PRIOR_MOLECULES]
        return np.stack(gains, axis=1).reshape(-1, len(neighbours))

    @cached_property
    def batch_sizes(self) -> np.ndarray:
        """The number of reference cells in each batch."""
        return np.bincount(self.reference_batches, minlength=self.batches.max() + 1)

    @cached_property
    def _members(self) -> tuple[list[np.ndarray], list[np.ndarray]]:
        n_batches = len(self.batch_sizes)
        return members_of(self.batches, n_batches), members_of(self.reference_batches, n_batches)

    @cached_property
    def _totals(self) -> np.ndarray:
        return self.counts.sum(axis=1, dtype=np.float64)

    @cached_property
    def _profile(self) -> np.ndarray:
        """The batch's share of each withheld entry's gene, drawn to that of all batches as far as predicts best.

        A small batch's own profile is mostly noise, and any smooth decoder would gain on it.
        """
        n_cells, n_genes = self.reference.shape
        member = sparse.csr_array(
            (np.ones(n_cells, np.float32), (self.reference_batches, np.arange(n_cells))),
            (len(self.batch_sizes), n_cells),
        )
        sums = member @ self.reference
        sums.sort_indices()
        overall = sums.sum(axis=0, dtype=np.float64) + 0.5
        batches, genes = np.repeat(self.batches, np.diff(self.counts.indptr)), self.counts.indices
        own, totals, shared = sums[batches, genes], sums.sum(axis=1)[batches], overall[genes] / overall.sum()
        profiles = ((own + n * n_genes * shared) / (totals + n * n_genes) for n in SHARED_MOLECULES_PER_GENE)
        weights = self.counts.data / np.repeat(self._totals, np.diff(self.counts.indptr))
        return max(profiles, key=lambda profile: weights @ np.log(profile)).astype(np.float32)


def tuned(gains: np.ndarray) -> np.ndarray:
    """From settings × cells in random order, give each cell the gain of the setting that is best on other cells."""
    folds = np.arange(gains.shape[1]) % _FOLDS
    best = np.array([gains[:, folds != fold].sum(axis=1).argmax() for fold in range(_FOLDS)])
    return gains[best[folds], np.arange(len(folds))]


def advantage(gains: np.ndarray, baseline: np.ndarray) -> Estimate:
    """Return the paired lead as a share of the baseline's gain, or NaN unless the baseline clearly gains something."""
    if len(gains) < 2 or not intervals.of_mean(baseline).low > 0:
        return Estimate(np.nan)
    ratio = gains.mean() / baseline.mean()
    return intervals.around(
        ratio - 1, intervals.standard_error(gains - ratio * baseline) / baseline.mean(), len(gains) - 1
    )


@kernel(fastmath=True)
def _pool(
    indptr: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    wanted_indptr: np.ndarray,
    wanted_genes: np.ndarray,
    neighbours: np.ndarray,
    weights: np.ndarray,
    first: int,
    last: int,
    scratch: np.ndarray,
    sums: np.ndarray,
    totals: np.ndarray,
) -> None:
    """Sum the neighbours' CSR rows under each row of weights: in each cell's wanted genes, and over all genes."""
    dense, found = scratch[0], scratch[1]
    for cell in range(first, last):
        start, stop = wanted_indptr[cell], wanted_indptr[cell + 1]
        genes = wanted_genes[start:stop]
        for i in range(len(genes)):  # the other entries of `dense` are written but never read
            dense[np.uint32(genes[i])] = 0
        for rank in range(neighbours.shape[1]):
            row = neighbours[cell, rank]
            if row < 0:
                break
            total = np.float32(0)
            for i in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
                dense[np.uint32(indices[i])] = values[i]
                total += values[i]
            for i in range(len(genes)):
                found[i] = dense[np.uint32(genes[i])]
                dense[np.uint32(genes[i])] = 0
            for w in range(len(weights)):
                weight = weights[w, rank]
                if weight > 0:
                    totals[w, cell] += weight * total
                    pooled = sums[w][start:stop]
                    for i in range(len(genes)):
                        pooled[i] += weight * found[i]
