"""One step of Lloyd's algorithm."""

import numpy as np
from numba import njit

from vae_eval.kernels.distances import PANEL, fill


@njit(nogil=True, cache=True)
def reassign(
    points: np.ndarray,
    panels: np.ndarray,
    centres: np.ndarray,
    clusters: np.ndarray,
    sums: np.ndarray,
    sizes: np.ndarray,
    costs: np.ndarray,
    tile: np.ndarray,
) -> int:
    """Move each point to its nearest centre, keep `sums` and `sizes` in step, and return how many moved.

    A point in no cluster yet has -1. `costs` gets the squared distances, and `tile` is room for centres × `PANEL`.
    """
    moved, closest = 0, np.empty(PANEL, np.int32)
    for panel in range(len(panels)):
        fill(centres, panels[panel : panel + 1], tile)
        for lane in range(PANEL):
            closest[lane] = 0
        for centre in range(1, len(centres)):
            for lane in range(PANEL):
                cost, least = tile[centre, lane], tile[0, lane]
                closest[lane] = np.int32(centre) if cost < least else closest[lane]
                tile[0, lane] = cost if cost < least else least
        for lane in range(min(PANEL, len(points) - panel * PANEL)):
            point = panel * PANEL + lane
            old, new = clusters[point], closest[lane]
            costs[point] = tile[0, lane]
            if new != old:
                clusters[point], moved = new, moved + 1
                sizes[new] += 1
                sizes[old] -= old >= 0
                for dim in range(points.shape[1]):
                    sums[new, dim] += points[point, dim]
                    sums[old, dim] -= points[point, dim] * (old >= 0)
    return moved
