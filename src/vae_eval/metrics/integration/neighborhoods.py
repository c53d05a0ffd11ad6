"""What each cell's nearest neighbours say about how classes mix: one value per cell."""

import math
from collections.abc import Callable

import numpy as np
from scipy.special import chdtri

from vae_eval.kernels import threads
from vae_eval.kernels.sums import squared_class_weights
from vae_eval.metrics.integration.cells import Undefined

LISI_NEIGHBOURS = 89

_FEWEST_LISI_CELLS = 9
_BLOCK = 2048
_MAX_STEPS = 60


def kbet_statistics(indices: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Return Pearson's chi-square for the classes in each row of neighbours, against their shares among all."""
    k, sizes = indices.shape[1], np.bincount(codes)
    inverse_expected = len(codes) / (k * np.maximum(sizes, 1))
    ones = np.ones((min(_BLOCK, len(indices)), k), np.float32)
    return np.maximum(_by_block(lambda span: _squares(codes[indices[span]], ones, inverse_expected), indices) - k, 0)


def kbet_rejections(indices: np.ndarray, codes: np.ndarray, alpha: float) -> np.ndarray:
    """Say which rows of neighbours fail the chi-square test at level `alpha`."""
    return kbet_statistics(indices, codes) > chdtri(np.count_nonzero(np.bincount(codes)) - 1, alpha)


def local_silhouettes(indices: np.ndarray, distances: np.ndarray, codes: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Compare the mean distances of cells `rows` to neighbours of their own class and of others.

    The result is 0 where they are alike, and 1 where all are its own.
    """

    def work(span: slice) -> np.ndarray:
        own = (codes[indices[span]] == codes[rows[span], None]).astype(np.float32)
        n_own = np.einsum("ij->i", own)
        n_other = indices.shape[1] - n_own
        a = np.einsum("ij,ij->i", distances[span], own) / np.maximum(n_own, 1)
        b = np.einsum("ij,ij->i", distances[span], 1 - own) / np.maximum(n_other, 1)
        return np.select([n_other == 0, n_own == 0], [1, -1], silhouette_of(a, b))

    return _by_block(work, indices)


def headcounts(indices: np.ndarray, sampling_weights: np.ndarray) -> np.ndarray:
    """Weight each neighbour by its sampling weight, cutting each row off at a total weight of its length."""
    return np.diff(np.minimum(np.cumsum(sampling_weights[indices], axis=1), indices.shape[1]), prepend=0)


def crossings(
    indices: np.ndarray, codes: np.ndarray, rows: np.ndarray, sampling_weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Count the neighbours from other classes of cells `rows`, and those expected under perfect mixing.

    Both leave out the ones that a class smaller than the neighbourhood must have, however far apart it lies.
    """
    k, companions = indices.shape[1], np.bincount(codes, sampling_weights)[codes[rows]] - sampling_weights[rows]
    forced = np.maximum(0, k - companions)
    found = np.sum(headcounts(indices, sampling_weights), axis=1, where=codes[indices] != codes[rows, None])
    return found - forced, k * (1 - companions / (sampling_weights.sum() - sampling_weights[rows])) - forced


def silhouette_of(own: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Return `(other − own) / max(own, other)` for two mean distances, and 0 where both are 0."""
    larger = np.maximum(own, other)
    return (other - own) / np.where(larger > 0, larger, 1)


def lisi(indices: np.ndarray, distances: np.ndarray, perplexity: float, labellings: list[np.ndarray]) -> np.ndarray:
    """Return, for each labelling, the effective number of classes around each cell (Korsunsky et al. 2019)."""
    factors = [np.ones(codes.max() + 1) for codes in labellings]

    def work(span: slice) -> np.ndarray:
        weights, places = _weights(distances[span], perplexity), indices[span].astype(np.intp)
        return np.column_stack([_squares(c[places], weights, f) for c, f in zip(labellings, factors, strict=True)])

    return 1 / _by_block(work, indices).T


def lisi_perplexity(n_cells: int, notes: dict[str, str]) -> int:
    """Return scIB's perplexity of 30, or what so few cells allow, which is then noted."""
    if n_cells < _FEWEST_LISI_CELLS:
        raise Undefined(f"LISI needs at least {_FEWEST_LISI_CELLS} cells, and there are {n_cells}.")
    perplexity = min(LISI_NEIGHBOURS + 1, n_cells) // 3
    if n_cells <= LISI_NEIGHBOURS:
        notes["lisi_neighbours"] = (
            f"With only {n_cells} cells, LISI's k was lowered from 90 to {n_cells}, and its perplexity to {perplexity}."
        )
    return perplexity


def _weights(distances: np.ndarray, perplexity: float) -> np.ndarray:
    """Weigh neighbours by `exp(−rate · distance)`, with each row's rate set so as to reach the perplexity."""
    gaps = distances - distances[:, :1]
    scale = gaps[:, -1:]
    gaps /= np.where(scale > 0, scale, 1)
    weights, open_rows = np.empty_like(gaps), np.arange(len(gaps))
    log_rates = np.full(len(gaps), 1.8, np.float32)
    low, high = np.full_like(log_rates, -20), np.full_like(log_rates, 20)
    for _ in range(_MAX_STEPS):
        logs = gaps * -np.exp(log_rates)[:, None]
        found = np.exp(np.maximum(logs, -60, out=logs))
        total = np.einsum("ij->i", found)
        mean = np.einsum("ij,ij->i", found, logs) / total
        excess = np.log(total) - mean - np.float32(math.log(perplexity))
        slope = np.einsum("ij,ij,ij->i", found, logs, logs) / total - mean**2
        weights[open_rows] = found / total[:, None]
        # Newton's step on the log of the rate, or bisection where that leaves the bracket.
        low, high = np.where(excess > 0, log_rates, low), np.where(excess > 0, high, log_rates)
        log_rates = log_rates + np.clip(excess / np.maximum(slope, 1e-9), -2, 2)
        log_rates = np.where((low < log_rates) & (log_rates < high), log_rates, (low + high) / 2)
        still = (np.abs(excess) > 3e-6) & (high - low > 4e-6)
        if not still.any():
            break
        if not still.all():
            gaps, open_rows, log_rates, low, high = (part[still] for part in (gaps, open_rows, log_rates, low, high))
    return weights


def _squares(classes: np.ndarray, weights: np.ndarray, factors: np.ndarray) -> np.ndarray:
    found = np.empty(len(classes))
    squared_class_weights(classes.astype(np.int32, copy=False), weights, factors, np.zeros(len(factors)), found)
    return found


def _by_block(work: Callable[[slice], np.ndarray], rows: np.ndarray) -> np.ndarray:
    return np.concatenate(threads.run(work, threads.spans(len(rows), _BLOCK)))
