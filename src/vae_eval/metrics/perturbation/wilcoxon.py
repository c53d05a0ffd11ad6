"""Wilcoxon tests, mean counts per million and jackknifed profiles of many groups against controls, in one pass.

Each gene is sorted once. All cells and both halves of several random splits are then scored from that order.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse

from vae_eval._compiling import compiled
from vae_eval.kernels import threads
from vae_eval.kernels.lanes import prefetch

_kernel = compiled(error_model="numpy", fastmath=True)
_inlined = compiled(error_model="numpy", fastmath=True, forceinline=True)

_VECTOR = 16
_MILLION = 1e6
_BAND_VALUES = 2**22
_FEWEST_GENES, _MOST_GENES = 16, 64
_COUNT_BITS = 24  # a rank sum and a number of cells share one integer
_LOW = np.uint64(0xFFFFFFFF)
_HIGH = np.uint64(32)


@dataclass(frozen=True)
class Rows:
    """Some `rows` of a CSR matrix of counts with sorted indices, each gene multiplied by `scale`."""

    counts: sparse.csr_array
    rows: np.ndarray
    totals: np.ndarray
    scale: np.ndarray


class Tests(NamedTuple):
    """Tables of groups × genes for one subset of the cells. The first group is the controls.

    `z` is the absolute Wilcoxon statistic, corrected for ties and continuity. `noise` is the jackknife variance of each
    profile, summed over genes.
    """

    z: np.ndarray
    mean_cpm: np.ndarray
    profiles: np.ndarray
    noise: np.ndarray


def compare_groups(
    controls: Rows, treated: Rows, sizes: np.ndarray, halves: np.ndarray, total: float
) -> list[list[Tests]]:
    """Test runs of `sizes` treated cells against the controls, and take profiles that are scaled to `total`.

    `halves` is cells × splits, the controls first: 0 or 1 for a cell's half, and 2 for neither. Returns a list for all
    cells together, and then the two halves of each split.
    """
    sizes = np.append(len(controls.rows), sizes)
    groups = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)
    halves = np.column_stack([np.zeros(len(groups), np.uint8), halves.astype(np.uint8)])
    totals = np.append(controls.totals, treated.totals)
    shape = (len(sizes), halves.shape[1], 3)
    slots = (groups[:, None] * shape[1] + np.arange(shape[1])) * 3 + halves

    def by_slot(values: np.ndarray) -> np.ndarray:
        return np.bincount(slots.ravel(), np.broadcast_to(values, slots.shape).ravel(), np.prod(shape)).reshape(shape)

    n_cells, depths = by_slot(np.ones(1)), np.maximum(by_slot(totals[:, None]), 1e-30)
    # Without a cell, the rate of a gene that it lacks grows by this share. The sign says which half it is in.
    growth = np.clip(totals[:, None] / np.maximum(depths.ravel()[slots] - totals[:, None], 1e-30), 1e-12, 1) * (
        halves < 2
    )
    powers = np.stack([by_slot(growth**power) for power in range(1, 7)], axis=-1)
    signed = np.where(halves == 1, growth, -growth).astype(np.float32)
    units = (total / depths).astype(np.float32)
    factors = _MILLION / np.maximum(totals, 1e-30)
    n_genes = controls.counts.shape[1]
    n_subsets = 2 * shape[1] - 1
    z, mean_cpm, profiles = (np.zeros((n_subsets, n_genes, len(sizes)), np.float32) for _ in range(3))
    width = int(np.clip(_BAND_VALUES // len(groups), _FEWEST_GENES, _MOST_GENES))

    def work(genes: slice) -> np.ndarray:
        keys = np.empty((width, len(groups) | 8), np.uint64)
        scratch = np.empty((2 + shape[1], len(groups) + _VECTOR * (len(sizes) + 1)), np.float32)
        noise = np.zeros((n_subsets, len(sizes)))
        sides = [
            (side, first, _seek(side.counts.indptr, side.counts.indices, side.rows, genes.start))
            for side, first in ((controls, 0), (treated, sizes[0]))
        ]
        for start in range(genes.start, genes.stop, width):
            lengths = np.zeros(min(width, genes.stop - start), np.int64)
            for side, first, cursors in sides:
                csr = side.counts
                _transpose(
                    csr.indptr,
                    csr.indices,
                    csr.data,
                    side.rows,
                    cursors,
                    factors,
                    side.scale,
                    first,
                    start,
                    keys,
                    lengths,
                )
            for gene, (row, length) in enumerate(zip(keys, lengths, strict=False), start):
                column = row[:length]
                _moments(
                    column, groups, totals, signed, n_cells, units, powers, gene, scratch, mean_cpm, profiles, noise
                )
                column.sort()
                _rank_sums(column, groups, halves, n_cells, gene, z)
        return noise

    # The runs of genes depend on the data alone, so that the sums of the noise do not depend on the threads.
    noise = np.sum(threads.run(work, threads.spans(n_genes, max(width, -(-n_genes // 8)))), axis=0)
    np.log1p(profiles, out=profiles)
    tables = [np.ascontiguousarray(table.transpose(0, 2, 1)) for table in (z, mean_cpm, profiles)]
    subsets = list(map(Tests._make, zip(*tables, noise, strict=True)))
    return [subsets[:1], *(subsets[i : i + 2] for i in range(1, n_subsets, 2))]


@_kernel
def _seek(indptr: np.ndarray, indices: np.ndarray, rows: np.ndarray, gene: int) -> np.ndarray:
    cursors = np.empty(len(rows), np.int64)
    for i, row in enumerate(rows):
        cursors[i] = indptr[row] + np.searchsorted(indices[indptr[row] : indptr[row + 1]], gene)
    return cursors


@_kernel
def _transpose(
    indptr: np.ndarray,
    indices: np.ndarray,
    data: np.ndarray,
    rows: np.ndarray,
    cursors: np.ndarray,
    factors: np.ndarray,
    scale: np.ndarray,
    first_cell: int,
    first_gene: int,
    keys: np.ndarray,
    lengths: np.ndarray,
) -> None:
    """Append to each gene's keys the bits of its counts per million, above the number of their cell."""
    stop = first_gene + len(lengths)
    for i in range(len(rows)):
        if i + 8 < len(rows):
            for ahead in (cursors[i + 8], cursors[i + 8] + 16):
                prefetch(indices, ahead)
                prefetch(data, ahead)
        place, end = np.uint64(cursors[i]), np.uint64(indptr[rows[i] + 1])
        factor, cell = factors[first_cell + i], np.uint64(first_cell + i)
        while place < end and indices[place] < stop:
            gene = np.uint64(indices[place] - first_gene)
            value = np.float32(data[place] * scale[np.uint64(indices[place])] * factor)
            keys[gene, np.uint64(lengths[gene])] = np.uint64(np.float32(value).view(np.uint32)) << _HIGH | cell
            lengths[gene] += value > 0
            place += np.uint64(1)
        cursors[i] = place


@_kernel
def _moments(
    keys: np.ndarray,
    groups: np.ndarray,
    totals: np.ndarray,
    signed: np.ndarray,
    n_cells: np.ndarray,
    units: np.ndarray,
    powers: np.ndarray,
    gene: int,
    scratch: np.ndarray,
    mean_cpm: np.ndarray,
    rates: np.ndarray,
    noise: np.ndarray,
) -> None:
    """Take one gene's means and rates, and add its profiles' jackknife variance. `keys` are in the order of cells.

    Leaving out a cell without a count changes a profile by a short series in its `signed` growth, which the sums of
    its `powers` give for all cells at once. The cells with counts then replace their terms by the exact ones.
    """
    n_splits = signed.shape[1]
    # Each group's values are padded to whole vectors with cells that are in neither half.
    ends = np.zeros(len(n_cells) + 1, np.uint64)
    place, previous = np.uint64(0), 0
    for key in keys:
        cell = key & _LOW
        if groups[cell] != previous:
            place = ends[previous + 1] = _pad(scratch, place)
            previous = groups[cell]
        cpm = np.uint32(key >> _HIGH).view(np.float32)
        scratch[0, place], scratch[1, place] = cpm, cpm * totals[cell] * (1 / _MILLION)
        for split in range(n_splits):
            scratch[2 + split, place] = signed[cell, split]
        place += np.uint64(1)
    ends[previous + 1] = _pad(scratch, place)
    for group in range(len(n_cells)):
        start = ends[group]
        stop = ends[group + 1] = max(ends[group + 1], start)
        for split in range(n_splits if stop > start else 0):
            sum_0, sum_1, cpm_0, cpm_1 = _sums(scratch, 2 + split, start, stop)
            unit_0, unit_1 = units[group, split, 0], units[group, split, 1]
            linear_0, linear_1, square_0, square_1 = _changes(
                scratch, 2 + split, start, stop, sum_0, sum_1, unit_0, unit_1
            )
            for half in range(2 if split else 1):
                subset, n = max(0, 2 * split - 1 + half), n_cells[group, split, half]
                rate = rates[subset, gene, group] = sum_1 * unit_1 if half else sum_0 * unit_0
                mean_cpm[subset, gene, group] = (cpm_1 if half else cpm_0) / max(n, 1)
                q = rate / (1 + rate)
                m1, m2, m3 = powers[group, split, half, 0], powers[group, split, half, 1], powers[group, split, half, 2]
                m4, m5, m6 = powers[group, split, half, 3], powers[group, split, half, 4], powers[group, split, half, 5]
                linear = q * (m1 - q * (m2 / 2 - q * m3 / 3)) + (linear_1 if half else linear_0)
                square = q * q * (m2 - q * (m3 - q * (11 / 12 * m4 - q * (m5 / 3 - q * m6 / 9))))
                if n > 1:
                    noise[subset, group] += (
                        (n - 1) / n * (square + (square_1 if half else square_0) - linear * linear / n)
                    )


@_inlined
def _pad(scratch: np.ndarray, place: np.uint64) -> np.uint64:
    for row in range(len(scratch)):
        for offset in range(_VECTOR):
            scratch[row, place + np.uint64(offset)] = 0
    return (place + np.uint64(_VECTOR - 1)) // np.uint64(_VECTOR) * np.uint64(_VECTOR)


@_inlined
def _sums(scratch: np.ndarray, row: int, start: np.uint64, stop: np.uint64) -> tuple[np.float32, ...]:
    zero = sum_0 = sum_1 = cpm_0 = cpm_1 = np.float32(0)
    for i in range(start, stop):
        cpm, count, side = scratch[0, i], scratch[1, i], scratch[row, i]
        sum_0 += count if side < 0 else zero
        sum_1 += count if side > 0 else zero
        cpm_0 += cpm if side < 0 else zero
        cpm_1 += cpm if side > 0 else zero
    return sum_0, sum_1, cpm_0, cpm_1


@_inlined
def _changes(
    scratch: np.ndarray,
    row: int,
    start: np.uint64,
    stop: np.uint64,
    sum_0: np.float32,
    sum_1: np.float32,
    unit_0: np.float32,
    unit_1: np.float32,
) -> tuple[np.float32, ...]:
    """Sum, by half, what each cell's exact change in the profile and its square add to those of the series."""
    one = np.float32(1)
    zero = linear_0 = linear_1 = square_0 = square_1 = np.float32(0)
    slope_0, slope_1 = unit_0 / (one + sum_0 * unit_0), unit_1 / (one + sum_1 * unit_1)
    for i in range(start, stop):
        count, side = scratch[1, i], scratch[row, i]
        slope = slope_1 if side > 0 else slope_0
        step = (sum_1 if side > 0 else sum_0) * slope * abs(side)
        series = step * (one - step * (np.float32(1 / 2) - step * np.float32(1 / 3)))
        # The logarithm, from the series of artanh at the fourth root: unlike a call, this is vectorised.
        root = np.sqrt(np.sqrt(max(one + step - count * slope * (one + abs(side)), np.float32(1e-6))))
        y = (root - one) / (root + one)
        s = y * y
        exact = y * (np.float32(8) + s * (np.float32(8 / 3) + s * (np.float32(8 / 5) + s * np.float32(8 / 7))))
        linear, square = exact - series, exact * exact - series * series
        linear_0 += linear if side < 0 else zero
        linear_1 += linear if side > 0 else zero
        square_0 += square if side < 0 else zero
        square_1 += square if side > 0 else zero
    return linear_0, linear_1, square_0, square_1


@_kernel
def _rank_sums(
    keys: np.ndarray, groups: np.ndarray, halves: np.ndarray, n_cells: np.ndarray, gene: int, z: np.ndarray
) -> None:
    """Take the absolute z statistics of one gene from its sorted non-zero `keys`, where tied controls come first.

    A half's ties among non-zero values, which change its variance by very little, are an eighth of the whole's.
    """
    n_splits = halves.shape[1]
    width = 3 * n_splits
    sums = np.zeros(len(n_cells) * width, np.int64)
    ties = np.zeros(len(n_cells))
    # Twice the number of controls below a value, ties counting half, shifted above a count of one.
    ranks = np.ones(width, np.int64)
    step = 1 << _COUNT_BITS
    start = 0
    while start < len(keys):
        value, place = keys[start] >> _HIGH, start
        while place < len(keys) and keys[place] >> _HIGH == value and groups[keys[place] & _LOW] == 0:
            for split in range(n_splits):
                ranks[np.uint64(3 * split + halves[keys[place] & _LOW, split])] += step
            place += 1
        tied = place - start
        ties[0] += tied * (tied * tied - 1.0)
        previous, run = 0, tied
        while place < len(keys) and keys[place] >> _HIGH == value:
            cell = keys[place] & _LOW
            group = groups[cell]
            run = run + 1 if group == previous else tied
            ties[np.uint64(group)] += 3.0 * run * (run + 1)
            for split in range(n_splits):
                slot = np.uint64(3 * split + halves[cell, split])
                sums[np.uint64(group * width) + slot] += ranks[slot]
            previous = group
            place += 1
        for control in range(start, start + tied):
            for split in range(n_splits):
                ranks[np.uint64(3 * split + halves[keys[control] & _LOW, split])] += step
        start = place
    for group in range(1, len(n_cells)):
        for subset in range(len(z)):
            split = (subset + 1) // 2
            half = (subset + 1) % 2 if subset else 0
            n, m, packed = n_cells[group, split, half], n_cells[0, split, half], sums[group * width + 3 * split + half]
            nonzero, control_zeros = packed & (step - 1), m - (ranks[3 * split + half] >> (_COUNT_BITS + 1))
            u = (packed >> _COUNT_BITS) / 2 + (n + nonzero) / 2 * control_zeros
            zeros = n - nonzero + control_zeros
            tied_cubes = zeros**3 - zeros + (ties[0] + ties[group]) / (8 if subset else 1)
            variance = n * m / 12 * (n + m + 1 - tied_cubes / max((n + m) * (n + m - 1), 1))
            z[subset, gene, group] = max(abs(u - n * m / 2) - 0.5, 0) / np.sqrt(variance) if variance > 1e-9 else 0
