"""Stratified samples of cells, with their inverse-probability weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal

import numpy as np

SampleSize = int | Literal["auto", "all"]

EXACT_BY_DEFAULT = 250_000
EXACT_AT_MOST = 2_000_000

_SCORED = 20_000
_MIN_SCORED = 100
_PER_GROUP = 200
_MIN_SCORED_PER_GROUP = 20


@dataclass(frozen=True)
class Sample:
    """Ascending `rows` among `total` cells, each standing for `weights` cells. The first `n_uniform` are uniform."""

    rows: np.ndarray
    weights: np.ndarray
    n_uniform: int
    total: int

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def is_complete(self) -> bool:
        """Whether every cell is in it."""
        return bool((self.weights == 1).all())

    def take(self, keep: np.ndarray) -> Sample:
        """Keep the cells of a mask."""
        return Sample(self.rows[keep], self.weights[keep], int(keep[: self.n_uniform].sum()), self.total)

    def uniform_within(self, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Mark a sample that is uniform within each group of these codes, and give each cell its group's weight."""
        weights = np.ones(codes.max(initial=0) + 2)
        np.maximum.at(weights, codes + 1, self.weights)
        return self.rows < np.rint(self.total / weights[codes + 1]), weights[codes + 1]

    def error(self, influence: np.ndarray) -> float:
        """Return the standard error, from sampling alone, of a score to which each cell adds its `influence`.

        A cell's influence already holds its weight, and the influences sum to about 0.
        """
        return math.sqrt(np.dot(1 - 1 / self.weights, np.square(influence, dtype=np.float64)))

    def mean(self, values: np.ndarray) -> tuple[float, np.ndarray]:
        """Estimate the mean over all cells from the sample's values, and return each cell's influence on it too."""
        mean = float(np.average(values, weights=self.weights))
        return mean, (values - mean) * (self.weights / self.weights.sum())


def complete_sample(total: int) -> Sample:
    """Return the sample that holds every cell."""
    return Sample(np.arange(total), np.ones(total), total, total)


def stratified(total: int, size: int, groupings: Sequence[np.ndarray] = ()) -> Sample:
    """From cells in random order take the first `size`, and more of each group that would have few among them.

    A grouping is a code per cell, negative for none. Each group gets about 200 cells or all that it has, and
    fewer where the groups are so many that they would outnumber `size`.
    """
    if size >= total:
        return complete_sample(total)
    cutoff = np.full(total, size)
    for codes in groupings:
        sizes = np.bincount(codes + 1)[1:]
        wanted = min(_PER_GROUP, size / max(1, int(np.count_nonzero(sizes))))
        needed = np.minimum(total, wanted * total / np.maximum(sizes, 1)).astype(np.int64)
        cutoff = np.maximum(cutoff, np.append(needed, 0)[codes])
    rows = np.flatnonzero(np.arange(total) < cutoff)
    return Sample(rows, total / cutoff[rows], size, total)


def scored_sample(total: int, size: int, groupings: Sequence[np.ndarray]) -> Sample:
    """Choose the cells to score against all. `size` is raised to 20 per group: on fewer, intervals are too narrow."""
    n_groups = max((np.count_nonzero(np.bincount(codes + 1)[1:]) for codes in groupings), default=0)
    return stratified(total, max(size, _MIN_SCORED_PER_GROUP * int(n_groups)), groupings)


def quantiles(values: np.ndarray, weights: np.ndarray, shares: float | list[float]) -> Any:
    """Return weighted quantiles, which with equal weights are NumPy's. NaN without any values."""
    if not len(values):
        return np.full(np.shape(shares), np.nan)[()]
    order = np.argsort(values)
    positions = np.cumsum(weights[order]) - weights[order] / 2
    return np.interp(positions[0] + np.multiply(shares, positions[-1] - positions[0]), positions, values[order])


def scored_size(total: int, sample_size: SampleSize) -> int:
    """Say how many of `total` cells are scored against all, refusing what would take hours."""
    if isinstance(sample_size, str) and sample_size in ("auto", "all"):
        size = total if sample_size == "all" or total <= EXACT_BY_DEFAULT else _SCORED
    elif isinstance(sample_size, Integral) and sample_size >= _MIN_SCORED:
        size = min(total, int(sample_size))
    else:
        raise ValueError(f"sample_size must be 'auto', 'all' or at least {_MIN_SCORED} cells, not {sample_size!r}.")
    if size > _SCORED and size * total > EXACT_AT_MOST**2:
        raise ValueError(
            f"Scoring {size:,} cells against {total:,} is past the limit for all-pairs work, which is "
            f"{EXACT_AT_MOST:,} cells against as many. Call the tool in ve.tl with sample_size='auto', "
            "or ve.tl.gates with preset='default': they score a sample."
        )
    return size
