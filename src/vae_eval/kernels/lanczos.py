"""Lanczos steps on a Chebyshev polynomial of a sparse symmetric matrix."""

import numpy as np

from vae_eval._compiling import compiled

_FAST = {"reassoc", "contract"}


@compiled(fastmath=_FAST)
def extend(
    indptr: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    degree: int,
    basis: np.ndarray,
    start: int,
    stop: int,
    diagonal: np.ndarray,
    off_diagonal: np.ndarray,
    buffer: np.ndarray,
) -> None:
    """Fill rows `start + 1` to `stop` of an orthonormal float32 `basis`, and the tridiagonal matrix on it.

    The matrix is CSR with unsigned indices. Rows before `start` are kept out, and there is at least one.
    `buffer` has rows twice as long: two of scratch, and one of noise at the level of rounding, which keeps the basis
    growing when it has closed on an invariant subspace.
    """
    n = basis.shape[1]
    for step in range(start, stop):
        current, new = basis[step], basis[step + 1]
        older, newer = buffer[0], buffer[1]
        for i in range(n):
            older[i], newer[i] = 0, current[i]
        for power in range(degree):
            factor = np.float32(2 if power else 1)
            for i in range(n):
                total = np.float32(0)
                for entry in range(indptr[i], indptr[i + 1]):
                    total += values[entry] * newer[indices[entry]]
                older[i] = factor * total - older[i]
            older, newer = newer, older
        noise = buffer[2, step:]
        for i in range(n):
            new[i] = newer[i] + noise[i]
        _remove(new, basis[step - 1])
        diagonal[step] = _remove(new, current)
        length = np.sqrt(_dot(new, new))
        for _ in range(3):
            for row in range(step + 1):
                _remove(new, basis[row])
            before, length = length, np.sqrt(_dot(new, new))
            if length > 0.7 * before:
                break
        off_diagonal[step] = length
        for i in range(n):
            new[i] *= 1 / length


@compiled(fastmath=_FAST)
def _dot(a: np.ndarray, b: np.ndarray) -> np.float32:
    total = np.float32(0)
    for i in range(len(b)):
        total += a[i] * b[i]
    return total


@compiled(fastmath=_FAST)
def _remove(vector: np.ndarray, unit: np.ndarray) -> np.float32:
    """Take out a vector's part along a unit vector, and return the size of that part."""
    part = _dot(vector, unit)
    for i in range(len(unit)):
        vector[i] -= part * unit[i]
    return part
