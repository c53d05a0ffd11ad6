"""L2 logistic regression on standardised inputs: scikit-learn's model at C = 1, solved to convergence.

The solver is L-BFGS that starts from an estimate of the true Hessian in place of the identity. Nearly separable
classes make the plain method take hundreds of steps, and this one a few dozen.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import linalg

from vae_eval._compiling import kernel
from vae_eval.kernels.threads import spans

Solve = Callable[[np.ndarray], np.ndarray]

_TOLERANCE = 1e-5  # nats, summed over cells, that a Newton step could still gain
_MAX_STEPS = 5_000
_MEMORY = 20
_MAX_FULL_HESSIAN = 1_200
_MAX_BLOCK_HESSIAN_VALUES = 2**24
_HESSIAN_CELLS = 3_000
_TILE_VALUES = 2**16
_TAYLOR = tuple(1 / math.factorial(power) for power in range(11, -1, -1))


@dataclass(frozen=True)
class Logistic:
    """A fitted model. `weights` is classes × (dimensions + 1), with the intercepts last."""

    classes: np.ndarray
    mean: np.ndarray
    deviation: np.ndarray
    weights: np.ndarray
    solve: Solve

    def predict(self, values: np.ndarray, sampling_weights: np.ndarray | None = None) -> np.ndarray:
        """Return the likeliest class of each row.

        Where the fit saw only one in `sampling_weights[code]` cells of each class, the intercepts are put back to the
        true sizes of the classes, which is all that such sampling changes in a logistic model.
        """
        slopes, intercepts = self.weights[:, :-1] / self.deviation, self.weights[:, -1]
        if sampling_weights is not None:
            intercepts = intercepts + np.log(sampling_weights[self.classes])
        tiles = spans(len(values), 4096)
        best = [((values[rows] - self.mean) @ slopes.T + intercepts).argmax(axis=1) for rows in tiles]
        return self.classes[np.concatenate(best)]


def fit_logistic(values: np.ndarray, codes: np.ndarray, start: Logistic | None = None) -> Logistic:
    """Fit a multinomial model to rows and their integer classes.

    A fit to similar rows, as `start`, saves steps. The optimum is unique, so the result is the same.
    """
    classes, codes = np.unique(codes, return_inverse=True)
    inputs = np.ones((values.shape[1] + 1, len(values)))
    features = inputs[:-1]
    features[:] = values.T
    mean = features.mean(axis=1)
    constant = features.min(axis=1) == features.max(axis=1)
    features -= mean[:, None]
    deviation = np.where(constant, np.inf, np.sqrt(np.einsum("ij,ij->i", features, features) / len(values)))
    features /= deviation[:, None]
    loss = _Loss(inputs, codes, len(classes))
    if start is not None and np.array_equal(start.classes, classes):
        weights, solve = start.weights, start.solve
    else:
        weights = np.zeros((len(classes), len(inputs)))
        solve = None
        weights[:, -1] = np.log(np.bincount(codes))
    return Logistic(classes, mean, deviation, *_minimise(loss, weights, solve))


class _Loss:
    """Cross-entropy plus the penalty, for `inputs` of (dimensions + 1) × cells."""

    def __init__(self, inputs: np.ndarray, codes: np.ndarray, n_classes: int) -> None:
        self.inputs = inputs
        self.tiles = spans(len(codes), max(1024, _TILE_VALUES // n_classes))
        self.class_sums = np.stack([np.bincount(codes, row, n_classes) for row in inputs], axis=1)
        # For two classes scikit-learn penalises one vector, the difference of the two here.
        self.penalty = np.append(np.full(len(inputs) - 1, 2.0 if n_classes == 2 else 1.0), 0)

    def __call__(self, weights: np.ndarray) -> tuple[float, np.ndarray]:
        gradient = weights * self.penalty - self.class_sums
        value = np.vdot(weights, weights * self.penalty / 2 - self.class_sums)
        for tile in self.tiles:
            probabilities, log_total = _softmax(weights @ self.inputs[:, tile])
            gradient += probabilities @ self.inputs[:, tile].T
            value += log_total
        return float(value), gradient

    def inverse_hessian(self, weights: np.ndarray) -> Solve:
        """Estimate it in full, or class by class where that would be too large, or else not at all."""
        n_classes, width = weights.shape
        if n_classes * width**2 > _MAX_BLOCK_HESSIAN_VALUES:
            return lambda gradient: gradient / self.inputs.shape[1]
        full = weights.size <= _MAX_FULL_HESSIAN
        inputs, probabilities = self._hessian_sample(weights, _HESSIAN_CELLS if full else 20 * _HESSIAN_CELLS)
        ridge = np.diag(np.maximum(self.penalty, 1e-2))
        if not full:
            inverses = np.linalg.inv(_class_blocks(inputs, probabilities * (1 - probabilities)) + ridge)
            return lambda gradient: _centred((inverses @ gradient[:, :, None])[:, :, 0])
        products = (probabilities.T[:, :, None] * inputs[:, None, :]).reshape(len(inputs), -1)
        hessian = -(products.T @ products)
        blocks = (products.T @ inputs).reshape(n_classes, width, width) + ridge
        hessian.reshape(n_classes, width, n_classes, width)[np.arange(n_classes), :, np.arange(n_classes)] += blocks
        root, solve = np.linalg.cholesky(hessian).T, linalg.blas.dtrsv
        return lambda gradient: _centred(solve(root, solve(root, gradient.ravel(), trans=1)).reshape(gradient.shape))

    def _hessian_sample(self, weights: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
        """Importance-sample cells for the Hessian. Return their rescaled inputs and their probabilities."""
        impurities = [1 - np.square(_softmax(weights @ self.inputs[:, tile])[0]).sum(axis=0) for tile in self.tiles]
        leverages = np.maximum(np.concatenate(impurities), 1e-12) * np.einsum("ij,ij->j", self.inputs, self.inputs)
        inclusion = np.minimum(1, size * leverages / leverages.sum())
        chosen = np.flatnonzero(np.diff(np.floor(np.cumsum(inclusion)), prepend=0))
        inputs = self.inputs.T[chosen]
        return inputs / np.sqrt(inclusion[chosen, None]), _softmax(weights @ inputs.T)[0]


def _class_blocks(inputs: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Sum the cells' outer products for each class, weighted by its row of `variances`. Single precision is ample."""
    inputs, variances = inputs.astype(np.float32), np.maximum(variances, 1e-12).astype(np.float32)
    n_classes, width = len(variances), inputs.shape[1]
    blocks = np.zeros((n_classes, width, width))
    if n_classes > width:  # the products are then worth forming once for all classes
        for tile in spans(len(inputs), max(256, 2**20 // width**2)):
            products = np.einsum("ij,ik->ijk", inputs[tile], inputs[tile])
            blocks += np.tensordot(variances[:, tile], products, 1)
    else:
        for block, variance in zip(blocks, variances, strict=True):
            cells = np.flatnonzero(variance > 0.1 * variance.mean())
            scaled = inputs[cells] * np.sqrt(variance[cells, None])
            block += scaled.T @ scaled
    # Rounding must not make a block indefinite.
    return blocks + 1e-6 * np.einsum("cii->c", blocks)[:, None, None] * np.eye(width)


def _softmax(logits: np.ndarray) -> tuple[np.ndarray, float]:
    """Turn classes × cells into probabilities in place, and sum the cells' log normalisers."""
    largest = logits.max(axis=0)
    logits -= largest
    _exponentiate(logits.reshape(-1, copy=False))
    totals = logits.sum(axis=0)
    logits *= 1 / totals
    return logits, largest.sum() + np.log(totals).sum()


@kernel(fastmath={"contract"})
def _exponentiate(values: np.ndarray) -> None:
    """Replace values of 0 or less by their exponentials. Without AVX-512, NumPy takes them one at a time."""
    for i in range(len(values)):
        x = -100.0 if values[i] < -100 else values[i]  # subnormal numbers would slow every later product
        shifted = x * (1 / math.log(2)) + 1.5 * 2**52  # rounds to a whole number, held in the low bits
        r = x - (shifted - 1.5 * 2**52) * math.log(2)
        series = 0.0
        for coefficient in _TAYLOR:
            series = series * r + coefficient
        values[i] = series * np.int64((np.float64(shifted).view(np.int64) + 1023) << 52).view(np.float64)


def _centred(step: np.ndarray) -> np.ndarray:
    """Remove what is common to all classes, which changes no probability."""
    return step - step.sum(axis=0) / len(step)


def _minimise(loss: _Loss, weights: np.ndarray, solve: Solve | None) -> tuple[np.ndarray, Solve]:
    """Run L-BFGS, recomputing the Hessian at doubling intervals."""
    value, gradient = loss(weights)
    next_hessian = 0 if solve is None else 15
    solve = solve or loss.inverse_hessian(weights)
    history: list[tuple[np.ndarray, np.ndarray]] = []
    for step_number in range(_MAX_STEPS):
        if step_number == max(next_hessian, 3):
            solve = loss.inverse_hessian(weights)
            history = []
            next_hessian = step_number + min(step_number, 100)
        direction = _direction(gradient, history, solve)
        gain = -np.vdot(gradient, direction)
        if gain < _TOLERANCE:
            return weights, solve
        length = 1.0
        while (trial := loss(weights + length * direction))[0] > value - 1e-4 * length * gain:
            length *= max(0.1, min(0.5, length * gain / (2 * (trial[0] - value + length * gain))))
            if length < 1e-12:  # rounding hides what is left to gain
                return weights, solve
        history = [*history[-_MEMORY + 1 :], (length * direction, trial[1] - gradient)]
        weights = weights + length * direction
        value, gradient = trial
    raise ValueError("The logistic regression did not converge. Reduce the embedding's dimensions, as by PCA.")


def _direction(gradient: np.ndarray, history: list[tuple[np.ndarray, np.ndarray]], solve: Solve) -> np.ndarray:
    """Apply the two-loop recursion to steps and their changes of gradient."""
    direction = -gradient
    alphas = []
    curvatures = [np.vdot(step, change) for step, change in history]
    for (step, change), curvature in zip(history[::-1], curvatures[::-1], strict=True):
        alphas.append(np.vdot(step, direction) / curvature)
        direction -= alphas[-1] * change
    direction = solve(direction)
    if history:
        direction *= curvatures[-1] / np.vdot(history[-1][1], solve(history[-1][1]))
    for (step, change), curvature, alpha in zip(history, curvatures, alphas[::-1], strict=True):
        direction += (alpha - np.vdot(change, direction) / curvature) * step
    return direction
