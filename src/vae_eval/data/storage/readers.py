"""Read rows from each kind of storage, with as little I/O as its layout allows."""

import functools
import pickle
import tempfile
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import IO, Any

import numpy as np
from scipy import sparse

from vae_eval._on_disk import is_dask
from vae_eval.data.dask.tasks import Pending, TaskGraph, active_client

type Block = Any  # a NumPy array or a SciPy CSR array, which share no typed interface

_GAP_VALUES = 2**12  # reading through so many unwanted values costs as much as starting another read
_RUN_VALUES = 2**22
_SPOOL_BYTES = 2**26
_TALL_VALUES = 2**26
_ASSUMED_DENSITY = 1 / 8


class Reader(ABC):
    """The chosen `columns` of a source, or all of them.

    Attributes
    ----------
    chunk_rows
        How many rows are stored together, and so best read together.
    random_access
        Whether scattered rows cost no more than consecutive ones.
    """

    chunk_rows = 1
    random_access = False

    def __init__(self, source: Any, columns: np.ndarray | None) -> None:
        self.source = source
        self.columns = columns
        self.width = source.shape[1] if columns is None else len(columns)

    @abstractmethod
    def plan(self, rows: np.ndarray, graph: TaskGraph) -> Block | Pending:
        """Return one or more rows in the order given: as a block, or as a pending result of `graph`."""

    @property
    def row_bytes(self) -> float:
        """About how much memory a row takes once it is read."""
        stored = getattr(self.source, "_meta", self.source)
        if not hasattr(stored, "format"):
            return 4 * self.width
        if is_dask(self.source):
            return 8 * self.width * _ASSUMED_DENSITY
        n_values = stored.nnz if sparse.issparse(stored) else stored.group["data"].shape[0]
        return 8 * self.width * n_values / max(1, stored.shape[0] * stored.shape[1])


def reader_for(source: Any, columns: np.ndarray | None) -> Reader:
    """Choose how to read a source."""
    layout = getattr(getattr(source, "_meta", source), "format", None)
    if in_memory(source):
        return _InMemory(source, columns)
    if is_dask(source):
        tall = layout == "csc" and source.numblocks[0] == 1 and source.size > _TALL_VALUES and active_client() is None
        return _Transposed(source, columns) if tall else Chunked(source, columns)
    return {"csr": _SparseRows, "csc": _Transposed}.get(layout or "", _DenseRows)(source, columns)


def in_memory(source: object) -> bool:
    """Tell NumPy and SciPy arrays from those on disk or in Dask."""
    return isinstance(source, np.ndarray) or sparse.issparse(source)


def take_block(block: Any, rows: np.ndarray | None, columns: np.ndarray | None) -> Block:
    """Take rows and columns of an array in memory, as dense or canonical CSR float32."""
    if not in_memory(block):
        block = block.tocsr() if hasattr(block, "tocsr") else np.asarray(block)
    if sparse.issparse(block) and block.format not in ("csr", "csc"):
        block = block.tocsr()
    if rows is not None:
        if not (np.diff(rows) == 1).all():
            block = block[rows]
        elif len(rows) < block.shape[0]:
            block = _row_range(block, rows[0], rows[-1] + 1)
    block = sparse.csr_array(block) if sparse.issparse(block) else np.asarray(block)
    block = (block if columns is None else block[:, columns]).astype(np.float32, copy=False)
    if sparse.issparse(block) and not block.has_canonical_format:
        block = block.copy()
        block.sum_duplicates()
    return block


def _row_range(block: Any, start: int, stop: int) -> Any:
    """Slice rows. SciPy's own slice of a CSR matrix copies the values several times."""
    if getattr(block, "format", None) != "csr":
        return block[start:stop]
    indptr = block.indptr[start : stop + 1]
    values = slice(indptr[0], indptr[-1])
    arrays = block.data[values].copy(), block.indices[values].copy(), indptr - indptr[0]
    return sparse.csr_array(arrays, (stop - start, block.shape[1]))


class _InMemory(Reader):
    def __init__(self, source: Any, columns: np.ndarray | None) -> None:
        super().__init__(source, columns)
        self.random_access = getattr(source, "format", None) != "csc"

    def plan(self, rows: np.ndarray, graph: TaskGraph) -> Block | Pending:
        return take_block(self.source, rows, self.columns)


class _Runs(Reader):
    """A file that is stored by row. Rows that lie close together are read in one run."""

    @abstractmethod
    def _run(self, rows: np.ndarray) -> Any:
        """Read some sorted rows, by reading everything from the first to the last."""

    @abstractmethod
    def _offsets(self, rows: np.ndarray) -> np.ndarray:
        """Count the values that are stored before each row."""

    @property
    @abstractmethod
    def _gap(self) -> int:
        """The most unwanted values that a run may read through."""

    def _join(self, runs: Iterator[Any], inverse: np.ndarray | None) -> Block:
        return _vstack(inverse, *runs)

    def plan(self, rows: np.ndarray, graph: TaskGraph) -> Block | Pending:
        ordered, inverse = _sorted(rows)
        starts, stops = self._offsets(ordered), self._offsets(ordered + 1)
        starts_run = starts[1:] - stops[:-1] > self._gap
        if ordered[-1] - ordered[0] >= len(ordered):  # what is read through must not fill the memory
            starts_run |= np.diff(starts // max(_RUN_VALUES, 4 * self._gap)) > 0
        return self._join(map(self._run, np.split(ordered, np.flatnonzero(starts_run) + 1)), inverse)


class _DenseRows(_Runs):
    def __init__(self, source: Any, columns: np.ndarray | None) -> None:
        super().__init__(source, columns)
        self.chunk_rows = (getattr(source, "chunks", None) or (1,))[0]

    @property
    def _gap(self) -> int:
        return max(_GAP_VALUES, (self.chunk_rows - 1) * self.source.shape[1])

    def _offsets(self, rows: np.ndarray) -> np.ndarray:
        return rows.astype(np.int64) * self.source.shape[1]

    def _run(self, rows: np.ndarray) -> Any:
        return take_block(self.source[int(rows[0]) : int(rows[-1]) + 1], rows - rows[0], self.columns)


class _SparseRows(_Runs):
    @functools.cached_property
    def _arrays(self) -> tuple[np.ndarray, Any, Any]:
        return _compressed_arrays(self.source)

    @property
    def _gap(self) -> int:
        data = self._arrays[2]
        # An uncompressed HDF5 chunk can be read in part.
        whole_chunks = data.chunks and getattr(data, "compression", True)
        return max(_GAP_VALUES, data.chunks[0] if whole_chunks else 0)

    def _offsets(self, rows: np.ndarray) -> np.ndarray:
        return self._arrays[0][rows]

    def _run(self, rows: np.ndarray) -> Any:
        indptr, indices, data = self._arrays
        first, last = int(indptr[rows[0]]), int(indptr[rows[-1] + 1])
        lengths = indptr[rows + 1] - indptr[rows]
        arrays = (indices[first:last], data[first:last])
        if rows[-1] - rows[0] < len(rows):
            return lengths, *arrays
        parts = [slice(*ends) for ends in zip(indptr[rows] - first, indptr[rows + 1] - first, strict=True)]
        return lengths, *(np.concatenate([values[part] for part in parts]) for values in arrays)

    def _join(self, runs: Iterator[Any], inverse: np.ndarray | None) -> Block:
        lengths, indices, data = (p[0] if len(p) == 1 else np.concatenate(p) for p in zip(*runs, strict=True))
        return take_block(_csr(lengths, indices, data, self.source.shape[1]), inverse, self.columns)


class RowChunks(Reader):
    """Storage in chunks of consecutive rows, which lie between `bounds`."""

    bounds: np.ndarray

    @abstractmethod
    def _read_chunk(self, chunk: int, rows: np.ndarray, graph: TaskGraph) -> Block | Pending:
        """Return some sorted rows of one chunk, counted from its start."""

    def plan(self, rows: np.ndarray, graph: TaskGraph) -> Block | Pending:
        """Take the rows from each chunk that has some, and stack them."""
        ordered, inverse = _sorted(rows)
        cuts = np.searchsorted(ordered, self.bounds)
        blocks = [
            self._read_chunk(i, ordered[cuts[i] : cuts[i + 1]] - self.bounds[i], graph)
            for i in np.flatnonzero(np.diff(cuts)).tolist()
        ]
        return blocks[0] if len(blocks) == 1 and inverse is None else graph.apply(_vstack, inverse, *blocks)


class Chunked(RowChunks):
    """A Dask array. Each chunk is subset by a separate task, and those without a chosen column are not read."""

    def __init__(self, source: Any, columns: np.ndarray | None) -> None:
        super().__init__(source, columns)
        self.bounds = np.cumsum([0, *source.chunks[0]])
        self.chunk_rows = max(1, *source.chunks[0])
        self._columns_by_chunk, self._inverse = _column_chunks(np.cumsum([0, *source.chunks[1]]), columns)

    def _read_chunk(self, chunk: int, rows: np.ndarray, graph: TaskGraph) -> Block | Pending:
        pieces = [
            graph.task(take_block, graph.refer(self.source, (self.source.name, chunk, j)), rows, columns)
            for j, columns in self._columns_by_chunk.items()
        ]
        return pieces[0] if len(pieces) == 1 and self._inverse is None else graph.task(_hstack, self._inverse, *pieces)


class _Transposed(RowChunks):
    """Storage by column, where any row costs a whole pass. So one pass copies it by row, into a temporary file."""

    def __init__(self, source: Any, columns: np.ndarray | None) -> None:
        super().__init__(source, columns)
        self.chunk_rows = max(1, int(8 * _RUN_VALUES / max(8, self.row_bytes)))
        self.bounds = np.append(np.arange(0, source.shape[0], self.chunk_rows), source.shape[0])
        self._lock = threading.Lock()
        self._copy: tuple[IO[bytes], list[list[int]], np.ndarray | None] | None = None

    def _read_chunk(self, chunk: int, rows: np.ndarray, graph: TaskGraph) -> Block | Pending:
        with self._lock:
            file, positions, inverse = self._copy = self._copy or self._write_by_row()
            pieces = []
            for offset in positions[chunk]:
                file.seek(offset)
                pieces.append(pickle.load(file))
        return _hstack(inverse, *(take_block(piece, rows, None) for piece in pieces))

    def _write_by_row(self) -> tuple[IO[bytes], list[list[int]], np.ndarray | None]:
        file = tempfile.SpooledTemporaryFile(_SPOOL_BYTES, prefix="vae-eval-")
        weakref.finalize(self, file.close)
        edges, load = self._layout()
        column_chunks, inverse = _column_chunks(edges, self.columns)
        positions: list[list[int]] = [[] for _ in self.bounds[1:]]
        for column_chunk, columns in column_chunks.items():
            block = take_block(load(column_chunk), None, columns)
            for chunk, offsets in enumerate(positions):
                offsets.append(file.tell())
                pickle.dump(block[self.bounds[chunk] : self.bounds[chunk + 1]], file, pickle.HIGHEST_PROTOCOL)
            del block
        return file, positions, inverse

    def _layout(self) -> tuple[np.ndarray, Callable[[int], Any]]:
        """Return the edges of the chunks of columns that are read at once, and the function that reads one."""
        source = self.source
        if is_dask(source):
            return np.cumsum([0, *source.chunks[1]]), lambda j: source.blocks[0, j].compute()
        indptr, indices, data = _compressed_arrays(source)
        edges = np.unique([0, *(np.flatnonzero(np.diff(indptr // (2 * _RUN_VALUES))) + 1), source.shape[1]])

        def load(column_chunk: int) -> Any:
            starts = indptr[edges[column_chunk] : edges[column_chunk + 1] + 1]
            values = slice(int(starts[0]), int(starts[-1]))
            return _csr(np.diff(starts), indices[values], data[values], source.shape[0]).T

        return edges, load


def _compressed_arrays(dataset: Any) -> tuple[np.ndarray, Any, Any]:
    """Return the pointers of a sparse matrix on disk, and its indices and values still unread."""
    group = dataset.group
    return group["indptr"][...].astype(np.int64), group["indices"], group["data"]


def _csr(lengths: np.ndarray, indices: np.ndarray, data: np.ndarray, width: int) -> sparse.csr_array:
    index_type = np.int32 if max(len(data), width) < 2**31 else np.int64
    indptr = np.append(0, np.cumsum(lengths)).astype(index_type)
    arrays = (data.astype(np.float32, copy=False), indices.astype(index_type, copy=False), indptr)
    return sparse.csr_array(arrays, (len(lengths), width))


def _sorted(indices: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the sorted unique indices and their inverse, which is `None` if they are sorted and unique already."""
    return (indices, None) if (np.diff(indices) > 0).all() else np.unique(indices, return_inverse=True)


def _column_chunks(
    edges: np.ndarray, columns: np.ndarray | None
) -> tuple[dict[int, np.ndarray | None], np.ndarray | None]:
    """Return the columns to take from each chunk that has any, and the indices that restore their order."""
    if columns is None or len(edges) == 2:
        return dict.fromkeys(np.flatnonzero(np.diff(edges)).tolist(), columns), None
    ordered, inverse = _sorted(columns)
    cuts = np.searchsorted(ordered, edges)
    return {i: ordered[cuts[i] : cuts[i + 1]] - edges[i] for i in np.flatnonzero(np.diff(cuts)).tolist()}, inverse


def _vstack(inverse: np.ndarray | None, *blocks: Block) -> Block:
    return take_block(_concatenated(blocks, sparse.vstack, np.vstack), inverse, None)


def _hstack(inverse: np.ndarray | None, *blocks: Block) -> Block:
    return take_block(_concatenated(blocks, sparse.hstack, np.hstack), None, inverse)


def _concatenated(blocks: tuple[Block, ...], if_sparse: Callable[..., Block], if_dense: Callable[..., Block]) -> Block:
    if len(blocks) == 1:
        return blocks[0]
    if any(map(sparse.issparse, blocks)):
        return if_sparse([sparse.csr_array(block) for block in blocks], "csr")
    return if_dense(blocks)
