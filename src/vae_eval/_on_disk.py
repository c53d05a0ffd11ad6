"""Treat AnnData that lie on disk like those in memory: find their matrices, load their tables, and add to them."""

import sys
from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import pandas as pd

from vae_eval._call import once

if TYPE_CHECKING:
    from anndata import AnnData
    from mudata import MuData

Data: TypeAlias = "AnnData | MuData"


def is_dask(array: Any) -> bool:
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


def stored(adata: Any, layer: str | None) -> tuple[Any, np.ndarray | None, np.ndarray | None]:
    """Return `X` or a layer, unread, with the rows and columns of it that `adata` has (`None` for all).

    Asked for the matrix of a subset, anndata would read all of that from the file.
    """
    if adata.is_view and _on_disk(source := _matrix(adata._adata_ref, layer)):
        rows, columns = (
            None if isinstance(index, slice) and index.indices(n) == (0, n, 1) else np.arange(n)[index]
            for n, index in zip(source.shape, (adata._oidx, adata._vidx), strict=True)
        )
        return source, rows, columns
    # A subset in memory is copied each time that it is asked for. The key is the object's for as long as that lives.
    return once(("values of", id(adata), layer), lambda: (adata, _matrix(adata, layer)))[1], None, None


def has_x(adata: Any) -> bool:
    """Say whether there are values in `X`, without reading them."""
    whole = adata._adata_ref if adata.is_view else adata
    return bool(adata.n_vars) and _matrix(whole, None) is not None


def set_uns(data: Any, key: str, value: Any) -> None:
    """Set an entry of `uns`. A subset of a file stays one, and the data that it came from do not change."""
    if _is_subset_of_file(data):
        data._uns = {**data.uns, key: value}
    else:
        data.uns[key] = value


def set_obs(data: Any, key: str, values: Any) -> None:
    """Set a column of `obs`, in the same way."""
    if _is_subset_of_file(data):
        data._obs = loaded(data.obs).copy()
    data.obs[key] = values


def _matrix(adata: Any, layer: str | None) -> Any:
    if layer is not None:
        return adata.layers[layer]
    try:
        return adata.X
    except KeyError:  # a backed file that has none
        return None


def _on_disk(source: Any) -> bool:
    return hasattr(source, "group") or type(source).__module__.startswith(("h5py", "zarr", "vae_eval"))


def _is_subset_of_file(data: Any) -> bool:
    # To add anything to a subset anndata first copies it, which for a file it refuses or does in memory.
    if not data.is_view:
        return False
    if hasattr(data, "mod"):
        return data.isbacked or any(map(_is_subset_of_file, data.mod.values()))
    return data.isbacked or _on_disk(_matrix(data._adata_ref, None))
