"""The energy distance between two sets of cells."""

import numpy as np
from numpy.typing import ArrayLike

from vae_eval._call import one_call
from vae_eval.kernels import distances, threads

_TILE_VALUES = 2**22


@one_call()
def energy_distance(first: ArrayLike, second: ArrayLike) -> float:
    """Return the unbiased energy distance, 2·E‖x − y‖ − E‖x − x′‖ − E‖y − y′‖, with Euclidean norms.

    It is zero on average for two samples of one distribution, and grows when either the means or the spreads differ.

    Parameters
    ----------
    first, second
        Cells × dimensions, usually 50 principal components. A single cell is taken as a distribution with no spread.

    Returns
    -------
    The distance, which can be slightly negative.

    References
    ----------
    Székely and Rizzo (2013), Journal of Statistical Planning and Inference 143:1249. Peidli et al. (2024), Nature
    Methods 21:531.

    Examples
    --------
    >>> ve.metrics.energy_distance([[0.0], [2.0]], [[5.0], [7.0]])
    6.0
    """
    x, y = np.asarray(first, float), np.asarray(second, float)
    if x.ndim != 2 or y.ndim != 2 or x.shape[1] != y.shape[1] or not x.size or not y.size:
        raise ValueError(f"Both sets must be cells × the same dimensions, but have shapes {x.shape} and {y.shape}.")
    x, y = distances.single_precision(x, y)
    return _energy(_total(x, y), _total(x, x), _total(y, y), len(x), len(y))


def energy_between(lengths: np.ndarray, first: slice, second: slice) -> float:
    """Return the energy distance between two runs of the cells in a matrix of Euclidean distances."""
    between = lengths[first, second]
    return _energy(
        float(between.sum()), float(lengths[first, first].sum()), float(lengths[second, second].sum()), *between.shape
    )


def _energy(between: float, within_first: float, within_second: float, n: int, m: int) -> float:
    return 2 * between / (n * m) - within_first / max(1, n * (n - 1)) - within_second / max(1, m * (m - 1))


def _total(rows: np.ndarray, columns: np.ndarray) -> float:
    tiles = threads.spans(len(rows), max(1, _TILE_VALUES // len(columns)))
    return sum(float(np.sqrt(distances.between(rows[tile], columns)).sum(dtype=np.float64)) for tile in tiles)
