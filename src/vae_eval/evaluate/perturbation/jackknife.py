"""How a screen's profiles change when folds of cells, or whole replicates, are left out."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from vae_eval.data.labels import Labels
from vae_eval.evaluate.perturbation.inputs.predictions import Predictions
from vae_eval.evaluate.perturbation.inputs.screen import CellOrder, Screen
from vae_eval.kernels.group_sums import GroupSums
from vae_eval.kernels.threads import spans
from vae_eval.metrics.perturbation.pseudobulks import Pseudobulks

_FOLDS_OF_SHARED, _FOLDS_OF_ALL = 10, 20
_HELD_VALUES = 2**28

Fold = tuple[np.ndarray, np.ndarray]


class LeftOut:
    """Yields, without each fold of cells, the change in the profiles of `rows` and the total noise of every profile.

    `folds` has each cell's fold, or -1. The changes have a last row of zeros, and `places` has each pseudobulk's row
    in them. As many folds as fit in memory come from one pass over the cells.
    """

    def __init__(self, bulks: Pseudobulks, folds: np.ndarray, n_folds: int) -> None:
        self.bulks = bulks
        self.rows = np.unique(bulks.codes[folds >= 0])
        self.places = np.full(len(bulks.sizes), len(self.rows))
        self.places[self.rows] = np.arange(len(self.rows))
        self._folds = folds
        self._batches = spans(n_folds, max(1, _HELD_VALUES // ((len(self.rows) + 1) * bulks.cells.n_genes)))
        self._latest: tuple[slice | None, list[Fold]] = (None, [])

    def __iter__(self) -> Iterator[Fold]:
        for batch in self._batches:
            if batch != self._latest[0]:
                self._latest = (batch, [])  # frees the last batch first
                self._latest[1].extend(self._without(batch))
            yield from self._latest[1]

    def _without(self, batch: slice) -> Iterator[Fold]:
        bulks = self.bulks
        n_folds = batch.stop - batch.start
        width = n_folds + 1  # the last place is for all other cells
        changes = [np.zeros((len(self.rows) + 1, bulks.cells.n_genes), np.float32) for _ in range(n_folds)]
        noise = np.tile(bulks.total_noise, (n_folds, 1))

        def keep(span: slice, sums: GroupSums) -> None:
            places = slice(span.start // width, span.stop // width)
            rows = self.rows[places]
            for table in (sums.cells, sums.genes):
                by_row = table.reshape(len(rows), width, -1)
                np.subtract(by_row.sum(axis=1, keepdims=True), by_row, out=by_row)
            means, variances = bulks.scaling.moments(sums)
            left = (sums.sizes > 1).reshape(-1, width)  # a row that would vanish stays whole
            totals = bulks.scaling.noise(means, variances).sum(axis=1).reshape(-1, width)
            differences = bulks.scaling.profiles(means).reshape(len(rows), width, -1) - bulks.profiles(rows)[:, None]
            for fold, change in enumerate(changes):
                change[places] = differences[:, fold] * left[:, fold, None]
            noise[:, rows] = np.where(left, totals, bulks.total_noise[rows, None]).T[:-1]

        slots = np.where((batch.start <= self._folds) & (self._folds < batch.stop), self._folds - batch.start, n_folds)
        places = np.append(self.places, len(self.rows))[bulks.codes]
        if len(self.rows):
            codes = np.where(places < len(self.rows), places * width + slots, -1)
            bulks.cells.sum_groups(codes, len(self.rows) * width, keep, together=width)
        return zip(changes, noise, strict=True)


@dataclass(frozen=True, eq=False)
class Folds:
    """The same number of folds of the `real` cells and, if there are any, of the `predicted` ones."""

    real: LeftOut
    predicted: LeftOut | None


@dataclass(frozen=True)
class Jackknife:
    """Leaves out cells of the controls, of the `shared` training conditions and, if asked, of the `held_out` ones."""

    screen: Screen
    predictions: Predictions
    shared: np.ndarray
    held_out: np.ndarray
    replicates: Labels | None
    _made: dict[bytes, Folds] = field(default_factory=dict)

    @functools.cached_property
    def unit(self) -> str:
        """What `of_all` leaves out: replicates if the held-out cells span several, else cells."""
        inside = np.isin(self.screen.design.codes, self.held_out)
        return "cells" if self.replicates is None or len(self.replicates.take(inside).names) < 2 else "replicates"

    @functools.cached_property
    def of_shared(self) -> Folds:
        """The changes that all held-out conditions have in common."""
        return self._folds(self.held_out[:0], _FOLDS_OF_SHARED)

    def of_all(self, held_out: np.ndarray) -> Folds:
        """Return the changes of these held-out conditions too."""
        if held_out.tobytes() not in self._made:
            by_replicate = self.replicates if self.unit == "replicates" else None
            self._made[held_out.tobytes()] = self._folds(held_out, _FOLDS_OF_ALL, by_replicate)
        return self._made[held_out.tobytes()]

    def _folds(self, held_out: np.ndarray, n_folds: int, replicates: Labels | None = None) -> Folds:
        screen, predicted = self.screen, self.predictions
        assert screen.bulks is not None and screen.order is not None
        conditions = np.append(self.shared, self.held_out)
        changing = np.r_[self.shared, held_out, screen.design.control_rows[conditions]]
        if replicates is None:
            folds = _deal(screen.order, changing, n_folds, len(screen.bulks.codes))
        else:
            folds = np.where(np.isin(screen.bulks.codes, changing), replicates.codes, -1)
            used = np.unique(folds[folds >= 0])
            folds, n_folds = np.where(folds >= 0, used.searchsorted(folds), -1), len(used)
        real = LeftOut(screen.bulks, folds, n_folds)
        if predicted.bulks is None or predicted.order is None:
            return Folds(real, None)
        with_own = self.held_out[predicted.own_controls[self.held_out] & predicted.has_spread[self.held_out]]
        changing = np.append(held_out[predicted.has_spread[held_out]], screen.design.control_rows[with_own])
        folds = _deal(predicted.order, changing, n_folds, len(predicted.bulks.codes))
        return Folds(real, LeftOut(predicted.bulks, folds, n_folds))


def _deal(order: CellOrder, groups: np.ndarray, n_folds: int, n_cells: int) -> np.ndarray:
    """Deal the cells of these pseudobulks into folds, evenly within each."""
    folds = np.full(n_cells, -1)
    chosen = np.isin(order.codes, groups)
    folds[order.rows[chosen]] = order.ranks[chosen] % n_folds
    return folds
