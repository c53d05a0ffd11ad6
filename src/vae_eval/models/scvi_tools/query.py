"""Recognise a model that scArches extended for a query, also after it was saved and loaded."""

from typing import Any

import numpy as np
import pandas as pd

from vae_eval._on_disk import column_of
from vae_eval.models.scvi_tools import earlier


def query_batches(model: Any) -> pd.Index | None:
    """Return the batches that the query added, which may be none, or `None` if this is no query model."""
    key, data = model.registry_["setup_args"].get("batch_key"), model.adata
    if data is None or key not in data.obs:
        return pd.Index([]) if earlier.is_query(model) else None
    batches = column_of(data.obs, key)
    if earlier.is_query(model):
        return pd.Index(batches[earlier.in_new_batches(model)].unique().tolist())
    # A saved model does not say that it is one. But new batches are registered last, its latest training had just
    # their cells, and the weights of the batches before them have been trained all the same.
    state = model.registry_["field_registries"].get("batch", {}).get("state_registry", {})
    known = pd.Index(state.get("categorical_mapping", ()))
    parts = (getattr(model, f"{part}_indices_", None) for part in ("train", "validation", "test"))
    n_recorded = sum(len(part) for part in parts if part is not None)
    sizes = np.bincount(known.get_indexer(batches) + 1, minlength=len(known) + 1)[1:]
    starts = np.flatnonzero(sizes[::-1].cumsum()[::-1] == n_recorded)
    if n_recorded and len(starts) and _trained_batches(model.module, len(known))[: starts[-1]].any():
        return known[starts[-1] :]
    return None


def _trained_batches(module: Any, n_batches: int) -> np.ndarray:
    """Mark the batches whose weights in the decoder have left the range in which torch initialises them."""
    for part in getattr(getattr(module, "decoder", None), "modules", tuple)():
        if (sizes := getattr(part, "n_cat_list", None)) and sizes[0] == n_batches:
            weight = part.fc_layers[0][0].weight.detach()
            largest = weight[:, -sum(sizes) :][:, :n_batches].abs().amax(dim=0)
            return (largest > 1.001 * weight.shape[1] ** -0.5).cpu().numpy()
    return np.zeros(n_batches, bool)
