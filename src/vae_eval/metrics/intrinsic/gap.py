"""Test whether cells that are called held out fit worse than training cells, as only unseen cells do."""

from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc, fdtrc

_WINSOR = 2.5  # robust standard deviations
_BEST_FITTED = 0.25
_SMALL = 0.25
_HETEROGENEOUS_P = 0.002
_ALIKE_P = 1e-4
_ALIKE_R2 = 0.05


class Gap(NamedTuple):
    """The extra loss per held-out cell, its standard error, and the largest share that could be training cells."""

    value: float
    error: float
    overlap: float


def generalisation_gaps(loss: np.ndarray, groups: np.ndarray, features: np.ndarray) -> list[Gap]:
    """Estimate how far each group's loss exceeds that of group 0, for cells of the same `features`.

    The regression's residuals are winsorised, since a few cells have extreme losses, and its errors are robust to
    unequal variances (White 1980).
    """
    n_groups = groups.max()
    design = np.column_stack([groups[:, None] == np.arange(1, n_groups + 1), _with_intercept(features)])
    solve = np.linalg.pinv(design, rcond=1e-8)
    clipped = loss
    for _ in range(2):
        fitted = design @ (solve @ clipped)
        reach = _WINSOR * 1.4826 * np.median(np.abs(clipped - fitted))
        clipped = fitted + np.clip(clipped - fitted, -reach, reach)
    coefficients = solve @ clipped
    residuals = (clipped - design @ coefficients) * np.sqrt(len(loss) / max(1, len(loss) - design.shape[1]))
    # Training cells among a group would fall into the training cells' best-fitted quarter as often as those do.
    adjusted = loss - design[:, n_groups:] @ coefficients[n_groups:]
    best = adjusted < np.quantile(adjusted[groups == 0], _BEST_FITTED)
    shares = np.bincount(groups, best) / np.maximum(1, np.bincount(groups)) / _BEST_FITTED
    errors = np.linalg.norm(solve[:n_groups] * residuals, axis=1)
    return [Gap(*map(float, gap)) for gap in zip(coefficients[:n_groups], errors, shares[1:].clip(max=1), strict=True)]


def vanishes_in_part(gaps: list[Gap]) -> bool:
    """Say whether the gaps differ beyond chance (Cochran's Q), and one of them is small and may well be zero."""
    values, errors, _ = np.array(gaps).T
    weights = 1 / np.maximum(errors, 1e-12) ** 2
    heterogeneity = weights @ (values - np.average(values, weights=weights)) ** 2
    absent = (values < _SMALL * values.max()) & (values < 2 * errors)
    return bool(absent.any() and chdtrc(len(gaps) - 1, heterogeneity) < _HETEROGENEOUS_P)


def are_exchangeable(held_out: np.ndarray, features: np.ndarray) -> bool:
    """Say whether the features fail to predict which cells are held out, as they do for a random split."""
    design = _with_intercept(features)
    coefficients, _, rank, _ = np.linalg.lstsq(design, held_out.astype(float), rcond=1e-8)
    unexplained = np.var(held_out - design @ coefficients) / np.var(held_out)
    used, left = rank - 1, len(held_out) - rank
    if not used or left < 1:
        return not used
    ratio = (1 - unexplained) / used / max(unexplained / left, 1e-300)
    return bool(fdtrc(used, left, ratio) > _ALIKE_P or 1 - unexplained * (len(held_out) - 1) / left < _ALIKE_R2)


def _with_intercept(features: np.ndarray) -> np.ndarray:
    spread = features.std(axis=0)
    scaled = (features - features.mean(axis=0))[:, spread > 0] / spread[spread > 0]
    return np.column_stack([np.ones(len(features)), scaled])
