"""The mixing scores as functions of arrays. None is sampled, so they refuse more than two million cells."""

import numpy as np
from numpy.typing import ArrayLike

from vae_eval._call import one_call
from vae_eval.metrics.integration.arguments import Input, documented
from vae_eval.metrics.integration.mixing import Mixing, check_settings


@one_call()
@documented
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
    return _mixing("kbet_rejection", Input(points, batches=batches), k, alpha)


@one_call()
@documented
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
    return _mixing("local_silhouette", Input(points, batches=batches), k)


@one_call()
@documented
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
    return _mixing("mean_kbet_rejection", Input(points, batches=batches, labels=labels), k, alpha)


@one_call()
@documented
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
    return _mixing("mean_local_silhouette", Input(points, batches=batches, labels=labels), k)


@one_call()
@documented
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
    return _mixing("within_label_mixing", Input(points, batches=batches, labels=labels))


@one_call()
@documented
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
    return _mixing("label_conservation", Input(points, labels=labels))


def _mixing(name: str, given: Input, k: int = 100, alpha: float = 0.01) -> float:
    check_settings(k, alpha)
    measures = Mixing(given.cells, k, alpha, np.empty((0, len(given.cells))), given.notes)
    return given.score(lambda: getattr(measures, name)().overall.value)
