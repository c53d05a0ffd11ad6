"""Where each point's partner ranks among all points of the other set, in both directions from one sweep."""

import numpy as np

from vae_eval._compiling import compiled
from vae_eval.kernels.distances import paired, single_precision, sweep


def rank_counts(first: np.ndarray, second: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Count the points that are closer than a point's partner, and the others that are just as close.

    Row i of `first` is the partner of row i of `second`. The counts are direction (from `first`, from `second`)
    × candidates (all, those of the point's own group) × (closer, tied) × points.
    """
    order = np.argsort(groups, kind="stable")
    first, second = (points[order] for points in single_precision(first, second))
    starts, stops = (np.searchsorted(groups[order], groups[order], side) for side in ("left", "right"))
    limits = paired(first, second)
    counts = np.zeros((2, 2, 2, len(order)), np.int32)

    def fold(tile: np.ndarray, rows: slice, columns: slice, by_column: np.ndarray) -> None:
        _count(tile, rows.start, columns.start, limits, starts, stops, counts[0], by_column)

    for by_column in sweep(first, second, fold, lambda: np.zeros_like(counts[1]), "Ranking partners"):
        counts[1] += by_column
    unsorted = np.empty_like(counts)
    unsorted[..., order] = _totals(counts)
    return unsorted


def sampled_rank_counts(first: np.ndarray, second: np.ndarray, groups: np.ndarray, asked: np.ndarray) -> np.ndarray:
    """Return what `rank_counts` gives for the `asked` points, in time that grows with their number × all points."""
    first, second = single_precision(first, second)
    order = np.argsort(groups, kind="stable")
    limits = paired(first[asked], second[asked])
    starts, stops = (np.searchsorted(groups[order], groups[asked], side) for side in ("left", "right"))

    def one_way(source: np.ndarray, target: np.ndarray) -> np.ndarray:
        by_row = np.zeros((2, 2, len(asked)), np.int32)

        def fold(tile: np.ndarray, rows: slice, columns: slice, _: None) -> None:
            _count(tile, rows.start, columns.start, limits, starts, stops, by_row, None)

        sweep(source[asked], target[order], fold, lambda: None, "Ranking partners")
        return by_row

    return _totals(np.stack([one_way(first, second), one_way(second, first)]))


def _totals(counts: np.ndarray) -> np.ndarray:
    counts[:, 0] += counts[:, 1]
    counts[:, :, 1] -= counts[:, :, 0] + 1  # the partner is at its own distance
    return counts


@compiled()
def _count(
    tile: np.ndarray,
    top: int,
    left: int,
    limits: np.ndarray,
    starts: np.ndarray,
    stops: np.ndarray,
    by_row: np.ndarray,
    by_column: np.ndarray | None,
) -> None:
    """Add a tile to counts of (other groups, own group) × (below the limit, not above it) × points."""
    width = tile.shape[1]
    shift = np.uint64(left)
    for i in range(len(tile)):
        row = top + i
        limit = limits[row]
        cuts = (0, min(max(starts[row] - left, 0), width), min(max(stops[row] - left, 0), width), width)
        for run in range(3):  # before, within and after the row's group
            same_group = run & 1
            below = np.int32(0)
            within = np.int32(0)
            for j in range(np.uint64(cuts[run]), np.uint64(cuts[run + 1])):
                distance, column = tile[i, j], shift + j
                below = np.int32(below + (distance < limit))
                within = np.int32(within + (distance <= limit))
                if by_column is not None:
                    column_limit = limits[column]
                    by_column[same_group, 0, column] += np.int32(distance < column_limit)
                    by_column[same_group, 1, column] += np.int32(distance <= column_limit)
            by_row[same_group, 0, row] += below
            by_row[same_group, 1, row] += within
