"""Fetch rows from each kind of storage, touching as little of it as its layout allows."""

import functools
import pickle
import tempfile
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from scipy import sparse

from vae_eval._on_disk import is_dask
from vae_eval.data.dask.tasks import TaskGraph, active_client

_GAP_VALUES = 2**12  # reading through so many unwanted values costs as much as starting another read
_RUN_VALUES = 2**22
_SPOOL_BYTES = 2**26
_TALL_VALUES = 2**26
_ASSUMED_DENSITY = 1 / 8


class Reader(ABC):
    """The chosen `columns` of a source, or all of them.

    Attributes
    ----------
    height
        How many rows are stored together, and so best read together.
    gathers_cheaply
        Whether scattered rows cost no more than consecutive ones.
    """

    height = 1
    gathers_cheaply = False

    def __init__(self, source: Any, columns: np.ndarray | None) -> None:
        self.source, self.columns = source, columns
        self.width = source.shape[1] if columns is None else len(columns)

    @abstractmethod
    def plan(self, rows: np.ndarray, graph: TaskGraph) -> Any:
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


def in_memory(source: Any) -> bool:
    """Tell NumPy and SciPy arrays from those on disk or in Dask."""
    return isinstance(source, np.ndarray) or sparse.issparse(source)


def cut(block: Any, rows: np.ndarray | None, columns: np.ndarray | None) -> Any:
    """Take rows and columns of an array in memory, as dense or canonical CSR float32."""
    if not in_memory(block):
        block = block.tocsr() if hasattr(block, "tocsr") else np.asarray(block)
    if sparse.issparse(block) and block.format not in ("csr", "csc"):
        block = block.tocsr()
    if rows is not None:
        if not (np.diff(rows) == 1).all():
            block = block[rows]
        elif len(rows) < block.shape[0]:
            block = block[rows[0] : rows[-1] + 1]
    block = sparse.csr_array(block) if sparse.issparse(block) else np.asarray(block)
    block = (block if columns is None else block[:, columns]).astype(np.float32, copy=False)
    if sparse.issparse(block) and not block.has_canonical_format:
        block = block.copy()
        block.sum_duplicates()
    return block


class _InMemory(Reader):
    def __init__(self, source: Any, columns: np.ndarray | None) -> None:
        super().__init__(source, columns)
        self.gathers_cheaply = getattr(source, "format", None) != "csc"

    def plan(self, rows: np.ndarray, graph: TaskGraph) -> Any:
        return cut(self.source, rows, self.columns)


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

    def _joined(self, runs: Iterator[Any], back: np.ndarray | None) -> Any:
        return _stack(back, *runs)

    def plan(self, rows: np.ndarray, graph: TaskGraph) -> Any:
        ordered, back = _sorted(rows)
        starts, stops = self._offsets(ordered), self._offsets(ordered + 1)
        apart = starts[1:] - stops[:-1] > self._gap
        if ordered[-1] - ordered[0] >= len(ordered):  # what is read through must not fill the memory
            apart |= np.diff(starts // max(_RUN_VALUES, 4 * self._gap)) > 0
        return self._joined(map(self._run, np.split(ordered, np.flatnonzero(apart) + 1)), back)


class _DenseRows(_Runs):
    def __init__(self, source: Any, columns: np.ndarray | None) -> None:
        super().__init__(source, columns)
        self.height = (getattr(source, "chunks", None) or (1,))[0]

    @property
    def _gap(self) -> int:
        return max(_GAP_VALUES, (self.height - 1) * self.source.shape[1])

    def _offsets(self, rows: np.ndarray) -> np.ndarray:
        return rows.astype(np.int64) * self.source.shape[1]

    def _run(self, rows: np.ndarray) -> Any:
        return cut(self.source[int(rows[0]) : int(rows[-1]) + 1], rows - rows[0], self.columns)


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
        lengths, found = indptr[rows + 1] - indptr[rows], (indices[first:last], data[first:last])
        if rows[-1] - rows[0] < len(rows):
            return lengths, *found
        parts = [slice(*ends) for ends in zip(indptr[rows] - first, indptr[rows + 1] - first, strict=True)]
        return lengths, *(np.concatenate([values[part] for part in parts]) for values in found)

    def _joined(self, runs: Iterator[Any], back: np.ndarray | None) -> Any:
        lengths, indices, data = (p[0] if len(p) == 1 else np.concatenate(p) for p in zip(*runs, strict=True))
        return cut(_csr(lengths, indices, data, self.source.shape[1]), back, self.columns)


class Strips(Reader):
    """Storage in strips of consecutive rows, which lie between `bounds`."""

    bounds: np.ndarray

    @abstractmethod
    def _strip(self, strip: int, rows: np.ndarray, graph: TaskGraph) -> Any:
        """Return some sorted rows of one strip, counted from its start."""

    def plan(self, rows: np.ndarray, graph: TaskGraph) -> Any:
        """Cut the rows out of each strip that has some, and stack them."""
        ordered, back = _sorted(rows)
        cuts = np.searchsorted(ordered, self.bounds)
        strips = [
            self._strip(i, ordered[cuts[i] : cuts[i + 1]] - self.bounds[i], graph)
            for i in np.flatnonzero(np.diff(cuts)).tolist()
        ]
        return strips[0] if len(strips) == 1 and back is None else graph.apply(_stack, back, *strips)


class Chunked(Strips):
    """A Dask array. Each chunk is cut down by a task of its own, and those without a chosen column are not read."""

    def __init__(self, source: Any, columns: np.ndarray | None) -> None:
        super().__init__(source, columns)
        self.bounds, self.height = np.cumsum([0, *source.chunks[0]]), max(1, *source.chunks[0])
        self._slabs, self._back = _slabs(np.cumsum([0, *source.chunks[1]]), columns)

    def _strip(self, strip: int, rows: np.ndarray, graph: TaskGraph) -> Any:
        chunks = {slab: graph.refer(self.source, (self.source.name, strip, slab)) for slab in self._slabs}
        pieces = [graph.task(cut, chunks[slab], rows, columns) for slab, columns in self._slabs.items()]
        return pieces[0] if len(pieces) == 1 and self._back is None else graph.task(_abreast, self._back, *pieces)


class _Transposed(Strips):
    """Storage by column, where any row costs a whole pass. So one pass copies it by row, into a temporary file."""

    def __init__(self, source: Any, columns: np.ndarray | None) -> None:
        super().__init__(source, columns)
        self.height = max(1, int(8 * _RUN_VALUES / max(8, self.row_bytes)))
        self.bounds = np.append(np.arange(0, source.shape[0], self.height), source.shape[0])
        self._lock = threading.Lock()
        self._copy: tuple[Any, list[list[int]], np.ndarray | None] | None = None

    def _strip(self, strip: int, rows: np.ndarray, graph: TaskGraph) -> Any:
        with self._lock:
            file, places, back = self._copy = self._copy or self._copied()
            pieces = []
            for place in places[strip]:
                file.seek(place)
                pieces.append(pickle.load(file))
        return _abreast(back, *(cut(piece, rows, None) for piece in pieces))

    def _copied(self) -> tuple[Any, list[list[int]], np.ndarray | None]:
        file = tempfile.SpooledTemporaryFile(_SPOOL_BYTES, prefix="vae-eval-")
        weakref.finalize(self, file.close)
        edges, load = self._layout()
        slabs, back = _slabs(edges, self.columns)
        places: list[list[int]] = [[] for _ in self.bounds[1:]]
        for slab, columns in slabs.items():
            block = cut(load(slab), None, columns)
            for strip, found in enumerate(places):
                found.append(file.tell())
                pickle.dump(block[self.bounds[strip] : self.bounds[strip + 1]], file, pickle.HIGHEST_PROTOCOL)
            del block
        return file, places, back

    def _layout(self) -> tuple[np.ndarray, Callable[[int], Any]]:
        """Return the edges of the slabs of columns that are read at once, and the function that reads one."""
        source = self.source
        if is_dask(source):
            return np.cumsum([0, *source.chunks[1]]), lambda slab: source.blocks[0, slab].compute()
        indptr, indices, data = _compressed_arrays(source)
        edges = np.unique([0, *(np.flatnonzero(np.diff(indptr // (2 * _RUN_VALUES))) + 1), source.shape[1]])

        def load(slab: int) -> Any:
            starts = indptr[edges[slab] : edges[slab + 1] + 1]
            values = slice(int(starts[0]), int(starts[-1]))
            return _csr(np.diff(starts), indices[values], data[values], source.shape[0]).T

        return edges, load


def _compressed_arrays(dataset: Any) -> tuple[np.ndarray, Any, Any]:
    """Return the pointers of a sparse matrix on disk, and its indices and values still unread."""
    group = dataset.group
    return group["indptr"][...].astype(np.int64), group["indices"], group["data"]


def _csr(lengths: np.ndarray, indices: np.ndarray, data: np.ndarray, width: int) -> Any:
    index_type = np.int32 if max(len(data), width) < 2**31 else np.int64
    indptr = np.append(0, np.cumsum(lengths)).astype(index_type)
    arrays = (data.astype(np.float32, copy=False), indices.astype(index_type, copy=False), indptr)
    return sparse.csr_array(arrays, (len(lengths), width))


def _sorted(places: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the distinct places in order and, unless that is how they came, the way back."""
    return (places, None) if (np.diff(places) > 0).all() else np.unique(places, return_inverse=True)


def _slabs(edges: np.ndarray, columns: np.ndarray | None) -> tuple[dict[int, np.ndarray | None], np.ndarray | None]:
    """Return the columns to take from each slab that has any, and the way back to the order that they were asked in."""
    if columns is None or len(edges) == 2:
        return dict.fromkeys(np.flatnonzero(np.diff(edges)).tolist(), columns), None
    ordered, back = _sorted(columns)
    cuts = np.searchsorted(ordered, edges)
    return {i: ordered[cuts[i] : cuts[i + 1]] - edges[i] for i in np.flatnonzero(np.diff(cuts)).tolist()}, back


def _stack(back: np.ndarray | None, *blocks: Any) -> Any:
    return cut(_concatenated(blocks, sparse.vstack, np.vstack), back, None)


def _abreast(back: np.ndarray | None, *blocks: Any) -> Any:
    return cut(_concatenated(blocks, sparse.hstack, np.hstack), None, back)


def _concatenated(blocks: tuple[Any, ...], if_sparse: Callable[..., Any], if_dense: Callable[..., Any]) -> Any:
    if len(blocks) == 1:
        return blocks[0]
    if any(map(sparse.issparse, blocks)):
        return if_sparse([sparse.csr_array(block) for block in blocks], "csr")
    return if_dense(blocks)
