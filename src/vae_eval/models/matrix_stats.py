"""One pass over every value of a matrix."""

from dataclasses import dataclass

import numpy as np

from vae_eval._call import once
from vae_eval.data.dask.tasks import TaskGraph
from vae_eval.data.storage.matrix import Block, Matrix
from vae_eval.kernels import threads
from vae_eval.kernels.rows import summarise

_DENSE_VALUES = 2**20


@dataclass(frozen=True)
class MatrixStats:
    """Per cell of one modality: a fingerprint of its values, their total, and how many are not zero."""

    fingerprints: np.ndarray
    totals: np.ndarray
    detected: np.ndarray
    lowest: float
    fractional: bool

    def take(self, rows: np.ndarray) -> MatrixStats:
        """Keep these cells. A negative row is one without values."""
        by_cell = (
            np.where(rows >= 0, x[rows], x.dtype.type(0)) for x in (self.fingerprints, self.totals, self.detected)
        )
        return MatrixStats(*by_cell, self.lowest, self.fractional)  # type: ignore[call-arg]


def matrix_stats(matrix: Matrix) -> MatrixStats:
    """Summarise each row. The training and evaluation data often share a matrix, which a call then reads once."""

    def compute() -> MatrixStats:
        rows = np.arange(matrix.shape[0])
        spans = matrix.spans(matrix.shape[0])
        if matrix.in_chunks:
            graph = TaskGraph()
            return _concatenate(
                graph.compute([graph.apply(_of_block, matrix.plan(rows[span], graph)) for span in spans])
            )
        return _concatenate(threads.run(lambda span: _of_block(matrix.read(rows[span])), spans, "Checking the data"))

    return once(("matrix stats", matrix.identity), compute)


def _of_block(block: Block) -> MatrixStats:
    if not isinstance(block, np.ndarray):
        return _of_rows(block.indptr.astype(np.int64), block.indices.astype(np.int32, copy=False), block.data)
    n_rows, width = block.shape
    step = max(1, _DENSE_VALUES // width)
    indptr = np.arange(step + 1) * width
    columns = np.tile(np.arange(width, dtype=np.int32), step)
    parts = threads.spans(n_rows, step)
    return _concatenate(
        [_of_rows(indptr[: part.stop - part.start + 1], columns, block[part].flatten()) for part in parts]
    )


def _of_rows(indptr: np.ndarray, indices: np.ndarray, values: np.ndarray) -> MatrixStats:
    fingerprints, totals, detected, (lowest, fractional) = summarise(indptr, indices, values)
    return MatrixStats(fingerprints, totals, detected, float(lowest), bool(fractional))


def _concatenate(parts: list[MatrixStats]) -> MatrixStats:
    return MatrixStats(
        np.concatenate([part.fingerprints for part in parts]),
        np.concatenate([part.totals for part in parts]),
        np.concatenate([part.detected for part in parts]),
        min(part.lowest for part in parts),
        any(part.fractional for part in parts),
    )
