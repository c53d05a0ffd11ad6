"""The scores of `scvi.criticism`, from sums over cells."""

import numpy as np
from scipy import stats

from vae_eval._compiling import compiled
from vae_eval.kernels.group_sums import GroupSums

CV_SCORES = ("pearson", "spearman", "mae", "r2")
MARKER_SCORES = ("f1", "lfc_pearson", "lfc_spearman", "lfc_mae", "auroc", "auprc")

_MARKERS = 100
_SIGNIFICANT = 0.2


@compiled(fastmath={"reassoc", "contract"})
def moments(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sums and the sums of squares of a dense block, by cell (2 × cells) and by gene (2 × genes)."""
    by_cell, by_gene = np.zeros((2, len(counts))), np.zeros((2, counts.shape[1]))
    sums, squares = by_gene[0], by_gene[1]
    for cell in range(len(counts)):
        row, total, square = counts[cell], 0.0, 0.0
        for g in range(len(row)):
            value = np.float64(row[g])
            total, square = total + value, square + value * value
            sums[g] += value
            squares[g] += value * value
        by_cell[0, cell], by_cell[1, cell] = total, square
    return by_cell, by_gene


def variation(sums: np.ndarray, squares: np.ndarray, n: int) -> np.ndarray:
    """Return the coefficients of variation of `n` values each, with the population's deviation. NaN for all zeros."""
    mean = np.where(sums > 0, sums / n, np.nan)
    return np.sqrt(np.maximum(squares / n - mean**2, 0)) / mean


def cv_scores(real: np.ndarray, drawn: np.ndarray) -> dict[str, float]:
    """Compare real coefficients of variation with the mean of several draws' (draws × cells or genes).

    As in scvi-tools, a real one that is undefined counts as 0, and R² is that of the real ones for the model's.
    Those that no draw defines are left out.
    """
    defined = ~np.isnan(drawn).all(axis=0)
    real, model = np.nan_to_num(real[defined]), np.nanmean(drawn[:, defined], axis=0)
    if len(real) < 2 or not (np.ptp(real) and np.ptp(model)):
        return dict.fromkeys(CV_SCORES, np.nan)
    r2 = 1 - np.mean((real - model) ** 2) / model.var()
    return dict(zip(CV_SCORES, (*_correlations(real, model), np.abs(real - model).mean(), r2), strict=True))


def marker_scores(real: GroupSums, drawn: GroupSums, sizes: np.ndarray, n_compared: int) -> np.ndarray:
    """Compare the markers of real and drawn log values. Returns the first `n_compared` groups × `MARKER_SCORES`."""
    n_top = min(_MARKERS, real.genes.shape[1] // 10)
    scores = np.full((n_compared, len(MARKER_SCORES)), np.nan)
    tests = zip(*_t_tests(real, sizes, n_compared), *_t_tests(drawn, sizes, n_compared), strict=True)
    for row, (t, p, change, drawn_t, _, drawn_change) in zip(scores, tests, strict=True):
        if not (n_top and np.ptp(change) and np.ptp(drawn_change)):
            continue
        shared = np.intersect1d(np.argsort(-t)[:n_top], np.argsort(-drawn_t)[:n_top])
        significant = stats.false_discovery_control(p) < _SIGNIFICANT
        if not 0 < significant.mean() <= 0.5:
            significant = np.isin(np.arange(len(p)), np.lexsort((-t, p))[:n_top])
        areas = _areas(significant, drawn_t)
        row[:] = len(shared) / n_top, *_correlations(change, drawn_change), np.abs(change - drawn_change).mean(), *areas
    return scores


def _t_tests(sums: GroupSums, sizes: np.ndarray, n_compared: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return Welch's t, its p-value and the log2 fold change of each group against the rest, as scanpy has them."""
    own, n = sums.genes[:n_compared, :, :2], sizes[:n_compared, None]
    sides = []
    for moments, size in ((own, n), (sums.genes[:, :, :2].sum(axis=0) - own, sizes.sum() - n)):
        mean = np.maximum(moments[:, :, 0], 0) / size
        sides.append((mean, np.sqrt(np.maximum(moments[:, :, 1] - size * mean**2, 0) / (size - 1)), size))
    with np.errstate(invalid="ignore", divide="ignore"):
        t, p = stats.ttest_ind_from_stats(*sides[0], *sides[1], equal_var=False)
    first, second = (np.expm1(mean) + 1e-9 for mean, _, _ in sides)
    return np.nan_to_num(t, posinf=1e30, neginf=-1e30), np.nan_to_num(p, nan=1), np.log2(first / second)


def _areas(positive: np.ndarray, scores: np.ndarray) -> tuple[float, float]:
    """Return the area under the ROC curve and the average precision."""
    hits, misses = np.sort(scores[positive]), np.sort(scores[~positive])
    below, not_above = np.searchsorted(misses, hits), np.searchsorted(misses, hits, "right")
    found = len(hits) - np.searchsorted(hits, hits)
    precisions = found / (found + len(misses) - below)
    return float(np.mean(below + not_above) / (2 * len(misses))), float(precisions.mean())


def _correlations(first: np.ndarray, second: np.ndarray) -> tuple[float, float]:
    return np.corrcoef(first, second)[0, 1], np.corrcoef(stats.rankdata(first), stats.rankdata(second))[0, 1]
