"""The inner loops of k-means: its seeding, and one step of Lloyd's algorithm."""

import numpy as np

from vae_eval._compiling import compiled
from vae_eval.kernels.distances import PANEL, fill

_SLACK = np.float32(1 - 1e-4)  # on a margin, for the rounding of the distances that it is made of


@compiled(fastmath={"reassoc"})
def add_seeds(
    points: np.ndarray, panels: np.ndarray, draws: np.ndarray, seeds: np.ndarray, rows: np.ndarray, tile: np.ndarray
) -> None:
    """Follow the first of `seeds` with more, each the best of a few points drawn by their squared distance.

    `draws` has a row of uniform numbers for each. `rows` and `tile` are buffers for as many points and their distances.
    """
    n = len(points)
    cumulative = np.empty(len(points))
    costs = np.empty(n, np.float32)
    fill(seeds[:1], panels, tile)
    for point in range(n):
        costs[point] = tile[0, point]
    for step in range(len(draws)):
        total = 0.0
        for point in range(n):
            total += costs[point]
            cumulative[point] = total
        for row in range(len(rows)):
            low, high = 0, n - 1
            while low < high:
                middle = (low + high) // 2
                low, high = (middle + 1, high) if cumulative[middle] < draws[step, row] * total else (low, middle)
            for dim in range(points.shape[1]):
                rows[row, dim] = points[low, dim]
        fill(rows, panels, tile)
        best, least = 0, np.inf
        for row in range(len(rows)):
            total = 0.0
            for point in range(n):
                total += min(tile[row, point], costs[point])
            best, least = (row, total) if total < least else (best, least)
        for point in range(n):
            costs[point] = min(tile[best, point], costs[point])
        for dim in range(points.shape[1]):
            seeds[step + 1, dim] = rows[best, dim]


@compiled()
def reassign(
    points: np.ndarray,
    centres: np.ndarray,
    drifts: np.ndarray,
    clusters: np.ndarray,
    margins: np.ndarray,
    sums: np.ndarray,
    buffer: np.ndarray,
) -> int:
    """Move each point to its nearest centre, keep `sums` in step, and return how many moved.

    A point's margin is how much farther any other centre is, at least. It is looked at again only when the `drifts`
    of its cluster, one per step, have used that up (Hamerly 2010). A point in no cluster yet has -1 and no margin.
    The last column of `sums` counts the points. `buffer` has a row of `PANEL` for each dimension and centre.
    """
    n_dims = points.shape[1]
    moved = 0
    filled = 0
    panel, tile = buffer[:n_dims].reshape(1, n_dims, PANEL), buffer[n_dims:]
    stale, closest = np.empty(PANEL, np.int64), np.empty(PANEL, np.int32)
    first, second = np.empty(PANEL, np.float32), np.empty(PANEL, np.float32)
    for candidate in range(len(points)):
        margins[candidate] -= drifts[clusters[candidate]]
        stale[filled] = candidate
        filled += margins[candidate] <= 0
        if filled < PANEL and candidate < len(points) - 1:
            continue
        for lane in range(filled):
            row = np.uint64(stale[lane])
            for dim in range(n_dims):
                panel[0, dim, lane] = points[row, dim]
        fill(centres, panel, tile)
        _two_least(tile, closest, first, second)
        for lane in range(filled):
            point = stale[lane]
            old, new = clusters[point], closest[lane]
            margins[point] = _SLACK * np.sqrt(second[lane]) - np.sqrt(first[lane])
            if new != old:
                clusters[point] = new
                moved = moved + 1
                sums[new, n_dims] += 1
                sums[old, n_dims] -= old >= 0
                for dim in range(n_dims):
                    sums[new, dim] += points[point, dim]
                    sums[old, dim] -= points[point, dim] * (old >= 0)
        filled = 0
    return moved


@compiled()
def _two_least(tile: np.ndarray, closest: np.ndarray, first: np.ndarray, second: np.ndarray) -> None:
    """Find in each column the row of the least value, that value and the next."""
    for lane in range(len(first)):
        closest[lane], first[lane], second[lane] = 0, np.inf, np.inf
    for row in range(len(tile)):
        costs = tile[row]
        code = np.int32(row)
        for lane in range(len(first)):
            cost, least, next_least, best_code = costs[lane], first[lane], second[lane], closest[lane]
            larger = least if cost < least else cost
            closest[lane] = code if cost < least else best_code
            first[lane] = cost if cost < least else least
            second[lane] = larger if larger < next_least else next_least
