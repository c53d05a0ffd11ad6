"""Matrix products that skip the zeros of their left factor, as in counts or a layer of rectified units."""

import numpy as np
from scipy import sparse

from vae_eval._compiling import compiled
from vae_eval.kernels import threads
from vae_eval.kernels.distances import PANEL, aligned
from vae_eval.kernels.lanes import LANES, add_scaled, load, splat, store

_CHUNK = 128  # rows of the right factor, such that a panel of them stays in the first cache
_MAX_THREADS = 4  # each sorts every chunk for itself


@compiled(inline="always")
def _accumulate(
    start: int, stop: int, offsets: np.ndarray, values: np.ndarray, panel: np.ndarray, out: np.ndarray, at: int
) -> None:
    """Weigh the rows of a panel at `offsets[start:stop]` by `values`, and add their sum to `out` from `at` on."""
    for lane in range(0, PANEL, LANES):
        even, odd = load(out, at + lane), splat(np.float32(0))
        i = np.uint64(start)
        last = np.uint64(stop)
        while i + np.uint64(1) < last:  # two sums, so that neither waits for its previous step
            even = add_scaled(even, load(panel, offsets[i] + lane), values[i])
            odd = add_scaled(odd, load(panel, offsets[i + np.uint64(1)] + lane), values[i + np.uint64(1)])
            i += np.uint64(2)
        if i < last:
            even = add_scaled(even, load(panel, offsets[i] + lane), values[i])
        store(out, at + lane, add_scaled(even, odd, np.float32(1)))


@compiled()
def times_packed(rows: np.ndarray, panels: np.ndarray) -> np.ndarray:
    """Multiply float32 `rows` by the transpose of what `distances.pack` laid out. The padding's columns are junk."""
    n_groups, last = (len(rows) + 3) // 4, len(rows) - 1
    offsets = np.empty(n_groups * rows.shape[1] + 1, np.uint32)
    values = np.empty((len(offsets), 4), np.float32)
    ends = np.zeros(n_groups + 1, np.uint64)
    n = 0
    # Rows go four at a time, which share their loads. A cell's latent samples have similar patterns of zeros.
    for group in range(n_groups):
        for column in range(rows.shape[1]):
            offsets[n] = column * PANEL
            used = False
            for i in range(4):
                values[n, i] = rows[min(4 * group + i, last), column]
                used |= values[n, i] != 0
            n += used
        ends[group + 1] = n
    width = len(panels) * PANEL
    out = np.empty((4 * n_groups, width), np.float32)
    for panel in range(len(panels)):
        weights = panels[panel]
        for group in range(n_groups):
            for lane in range(0, PANEL, LANES):
                a = b = c = d = splat(np.float32(0))
                for j in range(ends[group], ends[group + 1]):
                    loaded = load(weights, offsets[j] + lane)
                    a, b = add_scaled(a, loaded, values[j, 0]), add_scaled(b, loaded, values[j, 1])
                    c, d = add_scaled(c, loaded, values[j, 2]), add_scaled(d, loaded, values[j, 3])
                at = 4 * group * width + panel * PANEL + lane
                store(out, at, a)
                store(out, at + width, b)
                store(out, at + 2 * width, c)
                store(out, at + 3 * width, d)
    return out[: len(rows)]


def gram(block: sparse.csr_array) -> np.ndarray:
    """Return `block.T @ block` of a CSR block, dense and in single precision."""
    n_columns = block.shape[1]
    n_panels = -(-n_columns // PANEL)
    indptr, indices = block.indptr.astype(np.int64), block.indices.astype(np.int32, copy=False)
    data = block.data.astype(np.float32, copy=False)
    sums = aligned(n_panels, n_panels * PANEL, PANEL)
    step = min(threads.n_threads(), _MAX_THREADS)
    threads.run(
        lambda i: _add_gram(indptr, indices, data, aligned(n_panels, _CHUNK, PANEL), sums, i, step), range(step)
    )
    return _symmetric(sums, n_columns)


@compiled()
def _add_gram(
    indptr: np.ndarray,
    indices: np.ndarray,
    data: np.ndarray,
    panels: np.ndarray,
    sums: np.ndarray,
    part: int,
    step: int,
) -> None:
    """Add to `sums[panel, i, j]` the product of columns i and `panel * PANEL + j`, in the upper triangle.

    Only every `step`-th panel is summed, from `part` on.
    """
    width = sums.shape[1]
    offsets, values = np.empty(_CHUNK * width, np.uint32), np.empty(_CHUNK * width, np.float32)
    ends = np.empty(width + 2, np.int64)
    for first in range(0, len(indptr) - 1, _CHUNK):
        last = min(first + _CHUNK, len(indptr) - 1)
        panels[:], ends[:] = 0, 0
        for i in range(np.uint64(indptr[first]), np.uint64(indptr[last])):
            ends[np.uint32(indices[i] + 2)] += 1
        for j in range(width):
            ends[j + 2] += ends[j + 1]
        for row in range(last - first):  # a counting sort by column, and a dense copy
            for i in range(np.uint64(indptr[first + row]), np.uint64(indptr[first + row + 1])):
                column = np.uint32(indices[i])
                place = np.uint64(ends[column + 1])
                offsets[place], values[place] = row * PANEL, data[i]
                ends[column + 1] += 1
                panels[column // PANEL, row, column % PANEL] += data[i]
        for panel in range(part, len(panels), step):
            right, out = panels[panel], sums[panel]
            for left in range((panel + 1) * PANEL):
                _accumulate(ends[left], ends[left + 1], offsets, values, right, out, left * PANEL)


@compiled()
def _symmetric(sums: np.ndarray, n: int) -> np.ndarray:
    out = np.empty((n, n), np.float32)
    for panel in range(len(sums)):
        for i in range(min(n, (panel + 1) * PANEL)):
            for j in range(max(i, panel * PANEL), min(n, (panel + 1) * PANEL)):
                out[i, j] = out[j, i] = sums[panel, i, j - panel * PANEL]
    return out


@compiled()
def column_sums(indices: np.ndarray, data: np.ndarray, n_columns: int) -> np.ndarray:
    """Return, for CSR values, each column's sum and sum of squares (columns × 2)."""
    sums = np.zeros((n_columns, 2))
    for i in range(len(data)):
        column, value = np.uint32(indices[i]), np.float64(data[i])
        sums[column, 0] += value
        sums[column, 1] += value * value
    return sums
