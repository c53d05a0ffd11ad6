"""Improve a rough neighbour graph by a step of nearest-neighbour descent (Dong et al. 2011)."""

import numpy as np

from vae_eval._compiling import compiled
from vae_eval.kernels import threads
from vae_eval.kernels.distances import aligned
from vae_eval.kernels.neighbors import Neighbors

_BLOCK = 4096
_LINE = 16  # values to a cache line


def refined(points: np.ndarray, order: np.ndarray, indices: np.ndarray, distances: np.ndarray, k: int) -> Neighbors:
    """Return each point's `k` nearest among its neighbours, their neighbours, and those that have it as one.

    Points are float32. They are visited in `order`, which is fastest if it keeps close points together.
    """
    padded = aligned(len(points), -(-points.shape[1] // _LINE) * _LINE)
    padded[:, : points.shape[1]] = points
    best = Neighbors(indices[:, :k].copy(), distances[:, :k].copy())
    _reverse(order, indices, distances, *best)
    through = best.indices.copy()
    spans = threads.spans(len(order), _BLOCK)
    threads.run(lambda span: _explore(padded, order[span], through, indices, *best), spans, "Refining neighbours")
    _reverse(order, best.indices.copy(), best.distances.copy(), *best)
    return best


@compiled(fastmath={"reassoc", "contract"})
def _explore(
    points: np.ndarray, rows: np.ndarray, through: np.ndarray, onward: np.ndarray, best: np.ndarray, gaps: np.ndarray
) -> None:
    last = best.shape[1] - 1
    squares = np.empty(onward.shape[1], np.float32)
    for row in rows:
        for step in range(through.shape[1]):
            via = through[row, step]
            # A short loop that reads each point first lets their loads from memory overlap.
            for column in range(len(squares)):
                other = np.uint32(onward[via, column])
                square = np.float32(0)
                for dim in range(0, points.shape[1], _LINE):
                    square += (points[row, dim] - points[other, dim]) ** 2
                squares[column] = square
            for column in range(len(squares)):
                other = np.uint32(onward[via, column])
                square = np.float32(0)
                limit = gaps[row, last] ** 2
                if squares[column] < limit and other != row:
                    for dim in range(points.shape[1]):
                        square += (points[row, dim] - points[other, dim]) ** 2
                    if square < limit:
                        _offer(best, gaps, row, np.int32(other), np.sqrt(square))


@compiled()
def _reverse(rows: np.ndarray, indices: np.ndarray, distances: np.ndarray, best: np.ndarray, gaps: np.ndarray) -> None:
    last = best.shape[1] - 1
    for row in rows:
        for column in range(indices.shape[1]):
            other = indices[row, column] + 0  # as wide as a row's number, so that `_offer` compiles once
            if distances[row, column] < gaps[other, last]:
                _offer(best, gaps, other, np.int32(row), distances[row, column])


@compiled()
def _offer(best: np.ndarray, gaps: np.ndarray, row: int, other: np.int32, distance: np.float32) -> None:
    """Put a point in its place in a row, in exchange for the last, unless it is there already."""
    known = False
    for column in range(best.shape[1]):
        known |= best[row, column] == other
    if known:
        return
    place = best.shape[1] - 1
    while place and gaps[row, place - 1] > distance:
        best[row, place], gaps[row, place] = best[row, place - 1], gaps[row, place - 1]
        place -= 1
    best[row, place], gaps[row, place] = other, distance
