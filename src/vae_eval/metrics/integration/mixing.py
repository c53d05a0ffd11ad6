"""Batch mixing as in Foster et al. 2021 (CoMP), with iLISI, and mixing and conservation as plain shares."""

import functools
import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import chdtrc

from vae_eval.data.names import listing
from vae_eval.kernels import threads
from vae_eval.kernels.neighbors import nearest_others
from vae_eval.metrics.integration import neighborhoods
from vae_eval.metrics.integration.cells import EmbeddedCells, Neighbors, Undefined, members_of
from vae_eval.metrics.stats.intervals import of_share
from vae_eval.metrics.stats.jackknife import Jackknifed
from vae_eval.metrics.stats.sampling import Sample, complete_sample, quantiles
from vae_eval.results import Estimate

CLOSE = 10

_FEWEST_CELLS, _FEWEST_OUTSIDE = 40, 10
_FEWEST_TO_CONSERVE = 20
_LEAST_SHARED = 0.1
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
    """A score with each cell's part in it, its mean over shuffles of the batches, and its breakdowns."""

    overall: Jackknifed
    shuffled: float = math.nan
    per_batch: np.ndarray | None = None
    per_label: np.ndarray | None = None
    shuffled_per_label: np.ndarray | None = None


class Mixing:
    """The measures as methods, which share their searches. Each returns a `MixingScore` or raises `Undefined`.

    Parameters
    ----------
    permutation_keys
        A row of random numbers for each shuffle of the batches. A measure that is taken within labels is shuffled
        within labels.
    scored
        The cells whose neighbourhoods among all `cells` are looked at. By default all.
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
        self.cells, self.k, self.alpha, self.permutation_keys, self.notes = (
            cells,
            k,
            alpha,
            permutation_keys,
            {} if notes is None else notes,
        )
        scored = scored or complete_sample(len(cells))
        self._sampling_weights = np.ones(len(cells)) if sampling_weights is None else sampling_weights
        self.rows, self._weights = scored.rows, scored.weights * self._sampling_weights[scored.rows]
        self._batches, self._labels = cells.batches.codes[self.rows], cells.labels.codes[self.rows]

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
        score = self._over_cells(self._rejections(self._graph, self._all_draws))
        return self._noting_hidden("small_batches", "kbet_rejection", score)

    def local_silhouette(self) -> MixingScore:
        """Average the batch silhouette among each cell's neighbours."""
        self.cells.require(batches=True)
        return self._over_cells(self._silhouettes)

    def ilisi(self) -> MixingScore:
        """Rescale the median number of batches around a cell, so that a single one gives 0."""
        self.cells.require(batches=True)
        n_batches, weights = len(self.cells.batches.names), self._weights
        values = np.clip((self._lisi - 1) / (n_batches - 1), 0, 1)
        low, median, high = quantiles(values[0], weights, [0.4, 0.5, 0.6])
        changes = -np.sign(values[0] - median) / 2 * (high - low) / 0.2 * weights / weights.sum()
        per_batch = [quantiles(values[0, own], weights[own], 0.5) for own in members_of(self._batches, n_batches)]
        shuffled = np.array([quantiles(draw, weights, 0.5) for draw in values[1:]])
        return MixingScore(Jackknifed(median, changes), _mean_of(shuffled), np.array(per_batch))

    def mean_kbet_rejection(self) -> MixingScore:
        """Repeat kBET inside each label, and average the labels."""
        return self._noting_hidden("small_batches_in_labels", "mean_kbet_rejection", self._over_labels(0))

    def mean_local_silhouette(self) -> MixingScore:
        """Repeat the local silhouette inside each label, and average the labels."""
        return self._over_labels(1)

    def within_label_mixing(self) -> MixingScore:
        """Count close neighbours of the same label from other batches, as a share of what perfect mixing gives."""
        codes = self.cells.labels.codes
        if (
            shared := np.average(self._comparable[codes], weights=self._sampling_weights * (codes >= 0))
        ) < _LEAST_SHARED:
            raise Undefined(
                f"Batches and labels nearly coincide: only {shared:.1%} of cells have a label that several batches "
                "share, so a batch effect cannot be told from a difference between labels."
            )
        per_label = _ratio(self._label_means(self._within[2]), self._label_means(self._within[3]))
        found, expected = self._within[2:] * self._weights
        shares = found.sum(axis=1) / expected.sum(axis=1)
        changes = (np.nan_to_num(per_label[0])[self._labels] * expected[0] - found[0]) / expected[0].sum()
        per_batch = _ratio(self._batch_sums(found[0]), self._batch_sums(expected[0]))
        return MixingScore(
            Jackknifed(shares[0], changes), _mean_of(shares[1:]), per_batch, per_label[0], _mean_of(per_label[1:])
        )

    def least_mixed_batch(self) -> tuple[str, Estimate]:
        """Name the batch whose own `within_label_mixing` is most surely low, taking each cell as one trial."""
        shares, names = self.within_label_mixing().per_batch, self.cells.batches.names
        assert shares is not None
        weights = self._weights * (self._within[3, 0] > 0)
        trials = _ratio(self._batch_sums(weights) ** 2, self._batch_sums(weights**2))
        found = {code: of_share(min(1.0, shares[code]), trials[code]) for code in np.flatnonzero(trials > 0)}
        worst = min(found, key=lambda code: found[code].high)
        return names[worst], found[worst]

    def label_conservation(self) -> MixingScore:
        """Average over labels the share of close neighbours with the same label, from 0 by chance to 1."""
        self.cells.require(labels=2)
        codes, sizes = self.cells.labels.codes, self.cells.labels.sizes
        large = sizes >= _FEWEST_TO_CONSERVE
        if large.sum() < 2:
            raise Undefined(f"Label conservation needs two labels of {_FEWEST_TO_CONSERVE} cells or more.")
        labelled, asked, same = codes >= 0, self._labels >= 0, np.zeros(len(self.rows))
        own, stands_for = self._labels[asked], self._sampling_weights[labelled]
        if labelled.all():
            close = self._graph[0][:, :CLOSE]
        else:
            close = nearest_others(self.cells.points[labelled], CLOSE, np.cumsum(labelled)[self.rows[asked]] - 1)[0]
        counted = neighborhoods.headcounts(close, stands_for)
        same[asked] = np.average(codes[labelled][close] == own[:, None], axis=1, weights=counted)
        totals = np.bincount(codes[labelled], stands_for)
        chance = ((totals - 1) / (totals.sum() - 1))[self._labels]
        overall, per_label = self._mean_of_labels(((same - chance) / (1 - chance))[None], large)
        return MixingScore(overall, per_label=per_label[0])

    def per_cell(self) -> dict[str, np.ndarray]:
        """Return each scored cell's kBET p-value, local silhouette and effective number of batches, if defined."""
        found = {}
        for name, compute in (
            ("kbet_pvalue", self._p_values),
            ("local_silhouette", lambda: self._silhouettes[0]),
            ("lisi", lambda: self._lisi[0]),
        ):
            try:
                self.cells.require(batches=True)
                found[name] = compute()
            except Undefined:
                found[name] = np.full(len(self.rows), np.nan)
        return found

    def kbet_k(self, n_cells: int) -> int:
        """Return the size of kBET's neighbourhoods among this many cells."""
        return min(self.k, n_cells // 2)

    @functools.cached_property
    def _graph(self) -> Neighbors:
        return self.cells.around(self.rows, min(max(self.k, neighborhoods.LISI_NEIGHBOURS), len(self.cells) - 1))

    @functools.cached_property
    def _all_draws(self) -> list[np.ndarray]:
        return self._draws(np.arange(len(self.cells)))

    @functools.cached_property
    def _silhouettes(self) -> np.ndarray:
        return self._local_silhouettes(self._graph, self._all_draws, self.rows)

    @functools.cached_property
    def _lisi(self) -> np.ndarray:
        perplexity = neighborhoods.lisi_perplexity(len(self.cells), self.notes)
        indices, distances = (part[:, : neighborhoods.LISI_NEIGHBOURS] for part in self._graph)
        return neighborhoods.lisi(indices, distances, perplexity, self._all_draws)

    @functools.cached_property
    def _comparable(self) -> np.ndarray:
        """A mask of the labels that have enough cells, in enough batches, to show a batch effect."""
        self.cells.require(batches=True, labels=1)
        fewest, fewest_outside = min(_FEWEST_CELLS, 2 * self.k), min(_FEWEST_OUTSIDE, self.k)
        sizes = self.cells.labels.sizes
        largest = np.array([np.bincount(self.cells.batches.codes[rows]).max() for rows in self.cells.members])
        shared = (sizes - largest >= fewest_outside) & (largest > 1)
        comparable = shared & (sizes >= fewest)
        needs = f"{fewest} cells, {fewest_outside} of them outside its largest batch"
        if not comparable.any():
            raise Undefined(
                f"No label has enough cells to judge mixing within it ({needs}). Use coarser labels."
                if shared.any() or sizes.max() < fewest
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
    def _within(self) -> np.ndarray:
        """Rejection, silhouette, and found and expected neighbours from other batches, × draws × scored cells."""
        members, scored = self.cells.members, members_of(self._labels, len(self._comparable))
        values = np.zeros((4, 1 + len(self.permutation_keys), len(self.rows)))

        def work(code: int) -> None:
            rows, places = members[code], scored[code]
            asked, draws = np.searchsorted(rows, self.rows[places]), self._draws(rows)
            graph = nearest_others(self.cells.points[rows], min(self.k, len(rows) - 1), asked)
            values[0][:, places] = self._rejections(graph, draws)
            values[1][:, places] = self._local_silhouettes(graph, draws, asked)
            close, sampling_weights = graph[0][:, :CLOSE], self._sampling_weights[rows]
            for draw, codes in enumerate(draws):
                values[2:, draw, places] = neighborhoods.crossings(close, codes, asked, sampling_weights)

        costs = {c: len(members[c]) * len(own) for c, own in enumerate(scored) if self._comparable[c] and len(own)}
        chosen = sorted(costs, key=costs.__getitem__, reverse=True)
        # A label that would keep one thread busy after the rest have finished is spread over all of them.
        n_alone = sum(cost * threads.n_threads() > sum(costs.values()) for cost in costs.values())
        for code in chosen[:n_alone]:
            work(code)
        threads.run(work, chosen[n_alone:], "Mixing within labels")
        return values

    def _p_values(self) -> np.ndarray:
        if (k := self.kbet_k(len(self.cells))) < min(self.k, CLOSE):
            return np.full(len(self.rows), np.nan)
        statistics = neighborhoods.kbet_statistics(self._graph[0][:, :k], self.cells.batches.codes)
        return chdtrc(len(self.cells.batches.names) - 1, statistics)

    def _draws(self, rows: np.ndarray) -> list[np.ndarray]:
        """Return the batches of these cells, as they are and then in each shuffle among them."""
        codes = self.cells.batches.codes[rows]
        return [codes, *codes[np.argsort(self.permutation_keys[:, rows], axis=1)]]

    def _rejections(self, graph: Neighbors, draws: list[np.ndarray]) -> np.ndarray:
        indices = graph[0][:, : self.kbet_k(len(draws[0]))]
        return np.array([neighborhoods.kbet_rejections(indices, codes, self.alpha) for codes in draws], float)

    def _local_silhouettes(self, graph: Neighbors, draws: list[np.ndarray], rows: np.ndarray) -> np.ndarray:
        indices, distances = (part[:, : self.k] for part in graph)
        return np.array([neighborhoods.local_silhouettes(indices, distances, codes, rows) for codes in draws], float)

    def _noting_hidden(self, key: str, name: str, score: MixingScore) -> MixingScore:
        assert score.per_batch is not None
        if note := self.cells.hidden_batch(name, score.overall.value, score.per_batch):
            self.notes[key] = note
        return score

    def _batch_sums(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self._batches, values, len(self.cells.batches.names))

    def _over_cells(self, values: np.ndarray) -> MixingScore:
        shares = self._weights / self._weights.sum()
        means = np.average(values, axis=1, weights=self._weights)
        per_batch = _ratio(self._batch_sums(values[0] * self._weights), self._batch_sums(self._weights))
        overall = Jackknifed(means[0], (means[0] - values[0]) * shares, shares.max() ** 2)
        return MixingScore(overall, _mean_of(means[1:]), per_batch)

    def _over_labels(self, measure: int) -> MixingScore:
        values = self._within[measure]
        overall, per_label = self._mean_of_labels(values, self._comparable)
        counted = np.append(self._comparable, False)[self._labels]
        sums = pd.DataFrame({"sum": values[0] * self._weights, "weight": self._weights})[counted]
        pairs = sums.groupby([self._batches[counted], self._labels[counted]]).sum()
        per_batch = (pairs["sum"] / pairs["weight"]).groupby(level=0).mean()
        shuffled = _mean_of(per_label[1:])
        return MixingScore(
            overall,
            shuffled[~np.isnan(per_label[0])].mean(),
            per_batch.reindex(range(len(self.cells.batches.names))).to_numpy(),
            per_label[0],
            shuffled,
        )

    def _mean_of_labels(self, values: np.ndarray, counted: np.ndarray) -> tuple[Jackknifed, np.ndarray]:
        """Average the first row within each counted label and then over them. Also return all rows' label means."""
        means, sizes = self._label_means(values, counted), self._label_sums(self._weights)
        counted = ~np.isnan(means[0])
        shares = np.append(counted / (np.maximum(sizes, 1) * counted.sum()), 0)[self._labels] * self._weights
        changes = (np.nan_to_num(means[0])[self._labels] - values[0]) * shares
        return Jackknifed(means[0][counted].mean(), changes, 1 / len(self.rows) ** 2), means

    def _label_means(self, values: np.ndarray, counted: np.ndarray | None = None) -> np.ndarray:
        means = _ratio(
            np.array([self._label_sums(row) for row in values * self._weights]), self._label_sums(self._weights)
        )
        return np.where(self._comparable if counted is None else counted, means, np.nan)

    def _label_sums(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self._labels + 1, values, len(self.cells.labels.names) + 1)[1:]


def _mean_of(draws: np.ndarray) -> Any:
    """Average over the shuffles, of which there may be none."""
    return draws.mean(axis=0) if len(draws) else np.full(draws.shape[1:], np.nan)[()]


def _ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    return top / np.where(bottom > 0, bottom, np.nan)
