"""Bring training curves, however they are named, into one table."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from vae_eval.data.names import listing

_CURVES = {
    "loss": "loss", "total": "loss", "total_loss": "loss",
    "reconstruction": "reconstruction", "reconstruction_loss": "reconstruction",
    "reconstruction_error": "reconstruction", "recon": "reconstruction", "recon_loss": "reconstruction",
    "nll": "reconstruction",
    "kl": "kl", "kl_local": "kl", "kl_loss": "kl", "kld": "kl", "kl_divergence": "kl",
    "kl_weight": "kl_weight", "beta": "kl_weight",
}  # fmt: skip
_NEARBY_EPOCHS = 21
_JUMP = 10  # times the median step nearby
_LEAST_JUMP = 0.005  # of the loss
_TRAINING = {"train", "training"}
_VALIDATION = {"val", "valid", "validation", "test"}


def tidy_history(history: pd.DataFrame | Mapping[str, Any] | Sequence[Any]) -> pd.DataFrame:
    """Return the curves that `Training.history` names, as floats by epoch. Others are dropped.

    A list holds one entry per epoch: a dictionary of values, or the loss.
    """
    if isinstance(history, list | tuple) and all(isinstance(epoch, Mapping) for epoch in history):
        history = pd.DataFrame(history).map(_number)
    elif isinstance(history, list | tuple | np.ndarray | pd.Series):
        history = {"loss": history}
    if not isinstance(history, pd.DataFrame | Mapping):
        raise TypeError(f"history must be a DataFrame or a dictionary of curves, not {type(history).__name__}.")
    if isinstance(history, pd.DataFrame) and "epoch" in history:
        history = history.groupby("epoch").mean(numeric_only=True)
    curves = {}
    for column, values in history.items():
        words = re.split(r"[^a-z]+", str(column).lower())
        curve = _CURVES.get("_".join(word for word in words if word not in _TRAINING | _VALIDATION | {"", "epoch"}))
        if curve is not None:
            if not isinstance(values, pd.Series):
                values = values.iloc[:, 0] if isinstance(values, pd.DataFrame) else pd.Series(map(_number, values))
            name = f"validation_{curve}" if _VALIDATION.intersection(words) else curve
            curves[name] = values.astype(float)[~values.index.duplicated(keep="last")]
    if not curves:
        raise ValueError(
            f"history has none of the curves 'loss', 'reconstruction' and 'kl', only {listing(history.keys())}. "
            "Rename them."
        )
    table = pd.DataFrame(curves).sort_index().rename_axis("epoch")
    for prefix in ("", "validation_"):
        if {f"{prefix}reconstruction", f"{prefix}kl"} <= curves.keys() and f"{prefix}loss" not in curves:
            table[f"{prefix}loss"] = table[f"{prefix}reconstruction"] + table[f"{prefix}kl"]
    return table


def last_restart(loss: np.ndarray) -> int:
    """Return the last epoch at which the loss rose far beyond its usual steps, as at the start of a run, or else 0."""
    steps = pd.Series(np.diff(loss))
    usual = steps.abs().rolling(_NEARBY_EPOCHS, center=True, min_periods=1).median()
    jumps = np.flatnonzero((steps > _JUMP * usual) & (steps > _LEAST_JUMP * np.abs(loss[1:])))
    return int(jumps[-1]) + 1 if len(jumps) else 0


def _number(value: Any) -> Any:
    """Unwrap a tensor, and take `None` for a gap."""
    return np.nan if value is None else value.item() if hasattr(value, "item") else value
