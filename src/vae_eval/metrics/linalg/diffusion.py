"""Diffusion maps of a neighbour graph."""

import math

import numpy as np
from scipy import linalg, sparse

from vae_eval.kernels import threads
from vae_eval.kernels.chebyshev import WIDTH, polynomial
from vae_eval.kernels.distances import aligned
from vae_eval.kernels.lanczos import extend

_DENSE_UP_TO = 300
_BLOCKS_FROM = 3_000
_NEGLIGIBLE = 1e-8
_STATIONARY = 1 - 2e-7
_PILOT_STEPS = 48
_LARGEST_GAIN = 100
_MAX_DEGREE = 99
_TOLERANCE = 1e-3
_COLUMNS = 4_096


def diffusion_map(graph: sparse.csr_array, components: np.ndarray, n_dims: int) -> np.ndarray:
    """Embed a symmetric graph so that distances are diffusion distances summed over all times.

    `components` numbers its connected components from 0. The coordinates are the eigenvectors of the density-normalised
    transition matrix (Coifman and Lafon 2006) whose eigenvalues λ are largest in size, each times λ / (1 − λ).
    Those with λ = 1, one per component, are left as they are.
    """
    n = graph.shape[0]
    per_row = np.diff(graph.indptr)
    weights = graph.data.astype(np.float64)
    density = np.add.reduceat(weights, graph.indptr[:-1])
    kernel = sparse.csr_array((weights, graph.indices, graph.indptr), graph.shape)
    mass = np.sqrt(kernel @ (1 / density) / density)
    weights = weights / (np.repeat(density * mass, per_row) * (density * mass)[graph.indices])
    weights[weights < _NEGLIGIBLE] = 0  # subnormal numbers would slow every product
    transitions = sparse.csr_array((weights.astype(np.float32), graph.indices, graph.indptr), graph.shape)

    stationary = np.zeros((components.max() + 1, n), np.float32)
    stationary[components, np.arange(n)] = mass / np.sqrt(np.bincount(components, mass**2))[components]
    wanted = min(n_dims, n - 1) - len(stationary)
    if wanted < 1:
        return np.ascontiguousarray(stationary.T)
    values, vectors = leading_eigenpairs(transitions, stationary, wanted)
    vectors *= np.divide(values, 1 - values, out=np.ones_like(values), where=values < _STATIONARY)[:, None]
    return np.ascontiguousarray(np.vstack([stationary, vectors]).T)


def leading_eigenpairs(matrix: sparse.csr_array, deflated: np.ndarray, wanted: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the eigenvalues of largest size with their vectors as rows, apart from the `deflated` ones of value 1.

    The matrix is symmetric float32, with its spectrum in [−1, 1]. Where the wanted values crowd near 1, as in few
    dimensions, Lanczos's method runs on a polynomial of the matrix that spreads them, so its basis stays small.
    """
    n = matrix.shape[0]
    if n <= max(_DENSE_UP_TO, 2 * (wanted + len(deflated))):
        values, vectors = np.linalg.eigh(matrix.toarray() - deflated.T @ deflated)
        best = np.argsort(-np.abs(values))[:wanted]
        return values[best].astype(np.float64), vectors.T[best]

    plain = _Lanczos(matrix, deflated, 1, 1.0)
    nodes, rotation = plain.advance(_PILOT_STEPS)
    # Gauss quadrature: squared first components estimate the share of eigenvalues at each node.
    outside = np.cumsum(rotation[0] ** 2) * n
    edge = abs(nodes[min(int(np.searchsorted(outside, 1.5 * wanted)) + 1, len(nodes) - 1)])
    steepness = math.acosh(1 / np.clip(edge, 1e-3, 1 - 1e-6))
    degree = (min(_MAX_DEGREE, int(math.acosh(_LARGEST_GAIN) / steepness)) - 1) | 1
    if degree > 1:
        gains, vectors = (_Lanczos if n < _BLOCKS_FROM else _BlockLanczos)(matrix, deflated, degree, edge).converge(
            wanted
        )
        if abs(gains[-1]) > 1:  # otherwise the edge was set too high, and the polynomial hid some of the values
            return np.sign(gains) * edge * np.cosh(np.arccosh(np.abs(gains)) / degree), vectors
    return plain.converge(wanted)


class _Lanczos:
    """A growing Krylov basis for the Chebyshev polynomial of `matrix / edge` of an odd degree."""

    width, first_steps = 1, 2

    def __init__(self, matrix: sparse.csr_array, deflated: np.ndarray, degree: int, edge: float) -> None:
        n = matrix.shape[0]
        rng = np.random.default_rng(0)
        self.matrix = matrix.indptr.astype(np.uint64), matrix.indices.astype(np.uint32), matrix.data / np.float32(edge)
        self.degree = degree
        self.first = self.end = len(deflated)
        self.diagonal, self.off_diagonal = np.zeros((2, n))
        self.buffer = aligned(3, 2 * n)
        self.buffer[2] = rng.standard_normal(2 * n) * 1e-8 / math.sqrt(n)
        start = rng.standard_normal(n, np.float32)
        start -= deflated.T @ (deflated @ start)
        self.basis = np.vstack([deflated, start / np.linalg.norm(start)])

    def advance(self, steps: int) -> tuple[np.ndarray, np.ndarray]:
        """Take more steps, and return the Ritz values, largest in size first, with their vectors in the basis."""
        stop = min(self.end + steps, self.basis.shape[1])
        self.reserve(stop)
        extend(*self.matrix, self.degree, self.basis, self.end, stop, self.diagonal, self.off_diagonal, self.buffer)
        self.end = stop
        return _largest_first(
            *linalg.eigh_tridiagonal(self.diagonal[self.first : stop], self.off_diagonal[self.first : stop - 1])
        )

    def converge(self, wanted: int) -> tuple[np.ndarray, np.ndarray]:
        """Step on until the leading Ritz pairs have small residuals, and return them."""
        steps = self.first_steps * wanted + 20
        while True:
            values, rotation = self.advance(steps)
            values, rotation = values[:wanted], rotation[:, :wanted]
            unconverged = np.sum(self.residuals(rotation) > _TOLERANCE * abs(values[-1]))
            if not unconverged or self.exhausted:
                return values, _combined(rotation.T.astype(np.float32), self.basis[self.first : self.end])
            steps = 20 + int(0.8 * (self.end - self.first) * min(1, unconverged / max(1, wanted - unconverged)))

    def residuals(self, rotation: np.ndarray) -> np.ndarray:
        return np.abs(rotation[-1]) * self.off_diagonal[self.end - 1]

    @property
    def exhausted(self) -> bool:
        return self.end + self.width > self.basis.shape[1]

    def reserve(self, stop: int) -> None:
        if stop + self.width > len(self.basis):
            filled = self.basis[: self.end + self.width]
            self.basis = aligned(2 * stop, filled.shape[1])  # untouched rows take no memory
            self.basis[: len(filled)] = filled


class _BlockLanczos(_Lanczos):
    """The same with several vectors to a step. It needs more of them, but reads the matrix and the basis less often."""

    width, first_steps = WIDTH, 4

    def __init__(self, matrix: sparse.csr_array, deflated: np.ndarray, degree: int, edge: float) -> None:
        super().__init__(matrix, deflated, degree, edge)
        self.projected = np.zeros((WIDTH, 0))
        start = np.random.default_rng(1).standard_normal((WIDTH, matrix.shape[0]), np.float32)
        self.basis = np.vstack([deflated, _orthonormal(start, deflated)])

    def advance(self, steps: int) -> tuple[np.ndarray, np.ndarray]:
        """Take more steps, and return the Ritz values, largest in size first, with their vectors in the basis."""
        n = self.basis.shape[1]
        stop = self.end + WIDTH * min(-(-steps // WIDTH), (n - self.end) // WIDTH)
        self.reserve(stop)
        self.projected = np.pad(self.projected, (0, stop - self.end))
        block = aligned(2, n, WIDTH)
        for start in range(self.end, stop, WIDTH):
            end = start + WIDTH
            place = start - self.first
            block[0], block[1] = self.basis[start:end].T, 0
            polynomial(*self.matrix, self.degree, block[0], block[1])
            new = block[1].T + self.noise(start)
            recent = self.basis[max(0, start - WIDTH) : end]
            self.basis[end : end + WIDTH] = _orthonormal(_without(new, recent), self.basis[:end])
            self.projected[place : place + 2 * WIDTH, place : place + WIDTH] = _overlaps(
                self.basis[start : end + WIDTH], new
            )
        self.end = stop
        return _largest_first(*np.linalg.eigh(self.projected[:-WIDTH]))

    def noise(self, step: int) -> np.ndarray:
        """Return rows at the level of rounding, which keep the basis growing in an invariant subspace."""
        n = self.basis.shape[1]
        return np.lib.stride_tricks.sliding_window_view(self.buffer[2], n)[step : step + WIDTH]

    def residuals(self, rotation: np.ndarray) -> np.ndarray:
        return np.linalg.norm(self.projected[-WIDTH:, -WIDTH:] @ rotation[-WIDTH:], axis=0)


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


def _largest_first(values: np.ndarray, vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    order = np.argsort(-np.abs(values))
    return values[order], vectors[:, order]
