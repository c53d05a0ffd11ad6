"""Batch mixing as in Foster et al. 2021 (CoMP), iLISI, within-label mixing and label conservation."""

import functools
import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import chdtrc

from vae_eval.data.names import listing
from vae_eval.kernels import threads
from vae_eval.kernels.neighbors import Neighbors, nearest_others
from vae_eval.metrics.integration import neighborhoods
from vae_eval.metrics.integration.batch_groups import Contacts, contacts
from vae_eval.metrics.integration.cells import EmbeddedCells, Undefined, members_of
from vae_eval.metrics.stats.groups import group_means, group_sums, ratio
from vae_eval.metrics.stats.intervals import of_share
from vae_eval.metrics.stats.jackknife import Jackknifed
from vae_eval.metrics.stats.sampling import Sample, complete_sample, quantiles
from vae_eval.results import Estimate

CLOSE = 10  # the neighbours that `within_label_mixing` and `label_conservation` count

_MIN_LABEL_CELLS = 40
_MIN_OUTSIDE_LARGEST_BATCH = 10
_MIN_CONSERVED_CELLS = 20
_MIN_COMPARABLE_SHARE = 0.1
_MAX_K = 2_000


def check_settings(k: int, alpha: float) -> None:
    """Refuse a neighbourhood size or a test level that makes no sense."""
    if not isinstance(k, Integral) or isinstance(k, bool) or not isinstance(alpha, Real):
        raise TypeError(f"k must be a whole number and alpha a number, not {k!r} and {alpha!r}.")
    if not 2 <= k <= _MAX_K:
        raise ValueError(f"k must be from 2 to {_MAX_K:,}, not {k}. The usual value is 100.")
    if not 0 < alpha < 1:
        raise ValueError(f"alpha must lie between 0 and 1, not {alpha}. The usual value is 0.01.")


@dataclass(frozen=True)
class MixingScore:
    """A jackknifed score, its mean over shuffles of the batches, and its breakdowns."""

    overall: Jackknifed
    shuffled: float = math.nan
    per_batch: np.ndarray | None = None
    per_label: np.ndarray | None = None
    shuffled_per_label: np.ndarray | None = None


class _WithinLabels(NamedTuple):
    """Statistics of each scored cell among the cells of its label: (observed, then each shuffle) × cells."""

    rejected: np.ndarray
    silhouettes: np.ndarray
    cross_batch: np.ndarray
    expected_cross_batch: np.ndarray
    close: np.ndarray  # the closest neighbours, as cells × neighbours


class Mixing:
    """The scores as methods, which share their neighbour searches. Each returns a `MixingScore` or raises `Undefined`.

    Parameters
    ----------
    permutation_keys
        A row of random numbers for each shuffle of the batches. Scores within labels shuffle within labels.
    scored
        The cells whose neighbourhoods among all `cells` are scored. By default all.
    sampling_weights
        Where `cells` are themselves a sample: how many each one stands for. Only `within_label_mixing` and
        `label_conservation` can allow for that among the neighbours.
    """

    def __init__(
        self,
        cells: EmbeddedCells,
        k: int,
        alpha: float,
        permutation_keys: np.ndarray,
        notes: dict[str, str] | None = None,
        scored: Sample | None = None,
        sampling_weights: np.ndarray | None = None,
    ) -> None:
        self.cells = cells
        self.k = k
        self.alpha = alpha
        self.permutation_keys = permutation_keys
        self.notes = {} if notes is None else notes
        scored = scored or complete_sample(len(cells))
        self.rows = scored.rows
        self._sampling_weights = np.ones(len(cells)) if sampling_weights is None else sampling_weights
        self._weights = scored.weights * self._sampling_weights[self.rows]
        self._batches, self._n_batches = cells.batches.codes[self.rows], len(cells.batches.names)
        self._labels, self._n_labels = cells.labels.codes[self.rows], len(cells.labels.names)

    def kbet_rejection(self) -> MixingScore:
        """Take the share of cells whose neighbours' batches differ significantly from those of all cells."""
        self.cells.require(batches=True)
        if (k := self.kbet_k(len(self.cells))) < self.k:
            if k < CLOSE:
                raise Undefined(f"{len(self.cells)} cells are too few for kBET with k = {self.k}.")
            self.notes["k"] = (
                f"With only {len(self.cells)} cells, kBET's k was lowered from {self.k} to {k}: "
                "a neighbourhood of most of the cells could not fail the test."
            )
        score = self._over_cells(self._rejections(self._graph, self._permutations))
        return self._note_imbalance("small_batches", "kbet_rejection", score)

    def local_silhouette(self) -> MixingScore:
        """Average the batch silhouette among each cell's neighbours."""
        self.cells.require(batches=True)
        return self._over_cells(self._silhouettes)

    def ilisi(self) -> MixingScore:
        """Rescale the median number of batches around a cell, so that a single one gives 0."""
        self.cells.require(batches=True)
        weights = self._weights
        observed, *permuted = neighborhoods.rescaled_lisi(self._lisi, self._n_batches)
        low, median, high = quantiles(observed, weights, [0.4, 0.5, 0.6])
        changes = -np.sign(observed - median) / 2 * (high - low) / 0.2 * weights / weights.sum()
        batches = members_of(self._batches, self._n_batches)
        per_batch = np.array([quantiles(observed[rows], weights[rows], 0.5) for rows in batches])
        shuffled = np.array([quantiles(values, weights, 0.5) for values in permuted])
        return MixingScore(Jackknifed(median, changes), float(_mean_of(shuffled)), per_batch)

    def mean_kbet_rejection(self) -> MixingScore:
        """Repeat kBET inside each label, and average the labels."""
        score = self._over_labels(self._within.rejected)
        return self._note_imbalance("small_batches_in_labels", "mean_kbet_rejection", score)

    def mean_local_silhouette(self) -> MixingScore:
        """Repeat the local silhouette inside each label, and average the labels."""
        return self._over_labels(self._within.silhouettes)

    def within_label_mixing(self) -> MixingScore:
        """Count close neighbours of the same label from other batches, as a share of what perfect mixing gives."""
        codes = self.cells.labels.codes
        comparable = np.average(self._comparable[codes], weights=self._sampling_weights * (codes >= 0))
        if comparable < _MIN_COMPARABLE_SHARE:
            raise Undefined(
                f"Batches and labels nearly coincide: only {comparable:.1%} of cells have a label that several "
                "batches share, so a batch effect cannot be told from a difference between labels."
            )
        observed = self._within.cross_batch * self._weights
        expected = self._within.expected_cross_batch * self._weights
        shares = observed.sum(axis=1) / expected.sum(axis=1)
        per_label = ratio(*(group_sums(self._labels, counts, self._n_labels) for counts in (observed, expected)))
        per_batch = ratio(self._batch_sums(observed[0]), self._batch_sums(expected[0]))
        changes = (np.nan_to_num(per_label[0])[self._labels] * expected[0] - observed[0]) / expected[0].sum()
        overall = Jackknifed(shares[0], changes)
        return MixingScore(overall, float(_mean_of(shares[1:])), per_batch, per_label[0], _mean_of(per_label[1:]))

    def least_mixed_batch(self) -> tuple[str, Estimate]:
        """Name the batch whose `within_label_mixing` has the lowest upper bound, taking each cell as one trial."""
        shares = self.within_label_mixing().per_batch
        assert shares is not None
        weights = self._weights * (self._within.expected_cross_batch[0] > 0)
        trials = ratio(self._batch_sums(weights) ** 2, self._batch_sums(weights**2))
        estimates = {code: of_share(min(1.0, shares[code]), trials[code]) for code in np.flatnonzero(trials > 0)}
        worst = min(estimates, key=lambda code: estimates[code].high)
        return self.cells.batches.names[worst], estimates[worst]

    def batch_contacts(self) -> Contacts:
        """Count the close neighbours of the same label between each two batches."""
        batches, labels = self.cells.batches.codes, self.cells.labels.codes
        counted = np.append(self._comparable, False)[self._labels]
        close = self._within.close[counted]
        weights = neighborhoods.neighbor_weights(close, self._sampling_weights) * self._weights[counted, None]
        totals = np.zeros((self._n_labels + 1, self._n_batches))
        np.add.at(totals, (labels, batches), self._sampling_weights)
        return contacts(self._batches[counted], self._labels[counted], totals[:-1], batches[close], weights)

    def label_conservation(self) -> MixingScore:
        """Average over labels the share of close neighbours with the same label, from 0 by chance to 1."""
        self.cells.require(labels=2)
        large = self.cells.labels.sizes >= _MIN_CONSERVED_CELLS
        if large.sum() < 2:
            raise Undefined(f"Label conservation needs two labels of {_MIN_CONSERVED_CELLS} cells or more.")
        labelled = self.cells.labels.codes >= 0
        codes, sampling_weights = self.cells.labels.codes[labelled], self._sampling_weights[labelled]
        queries = self._labels >= 0
        if labelled.all():
            close = self._graph.indices[:, :CLOSE]
        else:
            rows = np.cumsum(labelled)[self.rows[queries]] - 1
            close = nearest_others(self.cells.points[labelled], CLOSE, rows).indices
        weights = neighborhoods.neighbor_weights(close, sampling_weights)
        same = np.zeros(len(self.rows))
        same[queries] = np.average(codes[close] == self._labels[queries, None], axis=1, weights=weights)
        totals = np.bincount(codes, sampling_weights)
        chance = ((totals - 1) / (totals.sum() - 1))[self._labels]
        overall, per_label = self._mean_of_labels(((same - chance) / (1 - chance))[None], large)
        return MixingScore(overall, per_label=per_label[0])

    def per_cell(self) -> dict[str, np.ndarray]:
        """Return each scored cell's kBET p-value, local silhouette and effective number of batches, if defined."""
        columns = {}
        for name, compute in (
            ("kbet_pvalue", self._p_values),
            ("local_silhouette", lambda: self._silhouettes[0]),
            ("lisi", lambda: self._lisi[0]),
        ):
            try:
                self.cells.require(batches=True)
                columns[name] = compute()
            except Undefined:
                columns[name] = np.full(len(self.rows), np.nan)
        return columns

    def kbet_k(self, n_cells: int) -> int:
        """Return the size of kBET's neighbourhoods among this many cells."""
        return min(self.k, n_cells // 2)

    @functools.cached_property
    def _graph(self) -> Neighbors:
        return self.cells.neighbors_of(self.rows, min(max(self.k, neighborhoods.LISI_NEIGHBOURS), len(self.cells) - 1))

    @functools.cached_property
    def _permutations(self) -> list[np.ndarray]:
        return self.cells.batch_permutations(np.arange(len(self.cells)), self.permutation_keys)

    @functools.cached_property
    def _silhouettes(self) -> np.ndarray:
        return self._local_silhouettes(self._graph, self._permutations, self.rows)

    @functools.cached_property
    def _lisi(self) -> np.ndarray:
        return neighborhoods.default_lisi(self._graph, self._permutations, self.notes)

    @functools.cached_property
    def _comparable(self) -> np.ndarray:
        """A mask of the labels that have enough cells, in enough batches, to show a batch effect."""
        self.cells.require(batches=True, labels=1)
        min_cells = min(_MIN_LABEL_CELLS, 2 * self.k)
        min_outside = min(_MIN_OUTSIDE_LARGEST_BATCH, self.k)
        sizes = self.cells.labels.sizes
        largest = np.array([np.bincount(self.cells.batches.codes[rows]).max() for rows in self.cells.members])
        shared = (sizes - largest >= min_outside) & (largest > 1)
        comparable = shared & (sizes >= min_cells)
        needs = f"{min_cells} cells, {min_outside} of them outside its largest batch"
        if not comparable.any():
            raise Undefined(
                f"No label has enough cells to judge mixing within it ({needs}). Use coarser labels."
                if shared.any() or sizes.max() < min_cells
                else "Batches and labels coincide: each label lies in one batch, or nearly so. A batch effect "
                "cannot be told from a difference between labels, so mixing within labels has no answer."
            )
        if not comparable.all():
            self.notes["skipped_labels"] = (
                f"Mixing within labels skipped {np.sum(~comparable)} of {len(sizes)} labels, since a label needs "
                f"{needs}: {listing(self.cells.labels.names[~comparable])}."
            )
        return comparable

    @functools.cached_property
    def _within(self) -> _WithinLabels:
        """The statistics within comparable labels, and zeros elsewhere."""
        comparable = np.flatnonzero(self._comparable).tolist()
        members, scored = self.cells.members, members_of(self._labels, self._n_labels)
        rejected, silhouettes, observed, expected = np.zeros((4, 1 + len(self.permutation_keys), len(self.rows)))
        closest = np.zeros((len(self.rows), min(CLOSE, self.k)), np.int32)
        within = _WithinLabels(rejected, silhouettes, observed, expected, closest)

        def work(code: int) -> None:
            rows, columns = members[code], scored[code]
            queries = np.searchsorted(rows, self.rows[columns])
            permutations = self.cells.batch_permutations(rows, self.permutation_keys)
            graph = nearest_others(self.cells.points[rows], min(self.k, len(rows) - 1), queries)
            within.rejected[:, columns] = self._rejections(graph, permutations)
            within.silhouettes[:, columns] = self._local_silhouettes(graph, permutations, queries)
            close, weights = graph.indices[:, :CLOSE], self._sampling_weights[rows]
            within.close[columns] = rows[close]
            for i, codes in enumerate(permutations):
                counts = neighborhoods.cross_class_neighbors(close, codes, queries, weights)
                within.cross_batch[i, columns], within.expected_cross_batch[i, columns] = counts

        costs = {code: len(members[code]) * len(scored[code]) for code in comparable if len(scored[code])}
        threads.run(work, sorted(costs, key=costs.__getitem__, reverse=True), "Mixing within labels")
        return within

    def _p_values(self) -> np.ndarray:
        if (k := self.kbet_k(len(self.cells))) < min(self.k, CLOSE):
            return np.full(len(self.rows), np.nan)
        statistics = neighborhoods.kbet_statistics(self._graph.indices[:, :k], self.cells.batches.codes)
        return chdtrc(self._n_batches - 1, statistics)

    def _rejections(self, graph: Neighbors, permutations: list[np.ndarray]) -> np.ndarray:
        indices = graph.indices[:, : self.kbet_k(len(permutations[0]))]
        return np.array([neighborhoods.kbet_rejections(indices, codes, self.alpha) for codes in permutations], float)

    def _local_silhouettes(self, graph: Neighbors, permutations: list[np.ndarray], rows: np.ndarray) -> np.ndarray:
        graph = graph.first(self.k)
        return np.array([neighborhoods.local_silhouettes(graph, codes, rows) for codes in permutations], float)

    def _note_imbalance(self, key: str, name: str, score: MixingScore) -> MixingScore:
        assert score.per_batch is not None
        if note := self.cells.imbalance_note(name, score.overall.value, score.per_batch):
            self.notes[key] = note
        return score

    def _batch_sums(self, values: np.ndarray) -> np.ndarray:
        return group_sums(self._batches, values, self._n_batches)

    def _over_cells(self, values: np.ndarray) -> MixingScore:
        shares = self._weights / self._weights.sum()
        means = np.average(values, axis=1, weights=self._weights)
        per_batch = group_means(self._batches, values[0], self._weights, self._n_batches)
        overall = Jackknifed(means[0], (means[0] - values[0]) * shares, shares.max() ** 2)
        return MixingScore(overall, float(_mean_of(means[1:])), per_batch)

    def _over_labels(self, values: np.ndarray) -> MixingScore:
        overall, per_label = self._mean_of_labels(values, self._comparable)
        counted = np.append(self._comparable, False)[self._labels]
        sums = pd.DataFrame({"sum": values[0] * self._weights, "weight": self._weights})[counted]
        pairs = sums.groupby([self._batches[counted], self._labels[counted]]).sum()
        per_batch = (pairs["sum"] / pairs["weight"]).groupby(level=0).mean().reindex(range(self._n_batches))
        shuffled = _mean_of(per_label[1:])
        mean_shuffled = shuffled[~np.isnan(per_label[0])].mean()
        return MixingScore(overall, mean_shuffled, per_batch.to_numpy(), per_label[0], shuffled)

    def _mean_of_labels(self, values: np.ndarray, counted: np.ndarray) -> tuple[Jackknifed, np.ndarray]:
        """Average the first row within each counted label and then over them. Also return all rows' label means."""
        means = np.where(counted, group_means(self._labels, values, self._weights, self._n_labels), np.nan)
        sizes = group_sums(self._labels, self._weights, self._n_labels)
        counted = ~np.isnan(means[0])
        shares = np.append(counted / (np.maximum(sizes, 1) * counted.sum()), 0)[self._labels] * self._weights
        changes = (np.nan_to_num(means[0])[self._labels] - values[0]) * shares
        return Jackknifed(means[0][counted].mean(), changes, 1 / len(self.rows) ** 2), means


def _mean_of(shuffles: np.ndarray) -> np.ndarray:
    """Average over the shuffles, of which there may be none."""
    return shuffles.mean(axis=0) if len(shuffles) else np.full(shuffles.shape[1:], np.nan)
