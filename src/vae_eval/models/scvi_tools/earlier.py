"""What a scvi-tools model says of any training before its latest `train()`.

These signs can be missing. The held-out cells are therefore also verified from their likelihoods.
"""

from typing import Any, Literal

import numpy as np

from vae_eval._on_disk import column_of
from vae_eval.models.history import last_restart

Earlier = Literal["rerun", "pretrained", "reference"]


def earlier_training(model: Any) -> set[Earlier]:
    """Name what came before: a "rerun" of `train()`, a "pretrained" scVI model, or a "reference" on other data."""
    rerun = _was_rerun(model)
    # `from_scvi_model` does not save its flag, but it hands on a default of scVI's that nobody would type.
    arguments = model.init_params_["kwargs"].values() if hasattr(model.module, "decoder_z1_z2") else ()
    inherited = any(group.get("latent_distribution") == "normal" for group in arguments)
    signs: dict[Earlier, bool] = {
        "rerun": rerun,
        "pretrained": getattr(model, "was_pretrained", False) or inherited,
        "reference": is_query(model) or (rerun and _loaded_with_other_cells(model)),
    }
    return {kind for kind, present in signs.items() if present}


def loss_curve(history: Any) -> np.ndarray:
    """Return the training loss by epoch, as free of the KL warm-up as the history allows."""
    return _curve(history, "reconstruction_loss_train", "elbo_train", "train_loss")


def latest_run_start(model: Any) -> int:
    """Return the epoch of the history at which the latest `train()` began."""
    n_epochs = len(loss_curve(model.history_))
    if n_latest := len(loss_curve(getattr(getattr(_trainer(model), "logger", None), "history", None))):
        return max(0, n_epochs - n_latest)
    weight = _curve(model.history_, "kl_weight")  # logged every few steps, and so maybe not in every epoch
    restarts = np.flatnonzero(np.diff(weight) < 0) + 1
    if not len(restarts) and len(set(weight)) > 1:  # each run would have started its warm-up again
        return 0
    if len(restarts) and len(weight) == n_epochs:
        return int(restarts[-1])
    return last_restart(_curve(model.history_, "elbo_train", "train_loss"))


def is_query(model: Any) -> bool:
    """Recognise `load_query_data` in this process."""
    return bool((getattr(model.adata_manager, "_transfer_kwargs", None) or {}).get("extend_categories"))


def in_new_batches(model: Any) -> np.ndarray:
    """Mark the cells of `model.adata` whose batch the reference is known not to have had."""
    key = model.registry_["setup_args"].get("batch_key")
    if not is_query(model) or key not in model.adata.obs:
        return np.zeros(model.adata.n_obs, bool)
    known = model.adata_manager._source_registry["field_registries"]["batch"]["state_registry"]["categorical_mapping"]
    return ~column_of(model.adata.obs, key).isin(known).to_numpy()


def _trainer(model: Any) -> Any:
    return getattr(model, "trainer", None)


def _curve(history: Any, *names: str) -> np.ndarray:
    logged = history if isinstance(history, dict) else {}
    keys = [key for name in names for key in (name, f"{name}_epoch") if key in logged]
    return logged[keys[0]].to_numpy(float).ravel() if keys else np.empty(0)


def _was_rerun(model: Any) -> bool:
    trainer = _trainer(model)
    if hasattr(trainer, "fit_loop"):
        # TensorBoard and the like keep no history.
        if len(loss_curve(getattr(trainer.logger, "history", None))) != len(loss_curve(model.history_)):
            return True
        # Batch normalisation counts the steps of the first run only: later runs leave the module in evaluation mode.
        counts = {int(n) for name, n in model.module.named_buffers() if name.endswith("num_batches_tracked")} - {0}
        inherited = is_query(model) or getattr(model, "was_pretrained", False) or trainer.checkpoint_callbacks
        once_a_step = type(model.module).__module__.startswith("scvi.module")  # others may run a layer several times
        if counts and once_a_step and not inherited and trainer.fit_loop.total_batch_idx + 1 not in counts:
            return True
    weight = model.history_.get("kl_weight") if isinstance(model.history_, dict) else None
    restarted = weight is not None and not (weight.iloc[:, 0].is_monotonic_increasing and weight.index.is_unique)
    return restarted or latest_run_start(model) > 0


def _loaded_with_other_cells(model: Any) -> bool:
    registries = (getattr(model.adata_manager, "_source_registry", None) or model.registry_, model.registry_)
    saved, now = (each["field_registries"].get("X", {}).get("state_registry", {}).get("n_obs") for each in registries)
    return saved != now
