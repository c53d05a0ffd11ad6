"""Prefetch the samples of a call in one pass, from storage where each scattered read would cost a whole pass."""

import threading
from typing import Any

import numpy as np
import pandas as pd

from vae_eval.data.dask.tasks import Pending, TaskGraph
from vae_eval.data.storage.readers import Block, Reader, RowChunks, in_memory, take_block

_CACHE_BYTES = 2**29
_TILE_BYTES = 2**25


class RowCache(RowChunks):
    """Prefetched rows. They are all read when the first of them is needed, and then cached."""

    def __init__(self, reader: Reader) -> None:
        super().__init__(reader.source, reader.columns)
        self.reader = reader
        self.bounds = np.zeros(1, int)
        self._tiles: list[Any] = []
        self._rows = pd.Index([], dtype=int)
        self._pending = np.empty(0, int)
        self._lock = threading.Lock()

    def prefetch(self, rows: np.ndarray) -> None:
        """Mark rows for prefetching, unless the cache would grow too large."""
        if self.reader.random_access:
            return
        with self._lock:
            pending = np.union1d(self._pending, rows[self._rows.get_indexer(rows) < 0])
            if (len(pending) + len(self._rows)) * self.reader.row_bytes <= _CACHE_BYTES:
                self._pending = pending

    def plan(self, rows: np.ndarray, graph: TaskGraph) -> Block | Pending:
        """Serve the rows from the cache, or else from the storage."""
        with self._lock:
            positions = self._positions(rows) if len(rows) <= len(self._rows) + len(self._pending) else None
        return self.reader.plan(rows, graph) if positions is None else super().plan(positions, graph)

    def _positions(self, rows: np.ndarray) -> np.ndarray | None:
        positions = self._rows.get_indexer(rows)
        if (positions >= 0).all():
            return positions
        if not np.isin(rows[positions < 0], self._pending).all():
            return None
        graph = TaskGraph()
        n_tiles = 1 + int(len(self._pending) * self.reader.row_bytes / _TILE_BYTES)
        parts = np.array_split(self._pending, min(n_tiles, len(self._pending)))
        self._tiles += graph.persist([self.reader.plan(part, graph) for part in parts])
        self.bounds = np.append(self.bounds, self.bounds[-1] + np.cumsum(list(map(len, parts))))
        self._rows = self._rows.append(pd.Index(self._pending))
        self._pending = np.empty(0, int)
        return self._rows.get_indexer(rows)

    def _read_chunk(self, chunk: int, rows: np.ndarray, graph: TaskGraph) -> Block | Pending:
        tile = self._tiles[chunk]
        return graph.apply(take_block, tile if in_memory(tile) else graph.refer(tile, tile.key), rows, None)
