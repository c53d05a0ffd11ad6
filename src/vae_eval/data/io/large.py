"""Open a file while leaving its large matrices on disk, and write such data without loading those."""

import contextlib
import functools
import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import anndata
import h5py
from anndata.experimental import read_dispatched
from scipy import sparse

from vae_eval._on_disk import Data
from vae_eval.data.storage.readers import in_memory

_LARGE_VALUES = 2**22
_COPIED_VALUES = 2**22
_MATRIX = re.compile(r"/?(mod/[^/]+/)?(X|raw/X|layers/[^/]+)")


def open_large(path: Path) -> Data | None:
    """Open an h5ad, h5mu or zarr file. Returns `None` if it has no large matrix, or a format from before 2020."""
    with contextlib.ExitStack() as stack:
        if path.suffix.lower() == ".zarr":
            import zarr

            root: Any = zarr.open_group(path, mode="r")
        else:
            root = stack.enter_context(h5py.File(path, "r"))
        groups = [root["mod"][name] for name in root["mod"]] if "mod" in root else [root]
        matrices = [group[name] for group in groups for name in ("X", "raw/X") if name in group]
        matrices += [group["layers"][name] for group in groups if "layers" in group for name in group["layers"]]
        if "obs" not in root or "encoding-type" not in root["obs"].attrs or not any(map(_is_large, matrices)):
            return None
        if path.suffix.lower() == ".h5mu":
            import mudata

            order = [name for name in root["mod"].attrs.get("mod-order", ()) if name in root["mod"]]
            names = dict.fromkeys([*order, *root["mod"]])
            mods = {name: anndata.AnnData(**_read_elements(root["mod"][name])) for name in names}
            data = mudata.MuData(mods, axis=root.attrs.get("axis", 0), **_read_elements(root))
        else:
            data = anndata.AnnData(**_read_elements(root))
        stack.pop_all()  # the file closes with the last of its matrices
        return data


def write_in_blocks(data: Data, path: Path) -> None:
    """Write h5ad or h5mu: first with empty placeholders for the matrices on disk, then those a block at a time."""
    on_disk = [(name, x, replace) for name, x, replace in _matrices(data) if x is not None and not in_memory(x)]
    with contextlib.ExitStack() as stack:
        for _, matrix, replace in on_disk:
            replace(sparse.csr_matrix(matrix.shape, dtype="float32"))
            stack.callback(replace, matrix)
        data.write(path)
    with h5py.File(path, "r+") as file:
        for name, matrix, _ in on_disk:
            del file[name]
            _copy(getattr(matrix, "group", matrix), file, name)


def _is_large(node: Any) -> bool:
    if node.attrs.get("encoding-type") in ("csr_matrix", "csc_matrix"):
        node = node["data"]
    return math.prod(getattr(node, "shape", ())) > _LARGE_VALUES


def _read_elements(group: Any) -> dict[str, Any]:
    def read(function: Callable[[Any], Any], name: str, node: Any, **_: Any) -> Any:
        if not (_MATRIX.fullmatch(name) and _is_large(node)):
            return function(node)
        return node if hasattr(node, "shape") else anndata.io.sparse_dataset(node)

    return {key: read_dispatched(group[key], read) for key in group if key != "mod"}


def _matrices(data: Data) -> Iterator[tuple[str, Any, Callable[[Any], None]]]:
    """Yield each matrix with its name in a file, and the function that replaces it."""
    for mod, adata in getattr(data, "mod", {None: data}).items():
        prefix = "" if mod is None else f"mod/{mod}/"
        yield f"{prefix}X", adata.X, functools.partial(setattr, adata, "X")
        for layer in filter(None, list(adata.layers)):
            yield f"{prefix}layers/{layer}", adata.layers[layer], functools.partial(_set_layer, adata, layer)
        if adata.raw is not None:
            yield f"{prefix}raw/X", adata.raw.X, functools.partial(setattr, adata.raw, "_X")


def _set_layer(adata: anndata.AnnData, layer: str, matrix: object) -> None:
    adata.layers[layer] = matrix


def _copy(node: Any, group: h5py.Group, name: str) -> None:
    if hasattr(node, "shape"):
        copy = group.create_dataset(name, node.shape, node.dtype)
        height = (node.chunks or (1,))[0]
        step = height * max(1, _COPIED_VALUES // (height * max(1, math.prod(node.shape[1:]))))
        for start in range(0, node.shape[0], step):
            copy[start : start + step] = node[start : start + step]
    else:
        copy = group.create_group(name)
        for key in node:
            _copy(node[key], copy, key)
    copy.attrs.update(node.attrs)
