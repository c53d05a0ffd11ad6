"""The PCA that an embedding has to beat, made as a skilled scanpy user would make it."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import linalg, sparse

from vae_eval._on_disk import has_x
from vae_eval.data.matrix import Matrix, dense
from vae_eval.data.names import positions
from vae_eval.data.scale import Scale, log_normalise, scale_of
from vae_eval.evaluate.context import Context
from vae_eval.evaluate.embedding import Embedding
from vae_eval.kernels import threads
from vae_eval.metrics.pca import PCA, fit_pca

NO_BASELINE = "There is no PCA to compare with, since X is missing, constant or not finite. Put the counts in X."
NAMES = {"pca": "PCA", "scaled_pca": "PCA of scaled genes"}

_MAX_COMPONENTS = 512
_FITTED_CELLS = 20_000
_STREAMED_GENES = 2_500
_SCALE_SAMPLE = 500
_MANY_GENES = 5_000
_VARIABLE_GENES = 2_000
_MEAN_BINS = 20
_NEARLY_ALL = 0.95


@dataclass(frozen=True)
class _Source:
    """One matrix, and how its values are prepared: only `genes` are kept, and counts are scaled to `total`."""

    matrix: Matrix
    read: Callable[[np.ndarray], Any]
    expect: Callable[[np.ndarray], None]
    scale: Scale = "signed"
    genes: np.ndarray | None = None
    total: float = 1.0

    @property
    def counts(self) -> bool:
        return self.scale not in ("log", "signed")

    def raw(self, rows: np.ndarray) -> Any:
        """Read cells in a layout that follows from their scale, so that storage leaves no trace in the rounding."""
        block = self.read(rows)
        return dense(block) if self.scale == "signed" else sparse.csr_array(block)

    def blocks(self, rows: np.ndarray) -> Iterator[Any]:
        return (self.raw(rows[span]) for span in self.matrix.spans(len(rows)))

    def prepare(self, block: Any) -> Any:
        block = log_normalise(block, self.total) if self.counts else block
        return block if self.genes is None else block[:, self.genes]


def baselines(
    context: Context, n_components: int | None = None, *, fit_on: np.ndarray | None = None, scaled: bool = True
) -> dict[str, Embedding]:
    """Return `"pca"` and `"scaled_pca"` of `context.cells`, or nothing where the reason is `NO_BASELINE`.

    They have as many dimensions as the embedding, or `n_components`, as far as the data allow. `fit_on` is a
    mask over `context.cells`. Smaller PCAs are cut from a larger one, so ask for the largest first.
    Without `scaled`, the scaled PCA may be missing.
    """
    sources = _sources(context)
    wanted = min(n_components or context.embedding.values.shape[1], _MAX_COMPONENTS)
    uniform = np.arange(len(context.cells)) < context.drawn.core
    fit_on = uniform if fit_on is None else fit_on & uniform
    inputs = tuple((source.matrix.where, *source.matrix.features) for source in sources)
    recipe = ("pca", inputs, len(fit_on), np.packbits(fit_on).tobytes())
    keys = tuple(NAMES) if scaled or (recipe, tuple(NAMES)) in context.shared else ("pca",)
    known: dict[int, dict[str, Embedding]] = context.once((recipe, keys), dict)
    if wanted > max(known, default=0):
        known[wanted] = _compute(context, sources, np.flatnonzero(fit_on), wanted, keys, choose_genes=True)
    elif wanted not in known:
        largest = known[max(known)]
        known[wanted] = {key: Embedding(pca.name, pca.values[:, :wanted].copy()) for key, pca in largest.items()}
    return known[wanted]


def every_gene_pca(context: Context, n_components: int) -> Embedding | None:
    """Return the plain PCA with no choice of genes, or `None` where the reason is `NO_BASELINE`."""
    sources, cells = _sources(context), np.arange(len(context.cells))
    if len(cells) > _FITTED_CELLS and 0 < sum(source.matrix.shape[1] for source in sources) <= _STREAMED_GENES:
        return _streamed_pca(sources, context.cells, n_components)
    return _compute(context, sources, cells, n_components, ("pca",), choose_genes=False).get("pca")


def variable_genes(matrix: Matrix, rows: np.ndarray) -> np.ndarray:
    """Return the positions of the 2,000 genes whose counts vary most among these sorted rows."""
    genes = _with_variable_genes(_Source(matrix, matrix.read, matrix.expect, "counts"), rows).genes
    assert genes is not None
    return genes


def _sources(context: Context) -> list[_Source]:
    """List what the model reads; without a model, `X` of the data or of each modality."""
    if context.model is not None:
        inputs = context.inputs
        return [
            _Source(matrix, functools.partial(inputs.read, name), inputs.expect)
            for name, matrix in inputs.matrices.items()
        ]
    data, sources = context.data, []
    for name, adata in getattr(data, "mod", {None: data}).items():
        if not has_x(adata):
            continue
        if name is None:
            sources.append(_Source(matrix := Matrix.of(adata), matrix.read, matrix.expect))
        elif data.obs_names.isin(adata.obs_names).all():  # a modality that some cells lack would set them apart
            matrix = Matrix.of(adata, owner=f"mdata[{name!r}]")
            own = positions(data.obs_names, adata.obs_names, "cells", matrix.where)
            read, expect = (functools.partial(_on_own, function, own) for function in (matrix.read, matrix.expect))
            sources.append(_Source(matrix, read, expect))
    return sources


def _on_own(function: Callable[[np.ndarray], Any], own: np.ndarray, rows: np.ndarray) -> Any:
    return function(own[rows])


def _compute(
    context: Context,
    sources: list[_Source],
    usable: np.ndarray,
    n_components: int,
    keys: tuple[str, ...],
    *,
    choose_genes: bool,
) -> dict[str, Embedding]:
    if not sources or not len(usable):
        return {}
    cells, fitted = context.cells, usable[:_FITTED_CELLS]
    if len(usable) > len(fitted):
        context.sizes["cells that fit the PCA"] = len(fitted)
    for source in sources:
        source.expect(cells[fitted])
    sources, parts = map(
        list, zip(*(_calibrate(source, cells[fitted], choose_genes) for source in sources), strict=True)
    )
    sample = _side_by_side(parts)
    if not np.isfinite(sample.sum()):
        return {}
    fits = threads.run(lambda key: fit_pca(sample, n_components, scale=key == "scaled_pca"), keys)
    values = [np.empty((len(cells), len(fit.variances)), np.float32) for fit in fits]
    others = np.setdiff1d(np.arange(len(cells)), fitted)
    others = others[np.argsort(cells[others])]
    widest = max((source.matrix for source in sources), key=lambda matrix: matrix.source.shape[1])

    def project(places: np.ndarray) -> None:
        block = sample if places is fitted else _side_by_side([s.prepare(s.raw(cells[places])) for s in sources])
        for found, fit in zip(values, fits, strict=True):
            found[places] = fit.project(block)

    threads.run(project, [fitted, *(others[span] for span in widest.spans(len(others)))], "Computing the PCA")
    if not all(found.size and np.isfinite(found).all() for found in values):
        return {}
    return {key: Embedding(NAMES[key], found) for key, found in zip(keys, values, strict=True)}


def _streamed_pca(sources: list[_Source], cells: np.ndarray, n_components: int) -> Embedding | None:
    """Fit on every cell, by summing the scatter matrix over blocks."""
    rows, calibrated = np.sort(cells), []
    for source in sources:
        source.expect(cells[:_SCALE_SAMPLE])
        source = _calibrate(source, cells[:_SCALE_SAMPLE], choose_genes=False)[0]
        if source.counts:
            source = replace(source, total=_median_total(np.concatenate([b.sum(axis=1) for b in source.blocks(rows)])))
        calibrated.append(source)

    def prepared(some: np.ndarray) -> Any:
        return _side_by_side([source.prepare(source.raw(some)) for source in calibrated])

    # Sums are taken about a first guess at the mean, so that an offset does not use up the digits.
    guess = dense(prepared(cells[:_SCALE_SAMPLE])).mean(axis=0, dtype=np.float64).astype(np.float32)
    if not np.isfinite(guess).all():
        return None
    spans = max((source.matrix for source in sources), key=lambda matrix: matrix.source.shape[1]).spans(len(rows))
    sums, scatter = np.zeros(len(guess)), np.zeros((len(guess), len(guess)))
    for span in spans:
        block = dense(prepared(rows[span])) - guess
        sums += block.sum(axis=0, dtype=np.float64)
        if not np.isfinite(sums).all():
            return None
        scatter += block.T @ block
    scatter -= np.outer(sums, sums / len(rows))
    squares, vectors = linalg.eigh(scatter, subset_by_index=(max(0, len(guess) - n_components), len(guess) - 1))
    fit = PCA(guess + sums / len(rows), vectors[:, ::-1].copy(), squares[::-1] / (len(rows) - 1))
    values = np.concatenate(threads.run(lambda span: fit.project(prepared(rows[span])), spans, "Computing the PCA"))
    return Embedding(NAMES["pca"], values[np.searchsorted(rows, cells)])


def _calibrate(source: _Source, rows: np.ndarray, choose_genes: bool) -> tuple[_Source, Any]:
    """Learn from these cells how to prepare a matrix, and return them prepared."""
    sample = sparse.csr_array(source.read(rows[:_SCALE_SAMPLE]), copy=True)
    np.nan_to_num(sample.data, copy=False)
    sample.eliminate_zeros()
    source, ordered = replace(source, scale=scale_of(sample)), np.sort(rows)
    if choose_genes and source.matrix.shape[1] > _MANY_GENES and not _nearly_binary(sample, source.scale):
        source = _with_variable_genes(source, ordered)
        block = _stack([source.prepare(block) for block in source.blocks(ordered)])
        return source, block[np.searchsorted(ordered, rows)]
    if sparse.issparse(source.matrix.source):  # in memory, so blocks would only add copies
        block = source.raw(rows)
    else:
        block = _stack(list(source.blocks(ordered)))[np.searchsorted(ordered, rows)]
    source = replace(source, total=_median_total(block.sum(axis=1)))
    return source, source.prepare(block)


def _nearly_binary(sample: Any, scale: Scale) -> bool:
    """Say whether nearly all that was detected was seen once or twice, as in chromatin accessibility.

    Dispersion is then noise, and the signal is spread so thinly that a choice of features would lose it.
    """
    if scale == "signed" or not sample.nnz:
        return False
    values, lengths = np.expm1(sample.data) if scale == "log" else sample.data, np.diff(sample.indptr)
    # After normalisation, a single count is the cell's smallest value.
    once = np.repeat(np.minimum.reduceat(values, sample.indptr[:-1][lengths > 0]), lengths[lengths > 0])
    return bool(np.mean(values / once < 2.5) >= _NEARLY_ALL)


def _with_variable_genes(source: _Source, rows: np.ndarray) -> _Source:
    """Choose genes by their dispersion among genes of like mean (Satija et al. 2015); signed values by variance."""
    sums, squares, totals = np.zeros(source.matrix.shape[1]), np.zeros(source.matrix.shape[1]), []
    for block in source.blocks(rows):
        block = block.astype(np.float64)
        totals.append(block.sum(axis=1))
        block = block.expm1() if source.scale == "log" else block
        weights = 1 / np.where((totals[-1] > 0) & source.counts, totals[-1], 1)
        sums += weights @ block
        squares += weights**2 @ (block**2 if source.scale == "signed" else block.power(2))
    total = _median_total(np.concatenate(totals)) if source.counts else 1.0
    mean = total * sums / len(rows)
    merit = total**2 * squares / len(rows) - mean**2
    varying = np.flatnonzero(merit > 0)
    mean, merit = mean[varying], merit[varying]
    if source.scale != "signed" and len(varying):
        dispersion = pd.Series(np.log(merit / mean))
        alike = dispersion.groupby(pd.cut(np.log1p(mean), _MEAN_BINS, labels=False))
        # A gene that is alone at its level of expression counts as one standard deviation above its like.
        merit = ((dispersion - alike.transform("mean")) / alike.transform("std")).fillna(1).to_numpy()
    names = source.matrix.features[varying].to_numpy(str)
    best = varying[np.lexsort((names, -merit.astype(np.float32)))[:_VARIABLE_GENES]]
    return replace(source, genes=np.sort(best) if len(best) else np.zeros(1, int), total=total)


def _median_total(totals: np.ndarray) -> float:
    return float(np.median(totals[totals > 0])) if (totals > 0).any() else 1.0


def _stack(blocks: list[Any]) -> Any:
    return sparse.vstack(blocks, "csr") if sparse.issparse(blocks[0]) else np.vstack(blocks)


def _side_by_side(blocks: list[Any]) -> Any:
    return blocks[0] if len(blocks) == 1 else sparse.hstack([sparse.csr_array(block) for block in blocks], "csr")
