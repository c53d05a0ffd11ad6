"""Distances between a sample of real points and a sample of generated ones."""

import numpy as np
from numpy.typing import ArrayLike

from vae_eval._call import one_call
from vae_eval._docs import doc_params
from vae_eval.kernels import distances
from vae_eval.kernels.neighbors import nearest

NEIGHBOURS = 5

_BANDWIDTH_POINTS = 1000


_documented = doc_params(
    samples="real, generated\n    Two samples in one space, such as principal components: points × dimensions.",
    example=">>> real = np.random.default_rng(0).normal(size=(200, 2))",
)


@one_call()
@_documented
def frechet(real: ArrayLike, generated: ArrayLike) -> float:
    """Compute the Fréchet distance ‖μ₁ − μ₂‖² + tr(Σ₁ + Σ₂ − 2 (Σ₁Σ₂)^½) between two samples.

    Parameters
    ----------
    {samples}

    Returns
    -------
    A distance of 0 or more, and lower is better.

    References
    ----------
    Heusel et al. (2017). GANs trained by a two time-scale update rule converge to a local Nash equilibrium. NeurIPS.

    Examples
    --------
    {example}
    >>> round(ve.metrics.frechet(real, real + 1), 2)
    2.0
    """
    real, generated = _samples(real, generated, 2)
    return float(frechet_jackknife(real, generated, 1)[0])


@one_call()
@_documented
def mmd(real: ArrayLike, generated: ArrayLike, *, bandwidth: float | None = None) -> float:
    """Compute the unbiased squared maximum mean discrepancy, with the kernel exp(−d² / (2 h²)).

    Parameters
    ----------
    {samples}
    bandwidth
        The bandwidth h. By default the median distance between real points, of which at most 1,000 are taken.

    Returns
    -------
    A score from a little below 0 to 2, and lower is better.

    References
    ----------
    Gretton et al. (2012). A kernel two-sample test. JMLR 13, 723–773.

    Examples
    --------
    {example}
    >>> round(ve.metrics.mmd(real, real + 1), 2)
    0.21
    """
    real, generated = _samples(real, generated, 2)
    bandwidth = median_distance(real) if bandwidth is None else bandwidth
    if not bandwidth > 0:
        raise ValueError("The bandwidth must be positive. If most real points are equal, pass one.")
    return float(mmd_jackknife(real, generated, bandwidth, 1)[0])


@one_call()
@_documented
def precision_recall(real: ArrayLike, generated: ArrayLike, *, k: int = NEIGHBOURS) -> dict[str, float]:
    """Compute the precision, recall and coverage of generated points, from balls around each sample's points.

    Parameters
    ----------
    {samples}
    k
        A point's ball reaches its `k`-th neighbour in the same sample.

    Returns
    -------
    Three shares by name, and higher is better. `precision` is that of generated points in some real point's ball,
    `recall` swaps the roles, and `coverage` is that of real points whose ball holds a generated point.

    References
    ----------
    Kynkäänniemi et al. (2019). Improved precision and recall metric for assessing generative models. NeurIPS.

    Naeem et al. (2020). Reliable fidelity and diversity metrics for generative models. ICML.

    Examples
    --------
    {example}
    >>> scores = ve.metrics.precision_recall(real, real / 3)
    >>> round(scores["precision"], 2), round(scores["recall"], 2)
    (1.0, 0.59)
    """
    real, generated = _samples(real, generated, k + 1)
    return {name: float(inside.mean()) for name, inside in in_balls(real, generated, k).items()}


def median_distance(points: np.ndarray) -> float:
    """Return the median distance between the points."""
    some = points[:: -(-len(points) // _BANDWIDTH_POINTS)]
    return float(np.sqrt(np.median(distances.between(some, some)[~np.tri(len(some), dtype=bool)])))


def frechet_jackknife(real: np.ndarray, generated: np.ndarray, n_groups: int) -> np.ndarray:
    """Return the Fréchet distance, then its value with each of `n_groups` runs of rows left out of both samples."""
    (mean_1, cov_1), (mean_2, cov_2) = (_moments(points, n_groups) for points in (real, generated))
    variances, axes = np.linalg.eigh(cov_1)
    root = axes * np.sqrt(variances.clip(0))[:, None]
    cross = np.sqrt(np.linalg.eigvalsh(root.transpose(0, 2, 1) @ cov_2 @ root).clip(0)).sum(axis=1)
    return (np.square(mean_1 - mean_2).sum(axis=1) + np.trace(cov_1 + cov_2, axis1=1, axis2=2) - 2 * cross).clip(0)


def mmd_jackknife(real: np.ndarray, generated: np.ndarray, bandwidth: float, n_groups: int) -> np.ndarray:
    """Return the squared MMD, then its value with each of `n_groups` runs of rows left out of both samples."""

    def mean_kernel(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        down, across = _membership(len(rows), n_groups), _membership(len(columns), n_groups)

        def fold(tile: np.ndarray, row_span: slice, column_span: slice, sums: np.ndarray) -> None:
            tile *= np.float32(-0.5 / bandwidth**2)
            sums += down[row_span].T @ (np.exp(tile, out=tile) @ across[column_span]).astype(np.float64)

        sums = sum(distances.sweep(rows, columns, fold, lambda: np.zeros((n_groups, n_groups))))
        kept = _kept(n_groups)
        n_rows, n_columns = kept @ down.sum(axis=0), kept @ across.sum(axis=0)
        diagonal = n_rows * (rows is columns)  # each point with itself
        return (((kept @ sums) * kept).sum(axis=1) - diagonal) / (n_rows * n_columns - diagonal)

    return mean_kernel(real, real) + mean_kernel(generated, generated) - 2 * mean_kernel(real, generated)


def in_balls(real: np.ndarray, generated: np.ndarray, k: int) -> dict[str, np.ndarray]:
    """Mark the points that count towards `precision` (generated ones), `recall` and `coverage` (real ones)."""
    real, generated = distances.single_precision(real, generated)
    real_radii, generated_radii = (distances.paired(x, x[nearest(x, k).indices[:, -1]]) for x in (real, generated))
    recalled, covered = np.zeros((2, len(real)), bool)

    def fold(tile: np.ndarray, rows: slice, columns: slice, precise: np.ndarray) -> None:
        inside = tile <= real_radii[rows, None]
        precise[columns] |= inside.any(axis=0)
        covered[rows] |= inside.any(axis=1)
        recalled[rows] |= (tile <= generated_radii[columns]).any(axis=1)

    precise = np.any(distances.sweep(real, generated, fold, lambda: np.zeros(len(generated), bool)), axis=0)
    return {"precision": precise, "recall": recalled, "coverage": covered}


def _samples(real: ArrayLike, generated: ArrayLike, min_points: int) -> list[np.ndarray]:
    samples = [np.asarray(points, dtype=np.float64) for points in (real, generated)]
    if any(points.ndim != 2 for points in samples) or samples[0].shape[1] != samples[1].shape[1]:
        raise ValueError(f"Both samples must be points × the same dimensions, not {[p.shape for p in samples]}.")
    if min(map(len, samples)) < min_points:
        raise ValueError(f"Each sample needs at least {min_points} points, and one has {min(map(len, samples))}.")
    if not all(np.isfinite(points).all() for points in samples):
        raise ValueError("The samples hold NaN or infinite values. Remove those points.")
    return [np.array(points) for points in samples]


def _membership(n_rows: int, n_groups: int) -> np.ndarray:
    return np.eye(n_groups, dtype=np.float32)[np.arange(n_rows) * n_groups // n_rows]


def _kept(n_groups: int) -> np.ndarray:
    """Weigh the groups: first all of them, then, if there are several, all but each."""
    return np.vstack([np.ones(n_groups), 1 - np.eye(n_groups)])[: 1 if n_groups == 1 else None]


def _moments(points: np.ndarray, n_groups: int) -> tuple[np.ndarray, np.ndarray]:
    centre = points.mean(axis=0, dtype=np.float64)
    groups = [points[member > 0] - centre for member in _membership(len(points), n_groups).T]
    kept = _kept(n_groups)
    sizes = (kept @ [len(group) for group in groups])[:, None]
    means = kept @ np.array([group.sum(axis=0) for group in groups]) / sizes
    scatter = np.tensordot(kept, np.array([group.T @ group for group in groups]), 1)
    return means + centre, (scatter - sizes[..., None] * means[:, :, None] * means[:, None]) / (sizes[..., None] - 1)
