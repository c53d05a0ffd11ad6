"""Find predicted profiles that were made from the held-out cells."""

import numpy as np
from scipy.special import chdtr

from vae_eval.evaluate.perturbation.inputs.screen import Effects, Screen
from vae_eval.metrics.perturbation.blockwise import by_rows
from vae_eval.metrics.perturbation.shifts import dots, squares

_CALM_SHARE = 0.8
_TOO_CLOSE = 0.75  # of the truth's sampling variance
_COPY_LEVEL = 1e-4
_EXACT = 1e-4  # of the sum of squares, where the noise is not known
_FEWEST_GENES = 10


def copied_profiles(
    screen: Screen, effects: Effects | None, rows: np.ndarray, predicted: np.ndarray, baseline: np.ndarray
) -> np.ndarray:
    """Mark the conditions whose `predicted` shifts know the sampling noise of the held-out cells.

    Regressed on an honest prediction and the `baseline`, a true shift leaves at least its own noise. The test takes the
    genes with the smaller predicted shifts, where noise stands out most, and so also finds a copy that was scaled,
    blurred, mixed with the baseline or made from some of the cells. Without cells it finds exact copies alone.
    """
    n_genes = predicted.shape[1]
    if n_genes < _FEWEST_GENES:
        return np.zeros(len(rows), bool)

    def block(some: slice) -> np.ndarray:
        genes = screen.scored[rows[some]]
        if effects is not None:
            sizes = np.abs(predicted[some])
            genes = genes & (sizes <= np.sort(sizes, axis=1)[:, int(_CALM_SHARE * n_genes), None])
        true, first, second = (table * genes for table in (screen.true[rows[some]], baseline[some], predicted[some]))
        true, second = _residuals(true, first), _residuals(second, first)
        noise = screen.gene_noise(rows[some])[0] * genes
        return np.column_stack([squares(_residuals(true, second)), squares(true), noise.sum(axis=1), squares(noise)])

    left, of_baseline, noise, squared_noise = by_rows(block, *predicted.shape).T
    if effects is None:
        return (left < _EXACT * of_baseline) & (of_baseline > _EXACT * squares(screen.true[rows]))
    # Half the degrees of freedom, as the noise and its correlations are estimates too.
    freedom = np.minimum(effects.freedom[rows], noise**2 / np.maximum(squared_noise, 1e-30)) / 2
    ratios = left / np.where(noise > 0, noise, np.nan)
    close = ratios < _TOO_CLOSE
    together = np.nansum(ratios * freedom)
    if together < _TOO_CLOSE * freedom.sum() and chdtr(freedom.sum(), together) < _COPY_LEVEL:
        return close
    return close & (chdtr(freedom, ratios * freedom) < _COPY_LEVEL / len(rows))


def _residuals(values: np.ndarray, regressors: np.ndarray) -> np.ndarray:
    """Take from each row its projection on the same row of `regressors`."""
    slopes = dots(values, regressors) / np.maximum(squares(regressors), 1e-12 * squares(values) + 1e-30)
    return values - slopes[:, None].astype(np.float32) * regressors
