"""Weights of training conditions in predictions that are sums of a few averages, stored as such."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from vae_eval.metrics.perturbation.blockwise import table_of


@dataclass(frozen=True)
class Weights:
    """A table of predictions × training conditions, which in full would grow with the square of a screen.

    Prediction i is the sum over its terms t of `factors[i, t]` times row `places[i, t]` of the sparse `averages`.
    """

    averages: Any
    places: np.ndarray
    factors: np.ndarray

    @classmethod
    def of(cls, terms: Sequence[Sequence[np.ndarray]], n_training: int) -> "Weights":
        """Add up, for each prediction, the means of some sets of training rows. One array is averaged only once."""
        sets = list({id(rows): rows for own in terms for rows in own}.values())
        place, shape = {id(rows): i for i, rows in enumerate(sets)}, (len(terms), max(map(len, terms), default=0))
        places, factors = np.zeros(shape, int), np.zeros(shape, np.float32)
        for i, own in enumerate(terms):
            places[i, : len(own)], factors[i, : len(own)] = [place[id(rows)] for rows in own], 1
        sizes = np.array([len(rows) for rows in sets], int)
        shares, members = np.repeat(1 / sizes, sizes).astype(np.float32), np.concatenate([np.zeros(0, int), *sets])
        return cls(
            sparse.csr_array((shares, members, np.r_[0, sizes.cumsum()]), (len(sets), n_training)), places, factors
        )

    def times(self, factors: Any) -> "Weights":
        """Multiply all predictions, or each, by a number."""
        return replace(self, factors=(self.factors * np.reshape(factors, (-1, 1))).astype(np.float32))

    def __matmul__(self, table: np.ndarray) -> np.ndarray:
        means = self.averages @ table
        return table_of(lambda rows: self.combine(means, rows), len(self.places), table.shape[1], means.dtype.type)

    def combine(self, means: np.ndarray, rows: slice) -> Any:
        """Return these predictions, given a row of values for each of the averages. Without terms that is 0."""
        total: Any = 0
        for places, factors in zip(self.places[rows].T, self.factors[rows].T, strict=True):
            term = means[places]
            term *= factors[:, None]
            total = term if np.isscalar(total) else np.add(total, term, out=total)
        return total

    def by_group(self, groups: np.ndarray, n_groups: int) -> np.ndarray:
        """Sum each prediction's weights within these groups of the training conditions."""
        return self @ np.eye(n_groups, dtype=np.float32)[groups]

    def noise(self, variances: np.ndarray) -> np.ndarray:
        """Return each prediction's variance, given those of the independent training conditions (by rows)."""
        if not self.places.size:
            return np.zeros((len(self.places), *variances.shape[1:]))
        overlaps, pairs = self._overlaps
        return np.einsum("it,iu,itu...->i...", self.factors, self.factors, (overlaps @ variances)[pairs])

    @property
    def largest(self) -> np.ndarray:
        """The largest weight that each training condition has through any one average."""
        same = self.places[:, :, None] == self.places[:, None, :]
        most, largest = np.zeros(self.averages.shape[0]), np.zeros(self.averages.shape[1])
        np.maximum.at(most, self.places, np.einsum("itu,iu->it", same, self.factors))
        np.maximum.at(
            largest, self.averages.indices, self.averages.data * np.repeat(most, np.diff(self.averages.indptr))
        )
        return largest

    @functools.cached_property
    def _overlaps(self) -> tuple[Any, np.ndarray]:
        """The product of each two averages that meet in a prediction, and its row for each prediction's two terms."""
        n = self.averages.shape[0]
        pairs = self.places[:, :, None] * n + self.places[:, None, :]
        distinct, back = np.unique(pairs.ravel(), return_inverse=True)
        return self.averages[distinct // n].multiply(self.averages[distinct % n]), back.reshape(pairs.shape)
