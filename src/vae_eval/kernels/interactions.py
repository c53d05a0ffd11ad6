"""The two costly parts of Norman's interaction fit: a robust regression and distance correlations."""

import numpy as np

from vae_eval._compiling import compiled

_kernel = compiled(error_model="numpy", fastmath=True)

_PARTNERS = 16
_MOST_STEPS = 200
_TOLERANCE = 1e-4


@_kernel
def theil_sen(first: np.ndarray, second: np.ndarray, both: np.ndarray) -> tuple[float, float]:
    """Fit both = c1 × first + c2 × second: the spatial median of the exact solutions for pairs of genes.

    Each gene is paired with 16 others at fixed distances along the arrays. Returns NaN if no pair has a solution.
    """
    n = len(both)
    c1, c2 = np.empty((2, n * _PARTNERS), np.float32)
    n_solved = 0
    for partner in range(min(_PARTNERS, n - 1)):
        step = 1 + partner * max(1, n // (2 * _PARTNERS))
        for i in range(n):
            j = i + step if i + step < n else i + step - n
            forward, backward = first[i] * second[j], first[j] * second[i]
            if abs(forward - backward) > 1e-4 * (abs(forward) + abs(backward)) + 1e-12:
                c1[n_solved] = (both[i] * second[j] - both[j] * second[i]) / (forward - backward)
                c2[n_solved] = (first[i] * both[j] - first[j] * both[i]) / (forward - backward)
                n_solved += 1
    if n_solved == 0:
        return np.nan, np.nan
    x, y = np.float32(0.5), np.float32(0.5)
    for _ in range(_MOST_STEPS):  # Weiszfeld's iteration
        total, pull_x, pull_y = np.float32(0), np.float32(0), np.float32(0)
        for i in range(n_solved):
            dx, dy = c1[i] - x, c2[i] - y
            weight = np.float32(1) / np.sqrt(dx * dx + dy * dy + np.float32(1e-10))
            total += weight
            pull_x += weight * dx
            pull_y += weight * dy
        x, y = x + pull_x / total, y + pull_y / total
        if abs(pull_x) + abs(pull_y) < _TOLERANCE * total:
            break
    return float(x), float(y)


@_kernel
def distance_moments(first: np.ndarray, second: np.ndarray, both: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Summarise the distances between genes in `first`, in `second`, in the two together, and in `both`.

    Returns each gene's mean distance in these four, and the mean product of each kind of distance with the last.
    """
    n = len(both)
    means, products = np.empty((4, n)), np.zeros(4)
    for i in range(n):
        sum_a = sum_b = sum_ab = sum_y = with_a = with_b = with_ab = with_y = np.float32(0)
        for j in range(n):
            a, b, y = abs(first[i] - first[j]), abs(second[i] - second[j]), abs(both[i] - both[j])
            ab = np.sqrt(a * a + b * b)
            sum_a, sum_b, sum_ab, sum_y = sum_a + a, sum_b + b, sum_ab + ab, sum_y + y
            with_a, with_b, with_ab, with_y = with_a + a * y, with_b + b * y, with_ab + ab * y, with_y + y * y
        means[0, i], means[1, i], means[2, i], means[3, i] = sum_a / n, sum_b / n, sum_ab / n, sum_y / n
        products[0] += with_a / n**2
        products[1] += with_b / n**2
        products[2] += with_ab / n**2
        products[3] += with_y / n**2
    return means, products
