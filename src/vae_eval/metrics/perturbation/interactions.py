"""How a double perturbation departs from its two singles."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from vae_eval._call import one_call
from vae_eval.kernels import threads
from vae_eval.kernels.interactions import distance_moments, theil_sen

FIT_COLUMNS = ("c1", "c2", "magnitude", "model_fit", "similarity", "equality", "dominance")

_PAIRS_PER_TASK = 16


@one_call()
def interaction_fit(first: ArrayLike, second: ArrayLike, double: ArrayLike, *, n_genes: int = 500) -> pd.DataFrame:
    """Fit Norman's model, double = c1 × first + c2 × second, to each row of three tables of shifts.

    An exactly additive pair has `magnitude` 1.41. A score is NaN where shifts are constant or singles proportional.

    Parameters
    ----------
    first, second, double
        The shifts of the two singles and of their double, pairs × genes.
    n_genes
        The Theil–Sen regression uses this many genes, those that move most in the singles.

    Returns
    -------
    A row per pair: `c1`, `c2`, `magnitude` (their norm), `model_fit` (Pearson of fitted and true), `similarity`
    (distance correlation of the singles with the double), `equality` (the smaller single's distance correlation
    with the double over the larger's) and `dominance` (`abs(log10(abs(c1 / c2)))`).

    References
    ----------
    Norman et al. (2019), Science 365:786.

    Examples
    --------
    >>> a, b = np.random.default_rng(0).normal(size=(2, 100))
    >>> ve.metrics.interaction_fit(a, b, a + 0.5 * b)[["c1", "c2"]].to_numpy().round(2)
    array([[1. , 0.5]])
    """
    tables = [np.atleast_2d(np.asarray(table, np.float32)) for table in (first, second, double)]
    if len({table.shape for table in tables}) > 1 or not all(np.isfinite(table).all() for table in tables):
        raise ValueError("The two singles and the double must be finite tables of one shape, pairs × genes.")

    def fit(pairs: slice) -> np.ndarray:
        strength = tables[0][pairs] ** 2 + tables[1][pairs] ** 2
        genes = np.argsort(-strength, axis=1)[:, :n_genes]
        return _fit(*(np.take_along_axis(table[pairs], genes, axis=1) for table in tables))

    parts = threads.run(fit, threads.spans(len(tables[0]), _PAIRS_PER_TASK))
    return pd.DataFrame(np.concatenate(parts), columns=FIT_COLUMNS)


def _fit(first: np.ndarray, second: np.ndarray, double: np.ndarray) -> np.ndarray:
    rows = list(zip(first, second, double, strict=True))
    c1, c2 = np.array([theil_sen(*row) for row in rows]).T
    means, products = (np.array(part) for part in zip(*(distance_moments(*row) for row in rows), strict=True))
    a, b, y = (table - table.mean(axis=1, keepdims=True, dtype=np.float64) for table in (first, second, double))
    mean_squares = 2 * np.column_stack(
        [(a**2).mean(axis=1), (b**2).mean(axis=1), (a**2 + b**2).mean(axis=1), (y**2).mean(axis=1)]
    )
    grand = means.mean(axis=2)
    covariances = products - 2 * (means * means[:, 3:]).mean(axis=2) + grand * grand[:, 3:]
    variances = mean_squares - 2 * (means**2).mean(axis=2) + grand**2
    fitted = c1[:, None] * a + c2[:, None] * b
    with np.errstate(divide="ignore", invalid="ignore"):
        dcor = np.sqrt(np.maximum(covariances, 0) / np.sqrt(variances * variances[:, 3:]))
        pearson = (fitted * y).sum(axis=1) / np.sqrt((fitted**2).sum(axis=1) * (y**2).sum(axis=1))
        equality = dcor[:, :2].min(axis=1) / dcor[:, :2].max(axis=1)
        scores = np.column_stack([c1, c2, np.hypot(c1, c2), pearson, dcor[:, 2], equality, abs(np.log10(abs(c1 / c2)))])
    return np.where(np.isfinite(scores), scores, np.nan)
