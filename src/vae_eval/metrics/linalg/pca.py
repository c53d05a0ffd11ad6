"""Principal components, fitted on one dense or sparse block of cells and applied to any other."""

from dataclasses import dataclass

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.linalg import LinearOperator, eigsh

from vae_eval.data.storage.matrix import Block
from vae_eval.kernels.products import column_sums, gram
from vae_eval.kernels.threads import spans

_TILE_VALUES = 2**21
_LARGEST_OFFSET = 10.0  # standard deviations
_MAX_COVARIANCE_FEATURES = 2_500
_MAX_SCALED = 10.0  # standard deviations, as in scanpy's tutorials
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
        mean, loadings = self.mean.astype(block.dtype), self.loadings.astype(block.dtype)
        if sparse.issparse(block):
            return (block @ loadings - self.mean @ self.loadings).astype(np.float32)
        return np.concatenate([(block[rows] - mean) @ loadings for rows in _tiles(block)], dtype=np.float32)


def fit_pca(block: Block, n_components: int, *, scale: bool = False) -> PCA:
    """Find the leading principal components of a dense or CSR block of floats, which is never made dense whole.

    With `scale`, features get unit variance and are capped at 10 standard deviations above their mean.
    Components without variance are dropped, so there may be fewer than were asked for, or none.
    """
    mean, deviation = moments(block)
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
    squares, vectors = _leading(block, mean, weights, n_components, centre_last)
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
    block: Block, mean: np.ndarray, weights: np.ndarray, k: int, centre_last: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the `k` largest eigenpairs of the scatter matrix of the centred and weighted features."""
    n_features = block.shape[1]
    few_components = 10 * k < n_features
    if few_components and n_features > _MAX_COVARIANCE_FEATURES:

        def times(vector: np.ndarray) -> np.ndarray:
            weighted = vector.ravel() * weights
            scores = block @ weighted.astype(block.dtype) - mean @ weighted
            return (block.T @ scores.astype(block.dtype) - mean * scores.sum()) * weights

        scatter = LinearOperator((n_features, n_features), times, dtype=np.float32)
    elif sparse.issparse(block) and centre_last:
        scatter = gram(block)
        centre = (mean * np.sqrt(block.shape[0])).astype(np.float32)
        scatter -= centre[:, None] * centre
        scatter *= weights.astype(np.float32)
        scatter *= weights.astype(np.float32)[:, None]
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
    start = np.random.default_rng(0).standard_normal(n_features, np.float32)
    squares, vectors = eigsh(scatter, k, which="LA", v0=start, tol=1e-6)
    return squares.astype(np.float64), vectors.astype(np.float64)


def _capped(block: Block, ceiling: np.ndarray | None) -> Block:
    if ceiling is None:
        return block
    if not sparse.issparse(block):
        return np.minimum(block, ceiling)
    values = ceiling[block.indices]
    return sparse.csr_array((np.minimum(block.data, values, out=values), block.indices, block.indptr), block.shape)


def _tiles(block: Block) -> list[slice]:
    return spans(block.shape[0], max(256, _TILE_VALUES // block.shape[1]))
