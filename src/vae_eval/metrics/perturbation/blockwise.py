"""Work on tables of conditions × genes in blocks of rows, so that intermediate results stay in the CPU's cache."""

from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

from vae_eval.kernels import threads

BLOCK_VALUES = 2**18


def each_block[R](work: Callable[[slice], R], n_rows: int, n_genes: int) -> list[R]:
    """Apply `work` to consecutive blocks of rows, on all threads. Without rows it gets one empty block."""
    blocks = threads.spans(n_rows, max(1, BLOCK_VALUES // max(1, n_genes)))
    return threads.run(work, blocks) if len(blocks) > 1 else [work(slice(0, n_rows))]


def by_rows(work: Callable[[slice], np.ndarray], n_rows: int, n_genes: int) -> np.ndarray:
    """Concatenate what `work` gives for each block of rows: a few numbers per row."""
    return np.concatenate(each_block(work, n_rows, n_genes))


def table_of(
    work: Callable[[slice], np.ndarray], n_rows: int, n_genes: int, *, dtype: DTypeLike = np.float32
) -> np.ndarray:
    """Fill a table of rows × genes with what `work` gives for each block of rows."""
    table = np.empty((n_rows, n_genes), dtype)
    each_block(lambda rows: np.copyto(table[rows], work(rows), "unsafe"), n_rows, n_genes)
    return table


def column_totals(work: Callable[[slice], np.ndarray], n_rows: int, n_genes: int) -> np.ndarray:
    """Sum, by gene and in double precision, what `work` gives for each block of rows."""
    blocks = threads.spans(n_rows, max(1, BLOCK_VALUES // max(1, n_genes)))
    return sum((work(rows).sum(axis=0, dtype=np.float64) for rows in blocks), np.zeros(n_genes))
