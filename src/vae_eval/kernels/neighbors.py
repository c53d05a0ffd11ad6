"""Exact nearest neighbours.

Points are sorted into compact panels. A block of queries visits the panels nearest first, and each query skips
those that the triangle inequality rules out, or that were found to be far from it when they searched its own panel.
A candidate is one integer, its squared distance's bits above its index, so that comparing two also settles ties.
"""

from typing import NamedTuple

import numpy as np

from vae_eval._compiling import kernel
from vae_eval.kernels import threads
from vae_eval.kernels.distances import PANEL, aligned, fill, pack, single_precision, to_packed
from vae_eval.kernels.lanes import LANES, at_most, lesser, lowest_bit, splat, squared_distances, store

_INDEX = 2**32 - 1
_NO_CANDIDATE = 2**63 - 1
_SPLIT_SAMPLE = 96
_SLACK = 1.001  # on a bound, for the rounding of the distances that it is made of
_BLOCKS_PER_TASK = 8
_ROUTED_PANELS = 256
_MOST_MUTUAL_PANELS = 4096
_MOST_LEVEL_BYTES = 2**27
_LEVEL_SHIFT = 19  # of a float's bits, which gives 16 levels to a factor of 2
_ORDERED_BY_ONE_THREAD = 8_192


class Neighbors(NamedTuple):
    """The neighbours of each query, nearest first: queries × k."""

    indices: np.ndarray
    distances: np.ndarray

    def first(self, k: int) -> Neighbors:
        """Keep the `k` nearest."""
        return Neighbors(self.indices[:, :k], self.distances[:, :k])


def nearest(points: np.ndarray, k: int, queries: np.ndarray | None = None) -> Neighbors:
    """Find the `k` points nearest to each query.

    Without `queries`, each point is one, and is left out of its own neighbours.
    Among points at the same distance the lower index comes first, so shuffle points that are sorted by a label.
    """
    if queries is None:
        return roughly_nearest(points, k, len(points))
    if queries.shape[1:] != points.shape[1:]:
        raise ValueError(f"Points of shapes {queries.shape} and {points.shape} do not lie in one space.")
    _check_count(k, len(points))
    targets, sources = map(_Panels, single_precision(points, queries))
    return _find(targets, sources, np.full(len(queries), -1), k, len(points))


def nearest_others(points: np.ndarray, k: int, rows: np.ndarray) -> Neighbors:
    """Return these rows of `nearest(points, k)`, at the cost of their share of the search."""
    if 2 * len(rows) > len(points):
        indices, distances = nearest(points, k)
        return Neighbors(indices[rows], distances[rows])
    _check_count(k, len(points) - 1)
    (points,) = single_precision(points)
    return _find(_Panels(points), _Panels(points[rows]), rows.astype(np.int64), k, len(points))


def roughly_nearest(points: np.ndarray, k: int, candidates: int) -> Neighbors:
    """Find each point's `k` nearest others among about `candidates` that lie around it, in near-linear time."""
    _check_count(k, min(len(points), candidates) - 1)
    targets = _Panels(*single_precision(points))
    return _find(targets, targets, np.arange(len(points)), k, candidates)


def compact_order(points: np.ndarray) -> np.ndarray:
    """Order float32 points so that each run of `PANEL` lies close together, by halving them again and again."""
    order = np.arange(len(points))
    keys = np.empty(len(points), np.int64)
    heights = np.empty(len(points), np.float32)

    def divide(span: slice) -> None:
        ends = np.empty((4, points.shape[1]), np.float32)
        arrays = order[span], heights[span], heights[span].view(np.int32), keys[span], ends
        size, stops = span.stop - span.start, np.empty(_ORDERED_BY_ONE_THREAD // PANEL, np.int64)
        if size <= _ORDERED_BY_ONE_THREAD:
            _divide(points, *arrays, stops, PANEL)
        else:
            _divide(points, *arrays, stops, size - 1)
            threads.run(divide, [slice(span.start, span.start + stops[1]), slice(span.start + stops[1], span.stop)])

    divide(slice(0, len(points)))
    return order


def _check_count(k: int, available: int) -> None:
    if not 1 <= k <= available:
        raise ValueError(f"Cannot find {k} neighbours among {available} other points. Ask for fewer.")


def _find(targets: _Panels, queries: _Panels, self_index: np.ndarray, k: int, candidates: int) -> Neighbors:
    """Search the panels that hold the nearest `candidates`. `self_index` is a query's row in the targets, or -1."""
    indices, distances = (np.empty((len(self_index), k), kind) for kind in (np.int32, np.float32))
    centres = pack(targets.centres)
    n_panels = len(targets.centres)
    n_visits = min(n_panels, -(-candidates // PANEL) + 1)
    mutual = queries is targets and n_visits == n_panels
    # Threads race on these bounds, but a stale 0 is a bound too.
    panel_bounds = np.zeros((n_panels, n_panels), np.float32) if mutual and n_panels <= _MOST_MUTUAL_PANELS else None
    window = min(n_panels, _MOST_LEVEL_BYTES // (n_panels * PANEL)) if mutual else 0
    levels = np.zeros((n_panels, window, PANEL), np.uint8)
    lowest_level = (int(np.median(targets.radii**2).view(np.int32)) >> _LEVEL_SHIFT) - 128

    def work(blocks: slice) -> None:
        to_centres, scratch = aligned(n_visits, PANEL), aligned(4 * LANES + PANEL)
        kept, floors = np.empty((PANEL, 2 * k + PANEL + 8), np.int64), np.empty(n_panels, np.float32)
        counters, limits = np.empty((4, PANEL + 4), np.int64), np.empty((3, PANEL), np.float32)
        buffers = kept.ravel(), scratch, counters, limits, tuple(x.view(np.int32) for x in (floors, scratch, limits))
        for block, gaps in enumerate(to_packed(queries.centres[blocks], centres)[:, :n_panels], blocks.start):
            span = slice(block * PANEL, (block + 1) * PANEL)
            rows = queries.order[span]
            visit_order = np.argpartition(gaps, n_visits - 1)[:n_visits] if n_visits < n_panels else np.arange(n_panels)
            visit_order = visit_order[np.argsort(gaps[visit_order])]
            visit_order[max(_ROUTED_PANELS, n_panels // 16) :].sort()  # far panels load fastest in their stored order
            fill(targets.centres.take(visit_order, axis=0), queries.panels[block : block + 1], to_centres)
            floors[:] = 0 if panel_bounds is None else panel_bounds[block]
            panels = targets.panels, targets.order, targets.radii
            bounds = to_centres, floors, levels, lowest_level, block
            _search(queries.points[span], self_index[rows], *panels, visit_order, *bounds, k, *buffers)
            if panel_bounds is not None:
                panel_bounds[block:, block] = floors[block:]
            best = np.sort(kept[: len(rows), :k], axis=1)
            indices[rows] = best & _INDEX
            distances[rows] = np.sqrt((best >> 32).astype(np.int32).view(np.float32))

    threads.run(work, threads.spans(len(queries.centres), _BLOCKS_PER_TASK), "Finding neighbours")
    return Neighbors(indices, distances)


class _Panels:
    """Points in compact order, packed, with a ball around each panel."""

    def __init__(self, points: np.ndarray) -> None:
        self.order = compact_order(points)
        self.points = points[self.order]
        self.panels = pack(self.points)
        self.centres = self.panels.mean(axis=2)
        rest = len(points) % PANEL
        if rest:
            self.centres[-1] = self.points[-rest:].mean(axis=0)
        self.radii = np.empty(len(self.panels), np.float32)
        for span in threads.spans(len(self.panels), PANEL):
            offsets = self.panels[span] - self.centres[span, :, None]
            reach = np.einsum("pdl,pdl->pl", offsets, offsets)
            self.radii[span] = np.sqrt(reach.max(axis=1, where=np.isfinite(reach), initial=0))


@kernel(fastmath={"reassoc", "contract"})
def _divide(
    points: np.ndarray,
    order: np.ndarray,
    heights: np.ndarray,
    bits: np.ndarray,
    keys: np.ndarray,
    ends: np.ndarray,
    stops: np.ndarray,
    size: int,
) -> None:
    """Halve points into parts of at most `size`. `stops` is room for the ends of the parts that are still to come."""
    start, depth, stops[0] = 0, 0, len(order)
    while depth >= 0:
        if stops[depth] - start > size:
            stops[depth + 1] = start + _halve(points, order[start : stops[depth]], heights, bits, keys, ends)
            depth += 1
        else:
            start, depth = stops[depth], depth - 1


@kernel(inline="always")
def _halve(
    points: np.ndarray, order: np.ndarray, heights: np.ndarray, bits: np.ndarray, keys: np.ndarray, ends: np.ndarray
) -> int:
    """Reorder points along the line between two means of a sample, and return a cut at a whole panel."""
    n, n_dims = len(order), points.shape[1]
    stride = max(1, n // _SPLIT_SAMPLE)
    for dim in range(n_dims):
        ends[0, dim], ends[1, dim] = points[order[0], dim], points[order[n - 1], dim]
    below = 0
    lowest = np.float32(0)
    for step in range(4):
        final = step == 3
        for dim in range(n_dims):
            ends[0, dim], ends[1, dim] = (ends[0, dim] + ends[1, dim]) / 2, ends[1, dim] - ends[0, dim]
            ends[2, dim] = ends[3, dim] = 0
        below = above = 0
        for i in range(0, n, 1 if final else stride):
            height = np.float32(0)
            row = order[i]
            for dim in range(n_dims):
                height += (points[row, dim] - ends[0, dim]) * ends[1, dim]
            heights[i] = height
            lowest = height if height < lowest else lowest
            side = 1 if height > 0 else 0
            below, above = below + 1 - side, above + side
            for dim in range(0 if final else n_dims):
                ends[2 + side, dim] += points[row, dim]
        for dim in range(n_dims):
            ends[0, dim], ends[1, dim] = ends[2, dim] / max(1, below), ends[3, dim] / max(1, above)
    for i in range(n):
        heights[i] -= lowest
        keys[i] = np.int64(bits[i]) << 32 | order[i]
    n_panels = (n + PANEL - 1) // PANEL
    margin = max(1, n_panels // 16)
    cut = PANEL * min(max((below + PANEL // 2) // PANEL, margin), n_panels - margin)
    _select(keys, np.int64(0), n, cut)  # a literal 0 would compile it twice
    for i in range(n):
        order[i] = keys[i] & _INDEX
    return cut


@kernel()
def _select(keys: np.ndarray, start: int | np.int64, stop: int | np.int64, place: int) -> None:
    """Put the distinct key that belongs at `place` there, with the smaller ones before it. No branch on the data."""
    while stop - start > 1:
        last, middle = stop - 1, (start + stop) >> 1
        a, b, c = keys[start], keys[middle], keys[last]
        pivot = max(min(a, b), min(max(a, b), c))
        keys[start if pivot == a else middle if pivot == b else last] = c
        split = np.uint64(start)
        for i in range(np.uint64(start), np.uint64(last)):
            key = keys[i]
            keys[i] = keys[split]
            keys[split] = key
            split += np.uint64(key < pivot)
        rank = np.int64(split)
        keys[last] = keys[rank]
        keys[rank] = pivot
        if rank == place:
            return
        start, stop = (rank + 1, stop) if rank < place else (start, rank)


@kernel()
def _search(
    queries: np.ndarray,
    self_index: np.ndarray,
    panels: np.ndarray,
    order: np.ndarray,
    radii: np.ndarray,
    visit_order: np.ndarray,
    to_centres: np.ndarray,
    floors: np.ndarray,
    levels: np.ndarray,
    lowest_level: int,
    block: int,
    k: int,
    flat: np.ndarray,
    scratch: np.ndarray,
    counters: np.ndarray,
    limits: np.ndarray,
    as_bits: tuple[np.ndarray, ...],
) -> None:
    """Leave each query's `k` best candidates, unsorted, at the start of its share of `flat`.

    `to_centres` follows `visit_order`. `floors` bounds from below the squared distances between these queries and each
    panel, and is raised where all of them were computed. `levels[a, i]` is such a bound, in a byte, between panel a
    and each point of panel a + i, so that no pair of panels is computed in full twice. These queries are the panel
    `block`. `as_bits` is `floors`, `scratch` and `limits` as integers.
    """
    n = len(queries)
    capacity = len(flat) // PANEL
    floor_bits, bits, limit_bits = as_bits
    counts, worst, active, hits = counters[0], counters[1], counters[2], counters[3]
    limit, reach, wanted = limits[0], limits[1], limit_bits[2]
    for query in range(n):
        counts[query], worst[query], limit[query], reach[query] = 0, _NO_CANDIDATE, 3e38, np.inf
    for visit in range(len(visit_order)):
        panel = visit_order[visit]
        radius = radii[panel]
        floor = floors[panel]
        n_active = 0
        for query in range(n):
            near = to_centres[visit, query] <= np.float32(_SLACK) * (radius + reach[query]) ** 2
            wanted[query] = near & (floor <= limit[query])
            n_active += wanted[query]
        if n_active == 0:
            continue
        if 0 < block - panel < levels.shape[1]:
            known = levels[panel, block - panel]
            for query in range(n):
                wanted[query] &= known[query] <= max(0, (limit_bits[0, query] >> _LEVEL_SHIFT) - lowest_level)
        recorded = 0 < panel - block < levels.shape[1] and 4 * n_active > 3 * n  # then all of them are worth it
        n_active = 0
        for query in range(n):
            active[np.uint64(n_active)] = query
            n_active += wanted[query] | recorded
        if n_active == 0:
            continue
        active[n_active] = active[n_active + 1] = active[n_active + 2] = active[n_active - 1]
        for lane in range(0, PANEL, LANES):
            least = splat(np.inf)
            for first in range(0, n_active, 4):
                four = (active[first], active[first + 1], active[first + 2], active[first + 3])
                a, b, c, d = squared_distances(queries, four, panels, panel, lane)
                least = lesser(least, lesser(lesser(a, b), lesser(c, d)))
                hits[0], hits[1] = at_most(a, limit[four[0]]), at_most(b, limit[four[1]])
                hits[2], hits[3] = at_most(c, limit[four[2]]), at_most(d, limit[four[3]])
                if hits[0] | hits[1] | hits[2] | hits[3] == 0:
                    continue
                store(scratch, 0, a)
                store(scratch, LANES, b)
                store(scratch, 2 * LANES, c)
                store(scratch, 3 * LANES, d)
                for row in range(min(4, n_active - first)):
                    query, mask = active[first + row], hits[row]
                    start = query * capacity
                    end = start + counts[query]
                    skipped = self_index[query]
                    threshold = worst[query]
                    while mask:
                        place = lowest_bit(mask)
                        mask &= mask - 1
                        index = order[np.uint64(panel * PANEL + lane + place)]
                        key = np.int64(bits[np.uint64(row * LANES + place)]) << 32 | index
                        flat[np.uint64(end)] = key
                        end += (index != skipped) & (key < threshold)
                    if end - start >= capacity - PANEL:
                        _select(flat, start, end, start + k - 1)
                        end = start + k
                        worst[query] = flat[end - 1]
                        limit_bits[0, query] = worst[query] >> 32
                        reach[query] = np.sqrt(limit[query])
                    counts[query] = end - start
            store(scratch, 4 * LANES + lane, least)
        if n_active == n:
            smallest = bits[4 * LANES]
            for lane in range(PANEL):
                smallest = min(smallest, bits[4 * LANES + lane])
            floor_bits[panel] = smallest
            for lane in range(PANEL if recorded else 0):
                level = (bits[4 * LANES + lane] >> _LEVEL_SHIFT) - lowest_level
                levels[block, panel - block, lane] = min(max(level, 0), 255)
    for query in range(n):
        _select(flat, query * capacity, query * capacity + counts[query], query * capacity + k - 1)
