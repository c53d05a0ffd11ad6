"""Read and annotate backed and lazy AnnData without loading their matrices."""

import sys
from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from vae_eval._call import once

if TYPE_CHECKING:
    from anndata import AnnData
    from mudata import MuData

type Data = AnnData | MuData


def is_dask(array: object) -> bool:
    """Say whether this is a Dask array."""
    return "dask.array" in sys.modules and isinstance(array, sys.modules["dask.array"].Array)


def loaded(value: Any) -> Any:
    """Bring a lazily read table or array into memory, or all those of a nested dictionary."""
    if type(value).__name__ == "Dataset2D":
        return value.to_memory()
    if isinstance(value, Mapping):
        return {key: loaded(item) for key, item in value.items()}
    return value.compute() if is_dask(value) else value


def column_of(table: Any, key: Hashable) -> pd.Series:
    """Return one column of a table that may have been read lazily."""
    return table[key] if isinstance(table, pd.DataFrame) else loaded(table[[key]])[key]


def stored(adata: AnnData, layer: str | None) -> tuple[Any, np.ndarray | None, np.ndarray | None]:
    """Return `X` or a layer, unread, with the rows and columns of it that `adata` has (`None` for all).

    Accessing the matrix of a backed view would load all of it.
    """
    if adata.is_view and _on_disk(source := _matrix(adata._adata_ref, layer)):
        rows, columns = (
            None if isinstance(index, slice) and index.indices(n) == (0, n, 1) else np.arange(n)[index]
            for n, index in zip(source.shape, (adata._oidx, adata._vidx), strict=True)
        )
        return source, rows, columns
    # A view in memory is copied on each access, so cache it, along with `adata` so that its id is not reused.
    return once(("values of", id(adata), layer), lambda: (adata, _matrix(adata, layer)))[1], None, None


def has_x(adata: AnnData) -> bool:
    """Say whether there are values in `X`, without reading them."""
    parent = adata._adata_ref if adata.is_view else adata
    return bool(adata.n_vars) and _matrix(parent, None) is not None


def set_uns(data: Data, key: str, value: object) -> None:
    """Set an entry of `uns`. A backed view stays a view, and its parent is not modified."""
    if _is_backed_view(data):
        data._uns = {**data.uns, key: value}
    else:
        data.uns[key] = value


def set_obs(data: Data, key: str, values: np.ndarray | pd.Categorical) -> None:
    """Set a column of `obs`, in the same way."""
    if _is_backed_view(data):
        data._obs = loaded(data.obs).copy()
    data.obs[key] = values


def _matrix(adata: AnnData, layer: str | None) -> Any:
    if layer is not None:
        return adata.layers[layer]
    try:
        return adata.X
    except KeyError:  # a backed file that has none
        return None


def _on_disk(source: object) -> bool:
    return hasattr(source, "group") or type(source).__module__.startswith(("h5py", "zarr", "vae_eval"))


def _is_backed_view(data: Data) -> bool:
    # anndata copies a view before changing it, which for a backed one fails or loads the data.
    if not data.is_view:
        return False
    if hasattr(data, "mod"):
        return data.isbacked or any(map(_is_backed_view, data.mod.values()))
    return data.isbacked or _on_disk(_matrix(data._adata_ref, None))
