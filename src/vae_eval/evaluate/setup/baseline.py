"""The PCA that an embedding has to beat, made as a skilled scanpy user would make it."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse

from vae_eval._on_disk import has_x
from vae_eval._team import Turn
from vae_eval.data.names import modality_rows
from vae_eval.data.storage.matrix import Block, Matrix, dense
from vae_eval.evaluate.setup.cache import Cache
from vae_eval.evaluate.setup.embedding import Embedding
from vae_eval.evaluate.setup.preprocessing import SCALE_SAMPLE, Normalised, fit_normalisation, median_total
from vae_eval.evaluate.setup.setup import Setup
from vae_eval.kernels import threads
from vae_eval.metrics.linalg.pca import PCA, fit_pcas

NO_BASELINE = (
    "There is no PCA to compare with, since X is missing, constant or not finite. Put the counts in X, or name their "
    "layer with layer=. If they are only in adata.raw, pass adata.raw.to_adata()."
)
NAMES = {"pca": "PCA", "scaled_pca": "PCA of scaled genes"}

USUAL_COMPONENTS = 30

_MAX_COMPONENTS = 512
_STREAMED_GENES = 2_500


def baselines(
    setup: Setup, n_dims: int | None = None, *, with_ood: bool = False, scaled: bool = True
) -> dict[str, Embedding]:
    """Return `"pca"` and `"scaled_pca"` of `setup.cells`, or nothing where the reason is `NO_BASELINE`.

    They have `n_dims` or as many as the embedding, as far as the data allow, and are fitted without the cells of
    held-out conditions unless `with_ood`. Without `scaled`, the scaled PCA may be missing.
    """
    cache = setup.shared_cache
    n_dims = min(n_dims or setup.embedding.n_dims, _MAX_COMPONENTS)
    tested = 0 if setup.model is None and setup.use_rep is None else setup.embedding.n_dims
    widest = setup.shared.n_components if setup.shared else 0
    n_fitted = min(max(n_dims, tested, widest, USUAL_COMPONENTS), _MAX_COMPONENTS)  # one fit serves every size
    usable = np.arange(setup.cell_sample.n_uniform)
    fitted = _capped(setup, usable if with_ood else usable[~setup.ood[setup.cells[usable]]])

    rows = setup.cells[fitted]
    key = ("pca", rows.tobytes(), n_fitted)
    with cache.get("fitting a PCA", Turn):  # a fit of both that is under way serves a request for one
        variants = tuple(NAMES) if scaled or (key, tuple(NAMES)) in cache else ("pca",)
        fit = cache.get((key, variants), lambda: _fit(cache, rows, n_fitted, variants, choose_genes=True))
    pcas = cache.get((key, variants, setup.cells.tobytes()), lambda: _project(fit, setup.cells, fitted))
    return {variant: pca.leading(n_dims) for variant, pca in pcas.items()}


def every_gene_pca(setup: Setup, n_components: int) -> tuple[Embedding | None, int]:
    """Return the PCA of all genes, or `None` where the reason is `NO_BASELINE`, and how many cells fitted its axes."""
    matrices, cells = expression_matrices(setup.cache), setup.cells
    if len(cells) > setup.preset.pca_cells and 0 < sum(matrix.shape[1] for matrix in matrices) <= _STREAMED_GENES:
        return _streamed_pca(setup.cache, cells, n_components), len(cells)
    fitted = _capped(setup, np.arange(len(cells)))
    fit = _fit(setup.cache, cells[fitted], n_components, ("pca",), choose_genes=False)
    return _project(fit, cells, fitted).get("pca"), len(fitted)


def pca_of(
    cache: Cache, matrices: list[Matrix], cells: np.ndarray, fitted: np.ndarray, n_components: int
) -> Embedding | None:
    """Return the plain PCA of these matrices and rows, fitted on the `fitted` positions among them."""
    fit = _fit(cache, cells[fitted], n_components, ("pca",), choose_genes=True, matrices=matrices)
    return _project(fit, cells, fitted).get("pca")


def _capped(setup: Setup, places: np.ndarray) -> np.ndarray:
    if len(places) > setup.preset.pca_cells:
        setup.sizes["cells that fit the PCA"] = setup.preset.pca_cells
    return places[: setup.preset.pca_cells]


def expression_matrices(cache: Cache) -> list[Matrix]:
    """List the chosen layer, or else what the model reads, or else `X`. A modality without the layer gives its `X`."""
    data, layer = cache.data, cache.layer
    if cache.model is not None and layer is None:
        return list(cache.inputs.matrices.values())
    if not hasattr(data, "mod"):
        return [Matrix.of(data, layer)] if layer is not None or has_x(data) else []
    layers = {name: layer if layer in list(adata.layers) else None for name, adata in data.mod.items()}
    return [
        Matrix.of(adata, layers[name], f"mdata[{name!r}]").take(modality_rows(data, name))
        for name, adata in data.mod.items()
        # A modality that lacks some cells would set them apart.
        if (layers[name] is not None or has_x(adata)) and data.obs_names.isin(adata.obs_names).all()
    ]


def _reads_counts(cache: Cache) -> bool:
    return cache.layer is None and cache.model is not None and "continuous" not in cache.inputs.kinds.values()


class _Fit(NamedTuple):
    """How the matrices are prepared and, by variant, the PCA and its coordinates of the cells that fitted it."""

    sources: list[Normalised]
    pcas: dict[str, PCA]
    scores: dict[str, np.ndarray]


def _fit(
    cache: Cache,
    rows: np.ndarray,
    n_components: int,
    variants: tuple[str, ...],
    choose_genes: bool,
    matrices: list[Matrix] | None = None,
) -> _Fit | None:
    matrices = expression_matrices(cache) if matrices is None else matrices
    if not matrices or not len(rows):
        return None
    for matrix in matrices:
        matrix.prefetch(rows)
    counts = _reads_counts(cache)
    prepared = [fit_normalisation(m, rows, choose_genes=choose_genes, expect_counts=counts) for m in matrices]
    sample = hstack([block for _, block in prepared])
    if not np.isfinite(sample.data.sum() if sparse.issparse(sample) else sample.sum()):
        return None
    fits = fit_pcas(sample, n_components, [variant == "scaled_pca" for variant in variants])
    scores = threads.run(lambda pca: pca.project(sample), fits)
    sources = [source for source, _ in prepared]
    return _Fit(sources, dict(zip(variants, fits, strict=True)), dict(zip(variants, scores, strict=True)))


def _project(fit: _Fit | None, cells: np.ndarray, fitted: np.ndarray) -> dict[str, Embedding]:
    """Embed `cells`, of which those in the `fitted` places made the fit."""
    if fit is None:
        return {}
    scores = {variant: np.empty((len(cells), known.shape[1]), np.float32) for variant, known in fit.scores.items()}
    for variant, values in scores.items():
        values[fitted] = fit.scores[variant]
    others = np.delete(np.arange(len(cells)), fitted)
    others = others[np.argsort(cells[others])]

    def project(places: np.ndarray) -> None:
        block = hstack([source.transform(source.raw(cells[places])) for source in fit.sources])
        for variant, values in scores.items():
            values[places] = fit.pcas[variant].project(block)

    spans = _spans([source.matrix for source in fit.sources], len(others))
    threads.run(project, [others[span] for span in spans], "Computing the PCA")
    if not all(values.size and np.isfinite(values).all() for values in scores.values()):
        return {}
    return {variant: Embedding(NAMES[variant], values) for variant, values in scores.items()}


def _streamed_pca(cache: Cache, cells: np.ndarray, n_components: int) -> Embedding | None:
    """Fit on every cell, by summing the scatter matrix over blocks."""
    rows, matrices = np.sort(cells), expression_matrices(cache)
    sources = []
    for matrix in matrices:
        matrix.prefetch(cells[:SCALE_SAMPLE])
        source = fit_normalisation(
            matrix, cells[:SCALE_SAMPLE], choose_genes=False, expect_counts=_reads_counts(cache)
        )[0]
        if source.is_counts:
            totals = np.concatenate([block.sum(axis=1) for block in source.raw_blocks(rows)])
            source = replace(source, total=median_total(totals))
        sources.append(source)

    def normalised(some: np.ndarray) -> Block:
        return hstack([source.transform(source.raw(some)) for source in sources])

    # Sums are taken about a first guess at the mean, so that an offset does not use up the digits.
    guess = dense(normalised(cells[:SCALE_SAMPLE])).mean(axis=0, dtype=np.float64).astype(np.float32)
    if not np.isfinite(guess).all():
        return None
    spans = _spans(matrices, len(rows))
    sums, scatter = np.zeros(len(guess)), np.zeros((len(guess), len(guess)))
    for span in spans:
        block = dense(normalised(rows[span])) - guess
        sums += block.sum(axis=0, dtype=np.float64)
        if not np.isfinite(sums).all():
            return None
        scatter += block.T @ block
    scatter -= np.outer(sums, sums / len(rows))
    squares, vectors = linalg.eigh(scatter, subset_by_index=(max(0, len(guess) - n_components), len(guess) - 1))
    fit = PCA(guess + sums / len(rows), vectors[:, ::-1].copy(), squares[::-1] / (len(rows) - 1))
    values = np.concatenate(threads.run(lambda span: fit.project(normalised(rows[span])), spans, "Computing the PCA"))
    return Embedding(NAMES["pca"], values[np.searchsorted(rows, cells)])


def _spans(matrices: list[Matrix], n_rows: int) -> list[slice]:
    return max(matrices, key=lambda matrix: matrix.source.shape[1]).spans(n_rows)


def hstack(blocks: list[Block]) -> Block:
    """Set the features of several modalities side by side."""
    return blocks[0] if len(blocks) == 1 else sparse.hstack([sparse.csr_array(block) for block in blocks], "csr")
