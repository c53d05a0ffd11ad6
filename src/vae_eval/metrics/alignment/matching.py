"""How well two embeddings of the same cells agree. Row i of `first` is always the same cell as row i of `second`."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import entr, gammaln

from vae_eval._call import one_call
from vae_eval._docs import doc_params
from vae_eval.kernels.distances import single_precision
from vae_eval.kernels.neighbors import nearest, nearest_others
from vae_eval.kernels.ranks import rank_counts, sampled_rank_counts
from vae_eval.metrics.stats.sampling import scored_size

Metric = Literal["euclidean", "cosine"]

_FUSED = 1e-5  # a difference, as a share of the embedding's range, that rounding alone can make
_RANGE_CELLS = 1_000
_UNDERFLOW = 1e-19  # a difference whose square is lost in single precision

_documented = doc_params(
    embeddings="first, second\n    Two embeddings in one space, cells × dimensions, with the same cell in each row.",
    metric='metric\n    The distance: `"euclidean"` or `"cosine"`.',
)


@dataclass(frozen=True)
class Ranks:
    """How many of a cell's `rivals` in the other modality are `closer` than its partner, or `tied` with it.

    The counts are directions × cells: from the first embedding to the second, and back.
    """

    closer: np.ndarray
    tied: np.ndarray
    rivals: np.ndarray

    @property
    def foscttm(self) -> np.ndarray:
        """The share of rivals that are closer than the partner, a tie counting half. NaN without rivals."""
        return (self.closer + self.tied / 2) / np.where(self.rivals > 0, self.rivals, np.nan)

    def recall(self, k: int) -> np.ndarray:
        """Return the chance that the partner is among the `k` nearest, if ties fall at random.

        It is NaN where there are no more than `k` candidates, since any embedding would then score 1.
        """
        return np.where(self.rivals >= k, np.clip((k - self.closer) / (self.tied + 1), 0, 1), np.nan)

    def recall_curve(self, ks: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return the mean recall at each of `ks` over both directions, with a weight for each cell."""
        # A cell's chance is spread evenly over the places that it ties for.
        first, last = self.closer.ravel(), (self.closer + self.tied + 1).ravel()
        steps = np.tile(weights, 2) / (last - first)
        size = max(last.max(), ks.max()) + 1
        by_place = np.cumsum(np.bincount(first, steps, size) - np.bincount(last, steps, size))
        return np.clip(np.cumsum(by_place)[ks - 1] / (2 * weights.sum()), 0, 1)


@one_call()
@_documented
def foscttm(first: ArrayLike, second: ArrayLike, *, metric: Metric = "euclidean") -> float:
    """Compute the fraction of samples closer than the true match (FOSCTTM), as the mean of both directions.

    Parameters
    ----------
    {embeddings}
    {metric}

    Returns
    -------
    A share that is 0 at best and 0.5 by chance. Ties count half.

    References
    ----------
    Liu et al. (2019). Jointly embedding multiple single-cell omics measurements. WABI, 10:1–10:13.

    Examples
    --------
    >>> round(ve.metrics.foscttm([[0], [1], [4], [9]], [[1], [-1], [7], [8]]), 2)
    0.21
    """
    return float(_exact_ranks(first, second, metric).foscttm.mean())


@one_call()
@_documented
def recall_at_k(first: ArrayLike, second: ArrayLike, k: int, *, metric: Metric = "euclidean") -> float:
    """Compute the share of cells whose partner is among their `k` nearest, as the mean of both directions.

    Parameters
    ----------
    {embeddings}
    k
        The number of nearest cells in the other embedding.
    {metric}

    Returns
    -------
    A share that is 1 at best, and `k` over the number of cells by chance. NaN where chance reaches 1.

    References
    ----------
    Hodosh, Young and Hockenmaier (2013). Framing image description as a ranking task. JAIR 47, 853–899.

    Examples
    --------
    >>> round(ve.metrics.recall_at_k([[0], [1], [4], [9]], [[1], [-1], [7], [8]], 1), 3)
    0.375
    """
    check_counts(k=k)
    return float(_exact_ranks(first, second, metric).recall(k).mean())


def check_counts(**counts: object) -> None:
    """Refuse numbers of neighbours that are not whole and positive."""
    for name, k in counts.items():
        if isinstance(k, bool) or not isinstance(k, int | np.integer) or k < 1:
            raise ValueError(f"{name} counts neighbours, so it takes whole numbers of 1 or more, not {k!r}.")


def coordinates(first: ArrayLike, second: ArrayLike, metric: Metric = "euclidean") -> list[np.ndarray]:
    """Check two embeddings, and return float32 points whose Euclidean distances rank as `metric` does."""
    if metric not in ("euclidean", "cosine"):
        raise ValueError(f"metric must be 'euclidean' or 'cosine', not {metric!r}.")
    sets = [np.asarray(first), np.asarray(second)]
    if sets[0].ndim != 2 or sets[0].shape != sets[1].shape or len(sets[0]) < 2:
        raise ValueError(
            f"The embeddings have shapes {sets[0].shape} and {sets[1].shape}. "
            "Pass two of equal shape, cells × dimensions, with at least two cells."
        )
    if not all(np.isfinite(points).all() for points in sets):
        raise ValueError("The embeddings hold NaN or infinite values. Remove those cells.")
    return single_precision(*(map(_unit_rows, sets) if metric == "cosine" else sets))


def is_collapsed(points: np.ndarray, metric: Metric = "euclidean") -> bool:
    """Say whether `metric` finds all cells on one point, up to rounding."""
    rounding = 4 * np.finfo(points.dtype).eps
    points = _unit_rows(points) if metric == "cosine" else points
    return bool((np.ptp(points, axis=0) <= rounding * np.abs(points[0]) + _UNDERFLOW).all())


def are_one_embedding(first: np.ndarray, second: np.ndarray) -> bool:
    """Say whether every cell has the same coordinates in both, as when a fused embedding is given twice."""
    low, high = np.quantile(first[:_RANGE_CELLS], [0.05, 0.95], axis=0)  # a range without outliers
    return not is_collapsed(first) and bool(np.abs(first - second).max() <= _FUSED * (high - low).max())


def partner_ranks(
    first: np.ndarray, second: np.ndarray, labels: np.ndarray | None = None, asked: np.ndarray | None = None
) -> tuple[Ranks, Ranks]:
    """Rank each cell's partner among all cells, and among those with its label code (-1, unlabelled, has no rivals).

    With `asked`, ascending rows, only these cells' partners are ranked, though still among all.
    """
    groups = np.zeros(len(first), np.int32) if labels is None else labels
    same_label = rivals_within(groups)
    if asked is None or len(asked) == len(first):
        counts = rank_counts(first, second, groups)
    else:
        counts = sampled_rank_counts(first, second, groups, asked)
        same_label = same_label[asked]
    return (
        Ranks(counts[:, 0, 0], counts[:, 0, 1], np.full(len(same_label), len(first) - 1)),
        Ranks(counts[:, 1, 0], counts[:, 1, 1], same_label),
    )


def rivals_within(labels: np.ndarray) -> np.ndarray:
    """Count for each cell the others with its label code. An unlabelled cell, -1, has none."""
    return np.where(labels < 0, 0, np.bincount(labels + 1)[labels + 1] - 1)


def foreign_neighbors(first: np.ndarray, second: np.ndarray, k: int, asked: np.ndarray) -> np.ndarray:
    """Pool both embeddings, and find the `k` nearest points to each side of the `asked` cells: 2 × cells × `k`.

    A neighbour is its cell's row if it is from the other embedding, and -1 if it is from the same.
    """
    # Interleaved, so that ties, which go to the lower index, favour neither modality.
    pooled = np.stack([first, second], axis=1).reshape(2 * len(first), -1)
    sides = np.arange(2, dtype=np.int32)
    neighbors = nearest_others(pooled, k, (2 * asked[:, None] + sides).ravel()).indices.reshape(len(asked), 2, k)
    return np.where((neighbors & 1) != sides[:, None], neighbors >> 1, -1).transpose(1, 0, 2)


def mixing_entropy(share: np.ndarray) -> np.ndarray:
    """Return the entropy of two modalities' shares, from 0 (one only) to 1 (half each)."""
    return (entr(share) + entr(1 - share)) / np.log(2)


def balanced_mixing(n_cells: int) -> float:
    """Return the expected share of foreign neighbours when the modalities mix at random."""
    return n_cells / (2 * n_cells - 1)


def balanced_entropy(n_cells: int, k: int) -> float:
    """Return the expected entropy of `k` neighbours when the modalities mix at random: a little under 1."""
    foreign = np.arange(k + 1)
    ways = -gammaln([foreign + 1, n_cells - foreign + 1, k - foreign + 1, n_cells - k + foreign]).sum(axis=0)
    return float(np.average(mixing_entropy(foreign / k), weights=np.exp(ways - ways.max())))


def transfer_labels(
    source: np.ndarray, labels: np.ndarray, target: np.ndarray, k: int, nearby: np.ndarray | None = None
) -> np.ndarray:
    """Give each target cell the commonest label code of its `k` nearest labelled source cells; in a tie, the lowest.

    `nearby` may list some of each target's nearest source cells, nearest first and with -1 in any gaps, as
    `foreign_neighbors` does. Where these are enough to vote, no search is needed.
    """
    votes = np.empty((len(target), k), labels.dtype)
    settled = np.zeros(len(target), bool)
    if nearby is not None:
        offered = np.append(labels, -1)[nearby]
        counted = np.cumsum(offered >= 0, axis=1, dtype=np.int32)
        settled = counted[:, -1] >= k
        votes[settled] = offered[(offered >= 0) & (counted <= k) & settled[:, None]].reshape(-1, k)
    if not settled.all():
        known = slice(None) if labels.min() >= 0 else labels >= 0
        votes[~settled] = labels[known][nearest(source[known], k, target[~settled]).indices]
    votes.sort(axis=1)
    places = np.arange(k, dtype=np.int32)
    run_starts = np.maximum.accumulate(np.where(np.diff(votes, axis=1, prepend=-1) != 0, places, 0), axis=1)
    return votes[np.arange(len(votes)), (places - run_starts).argmax(axis=1)]


def _exact_ranks(first: ArrayLike, second: ArrayLike, metric: Metric) -> Ranks:
    first = np.asarray(first)
    scored_size(len(np.atleast_1d(first)), "all")
    return partner_ranks(*coordinates(first, second, metric))[0]


def _unit_rows(points: np.ndarray) -> np.ndarray:
    points = points.astype(np.float64)
    lengths = np.linalg.norm(points, axis=1, keepdims=True)
    if lengths.any() and not lengths.all():
        raise ValueError(
            f"{np.count_nonzero(lengths == 0):,} cells lie at the origin, where cosine distance is undefined. "
            "Remove them, or use metric='euclidean'."
        )
    return points / lengths if lengths.any() else points
