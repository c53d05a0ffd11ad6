"""A part of a matrix on disk, in a form that AnnData and scvi-tools accept."""

from typing import Any

import numpy as np
from anndata.abc import CSRDataset
from scipy import sparse

from vae_eval.data.matrix import Matrix


class Subset(CSRDataset):
    """Some rows and columns of a matrix, read when they are asked for. A `Matrix` made of it reads the original."""

    def __init__(self, matrix: Matrix, rows: np.ndarray | None, columns: np.ndarray) -> None:
        self.matrix = (matrix if rows is None else matrix.take(rows)).select(columns)
        self.shape, self.dtype = self.matrix.shape, np.dtype(np.float32)

    def __getitem__(self, index: Any) -> Any:
        rows, columns = index if isinstance(index, tuple) else (index, slice(None))
        block = sparse.csr_matrix(self.matrix.read(np.arange(self.shape[0])[rows].ravel()))
        return block[:, columns if isinstance(columns, slice) else np.ravel(columns)]

    def to_memory(self) -> Any:
        """Read all of it."""
        return self[:]
