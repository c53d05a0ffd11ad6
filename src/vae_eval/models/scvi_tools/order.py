"""Whether the data that a scvi-tools model holds are still in the order that its split refers to."""

from typing import Any

import numpy as np
import pandas as pd
from torch.distributions import kl_divergence

from vae_eval._on_disk import column_of
from vae_eval.data.storage.matrix import Matrix
from vae_eval.models.inputs import Inputs
from vae_eval.models.interface import NotFiniteError
from vae_eval.models.passes import batch_size

# Reduced-precision products on a GPU stay well inside this; other cells give a KL that is off by about 1%.
_KL_TOLERANCE = 1e-3


def places_in_training(model: Any, held: Inputs, field: str) -> np.ndarray | None:
    """Find each held cell's row at training time, -1 for a cell that was not there.

    Until the model is saved, its data loader keeps the matrix that it read. Returns `None` without that evidence.
    """
    loader = getattr(getattr(model, "trainer", None), "train_dataloader", None)
    dataset = getattr(getattr(loader, "dataloaders", [loader])[0], "dataset", None)
    source = getattr(getattr(dataset, "dataset", dataset), "_data", {}).get(field)
    now = next(iter(held.stored.values()))
    if source is now.source and now.shape[0] == held.data.n_obs:
        return np.arange(now.shape[0])
    if source is None or source.shape[1] != now.shape[1] or now.shape[0] != held.data.n_obs:
        return None
    then = Matrix(source, now.features, "the training data")
    if then.identity == now.identity:  # one file, opened twice
        return np.arange(now.shape[0])
    for by_pattern in (False, True):  # normalising keeps the pattern of zeros
        old, new = _signatures(then, by_pattern), _signatures(now, by_pattern)
        if by_pattern and old.nunique() < 0.99 * len(old):
            return None
        if old.equals(new):
            return np.arange(len(old))
        # Of cells that look alike, a training cell stands for all.
        rows = np.argsort(~np.isin(np.arange(len(old)), model.train_indices_), kind="stable")
        rows = rows[~old[rows].duplicated()]
        found = old[rows].get_indexer(new)
        if (found >= 0).mean() > 0.5:
            return np.where(found >= 0, rows[found], -1)
    return None


def sign_of_reordering(model: Any, held: Inputs | None) -> str:
    """Name what shows that the recorded positions point at other cells, if anything does.

    Pass `held` only for a model whose logged KL can be computed again.
    """
    if _labels_moved(model):
        return "its labels are not in the order that they had"
    if held is not None and _validation_kl_differs(model, held):
        return (
            "its validation cells do not give the KL that was logged for them, so the cells or the weights have changed"
        )
    return ""


def _signatures(matrix: Matrix, by_pattern: bool) -> pd.Index:
    # Whole weights keep the sums of counts exact, in any order of summation.
    weights = np.random.default_rng(0).integers(2**28, size=matrix.shape[1]).astype(np.float64)
    return pd.Index(np.concatenate([(block != 0 if by_pattern else block) @ weights for _, block in matrix.blocks()]))


def _labels_moved(model: Any) -> bool:
    """Compare the labels that a semi-supervised model saves by position with those of its data."""
    then, key = getattr(model, "labels_", None), getattr(model, "original_label_key", None)
    if then is None or key not in model.adata.obs or len(then) != model.adata.n_obs:
        return False
    then, now = pd.Series(then).astype(str), column_of(model.adata.obs, key).astype(str).reset_index(drop=True)
    return bool((then != now).any()) and sorted(then) == sorted(now)


def _validation_kl_differs(model: Any, held: Inputs) -> bool:
    """Compute the validation KL again. It was logged without dropout or sampling, so it should come out the same."""
    history, adapter = model.history_ if isinstance(model.history_, dict) else {}, held.model
    rows, logged = model.validation_indices_, history.get("kl_local_validation")
    if logged is None or rows is None or not len(rows) or logged.index[-1] != history["kl_local_train"].index[-1]:
        return False
    if any(
        kind != "continuous" and held.scale(name) not in ("counts", "estimates") for name, kind in held.kinds.items()
    ):
        return False
    if not held.measured[rows].all():  # minified
        return False
    total = 0.0
    try:
        for batch in held.batches(np.sort(rows), batch_size(held)):
            with adapter.evaluating():
                posterior = adapter.encode(batch)
                prior = adapter.prior(posterior, batch)
                drawn = [name for name, q in posterior.items() if q is not prior[name]]
                total += sum(float(kl_divergence(posterior[name], prior[name]).sum()) for name in drawn)
    except NotFiniteError:
        return False
    # A checkpoint may have restored the weights of the best epoch.
    best = [
        np.argmin(curve.to_numpy(float))
        for name, curve in history.items()
        if "validation" in name and len(curve) == len(logged)
    ]
    return not np.isclose(total / len(rows), logged.to_numpy(float)[[-1, *best]], _KL_TOLERANCE, 1e-5).any()
