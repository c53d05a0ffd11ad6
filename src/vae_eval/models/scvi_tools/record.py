"""Which cells and labels a scvi-tools model was trained on, and its curves.

The model keeps only the row positions of its latest split. `traces` finds out whether it was trained before that,
and `order` whether the positions still point at the same cells.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from vae_eval._on_disk import column_of
from vae_eval.data.names import listing
from vae_eval.models.history import tidy_history
from vae_eval.models.inputs import Inputs
from vae_eval.models.interface import Adapter, Training
from vae_eval.models.scvi_tools import order, traces

_ASSUMED_ORDER = "scvi-tools records its split by row position, so model.adata is assumed to be in its training order."
_KNOWN_ORDER = "scvi-tools records its split by row position; its data loader still shows which cells those were."
_RELOAD = "Load it with the data that it was trained on, in their original order."
_LOST = "Some of its training cells were dropped from model.adata, so cells outside it may be those."
_EARLIER = {
    "rerun": "train() was called more than once and each call splits the cells afresh, "
    "so the cells that the last call left out may have been trained on before.",
    "pretrained": "It began as an scVI model, which may have been trained on the cells that its own split leaves out. "
    "That model is assumed to have seen no other cells.",
    "reference": "It seems to have been trained before on other data, as a query mapped onto a reference is, "
    "so only cells of batches that are new since then are known to be new to it. "
    "An unusual batch size or max_steps leaves the same trace: then mark its validation cells 'test' in a split.",
}


def read_record(model: Any, adapter: Adapter, field: str, *, logs_terms: bool, logs_exact_kl: bool) -> Training:
    """Recover what can be trusted of the model's record. `field` is the registry's name for the first modality."""
    earlier = traces.earlier_training(model)
    unknown = Training(
        labelled=dict.fromkeys(adapter.unlabelled),
        continued=bool(earlier - {"rerun"}),
        history=_history(model, logs_terms, restarted="rerun" in earlier),
    )
    if model.train_indices_ is None or traces.inherits_record(model):
        return replace(unknown, remark="The model has no record of its training cells.")
    parts = [model.train_indices_, model.validation_indices_, model.test_indices_]
    recorded, data = sum(len(part) for part in parts if part is not None), model.adata
    held = _readable(adapter, data)
    places = None if held is None else order.places_in_training(model, held, field)
    if places is None and (data is None or data.n_obs != recorded):
        holds = "no data" if data is None else f"{data.n_obs:,}"
        remark = (
            f"scvi-tools recorded the split of {recorded:,} cells by position, but the model now holds {holds}, "
            f"so its training cells are unknown. {_RELOAD}"
        )
        return replace(unknown, remark=remark)

    controlled = traces.split_is_controlled(model, repeatable="pretrained" not in earlier)
    training = replace(unknown, data=None if held is None else data, trusts_split=controlled, remark=_KNOWN_ORDER)
    if places is None and (sign := order.sign_of_reordering(model, held if logs_exact_kl else None)):
        remark = f"model.adata no longer fits the model's record of its training: {sign}. {_RELOAD}"
        names, nobody = data.obs_names, np.empty(0, int)
        return replace(training, cells=names[nobody], rows=nobody, remark=remark, doubtful=names, complete=False)
    if places is None:
        places, training = np.arange(recorded), replace(training, remark=_ASSUMED_ORDER)
    training = _with_cells(training, model, adapter.unlabelled, places, earlier)
    return _with_untrained(training, held) if held is not None and training.complete else training


def _with_cells(
    training: Training, model: Any, unlabelled: Mapping[str, Any], places: np.ndarray, earlier: set[traces.Earlier]
) -> Training:
    """Add the trained, doubtful and labelled cells, given each held cell's row at training time."""
    names, is_query = model.adata.obs_names, "reference" in earlier
    # A query's pretraining was on the reference's cells, and not on its own.
    earlier = earlier - {"pretrained"} if is_query else earlier
    trained, resplit = np.isin(places, model.train_indices_), bool(earlier - {"reference"})
    in_reference = ~traces.in_new_batches(model) if is_query else np.zeros(len(names), bool)
    doubtful = ~trained & (in_reference | resplit | (places < 0))
    revealed = trained | (doubtful if "rerun" in earlier else in_reference)
    lost = trained.sum() < len(model.train_indices_)
    remarks = [training.remark, *(_EARLIER[kind] for kind in sorted(earlier)), _LOST if lost else ""]
    return replace(
        training,
        cells=names[trained],
        rows=np.flatnonzero(trained),
        remark=" ".join(filter(None, remarks)),
        labelled={
            key: names[revealed & _labelled(model, key, blank, places, is_query=is_query)]
            for key, blank in unlabelled.items()
        },
        doubtful=names[doubtful],
        complete=not is_query and not lost,
        trusts_split=training.trusts_split or not resplit,
    )


def _history(model: Any, logs_terms: bool, *, restarted: bool) -> pd.DataFrame | None:
    """Leave out `train_loss` where there is anything better, since it moves with the KL warm-up."""
    logged = model.history_ if isinstance(model.history_, dict) else {}
    if logs_terms and "reconstruction_loss_train" in logged:
        # A second run numbers its sparse curves by their length, and no longer by epoch.
        dropped = {"train_loss", "validation_loss"}
        if restarted:
            dropped |= {name for name in logged if len(logged[name]) != len(logged["reconstruction_loss_train"])}
        return tidy_history({name: curve for name, curve in logged.items() if name not in dropped})
    for training, validation in (("elbo_train", "elbo_validation"), ("train_loss", "validation_loss")):
        if training in logged:
            found = {"loss": training, "validation_loss": validation}
            return tidy_history({name: logged[source] for name, source in found.items() if source in logged})
    return None


def _readable(adapter: Adapter, data: Any) -> Inputs | None:
    """Open the data that the model holds, unless genes, a layer or a column have gone from them."""
    if data is None:
        return None
    try:
        inputs = Inputs(adapter, data)
        return inputs if inputs.readable.all() else None
    except (KeyError, ValueError):
        return None


def _labelled(model: Any, key: str, blank: Any, places: np.ndarray, *, is_query: bool) -> np.ndarray:
    """Mark the cells that had a label when the model was made, or when it was last trained."""

    def marks(labels: Any) -> np.ndarray:
        return (pd.Series(labels) != blank).to_numpy(bool, na_value=True)

    latest = getattr(getattr(getattr(model, "trainer", None), "datamodule", None), "_labeled_indices", None)
    if latest is not None:
        found = np.isin(places, latest)
    else:  # today's labels have to stand in
        found = marks(column_of(model.adata.obs, key)) if key in model.adata.obs else np.ones(len(places), bool)
    first = None if is_query else getattr(model, "labels_", None)  # a query inherits its reference's
    return found | (places < 0) | (False if first is None or len(first) <= places.max() else marks(first)[places])


def _with_untrained(training: Training, held: Inputs) -> Training:
    """Add the categories that are registered although no cell that may have been trained on has them."""
    untrained, remarks = {}, [training.remark]
    seen = held.data.obs_names.isin(training.doubtful)
    seen[training.rows] = True
    for covariate in held.model.covariates:
        if covariate.categories is not None:
            codes = np.setdiff1d(np.arange(len(covariate.categories)), held.covariates[covariate.key][seen])
            if len(codes):
                untrained[covariate.key] = codes
                remarks.append(
                    f"No training cell had {listing(covariate.categories[codes])} in obs[{covariate.key!r}], "
                    "so the model cannot decode such cells and they are not scored as held out."
                )
    return replace(training, untrained=untrained, remark=" ".join(filter(None, remarks)))
