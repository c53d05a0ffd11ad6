"""The scIB scores as functions of arrays.

None is sampled, so those that compare all pairs of cells refuse more than two million.
"""

import warnings

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from vae_eval._call import one_call
from vae_eval.metrics.integration.arguments import Input, documented
from vae_eval.metrics.integration.scib import BATCH, BIO, Suite, scib_scores
from vae_eval.results import Result

Seed = int | np.random.Generator | None


@one_call()
@documented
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
    return _scib("ilisi", Input(points, batches=batches))


@one_call()
@documented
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
    return _scib("clisi", Input(points, labels=labels))


@one_call()
@documented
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
    return _scib("silhouette_label", Input(points, labels=labels))


@one_call()
@documented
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
    return _scib("isolated_labels", Input(points, batches=batches, labels=labels))


@one_call()
@documented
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
    return _scib("kmeans_nmi", Input(points, linear=True, labels=labels), rng)


@one_call()
@documented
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
    return _scib("kmeans_ari", Input(points, linear=True, labels=labels), rng)


@one_call()
@documented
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
    return _scib("bras", Input(points, linear=True, batches=batches, labels=labels))


@one_call()
@documented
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
    return _scib("kbet_per_label", Input(points, batches=batches, labels=labels))


@one_call()
@documented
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
    return _scib("graph_connectivity", Input(points, labels=labels))


@one_call()
@documented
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
    return _scib("pcr_comparison", Input(points, linear=True, batches=batches, unintegrated=unintegrated))


@one_call()
@documented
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
    given = Input(points, batches=batches, labels=labels, unintegrated=unintegrated)
    result = Result("scib", notes=given.notes)
    scib_scores(Suite(given.cells, np.random.default_rng(rng), given.unintegrated, given.notes), result)
    for note in dict.fromkeys(result.notes.values()):
        warnings.warn(note, stacklevel=3)
    return result.scores[[*BIO, *BATCH, "bio_conservation", "batch_correction", "total"]]


def _scib(name: str, given: Input, rng: Seed = 0) -> float:
    suite = Suite(given.cells, np.random.default_rng(rng), given.unintegrated, given.notes)
    return given.score(lambda: getattr(suite, name)().value)
