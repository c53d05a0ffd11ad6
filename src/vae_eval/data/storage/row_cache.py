"""Gather the samples of a call in one pass, from storage where each scattered read would cost a pass of its own."""

import threading
from typing import Any

import numpy as np
import pandas as pd

from vae_eval.data.dask.tasks import TaskGraph
from vae_eval.data.storage.readers import Reader, Strips, cut, in_memory

_HELD_BYTES = 2**29
_TILE_BYTES = 2**25


class RowCache(Strips):
    """The rows that were announced. They are read together when the first of them is, and then kept."""

    def __init__(self, reader: Reader) -> None:
        super().__init__(reader.source, reader.columns)
        self.reader, self.bounds = reader, np.zeros(1, int)
        self._tiles: list[Any] = []
        self._rows, self._expected = pd.Index([], dtype=int), np.empty(0, int)
        self._lock = threading.Lock()

    def prefetch(self, rows: np.ndarray) -> None:
        """Announce rows. They are ignored if keeping them too would take too much memory."""
        if self.reader.gathers_cheaply:
            return
        with self._lock:
            expected = np.union1d(self._expected, rows[self._rows.get_indexer(rows) < 0])
            if (len(expected) + len(self._rows)) * self.reader.row_bytes <= _HELD_BYTES:
                self._expected = expected

    def plan(self, rows: np.ndarray, graph: TaskGraph) -> Any:
        """Serve the rows from those that are kept, or else from the storage."""
        with self._lock:
            places = self._places(rows) if len(rows) <= len(self._rows) + len(self._expected) else None
        return self.reader.plan(rows, graph) if places is None else super().plan(places, graph)

    def _places(self, rows: np.ndarray) -> np.ndarray | None:
        places = self._rows.get_indexer(rows)
        if (places >= 0).all():
            return places
        if not np.isin(rows[places < 0], self._expected).all():
            return None
        graph, n_tiles = TaskGraph(), 1 + int(len(self._expected) * self.reader.row_bytes / _TILE_BYTES)
        parts = np.array_split(self._expected, min(n_tiles, len(self._expected)))
        self._tiles += graph.keep([self.reader.plan(part, graph) for part in parts])
        self.bounds = np.append(self.bounds, self.bounds[-1] + np.cumsum(list(map(len, parts))))
        self._rows, self._expected = self._rows.append(pd.Index(self._expected)), np.empty(0, int)
        return self._rows.get_indexer(rows)

    def _strip(self, strip: int, rows: np.ndarray, graph: TaskGraph) -> Any:
        tile = self._tiles[strip]
        return graph.apply(cut, tile if in_memory(tile) else graph.refer(tile, tile.key), rows, None)
