"""Matrix products that skip the zeros of their left factor, as in counts or a layer of rectified units."""

import ctypes

import numpy as np
from numba.extending import get_cython_function_address
from scipy import sparse

from vae_eval._compiling import kernel
from vae_eval.kernels import threads
from vae_eval.kernels.distances import PANEL, aligned
from vae_eval.kernels.lanes import LANES, add_scaled, load, lowest_bit, not_zero, prefetch, row_adder, splat, store

GROUP = 4  # rows that share their loads
DENSE_COLUMNS = 32  # of a dense right factor, at a time

_CHUNK = 112  # rows of the right factor, such that a panel of them stays in the first cache
_MAX_THREADS = 8  # each sorts every chunk for itself
_TASK_ROWS = 2_048
_1, _2, _3 = np.arange(1, GROUP, dtype=np.uint64)  # unsigned indices need no check for a negative value
_NO_FACTORS, _NO_BLOCKS, _NO_OWNERS = np.empty((0, 0), np.float32), np.empty((0, 0, 0), np.float32), np.empty(0, int)

# SciPy's wrapper of it keeps the GIL.
_SSYMV = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 10)(
    get_cython_function_address("scipy.linalg.cython_blas", "ssymv")
)

_add_row = row_adder(DENSE_COLUMNS)
_add_panel_row = row_adder(PANEL)


def strips(right: np.ndarray) -> np.ndarray:
    """Lay out the right factor of `times_strips`, which is given as its transpose."""
    # An odd number of strips, or the rows of a product would compete for the same places in the cache.
    padded = np.zeros(((-(-len(right) // LANES) | 1) * LANES, right.shape[1]), np.float32)
    padded[: len(right)] = right
    packed = aligned(len(padded) // LANES, right.shape[1], LANES)
    packed[:] = padded.reshape(-1, LANES, right.shape[1]).transpose(0, 2, 1)
    return packed


def times_strips(
    rows: np.ndarray,
    right: np.ndarray,
    factors: np.ndarray = _NO_FACTORS,
    blocks: np.ndarray = _NO_BLOCKS,
    owners: np.ndarray = _NO_OWNERS,
) -> np.ndarray:
    """Multiply float32 `rows` by what `strips` laid out, and add `factors[i] @ blocks[owners[i]]` to row i.

    The result has padding columns, and so have the blocks. Each `GROUP` of rows must have one owner.
    """
    n_groups = -(-len(rows) // GROUP)
    offsets, ends = np.empty(n_groups * rows.shape[1] + 1, np.uint32), np.zeros(n_groups + 1, np.uint64)
    values, out = np.empty(GROUP * len(offsets), np.float32), np.empty((GROUP * n_groups, right[:, 0].size), np.float32)
    _gather_columns(rows, offsets, values, ends)
    _times_strips(offsets, values, ends, right, factors, blocks, owners, out)
    return out[: len(rows)]


@kernel()
def _gather_columns(rows: np.ndarray, offsets: np.ndarray, values: np.ndarray, ends: np.ndarray) -> None:
    """List the columns in which a group of rows is not all zero. A cell's latent samples have similar patterns."""
    n, last = 0, len(rows) - 1
    for group in range(len(ends) - 1):
        a, b = rows[GROUP * group], rows[min(GROUP * group + 1, last)]
        c, d = rows[min(GROUP * group + 2, last)], rows[min(GROUP * group + 3, last)]
        for j in range(len(a)):
            at = np.uint64(GROUP * n)
            offsets[np.uint64(n)] = j * LANES
            values[at], values[at + _1], values[at + _2], values[at + _3] = a[j], b[j], c[j], d[j]
            n += (a[j] != 0) | (b[j] != 0) | (c[j] != 0) | (d[j] != 0)
        ends[group + 1] = n


@kernel()
def _times_strips(
    offsets: np.ndarray,
    values: np.ndarray,
    ends: np.ndarray,
    right: np.ndarray,
    factors: np.ndarray,
    blocks: np.ndarray,
    owners: np.ndarray,
    out: np.ndarray,
) -> None:
    width, n_factors = out.shape[1], factors.shape[1]
    for strip in range(len(right)):
        weights = right[strip]
        for group in range(len(ends) - 1):
            row = np.uint64(GROUP * group)
            at = GROUP * group * width + strip * LANES
            for i in range(GROUP):
                prefetch(out, at + i * width + LANES)
            a = b = c = d = splat(np.float32(0))
            for k in range(n_factors):
                loaded = load(blocks, (owners[row] * n_factors + k) * width + strip * LANES)
                a, b = add_scaled(a, loaded, factors[row, k]), add_scaled(b, loaded, factors[row + _1, k])
                c, d = add_scaled(c, loaded, factors[row + _2, k]), add_scaled(d, loaded, factors[row + _3, k])
            for j in range(ends[group], ends[group + 1]):
                loaded, first = load(weights, offsets[j]), np.uint64(GROUP) * j
                a, b = add_scaled(a, loaded, values[first]), add_scaled(b, loaded, values[first + _1])
                c, d = add_scaled(c, loaded, values[first + _2]), add_scaled(d, loaded, values[first + _3])
            store(out, at, a)
            store(out, at + width, b)
            store(out, at + 2 * width, c)
            store(out, at + 3 * width, d)


def times_dense(block: sparse.csr_array, right: np.ndarray) -> np.ndarray:
    """Return `block @ right` in single precision, for a CSR block and a right factor with few columns."""
    indptr, indices, data = _arrays(block)
    out = np.empty((block.shape[0], right.shape[1]), np.float32)
    for columns in threads.spans(right.shape[1], DENSE_COLUMNS):
        padded, width = aligned(len(right), DENSE_COLUMNS), columns.stop - columns.start
        padded[:, :width] = right[:, columns]

        def work(rows: slice, padded: np.ndarray = padded, columns: slice = columns) -> None:
            sums = aligned(rows.stop - rows.start, DENSE_COLUMNS)
            _times_dense(indptr[rows.start :], indices, data, padded, sums)
            out[rows, columns] = sums[:, : columns.stop - columns.start]

        threads.run(work, threads.spans(len(out), _TASK_ROWS))
    return out


@kernel()
def _times_dense(indptr: np.ndarray, indices: np.ndarray, data: np.ndarray, right: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(out)):
        _add_row(indices, data, indptr[row], indptr[row + 1], right, out, row * DENSE_COLUMNS)


def compressed(block: np.ndarray) -> sparse.csr_array:
    """Return a C-contiguous float32 block as CSR, many times faster than SciPy does."""
    indptr, indices = np.zeros(len(block) + 1, np.int32), np.empty(block.size + 1, np.int32)
    data = np.empty(block.size + 1, np.float32)
    _compress(block, indptr, indices, data)
    return sparse.csr_array((data[: indptr[-1]], indices[: indptr[-1]], indptr), block.shape)


@kernel()
def _compress(block: np.ndarray, indptr: np.ndarray, indices: np.ndarray, data: np.ndarray) -> None:
    n, width = np.uint64(0), block.shape[1]
    whole = width - width % PANEL
    for row in range(len(block)):
        for first in range(0, whole, PANEL):
            mask = 0
            for lane in range(0, PANEL, LANES):
                mask |= not_zero(load(block, row * width + first + lane)) << lane
            while mask:
                column = np.uint64(first + lowest_bit(mask))
                indices[n], data[n] = column, block[row, column]
                n, mask = n + _1, mask & (mask - 1)
        for last in range(whole, width):
            indices[n], data[n] = last, block[row, last]
            n += np.uint64(block[row, last] != 0)
        indptr[row + 1] = n


def gram(block: sparse.csr_array) -> np.ndarray:
    """Return `block.T @ block` of a CSR block, dense and in single precision."""
    n_columns, arrays = block.shape[1], _arrays(block)
    n_panels = -(-n_columns // PANEL)
    width, step = n_panels * PANEL, min(threads.n_threads(), _MAX_THREADS, n_panels)
    sums, out = aligned(n_panels, width, PANEL), np.empty((n_columns, n_columns), np.float32)

    def work(part: int) -> None:
        by_column = np.empty(width + 2, np.int64), *(np.empty(_CHUNK * width, kind) for kind in (np.int32, np.float32))
        _add_gram(*arrays, *by_column, aligned(n_panels * _CHUNK * PANEL), sums, part, step)
        for panel, columns in list(enumerate(threads.spans(n_columns, PANEL)))[part::step]:
            out[: columns.stop, columns] = upper = sums[panel, : columns.stop, : columns.stop - columns.start]
            out[columns, : columns.start] = upper[: columns.start].T

    threads.run(work, range(step))
    return out


@kernel()
def _add_gram(
    indptr: np.ndarray,
    indices: np.ndarray,
    data: np.ndarray,
    ends: np.ndarray,
    rows: np.ndarray,
    values: np.ndarray,
    panels: np.ndarray,
    sums: np.ndarray,
    part: int,
    step: int,
) -> None:
    """Add to `sums[panel, i, j]` the product of columns i and `panel * PANEL + j`, in the upper triangle.

    Only every `step`-th panel is summed, from `part` on. Each chunk of rows is sorted by column into `ends`, `rows`
    and `values`, and copied into the dense `panels`.
    """
    width = sums.shape[1]
    for first in range(0, len(indptr) - 1, _CHUNK):
        last = min(first + _CHUNK, len(indptr) - 1)
        for j in range(len(panels)):
            panels[j] = 0
        for j in range(len(ends)):
            ends[j] = 0
        for i in range(np.uint64(indptr[first]), np.uint64(indptr[last])):
            ends[np.uint32(indices[i] + 2)] += 1
        for j in range(width):
            ends[j + 2] += ends[j + 1]
        for row in range(last - first):
            for i in range(np.uint64(indptr[first + row]), np.uint64(indptr[first + row + 1])):
                column = np.uint32(indices[i])
                place = np.uint64(ends[column + 1])
                rows[place], values[place] = row, data[i]
                ends[column + 1] += 1
                panels[np.uint64((column // PANEL * _CHUNK + row) * PANEL + column % PANEL)] += data[i]
        for panel in range(part, len(sums), step):
            right = panels[panel * _CHUNK * PANEL :]
            for left in range((panel + 1) * PANEL):
                if ends[left] < ends[left + 1]:
                    _add_panel_row(
                        rows, values, ends[left], ends[left + 1], right, sums, (panel * width + left) * PANEL
                    )


def times_symmetric(matrix: np.ndarray, vector: np.ndarray) -> np.ndarray:
    """Multiply a vector by a symmetric float32 matrix. Reading it takes most of the time, so only half is read."""
    matrix, vector = np.ascontiguousarray(matrix, np.float32), np.ascontiguousarray(vector.ravel(), np.float32)
    out = np.zeros(len(matrix), np.float32)
    n, step, one = (
        ctypes.byref(ctypes.c_int64(len(out))),
        ctypes.byref(ctypes.c_int64(1)),
        ctypes.byref(ctypes.c_float(1)),
    )
    _SSYMV(b"U", n, one, matrix.ctypes.data, n, vector.ctypes.data, step, one, out.ctypes.data, step)
    return out


def column_sums(indices: np.ndarray, data: np.ndarray, n_columns: int) -> np.ndarray:
    """Return, for CSR values, each column's sum and sum of squares (columns × 2)."""
    sums = np.zeros((n_columns, 2))
    _add_columns(indices, data, sums)
    return sums


@kernel()
def _add_columns(indices: np.ndarray, data: np.ndarray, sums: np.ndarray) -> None:
    for i in range(len(data)):
        column, value = np.uint32(indices[i]), np.float64(data[i])
        sums[column, 0] += value
        sums[column, 1] += value * value


@kernel()
def cap_columns(indices: np.ndarray, data: np.ndarray, ceiling: np.ndarray, out: np.ndarray) -> None:
    """Write CSR values to `out`, each cut off at the `ceiling` of its column."""
    for i in range(len(data)):
        limit = ceiling[np.uint32(indices[i])]
        out[i] = limit if data[i] > limit else data[i]


def _arrays(block: sparse.csr_array) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return a CSR block in the one set of types that the kernels are compiled for."""
    indices, data = np.require(block.indices, np.int32, ["C", "W"]), np.require(block.data, np.float32, ["C", "W"])
    return block.indptr.astype(np.int64), indices, data
