"""Sums over groups of points and over neighbourhoods."""

import numpy as np

from vae_eval._compiling import kernel
from vae_eval.kernels.distances import PANEL, aligned, pack
from vae_eval.kernels.lanes import LANES, add_scaled, root, splat, squared_distances, store

_RUN = 512  # members summed in single precision before the sum moves to double


def distance_sums(points: np.ndarray, members: np.ndarray) -> np.ndarray:
    """Sum each point's distances to all `members`, on this thread. Both are C-contiguous float32."""
    panels = pack(points)
    sums = np.zeros(len(panels) * PANEL)
    _add_distances(members, panels, sums, aligned(LANES))
    return sums[: len(points)]


@kernel()
def _add_distances(members: np.ndarray, panels: np.ndarray, sums: np.ndarray, scratch: np.ndarray) -> None:
    for start in range(0, len(members), _RUN):
        last = min(start + _RUN, len(members)) - 1
        for column in range(0, len(sums), LANES):
            total = splat(0)
            for row in range(start, last + 1, 4):
                four = (row, min(row + 1, last), min(row + 2, last), min(row + 3, last))
                a, b, c, d = squared_distances(members, four, panels, column // PANEL, column % PANEL)
                total = add_scaled(add_scaled(total, root(a), 1), root(b), row + 1 <= last)
                total = add_scaled(add_scaled(total, root(c), row + 2 <= last), root(d), row + 3 <= last)
            store(scratch, 0, total)
            for lane in range(LANES):
                sums[column + lane] += scratch[lane]


def squared_class_weights(classes: np.ndarray, weights: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """Sum `factor * (weight of the class in the row)²` over classes, for each row, in time that is linear in k."""
    squares = np.zeros(len(classes))
    _add_squares(classes, weights, factors, np.zeros(len(factors)), squares)
    return squares


@kernel()
def _add_squares(
    classes: np.ndarray, weights: np.ndarray, factors: np.ndarray, totals: np.ndarray, squares: np.ndarray
) -> None:
    for row in range(len(classes)):
        for column in range(classes.shape[1]):
            totals[np.uint32(classes[row, column])] += weights[row, column]
        for column in range(min(classes.shape[1], len(totals))):
            code = np.uint32(column if len(totals) <= classes.shape[1] else classes[row, column])
            squares[row] += factors[code] * (totals[code] * totals[code])
            totals[code] = 0
