"""Which cells and labels a scvi-tools model was trained on, its curves, and the calls that made it.

The model keeps only the row positions of its latest split. `earlier` says whether it was trained before that, and
`order` whether the positions are known to point at the same cells.
"""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import scvi

from vae_eval._on_disk import Data, column_of
from vae_eval.data.names import listing
from vae_eval.models.history import tidy_history
from vae_eval.models.inputs import Inputs
from vae_eval.models.interface import Adapter, Training
from vae_eval.models.scvi_tools import earlier, order
from vae_eval.results.recipe import Recipe, Setting

_KEPT_BY_TRAINER = ("batch_size", "n_samples_per_label", "lr", "weight_decay", "eps", "reduce_lr_on_plateau")
_RELOAD = "Load it with the data that it was trained on, in their original order."
_LOST = "Some of its training cells were dropped from model.adata, so cells outside it may be those."
_EARLIER = {
    "rerun": "train() was called more than once, and each call splits the cells afresh.",
    "pretrained": "It began as an scVI model, which made a split of its own.",
    "reference": "It was trained on other data before, as a query mapped onto a reference is.",
}


def read_record(model: Any, adapter: Adapter, field: str, *, logs_terms: bool) -> Training:
    """Recover what can be trusted of the model's record. `field` is the registry's name for the first modality."""
    before = earlier.earlier_training(model)
    unknown = Training(
        labelled=dict.fromkeys(adapter.unlabelled),
        continued=bool(before - {"rerun"}),
        history=_history(model, logs_terms, restarted="rerun" in before),
        losses=earlier.loss_curve(model.history_),
        latest_run=earlier.latest_run_start(model),
        repeated=bool(before),
        vouched=False,
    )
    if model.train_indices_ is None or (earlier.is_query(model) and getattr(model, "trainer", None) is None):
        return replace(unknown, note="The model has no record of its training cells.")

    unknown = replace(unknown, n_cells=len(model.train_indices_))
    parts = [model.train_indices_, model.validation_indices_, model.test_indices_]
    n_recorded = sum(len(part) for part in parts if part is not None)
    data = model.adata
    stored = _readable(adapter, data)
    places = None if stored is None else order.places_in_training(model, stored, field)
    if places is None and (data is None or data.n_obs != n_recorded):
        holds = "no data" if data is None else f"{data.n_obs:,}"
        note = (
            f"scvi-tools recorded the split of {n_recorded:,} cells by position, but the model now holds {holds}, "
            f"so its training cells are unknown. {_RELOAD}"
        )
        return replace(unknown, note=note)
    if places is None and order.labels_moved(model):
        return replace(unknown, note=f"The labels of model.adata are not in the order that they had. {_RELOAD}")

    by_position = places is None and unknown.n_cells < n_recorded
    training = replace(unknown, data=None if stored is None else data, by_position=by_position)
    training = _with_cells(
        training, model, adapter.unlabelled, np.arange(n_recorded) if places is None else places, before
    )
    return training if stored is None or "reference" in before else _with_untrained(training, stored)


def _with_cells(
    training: Training, model: Any, unlabelled: Mapping[str, Any], places: np.ndarray, before: set[earlier.Earlier]
) -> Training:
    """Add the trained, doubtful and labelled cells, given each stored cell's row at training time."""
    names, is_query = model.adata.obs_names, "reference" in before
    # A query's pretraining was on the reference's cells, and not on its own.
    before = before - {"pretrained"} if is_query else before
    trained = np.isin(places, model.train_indices_)
    in_reference = ~earlier.in_new_batches(model) if is_query else np.zeros(len(names), bool)
    doubtful = ~trained & (in_reference | bool(before - {"reference"}) | (places < 0))
    label_seen = trained | (doubtful if "rerun" in before else in_reference)
    lost = trained.sum() < len(model.train_indices_)
    return replace(
        training,
        cells=names[trained],
        rows=np.flatnonzero(trained),
        note=" ".join([_EARLIER[kind] for kind in sorted(before)] + [_LOST] * bool(lost)),
        labelled={
            key: names[label_seen & _labelled(model, key, blank, places, is_query=is_query)]
            for key, blank in unlabelled.items()
        },
        labels_complete=not (is_query or lost),
        doubtful=names[doubtful],
        complete=not (before - {"rerun"} or lost),
    )


def _history(model: Any, logs_terms: bool, *, restarted: bool) -> pd.DataFrame | None:
    """Leave out `train_loss` where there is anything better, since it moves with the KL warm-up."""
    history = model.history_ if isinstance(model.history_, dict) else {}
    # Runs that also log each step, and scvi-tools up to 1.3, end the names of the curves by epoch in "_epoch".
    logged = {name: curve for name, curve in history.items() if not name.endswith(("_step", "_epoch"))}
    logged |= {name.removesuffix("_epoch"): curve for name, curve in history.items() if name.endswith("_epoch")}
    if logs_terms and "reconstruction_loss_train" in logged:
        # A second run numbers its sparse curves by their length, and no longer by epoch.
        dropped = {"train_loss", "validation_loss"}
        if restarted:
            dropped |= {name for name in logged if len(logged[name]) != len(logged["reconstruction_loss_train"])}
        return tidy_history({name: curve for name, curve in logged.items() if name not in dropped})
    for training, validation in (("elbo_train", "elbo_validation"), ("train_loss", "validation_loss")):
        if training in logged:
            names = {"loss": training, "validation_loss": validation}
            curves = tidy_history({name: logged[source] for name, source in names.items() if source in logged})
            return curves if restarted else _with_warm_up(curves, model)
    return None


def _with_warm_up(curves: pd.DataFrame, model: Any) -> pd.DataFrame:
    """Add the KL weight that scANVI does not log, if its trainer shows that it was still rising."""
    plan: Any = getattr(getattr(model, "trainer", None), "lightning_module", None)
    if "kl_weight" not in getattr(plan, "loss_kwargs", ()) or not plan.kl_weight < plan.max_kl_weight:
        return curves
    return curves.assign(kl_weight=np.linspace(plan.min_kl_weight, float(plan.kl_weight), len(curves), endpoint=False))


def _readable(adapter: Adapter, data: Data) -> Inputs | None:
    """Open the data that the model holds, unless genes, a layer or a column have gone from them."""
    if data is None:
        return None
    try:
        inputs = Inputs(adapter, data)
        return inputs if inputs.readable.all() else None
    except KeyError, ValueError:
        return None


def _labelled(model: Any, key: str, blank: Any, places: np.ndarray, *, is_query: bool) -> np.ndarray:
    """Mark the cells that had a label when the model was made, or when it was last trained."""

    def marks(labels: Any) -> np.ndarray:
        return (pd.Series(labels) != blank).to_numpy(bool, na_value=True)

    latest = getattr(getattr(getattr(model, "trainer", None), "datamodule", None), "_labeled_indices", None)
    if latest is not None:
        labelled = np.isin(places, latest)
    else:  # today's labels have to stand in
        labelled = marks(column_of(model.adata.obs, key)) if key in model.adata.obs else np.ones(len(places), bool)
    first = None if is_query else getattr(model, "labels_", None)  # a query inherits its reference's
    return labelled | (places < 0) | (False if first is None or len(first) <= places.max() else marks(first)[places])


def _with_untrained(training: Training, stored: Inputs) -> Training:
    """Add the categories that are registered although no cell that may have been trained on has them."""
    untrained, notes = {}, [training.note]
    seen = stored.data.obs_names.isin(training.doubtful)
    seen[training.rows] = True
    for covariate in stored.model.covariates:
        if covariate.categories is not None:
            codes = np.setdiff1d(np.arange(len(covariate.categories)), stored.covariates[covariate.key][seen])
            if len(codes):
                untrained[covariate.key] = codes
                notes.append(
                    f"No training cell had {listing(covariate.categories[codes])} in obs[{covariate.key!r}], "
                    "so the model cannot decode such cells and they are not scored as held out."
                )
    return replace(training, untrained=untrained, note=" ".join(filter(None, notes)))


def read_recipe(model: Any) -> Recipe | None:
    """Return the recipe, unless the model is a query, or of a class that is not the library's own."""
    family = type(model)
    name, method = family.__name__, model.registry_.get("setup_method_name", "setup_anndata")
    if getattr(scvi.model, name, None) is not family or not hasattr(family, method):
        return None
    train = inspect.signature(family.train).parameters
    if "plan_kwargs" not in train or "reference" in earlier.earlier_training(model):
        return None
    arguments = model.init_params_["non_kwargs"].copy()
    for group in model.init_params_["kwargs"].values():
        # `from_scvi_model` hands on this default, by which a pretrained model is later recognised.
        arguments |= {key: value for key, value in group.items() if not _same(value, "normal") or key in arguments}
    settings = _settings("setup", getattr(family, method), model.registry_["setup_args"])
    settings |= _settings("model", family.__init__, arguments)
    # Some families take these directly, and then overwrite what `plan_kwargs` says.
    for key in "max_epochs", "train_size", "n_epochs_kl_warmup", "max_kl_weight":
        settings[key] = Setting("train" if key in train else "plan", train[key].default if key in train else None)
    defaults = inspect.signature(scvi.train.TrainingPlan).parameters | train
    for key in filter(defaults.__contains__, _KEPT_BY_TRAINER):
        value = _from_trainer(model, key, defaults[key].default)
        settings[key] = Setting("train" if key in train else "plan", value, value != defaults[key].default)
    return Recipe(f"scvi.model.{name}", method, settings, "model.adata.var_names", data="model.adata")


def _settings(call: Any, function: Any, arguments: Mapping[str, Any]) -> dict[str, Setting]:
    defaults = {name: parameter.default for name, parameter in inspect.signature(function).parameters.items()}
    return {name: Setting(call, value, not _same(value, defaults.get(name))) for name, value in arguments.items()}


def _same(value: Any, default: Any) -> bool:
    return isinstance(value, str | int | float | None) and value == default


def _from_trainer(model: Any, key: str, default: Any) -> Any:
    """Read what only the trainer knows. A saved model has lost it."""
    trainer = getattr(model, "trainer", None)
    cells, plan = (getattr(trainer, name, None) for name in ("datamodule", "lightning_module"))
    if key == "batch_size":
        return getattr(cells, "data_loader_kwargs", {}).get(key) or default
    return getattr(cells if key == "n_samples_per_label" else plan, key, default)
