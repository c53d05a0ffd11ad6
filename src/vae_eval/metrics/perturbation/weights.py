"""The weights of the training conditions in a baseline's predictions."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from vae_eval.metrics.perturbation.blockwise import each_block, table_of

type Array = np.ndarray | sparse.csr_array

_DENSE_SHARE = 0.2


@dataclass(frozen=True)
class Weights:
    """The table `factors @ averages`, predictions × training conditions, which in full would be too large to hold."""

    factors: Array
    averages: Array

    @classmethod
    def of(cls, terms: Sequence[Sequence[np.ndarray]], n_training: int) -> Weights:
        """Add up, for each prediction, the means of some sets of training rows. One array is averaged only once."""
        sets = {id(rows): rows for summands in terms for rows in summands}
        place = {key: i for i, key in enumerate(sets)}
        members = indicator(list(sets.values()), n_training)
        members.data /= np.repeat(np.diff(members.indptr), np.diff(members.indptr))
        factors = indicator([[place[id(rows)] for rows in summands] for summands in terms], len(sets))
        return cls(_compact(factors), _compact(members))

    @classmethod
    def join(cls, parts: Iterable[tuple[Weights, np.ndarray, np.ndarray]], shape: tuple[int, int]) -> Weights:
        """Assemble one table from parts, each with the rows and the columns that it fills."""
        wide = [(part.factors, _spread(part.averages, columns, shape[1]), rows) for part, rows, columns in parts]
        if len(wide) == 1 and np.array_equal(wide[0][2], np.arange(shape[0])):
            return cls(*wide[0][:2])
        factors = sparse.hstack([sparse.csr_array(_spread(factors.T, rows, shape[0]).T) for factors, _, rows in wide])
        return cls(_compact(factors), _compact(sparse.vstack([sparse.csr_array(averages) for _, averages, _ in wide])))

    def __getitem__(self, rows: np.ndarray) -> Weights:
        return Weights(self.factors[rows], self.averages)

    def times(self, scale: np.ndarray | float) -> Weights:
        """Multiply all predictions, or each, by a number."""
        return Weights(_compact(self.factors * np.reshape(scale, (-1, 1)).astype(np.float32)), self.averages)

    def __matmul__(self, table: np.ndarray) -> np.ndarray:
        means = self.averages @ table
        shape = self.factors.shape[0], table.shape[1]
        return table_of(lambda rows: self.combine(means, rows), *shape, dtype=means.dtype)

    def combine(self, means: Array, rows: slice) -> Array:
        """Return these predictions, given a row of values for each of the averages."""
        return (self.factors if rows == slice(0, self.factors.shape[0]) else self.factors[rows]) @ means

    def noise(self, variances: np.ndarray) -> np.ndarray:
        """Return each prediction's variance, given those of the independent training conditions (by rows)."""
        return np.concatenate(each_block(lambda rows: self.combine(self.averages, rows) ** 2 @ variances, *self.shape))

    def by_group(self, groups: np.ndarray, n_groups: int) -> np.ndarray:
        """Sum each prediction's weights within these groups of the training conditions."""
        return self @ np.eye(n_groups, dtype=np.float32)[groups]

    def exceed(self, size: float) -> np.ndarray:
        """Mark the training conditions whose weight reaches `size` in some prediction."""
        counts = each_block(lambda rows: (abs(self.combine(self.averages, rows)) >= size).sum(axis=0), *self.shape)
        return np.sum(counts, axis=0) > 0

    @property
    def shape(self) -> tuple[int, int]:
        """Predictions and training conditions."""
        return self.factors.shape[0], self.averages.shape[1]


def indicator(rows: Sequence[Sequence[int] | np.ndarray] | np.ndarray, n_columns: int) -> sparse.csr_array:
    """Count how often each row lists each column."""
    columns = np.concatenate([[], *rows]).astype(int)
    row_of = np.repeat(np.arange(len(rows)), [len(row) for row in rows])
    return sparse.csr_array((np.ones(len(columns), np.float32), (row_of, columns)), (len(rows), n_columns))


def _spread(table: Array, columns: np.ndarray, width: int) -> Array:
    """Move a table's columns to these places in a wider one."""
    if isinstance(table, np.ndarray):
        wider = np.zeros((len(table), width), table.dtype)
        wider[:, columns] = table
        return wider
    table = table.tocsr()
    return sparse.csr_array((table.data, columns[table.indices], table.indptr), (table.shape[0], width))


def _compact(table: Array) -> Array:
    """Store a table in the form that multiplies faster."""
    if isinstance(table, np.ndarray):
        return table
    return table.toarray() if table.nnz >= _DENSE_SHARE * np.prod(table.shape) else sparse.csr_array(table)
