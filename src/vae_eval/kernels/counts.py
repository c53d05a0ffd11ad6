"""Log-likelihoods and draws of Poisson, negative binomial and zero-inflated counts.

A decoder's output is scored a row at a time, while it is in the cache. numba does not vectorise the
library's `exp` and `log`, so they are written out here, to single precision.
"""

import math

import numpy as np
from numba import njit

from vae_eval._compiling import kernel

# No assumption of finiteness: a NaN from the model must reach the result.
_FAST = {"contract", "reassoc", "arcp", "nsz"}
_inline = njit(inline="always", error_model="numpy")
# Reassociation is kept out of the elementary functions, whose accuracy depends on the order of their steps.
_elementwise = kernel(fastmath={"contract"})
_reduction = kernel(fastmath=_FAST)

f32 = np.float32
LARGEST_WALKED_MEAN = 30.0
RESIDUAL_KNEE = 10.0  # squared residuals beyond it count by their logarithm, so that no one gene decides
VARIANCE_FLOOR = 1e-3

_LARGEST_EXPONENT = f32(80)
_SHORT_PRODUCT = 12
_MANTISSAS = 96  # values under 2 whose product still fits


@_inline
def _exp(x: np.float32) -> np.float32:
    x = -_LARGEST_EXPONENT if x < -_LARGEST_EXPONENT else x
    x = _LARGEST_EXPONENT if x > _LARGEST_EXPONENT else x
    shifted = x * f32(1 / math.log(2)) + f32(1.5 * 2**23)  # rounds to a whole number, held in the low bits
    n = shifted - f32(1.5 * 2**23)
    r = x - n * f32(355 / 512) - n * f32(math.log(2) - 355 / 512)
    tail = f32(1 / 24) + r * (f32(1 / 120) + r * (f32(1 / 720) + r * f32(1 / 5040)))
    series = f32(1) + r * (f32(1) + r * (f32(1 / 2) + r * (f32(1 / 6) + r * tail)))
    return series * np.int32(np.int32(f32(shifted).view(np.int32) << 23) + np.int32(127 << 23)).view(f32)


@_inline
def _log1p(x: np.float32) -> np.float32:
    # 1 + x = 2^n m with m near 1, and log m = 2 atanh((m - 1) / (m + 1)).
    bits = f32(f32(1) + x).view(np.int32)
    n = np.int32(np.int32(bits - np.int32(0x3F3504F3)) >> 23)
    excess = x if n == 0 else np.int32(bits - np.int32(n << 23)).view(f32) - f32(1)
    s = excess / (excess + f32(2))
    t = s * s
    series = f32(2) + t * (f32(2 / 3) + t * (f32(2 / 5) + t * (f32(2 / 7) + t * f32(2 / 9))))
    return f32(n) * f32(math.log(2)) + s * series + (x - x)  # the last term passes on NaN


@_inline
def _rough_log1p(x: np.float32) -> np.float32:
    # To four digits, in half the time: 1 + x = 2^n (1 + f), and a polynomial fitted to log(1 + f) / f. NaN is lost.
    bits = f32(f32(1) + x).view(np.int32)
    f = x if bits >> 23 == 127 else np.int32((bits & 0x7FFFFF) | 0x3F800000).view(f32) - f32(1)
    tail = f32(0.3065784) + f * (f32(-0.1578550) + f * f32(0.0415556))
    return f32(np.int32(np.int32(bits >> 23) - 127)) * f32(math.log(2)) + f * (
        f32(0.9999456) + f * (f32(-0.4970370) + f * tail)
    )


@_reduction
def _total(values: np.ndarray) -> np.float32:
    total = f32(0)
    for g in range(len(values)):
        total += values[g]
    return total


@_reduction
def _largest(values: np.ndarray) -> np.float32:
    # Integer maxima vectorise; flipping the magnitude of negative floats makes their bits sort as they do.
    largest = np.int32(-(2**31))
    for g in range(len(values)):
        bits = f32(values[g]).view(np.int32)
        largest = max(largest, np.int32(bits ^ ((bits >> 31) & 0x7FFFFFFF)))
    return np.int32(largest ^ ((largest >> 31) & 0x7FFFFFFF)).view(f32)


@_elementwise
def _exponentiate(logits: np.ndarray, shift: np.float32, out: np.ndarray) -> None:
    for g in range(len(out)):
        out[g] = _exp(logits[g] - shift)


@_elementwise
def _log_zero(
    means: np.ndarray, scale: np.float32, theta: np.ndarray, inverse_theta: np.ndarray, out: np.ndarray
) -> None:
    for g in range(len(out)):
        out[g] = -theta[g] * _log1p(means[g] * scale * inverse_theta[g])


@kernel(fastmath={"contract", "reassoc"})
def _inflated(
    counts: np.ndarray, log_zero: np.ndarray, zero: np.ndarray, zero_logits: np.ndarray, odds: np.ndarray
) -> float:
    """Sum log(p + (1 - p) zero) over the zeros and log(1 - p) + log_zero over the rest, where p has these odds."""
    total = 0.0
    # The factors' exponents are added and their mantissas multiplied, so that one logarithm serves many genes.
    for first in range(0, len(counts), _MANTISSAS):
        rest, mantissas, exponents = f32(0), f32(1), np.int32(0)
        for g in range(np.uint64(first), np.uint64(min(first + _MANTISSAS, len(counts)))):
            is_zero, excess = counts[g] == 0, zero_logits[g] - _LARGEST_EXPONENT
            if_zero, if_counted = odds[g] + zero[g], log_zero[g] - (excess if excess > 0 else f32(0))
            factor = (if_zero if is_zero else f32(1)) / (odds[g] + f32(1))
            rest += (f32(0) if is_zero else if_counted) + factor * f32(0)  # the last term passes on NaN
            bits = f32(factor).view(np.int32)
            exponents = np.int32(exponents + (bits >> 23) - 127)
            mantissas *= np.int32(bits & 0x7FFFFF | 0x3F800000).view(f32)
        total += rest + math.log(np.float64(mantissas)) + exponents * math.log(2)
    return total


@_reduction
def _score(
    counts: np.ndarray, logits: np.ndarray, shift: np.float32, log_zero: np.ndarray, inverse_theta: np.ndarray
) -> float:
    total = 0.0
    for g in range(len(counts)):
        total += np.float64(counts[g]) * (np.float64(logits[g]) - shift + np.float64(log_zero[g] * inverse_theta[g]))
    return total


@_elementwise
def _constant(counts: np.ndarray, theta: np.ndarray) -> float:
    """Sum log(Γ(x + θ) / (Γ(θ) θ^x x!)), or -log(x!) if `theta` is empty: the terms that the mean has no part in."""
    total, product = 0.0, 1.0
    for g in range(len(counts)):
        x = np.float64(counts[g])
        if x == 0 or x == 1:
            continue
        spread = 1 / np.float64(theta[g]) if len(theta) else 0.0
        if 1 < x <= _SHORT_PRODUCT and x == np.int64(x) and spread < 1e9:
            above = below = 1.0
            for j in range(1, np.int64(x)):
                above, below = above * (1 + j * spread), below * (j + 1)
            product *= above / below
            if not 1e-100 < product < 1e100:
                total, product = total + math.log(product), 1.0
        else:
            total -= math.lgamma(x + 1)
            total += math.lgamma(x + 1 / spread) - math.lgamma(1 / spread) + x * math.log(spread) if spread else 0.0
    return total + math.log(product)


def log_likelihood(
    counts: np.ndarray,
    logits: np.ndarray,
    library: np.ndarray,
    theta: np.ndarray,
    theta_rows: np.ndarray,
    zero_logits: np.ndarray,
) -> np.ndarray:
    """Score each cell's `counts` under its consecutive rows of parameters, summing over genes.

    The mean is `library` × softmax(`logits`), or exp(`logits`) if `library` is empty. Row i has the inverse
    dispersions `theta[theta_rows[i]]`; an empty `theta` is Poisson, and empty `zero_logits` no inflation.
    Columns of the logits beyond the genes are ignored.
    """
    result, scratch = np.empty(len(logits)), np.zeros((4, counts.shape[1]), f32)
    _log_likelihood(counts, logits, library, theta, theta_rows, zero_logits, scratch, result)
    return result


@_reduction
def _log_likelihood(
    counts: np.ndarray,
    logits: np.ndarray,
    library: np.ndarray,
    theta: np.ndarray,
    theta_rows: np.ndarray,
    zero_logits: np.ndarray,
    scratch: np.ndarray,
    result: np.ndarray,
) -> None:
    n_samples, n_genes = len(logits) // len(counts), counts.shape[1]
    means, log_zero, odds, inverse_theta = scratch[0], scratch[1], scratch[2], scratch[3]
    poisson = len(theta) == 0
    current = -1
    constant = 0.0
    for row in range(len(logits)):
        x = counts[row // n_samples]
        row_logits = logits[row][:n_genes]
        which = 0 if poisson else theta_rows[row]
        if which != current or row % n_samples == 0:
            constant = _constant(x, means[:0] if poisson else theta[which])
        if which != current and not poisson:
            for g in range(n_genes):
                inverse_theta[g] = f32(1) / theta[which, g]
        current = which

        shift = _largest(row_logits) if len(library) else f32(0)
        _exponentiate(row_logits, shift, means)
        scale = library[row] / _total(means) if len(library) else f32(1)
        if poisson:
            for g in range(n_genes):
                log_zero[g] = -means[g] * scale
        else:
            _log_zero(means, scale, theta[which], inverse_theta, log_zero)
        offset = shift - math.log(np.float64(scale) + 1e-300)
        result[row] = constant + _score(x, row_logits, offset, log_zero, inverse_theta)
        if len(zero_logits):
            _exponentiate(log_zero, f32(0), means)
            _exponentiate(zero_logits[row], f32(0), odds)
            result[row] += _inflated(x, log_zero, means, zero_logits[row], odds)
        else:
            result[row] += _total(log_zero)


@_elementwise
def _deflate(zero_logits: np.ndarray, out: np.ndarray) -> None:
    for g in range(len(out)):
        out[g] = f32(1) / (f32(1) + _exp(zero_logits[g]))


@_elementwise
def _moments(
    means: np.ndarray, scale: np.float32, inverse_theta: np.ndarray, kept: np.ndarray, out: np.ndarray
) -> None:
    """Scale and deflate `means` in place, and write the variances to `out`."""
    for g in range(len(out)):
        rate = means[g] * scale
        means[g] = rate * kept[g]
        out[g] = means[g] * (f32(1) + rate * (inverse_theta[g] + (f32(1) - kept[g])))


@_elementwise
def _residual_terms(counts: np.ndarray, means: np.ndarray, variances: np.ndarray) -> None:
    """Replace `means` by the observed terms, and `variances` by the expected ones."""
    for g in range(len(counts)):
        weight = f32(1 / RESIDUAL_KNEE) / (variances[g] + f32(VARIANCE_FLOOR))
        residual = counts[g] - means[g]
        means[g] = _rough_log1p(residual * residual * weight)
        variances[g] *= _rough_log1p(weight)  # a NaN from the model shows here


def residual_sums(
    counts: np.ndarray,
    logits: np.ndarray,
    library: np.ndarray,
    theta: np.ndarray,
    theta_rows: np.ndarray,
    zero_logits: np.ndarray,
) -> np.ndarray:
    """Sum each cell's observed and expected terms of `models.residuals.terms` over genes (cells × 2).

    The arguments are those of `log_likelihood`, with one row of parameters per cell.
    """
    result, scratch = np.empty((len(counts), 2), f32), np.zeros((4, counts.shape[1]), f32)
    scratch[3] = 1
    _residual_sums(counts, logits, library, theta, theta_rows, zero_logits, scratch, result)
    return result


@_reduction
def _residual_sums(
    counts: np.ndarray,
    logits: np.ndarray,
    library: np.ndarray,
    theta: np.ndarray,
    theta_rows: np.ndarray,
    zero_logits: np.ndarray,
    scratch: np.ndarray,
    result: np.ndarray,
) -> None:
    n_genes = counts.shape[1]
    means, variances, inverse_theta, kept = scratch[0], scratch[1], scratch[2], scratch[3]
    current = -1
    for row in range(len(counts)):
        if len(theta) and theta_rows[row] != current:
            current = theta_rows[row]
            for g in range(n_genes):
                inverse_theta[g] = f32(1) / theta[current, g]
        if len(zero_logits):
            _deflate(zero_logits[row], kept)
        row_logits = logits[row][:n_genes]
        _exponentiate(row_logits, _largest(row_logits) if len(library) else f32(0), means)
        _moments(means, library[row] / _total(means) if len(library) else f32(1), inverse_theta, kept, variances)
        _residual_terms(counts[row], means, variances)
        result[row, 0], result[row, 1] = _total(means), _total(variances)


def quantiles(uniforms: np.ndarray, means: np.ndarray, theta: np.ndarray, theta_rows: np.ndarray) -> np.ndarray:
    """Turn uniform draws into counts by walking up each distribution; `theta` as in `log_likelihood`.

    Most counts are zero, so the walk is short. Means above `LARGEST_WALKED_MEAN`, or NaN, are passed through.
    """
    counts = np.zeros(means.shape, f32)
    _walk(uniforms, means, theta, theta_rows, np.empty((3, means.shape[1]), f32), counts)
    return counts


@kernel()
def _walk(
    uniforms: np.ndarray,
    means: np.ndarray,
    theta: np.ndarray,
    theta_rows: np.ndarray,
    scratch: np.ndarray,
    counts: np.ndarray,
) -> None:
    inverse_theta, log_zero, zero = scratch[0], scratch[1], scratch[2]
    poisson = len(theta) == 0
    for row in range(len(means)):
        if poisson:
            for g in range(len(zero)):
                log_zero[g] = -means[row, g]
        else:
            for g in range(len(zero)):
                inverse_theta[g] = f32(1) / theta[theta_rows[row], g]
            _log_zero(means[row], f32(1), theta[theta_rows[row]], inverse_theta, log_zero)
        _exponentiate(log_zero, f32(0), zero)
        for g in range(len(zero)):
            mean = np.float64(means[row, g])
            if not mean <= LARGEST_WALKED_MEAN:
                counts[row, g] = mean
            elif uniforms[row, g] > zero[g]:
                spread = 0.0 if poisson else 1 / np.float64(theta[theta_rows[row], g])
                mass = np.float64(zero[g])
                left = np.float64(uniforms[row, g]) - zero[g]
                count = 0
                while left > 0 and (mass > 1e-9 or count < mean):
                    mass *= mean * (1 + count * spread) / ((1 + mean * spread) * (count + 1))
                    left, count = left - mass, count + 1
                counts[row, g] = count
