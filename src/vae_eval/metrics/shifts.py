"""Scores of predicted against true shifts. Shifts are tables of perturbations × genes."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from vae_eval.data.labels import encode
from vae_eval.data.matrix import Matrix
from vae_eval.data.tasks import Graph
from vae_eval.kernels import threads
from vae_eval.kernels.group_sums import PROFILE_TOTAL, GroupSums

MOST_VALUES = 2**28

_CONSTANT = 1e-10  # a row whose variance is this small a share of its mean square is constant up to rounding
_TIE_DECIMALS = 10
_ROWS_PER_TASK = 256
_CELLS_PER_GROUP = 8  # a Dask task takes so many, so that its sums are smaller than its cells
_SUMS_AT_ONCE = 4


class TopGenes(NamedTuple):
    """Per perturbation, the signed `overlap` and `jaccard` of the top genes, and a mask of the `true` ones."""

    overlap: np.ndarray
    jaccard: np.ndarray
    true: np.ndarray


def group_sums(
    matrix: Matrix, codes: np.ndarray, n_groups: int, *, logged: bool = False, noise: bool = True
) -> GroupSums:
    """Sum the rows of a matrix by group, skipping negative codes. `logged` values are first put back by expm1."""
    if n_groups * matrix.shape[1] > MOST_VALUES:
        raise ValueError(
            f"{n_groups:,} conditions × {matrix.shape[1]:,} genes are over the limit of {MOST_VALUES:,} values. "
            "Keep fewer genes, or check that the labels are perturbations and cell types."
        )
    sums, source = GroupSums.zeros(n_groups, matrix.shape[1], noise=noise), matrix.source
    in_place = sparse.issparse(source) and source.format == "csr" and matrix.columns is None and not logged
    if in_place and (not noise or source.has_canonical_format):
        sums.add(source, codes)
    elif matrix.in_chunks and (codes >= 0).any():
        sums = _summed_in_tasks(matrix, codes, n_groups, logged, noise)
    else:
        rows = np.flatnonzero(codes >= 0)
        for span, block in matrix.blocks(rows):
            sums.add(unlogged(block) if logged else block, codes[rows[span]])
    if not np.isfinite(sums.cells).all():
        raise ValueError(f"{matrix.where} has NaN or infinite values. Remove those cells or restore their values.")
    return sums


def _summed_in_tasks(matrix: Matrix, codes: np.ndarray, n_groups: int, logged: bool, noise: bool) -> GroupSums:
    """Sum each run of rows where it lies, and add the sums up in a tree, so that few are in memory at once."""
    graph, rows = Graph(), np.flatnonzero(codes >= 0)
    spans = matrix.spans(len(rows))
    parts = []
    for taken in threads.spans(len(spans), -(-_CELLS_PER_GROUP * n_groups // spans[0].stop)):
        blocks = [matrix.plan(rows[span], graph) for span in spans[taken]]
        own = [codes[rows[span]] for span in spans[taken]]
        parts.append(graph.task(_sum_groups, own, n_groups, logged, noise, *blocks))
    while len(parts) > 1:
        parts = [graph.task(_add_sums, *parts[taken]) for taken in threads.spans(len(parts), _SUMS_AT_ONCE)]
    return _add_sums(*graph.compute(parts))  # a copy, since what a cluster returns may be read-only


def _sum_groups(codes: list[np.ndarray], n_groups: int, logged: bool, noise: bool, *blocks: Any) -> GroupSums:
    sums = GroupSums.zeros(n_groups, blocks[0].shape[1], noise=noise)
    for block, own in zip(blocks, codes, strict=True):
        sums.add(unlogged(block) if logged else block, own)
    return sums


def _add_sums(*parts: GroupSums) -> GroupSums:
    return GroupSums(np.asarray(sum(p.cells for p in parts)), np.asarray(sum(p.genes for p in parts)))


def unlogged(block: Any) -> Any:
    """Undo log1p, leaving the block as it was and the result as sparse."""
    with np.errstate(over="ignore"):
        if sparse.issparse(block):
            return sparse.csr_array((np.expm1(block.data), block.indices, block.indptr), shape=block.shape)
        return np.expm1(block)


def profiles(counts: Any, labels: Any, *, total: float = PROFILE_TOTAL) -> pd.DataFrame:
    """Sum the counts of each label's cells, scale them to `total` and take log1p.

    A shift is the difference between two profiles. Summing comes before the logarithm, so that noisy counts
    and a decoder's means give the same profile.

    Examples
    --------
    >>> found = ve.metrics.profiles(adata.X, adata.obs["perturbation"])
    >>> shifts = found.drop("control") - found.loc["control"]
    """
    groups = encode(labels)
    if len(counts.shape) != 2 or counts.shape[0] != len(groups.codes):
        raise ValueError(f"counts must be cells × genes with a label for each cell, but have shape {counts.shape}.")
    matrix = Matrix(counts, pd.RangeIndex(counts.shape[1]), "counts")
    sums = group_sums(matrix, groups.codes, len(groups.names), noise=False)
    if (sums.genes < 0).any():
        raise ValueError("counts holds negative values. Pass raw counts.")
    return pd.DataFrame(np.log1p(sums.rates(total)), groups.names)


def shift_r2(true: Any, predicted: Any, *, scored: np.ndarray | None = None) -> np.ndarray:
    """Return 1 − SSres/SStot for each perturbation: NaN where the true shift is constant.

    `scored` masks the genes that count, for all perturbations or for each.

    Examples
    --------
    >>> ve.metrics.shift_r2([[1, 0, -1]], [[2, 0, -2]])
    array([0.])
    """
    true, predicted, n_genes = _checked(true, predicted, scored)
    return 1 - squares(true - predicted) / spread(true, n_genes)


def shift_pearson(true: Any, predicted: Any, *, scored: np.ndarray | None = None) -> np.ndarray:
    """Return the correlation across genes for each perturbation: NaN where either shift is constant.

    Examples
    --------
    >>> ve.metrics.shift_pearson([[1, 0, -1]], [[2, 0, -2]])
    array([1.])
    """
    true, predicted, n_genes = _checked(true, predicted, scored)
    covariance = np.einsum("ij,ij->i", true, predicted) - true.sum(axis=1) * predicted.sum(axis=1) / n_genes
    return np.clip(covariance / np.sqrt(spread(true, n_genes) * spread(predicted, n_genes)), -1, 1)


def top_de(
    true: Any,
    predicted: Any,
    *,
    n_top: int = 20,
    significant: np.ndarray | None = None,
    scored: np.ndarray | None = None,
) -> TopGenes:
    """Compare the genes with the largest true and predicted shifts. A gene counts only if the signs agree.

    The true side is limited to `significant` genes. Where there are fewer than `n_top`, both sides take that
    many, and where there are none the scores are NaN. A gene with no shift is never a top gene.

    Examples
    --------
    >>> ve.metrics.top_de([[3, -2, 1, 0]], [[3, 2, 1, 0]], n_top=2).overlap
    array([0.5])
    """
    if not isinstance(n_top, int | np.integer) or n_top < 1:
        raise ValueError(f"n_top must be a whole number of 1 or more, not {n_top!r}.")
    true, predicted, _ = _checked(true, predicted, scored)
    in_true = _largest(np.abs(true if significant is None else true * significant), np.full(len(true), n_top))
    n_true = in_true.sum(axis=1)
    in_predicted = _largest(np.abs(predicted), n_true)
    shared = (in_true & in_predicted & ((true > 0) == (predicted > 0))).sum(axis=1)
    size = np.where(n_true > 0, n_true, np.nan)
    return TopGenes(shared / size, shared / (2 * size - shared), in_true)


def discrimination(true: Any, predicted: Any, *, scored: np.ndarray | None = None) -> np.ndarray:
    """Return for each prediction the share of the other truths that lie further from it than its own, by cosine.

    Ties count half, so 1 is best and 0.5 is chance. It is NaN for a single perturbation.

    Examples
    --------
    >>> ve.metrics.discrimination([[1, 0], [0, 1]], [[2, 1], [1, 2]])
    array([1., 1.])
    """
    return pairings(true, predicted, scored=scored).diagonal().copy()


def pairings(true: Any, predicted: Any, *, scored: np.ndarray | None = None) -> np.ndarray:
    """Return the discrimination that each prediction (row) would have if each truth (column) were its own."""
    true, predicted, _ = _checked(true, predicted, scored)
    if len(true) < 2:
        return np.full((len(true), len(true)), np.nan)
    true, predicted = (side / np.sqrt(np.maximum(squares(side), 1e-300))[:, None] for side in (true, predicted))

    def ranks(rows: slice) -> np.ndarray:
        cosines = (predicted[rows] @ true.T).round(_TIE_DECIMALS)
        for row in cosines:
            order = np.argsort(row)
            ordered = row[order]
            row[order] = (ordered.searchsorted(ordered, "left") + ordered.searchsorted(ordered, "right") - 1) / 2
        return cosines

    return np.concatenate(threads.run(ranks, threads.spans(len(true), _ROWS_PER_TASK))) / (len(true) - 1)


def pairing_p_value(scores: np.ndarray, n_shuffles: int, rng: np.random.Generator) -> float:
    """Test the mean of the diagonal of `pairings` against random assignments of predictions to truths."""
    rows = np.arange(len(scores))
    shuffled = scores[rows, rng.permuted(np.tile(rows, (n_shuffles, 1)), axis=1)].mean(axis=1)
    return (1 + (shuffled >= scores.diagonal().mean() - 10.0**-_TIE_DECIMALS).sum()) / (n_shuffles + 1)


def squares(values: np.ndarray) -> np.ndarray:
    """Sum each row's squares."""
    return np.einsum("ij,ij->i", values, values).astype(np.float64)


def spread(values: np.ndarray, n_genes: np.ndarray) -> np.ndarray:
    """Sum each row's squares around its mean, unscored genes being zero. NaN for a constant row."""
    total = squares(values)
    centred = total - values.sum(axis=1, dtype=np.float64) ** 2 / n_genes
    return np.where(centred > _CONSTANT * total, centred, np.nan)


def _checked(true: Any, predicted: Any, scored: np.ndarray | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return both tables with the unscored genes at zero, and the number of scored genes in each row."""
    if isinstance(true, pd.DataFrame) and isinstance(predicted, pd.DataFrame):
        if not (true.index.equals(predicted.index) and true.columns.equals(predicted.columns)):
            predicted = predicted.loc[true.index, true.columns]
    true, predicted = (np.atleast_2d(np.asarray(table, np.float64)) for table in (true, predicted))
    if true.ndim != 2 or true.shape != predicted.shape:
        raise ValueError(
            f"Both shifts must be perturbations × genes, but have shapes {true.shape} and {predicted.shape}."
        )
    if not np.isfinite(true.sum() + predicted.sum()):
        raise ValueError("The shifts hold NaN or infinite values. Drop those perturbations or genes.")
    if scored is None:
        return true, predicted, np.full(len(true), true.shape[1])
    return true * scored, predicted * scored, np.maximum(np.broadcast_to(scored, true.shape).sum(axis=1), 1)


def _largest(sizes: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Mark up to `counts` of the largest positive values in each row. Ties go to the earlier gene."""
    rows, n_genes = np.arange(len(sizes)), sizes.shape[1]
    cut = np.sort(sizes, axis=1)[rows, np.clip(n_genes - counts, 0, n_genes - 1), None]
    marked = (sizes >= cut) & (sizes > 0)
    for row in np.flatnonzero(marked.sum(axis=1) > counts):
        tied = np.flatnonzero(sizes[row] == cut[row])
        marked[row, tied[len(tied) - (marked[row].sum() - counts[row]) :]] = False
    return marked
