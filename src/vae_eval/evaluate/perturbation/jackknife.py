"""How a screen's profiles change when folds of cells, or whole replicates, are left out."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from vae_eval.data.labels import Labels
from vae_eval.evaluate.perturbation.screen import Pseudobulks, log_noise
from vae_eval.evaluate.setup.setup import Setup
from vae_eval.evaluate.setup.streams import Stream
from vae_eval.kernels.group_sums import GroupSums
from vae_eval.kernels.threads import spans
from vae_eval.metrics.perturbation.summing import sum_groups

_FOLDS = 10
_HELD_VALUES = 2**28


class LeftOut:
    """Yields, without each fold of cells, the change in the profiles of `rows` and the total noise of every profile.

    `folds` has each cell's fold, or -1. As many folds as fit in memory come from one pass over the cells.
    """

    def __init__(self, cells: Pseudobulks, folds: np.ndarray) -> None:
        self.rows = np.union1d(cells.codes[folds >= 0], [cells.half, cells.whole])
        used = np.unique(folds[folds >= 0])
        self.cells = cells
        self._folds = np.where(folds >= 0, used.searchsorted(folds), -1)
        self._batches = spans(len(used), max(1, _HELD_VALUES // (len(self.rows) * len(cells.compared))))
        self._latest: tuple[slice | None, list[tuple[np.ndarray, np.ndarray]]] = (None, [])

    def __iter__(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for batch in self._batches:
            if batch != self._latest[0]:
                self._latest = (batch, [])  # frees the last batch first
                self._latest[1].extend(self._without(batch))
            yield from self._latest[1]

    def _without(self, batch: slice) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        cells = self.cells
        n_folds = batch.stop - batch.start
        width = n_folds + 1  # the last place is for all other cells
        changes = [np.empty((len(self.rows), len(cells.compared)), np.float32) for _ in range(n_folds)]
        noise = np.tile(cells.total_noise, (n_folds, 1))

        def keep(span: slice, sums: GroupSums) -> None:
            places = slice(span.start // width, span.stop // width)
            rows = self.rows[places]
            whole = np.flatnonzero(np.isin(rows, cells.whole))
            for table in (sums.cells, sums.genes):
                by_row = table.reshape(len(rows), width, -1)
                by_row[whole] += by_row[whole - 1]
                np.subtract(by_row.sum(axis=1, keepdims=True), by_row, out=by_row)
            rates = sums.rates()
            left = (sums.sizes > 1).reshape(-1, width)  # a row that would vanish stays whole
            totals = (log_noise(rates, sums.variances()) * cells.compared).sum(axis=1).reshape(-1, width)
            differences = np.log1p(rates).reshape(len(rows), width, -1) - cells.profiles(rows)[:, None]
            for fold, change in enumerate(changes):
                change[places] = differences[:, fold] * left[:, fold, None]
            noise[:, rows] = np.where(left, totals, cells.total_noise[rows, None]).T[:-1]

        place = np.full(len(cells.rates) + 1, -1)
        place[self.rows] = np.arange(len(self.rows))
        slots = np.where((batch.start <= self._folds) & (self._folds < batch.stop), self._folds - batch.start, n_folds)
        codes = place[cells.codes] * width + slots
        sum_groups(cells.matrix, codes, len(self.rows) * width, keep, logged=cells.logged, together=2 * width)
        return zip(changes, noise, strict=True)


@dataclass(frozen=True)
class Jackknife:
    """Leaves out cells of the controls, of the `shared` training conditions and, if asked, of the `held_out` ones."""

    setup: Setup
    cells: Pseudobulks
    shared: np.ndarray
    held_out: np.ndarray
    replicates: Labels | None

    @functools.cached_property
    def unit(self) -> str:
        """What `of_all` leaves out: replicates if the held-out cells span several, else cells."""
        if self.replicates is None or len(self.replicates.take(np.isin(self.cells.codes, self.held_out)).names) < 2:
            return "cells"
        return "replicates"

    @functools.cached_property
    def of_shared(self) -> LeftOut:
        """The changes that all held-out conditions have in common."""
        return LeftOut(self.cells, self._folds(self.shared))

    @functools.cached_property
    def of_all(self) -> LeftOut:
        """The changes of the held-out conditions too."""
        if self.replicates is not None and self.unit == "replicates":
            return LeftOut(self.cells, np.where(self.cells.codes >= 0, self.replicates.codes, -1))
        return LeftOut(self.cells, self._folds(np.append(self.shared, self.held_out)))

    def _folds(self, conditions: np.ndarray) -> np.ndarray:
        """Deal the cells of these conditions and of the controls into folds, evenly within each."""
        codes = self.cells.codes
        rows = np.flatnonzero(np.isin(codes, conditions) | (codes >= self.cells.half[0]))
        rows = self.setup.shuffled(rows, Stream.JACKKNIFE_FOLDS)
        rows = rows[np.argsort(codes[rows], kind="stable")]
        folds = np.full(len(codes), -1)
        folds[rows] = (np.arange(len(rows)) - np.searchsorted(codes[rows], codes[rows])) % _FOLDS
        return folds
