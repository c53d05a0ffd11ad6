"""Maximum-likelihood weights of a mixture whose components are fixed."""

import numpy as np

from vae_eval._compiling import kernel

_MOST_ROUNDS = 200
_GAP = 0.05  # in nats, from the highest log-likelihood
_LEAST_WEIGHT = 1e-7
_LONGEST_LEAP = 64.0
_kernel = kernel(fastmath={"reassoc", "contract"})


def mixture_weights(likelihoods: np.ndarray) -> np.ndarray:
    """Fit the weights to float32 likelihoods, components × observations.

    It is expectation-maximisation that leaps ahead along each two steps, wherever that raises the likelihood.
    """
    estimates = np.full((4, len(likelihoods)), 1 / len(likelihoods))
    _fit(likelihoods, estimates, np.empty(likelihoods.shape[1], np.float32))
    return estimates[0]


@_kernel
def _fit(likelihoods: np.ndarray, estimates: np.ndarray, scratch: np.ndarray) -> None:
    n_components = len(likelihoods)
    weights, once, twice, leap = estimates[0], estimates[1], estimates[2], estimates[3]
    for _ in range(_MOST_ROUNDS):
        if _step(likelihoods, weights, once, scratch) < _GAP:
            break
        _step(likelihoods, once, twice, scratch)
        to_beat = _log_likelihood(scratch)
        speed = bend = 1e-300
        for k in range(n_components):
            speed += (once[k] - weights[k]) ** 2
            bend += (twice[k] - 2 * once[k] + weights[k]) ** 2
        length, total = min(max(np.sqrt(speed / bend), 1.0), _LONGEST_LEAP), 0.0
        for k in range(n_components):
            ahead = 2 * length * (once[k] - weights[k]) + length**2 * (twice[k] - 2 * once[k] + weights[k])
            leap[k] = max(weights[k] + ahead, twice[k] / 10)
            total += leap[k]
        for k in range(n_components):
            leap[k] /= total
        _step(likelihoods, leap, weights, scratch)
        if _log_likelihood(scratch) < to_beat:
            for k in range(n_components):
                weights[k] = twice[k]


@_kernel
def _step(likelihoods: np.ndarray, weights: np.ndarray, out: np.ndarray, inverse: np.ndarray) -> float:
    """Write the next weights and each observation's inverse likelihood, and bound the likelihood left to gain."""
    n_components, n = likelihoods.shape
    for i in range(n):
        inverse[i] = 0
    for k in range(n_components):
        weight, row = np.float32(weights[k]), likelihoods[k]
        for i in range(n):
            inverse[i] += weight * row[i]
    for i in range(n):
        inverse[i] = np.float32(1) / inverse[i]
    steepest = 0.0
    for k in range(n_components):
        slope, row = np.float32(0), likelihoods[k]
        for i in range(n):
            slope += row[i] * inverse[i]
        out[k] = max(weights[k] * slope / n, _LEAST_WEIGHT)
        steepest = max(steepest, np.float64(slope))
    return steepest - n


@_kernel
def _log_likelihood(inverse: np.ndarray) -> float:
    total = 0.0
    for start in range(0, len(inverse), 16):  # one logarithm serves as many values as a product can hold
        product = 1.0
        for i in range(start, min(start + 16, len(inverse))):
            product *= inverse[i]
        total -= np.log(product)
    return total
