"""The leading eigenpairs of a symmetric operator, from a growing Krylov basis in single precision."""

import abc
import math
from collections.abc import Callable

import numpy as np

from vae_eval.kernels import threads
from vae_eval.kernels.distances import aligned

_COLUMNS = 4_096
_ROUNDING = 1e-6  # of the largest eigenvalue


class Krylov(abc.ABC):
    """An orthonormal `basis` in rows, of which those before `first` are deflated and those from `end` are unused."""

    width, first_steps = 1, 2
    basis: np.ndarray

    def __init__(self, deflated: np.ndarray) -> None:
        n = deflated.shape[1]
        self.first = self.end = len(deflated)
        self.rng = np.random.default_rng(0)
        # At the level of rounding, for eigenvalues of about 1. It keeps the basis growing in an invariant subspace.
        self.noise = (self.rng.standard_normal(2 * n) * 1e-8 / math.sqrt(n)).astype(np.float32)

    @abc.abstractmethod
    def advance(self, steps: int) -> tuple[np.ndarray, np.ndarray]:
        """Take more steps, and return the Ritz values, largest in size first, with their vectors in the basis."""

    @abc.abstractmethod
    def residuals(self, rotation: np.ndarray) -> np.ndarray:
        """Return the lengths of the residuals of these Ritz vectors."""

    def converge(self, wanted: int, tolerance: float) -> tuple[np.ndarray, np.ndarray]:
        """Step on until the residuals are this share of the last wanted value. Returns the vectors as rows."""
        steps = self.first_steps * wanted + 20
        while True:
            values, rotation = self.advance(steps)
            values, rotation = values[:wanted], rotation[:, :wanted]
            real = np.abs(values) > _ROUNDING * abs(values[0])  # the others are rounding errors, and never settle
            unconverged = np.sum(self.residuals(rotation)[real] > tolerance * np.abs(values[real]).min(initial=np.inf))
            if not unconverged or self.end + self.width > self.basis.shape[1]:
                return values, _combined(rotation.T.astype(np.float32), self.basis[self.first : self.end])
            steps = 20 + int(0.8 * (self.end - self.first) * min(1, unconverged / max(1, wanted - unconverged)))

    def reserve(self, stop: int) -> None:
        """Make room for the steps up to row `stop`."""
        if stop + self.width > len(self.basis):
            filled = self.basis[: self.end + self.width]
            self.basis = aligned(2 * stop, filled.shape[1])  # untouched rows take no memory
            self.basis[: len(filled)] = filled


class BlockLanczos(Krylov):
    """Lanczos's method with `width` vectors to a step. It needs more of them, but reads the operator less often.

    `multiply` applies the operator to the columns of an array.
    """

    first_steps = 4

    def __init__(self, multiply: Callable[[np.ndarray], np.ndarray], deflated: np.ndarray, width: int) -> None:
        super().__init__(deflated)
        self.multiply, self.width = multiply, width
        self.projected = np.zeros((width, 0))
        start = np.random.default_rng(1).standard_normal((width, deflated.shape[1]), np.float32)
        self.basis = np.vstack([deflated, _orthonormal(start, deflated)])

    def advance(self, steps: int) -> tuple[np.ndarray, np.ndarray]:
        """Take more steps, and return the Ritz values, largest in size first, with their vectors in the basis."""
        n, width = self.basis.shape[1], self.width
        stop = self.end + width * min(-(-steps // width), (n - self.end) // width)
        self.reserve(stop)
        self.projected = np.pad(self.projected, (0, stop - self.end))
        noise = np.lib.stride_tricks.sliding_window_view(self.noise, n)
        for start in range(self.end, stop, width):
            end, place = start + width, start - self.first
            new = self.multiply(self.basis[start:end].T).T + noise[start:end]
            recent = self.basis[max(0, start - width) : end]
            self.basis[end : end + width] = _orthonormal(_without(new, recent), self.basis[:end])
            self.projected[place : place + 2 * width, place : place + width] = _overlaps(
                self.basis[start : end + width], new
            )
        self.end = stop
        return largest_first(*np.linalg.eigh(self.projected[:-width]))

    def residuals(self, rotation: np.ndarray) -> np.ndarray:
        """Return the lengths of the residuals of these Ritz vectors."""
        width = self.width
        return np.linalg.norm(self.projected[-width:, -width:] @ rotation[-width:], axis=0)


def _orthonormal(rows: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """Return orthonormal rows that span what these add to an orthonormal basis."""
    for attempt in range(4):
        wide = rows.astype(np.float64)
        squares, axes = np.linalg.eigh(wide @ wide.T)
        rows = ((axes / np.sqrt(np.maximum(squares, 1e-14 * squares[-1] + 1e-60))).T @ wide).astype(np.float32)
        if attempt and squares[0] > 0.5:
            break
        rows = _without(rows, basis)
    return rows


def _without(rows: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """Take out of each row its part in an orthonormal basis."""
    return rows - _combined(_overlaps(basis, rows).T, basis)


def _overlaps(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return `first @ second.T`, summed over fixed blocks so that the number of threads plays no part."""
    blocks = threads.spans(first.shape[1], _COLUMNS)
    return np.sum(threads.run(lambda block: first[:, block] @ second[:, block].T, blocks), axis=0)


def _combined(weights: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return `weights @ rows`, on all threads."""
    out = np.empty((len(weights), rows.shape[1]), np.float32)
    threads.run(lambda block: np.matmul(weights, rows[:, block], out[:, block]), threads.spans(out.shape[1], _COLUMNS))
    return out


def largest_first(values: np.ndarray, vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Order eigenpairs by the size of their values."""
    order = np.argsort(-np.abs(values))
    return values[order], vectors[:, order]
