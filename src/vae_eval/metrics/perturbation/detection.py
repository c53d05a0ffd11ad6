"""Test perturbations, and single genes, for a response beyond sampling noise."""

from dataclasses import dataclass

import numpy as np
from scipy.special import chdtrc, ndtr, ndtri, stdtr
from scipy.stats import false_discovery_control

FDR = 0.05


@dataclass(frozen=True)
class NoiseMoments:
    """Moments of the inner product K of two cells' residuals, which reflect how noise is correlated between genes.

    All are in units of the residuals' total variance. `second` is E[K²] and `third` E[K³]; `cycle` is the mean
    product of K round three cells.
    """

    second: float
    third: float
    cycle: float

    @classmethod
    def of(cls, residuals: np.ndarray) -> NoiseMoments:
        """Estimate them from the dense, centred values of four or more cells."""
        n = len(residuals)
        products = (residuals @ residuals.T).astype(np.float64)
        if not products.trace() > 0:
            return cls(1.0, 0.0, 1.0)
        products /= products.trace() / (n - 1)
        np.fill_diagonal(products, 0)
        sums = products.sum(axis=1)
        products += sums.sum() / ((n - 1) * (n - 2)) - (sums + sums[:, None]) / (n - 2)  # centred without bias
        np.fill_diagonal(products, 0)
        second = max((products**2).sum() / (n * (n - 3)), 1 / residuals.shape[1])
        cycle = ((products @ products) * products).sum() / (n * (n - 1) * (n - 2))
        return cls(second, max((products**2 * products).sum() / (n * (n - 1)), 0), max(cycle, second**2))


def effect_p_values(
    distances: np.ndarray, treated: np.ndarray, sizes: np.ndarray, control: np.ndarray, n_controls: int, k: NoiseMoments
) -> np.ndarray:
    """Test whether squared `distances` from the controls exceed the `treated` and `control` variances, by gene.

    The excess is a U-statistic. Its null distribution, that of permuting perturbed and control cells, is
    matched in three cumulants by a chi-square, which allows for correlated genes and reaches small p-values.
    """
    noise, control_noise = treated.sum(axis=1, dtype=np.float64), control.sum(axis=1, dtype=np.float64)
    total = noise + control_noise
    # A few genes may carry the noise through rare cells that the sample behind `k` missed.
    shares = (treated + control) / np.where(total > 0, total, 1).astype(np.float32)[:, None]
    second = np.maximum(k.second, np.einsum("ij,ij->i", shares, shares))
    cycle = np.maximum(k.cycle, np.einsum("ij,ij->i", shares * shares, shares))
    variance = 2 * second * (total**2 + noise**2 / (sizes - 1) + control_noise**2 / (n_controls - 1))
    skew = 8 * cycle * total**3 + 4 * k.third * (noise**3 / sizes + control_noise**3 / n_controls)
    with np.errstate(divide="ignore", invalid="ignore"):
        freedom = np.maximum(8 * variance**3 / skew**2, 1)
        p_values = chdtrc(freedom, np.maximum(freedom + (distances - total) * np.sqrt(2 * freedom / variance), 0))
    return np.where(total > 0, p_values, distances == 0)


def strongest_gene_p_values(sizes: np.ndarray, n_cells: np.ndarray) -> np.ndarray:
    """Test each row's largest absolute t statistic, with Bonferroni's correction for the number of genes."""
    return np.minimum(2 * sizes.shape[1] * stdtr(n_cells - 1, -sizes.max(axis=1).astype(np.float64)), 1)


def significant_genes(sizes: np.ndarray, n_tests: int | None = None) -> np.ndarray:
    """Mark in each row the absolute z statistics that are significant at a false discovery rate of 5%.

    With `n_tests`, only so many genes were tested, and the others are zero.
    """
    n_genes = n_tests or sizes.shape[1]
    # Only nominally significant genes can be discoveries, so the others are merely counted.
    n_nominal = max(1, (sizes >= -ndtri(FDR / 2)).sum(axis=1).max())
    largest = np.sort(sizes, axis=1)[:, : -n_nominal - 1 : -1]
    q_values = false_discovery_control(2 * ndtr(-largest), axis=1) * n_genes / n_nominal
    return sizes >= largest.min(axis=1, where=q_values <= FDR, initial=np.inf, keepdims=True)
