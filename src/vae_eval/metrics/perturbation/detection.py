"""Tell real responses from sampling noise: whole perturbations, and single genes."""

from dataclasses import dataclass

import numpy as np
from scipy.special import chdtrc, ndtri

FALSE_DISCOVERIES = 0.05


@dataclass(frozen=True)
class NoiseShape:
    """How the noise of one cell is spread over genes: moments of the product K of two cells' residuals.

    All are in units of the residuals' total variance. `second` is E[K²] and `third` E[K³]; `cycle` is the mean
    product of K round three cells.
    """

    second: float
    third: float
    cycle: float

    @classmethod
    def of(cls, cells: np.ndarray, weights: np.ndarray) -> "NoiseShape":
        """Estimate it from the dense counts of four or more cells, with a weight for each gene."""
        totals, n = cells.sum(axis=1, keepdims=True), len(cells)
        residuals = (cells - totals * (cells.sum(axis=0) / totals.sum())) * weights / totals.mean()
        products = (residuals @ residuals.T).astype(np.float64)
        if not products.trace() > 0:
            return cls(1.0, 0.0, 1.0)
        products /= products.trace() / (n - 1)
        np.fill_diagonal(products, 0)
        sums = products.sum(axis=1)
        products += sums.sum() / ((n - 1) * (n - 2)) - (sums + sums[:, None]) / (n - 2)  # centred without bias
        np.fill_diagonal(products, 0)
        second = max((products**2).sum() / (n * (n - 3)), 1 / cells.shape[1])
        cycle = ((products @ products) * products).sum() / (n * (n - 1) * (n - 2))
        return cls(second, max((products**2 * products).sum() / (n * (n - 1)), 0), max(cycle, second**2))


def effect_p_values(
    distances: np.ndarray, own: np.ndarray, sizes: np.ndarray, control: np.ndarray, n_controls: int, shape: NoiseShape
) -> np.ndarray:
    """Test whether squared `distances` from the controls exceed what noise explains: `own` and `control`, by gene.

    The excess is a U-statistic. Its null distribution, that of permuting perturbed and control cells, is
    matched in three cumulants by a chi-square, which allows for correlated genes and reaches small p-values.
    """
    noise, control_noise = own.sum(axis=1, dtype=np.float64), control.sum(axis=1, dtype=np.float64)
    total = noise + control_noise
    # A few genes may carry the noise through rare cells that the sample behind `shape` missed.
    shares = (own + control) / np.where(total > 0, total, 1).astype(np.float32)[:, None]
    second = np.maximum(shape.second, np.einsum("ij,ij->i", shares, shares))
    cycle = np.maximum(shape.cycle, np.einsum("ij,ij->i", shares * shares, shares))
    variance = 2 * second * (total**2 + noise**2 / (sizes - 1) + control_noise**2 / (n_controls - 1))
    skew = 8 * cycle * total**3 + 4 * shape.third * (noise**3 / sizes + control_noise**3 / n_controls)
    with np.errstate(divide="ignore", invalid="ignore"):
        freedom = np.maximum(8 * variance**3 / skew**2, 1)
        p_values = chdtrc(freedom, np.maximum(freedom + (distances - total) * np.sqrt(2 * freedom / variance), 0))
    return np.where(total > 0, p_values, distances == 0)


def adjusted(p_values: np.ndarray) -> np.ndarray:
    """Adjust p-values by Benjamini and Hochberg's rule."""
    order = np.argsort(p_values)[::-1]
    q_values = np.empty(len(order))
    q_values[order] = np.minimum.accumulate(p_values[order] * len(order) / np.arange(len(order), 0, -1))
    return q_values


def significant_genes(differences: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Mark in each row the genes that a two-sided z-test finds, with false discoveries held to 5%."""
    n_genes = differences.shape[1]
    statistics = differences**2 / np.maximum(variances, 1e-20)
    ordered = np.sort(statistics, axis=1)
    passing = ordered >= ndtri(FALSE_DISCOVERIES * np.arange(n_genes, 0, -1) / (2 * n_genes)) ** 2
    cut = np.where(passing.any(axis=1), ordered[np.arange(len(ordered)), passing.argmax(axis=1)], np.inf)
    return statistics >= cut[:, None]
