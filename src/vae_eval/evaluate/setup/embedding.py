"""An embedding of cells, with its neighbour graph searched once."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from vae_eval._on_disk import Data, loaded
from vae_eval._team import Turn
from vae_eval.data.names import listing, lookup
from vae_eval.data.storage.matrix import Matrix, dense, table_values
from vae_eval.kernels.neighbors import nearest

_MAX_VALUES = 2**29


@dataclass(eq=False)
class Embedding:
    """Finite coordinates, one row per cell of `Setup.cells`. Never write to `values`."""

    name: str
    values: np.ndarray
    _graph: tuple[np.ndarray, np.ndarray] | None = field(default=None, repr=False)
    _subsets: dict[bytes | int, Embedding] = field(default_factory=dict, repr=False)
    _searching: Turn = field(default_factory=Turn, repr=False)

    @property
    def n_dims(self) -> int:
        """The number of dimensions."""
        return self.values.shape[1]

    def neighbors(self, k: int) -> tuple[np.ndarray, np.ndarray]:
        """Return indices and distances of each cell's `k` nearest neighbours, reusing an earlier, wider search."""
        with self._searching:
            if self._graph is None or self._graph[0].shape[1] < k:
                self._graph = nearest(self.values, k)
            return self._graph[0][:, :k], self._graph[1][:, :k]

    def forget_neighbors(self) -> None:
        """Free the graphs, which take far more memory than the coordinates."""
        self._graph = None
        for subset in self._subsets.values():
            subset.forget_neighbors()

    def subset(self, keep: np.ndarray) -> Embedding:
        """Keep the cells of a boolean mask. The same mask gives the same object, and so the same graph."""
        if keep.all():
            return self
        return self._subsets.setdefault(np.packbits(keep).tobytes(), Embedding(self.name, self.values[keep]))

    def leading(self, n_dims: int) -> Embedding:
        """Keep the first dimensions. The same number gives the same object."""
        if n_dims >= self.n_dims:
            return self
        return self._subsets.setdefault(n_dims, Embedding(self.name, self.values[:, :n_dims].copy()))


def read_embedding(data: Data, key: str, rows: np.ndarray) -> Embedding:
    """Read these rows of an `obsm` entry, or of `"X"`."""
    if isinstance(key, str) and key == "X" and key not in data.obsm:
        matrix = Matrix.of(data)
        source = matrix.source
    else:
        matrix, source = None, loaded(lookup(data.obsm, key, "adata.obsm"))
    source = table_values(source) if isinstance(source, pd.DataFrame) else source
    source = source[:, None] if len(source.shape) == 1 else source
    if len(source.shape) != 2 or source.shape[1] == 0 or np.dtype(source.dtype).kind not in "biuf":
        raise ValueError(f"{key!r} is no embedding: it must be a numeric table of cells × dimensions.")
    matrix = matrix or Matrix(source, pd.RangeIndex(source.shape[1]), key)
    if len(rows) * matrix.shape[1] > _MAX_VALUES:
        raise ValueError(
            f"{key!r} has {matrix.shape[1]:,} dimensions for {len(rows):,} cells, over the limit of "
            f"{_MAX_VALUES:,} values. Reduce it first, for instance by PCA."
        )
    if isinstance(source, np.ndarray):  # float64 is kept: it may hold a large offset
        values = np.asarray(source)[rows].astype(np.result_type(source.dtype, np.float32), copy=False)
    else:
        values = dense(matrix.read(rows))
    return finite_embedding(key, values, data, rows)


def finite_embedding(name: str, values: np.ndarray, data: Data, rows: np.ndarray) -> Embedding:
    """Refuse coordinates that are NaN or infinite, naming the cells."""
    broken = ~np.isfinite(values).all(axis=1)
    if broken.any():
        raise ValueError(
            f"There are NaN or infinite values in {name!r} for {broken.sum():,} cells "
            f"({listing(data.obs_names[rows[broken]])}). Remove those cells, or compute it again."
        )
    return Embedding(name, values)
