"""Canonical correlation analysis: the best linear alignment of two views of the same cells."""

from dataclasses import dataclass

import numpy as np

from vae_eval.kernels.threads import spans

_ROWS = 2**14


@dataclass(frozen=True)
class CCA:
    """Each view's mean and weights, and the correlation of each pair of canonical variates."""

    means: tuple[np.ndarray, np.ndarray]
    weights: tuple[np.ndarray, np.ndarray]
    correlations: np.ndarray

    def project(self, first: np.ndarray, second: np.ndarray) -> list[np.ndarray]:
        """Return both views in the shared space, each variate scaled by its correlation so that noise counts little."""
        projected = []
        for view, mean, weights in zip((first, second), self.means, self.weights, strict=True):
            tiles = ((view[rows] - mean) @ (weights * self.correlations) for rows in spans(len(view), _ROWS))
            projected.append(np.concatenate([tile.astype(np.float32) for tile in tiles]))
        return projected


def fit_cca(first: np.ndarray, second: np.ndarray, n_components: int) -> CCA:
    """Fit up to `n_components` pairs of variates. Each view needs independent columns, as principal components are."""
    means = first.mean(axis=0, dtype=np.float64), second.mean(axis=0, dtype=np.float64)
    a, b = first - means[0], second - means[1]
    whiten_a, whiten_b = (np.linalg.inv(np.linalg.cholesky(view.T @ view / len(view))).T for view in (a, b))
    left, correlations, right = np.linalg.svd(whiten_a.T @ (a.T @ b / len(a)) @ whiten_b, full_matrices=False)
    weights = whiten_a @ left[:, :n_components], whiten_b @ right[:n_components].T
    return CCA(means, weights, correlations[:n_components])
