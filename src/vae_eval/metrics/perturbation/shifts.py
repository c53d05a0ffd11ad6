"""Scores of predicted against true shifts. Shifts are tables of perturbations × genes."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.stats import rankdata

from vae_eval._call import one_call
from vae_eval._docs import doc_params
from vae_eval.data.labels import encode
from vae_eval.data.perturbations import most_labels
from vae_eval.data.storage.matrix import Block, Matrix
from vae_eval.kernels import threads
from vae_eval.kernels.group_sums import PROFILE_TOTAL, GroupSums
from vae_eval.metrics.perturbation.blockwise import by_rows
from vae_eval.metrics.perturbation.summing import check_size, sum_groups

_CONSTANT = 1e-10  # a row whose variance is this small a share of its mean square is constant up to rounding
_TIE_DECIMALS = 10
_FEWEST_ROWS, _MOST_ROWS = 128, 1024
_GENES_PER_TILE = 1024
_TILE_VALUES = 2**23
_SHIFTS = """
true, predicted
    Shifts, perturbations × genes. Two DataFrames are matched by name.
scored
    A mask of the genes that count, for all perturbations or for each.
"""


class TopGenes(NamedTuple):
    """Per perturbation, the signed `overlap` and `jaccard` of the top genes, and a mask of the `true` ones."""

    overlap: np.ndarray
    jaccard: np.ndarray
    true: np.ndarray


@one_call()
def profiles(counts: Block, labels: ArrayLike, *, total: float = PROFILE_TOTAL) -> pd.DataFrame:
    """Return pseudobulk profiles: each label's summed counts, scaled to `total`, after log1p.

    A shift is the difference of two profiles. Summing before the logarithm lets counts and a decoder's means agree.

    Parameters
    ----------
    counts, labels
        Raw counts, cells × genes, dense or sparse, and a label for each cell.
    total
        The sum of a profile before the logarithm.

    Returns
    -------
    Labels × genes.

    References
    ----------
    Crowell et al. (2020), Nature Communications 11:6077.

    Examples
    --------
    >>> ve.metrics.profiles(np.array([[1, 0], [2, 1]]), ["A", "A"], total=4).to_numpy()  # log1p of 3 and 1
    array([[1.3862944, 0.6931472]], dtype=float32)
    """
    groups = encode(labels, most=most_labels(np.size(labels)))
    if len(counts.shape) != 2 or counts.shape[0] != len(groups.codes):
        raise ValueError(f"counts must be cells × genes with a label for each cell, but have shape {counts.shape}.")
    matrix = Matrix(counts, pd.RangeIndex(counts.shape[1]), "counts")
    check_size(len(groups.names), counts.shape[1])
    table = np.empty((len(groups.names), counts.shape[1]), np.float32)

    def use(rows: slice, sums: GroupSums) -> None:
        if sums.genes.min() < 0:
            raise ValueError("counts holds negative values. Pass raw counts.")
        np.log1p(sums.rates(total), out=table[rows])

    sum_groups(matrix, groups.codes, len(table), use, noise=False)
    return pd.DataFrame(table, groups.names, copy=False)


@one_call()
@doc_params(shifts=_SHIFTS)
def shift_r2(true: ArrayLike, predicted: ArrayLike, *, scored: np.ndarray | None = None) -> np.ndarray:
    """Return the coefficient of determination across genes, 1 − SSres/SStot.

    Parameters
    ----------
    {shifts}

    Returns
    -------
    A value per perturbation, NaN where the true shift is constant.

    References
    ----------
    Lotfollahi et al. (2023), Molecular Systems Biology 19:e11517, who apply it to mean expression.

    Examples
    --------
    >>> ve.metrics.shift_r2([[1, 0, -1]], [[2, 0, -2]])
    array([0.])
    """
    return _by_rows(
        lambda true, predicted, n: 1 - squares(true - predicted) / centred_squares(true, n), true, predicted, scored
    )


@one_call()
@doc_params(shifts=_SHIFTS)
def shift_pearson(true: ArrayLike, predicted: ArrayLike, *, scored: np.ndarray | None = None) -> np.ndarray:
    """Return the Pearson correlation of the shifts across genes ("Pearson delta").

    Parameters
    ----------
    {shifts}

    Returns
    -------
    A value per perturbation, NaN where either shift is constant.

    References
    ----------
    Roohani, Huang and Leskovec (2024), Nature Biotechnology 42:927.

    Examples
    --------
    >>> ve.metrics.shift_pearson([[1, 0, -1]], [[2, 0, -2]])
    array([1.])
    """

    def pearson(true: np.ndarray, predicted: np.ndarray, n_genes: np.ndarray) -> np.ndarray:
        covariance = dots(true, predicted) - true.sum(axis=1) * predicted.sum(axis=1) / n_genes
        return np.clip(
            covariance / np.sqrt(centred_squares(true, n_genes) * centred_squares(predicted, n_genes)), -1, 1
        )

    return _by_rows(pearson, true, predicted, scored)


@one_call()
def weighted_mse(true: ArrayLike, predicted: ArrayLike, statistics: ArrayLike) -> np.ndarray:
    """Return the mean squared error with most weight on the genes that tell a perturbation from the others.

    Parameters
    ----------
    true, predicted
        Shifts, perturbations × genes. Two DataFrames are matched by name.
    statistics
        Each gene's t statistic against all other perturbed cells. Its absolute value is scaled to the range 0 to 1 and
        squared, and the weights of a perturbation sum to 1. Take them from other cells than `true`, or they favour
        the genes where `true` is noisiest.

    Returns
    -------
    A value per perturbation, NaN where all statistics are equal.

    References
    ----------
    Mejia et al. (2025), Diversity by Design, arXiv:2506.22641.

    Examples
    --------
    >>> ve.metrics.weighted_mse([[3, 1, 0]], [[1, 0, 5]], [[2, -1, 0]])
    array([3.4])
    """
    weights = gene_weights(_tables(true, statistics)[1])
    true, predicted, _ = _masked(*_tables(true, predicted), None)
    return dots(weights, (true - predicted) ** 2)


def gene_weights(statistics: np.ndarray) -> np.ndarray:
    """Turn t statistics into the weights of `weighted_mse`. A statistic that is not finite gets the weight 0."""
    sizes = np.abs(statistics, dtype=np.result_type(statistics, np.float32))
    finite = np.isfinite(sizes)
    weights = np.where(finite, sizes - sizes.min(axis=1, where=finite, initial=1e30, keepdims=True), 0) ** 2
    totals = weights.sum(axis=1, keepdims=True)
    return weights / np.where(totals > 0, totals, np.nan)


@one_call()
@doc_params(shifts=_SHIFTS)
def top_de(
    true: ArrayLike,
    predicted: ArrayLike,
    *,
    n_top: int = 20,
    significant: np.ndarray | None = None,
    scored: np.ndarray | None = None,
) -> TopGenes:
    """Compare the genes with the largest true and predicted shifts. A gene counts only if the signs agree.

    Parameters
    ----------
    {shifts}
    n_top, significant
        Both sides take `n_top` genes with a non-zero shift, or as many as the mask `significant` leaves the true side.

    Returns
    -------
    `overlap` and `jaccard` per perturbation, NaN without true top genes, and `true`, a mask of those genes.

    References
    ----------
    Roohani, Huang and Leskovec (2024), Nature Biotechnology 42:927.

    Examples
    --------
    >>> ve.metrics.top_de([[3, -2, 1, 0]], [[3, 2, 1, 0]], n_top=2).overlap
    array([0.5])
    """
    if not isinstance(n_top, int | np.integer) or n_top < 1:
        raise ValueError(f"n_top must be a whole number of 1 or more, not {n_top!r}.")
    true, predicted, _ = _masked(*_tables(true, predicted), scored)
    in_true = largest(np.abs(true if significant is None else true * significant), np.full(len(true), n_top))
    n_true = in_true.sum(axis=1)
    in_predicted = largest(np.abs(predicted), n_true)
    shared = (in_true & in_predicted & ((true > 0) == (predicted > 0))).sum(axis=1)
    size = np.where(n_true > 0, n_true, np.nan)
    return TopGenes(shared / size, shared / (2 * size - shared), in_true)


@one_call()
@doc_params(shifts=_SHIFTS)
def discrimination(true: ArrayLike, predicted: ArrayLike, *, scored: np.ndarray | None = None) -> np.ndarray:
    """Return the share of the other true shifts that lie further from a prediction than its own, by cosine.

    Parameters
    ----------
    {shifts}

    Returns
    -------
    A value per perturbation, NaN if there is only one. Ties count half, so 1 is best and 0.5 is chance.

    References
    ----------
    Wu et al. (2024), PerturBench, arXiv:2408.10609.

    Examples
    --------
    >>> ve.metrics.discrimination([[1, 0], [0, 1]], [[2, 1], [1, 2]])
    array([1., 1.])
    """
    true, predicted = _tables(true, predicted)
    return permuted_discrimination(true, predicted, np.arange(len(true))[None], scored=scored)[0]


def permuted_discrimination(
    true: np.ndarray,
    predicted: np.ndarray,
    assignments: np.ndarray,
    *,
    scored: np.ndarray | None = None,
    rows: np.ndarray | None = None,
    shared_noise: tuple[np.ndarray, np.ndarray] | None = None,
) -> np.ndarray:
    """Return the discrimination of each prediction (column) under each assignment (row) of truths to predictions.

    With `rows`, the truths are these rows of `true`. `shared_noise` has each condition's group, and the covariance that
    its prediction has with the truths of that group through their controls.
    """
    n, n_genes = predicted.shape
    mask = None if scored is None else np.broadcast_to(scored, predicted.shape)

    def tile(
        table: np.ndarray, places: slice, genes: slice = slice(None), take: np.ndarray | None = None
    ) -> np.ndarray:
        values = table[places if take is None else take[places], genes].astype(np.float64)
        return values if mask is None else np.multiply(values, mask[places, genes], out=values)

    def norms(table: np.ndarray, take: np.ndarray | None) -> np.ndarray:
        return np.sqrt(np.maximum(by_rows(lambda places: squares(tile(table, places, take=take)), n, n_genes), 1e-300))

    lengths = norms(true, rows), norms(predicted, None)
    _check_finite(*lengths)
    if n < 2:
        return np.full(assignments.shape, np.nan)

    def ranks(band: slice) -> np.ndarray:
        cosines = np.zeros((band.stop - band.start, n))
        for genes in threads.spans(n_genes, _GENES_PER_TILE):
            block = tile(predicted, band, genes)
            for others in threads.spans(n, _MOST_ROWS):
                cosines[:, others] += block @ tile(true, others, genes, rows).T
        if shared_noise is not None:
            groups, covariances = shared_noise
            cosines -= covariances[band, None] * (groups[band, None] == groups)
        cosines /= lengths[0]
        cosines /= lengths[1][band, None]
        return np.take_along_axis(rankdata(cosines.round(_TIE_DECIMALS), axis=1) - 1, assignments[:, band].T, axis=1)

    height = max(_FEWEST_ROWS, min(_MOST_ROWS, -(-n // 4), _TILE_VALUES // n))
    return np.concatenate(threads.run(ranks, threads.spans(n, height))).T / (n - 1)


def permutations(n: int, n_shuffles: int, rng: np.random.Generator) -> np.ndarray:
    """Return the identity, followed by random permutations of `n` conditions."""
    return np.vstack([np.arange(n), rng.permuted(np.tile(np.arange(n), (n_shuffles, 1)), axis=1)])


def permutation_p_value(scores: np.ndarray) -> float:
    """Test the mean of the first row of `permuted_discrimination` against the means of the others."""
    means = scores.mean(axis=1)
    return float(np.mean(means >= means[0] - 10.0**-_TIE_DECIMALS))


def dots(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the inner product of each pair of rows."""
    return np.einsum("ij,ij->i", first, second, dtype=np.float64)


def squares(values: np.ndarray) -> np.ndarray:
    """Sum each row's squares."""
    return np.einsum("ij,ij->i", values, values).astype(np.float64)


def centred_squares(values: np.ndarray, n_genes: np.ndarray) -> np.ndarray:
    """Sum each row's squares around its mean, unscored genes being zero. NaN for a constant row."""
    total = squares(values)
    centred = total - values.sum(axis=1, dtype=np.float64) ** 2 / n_genes
    return np.where(centred > _CONSTANT * total, centred, np.nan)


def _tables(true: ArrayLike, predicted: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Match two tables of shifts, by name if both have names."""
    if isinstance(true, pd.DataFrame) and isinstance(predicted, pd.DataFrame):
        if not (true.index.equals(predicted.index) and true.columns.equals(predicted.columns)):
            predicted = predicted.loc[true.index, true.columns]
    true, predicted = (np.atleast_2d(np.asarray(table)) for table in (true, predicted))
    if true.ndim != 2 or true.shape != predicted.shape:
        raise ValueError(
            f"Both shifts must be perturbations × genes, but have shapes {true.shape} and {predicted.shape}."
        )
    return true, predicted


def _check_finite(true: np.ndarray, predicted: np.ndarray) -> None:
    if not np.isfinite(true.sum() + predicted.sum()):
        raise ValueError("The shifts hold NaN or infinite values. Drop those perturbations or genes.")


def _masked(
    true: np.ndarray, predicted: np.ndarray, scored: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return both tables in double precision with the unscored genes at zero, and each row's number of scored ones."""
    true, predicted = np.asarray(true, np.float64), np.asarray(predicted, np.float64)
    _check_finite(true, predicted)
    if scored is None:
        return true, predicted, np.full(len(true), true.shape[1])
    n_genes = np.count_nonzero(np.broadcast_to(scored, true.shape), axis=1)
    return true * scored, predicted * scored, np.maximum(n_genes, 1)


def _by_rows(
    score: Callable[..., np.ndarray], true: ArrayLike, predicted: ArrayLike, scored: np.ndarray | None
) -> np.ndarray:
    true, predicted = _tables(true, predicted)
    mask = None if scored is None else np.broadcast_to(scored, true.shape)
    return by_rows(
        lambda rows: score(*_masked(true[rows], predicted[rows], None if mask is None else mask[rows])), *true.shape
    )


def largest(sizes: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Mark up to `counts` of the largest positive values in each row. Ties go to the earlier gene."""
    n_genes = sizes.shape[1]
    cut = np.sort(sizes, axis=1)[np.arange(len(sizes)), np.clip(n_genes - counts, 0, n_genes - 1), None]
    marked = (sizes >= cut) & (sizes > 0)
    for row in np.flatnonzero(marked.sum(axis=1) > counts):
        tied = np.flatnonzero(sizes[row] == cut[row])
        marked[row, tied[len(tied) - (marked[row].sum() - counts[row]) :]] = False
    return marked
