"""The weights of the training conditions in a baseline's predictions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from vae_eval.metrics.perturbation.blockwise import by_rows, table_of


@dataclass(frozen=True)
class Weights:
    """The table `factors @ averages`, predictions × training conditions, which in full would be too large to hold."""

    factors: sparse.csr_array
    averages: sparse.csr_array

    @classmethod
    def of(cls, terms: Sequence[Sequence[np.ndarray]], n_training: int) -> "Weights":
        """Add up, for each prediction, the means of some sets of training rows. One array is averaged only once."""
        sets = {id(rows): rows for summands in terms for rows in summands}
        place = {key: i for i, key in enumerate(sets)}
        members = _indicator(list(sets.values()), n_training)
        factors = _indicator([[place[id(rows)] for rows in summands] for summands in terms], len(sets))
        return cls(factors, members.multiply(1 / members.sum(axis=1)[:, None]).tocsr())

    def times(self, scale: np.ndarray | float) -> "Weights":
        """Multiply all predictions, or each, by a number."""
        return replace(self, factors=self.factors.multiply(np.reshape(scale, (-1, 1)).astype(np.float32)).tocsr())

    def __matmul__(self, table: np.ndarray) -> np.ndarray:
        means = self.averages @ table
        return table_of(
            lambda rows: self.factors[rows] @ means, self.factors.shape[0], table.shape[1], dtype=means.dtype
        )

    def noise(self, variances: np.ndarray) -> np.ndarray:
        """Return each prediction's variance, given those of the independent training conditions (by rows)."""
        shape = self.factors.shape[0], self.averages.shape[1]
        return by_rows(lambda rows: (self.factors[rows] @ self.averages).power(2) @ variances, *shape)

    def by_group(self, groups: np.ndarray, n_groups: int) -> np.ndarray:
        """Sum each prediction's weights within these groups of the training conditions."""
        return self @ np.eye(n_groups, dtype=np.float32)[groups]

    @property
    def largest(self) -> np.ndarray:
        """The largest weight that each training condition has through any one average."""
        if not self.averages.nnz:
            return np.zeros(self.averages.shape[1])
        return self.averages.multiply(self.factors.max(axis=0).toarray().reshape(-1, 1)).max(axis=0).toarray().ravel()


def _indicator(rows: Sequence[Sequence[int] | np.ndarray], n_columns: int) -> sparse.csr_array:
    columns = np.concatenate([[], *rows]).astype(int)
    row_of = np.repeat(np.arange(len(rows)), [len(row) for row in rows])
    return sparse.csr_array((np.ones(len(columns), np.float32), (row_of, columns)), (len(rows), n_columns))
