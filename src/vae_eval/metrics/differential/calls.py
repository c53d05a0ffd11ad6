"""Call differentially expressed genes from decoded cells, by the rule of scvi-tools' "change" mode."""

import numpy as np

from vae_eval._compiling import kernel

DELTA = 0.25
FDR = 0.05

_UNEXPRESSED = 0.01
_ARTEFACT_QUANTILE = 0.9
_LEAST_PSEUDOCOUNT = 1e-10


def change_probabilities(draws: np.ndarray, first: np.ndarray, second: np.ndarray, pseudocount: float) -> np.ndarray:
    """Return by gene the share of pairs of rows that differ by `DELTA` in log2, in the commoner direction.

    The pairs are `first[i]` and `second[i]`. The share is negative where expression is lower in the first.
    """
    factor = 2**DELTA
    up, down = np.zeros((2, draws.shape[1]), np.int32)
    _count_changes(draws, first, second, np.float32(factor), np.float32((factor - 1) * pseudocount), up, down)
    return np.where(up >= down, up, -down) / len(first)


def called(probabilities: np.ndarray) -> np.ndarray:
    """Mark the longest list of genes whose mean chance of no change is within `FDR`."""
    doubt = 1 - np.abs(probabilities)
    order = np.argsort(doubt, kind="stable")
    calls = np.zeros(len(doubt), bool)
    calls[order[np.cumsum(doubt[order]) <= FDR * np.arange(1, len(doubt) + 1)]] = True
    return calls


def pseudocount(peaks: np.ndarray, mean_counts: np.ndarray) -> float:
    """Choose the offset as scvi-tools does, from the highest decoded shares of the genes that are hardly counted.

    Both arguments are the two sides of a comparison × genes.
    """
    artefacts = [side[rare] for side, rare in zip(peaks, mean_counts < _UNEXPRESSED, strict=True) if rare.any()]
    level = max((float(np.quantile(side, _ARTEFACT_QUANTILE)) for side in artefacts), default=0.0)
    return max(_LEAST_PSEUDOCOUNT, level / peaks.shape[1])


def pairs(
    first: np.ndarray, second: np.ndarray, n_pairs: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Pair rows at random. Each side is a weight per row, and uses its rows as evenly as their weights allow."""

    def evenly(weights: np.ndarray) -> np.ndarray:
        edges = np.cumsum(weights)
        return np.searchsorted(edges, (np.arange(n_pairs) + 1 - rng.random()) / n_pairs * edges[-1])

    return evenly(first), rng.permutation(evenly(second))


@kernel()
def _count_changes(
    draws: np.ndarray,
    first: np.ndarray,
    second: np.ndarray,
    factor: np.float32,
    offset: np.float32,
    up: np.ndarray,
    down: np.ndarray,
) -> None:
    for pair in range(len(first)):
        a, b = draws[first[pair]], draws[second[pair]]
        for g in range(len(a)):
            up[g] += np.int32(a[g] >= factor * b[g] + offset)
            down[g] += np.int32(b[g] > factor * a[g] + offset)
