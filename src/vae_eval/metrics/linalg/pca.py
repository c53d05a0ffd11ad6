"""Principal components, fitted on one dense or sparse block of cells and applied to any other."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.linalg import LinearOperator, eigsh

from vae_eval._team import Memo
from vae_eval.data.storage.matrix import Block
from vae_eval.kernels import threads
from vae_eval.kernels.products import DENSE_COLUMNS, cap_columns, column_sums, gram, times_dense, times_symmetric
from vae_eval.metrics.linalg.krylov import BlockLanczos

type Gram = Callable[[Block], np.ndarray]

_TILE_VALUES = 2**21
_LARGEST_OFFSET = 10.0  # standard deviations
_MAX_COVARIANCE_FEATURES = 2_500
_FEWEST_AMONG_CELLS = 1_000  # so that a Krylov basis has room to converge
_TOLERANCE = 1e-4
_MAX_SCALED = 10.0  # standard deviations, as in scanpy's tutorials
_FEW_CAPPED = 0.005  # of the values: up to here, correcting the Gram matrix costs less than computing another
_NO_VARIANCE = 1e-6  # of the first component's: what single precision cannot tell from zero


@dataclass(frozen=True)
class PCA:
    """A fitted PCA: `(min(x, ceiling) - mean) @ loadings`, with any scaling of features folded into the loadings."""

    mean: np.ndarray
    loadings: np.ndarray
    variances: np.ndarray
    ceiling: np.ndarray | None = None

    def project(self, block: Block) -> np.ndarray:
        """Return the float32 coordinates of a dense or CSR block of cells."""
        block = _capped(block, self.ceiling)
        if sparse.issparse(block):
            product = times_dense(block, self.loadings) if block.dtype == np.float32 else block @ self.loadings
            return (product - self.mean @ self.loadings).astype(np.float32)
        mean, loadings = self.mean.astype(block.dtype), self.loadings.astype(block.dtype)
        return np.concatenate([(block[rows] - mean) @ loadings for rows in _tiles(block)], dtype=np.float32)


def fit_pca(block: Block, n_components: int, *, scale: bool = False) -> PCA:
    """Find the leading principal components of a dense or CSR block of floats, which is never made dense whole.

    With `scale`, features get unit variance and are capped at 10 standard deviations above their mean.
    Components without variance are dropped, so there may be fewer than were asked for, or none.
    """
    return _fit(block, moments(block), n_components, scale, gram)


def fit_pcas(block: Block, n_components: int, scales: Sequence[bool]) -> list[PCA]:
    """Return `fit_pca` for each of `scales`. They share the Gram matrix, which is most of the work."""
    memo, spread = Memo(), moments(block)

    def gram_of(capped: Block) -> np.ndarray:
        changed = np.flatnonzero(capped.data != block.data) if capped is not block else np.empty(0, int)
        if len(changed) > _FEW_CAPPED * block.nnz:
            return gram(capped)
        products = memo.get("gram", lambda: gram(block)).copy()
        # Capping takes E from X, and so EᵀM + MᵀE from XᵀX, where M lies halfway.
        rows = (np.searchsorted(block.indptr, changed, "right") - 1).astype(block.indices.dtype)
        excess = sparse.csr_array(
            (block.data[changed] - capped.data[changed], (block.indices[changed], rows)), block.shape[::-1]
        )
        if len(genes := np.flatnonzero(np.diff(excess.indptr))):
            correction = (excess[genes] @ block - excess[genes] @ excess.T / 2).toarray()
            products[genes] -= correction
            products[:, genes] -= correction.T
        return products

    return threads.run(lambda scale: _fit(block, spread, n_components, scale, gram_of), scales)


def _fit(block: Block, spread: tuple[np.ndarray, np.ndarray], n_components: int, scale: bool, gram_of: Gram) -> PCA:
    mean, deviation = spread
    varies = deviation > 1e-6 * np.abs(mean)
    weights = varies.astype(np.float64)
    ceiling = None
    if scale:
        weights /= np.where(varies, deviation, 1)
        ceiling = np.maximum(mean + _MAX_SCALED * deviation, 0).astype(block.dtype)
        block = _capped(block, ceiling)
        mean = moments(block)[0]
    n_components = min(n_components, int(varies.sum()), block.shape[0] - 1)
    if n_components < 1:
        return PCA(mean, np.zeros((len(mean), 0)), np.zeros(0), ceiling)
    # Centring last keeps the zeros, but would cancel the digits of a feature that lies far from zero.
    centre_last = bool((np.abs(mean) <= _LARGEST_OFFSET * deviation)[varies].all())
    squares, vectors = _leading(block, mean, weights, n_components, gram_of if centre_last else None)
    order = np.argsort(-squares)[: np.count_nonzero(squares > _NO_VARIANCE * squares.max())]
    vectors = vectors[:, order]
    vectors *= np.sign(vectors[np.abs(vectors).argmax(axis=0), np.arange(len(order))])
    return PCA(mean, np.ascontiguousarray(vectors * weights[:, None]), squares[order] / (block.shape[0] - 1), ceiling)


def moments(block: Block) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's mean and standard deviation, in double precision."""
    n_rows, n_columns = block.shape
    if sparse.issparse(block):
        sums, squares = column_sums(block.indices.astype(np.int32, copy=False), block.data, n_columns).T
        mean = sums / n_rows
        squares = np.maximum(squares - n_rows * mean**2, 0)
    else:
        mean = block.mean(axis=0, dtype=np.float64)
        squares = np.sum([np.square(block[rows] - mean).sum(axis=0) for rows in _tiles(block)], axis=0)
    return mean, np.sqrt(squares / max(1, n_rows - 1))


def _leading(
    block: Block, mean: np.ndarray, weights: np.ndarray, k: int, gram_of: Gram | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the `k` largest eigenpairs of the scatter matrix of the centred and weighted features."""
    n_features = block.shape[1]
    few_components = 10 * k < n_features
    if few_components and n_features > _MAX_COVARIANCE_FEATURES:
        return _leading_of_many(block, mean, weights, k)
    if sparse.issparse(block) and gram_of is not None:
        scatter = gram_of(block)
        centre = (mean * np.sqrt(block.shape[0])).astype(np.float32)
        factors = weights.astype(np.float32)
        for rows in threads.spans(n_features, 64):
            scatter[rows] = (scatter[rows] - centre[rows, None] * centre) * factors * factors[rows, None]
    else:
        scatter = np.zeros((n_features, n_features), np.float32)
        centre, factors = mean.astype(block.dtype), weights.astype(np.float32)
        for rows in _tiles(block):
            tile = block[rows].toarray() if sparse.issparse(block) else block[rows].copy()
            tile -= centre
            tile *= factors
            scatter += tile.T @ tile
    if not few_components or n_features < 200:
        return linalg.eigh(scatter.astype(np.float64), subset_by_index=(n_features - k, n_features - 1))
    operator = LinearOperator(scatter.shape, functools.partial(times_symmetric, scatter), dtype=np.float32)
    start = np.random.default_rng(0).standard_normal(n_features, np.float32)
    squares, vectors = eigsh(operator, k, which="LA", v0=start, tol=1e-6)
    return squares.astype(np.float64), vectors.astype(np.float64)


def _leading_of_many(block: Block, mean: np.ndarray, weights: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Do the same without forming the scatter matrix, and among the cells if they are fewer than the features."""
    n_cells, n_features = block.shape
    product: Callable[[Block, np.ndarray], np.ndarray]
    if sparse.issparse(block):  # centred within the products, to keep its zeros
        rows, centre, product = block.astype(np.float32, copy=False), mean.astype(np.float32), times_dense
        columns = sparse.csr_array(rows.T)
    else:
        rows, centre, product = np.empty(block.shape, np.float32), np.zeros(n_features, np.float32), np.matmul
        columns = np.subtract(block, mean, out=rows).T
    variance = np.mean((moments(block)[1] * weights) ** 2)
    scale = np.sqrt(variance * max(block.shape))  # makes the mean eigenvalue about 1
    factors = (weights / scale).astype(np.float32)[:, None]

    def scores(loadings: np.ndarray) -> np.ndarray:
        loadings = loadings * factors
        return product(rows, loadings) - centre @ loadings

    def loadings(scores: np.ndarray) -> np.ndarray:
        return product(columns, scores - scores.mean(axis=0)) * factors

    among_cells = max(_FEWEST_AMONG_CELLS, 10 * k) < n_cells < n_features
    inner, outer = (loadings, scores) if among_cells else (scores, loadings)
    nothing = np.empty((0, n_cells if among_cells else n_features), np.float32)
    squares, vectors = BlockLanczos(lambda x: outer(inner(x)), nothing, DENSE_COLUMNS).converge(k, _TOLERANCE)
    axes = (loadings(vectors.T) if among_cells else vectors.T).astype(np.float64)
    return squares * scale**2, axes / np.maximum(np.linalg.norm(axes, axis=0), 1e-30)


def _capped(block: Block, ceiling: np.ndarray | None) -> Block:
    if ceiling is None:
        return block
    if not sparse.issparse(block):
        return np.minimum(block, ceiling)
    values, indices = np.empty_like(block.data), block.indices.astype(np.int32, copy=False)
    threads.run(
        lambda span: cap_columns(indices[span], block.data[span], ceiling, values[span]),
        threads.spans(len(values), _TILE_VALUES // 4),
    )
    return sparse.csr_array((values, block.indices, block.indptr), block.shape)


def _tiles(block: Block) -> list[slice]:
    return threads.spans(block.shape[0], max(256, _TILE_VALUES // block.shape[1]))
