"""Agreement of predicted with observed values, feature by feature, gathered over blocks of cells."""

import numpy as np

from vae_eval._compiling import compiled
from vae_eval.metrics.stats import intervals
from vae_eval.results import Estimate

_FOLDS = 10
_CONSTANT = 1e-6  # of a feature's size: a standard deviation that rounding alone can make


class Agreement:
    """Running sums from which MSE and Pearson's r follow, with intervals over cells."""

    def __init__(self, n_features: int) -> None:
        self._sums = np.zeros((_FOLDS, 7, n_features))
        self._origin = np.zeros((2, n_features))
        self._errors: list[np.ndarray] = []

    def add(self, observed: np.ndarray, predicted: np.ndarray, positions: np.ndarray) -> None:
        """Take in dense cells × features, where an observed NaN counts nowhere.

        `positions` numbers the cells in a random order, for the intervals.
        """
        if not self._errors:
            self._origin[:] = np.nan_to_num([observed[0], predicted[0]])
        observed, predicted = (np.require(block, np.float32, ["C", "W"]) for block in (observed, predicted))
        self._errors.append(_accumulate(observed, predicted, self._origin, positions % _FOLDS, self._sums))

    @property
    def cell_errors(self) -> np.ndarray:
        """Each cell's squared error over the mean number of values in a cell, in the order in which the cells came."""
        errors = np.concatenate(self._errors)
        return errors * len(errors) / self._sums[:, 6].sum()

    @property
    def mse(self) -> np.ndarray:
        """Each feature's mean squared error."""
        errors, n = self._sums[:, 5:].sum(axis=0)
        return errors / np.where(n > 0, n, np.nan)

    @property
    def pearson(self) -> np.ndarray:
        """Each feature's correlation across cells: NaN where either side is constant."""
        return self._correlate(self._sums.sum(axis=0))[0]

    def mean_pearson(self) -> Estimate:
        """Average r over the features whose observed values vary. A constant prediction of one counts as 0."""
        sums = self._sums.sum(axis=0)
        whole, varies = self._correlate(sums)
        if not varies.any():
            return Estimate(np.nan)
        remainders = [self._correlate(sums - part) for part in self._sums]
        left_out = [np.nan_to_num(r[kept]).mean() for r, kept in remainders if kept.any()]
        return intervals.of_jackknife(np.nan_to_num(whole[varies]).mean(), np.array(left_out))

    def _correlate(self, sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        n = np.maximum(sums[6], 1)
        means, squares, product = sums[:2] / n, sums[2:4] / n, sums[4] / n
        variances = squares - means**2
        varies = variances > _CONSTANT**2 * ((means + self._origin) ** 2 + squares)
        r = (product - means[0] * means[1]) / np.sqrt(np.where(varies, variances, np.nan).prod(axis=0))
        return np.clip(r, -1, 1), varies[0]


def profile_agreement(observed: np.ndarray, predicted: np.ndarray) -> float:
    """Correlate two tables of groups × features, once each feature's mean over the groups is taken off.

    Without that step, any prediction that knows which features are abundant would score near 1.
    A prediction that is the same for all groups scores 0. Where an observed value is NaN, neither table counts.
    """
    measured = ~np.isnan(observed)
    observed, predicted = (np.where(measured, table, 0) for table in (observed, predicted))
    n_groups = np.maximum(measured.sum(axis=0), 1)
    a, b = ((table - table.sum(axis=0) / n_groups) * measured for table in (observed, predicted))
    lengths = np.linalg.norm(a), np.linalg.norm(b)
    if lengths[0] <= _CONSTANT * np.linalg.norm(observed):
        return np.nan
    return float(np.vdot(a, b) / np.prod(lengths)) if lengths[1] > _CONSTANT * np.linalg.norm(predicted) else 0.0


@compiled(fastmath={"reassoc", "contract"})
def _accumulate(
    observed: np.ndarray, predicted: np.ndarray, origin: np.ndarray, folds: np.ndarray, sums: np.ndarray
) -> np.ndarray:
    """Add each cell's moments about `origin` to its fold's sums, and return the cells' summed squared errors."""
    n_cells, n_features = observed.shape
    errors = np.empty(n_cells)
    for cell in range(n_cells):
        fold = folds[cell]
        total = 0.0
        for j in range(n_features):
            if np.isnan(observed[cell, j]):
                continue
            y, p = observed[cell, j] - origin[0, j], predicted[cell, j] - origin[1, j]
            error = (np.float64(observed[cell, j]) - predicted[cell, j]) ** 2
            sums[fold, 0, j] += y
            sums[fold, 1, j] += p
            sums[fold, 2, j] += y * y
            sums[fold, 3, j] += p * p
            sums[fold, 4, j] += y * p
            sums[fold, 5, j] += error
            sums[fold, 6, j] += 1
            total += error
        errors[cell] = total
    return errors
