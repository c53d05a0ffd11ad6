"""How a screen's profiles change when folds of cells, or whole replicates, are left out."""

import functools
from dataclasses import dataclass

import numpy as np

from vae_eval.data.labels import Labels
from vae_eval.evaluate.context import Context
from vae_eval.evaluate.perturbation.screen import Cells, on_log_scale

_FOLDS = 10


@dataclass(frozen=True)
class LeftOut:
    """The rows of the cells' sums that change and, for each fold, their change and every row's total noise."""

    rows: np.ndarray
    changes: list[np.ndarray]
    noise: list[np.ndarray]


@dataclass(frozen=True)
class Jackknife:
    """Leaves out cells of the controls, of the `shared` training conditions and, if asked, of the `held_out` ones."""

    context: Context
    cells: Cells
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
        return self._without(self._folds(self.shared))

    @functools.cached_property
    def of_all(self) -> LeftOut:
        """The changes of the held-out conditions too."""
        if self.replicates is not None and self.unit == "replicates":
            return self._without(np.where(self.cells.codes >= 0, self.replicates.codes, -1))
        return self._without(self._folds(np.append(self.shared, self.held_out)))

    def _folds(self, conditions: np.ndarray) -> np.ndarray:
        """Deal the cells of these conditions and of the controls into folds, evenly within each."""
        codes = self.cells.codes
        rows = np.flatnonzero(np.isin(codes, conditions) | (codes >= self.cells.half[0]))
        rows = self.context.sample(rows, len(rows), "folds")
        rows = rows[np.argsort(codes[rows], kind="stable")]
        folds = np.full(len(codes), -1)
        folds[rows] = (np.arange(len(rows)) - np.searchsorted(codes[rows], codes[rows])) % _FOLDS
        return folds

    def _without(self, folds: np.ndarray) -> LeftOut:
        cells = self.cells
        found = LeftOut(np.union1d(cells.codes[folds >= 0], [cells.half, cells.whole]), [], [])
        before, totals = cells.sums[found.rows], cells.noise.sum(axis=1)
        for fold in np.unique(folds[folds >= 0]):
            rest = before - cells.summed(np.where(folds == fold, cells.codes, -1), found.rows)
            profiles, noise = on_log_scale(rest.rates(), rest.variances())
            left = rest.sizes > 1  # a row that would vanish stays whole
            found.changes.append((profiles - cells.profiles[found.rows]) * left[:, None])
            found.noise.append(totals.copy())
            found.noise[-1][found.rows[left]] = noise.sum(axis=1, where=cells.compared)[left]
        return found
