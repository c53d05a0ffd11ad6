"""Read a cells × features matrix in blocks, however it is stored."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy import sparse

from vae_eval._call import once
from vae_eval._on_disk import stored
from vae_eval.data.dask.tasks import Pending, TaskGraph
from vae_eval.data.names import unknown_key
from vae_eval.data.storage.readers import Block, Chunked, reader_for
from vae_eval.data.storage.row_cache import RowCache

if TYPE_CHECKING:
    from anndata import AnnData

_BLOCK_VALUES = 2**24
_IN_MEMORY_VALUES = 2**22
_MOST_BLOCKS_AT_ONCE = 4
_MAX_COLUMN_SCANS = 16


@dataclass(frozen=True)
class Matrix:
    """A dense, CSR, CSC, backed or Dask matrix, with a choice and order of its rows and columns.

    Blocks are float32, and CSR where the source is sparse. They may share memory with the source:
    never write to them. Within one call, all that refer to the same values share what has been read.
    """

    source: Any
    features: pd.Index
    where: str
    columns: np.ndarray | None = None
    rows: np.ndarray | None = None
    _cache: RowCache = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if isinstance(parent := getattr(self.source, "matrix", None), Matrix):  # a `Subset`
            vars(self).update(
                source=parent.source,
                rows=_compose(parent.rows, self.rows),
                columns=_compose(parent.columns, self.columns),
            )
        key = ("rows of", _identity(self.source), _bytes(self.columns))
        vars(self).update(_cache=once(key, lambda: RowCache(reader_for(self.source, self.columns))))

    @classmethod
    def of(cls, adata: AnnData, layer: str | None = None, owner: str = "adata") -> Matrix:
        """Refer to `X` or a layer."""
        if layer is not None and not isinstance(layer, str):
            raise TypeError(f"A key of {owner}.layers must be a string, not {type(layer).__name__}. Name the layer.")
        if layer is not None and layer not in list(adata.layers):
            raise unknown_key(layer, f"{owner}.layers", adata.layers.keys())
        source, rows, columns = stored(adata, layer)
        if source is None:
            raise ValueError(f"{owner}.X is empty. Put the expression values there.")
        where = f"{owner}.X" if layer is None else f"{owner}.layers[{layer!r}]"
        return cls(source, adata.var_names, where, columns, rows)

    @property
    def shape(self) -> tuple[int, int]:
        """Cells and chosen features."""
        return self.source.shape[0] if self.rows is None else len(self.rows), len(self.features)

    @property
    def identity(self) -> Hashable:
        """A key that is equal for two matrices if they are the same part of the same storage."""
        return _identity(self.source), _bytes(self.columns), _bytes(self.rows)

    @property
    def in_chunks(self) -> bool:
        """Whether work on it should be done as Dask tasks."""
        return isinstance(self._cache.reader, Chunked)

    @property
    def random_access(self) -> bool:
        """Whether scattered rows cost no more than consecutive ones."""
        return self._cache.reader.random_access

    def select(self, columns: np.ndarray) -> Matrix:
        """Choose columns by position, in this order."""
        if np.array_equal(columns, np.arange(len(self.features))):
            return self
        return replace(self, features=self.features[columns], columns=_compose(self.columns, columns))

    def take(self, rows: np.ndarray) -> Matrix:
        """Choose rows by position, in this order. A position of -1 gives a row of zeros."""
        if np.array_equal(rows, np.arange(self.shape[0])):
            return self
        return replace(self, rows=rows if self.rows is None else np.where(rows < 0, -1, self.rows[rows]))

    def prefetch(self, *samples: np.ndarray) -> None:
        """Mark samples of rows that will be read, so that one pass can fetch them all. Nothing is read yet."""
        for rows in samples:
            self._cache.prefetch(np.maximum(self._source_rows(rows), 0))

    def plan(self, rows: np.ndarray, graph: TaskGraph) -> Block | Pending:
        """Return one or more rows in the order given: as a block, or as a pending result of `graph`."""
        stored = self._source_rows(rows)
        block = self._cache.plan(np.maximum(stored, 0), graph)
        return block if (stored >= 0).all() else graph.apply(_zero_absent, stored >= 0, block)

    def read(self, rows: np.ndarray) -> Block:
        """Read rows, in the order given."""
        if not len(rows):
            return self.read(np.zeros(1, int))[:0]
        graph = TaskGraph()
        return graph.compute([self.plan(rows, graph)])[0]

    def spans(self, n_rows: int, multiple: int = 1) -> list[slice]:
        """Cut `n_rows` rows into runs that are cheap to read at once, each a `multiple` of rows long."""
        size = max(1, (_IN_MEMORY_VALUES if self.random_access else _BLOCK_VALUES) // max(1, self.source.shape[1]))
        chunk_rows = self._cache.reader.chunk_rows
        size = max(size // chunk_rows * chunk_rows, min(chunk_rows, _MOST_BLOCKS_AT_ONCE * size))
        if sparse.issparse(self.source) and self.source.format == "csc":  # every read scans all columns
            size = max(size, self.shape[0] // _MAX_COLUMN_SCANS)
        size = max(1, size // multiple) * multiple
        return [slice(start, min(start + size, n_rows)) for start in range(0, n_rows, size)]

    def blocks(self, rows: np.ndarray | None = None) -> Iterator[tuple[slice, Block]]:
        """Yield all rows, or these, as (slice of the rows, block)."""
        rows = np.arange(self.shape[0]) if rows is None else rows
        for span in self.spans(len(rows)):
            yield span, self.read(rows[span])

    def _source_rows(self, rows: np.ndarray) -> np.ndarray:
        return np.where(rows < 0, rows + self.shape[0], rows) if self.rows is None else self.rows[rows]


def dense(block: Any) -> np.ndarray:
    """Return a block, a table or any other matrix as a new dense array."""
    return block.toarray() if sparse.issparse(block) else np.array(block, order="C")


def table_values(table: pd.DataFrame) -> np.ndarray:
    """Return a table as an array. Nullable, arrow-backed or mixed numbers become floats, with NaN where missing."""
    values = table.to_numpy()
    if values.dtype == object and all(map(pd.api.types.is_numeric_dtype, table.infer_objects().dtypes)):
        return table.to_numpy(float, na_value=np.nan)
    return values


def _zero_absent(present: np.ndarray, block: Block) -> Block:
    return sparse.diags_array(present.astype(np.float32)) @ block


def _compose(outer: np.ndarray | None, inner: np.ndarray | None) -> np.ndarray | None:
    return inner if outer is None else outer if inner is None else outer[inner]


def _bytes(indices: np.ndarray | None) -> bytes | None:
    return None if indices is None else np.asarray(indices, np.int64).tobytes()


def _identity(source: Any) -> Hashable:
    # A backed AnnData makes a new object each time that it is asked for X.
    node = getattr(source, "group", source)
    return node.id if type(node).__module__.startswith("h5py") else id(source)
