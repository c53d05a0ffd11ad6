"""The mixing and scIB scores as functions of arrays.

Each takes cells × dimensions and one batch or label per cell. Cells that lack a batch or label that a score needs
are left out. An undefined score is NaN. Reasons and doubts are given as warnings. No score is sampled, so those
that compare all pairs of cells refuse more than two million.
"""

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from vae_eval._call import one_call
from vae_eval.data.labels import Labels, encode
from vae_eval.kernels.distances import standard_order
from vae_eval.kernels.neighbors import nearest
from vae_eval.metrics.integration.cells import EmbeddedCells, Undefined, filter_cells, unlabelled, why_collapsed
from vae_eval.metrics.integration.mixing import Mixing, check_settings
from vae_eval.metrics.integration.scib import BATCH, BIO, Suite, scib_scores
from vae_eval.metrics.stats.sampling import scored_size
from vae_eval.results import Result

Seed = int | np.random.Generator | None


@one_call()
def kbet_rejection(points: Any, batches: Any, *, k: int = 100, alpha: float = 0.01) -> float:
    """Return the share of cells whose `k` neighbours fail a chi-square test of their batches. Lower is better.

    Examples
    --------
    >>> ve.metrics.kbet_rejection(latent, adata.obs["batch"])
    """
    return _mixing("kbet_rejection", _Input(points, batches=batches), k, alpha)


@one_call()
def local_silhouette(points: Any, batches: Any, *, k: int = 100) -> float:
    """Return the mean batch silhouette among each cell's `k` neighbours. Nearer 0 is better, and 1 is apart.

    Examples
    --------
    >>> ve.metrics.local_silhouette(latent, adata.obs["batch"])
    """
    return _mixing("local_silhouette", _Input(points, batches=batches), k)


@one_call()
def mean_kbet_rejection(points: Any, batches: Any, labels: Any, *, k: int = 100, alpha: float = 0.01) -> float:
    """Return m-kBET: :func:`kbet_rejection` inside each label, averaged over labels. Lower is better.

    Examples
    --------
    >>> ve.metrics.mean_kbet_rejection(latent, adata.obs["batch"], adata.obs["cell_type"])
    """
    return _mixing("mean_kbet_rejection", _Input(points, batches=batches, labels=labels), k, alpha)


@one_call()
def mean_local_silhouette(points: Any, batches: Any, labels: Any, *, k: int = 100) -> float:
    """Return :func:`local_silhouette` inside each label, averaged over labels. Nearer 0 is better.

    Examples
    --------
    >>> ve.metrics.mean_local_silhouette(latent, adata.obs["batch"], adata.obs["cell_type"])
    """
    return _mixing("mean_local_silhouette", _Input(points, batches=batches, labels=labels), k)


@one_call()
def within_label_mixing(points: Any, batches: Any, labels: Any) -> float:
    """Return close neighbours of the same label from other batches, as a share of perfect mixing's. Higher is better.

    Examples
    --------
    >>> ve.metrics.within_label_mixing(latent, adata.obs["batch"], adata.obs["cell_type"])
    """
    return _mixing("within_label_mixing", _Input(points, batches=batches, labels=labels))


@one_call()
def label_conservation(points: Any, labels: Any) -> float:
    """Return the share of close neighbours with the same label, averaged over labels: 0 by chance, 1 at best.

    Examples
    --------
    >>> ve.metrics.label_conservation(latent, adata.obs["cell_type"])
    """
    return _mixing("label_conservation", _Input(points, labels=labels))


@one_call()
def ilisi(points: Any, batches: Any) -> float:
    """Return scIB's iLISI: the median number of batches around a cell, from 0 for one to 1 for all.

    Examples
    --------
    >>> ve.metrics.ilisi(latent, adata.obs["batch"])
    """
    return _scib("ilisi", _Input(points, batches=batches))


@one_call()
def clisi(points: Any, labels: Any) -> float:
    """Return scIB's cLISI: the median number of labels around a cell, from 0 for all to 1 for one.

    Examples
    --------
    >>> ve.metrics.clisi(latent, adata.obs["cell_type"])
    """
    return _scib("clisi", _Input(points, labels=labels))


@one_call()
def silhouette_label(points: Any, labels: Any) -> float:
    """Return the mean silhouette of the labels over all cells, rescaled to 0 to 1. Higher is better.

    Examples
    --------
    >>> ve.metrics.silhouette_label(latent, adata.obs["cell_type"])
    """
    return _scib("silhouette_label", _Input(points, labels=labels))


@one_call()
def isolated_labels(points: Any, batches: Any, labels: Any) -> float:
    """Return the rescaled silhouette of the labels that lie in the fewest batches. Higher is better.

    Examples
    --------
    >>> ve.metrics.isolated_labels(latent, adata.obs["batch"], adata.obs["cell_type"])
    """
    return _scib("isolated_labels", _Input(points, batches=batches, labels=labels))


@one_call()
def kmeans_nmi(points: Any, labels: Any, *, rng: Seed = 0) -> float:
    """Return the NMI between the labels and as many k-means clusters. Higher is better.

    Examples
    --------
    >>> ve.metrics.kmeans_nmi(latent, adata.obs["cell_type"])
    """
    return _scib("kmeans_nmi", _Input(points, linear=True, labels=labels), rng)


@one_call()
def kmeans_ari(points: Any, labels: Any, *, rng: Seed = 0) -> float:
    """Return the ARI between the labels and as many k-means clusters. Higher is better.

    Examples
    --------
    >>> ve.metrics.kmeans_ari(latent, adata.obs["cell_type"])
    """
    return _scib("kmeans_ari", _Input(points, linear=True, labels=labels), rng)


@one_call()
def bras(points: Any, batches: Any, labels: Any) -> float:
    """Return BRAS: 1 minus the size of the batch silhouette within labels, by cosine distance. Higher is better.

    Examples
    --------
    >>> ve.metrics.bras(latent, adata.obs["batch"], adata.obs["cell_type"])
    """
    return _scib("bras", _Input(points, linear=True, batches=batches, labels=labels))


@one_call()
def kbet_per_label(points: Any, batches: Any, labels: Any) -> float:
    """Return scIB's kBET: the share of cells that pass within each label, averaged over labels. Higher is better.

    Examples
    --------
    >>> ve.metrics.kbet_per_label(latent, adata.obs["batch"], adata.obs["cell_type"])
    """
    return _scib("kbet_per_label", _Input(points, batches=batches, labels=labels))


@one_call()
def graph_connectivity(points: Any, labels: Any) -> float:
    """Return the share of a label's cells in its largest connected part, averaged over labels. Higher is better.

    Examples
    --------
    >>> ve.metrics.graph_connectivity(latent, adata.obs["cell_type"])
    """
    return _scib("graph_connectivity", _Input(points, labels=labels))


@one_call()
def pcr_comparison(points: Any, batches: Any, *, unintegrated: Any) -> float:
    """Return how much of the batches' share of the variance in `unintegrated` is gone. Higher is better.

    Examples
    --------
    >>> ve.metrics.pcr_comparison(latent, adata.obs["batch"], unintegrated=adata.obsm["X_pca"])
    """
    return _scib("pcr_comparison", _Input(points, linear=True, batches=batches, unintegrated=unintegrated))


@one_call()
def scib(points: Any, batches: Any, labels: Any, *, unintegrated: Any, rng: Seed = 0) -> pd.Series:
    """Return the ten scIB metrics and the three aggregates by name, from one neighbour search. Higher is better.

    Examples
    --------
    >>> ve.metrics.scib(latent, adata.obs["batch"], adata.obs["cell_type"], unintegrated=adata.obsm["X_pca"])
    """
    given = _Input(points, batches=batches, labels=labels, unintegrated=unintegrated)
    result = Result("scib", notes=given.notes)
    scib_scores(Suite(given.cells, np.random.default_rng(rng), given.unintegrated, given.notes), result)
    for note in dict.fromkeys(result.notes.values()):
        warnings.warn(note, stacklevel=3)
    return result.scores[[*BIO, *BATCH, "bio_conservation", "batch_correction", "total"]]


class _Input:
    """Checked arrays, as screened cells in an order that does not follow the given one.

    Unless the work on them is `linear`, too many cells are refused before any is read.
    """

    def __init__(self, points: Any, *, linear: bool = False, **given: Any) -> None:
        if not linear and (shape := np.shape(points)):
            scored_size(shape[0], "all")
        points = _table(points, "points")
        n = len(points)
        order = np.random.default_rng(0).permutation(n)
        order = order[standard_order(points[order])]
        batches = _column(given["batches"], "batches", n) if "batches" in given else encode(np.zeros(n, int))
        labels = _column(given["labels"], "labels", n) if "labels" in given else unlabelled(n)
        keep, self.notes = filter_cells(points[order], batches.take(order), labels.take(order), "labels" in given)
        rows = order[keep]
        points = points[rows]
        search = functools.partial(nearest, points)
        self.cells = EmbeddedCells(points, batches.take(rows), labels.take(rows), search, why_collapsed(points))
        self.unintegrated: np.ndarray | str = ""
        if "unintegrated" in given:
            self.unintegrated = _table(given["unintegrated"], "unintegrated points", n)[rows]

    def score(self, compute: Callable[[], float]) -> float:
        """Compute one score, and warn the caller of the public function."""
        try:
            value = float(compute())
        except Undefined as reason:
            value, self.notes["undefined"] = math.nan, str(reason)
        for note in self.notes.values():
            warnings.warn(note, stacklevel=5)
        return value


def _mixing(name: str, given: _Input, k: int = 100, alpha: float = 0.01) -> float:
    check_settings(k, alpha)
    measures = Mixing(given.cells, k, alpha, np.empty((0, len(given.cells))), given.notes)
    return given.score(lambda: getattr(measures, name)().overall.value)


def _scib(name: str, given: _Input, rng: Seed = 0) -> float:
    suite = Suite(given.cells, np.random.default_rng(rng), given.unintegrated, given.notes)
    return given.score(lambda: getattr(suite, name)().value)


def _table(values: Any, what: str, n_cells: int | None = None) -> np.ndarray:
    values = values.toarray() if sparse.issparse(values) else np.asarray(values)
    values = values[:, None] if values.ndim == 1 else values
    if values.ndim != 2 or not values.size or values.dtype.kind not in "biuf":
        raise ValueError(f"The {what} must be numbers, cells × dimensions, not {values.dtype} of shape {values.shape}.")
    if n_cells not in (None, len(values)):
        raise ValueError(f"There are {len(values):,} {what} for {n_cells:,} cells. Pass the same cells in both.")
    if broken := int(np.sum(~np.isfinite(values).all(axis=1))):
        raise ValueError(f"There are NaN or infinite values in {broken:,} of the {what}. Remove those cells.")
    return values.astype(np.result_type(values.dtype, np.float32), copy=False)


def _column(values: Any, what: str, n_cells: int) -> Labels:
    found = encode(values, what, cell_types=what == "labels")
    if len(found.codes) != n_cells:
        raise ValueError(f"There are {len(found.codes):,} {what} for {n_cells:,} cells. Pass one per cell.")
    return found
