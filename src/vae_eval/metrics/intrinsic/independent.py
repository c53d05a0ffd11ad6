"""The model with no latent: every feature on its own, fitted per batch.

Each fit takes cells × features (dense or CSR) and a batch code per cell. Batches borrow a few cells' worth of
evidence from all the data, so that small and unseen ones get sensible values.
"""

from typing import Any

import numpy as np
from scipy import sparse
from scipy.special import gammaln

from vae_eval.kernels import threads
from vae_eval.kernels.rows import tally
from vae_eval.metrics.linalg.pca import moments

_BORROWED_CELLS = 20
_DEPTH_BINS = 12
_CELLS_PER_BIN = 40
_FLOORS = np.logspace(-8, 0, 17)  # of the mean variance
_SMALL_COUNTS = 16
_LOG_THETAS = np.linspace(np.log(1e-3), np.log(1e3), 19)


def fit_negative_binomial(counts: Any, batches: np.ndarray, n_batches: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each gene's expected share of a cell's counts, and its inverse dispersion, as batches × genes.

    This is the maximum likelihood fit, but for cells of similar depth being pooled and θ being interpolated on a grid.
    """
    counts = sparse.csr_array(counts)
    totals = counts.sum(axis=1).astype(np.float64)
    overall = (moments(counts)[0] * len(totals) + 0.5) / totals.sum()
    shares, log_thetas = np.tile(overall, (n_batches, 1)), np.empty((n_batches, counts.shape[1]))
    present = np.unique(batches).tolist()
    found = threads.run(lambda b: _profile(counts[batches == b], totals[batches == b], overall), present)
    fits = dict(zip(present, found, strict=True))
    pooled = np.sum([profile for profile, _ in fits.values()], axis=0) * (_BORROWED_CELLS / len(totals))
    log_thetas[:] = np.interp(_peak(pooled), np.arange(len(_LOG_THETAS)), _LOG_THETAS)
    for batch, (profile, by_theta) in fits.items():
        peak = _peak(profile + pooled)
        log_thetas[batch] = np.interp(peak, np.arange(len(_LOG_THETAS)), _LOG_THETAS)
        shares[batch] = np.take_along_axis(by_theta, np.rint(peak).astype(int)[None], axis=0)[0]
    return shares, np.exp(log_thetas)


def fit_bernoulli(detected: Any, batches: np.ndarray, n_batches: int, depths: np.ndarray) -> np.ndarray:
    """Return rates, batches × features, such that a feature is detected with chance 1 − exp(−rate × depth)."""
    shares = _batch_means(detected, batches, n_batches).clip(0.5 / len(batches), 1 - 0.5 / len(batches))
    rates = -np.log1p(-shares) / depths.mean()
    for batch in np.unique(batches):
        own = np.sort(depths[batches == batch])
        typical = np.array([part.mean() for part in np.array_split(own, min(len(own), _DEPTH_BINS))])[:, None]
        for _ in range(6):  # match each feature's expected share of cells to its observed one
            missed = np.exp(-typical * rates[batch]).mean(axis=0).clip(1e-12, 1 - 1e-12)
            rates[batch] *= np.log1p(-shares[batch]) / np.log(missed)
    return rates


def fit_normal(values: Any, batches: np.ndarray, n_batches: int) -> tuple[np.ndarray, np.ndarray]:
    """Return means and standard deviations, as batches × features.

    A feature that is nearly constant in these cells, as a rarely detected gene is, would make its next other value
    all but impossible. So the variances have a floor, chosen by fitting each half of the cells to the other.
    """
    values = (values.toarray() if sparse.issparse(values) else values).astype(np.float64)
    means = _batch_means(values, batches, n_batches)
    squares = (values - means[batches]) ** 2
    variances = _batch_means(squares, batches, n_batches)
    floors = (variances.mean() or 1e-12) * _FLOORS
    if len(values) < 2:
        return means, np.sqrt(np.maximum(variances, floors[-1]))
    halves = np.array([squares[::2].mean(axis=0), squares[1::2].mean(axis=0)])
    fitted = np.maximum(halves, floors[:, None, None])
    floor = floors[(np.log(fitted) + halves[::-1] / fitted).sum(axis=(1, 2)).argmin()]
    # Features that are constant in all these cells say nothing of the floor, but need one most.
    return means, np.sqrt(
        np.maximum(variances, np.where(squares.any(axis=0), floor, max(floor, floors[-1] / len(values))))
    )


def _batch_means(values: Any, batches: np.ndarray, n_batches: int) -> np.ndarray:
    sums = _sums(values, batches, n_batches)
    sizes = np.bincount(batches, minlength=n_batches)[:, None]
    return (sums + _BORROWED_CELLS * sums.sum(axis=0) / len(batches)) / (sizes + _BORROWED_CELLS)


def _sums(values: Any, groups: np.ndarray, n_groups: int) -> np.ndarray:
    sums = (
        sparse.csr_array(
            (np.ones(len(groups), values.dtype), (groups, np.arange(len(groups)))), (n_groups, len(groups))
        )
        @ values
    )
    return sums.toarray() if sparse.issparse(sums) else sums


def _profile(counts: Any, totals: np.ndarray, overall: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return one batch's log-likelihood, and the best shares, at each θ of the grid (grid × genes)."""
    n_cells = counts.shape[0]
    n_bins = int(np.clip(n_cells // _CELLS_PER_BIN, 1, _DEPTH_BINS))
    bins = np.argsort(np.argsort(totals, kind="stable")) * n_bins // n_cells
    (sums, profile), sizes = _summaries(counts, bins, n_bins), np.bincount(bins)[:, None]
    depths = np.bincount(bins, totals)[:, None] / sizes
    best = np.empty_like(profile)
    shares = (sums.sum(axis=0) + 0.5) / (totals.sum() + 0.5 / overall)
    for i, theta in reversed(list(enumerate(np.exp(_LOG_THETAS)))):
        weights = 1 / (1 + depths * shares / theta)
        shares = ((weights * sums).sum(axis=0) + 0.5) / ((weights * sizes * depths).sum(axis=0) + 0.5 / overall)
        odds = depths * shares / theta
        profile[i] += (sums * np.log(odds) - (sums + sizes * theta) * np.log1p(odds)).sum(axis=0)
        best[i] = shares
    return profile, best


def _summaries(counts: Any, bins: np.ndarray, n_bins: int) -> tuple[np.ndarray, np.ndarray]:
    """Sum each gene's counts by bin, and its log(Γ(x + θ) / Γ(θ)) by θ. Only uncommon values need sorting."""
    sums, small = np.zeros((n_bins, counts.shape[1])), np.zeros((counts.shape[1], _SMALL_COUNTS))
    indices, values = counts.indices.astype(np.int32, copy=False), counts.data.astype(np.float32, copy=False)
    other = np.empty(len(values), np.int64)
    other = other[: tally(counts.indptr.astype(np.int64), indices, values, bins, sums, small, other)]
    levels, level = np.unique(values[other], return_inverse=True)
    rest = sparse.csr_array((np.ones(len(other)), (indices[other], level)), (counts.shape[1], len(levels)))
    thetas = np.exp(_LOG_THETAS)
    terms = gammaln(np.concatenate([np.arange(_SMALL_COUNTS), levels])[:, None] + thetas) - gammaln(thetas)
    return sums, (small @ terms[:_SMALL_COUNTS] + rest @ terms[_SMALL_COUNTS:]).T.copy()


def _peak(profile: np.ndarray) -> np.ndarray:
    """Locate each column's maximum between the grid points, by a parabola through the best three."""
    middle = profile.argmax(axis=0).clip(1, len(profile) - 2)
    left, centre, right = np.take_along_axis(profile, middle + np.array([[-1], [0], [1]]), axis=0)
    return middle + ((right - left) / np.maximum(4 * centre - 2 * left - 2 * right, 1e-12)).clip(-1, 1)
