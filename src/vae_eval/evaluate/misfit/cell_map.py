"""The sample of cells that a map of the latent is drawn from."""

import contextlib
from collections.abc import Mapping

import numpy as np
import pandas as pd

from vae_eval._on_disk import Data, loaded
from vae_eval.evaluate.setup.embedding import read_embedding
from vae_eval.evaluate.setup.setup import Setup
from vae_eval.metrics.misfit.layout import neighbours_kept, principal_axes

_MOST_DIMENSIONS = 20
_SAME_LATENT = 0.01  # of the latent's spread
_LEAST_KEPT = 0.4  # UMAPs of the latent kept 0.44 to 0.57, and those of PCA or of another run 0.21 to 0.36


def cell_map(setup: Setup, rows: np.ndarray, latent: np.ndarray, misfit: np.ndarray) -> tuple[pd.DataFrame, str | None]:
    """Tabulate cells with their place in the user's UMAP, whose key is returned too, or else with their latent."""
    table = pd.DataFrame({"misfit": misfit.astype(np.float32)})
    for column, groups in (("label", setup.labels), ("batch", setup.batches)):
        if groups is not None:
            table[column] = pd.Categorical.from_codes(groups.codes[rows], groups.names)
    if found := _umap_of(setup.data, rows, latent):
        key, places = found
        return table.assign(x=places[:, 0], y=places[:, 1]), key
    latent = latent if latent.shape[1] <= _MOST_DIMENSIONS else principal_axes(latent, _MOST_DIMENSIONS)
    return table.assign(**{f"z{dimension}": values for dimension, values in enumerate(latent.T)}), None


def _umap_of(data: Data, rows: np.ndarray, latent: np.ndarray) -> tuple[str, np.ndarray] | None:
    """Find a UMAP of this latent.

    scanpy records which `obsm` entry a neighbour graph was made from, but not which graph a UMAP was. So that entry
    must hold this latent, and the UMAP must also keep its neighbours, which one left from an earlier graph does not.
    """
    keys = [key for key in data.obsm if "umap" in str(key).lower() and data.obsm[key].shape[1:] == (2,)]
    if not keys or not any(_is_graph_of(data, entry, rows, latent) for entry in data.uns.values()):
        return None
    layouts = {key: places for key in keys if (places := _read(data, key, rows)) is not None}
    kept = {key: neighbours_kept(latent, places) for key, places in layouts.items()}
    best = max(kept, key=kept.__getitem__, default=None)
    return None if best is None or kept[best] < _LEAST_KEPT else (best, layouts[best].astype(np.float32))


def _is_graph_of(data: Data, entry: object, rows: np.ndarray, latent: np.ndarray) -> bool:
    if not isinstance(entry, Mapping) or "connectivities_key" not in entry:
        return False
    key = str(loaded(entry.get("params", {})).get("use_rep"))
    if key not in data.obsm or data.obsm[key].shape[1:] != latent.shape[1:]:
        return False
    values = _read(data, key, rows)
    return values is not None and bool(np.median(np.abs(values - latent)) <= _SAME_LATENT * latent.std(axis=0).mean())


def _read(data: Data, key: str, rows: np.ndarray) -> np.ndarray | None:
    with contextlib.suppress(ValueError):  # NaN or text, in an entry that the user did not ask about
        return read_embedding(data, key, rows).values
    return None
