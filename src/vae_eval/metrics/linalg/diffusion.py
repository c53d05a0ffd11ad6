"""Diffusion maps of a neighbour graph."""

import math

import numpy as np
from scipy import linalg, sparse

from vae_eval.kernels.chebyshev import WIDTH, polynomial
from vae_eval.kernels.distances import aligned
from vae_eval.kernels.lanczos import extend
from vae_eval.metrics.linalg.krylov import BlockLanczos, Krylov, largest_first

_DENSE_UP_TO = 300
_BLOCKS_FROM = 3_000
_NEGLIGIBLE = 1e-8
_STATIONARY = 1 - 2e-7
_PILOT_STEPS = 48
_LARGEST_GAIN = 100
_MAX_DEGREE = 99
_TOLERANCE = 1e-3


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
        solver = _Lanczos if n < _BLOCKS_FROM else _in_blocks
        gains, vectors = solver(matrix, deflated, degree, edge).converge(wanted, _TOLERANCE)
        if abs(gains[-1]) > 1:  # otherwise the edge was set too high, and the polynomial hid some of the values
            return np.sign(gains) * edge * np.cosh(np.arccosh(np.abs(gains)) / degree), vectors
    return plain.converge(wanted, _TOLERANCE)


class _Lanczos(Krylov):
    """Lanczos's method, a vector at a time, on the Chebyshev polynomial of `matrix / edge` of an odd degree."""

    def __init__(self, matrix: sparse.csr_array, deflated: np.ndarray, degree: int, edge: float) -> None:
        super().__init__(deflated)
        n = matrix.shape[0]
        self.matrix, self.degree = _scaled(matrix, edge), degree
        self.diagonal, self.off_diagonal = np.zeros((2, n))
        self.buffer = aligned(3, 2 * n)
        self.buffer[2] = self.noise
        start = self.rng.standard_normal(n, np.float32)
        start -= deflated.T @ (deflated @ start)
        self.basis = np.vstack([deflated, start / np.linalg.norm(start)])

    def advance(self, steps: int) -> tuple[np.ndarray, np.ndarray]:
        stop = min(self.end + steps, self.basis.shape[1])
        self.reserve(stop)
        extend(*self.matrix, self.degree, self.basis, self.end, stop, self.diagonal, self.off_diagonal, self.buffer)
        self.end = stop
        return largest_first(
            *linalg.eigh_tridiagonal(self.diagonal[self.first : stop], self.off_diagonal[self.first : stop - 1])
        )

    def residuals(self, rotation: np.ndarray) -> np.ndarray:
        return np.abs(rotation[-1]) * self.off_diagonal[self.end - 1]


def _in_blocks(matrix: sparse.csr_array, deflated: np.ndarray, degree: int, edge: float) -> Krylov:
    """Set up the same problem as `_Lanczos`, with several vectors to a step."""
    arrays, block = _scaled(matrix, edge), aligned(2, matrix.shape[0], WIDTH)

    def multiply(columns: np.ndarray) -> np.ndarray:
        block[0], block[1] = columns, 0
        polynomial(*arrays, degree, block[0], block[1])
        return block[1]

    return BlockLanczos(multiply, deflated, WIDTH)


def _scaled(matrix: sparse.csr_array, edge: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    return matrix.indptr.astype(np.uint64), matrix.indices.astype(np.uint32), matrix.data / np.float32(edge)
