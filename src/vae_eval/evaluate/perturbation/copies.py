"""Find predicted profiles that were made from the held-out cells."""

import numpy as np
from scipy.special import chdtr

from vae_eval.data.storage.matrix import dense
from vae_eval.evaluate.perturbation.inputs.screen import Effects, Screen
from vae_eval.evaluate.perturbation.scores import Side
from vae_eval.kernels.group_sums import PROFILE_TOTAL
from vae_eval.metrics.perturbation.blockwise import by_rows
from vae_eval.metrics.perturbation.shifts import dots, squares

_CALM_SHARE = 0.8
_TOO_CLOSE = 0.75  # of the truth's sampling variance
_TOO_CLOSE_OVERALL = 0.5  # less, as the noise of responding genes is correlated
_COPY_LEVEL = 1e-4
_EXACT = 1e-4  # of the noise or, where that is not known, of the sum of squares
_FEWEST_GENES, _LARGEST_GENES = 10, 20
_WITHIN_THE_CELLS = 0.2  # of the squared distance that a perfect prediction would keep
_SPARE_GENES = 60
_CONTROLS_PER_CELL = 5  # with more, the noise of the controls hides no copy
_MOST_CELLS = 1000


def copied_profiles(screen: Screen, effects: Effects | None, model: Side, best: Side) -> np.ndarray:
    """Mark the conditions whose predicted shifts know the sampling noise of the held-out cells.

    An honest prediction stays at least that noise away from the true shift. This is tested in all genes; in the largest
    predicted shifts, which may be all that was copied; and in the smaller ones, where noise stands out most, after a
    regression on the prediction and the `best` baseline, which finds a copy that was scaled or mixed with the latter.
    The closest prediction must also not be a mean of some of the cells. Without cells only exact copies are found.
    """
    rows, n_genes = model.rows, model.shifts.shape[1]
    if n_genes < _FEWEST_GENES:
        return np.zeros(len(rows), bool)

    def block(some: slice) -> np.ndarray:
        true, predicted, calm = screen.true[rows[some]], model.shifts[some], screen.scored[rows[some]]
        noise, sizes = screen.gene_noise(rows[some])[0], np.abs(predicted)
        errors, ranked = (true - predicted) ** 2 * calm, np.sort(sizes, axis=1)
        equal = (sizes > ranked[:, -min(_LARGEST_GENES + 1, n_genes), None]) & (errors < _EXACT * noise)
        overall = [errors.sum(axis=1), noise.sum(axis=1), squares(noise)]
        if effects is not None:
            calm = calm & (sizes <= ranked[:, int(_CALM_SHARE * n_genes), None])
        baseline, noise = best.shifts[some] * calm, noise * calm
        true, predicted = _residuals(true * calm, baseline), _residuals(predicted * calm, baseline)
        in_calm = [squares(_residuals(true, predicted)), noise.sum(axis=1), squares(noise)]
        return np.column_stack([equal.sum(axis=1), squares(true), *overall, *in_calm])

    n_equal, of_baseline, *sums = by_rows(block, *model.shifts.shape).T
    overall, in_calm = sums[:3], sums[3:]
    if effects is None:
        return (in_calm[0] < _EXACT * of_baseline) & (of_baseline > _EXACT * squares(screen.true[rows]))
    copied = _within_noise(overall, effects.freedom[rows], _TOO_CLOSE_OVERALL) | (n_equal >= _FEWEST_GENES)
    copied |= _within_noise(in_calm, effects.freedom[rows], _TOO_CLOSE)
    if not copied.any():
        assert screen.bulks is not None
        too_many = screen.bulks.sizes[rows] > min(_MOST_CELLS, n_genes - _SPARE_GENES)
        closest = np.lexsort((overall[0] / np.maximum(overall[1], 1e-30), too_many))[0]
        copied[closest] = _is_mean_of_some_cells(screen, model, best, closest)
    return copied


def _within_noise(sums: list[np.ndarray], most_freedom: np.ndarray, share: float) -> np.ndarray:
    """Mark errors that are below this share of the noise, and significantly below the noise, alone or all together.

    The `sums` over genes are those of the squared errors, of the sampling variances, and of the squares of these.
    """
    errors, noise, squared_noise = sums
    # Half the degrees of freedom, as the noise and its correlations are estimates too.
    freedom = np.minimum(most_freedom, noise**2 / np.maximum(squared_noise, 1e-30)) / 2
    ratios = errors / np.where(noise > 0, noise, np.nan)
    together = np.nansum(ratios * freedom)
    if together < share * freedom.sum() and chdtr(freedom.sum(), together) < _COPY_LEVEL:
        return ratios < share
    return (ratios < share) & (chdtr(freedom, ratios * freedom) < _COPY_LEVEL / len(ratios))


def _is_mean_of_some_cells(screen: Screen, model: Side, best: Side, place: int) -> bool:
    """Test one prediction, if its condition has clearly fewer cells than there are genes.

    The mean of half the cells is as far from the mean of all as the true profile is, so no distance gives it away. But
    it is a weighted mean of the cells, and among many genes no honest prediction comes close to one.
    """
    bulks, order, row = screen.bulks, screen.order, model.rows[place]
    assert bulks is not None and order is not None
    group, control = screen.design.conditions.groups[row], screen.design.control_rows[row]
    # Genes are chosen and weighted by the controls alone: a choice by the held-out cells would know their noise.
    variances = bulks.variances[control] * screen.scored[row]
    genes = np.argsort(-variances, kind="stable")[: np.count_nonzero(variances > 0)]
    real, controls = order.of_group(row), order.of_group(control)
    if (room := min(_MOST_CELLS, len(genes) - _SPARE_GENES) - len(real)) < 0:
        return False
    cells = np.append(real, controls) if len(controls) <= min(_CONTROLS_PER_CELL * len(real), room) else real
    genes, start = genes[: 2 * (len(cells) + _SPARE_GENES)], screen.control_profiles[group]
    origin = start if model.origins is None else model.origins[group]
    means = np.array([origin + model.shifts[place], start + best.shifts[place], start], float)
    values = np.vstack([dense(bulks.cells.read_log(cells)[:, genes]), means[:, genes]])
    if not bulks.scaling.mean_of_logs:
        values = np.expm1(np.minimum(values, np.log1p(PROFILE_TOTAL)))
    return _distance_from_means(values / np.sqrt(variances[genes]), len(real)) < _WITHIN_THE_CELLS


def _distance_from_means(rows: np.ndarray, n_cells: int) -> float:
    """Return how close a weighted mean of the first rows, which are cells, comes to a combination of the others.

    The squared distance is relative to that which independent noise in each cell would leave. It is about 1 if the
    others hold the cells' expected value, more if they do not, and 1 / m if they hold the mean of m of the cells.
    """
    products = rows @ rows.T
    products[np.diag_indices(len(rows))] += 1e-8 * products.diagonal().mean() + 1e-30
    # This block of the inverse belongs to the cells' residuals from a regression on the others.
    precision = np.linalg.inv(products)[:n_cells, :n_cells]
    return precision.trace() / precision.sum()


def _residuals(values: np.ndarray, regressors: np.ndarray) -> np.ndarray:
    """Take from each row its projection on the same row of `regressors`."""
    slopes = dots(values, regressors) / np.maximum(squares(regressors), 1e-12 * squares(values) + 1e-30)
    return values - slopes[:, None].astype(np.float32) * regressors
