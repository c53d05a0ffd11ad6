"""The mixing and scIB scores as functions of arrays.

No score is sampled, so those that compare all pairs of cells refuse more than two million.
"""

import functools
import math
import warnings
from collections.abc import Callable

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse

from vae_eval._call import one_call
from vae_eval._docs import doc_params
from vae_eval.data.labels import Labels, encode
from vae_eval.data.storage.matrix import Block
from vae_eval.kernels.distances import standard_order
from vae_eval.kernels.neighbors import nearest
from vae_eval.metrics.integration.cells import EmbeddedCells, Undefined, filter_cells, unlabelled, why_collapsed
from vae_eval.metrics.integration.mixing import Mixing, check_settings
from vae_eval.metrics.integration.scib import BATCH, BIO, Suite, scib_scores
from vae_eval.metrics.stats.sampling import scored_size
from vae_eval.results import Result

Seed = int | np.random.Generator | None

_documented = doc_params(
    points="points\n    The embedding: cells × dimensions.",
    batches="batches\n    One batch per cell. Cells without one are left out.",
    labels='labels\n    One cell type per cell. Cells with none, or a placeholder such as "unknown", are left out.',
    unintegrated="unintegrated\n    The same cells before integration, such as their principal components.",
    k="k\n    The number of neighbours.",
    alpha="alpha\n    The significance level of each cell's test.",
    rng="rng\n    The seed or generator for k-means.",
    undefined="NaN if it is undefined, with a warning that says why.",
    kbet="""
        Büttner et al. (2019). A test metric for assessing single-cell RNA-seq batch correction. Nature Methods 16,
        43–49.
    """,
    comp="""
        Foster et al. (2022). Contrastive mixture of posteriors for counterfactual inference, data integration and
        fairness. ICML. arXiv:2106.08161.
    """,
    lisi="""
        Korsunsky et al. (2019). Fast, sensitive and accurate integration of single-cell data with Harmony. Nature
        Methods 16, 1289–1296.
    """,
    scib="""
        Luecken et al. (2022). Benchmarking atlas-level data integration in single-cell genomics. Nature Methods 19,
        41–50.
    """,
    example="""
        Two cell types that lie apart, in two batches that differ a little:

        >>> labels, batches = np.repeat([0, 1], 200), np.tile([0, 1], 200)
        >>> points = np.random.default_rng(0).normal(size=(400, 5)) + (3 * labels + 0.5 * batches)[:, None]
    """,
)


@one_call()
@_documented
def kbet_rejection(points: ArrayLike, batches: ArrayLike, *, k: int = 100, alpha: float = 0.01) -> float:
    """Compute the share of cells whose neighbours fail kBET's chi-square test against the overall batch shares.

    Parameters
    ----------
    {points}
    {batches}
    {k}
    {alpha}

    Returns
    -------
    A share from 0 to 1, and lower is better. {undefined}

    References
    ----------
    {kbet}

    Examples
    --------
    {example}
    >>> round(ve.metrics.kbet_rejection(points, batches), 2)
    0.16
    """
    return _mixing("kbet_rejection", _Input(points, batches=batches), k, alpha)


@one_call()
@_documented
def local_silhouette(points: ArrayLike, batches: ArrayLike, *, k: int = 100) -> float:
    """Compute the mean silhouette of the batches among each cell's nearest neighbours.

    Parameters
    ----------
    {points}
    {batches}
    {k}

    Returns
    -------
    A score from −1 to 1: near 0 for mixed batches, and 1 for separate ones. {undefined}

    References
    ----------
    {comp}

    Examples
    --------
    {example}
    >>> round(ve.metrics.local_silhouette(points, batches), 2)
    0.02
    """
    return _mixing("local_silhouette", _Input(points, batches=batches), k)


@one_call()
@_documented
def mean_kbet_rejection(
    points: ArrayLike, batches: ArrayLike, labels: ArrayLike, *, k: int = 100, alpha: float = 0.01
) -> float:
    """Compute m-kBET: :func:`kbet_rejection` within each label, averaged over labels.

    Parameters
    ----------
    {points}
    {batches}
    {labels}
    {k}
    {alpha}

    Returns
    -------
    A share from 0 to 1, and lower is better. {undefined}

    References
    ----------
    {comp}

    Examples
    --------
    {example}
    >>> round(ve.metrics.mean_kbet_rejection(points, batches, labels), 2)
    0.19
    """
    return _mixing("mean_kbet_rejection", _Input(points, batches=batches, labels=labels), k, alpha)


@one_call()
@_documented
def mean_local_silhouette(points: ArrayLike, batches: ArrayLike, labels: ArrayLike, *, k: int = 100) -> float:
    """Compute :func:`local_silhouette` within each label, averaged over labels.

    Parameters
    ----------
    {points}
    {batches}
    {labels}
    {k}

    Returns
    -------
    A score from −1 to 1, and nearer 0 is better. {undefined}

    References
    ----------
    {comp}

    Examples
    --------
    {example}
    >>> round(ve.metrics.mean_local_silhouette(points, batches, labels), 2)
    0.02
    """
    return _mixing("mean_local_silhouette", _Input(points, batches=batches, labels=labels), k)


@one_call()
@_documented
def within_label_mixing(points: ArrayLike, batches: ArrayLike, labels: ArrayLike) -> float:
    """Count other batches among each cell's 10 nearest cells of its label, relative to perfect mixing.

    Parameters
    ----------
    {points}
    {batches}
    {labels}

    Returns
    -------
    A score from 0 for separate batches to about 1 for perfect mixing. {undefined}

    References
    ----------
    This package's score, a ratio of observed to expected neighbours like those that kBET tests:
    {kbet}

    Examples
    --------
    {example}
    >>> round(ve.metrics.within_label_mixing(points, batches, labels), 2)
    0.82
    """
    return _mixing("within_label_mixing", _Input(points, batches=batches, labels=labels))


@one_call()
@_documented
def label_conservation(points: ArrayLike, labels: ArrayLike) -> float:
    """Compute the share of each cell's 10 nearest neighbours that have its label, averaged over labels.

    Parameters
    ----------
    {points}
    {labels}

    Returns
    -------
    A score that is 0 by chance and 1 at best. {undefined}

    References
    ----------
    This package's score, in the family of label conservation metrics in:
    {scib}

    Examples
    --------
    {example}
    >>> round(ve.metrics.label_conservation(points, labels), 2)
    0.99
    """
    return _mixing("label_conservation", _Input(points, labels=labels))


@one_call()
@_documented
def ilisi(points: ArrayLike, batches: ArrayLike) -> float:
    """Compute scIB's iLISI: the median effective number of batches around a cell, rescaled.

    Parameters
    ----------
    {points}
    {batches}

    Returns
    -------
    A score from 0 for one batch to 1 for all. {undefined}

    References
    ----------
    {lisi}

    Examples
    --------
    {example}
    >>> round(ve.metrics.ilisi(points, batches), 2)
    0.84
    """
    return _scib("ilisi", _Input(points, batches=batches))


@one_call()
@_documented
def clisi(points: ArrayLike, labels: ArrayLike) -> float:
    """Compute scIB's cLISI: the median effective number of labels around a cell, rescaled.

    Parameters
    ----------
    {points}
    {labels}

    Returns
    -------
    A score from 0 for all labels to 1 for one. {undefined}

    References
    ----------
    {lisi}

    Examples
    --------
    {example}
    >>> round(ve.metrics.clisi(points, labels), 2)
    1.0
    """
    return _scib("clisi", _Input(points, labels=labels))


@one_call()
@_documented
def silhouette_label(points: ArrayLike, labels: ArrayLike) -> float:
    """Compute the mean silhouette of the labels over all cells, rescaled.

    Parameters
    ----------
    {points}
    {labels}

    Returns
    -------
    A score from 0 to 1, and higher is better. {undefined}

    References
    ----------
    {scib}

    Examples
    --------
    {example}
    >>> round(ve.metrics.silhouette_label(points, labels), 2)
    0.79
    """
    return _scib("silhouette_label", _Input(points, labels=labels))


@one_call()
@_documented
def isolated_labels(points: ArrayLike, batches: ArrayLike, labels: ArrayLike) -> float:
    """Compute the rescaled mean silhouette of the labels that lie in the fewest batches.

    Parameters
    ----------
    {points}
    {batches}
    {labels}

    Returns
    -------
    A score from 0 to 1, and higher is better. {undefined}

    References
    ----------
    {scib}

    Examples
    --------
    {example}
    >>> round(ve.metrics.isolated_labels(points, batches, labels), 2)
    0.79
    """
    return _scib("isolated_labels", _Input(points, batches=batches, labels=labels))


@one_call()
@_documented
def kmeans_nmi(points: ArrayLike, labels: ArrayLike, *, rng: Seed = 0) -> float:
    """Compute the normalised mutual information of the labels and as many k-means clusters.

    Parameters
    ----------
    {points}
    {labels}
    {rng}

    Returns
    -------
    A score from 0 to 1, and higher is better. {undefined}

    References
    ----------
    {scib}

    Examples
    --------
    {example}
    >>> round(ve.metrics.kmeans_nmi(points, labels), 2)
    0.98
    """
    return _scib("kmeans_nmi", _Input(points, linear=True, labels=labels), rng)


@one_call()
@_documented
def kmeans_ari(points: ArrayLike, labels: ArrayLike, *, rng: Seed = 0) -> float:
    """Compute the adjusted Rand index of the labels and as many k-means clusters.

    Parameters
    ----------
    {points}
    {labels}
    {rng}

    Returns
    -------
    A score that is 0 by chance and 1 at best. {undefined}

    References
    ----------
    {scib}

    Examples
    --------
    {example}
    >>> round(ve.metrics.kmeans_ari(points, labels), 2)
    0.99
    """
    return _scib("kmeans_ari", _Input(points, linear=True, labels=labels), rng)


@one_call()
@_documented
def bras(points: ArrayLike, batches: ArrayLike, labels: ArrayLike) -> float:
    """Compute BRAS: 1 minus the absolute cosine silhouette of the batches within labels, averaged over labels.

    Parameters
    ----------
    {points}
    {batches}
    {labels}

    Returns
    -------
    A score from 0 to 1, and higher is better. {undefined}

    References
    ----------
    Rautenstrauch and Ohler (2025). Shortcomings of silhouette in single-cell integration benchmarking. Nature
    Biotechnology. doi:10.1038/s41587-025-02743-4.

    Examples
    --------
    {example}
    >>> round(ve.metrics.bras(points, batches, labels), 2)
    0.85
    """
    return _scib("bras", _Input(points, linear=True, batches=batches, labels=labels))


@one_call()
@_documented
def kbet_per_label(points: ArrayLike, batches: ArrayLike, labels: ArrayLike) -> float:
    """Compute scIB's kBET: the share of cells that pass the test within each label, averaged over labels.

    Parameters
    ----------
    {points}
    {batches}
    {labels}

    Returns
    -------
    A share from 0 to 1, and higher is better. {undefined}

    References
    ----------
    {scib}

    Examples
    --------
    {example}
    >>> round(ve.metrics.kbet_per_label(points, batches, labels), 2)
    0.59
    """
    return _scib("kbet_per_label", _Input(points, batches=batches, labels=labels))


@one_call()
@_documented
def graph_connectivity(points: ArrayLike, labels: ArrayLike) -> float:
    """Compute the share of a label's cells in its largest connected component, averaged over labels.

    Parameters
    ----------
    {points}
    {labels}

    Returns
    -------
    A share from 0 to 1, and higher is better. {undefined}

    References
    ----------
    {scib}

    Examples
    --------
    {example}
    >>> round(ve.metrics.graph_connectivity(points, labels), 2)
    1.0
    """
    return _scib("graph_connectivity", _Input(points, labels=labels))


@one_call()
@_documented
def pcr_comparison(points: ArrayLike, batches: ArrayLike, *, unintegrated: ArrayLike) -> float:
    """Compute how much of the batches' share of the variance was removed by integration.

    Parameters
    ----------
    {points}
    {batches}
    {unintegrated}

    Returns
    -------
    A score from 0 to 1, and higher is better. {undefined}

    References
    ----------
    {scib}

    Examples
    --------
    {example}
    >>> round(ve.metrics.pcr_comparison(points, batches, unintegrated=points + batches[:, None]), 2)
    0.87
    """
    return _scib("pcr_comparison", _Input(points, linear=True, batches=batches, unintegrated=unintegrated))


@one_call()
@_documented
def scib(
    points: ArrayLike, batches: ArrayLike, labels: ArrayLike, *, unintegrated: ArrayLike, rng: Seed = 0
) -> pd.Series:
    """Compute the ten scIB metrics and their three aggregates, from one neighbour search.

    Parameters
    ----------
    {points}
    {batches}
    {labels}
    {unintegrated}
    {rng}

    Returns
    -------
    The scores by name, and higher is better. Each is {undefined}

    References
    ----------
    {scib}

    Examples
    --------
    {example}
    >>> scores = ve.metrics.scib(points, batches, labels, unintegrated=points + batches[:, None])
    >>> scores[["bio_conservation", "batch_correction"]].round(1).tolist()
    [0.9, 0.8]
    """
    given = _Input(points, batches=batches, labels=labels, unintegrated=unintegrated)
    result = Result("scib", notes=given.notes)
    scib_scores(Suite(given.cells, np.random.default_rng(rng), given.unintegrated, given.notes), result)
    for note in dict.fromkeys(result.notes.values()):
        warnings.warn(note, stacklevel=3)
    return result.scores[[*BIO, *BATCH, "bio_conservation", "batch_correction", "total"]]


class _Input:
    """Checked arrays, as filtered cells in an order that does not depend on the given one.

    Unless the work on them is `linear`, too many cells are refused before any is read.
    """

    def __init__(self, points: ArrayLike, *, linear: bool = False, **given: ArrayLike) -> None:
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
        """Compute one score, and issue its notes as warnings at the public function's call site."""
        try:
            value = float(compute())
        except Undefined as reason:
            value = math.nan
            self.notes["undefined"] = str(reason)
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


def _table(values: Block, what: str, n_cells: int | None = None) -> np.ndarray:
    values = values.toarray() if sparse.issparse(values) else np.asarray(values)
    values = values[:, None] if values.ndim == 1 else values
    if values.ndim != 2 or not values.size or values.dtype.kind not in "biuf":
        raise ValueError(f"The {what} must be numbers, cells × dimensions, not {values.dtype} of shape {values.shape}.")
    if n_cells not in (None, len(values)):
        raise ValueError(f"There are {len(values):,} {what} for {n_cells:,} cells. Pass the same cells in both.")
    if n_invalid := int(np.sum(~np.isfinite(values).all(axis=1))):
        raise ValueError(f"There are NaN or infinite values in {n_invalid:,} of the {what}. Remove those cells.")
    return values.astype(np.result_type(values.dtype, np.float32), copy=False)


def _column(values: ArrayLike, what: str, n_cells: int) -> Labels:
    column = encode(values, what, cell_types=what == "labels")
    if len(column.codes) != n_cells:
        raise ValueError(f"There are {len(column.codes):,} {what} for {n_cells:,} cells. Pass one per cell.")
    return column
