"""Sums over groups of cells, from which their profiles and the sampling noise of these follow in one pass."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from vae_eval._compiling import kernel
from vae_eval.kernels import threads
from vae_eval.kernels.lanes import prefetch

PROFILE_TOTAL = 10_000.0

_VALUES_PER_TASK = 2**20
_VALUES_PER_LINE = 16
_NATIVE = (np.float32, np.float64, np.int32, np.int64)
_kernel = kernel(fastmath={"reassoc", "contract"})


@dataclass(frozen=True)
class GroupSums:
    """Sums by group, for values x and cell totals L.

    Attributes
    ----------
    cells
        Groups × (cells, ΣL, ΣL²). Cells without a count are left out.
    genes
        Groups × genes × (Σx, Σx², ΣxL), or Σx alone where no noise is wanted.
    """

    cells: np.ndarray
    genes: np.ndarray

    @classmethod
    def zeros(cls, n_groups: int, n_genes: int, *, noise: bool = True) -> GroupSums:
        """Start with no cells."""
        return cls(np.zeros((n_groups, 3)), np.zeros((n_groups, n_genes, 3 if noise else 1)))

    def add(self, block: np.ndarray | sparse.csr_array, codes: np.ndarray, rows: np.ndarray | None = None) -> None:
        """Add the rows of a dense or CSR block, or these `rows` of it, to their groups, skipping negative codes.

        Each group is summed by one thread, in the order of its rows, so the threads do not change the result.
        """
        order = np.flatnonzero(codes >= 0)
        order = order[np.argsort(codes[order], kind="stable")]
        rows = order if rows is None else rows[order]
        sorted_codes = codes[order].astype(np.int64)
        if not isinstance(block, np.ndarray):
            add, arrays = _add_sparse, (block.indptr, block.indices, _native(block.data))
        else:
            add, arrays = _add_dense, (_native(block),)  # type: ignore[assignment]
        n_tasks = len(rows) * block.size // max(1, block.shape[0]) // _VALUES_PER_TASK
        n_tasks = min(2 * threads.n_threads(), n_tasks) if n_tasks > 1 else 1
        inner = sorted_codes[np.arange(1, n_tasks) * len(rows) // n_tasks]
        cuts = np.unique([0, *np.searchsorted(sorted_codes, inner), len(rows)])
        flat, with_noise = (
            self.genes.reshape(len(self.genes), math.prod(self.genes.shape[1:]), copy=False),
            self.genes.shape[2] > 1,
        )
        threads.run(
            lambda part: add(*arrays, rows[part], sorted_codes[part], self.cells, flat, with_noise),
            [slice(start, stop) for start, stop in zip(cuts[:-1], cuts[1:], strict=True)],
        )

    @property
    def sizes(self) -> np.ndarray:
        """The number of cells in each group."""
        return self.cells[:, 0].astype(np.int64)

    def rates(self, total: float = PROFILE_TOTAL) -> np.ndarray:
        """Return each group's summed counts, scaled to `total`. Its profile is the log1p of these."""
        totals = self.cells[:, 1:2]
        return np.maximum(self.genes[:, :, 0] * (total / np.where(totals > 0, totals, 1)), 0, dtype=np.float32)

    def means(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each group's plain means, and their sampling variances."""
        n = np.maximum(self.cells[:, :1], 1)
        means = self.genes[:, :, 0] / n
        variances = np.maximum(self.genes[:, :, 1] / n - means**2, 0) / np.maximum(n - 1, 1)
        return means.astype(np.float32), variances.astype(np.float32)

    def variances(self) -> np.ndarray:
        """Return the sampling variance of `rates`, that of a ratio of sums. It is zero without two cells."""
        variances = np.zeros(self.genes.shape[:2], np.float32)
        _variances(self.cells, np.ascontiguousarray(self.genes), variances)
        return variances


def is_native(values: np.ndarray) -> bool:
    """Say whether the kernels read these values as they are, with no copy."""
    return values.dtype in _NATIVE and values.flags.c_contiguous


def _native(values: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(values, None if values.dtype in _NATIVE else np.float32)


@_kernel
def _count(values: np.ndarray, cells: np.ndarray) -> float:
    total = 0.0
    for i in range(len(values)):
        total += values[i]
    cells[0] += total != 0
    cells[1] += total
    cells[2] += total * total
    return total


@_kernel
def _add_sparse(
    indptr: np.ndarray,
    indices: np.ndarray,
    data: np.ndarray,
    rows: np.ndarray,
    codes: np.ndarray,
    cells: np.ndarray,
    genes: np.ndarray,
    with_noise: bool,
) -> None:
    for i in range(len(rows)):
        if i + 1 < len(rows):  # a group's rows lie scattered, so the processor cannot guess the next
            for j in range(indptr[rows[i + 1]], indptr[rows[i + 1] + 1], _VALUES_PER_LINE):
                prefetch(data, j)
                prefetch(indices, j)
        start, stop = indptr[rows[i]], indptr[rows[i] + 1]
        values, columns, sums = data[start:stop], indices[start:stop], genes[codes[i]]
        total = _count(values, cells[codes[i]])
        if not with_noise:
            for j in range(len(values)):
                sums[np.uint64(columns[j])] += values[j]
        else:
            for j in range(len(values)):
                value, place = np.float64(values[j]), np.uint64(3 * columns[j])
                sums[place] += value
                sums[place + np.uint64(1)] += value * value
                sums[place + np.uint64(2)] += value * total


@_kernel
def _add_dense(
    block: np.ndarray, rows: np.ndarray, codes: np.ndarray, cells: np.ndarray, genes: np.ndarray, with_noise: bool
) -> None:
    for i in range(len(rows)):
        values, sums = block[rows[i]], genes[codes[i]]
        total = _count(values, cells[codes[i]])
        if not with_noise:
            for g in range(len(values)):
                sums[g] += values[g]
        else:
            for g in range(len(values)):
                value = np.float64(values[g])
                sums[3 * g] += value
                sums[3 * g + 1] += value * value
                sums[3 * g + 2] += value * total


@_kernel
def _variances(cells: np.ndarray, genes: np.ndarray, variances: np.ndarray) -> None:
    for group in range(len(cells)):
        n, total, squares = cells[group, 0], cells[group, 1], cells[group, 2]
        if n > 1:
            scale = n / (n - 1) * (PROFILE_TOTAL / total) * (PROFILE_TOTAL / total)
            for g in range(genes.shape[1]):
                share = genes[group, g, 0] / total
                residual = genes[group, g, 1] - 2 * share * genes[group, g, 2] + share * share * squares
                variances[group, g] = 0.0 if residual < 0 else scale * residual
