"""Whether the data that a scvi-tools model holds are still in the order that its split refers to."""

from typing import Any

import numpy as np
import pandas as pd

from vae_eval._on_disk import column_of
from vae_eval.data.storage.matrix import Matrix
from vae_eval.models.inputs import Inputs


def places_in_training(model: Any, stored: Inputs, field: str) -> np.ndarray | None:
    """Find each stored cell's row at training time, -1 for a cell that was not there.

    Until the model is saved, its data loader keeps the matrix that it read. Returns `None` without that evidence.
    """
    loader = getattr(getattr(model, "trainer", None), "train_dataloader", None)
    dataset = getattr(getattr(loader, "dataloaders", [loader])[0], "dataset", None)
    source = getattr(getattr(dataset, "dataset", dataset), "_data", {}).get(field)
    now = next(iter(stored.stored.values()))
    if source is now.source and now.shape[0] == stored.data.n_obs:
        return np.arange(now.shape[0])
    if source is None or source.shape[1] != now.shape[1] or now.shape[0] != stored.data.n_obs:
        return None
    trained_on = Matrix(source, now.features, "the training data")
    if trained_on.identity == now.identity:  # one file, opened twice
        return np.arange(now.shape[0])
    for by_pattern in (False, True):  # normalising keeps the pattern of zeros
        old, new = _signatures(trained_on, by_pattern), _signatures(now, by_pattern)
        if by_pattern and old.nunique() < 0.99 * len(old):
            return None
        if old.equals(new):
            return np.arange(len(old))
        # Of cells that look alike, a training cell stands for all.
        rows = np.argsort(~np.isin(np.arange(len(old)), model.train_indices_), kind="stable")
        rows = rows[~old[rows].duplicated()]
        matches = old[rows].get_indexer(new)
        if (matches >= 0).mean() > 0.5:
            return np.where(matches >= 0, rows[matches], -1)
    return None


def _signatures(matrix: Matrix, by_pattern: bool) -> pd.Index:
    # Whole weights keep the sums of counts exact, in any order of summation.
    weights = np.random.default_rng(0).integers(2**28, size=matrix.shape[1]).astype(np.float64)
    return pd.Index(np.concatenate([(block != 0 if by_pattern else block) @ weights for _, block in matrix.blocks()]))


def labels_moved(model: Any) -> bool:
    """Compare the labels that a semi-supervised model saves by position with those of its data."""
    then, key = getattr(model, "labels_", None), getattr(model, "original_label_key", None)
    if then is None or key not in model.adata.obs or len(then) != model.adata.n_obs:
        return False
    then, now = pd.Series(then).astype(str), column_of(model.adata.obs, key).astype(str).reset_index(drop=True)
    return bool((then != now).any()) and sorted(then) == sorted(now)
