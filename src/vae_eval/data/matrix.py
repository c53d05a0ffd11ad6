"""Read a cells × features matrix in blocks, however it is stored."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from vae_eval.data.names import lookup

_BLOCK_VALUES = 2**24
_MAX_COLUMN_SCANS = 16


@dataclass(frozen=True)
class Matrix:
    """A dense, CSR, CSC, backed or Dask matrix, with a choice and order of its columns.

    Blocks are float32, and CSR where the source is sparse. They may share memory with the source:
    never write to them.
    """

    source: Any
    features: pd.Index
    where: str
    columns: np.ndarray | None = None

    @classmethod
    def of(cls, adata: Any, layer: str | None = None, owner: str = "adata") -> "Matrix":
        """Refer to `X` or a layer."""
        source = adata.X if layer is None else lookup(adata.layers, layer, f"{owner}.layers")
        if source is None:
            raise ValueError(f"{owner}.X is empty. Put the expression values there.")
        return cls(source, adata.var_names, f"{owner}.X" if layer is None else f"{owner}.layers[{layer!r}]")

    @property
    def shape(self) -> tuple[int, int]:
        """Cells and chosen features."""
        return self.source.shape[0], len(self.features)

    def select(self, columns: np.ndarray) -> "Matrix":
        """Choose columns by position, in this order."""
        if np.array_equal(columns, np.arange(len(self.features))):
            return self
        chosen = columns if self.columns is None else self.columns[columns]
        return Matrix(self.source, self.features[columns], self.where, chosen)

    def read(self, rows: np.ndarray) -> Any:
        """Read rows, in the order given."""
        ordered, back = np.unique(rows, return_inverse=True)
        consecutive = len(ordered) > 0 and ordered[-1] - ordered[0] == len(ordered) - 1
        if not consecutive and sparse.issparse(self.source):  # in memory, rows can be gathered in any order
            ordered = rows
        block: Any = self.source[slice(ordered[0], ordered[-1] + 1) if consecutive else ordered]
        if hasattr(block, "compute"):
            block = block.compute()
        block = sparse.csr_array(block) if sparse.issparse(block) else np.asarray(block)
        if self.columns is not None:
            block = block[:, self.columns]
        if not np.array_equal(ordered, rows):
            block = block[back]
        block = block.astype(np.float32, copy=False)
        if sparse.issparse(block) and not block.has_canonical_format:
            block = block.copy()
            block.sum_duplicates()
        return block

    def spans(self, n_rows: int, multiple: int = 1) -> list[slice]:
        """Cut `n_rows` rows into runs that are cheap to read at once, each a `multiple` of rows long."""
        size = _BLOCK_VALUES // max(1, self.source.shape[1])
        if getattr(self.source, "format", None) == "csc":  # every read scans all columns
            size = max(size, self.shape[0] // _MAX_COLUMN_SCANS)
        size = max(1, size // multiple) * multiple
        return [slice(start, min(start + size, n_rows)) for start in range(0, n_rows, size)]

    def blocks(self, rows: np.ndarray | None = None) -> Iterator[tuple[slice, Any]]:
        """Yield all rows, or these, as (place among the rows, block)."""
        rows = np.arange(self.shape[0]) if rows is None else rows
        for span in self.spans(len(rows)):
            yield span, self.read(rows[span])


def dense(block: Any) -> np.ndarray:
    """Return a block as a dense array of its own."""
    return block.toarray() if sparse.issparse(block) else np.array(block, order="C")
