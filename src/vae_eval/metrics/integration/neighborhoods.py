"""Per-cell statistics of the classes among a cell's nearest neighbours: kBET, silhouette and LISI."""

import math
from collections.abc import Callable

import numpy as np
from scipy.special import chdtri

from vae_eval.kernels import threads
from vae_eval.kernels.neighbors import Neighbors
from vae_eval.kernels.sums import squared_class_weights
from vae_eval.metrics.integration.cells import Undefined

LISI_NEIGHBOURS = 89

_MIN_LISI_CELLS = 9
_BLOCK = 2048
_MAX_STEPS = 60


def kbet_statistics(indices: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Return Pearson's chi-square for the classes in each row of neighbours, against their shares among all."""
    k = indices.shape[1]
    inverse_expected = len(codes) / (k * np.maximum(np.bincount(codes), 1))
    ones = np.ones((min(_BLOCK, len(indices)), k), np.float32)
    squares = _by_block(lambda span: squared_class_weights(codes[indices[span]], ones, inverse_expected), indices)
    return np.maximum(squares - k, 0)


def kbet_rejections(indices: np.ndarray, codes: np.ndarray, alpha: float) -> np.ndarray:
    """Say which rows of neighbours fail the chi-square test at level `alpha`."""
    return kbet_statistics(indices, codes) > chdtri(np.count_nonzero(np.bincount(codes)) - 1, alpha)


def local_silhouettes(graph: Neighbors, codes: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Compare the mean distances of cells `rows` to neighbours of the same class and of others.

    The result is 0 where they are alike, and 1 where all neighbours are of the same class.
    """

    def work(span: slice) -> np.ndarray:
        same = (codes[graph.indices[span]] == codes[rows[span], None]).astype(np.float32)
        n_same = np.einsum("ij->i", same)
        n_other = same.shape[1] - n_same
        within = np.einsum("ij,ij->i", graph.distances[span], same) / np.maximum(n_same, 1)
        between = np.einsum("ij,ij->i", graph.distances[span], 1 - same) / np.maximum(n_other, 1)
        return np.select([n_other == 0, n_same == 0], [1, -1], silhouette_of(within, between))

    return _by_block(work, graph.indices)


def neighbor_weights(indices: np.ndarray, sampling_weights: np.ndarray) -> np.ndarray:
    """Weight each neighbour by its sampling weight, cutting each row off at a total weight of its length."""
    return np.diff(np.minimum(np.cumsum(sampling_weights[indices], axis=1), indices.shape[1]), prepend=0)


def cross_class_neighbors(
    indices: np.ndarray, codes: np.ndarray, rows: np.ndarray, sampling_weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Count the neighbours from other classes of cells `rows`: as observed, and as expected under perfect mixing.

    Both leave out the ones that a class smaller than the neighbourhood must have, however far apart it lies.
    """
    k = indices.shape[1]
    n_same = np.bincount(codes, sampling_weights)[codes[rows]] - sampling_weights[rows]
    observed = np.sum(neighbor_weights(indices, sampling_weights), axis=1, where=codes[indices] != codes[rows, None])
    expected = k * (1 - n_same / (sampling_weights.sum() - sampling_weights[rows]))
    forced = np.maximum(0, k - n_same)
    return observed - forced, expected - forced


def silhouette_of(within: np.ndarray, between: np.ndarray) -> np.ndarray:
    """Return `(between − within) / max(within, between)` for two mean distances, and 0 where both are 0."""
    larger = np.maximum(within, between)
    return (between - within) / np.where(larger > 0, larger, 1)


def lisi(indices: np.ndarray, distances: np.ndarray, perplexity: float, labellings: list[np.ndarray]) -> np.ndarray:
    """Return, for each labelling, the effective number of classes around each cell (Korsunsky et al. 2019)."""
    factors = [np.ones(codes.max() + 1) for codes in labellings]

    def work(span: slice) -> np.ndarray:
        weights = _weights(distances[span], perplexity)
        block = indices[span].astype(np.intp)
        return np.column_stack(
            [squared_class_weights(c[block], weights, f) for c, f in zip(labellings, factors, strict=True)]
        )

    return 1 / _by_block(work, indices).T


def default_lisi(graph: Neighbors, labellings: list[np.ndarray], notes: dict[str, str]) -> np.ndarray:
    """Compute `lisi` with scIB's 90 neighbours and perplexity of 30, or with what few cells allow, which is noted."""
    n_cells = len(labellings[0])
    if n_cells < _MIN_LISI_CELLS:
        raise Undefined(f"LISI needs at least {_MIN_LISI_CELLS} cells, and there are {n_cells}.")
    perplexity = min(LISI_NEIGHBOURS + 1, n_cells) // 3
    if n_cells <= LISI_NEIGHBOURS:
        notes["lisi_neighbours"] = (
            f"With only {n_cells} cells, LISI's k was lowered from 90 to {n_cells}, and its perplexity to {perplexity}."
        )
    return lisi(*graph.first(LISI_NEIGHBOURS), perplexity, labellings)


def rescaled_lisi(values: np.ndarray, n_classes: int) -> np.ndarray:
    """Rescale LISI to run from 0, for a single class, to 1, for all of them."""
    return np.clip((values - 1) / (n_classes - 1), 0, 1)


def _weights(distances: np.ndarray, perplexity: float) -> np.ndarray:
    """Weigh neighbours by `exp(−rate · distance)`, with each row's rate set so as to reach the perplexity."""
    gaps = distances - distances[:, :1]
    scale = gaps[:, -1:]
    gaps /= np.where(scale > 0, scale, 1)
    weights = np.empty_like(gaps)
    active = np.arange(len(gaps))
    log_rates = np.full(len(gaps), 1.8, np.float32)
    low, high = np.full_like(log_rates, -20), np.full_like(log_rates, 20)
    for _ in range(_MAX_STEPS):
        logs = gaps * -np.exp(log_rates)[:, None]
        kernel = np.exp(np.maximum(logs, -60, out=logs))
        total = np.einsum("ij->i", kernel)
        mean = np.einsum("ij,ij->i", kernel, logs) / total
        excess = np.log(total) - mean - np.float32(math.log(perplexity))
        slope = np.einsum("ij,ij,ij->i", kernel, logs, logs) / total - mean**2
        weights[active] = kernel / total[:, None]
        # Newton's step on the log of the rate, or bisection where that leaves the bracket.
        low, high = np.where(excess > 0, log_rates, low), np.where(excess > 0, high, log_rates)
        log_rates = log_rates + np.clip(excess / np.maximum(slope, 1e-9), -2, 2)
        log_rates = np.where((low < log_rates) & (log_rates < high), log_rates, (low + high) / 2)
        unconverged = (np.abs(excess) > 3e-6) & (high - low > 4e-6)
        if not unconverged.any():
            break
        if not unconverged.all():
            gaps, active, log_rates, low, high = (part[unconverged] for part in (gaps, active, log_rates, low, high))
    return weights


def _by_block(work: Callable[[slice], np.ndarray], rows: np.ndarray) -> np.ndarray:
    return np.concatenate(threads.run(work, threads.spans(len(rows), _BLOCK)))
