"""Batch mixing as in Foster et al. 2021 (CoMP), with iLISI, and mixing and conservation as plain shares."""

import functools
import math
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import chdtrc

from vae_eval.data.names import listing
from vae_eval.kernels import threads
from vae_eval.kernels.neighbors import nearest
from vae_eval.metrics import neighborhoods
from vae_eval.metrics.cells import Cells, Graph, Undefined
from vae_eval.metrics.intervals import of_share
from vae_eval.metrics.jackknife import Jackknifed
from vae_eval.results import Estimate

_CLOSE = 10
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
class Score:
    """A score with each cell's part in it, its mean over shuffles of the batches, and its breakdowns."""

    overall: Jackknifed
    shuffled: float = math.nan
    per_batch: np.ndarray | None = None
    per_label: np.ndarray | None = None
    shuffled_per_label: np.ndarray | None = None


@dataclass(eq=False)
class Mixing:
    """The measures as methods, which share their searches. Each returns a `Score` or raises `Undefined`.

    `lots` has a row of random numbers for each shuffle of the batches. A measure that is taken within labels
    is shuffled within labels.
    """

    cells: Cells
    k: int
    alpha: float
    lots: np.ndarray
    notes: dict[str, str] = field(default_factory=dict)

    def kbet_rejection(self) -> Score:
        """Take the share of cells whose neighbours' batches differ significantly from those of all cells."""
        self.cells.require(batches=True)
        if (k := self.kbet_k(len(self.cells))) < self.k:
            if k < _CLOSE:
                raise Undefined(f"{len(self.cells)} cells are too few for kBET with k = {self.k}.")
            self.notes["k"] = (
                f"With only {len(self.cells)} cells, kBET's k was lowered from {self.k} to {k}: "
                "a neighbourhood of most of the cells could not fail the test."
            )
        score = self._over_cells(self._rejections(self._graph, self._draws(np.arange(len(self.cells)))))
        return self._noting_hidden("small_batches", "kbet_rejection", score)

    def local_silhouette(self) -> Score:
        """Average the batch silhouette among each cell's neighbours."""
        self.cells.require(batches=True)
        return self._over_cells(self._silhouettes)

    def ilisi(self) -> Score:
        """Rescale the median number of batches around a cell, so that a single one gives 0."""
        self.cells.require(batches=True)
        values = np.clip((self._lisi - 1) / (len(self.cells.batches.names) - 1), 0, 1)
        low, median, high = np.quantile(values[0], [0.4, 0.5, 0.6])
        changes = -np.sign(values[0] - median) / 2 * (high - low) / 0.2 / len(self.cells)
        per_batch = pd.Series(values[0]).groupby(self.cells.batches.codes).median().to_numpy()
        return Score(Jackknifed(median, changes), _mean_of(np.median(values[1:], axis=1)), per_batch)

    def mean_kbet_rejection(self) -> Score:
        """Repeat kBET inside each label, and average the labels."""
        return self._noting_hidden("small_batches_in_labels", "mean_kbet_rejection", self._over_labels(0))

    def mean_local_silhouette(self) -> Score:
        """Repeat the local silhouette inside each label, and average the labels."""
        return self._over_labels(1)

    def within_label_mixing(self) -> Score:
        """Count close neighbours of the same label from other batches, as a share of what perfect mixing gives."""
        found, expected = self._within[2], self._within[3]
        if (shared := np.mean(self._comparable[self.cells.labels.codes[self.cells.labels.codes >= 0]])) < _LEAST_SHARED:
            raise Undefined(
                f"Batches and labels nearly coincide: only {shared:.1%} of cells have a label that several batches "
                "share, so a batch effect cannot be told from a difference between labels."
            )
        shares = found.sum(axis=1) / expected.sum(axis=1)
        per_label = self._label_means(found) / self._label_means(expected)
        changes = (np.nan_to_num(per_label[0])[self.cells.labels.codes] * expected[0] - found[0]) / expected[0].sum()
        codes = self.cells.batches.codes
        per_batch = _ratio(np.bincount(codes, found[0]), np.bincount(codes, expected[0]))
        return Score(
            Jackknifed(shares[0], changes), _mean_of(shares[1:]), per_batch, per_label[0], _mean_of(per_label[1:])
        )

    def least_mixed_batch(self) -> tuple[str, Estimate]:
        """Name the batch whose own `within_label_mixing` is most surely low, taking each cell as one trial."""
        codes, shares = self.cells.batches.codes, self.within_label_mixing().per_batch
        assert shares is not None
        counted = np.bincount(codes, self._within[3, 0] > 0)
        found = {code: of_share(min(1.0, shares[code]), counted[code]) for code in np.flatnonzero(counted)}
        worst = min(found, key=lambda code: found[code].high)
        return self.cells.batches.names[worst], found[worst]

    def label_conservation(self) -> Score:
        """Average over labels the share of close neighbours with the same label, from 0 by chance to 1."""
        self.cells.require(labels=2)
        codes, sizes = self.cells.labels.codes, self.cells.labels.sizes
        large = sizes >= _FEWEST_TO_CONSERVE
        if large.sum() < 2:
            raise Undefined(f"Label conservation needs two labels of {_FEWEST_TO_CONSERVE} cells or more.")
        labelled, same = codes >= 0, np.zeros(len(codes))
        close = self._graph[0][:, :_CLOSE] if labelled.all() else nearest(self.cells.points[labelled], _CLOSE)[0]
        same[labelled] = np.mean(codes[labelled][close] == codes[labelled, None], axis=1)
        chance = ((sizes - 1) / (labelled.sum() - 1))[codes]
        overall, per_label = self._mean_of_labels(((same - chance) / (1 - chance))[None], large)
        return Score(overall, per_label=per_label[0])

    def per_cell(self) -> dict[str, np.ndarray]:
        """Return each cell's kBET p-value, local silhouette and effective number of batches, as far as defined."""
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
                found[name] = np.full(len(self.cells), np.nan)
        return found

    def kbet_k(self, n_cells: int) -> int:
        """Return the size of kBET's neighbourhoods among this many cells."""
        return min(self.k, n_cells // 2)

    @functools.cached_property
    def _graph(self) -> Graph:
        return self.cells.neighbors(min(max(self.k, neighborhoods.LISI_NEIGHBOURS), len(self.cells) - 1))

    @functools.cached_property
    def _silhouettes(self) -> np.ndarray:
        return self._local_silhouettes(self._graph, self._draws(np.arange(len(self.cells))))

    @functools.cached_property
    def _lisi(self) -> np.ndarray:
        perplexity = neighborhoods.lisi_perplexity(len(self.cells), self.notes)
        indices, distances = (part[:, : neighborhoods.LISI_NEIGHBOURS] for part in self._graph)
        return neighborhoods.lisi(indices, distances, perplexity, self._draws(np.arange(len(self.cells))))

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
        """Rejection, silhouette, and found and expected neighbours from other batches, × draws × cells."""
        chosen = [rows for rows, fit in zip(self.cells.members, self._comparable, strict=True) if fit]
        values = np.zeros((4, 1 + len(self.lots), len(self.cells)))

        def work(rows: np.ndarray) -> None:
            graph, draws = nearest(self.cells.points[rows], min(self.k, len(rows) - 1)), self._draws(rows)
            values[0][:, rows], values[1][:, rows] = (
                self._rejections(graph, draws),
                self._local_silhouettes(graph, draws),
            )
            for draw, codes in enumerate(draws):
                values[2:, draw, rows] = neighborhoods.crossings(graph[0][:, :_CLOSE], codes)

        threads.run(work, sorted(chosen, key=len, reverse=True), "Mixing within labels")
        return values

    def _p_values(self) -> np.ndarray:
        if (k := self.kbet_k(len(self.cells))) < min(self.k, _CLOSE):
            return np.full(len(self.cells), np.nan)
        statistics = neighborhoods.kbet_statistics(self._graph[0][:, :k], self.cells.batches.codes)
        return chdtrc(len(self.cells.batches.names) - 1, statistics)

    def _draws(self, rows: np.ndarray) -> list[np.ndarray]:
        """Return the batches of these cells, as they are and then in each shuffle among them."""
        codes = self.cells.batches.codes[rows]
        return [codes, *codes[np.argsort(self.lots[:, rows], axis=1)]]

    def _rejections(self, graph: Graph, draws: list[np.ndarray]) -> np.ndarray:
        indices = graph[0][:, : self.kbet_k(len(graph[0]))]
        return np.array([neighborhoods.kbet_rejections(indices, codes, self.alpha) for codes in draws], float)

    def _local_silhouettes(self, graph: Graph, draws: list[np.ndarray]) -> np.ndarray:
        indices, distances = (part[:, : self.k] for part in graph)
        return np.array([neighborhoods.local_silhouettes(indices, distances, codes) for codes in draws], float)

    def _noting_hidden(self, key: str, name: str, score: Score) -> Score:
        assert score.per_batch is not None
        if note := self.cells.hidden_batch(name, score.overall.value, score.per_batch):
            self.notes[key] = note
        return score

    def _over_cells(self, values: np.ndarray) -> Score:
        mean, batches = values[0].mean(), self.cells.batches
        per_batch = np.bincount(batches.codes, values[0]) / batches.sizes
        overall = Jackknifed(mean, (mean - values[0]) / len(self.cells), 1 / len(self.cells) ** 2)
        return Score(overall, _mean_of(values[1:].mean(axis=1)), per_batch)

    def _over_labels(self, measure: int) -> Score:
        values, codes = self._within[measure], self.cells.labels.codes
        overall, per_label = self._mean_of_labels(values, self._comparable)
        counted = np.append(self._comparable, False)[codes]
        pairs = pd.Series(values[0][counted]).groupby([self.cells.batches.codes[counted], codes[counted]]).mean()
        per_batch = pairs.groupby(level=0).mean().reindex(range(len(self.cells.batches.names))).to_numpy()
        shuffled = _mean_of(per_label[1:])
        return Score(overall, shuffled[self._comparable].mean(), per_batch, per_label[0], shuffled)

    def _mean_of_labels(self, values: np.ndarray, counted: np.ndarray) -> tuple[Jackknifed, np.ndarray]:
        """Average the first row within each counted label and then over them. Also return all rows' label means."""
        codes, means = self.cells.labels.codes, self._label_means(values, counted)
        weights = np.append(counted / (self.cells.labels.sizes * counted.sum()), 0)[codes]
        changes = (np.nan_to_num(means[0])[codes] - values[0]) * weights
        return Jackknifed(means[0][counted].mean(), changes, 1 / len(codes) ** 2), means

    def _label_means(self, values: np.ndarray, counted: np.ndarray | None = None) -> np.ndarray:
        sums = np.array([np.bincount(self.cells.labels.codes + 1, row)[1:] for row in values])
        return np.where(self._comparable if counted is None else counted, sums / self.cells.labels.sizes, np.nan)


def _mean_of(draws: np.ndarray) -> Any:
    """Average over the shuffles, of which there may be none."""
    return draws.mean(axis=0) if len(draws) else np.full(draws.shape[1:], np.nan)[()]


def _ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    return top / np.where(bottom > 0, bottom, np.nan)
