"""Baselines that denoise the training shifts: a low-rank approximation, and an additive regression."""

from dataclasses import dataclass

import numpy as np

from vae_eval.metrics.perturbation.shifts import squares
from vae_eval.metrics.perturbation.weights import Weights

FEWEST_CONDITIONS = 10

_MOST_COMPONENTS = 50
_EXACT_SIZE = 500
_LARGEST_SLOPE = 1.5
_PENALTY = 0.1


@dataclass(frozen=True)
class Components:
    """The leading left singular `vectors` of a table of shifts, and their squared singular `values`.

    What they leave over is taken for noise: `row_noise` per condition, and `noise_value` as a squared singular value.
    """

    vectors: np.ndarray
    values: np.ndarray
    row_noise: float
    noise_value: float

    @classmethod
    def of(cls, shifts: np.ndarray) -> Components:
        """Decompose conditions × genes, keeping at most half of the possible components."""
        n, n_genes = shifts.shape
        k = min(_MOST_COMPONENTS, n // 2, n_genes // 2)
        if n > _EXACT_SIZE:
            from sklearn.utils.extmath import randomized_svd

            _, singular, right = randomized_svd(shifts.T, k, n_iter=2, transpose=False, random_state=0)
            values, vectors = singular.astype(np.float64) ** 2, right.T
        else:
            values, vectors = (part[..., -k:] for part in np.linalg.eigh((shifts @ shifts.T).astype(np.float64)))
        variance = max(squares(shifts).sum() - values.sum(), 0) / ((n - k) * (n_genes - k))
        return cls(vectors.astype(np.float32), np.maximum(values, 0), variance * n_genes, variance * max(n, n_genes))

    @property
    def signal_shares(self) -> np.ndarray:
        """The share of each component that is not noise (its Wiener factor)."""
        return 1 - self.noise_value / np.maximum(self.values, max(self.noise_value, 1e-30))

    def slopes(self, rows: np.ndarray, predictors: Weights) -> np.ndarray:
        """Regress, in each component, these training conditions on what `predictors` make of the others."""
        predicted = predictors @ self.vectors
        slopes = (predicted * self.vectors[rows]).sum(axis=0) / np.maximum((predicted**2).sum(axis=0), 1e-12)
        return np.clip(slopes, 0, _LARGEST_SLOPE)

    def smooth(self, weights: Weights, factors: np.ndarray) -> Weights:
        """Keep only the components of these predictions, each times its factor."""
        return Weights(((weights @ self.vectors) * factors).astype(np.float32), np.ascontiguousarray(self.vectors.T))

    def project(self, predicted: np.ndarray, shifts: np.ndarray) -> Weights:
        """Keep only the components of any `predicted` shifts, without their noise. `shifts` is the decomposed table."""
        scores = predicted @ (shifts.T @ self.vectors) * (self.signal_shares / np.maximum(self.values, 1e-30))
        return Weights(scores.astype(np.float32), np.ascontiguousarray(self.vectors.T))


def additive_regression(training: np.ndarray, wanted: np.ndarray) -> Weights:
    """Fit an effect for each target by ridge regression. Both tables say how much of each target a condition has."""
    solver = np.linalg.solve(training.T @ training + _PENALTY * np.eye(training.shape[1]), training.T)
    return Weights(wanted.astype(np.float32), solver.astype(np.float32))
