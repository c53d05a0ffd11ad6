"""Find the features that some batches did not measure, as when their antibody panels differ."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from vae_eval.data.storage.matrix import Block, Matrix, dense

_CELLS, _FEWEST_PER_BATCH, _MOST_PER_BATCH = 10_000, 20, 500
_SURPRISE = 15.0  # nats: the zeros would come by chance once in three million times
# Among more features than a targeted panel has, a few are absent from a batch by nature, as XIST is from men.
_TARGETED_FEATURES, _LEAST_SHARE = 500, 0.1
_FITTING_STEPS = 20


@dataclass(frozen=True)
class Panels:
    """Each cell's panel, and the features that each panel `holds`.

    A panel's `share` is the part of a cell's total count that falls on its features.
    """

    codes: np.ndarray
    holds: np.ndarray
    shares: np.ndarray

    def measured(self, rows: np.ndarray) -> np.ndarray:
        """Mark the measured values of these cells, as cells × features."""
        return self.holds[self.codes[rows]]

    def widest_common(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the cells, as a mask, and the features with the most values of which all were measured."""
        sizes = np.bincount(self.codes, minlength=len(self.holds))
        choices = [(self.holds[:, kept].all(axis=1), kept) for kept in (self.holds.all(axis=0), *self.holds)]
        panels, kept = max(choices, key=lambda choice: sizes[choice[0]].sum() * choice[1].sum())
        return np.take(panels, self.codes), np.flatnonzero(kept)

    def select(self, columns: np.ndarray) -> Panels:
        """Keep these features."""
        return replace(self, holds=self.holds[:, columns])

    def scaled(self, block: Block, rows: np.ndarray, total: float | None) -> np.ndarray:
        """Return these cells with NaN where not measured and, given a `total`, as if all features summed to that."""
        values = np.where(self.measured(rows), dense(block), np.float32(np.nan))
        if total is not None:
            totals = np.nansum(values, axis=1) / self.shares[self.codes[rows]]
            values *= (total / np.where(totals > 0, totals, 1)).astype(np.float32)[:, None]
        return values


def find_panels(matrix: Matrix, rows: np.ndarray, batchings: Sequence[np.ndarray]) -> Panels | None:
    """Take a feature for unmeasured in a batch if it is zero or NaN throughout, and too common elsewhere for chance.

    `rows` are the cells with values, in a random order, and each of the `batchings` has a batch code for every cell.
    Returns `None` if all cells have every feature.
    """
    codes, holds = np.zeros(matrix.shape[0], np.int64), np.ones((1, matrix.shape[1]), bool)
    samples = []
    for batches in batchings:
        batches = np.unique(batches, return_inverse=True)[1]
        if not batches.any() or not len(rows):
            continue
        samples.append(_some_of_each(rows, batches))
        detected, sizes = _tally(matrix, samples[-1], batches, counting=True)
        if (absent := _absent(detected, sizes)).any():
            pairs, codes = np.unique(codes * len(absent) + batches, return_inverse=True)
            earlier, batch = np.divmod(pairs, len(absent))
            holds, panels = np.unique(holds[earlier] & ~absent[batch], axis=0, return_inverse=True)
            codes = panels.ravel()[codes]
    if holds.all():
        return None
    sums = _tally(matrix, np.unique(np.concatenate(samples)), codes, counting=False)[0]
    return Panels(codes, holds, _shares(sums * holds, holds))


def _some_of_each(rows: np.ndarray, batches: np.ndarray) -> np.ndarray:
    rows = rows[np.argsort(batches[rows], kind="stable")]
    places = np.arange(len(rows)) - np.searchsorted(batches[rows], batches[rows])
    return np.sort(rows[places < np.clip(_CELLS // (batches.max() + 1), _FEWEST_PER_BATCH, _MOST_PER_BATCH)])


def _tally(matrix: Matrix, rows: np.ndarray, groups: np.ndarray, *, counting: bool) -> tuple[np.ndarray, np.ndarray]:
    """Sum each feature's absolute values by group, or count those that are not zero. Also return the groups' sizes."""
    sums = np.zeros((groups.max() + 1, matrix.shape[1]), np.float32)
    for span, block in matrix.blocks(rows):
        values = sparse.csr_array(block, copy=True)
        values.data = np.nan_to_num(np.abs(values.data), posinf=0)
        sums += dense(members(groups[rows[span]], len(sums)) @ (values.sign() if counting else values))
    return sums, np.bincount(groups[rows], minlength=len(sums))


def members(groups: np.ndarray, n_groups: int) -> Block:
    """Return the matrix that sums cells by group."""
    return sparse.csr_array((np.ones(len(groups)), (groups, np.arange(len(groups)))), (n_groups, len(groups)))


def _absent(detected: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    rates = detected.sum(axis=0) / (sizes @ (detected > 0) + 1)
    absent = (detected == 0) & (-np.log1p(-rates) * sizes[:, None] > _SURPRISE)
    return absent & ((absent.shape[1] <= _TARGETED_FEATURES) | (absent.mean(axis=1, keepdims=True) >= _LEAST_SHARE))


def _shares(sums: np.ndarray, holds: np.ndarray) -> np.ndarray:
    """Fit the sums as a depth per panel times one profile, which a deeper batch then does not tilt."""
    profile = np.ones(holds.shape[1])
    for _ in range(_FITTING_STEPS):
        depths = sums.sum(axis=1) / np.maximum(holds @ profile, 1e-30)
        profile = sums.sum(axis=0) / np.maximum(depths @ holds, 1e-30)
    return np.maximum(holds @ profile / profile.sum(), 1e-30)
