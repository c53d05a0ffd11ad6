"""Squared Euclidean distances between all pairs, a tile at a time.

Distances are sums of squared differences, never `|a|² + |b|² − 2a·b`. Nothing cancels, so an offset costs no
precision, equal points are exactly 0 apart, and a pair gives the same float32 in every function here.
"""

import math
from collections.abc import Callable

import numpy as np

from vae_eval._compiling import kernel
from vae_eval.kernels import threads
from vae_eval.kernels.lanes import LANES, squared_distances, store

PANEL = 64

_TILE_ROWS, _TILE_COLUMNS = 128, 1024
_MAX_BANDS = 32
_LARGEST = 1e16


def single_precision(*sets: np.ndarray) -> list[np.ndarray]:
    """Return sets of points as C-contiguous float32, with the distances within and between them kept.

    Wider types are first moved to a joint median, so that an offset does not use up the digits.
    """
    if any(points.dtype != np.float32 for points in sets):
        joint = np.concatenate(sets, dtype=np.float64)
        centre = np.partition(joint, len(joint) // 2, axis=0)[len(joint) // 2]
        sets = tuple(points - centre for points in sets)
    if not all(-_LARGEST < points.min(initial=0) and points.max(initial=0) < _LARGEST for points in sets):
        raise ValueError(f"Coordinates must be finite and below {_LARGEST:g} in size. Rescale the embedding.")
    return [np.require(points, np.float32, ["C", "W"]) for points in sets]


def standard_order(points: np.ndarray) -> np.ndarray:
    """Order points along a fixed oblique line, which neither their given order nor rounding has much say in."""
    direction = np.random.default_rng(0).standard_normal(points.shape[1])
    return np.argsort(np.einsum("ij,j->i", points, direction), kind="stable")


def aligned(*shape: int) -> np.ndarray:
    """Return float32 zeros that start on a cache line, where vectors load fastest."""
    size = math.prod(shape)
    buffer = np.zeros(size + 16, np.float32)
    start = -buffer.ctypes.data % 64 // 4
    return buffer[start : start + size].reshape(shape)


def pack(points: np.ndarray) -> np.ndarray:
    """Lay points out as panels × dimensions × `PANEL`. The last panel is filled up with points at infinity."""
    full, rest = divmod(len(points), PANEL)
    panels = aligned(full + (rest > 0), points.shape[1], PANEL)
    panels[:full] = points[: full * PANEL].reshape(full, PANEL, points.shape[1]).transpose(0, 2, 1)
    panels[full:] = np.inf
    panels[full:, :, :rest] = points[full * PANEL :].T
    return panels


@kernel()
def fill(rows: np.ndarray, panels: np.ndarray, tile: np.ndarray) -> None:
    """Write the squared distances from float32 `rows` to packed points into the top left of `tile`."""
    last = len(rows) - 1
    width = tile.shape[1]
    for panel in range(len(panels)):
        for row in range(0, len(rows), 4):
            four = (row, min(row + 1, last), min(row + 2, last), min(row + 3, last))
            for lane in range(0, PANEL, LANES):
                a, b, c, d = squared_distances(rows, four, panels, panel, lane)
                column = panel * PANEL + lane
                store(tile, four[0] * width + column, a)
                store(tile, four[1] * width + column, b)
                store(tile, four[2] * width + column, c)
                store(tile, four[3] * width + column, d)


def to_packed(rows: np.ndarray, panels: np.ndarray) -> np.ndarray:
    """Return the squared distances from float32 `rows` to packed points, padding included, on this thread."""
    tile = np.empty((len(rows), len(panels) * PANEL), np.float32)
    fill(rows, panels, tile)
    return tile


def between(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return the whole matrix of squared distances, for sets small enough to hold it."""
    rows, columns = _checked(rows, columns)
    return to_packed(rows, pack(columns))[:, : len(columns)]


def paired(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return the squared distance from each row to the column in the same place, exactly as a tile holds it."""
    rows, columns = _checked(rows, columns)
    if len(rows) != len(columns):
        raise ValueError(f"Pairs need as many points on each side, not {len(rows)} and {len(columns)}.")
    panels = pack(columns)
    squares = np.empty(len(rows), np.float32)
    for panel, span in enumerate(threads.spans(len(rows), PANEL)):
        squares[span] = to_packed(rows[span], panels[panel : panel + 1]).diagonal()
    return squares


def sweep[S](
    rows: np.ndarray,
    columns: np.ndarray,
    fold: Callable[[np.ndarray, slice, slice, S], None],
    start: Callable[[], S],
    description: str | None = None,
) -> list[S]:
    """Call `fold(tile, row_span, column_span, state)` on every tile of squared distances, on all threads.

    The rows are cut into at most 32 bands, whatever the number of threads. Each band has a separate `state`
    from `start()`, and the states are returned in order. One thread owns a band, so `fold` may write to
    shared arrays at `row_span`; what it gathers by column belongs in the state.
    A tile is C-contiguous float32 of the spans' shape. `fold` may overwrite it, and must not keep it.
    """
    rows, columns = _checked(rows, columns)
    panels = pack(columns)

    def work(band: slice) -> S:
        state = start()
        buffer = aligned(_TILE_ROWS * _TILE_COLUMNS)
        for across in threads.spans(len(columns), _TILE_COLUMNS):
            some = panels[across.start // PANEL : math.ceil(across.stop / PANEL)]
            for first in range(band.start, band.stop, _TILE_ROWS):
                down = slice(first, min(first + _TILE_ROWS, band.stop))
                tile = buffer[: (down.stop - first) * len(some) * PANEL].reshape(down.stop - first, -1)
                fill(rows[down], some, tile)
                fold(np.ascontiguousarray(tile[:, : across.stop - across.start]), down, across, state)
        return state

    height = _TILE_ROWS * max(1, math.ceil(len(rows) / _TILE_ROWS / _MAX_BANDS))
    return threads.run(work, threads.spans(len(rows), height), description)


def _checked(rows: np.ndarray, columns: np.ndarray) -> list[np.ndarray]:
    if rows.ndim != 2 or rows.shape[1:] != columns.shape[1:]:
        raise ValueError(f"Points of shapes {rows.shape} and {columns.shape} do not lie in one space.")
    return single_precision(rows, columns)
