"""Parts of data on disk, in forms that AnnData and scvi-tools accept."""

import copy
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import anndata
import numpy as np
import pandas as pd
from anndata.abc import CSRDataset
from scipy import sparse

from vae_eval._on_disk import has_x, loaded
from vae_eval.data.storage.matrix import Block, Matrix, dense

if TYPE_CHECKING:
    from mudata import MuData


@CSRDataset.register  # not a subclass, which must be one group of a file
class Subset:
    """Some rows and columns of a matrix, read when they are asked for. A `Matrix` made of it reads the original."""

    format = "csr"

    def __init__(self, matrix: Matrix, rows: np.ndarray | None, columns: np.ndarray) -> None:
        self.matrix = (matrix if rows is None else matrix.take(rows)).select(columns)
        self.shape = self.matrix.shape
        self.dtype = np.dtype(np.float32)

    def __getitem__(self, index: Any) -> sparse.csr_matrix:
        rows, columns = index if isinstance(index, tuple) else (index, slice(None))
        block = sparse.csr_matrix(self.matrix.read(np.arange(self.shape[0])[rows].ravel()))
        return block[:, columns if isinstance(columns, slice) else np.ravel(columns)]

    def to_memory(self) -> sparse.csr_matrix:
        """Read all of it."""
        return self[:]


def load_cells(adata: anndata.AnnData, rows: np.ndarray, columns: np.ndarray) -> anndata.AnnData:
    """Copy some cells and genes into memory. anndata's `to_memory` would close the file that they came from."""

    def values(matrix: Matrix) -> Block:
        block = matrix.select(columns).read(rows)
        return sparse.csr_matrix(block, copy=True) if sparse.issparse(block) else dense(block)

    return rebuilt(adata, rows, columns, values, copy.deepcopy(loaded(adata.uns)))


def load_mudata_cells(mdata: MuData, rows: np.ndarray) -> MuData:
    """Copy some cells of a MuData into memory."""
    names = mdata.obs_names[rows]
    mods = {}
    for name, adata in mdata.mod.items():
        positions = adata.obs_names.get_indexer(names)
        mods[name] = load_cells(adata, positions[positions >= 0], np.arange(adata.n_vars))
    cells = type(mdata)(mods)[names].copy()
    cells.obs = mdata.obs.iloc[rows].copy()
    return cells


def rebuilt(
    adata: anndata.AnnData,
    rows: np.ndarray | None,
    columns: np.ndarray,
    values: Callable[[Matrix], Any],
    uns: dict[str, Any],
) -> anndata.AnnData:
    """Make an AnnData of these rows (`None` for all) and columns, with `values(matrix)` in place of each matrix."""

    def by_cell(table: Any) -> Any:
        return loaded(table if rows is None else getattr(table, "iloc", table)[rows])

    obs: pd.DataFrame = by_cell(adata.obs).copy()
    for key in obs.select_dtypes("category") if rows is not None else ():
        obs[key] = obs[key].cat.remove_unused_categories()
    return anndata.AnnData(
        values(Matrix.of(adata)) if has_x(adata) else None,
        obs,
        loaded(adata.var).iloc[columns].copy(),
        uns,
        obsm={name: by_cell(table) for name, table in adata.obsm.items()},
        layers={name: values(Matrix.of(adata, name)) for name in adata.layers if name is not None},
    )
