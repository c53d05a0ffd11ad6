"""Embedded cells with their batches and labels, and the input checks that the integration scores share."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from vae_eval.data.labels import Labels
from vae_eval.kernels.neighbors import Neighbors, nearest_others

_COLLAPSED_COPIES = 50  # more cells than this on one point have collapsed
_COLLAPSED_COPIES_SMALL_BATCH = 10
_MAX_DUPLICATE_SHARE = 0.1
_MAX_REJECTION_GAP = 0.2
_NO_SPREAD = 1e-14  # the squares of smaller distances are lost in single precision


class Undefined(Exception):
    """A score is undefined on these cells. The message says why."""


@dataclass(eq=False)
class EmbeddedCells:
    """Finite points in an order unrelated to their batches, and a search for each one's `k` nearest others.

    `skip_reason` is the reason why nothing can be scored on them, if there is one.
    """

    points: np.ndarray
    batches: Labels
    labels: Labels
    neighbors: Callable[[int], tuple[np.ndarray, np.ndarray]]
    skip_reason: str = ""

    def __len__(self) -> int:
        return len(self.points)

    @functools.cached_property
    def members(self) -> list[np.ndarray]:
        """The rows of each label."""
        return members_of(self.labels.codes, len(self.labels.names))

    def neighbors_of(self, rows: np.ndarray, k: int) -> Neighbors:
        """Find the `k` nearest others of the cells in ascending `rows`, among all cells."""
        return Neighbors(*self.neighbors(k)) if len(rows) == len(self) else nearest_others(self.points, k, rows)

    def batch_permutations(self, rows: np.ndarray, keys: np.ndarray) -> list[np.ndarray]:
        """Return the batches of `rows` as observed, then permuted among them once for each row of random `keys`."""
        codes = self.batches.codes[rows]
        return [codes, *codes[np.argsort(keys[:, rows], axis=1)]]

    def require(self, *, batches: bool = False, labels: int = 0) -> None:
        """Raise `Undefined` unless the points can be scored and have several batches, or this many labels."""
        if self.skip_reason:
            raise Undefined(self.skip_reason)
        if batches and len(self.batches.names) < 2:
            raise Undefined("All cells are in one batch, so there is nothing to mix. Check the batch column.")
        if batches and len(self.batches.names) > len(self) / 2:
            raise Undefined(
                f"There are {len(self.batches.names):,} batches for {len(self):,} cells, so most have no other cell "
                "to lie near. Check the batch column."
            )
        if labels and not len(self.labels.names):
            raise Undefined("This needs cell types. Pass label_key.")
        if len(self.labels.names) < labels:
            raise Undefined(f"This needs labels of {labels} or more kinds, and there are {len(self.labels.names)}.")
        if labels and len(self.labels.names) > len(self) / 2:
            raise Undefined(
                f"There are {len(self.labels.names):,} labels for {len(self):,} cells, so most have no other cell "
                "to lie near. Pass a column of cell types."
            )

    def imbalance_note(self, name: str, overall: float, per_batch: np.ndarray) -> str:
        """Warn if the overall kBET rejection rate hides a small batch's high one, or return ""."""
        if not np.nanmean(per_batch) > overall + _MAX_REJECTION_GAP:
            return ""
        worst = np.nanargmax(per_batch)
        return (
            f"{name} is flattered by unequal batch sizes: {per_batch[worst]:.0%} of the cells of batch "
            f"{self.batches.names[worst]!r} are rejected. Read it by batch."
        )


def unlabelled(n_cells: int) -> Labels:
    """Return the labels of cells that have none."""
    return Labels(np.full(n_cells, -1, np.int32), np.empty(0, object))


def members_of(codes: np.ndarray, n_groups: int) -> list[np.ndarray]:
    """List the rows of each group, in their given order."""
    return np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes + 1, minlength=n_groups + 1)))[1:-1]


def filter_cells(
    points: np.ndarray, batches: Labels, labels: Labels, need_labels: bool
) -> tuple[np.ndarray, dict[str, str]]:
    """Return a mask of the cells to score, and notes on missing values and duplicates."""
    keep = np.ones(len(points), bool)
    notes = {}
    for what, given in [("batch", batches), ("label", labels)][: 1 + need_labels]:
        if n_missing := int(np.sum(keep & (given.codes < 0))):
            notes[f"missing_{what}"] = f"{n_missing:,} cells have no {what} and were left out."
            keep &= given.codes >= 0
    if len(labels.names) and (n_missing := int(np.sum(keep & (labels.codes < 0)))):
        notes["missing_label"] = f"{n_missing:,} cells have no label and were left out of the scores that need one."
    rows = np.flatnonzero(keep)
    first, inverse = _unique_rows(points[rows])
    copies = len(rows) - len(first)
    if copies > _MAX_DUPLICATE_SHARE * len(rows) and not why_collapsed(points[rows]):
        # Equal rows in different groups are distinct records of coarse data, and their numbers are the evidence.
        repeated = all(np.array_equal(kind.codes[rows], kind.codes[rows[first]][inverse]) for kind in (batches, labels))
        # Where part of a batch has collapsed, counting it once would remove it from the scores.
        limits = np.clip(batches.sizes / 2, _COLLAPSED_COPIES_SMALL_BATCH, _COLLAPSED_COPIES)
        collapsed = np.bincount(inverse)[inverse] > limits[batches.codes[rows]]
        treatment = "They differ in batch or label, so all were kept, and ties between neighbours fell at random."
        if repeated:
            keep[rows] = collapsed | (first[inverse] == np.arange(len(rows)))
            treatment = "Each was scored once, since a cell's copies would fill its neighbourhood."
        if repeated and collapsed.any():
            treatment = (
                f"{collapsed.sum():,} have collapsed onto a few points and were all kept. Others were scored once."
            )
        notes["duplicates"] = f"{copies:,} of {len(rows):,} cells are exact duplicates of others. {treatment}"
    return keep, notes


def why_collapsed(points: np.ndarray) -> str:
    """Say why distances between these points mean nothing, or return an empty string."""
    if len(points) < 2:
        return f"There are too few cells to score: {len(points)}. Check the batch and label columns."
    low, high = points.min(axis=0), points.max(axis=0)
    flat = np.all(high - low <= _NO_SPREAD + 4 * np.spacing(np.maximum(np.abs(low), np.abs(high))))
    sizes = np.bincount(_unique_rows(points)[1])
    if flat or sizes[sizes > min(_COLLAPSED_COPIES, len(points) / 2)].sum() > len(points) / 2:
        return "The embedding has collapsed: most cells share their coordinates, so it has no neighbourhoods to score."
    return ""


def _unique_rows(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Group equal rows by a 64-bit hash. Return the first row of each group, and the group of each row."""
    words = np.add(points, 0, order="C").view(np.uint16)  # adding makes a negative zero positive
    factors = np.random.default_rng(0).integers(2**64, size=words.shape[1], dtype=np.uint64)
    return np.unique(np.einsum("ij,j->i", words, factors), return_index=True, return_inverse=True)[1:]
