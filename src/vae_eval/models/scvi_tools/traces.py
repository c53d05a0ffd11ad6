"""The traces that earlier training leaves in a scvi-tools model, also in one that was saved and loaded."""

from typing import Any, Literal

import numpy as np
import scvi
import torch
from scvi.module.base import BaseModuleClass
from scvi.nn import FCLayers

from vae_eval._on_disk import column_of

Earlier = Literal["rerun", "pretrained", "reference"]

_DEFAULT_BATCH_SIZE = 128
_BINARY_BATCH_SIZES = 2 ** np.arange(3, 17)
# Not every size, since some size would explain nearly any count of steps.
_ROUND_BATCH_SIZES = np.union1d(
    np.outer([1, 3, 5], _BINARY_BATCH_SIZES), np.outer([10, 15, 20, 25, 30, 40, 50, 60, 75, 80], [1, 10, 100, 1000])
)


def earlier_training(model: Any) -> set[Earlier]:
    """Say what came before the latest `train()`.

    That may be a "rerun" on the same data, a "pretrained" scVI model under a scANVI one, or a "reference"
    that was trained on other data.
    """
    found: set[Earlier] = set()
    if _was_rerun(model):
        found.add("rerun")
    if _was_pretrained(model):
        found.add("pretrained")
    # After a single run in this process, a trained batch without cells was only filtered out since.
    other_batches = (found or getattr(model, "trainer", None) is None) and _trained_absent_batch(model)
    if _is_fresh_query(model) or other_batches or ("rerun" in found and _loaded_with_others(model)):
        found.add("reference")
    elif "rerun" not in found and (cause := _odd_steps(model)):
        found.add(cause)
    return found


def inherits_record(model: Any) -> bool:
    """Say whether this is a query model that was never trained itself, and so has its reference's split."""
    return _is_fresh_query(model) and getattr(model, "trainer", None) is None


def split_is_controlled(model: Any, *, repeatable: bool) -> bool:
    """Say whether the latest split could also have been that of an earlier run.

    It could if the user gave it, or, where both runs split in the same way (`repeatable`), if a seed fixes it.
    """
    splitter = getattr(getattr(model, "trainer", None), "datamodule", None)
    if getattr(splitter, "external_indexing", None) is not None:
        return True
    rows = np.asarray(model.train_indices_)
    # A given split is nearly always in ascending order: scANVI's in two runs, labelled and unlabelled.
    if (np.diff(rows) < 0).sum() <= 1:
        return True
    if not repeatable or scvi.settings.seed is None or model.validation_indices_ is None:
        return False
    drawn = np.concatenate([model.validation_indices_, rows, model.test_indices_])
    return np.array_equal(drawn, np.random.RandomState(scvi.settings.seed).permutation(len(drawn)))


def in_new_batches(model: Any) -> np.ndarray:
    """Mark the cells of `model.adata` whose batch the reference did not have."""
    data, (column, known) = model.adata, _batches(model.registry_)
    if column not in data.obs or not len(known):
        return np.zeros(data.n_obs, bool)
    batches = column_of(data.obs, column)
    if _is_fresh_query(model):
        return ~batches.isin(_batches(model.adata_manager._source_registry)[1]).to_numpy()
    # Saving loses the border. New batches come after the reference's, so take those after the last absent one.
    absent = np.flatnonzero(~np.isin(known, batches.unique()))
    return batches.isin(known[absent[-1] + 1 :] if len(absent) else []).to_numpy()


def _batches(registry: Any) -> tuple[str | None, np.ndarray]:
    state = registry["field_registries"].get("batch", {}).get("state_registry", {})
    return registry["setup_args"].get("batch_key"), np.asarray(state.get("categorical_mapping", []), object)


def _n_epochs(history: Any) -> int:
    logged = history if isinstance(history, dict) else {}
    return next((len(logged[name]) for name in ("elbo_train", "train_loss") if name in logged), 0)


def _was_rerun(model: Any) -> bool:
    """Compare the history with the latest run's own or, once that is gone, look for a warm-up that starts again."""
    trainer: Any = getattr(model, "trainer", None)
    logger = getattr(trainer, "logger", None)
    if hasattr(trainer, "fit_loop") and not hasattr(logger, "history"):  # TensorBoard and the like add no history
        steps = 0 if _is_fresh_query(model) or trainer.checkpoint_callbacks else _steps_of_first_run(model)
        return bool(_n_epochs(model.history_)) or steps not in (0, trainer.fit_loop.total_batch_idx + 1)
    if latest := _n_epochs(getattr(logger, "history", None)):
        return _n_epochs(model.history_) != latest
    weight = model.history_.get("kl_weight") if isinstance(model.history_, dict) else None
    if weight is None:
        return False
    return not (
        weight.index.is_monotonic_increasing
        and weight.index.is_unique
        and (np.diff(weight.to_numpy(float).ravel()) >= 0).all()
    )


def _steps(module: torch.nn.Module) -> int:
    """Count the training steps that every batch normalisation in use has seen; 0 without any."""
    counts = [int(count) for name, count in module.named_buffers() if name.endswith("num_batches_tracked")]
    return min(filter(None, counts), default=0)


def _steps_of_first_run(model: Any) -> int:
    """Count the steps of the first run; 0 if unknown.

    Later runs, and a query's, find the module in evaluation mode and leave it so, and their steps are not counted.
    """
    # Other modules may run a layer several times in a step.
    once_a_step = isinstance(model.module, BaseModuleClass) and type(model.module).__module__.startswith("scvi.module")
    return _steps(model.module) if once_a_step else 0


def _was_pretrained(model: Any) -> bool:
    """Recognise `from_scvi_model`, whose own flag is not saved."""
    if getattr(model, "was_pretrained", False):
        return True
    if not hasattr(model.module, "decoder_z1_z2"):
        return False
    if own := _steps(model.module.decoder_z1_z2):
        return _steps(model.module.decoder) > own
    # It hands on scVI's arguments, and this one is not among scANVI's own.
    return any("latent_distribution" in group for group in model.init_params_["kwargs"].values())


def _is_fresh_query(model: Any) -> bool:
    """Recognise `load_query_data` in this process."""
    return bool((getattr(model.adata_manager, "_transfer_kwargs", None) or {}).get("extend_categories"))


def _loaded_with_others(model: Any) -> bool:
    """Say whether the model was loaded with another number of cells than it was saved with."""
    registries = (getattr(model.adata_manager, "_source_registry", None) or model.registry_, model.registry_)
    saved, now = (each["field_registries"].get("X", {}).get("state_registry", {}).get("n_obs") for each in registries)
    return saved != now


def _odd_steps(model: Any) -> Earlier | None:
    """Hold the steps that the weights have seen against the history."""
    steps, epochs = _steps_of_first_run(model), _n_epochs(model.history_)
    if not steps or not epochs or model.train_indices_ is None:
        return None
    if (trainer := getattr(model, "trainer", None)) is not None:
        return "reference" if steps > trainer.fit_loop.total_batch_idx + 1 else None
    # A checkpoint may have restored the weights of the best epoch.
    best = [
        curve.iloc[:, 0].astype(float).fillna(np.inf).idxmin() + 1
        for name, curve in model.history_.items()
        if "validation" in name
    ]
    usual = np.ceil(len(model.train_indices_) / _DEFAULT_BATCH_SIZE)
    # A second run would have shown in the warm-up, where one is logged.
    warms_up = "kl_weight" in model.history_ and model.history_["kl_weight"].iloc[:, 0].nunique() > 1
    fits_rerun = steps < epochs * usual and steps % usual == 0
    batches = len(model.train_indices_) / (_BINARY_BATCH_SIZES if fits_rerun and not warms_up else _ROUND_BATCH_SIZES)
    if steps in np.outer([epochs, *best], np.union1d(np.floor(batches), np.ceil(batches))):
        return None
    return "rerun" if fits_rerun else "reference"


def _trained_absent_batch(model: Any) -> bool:
    """Say whether the weights of a batch without cells in `model.adata` have left the range that they start in."""
    column, known = _batches(model.registry_)
    if (
        model.adata is None
        or column not in model.adata.obs
        or getattr(model.module, "batch_representation", "") == "embedding"
    ):
        return False
    absent = np.flatnonzero(~np.isin(known, column_of(model.adata.obs, column).unique()))
    for name, layers in model.module.named_modules():
        takes_labels = name.startswith(("encoder_z2_z1", "decoder_z1_z2"))  # of which scANVI may have just as many
        if type(layers) is FCLayers and layers.n_cat_list[:1] == [len(known)] and not takes_labels:
            weight = layers.fc_layers[0][0].weight
            columns = weight.detach()[:, weight.shape[1] - sum(layers.n_cat_list) + absent]
            if (columns.abs() > 1.001 * weight.shape[1] ** -0.5).any():
                return True
    return False
