"""Gather what the advice needs to know of how a model was trained."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from vae_eval.data.names import obs_column
from vae_eval.data.splits import SPLIT_COLUMN
from vae_eval.evaluate.setup.setup import Setup
from vae_eval.metrics.labels.predictability import predictability
from vae_eval.models.likelihood import Counts
from vae_eval.protocol.advice.run import Run
from vae_eval.results import Result

_FEWEST_OF_A_TYPE = 20
_SCARCE = 1 / 3  # of the share that the other cells have in training
_DETERMINES = 0.99


def describe_run(setup: Setup, parts: Mapping[str, Result]) -> Run:
    """Describe the model's settings and cells, given the results of the tasks that ran."""
    training = parts["training"]
    inputs, claimed = setup.inputs, setup.claimed
    model, record = inputs.model, inputs.model.training
    codes = {each.key: inputs.covariates[each.key] for each in model.covariates if each.categories is not None}
    codes = {key: values[setup.cells] for key, values in codes.items() if values.ndim == 1}
    labels, batches = (None if each is None else each.codes[setup.cells] for each in (setup.labels, setup.batches))
    has_split = setup.cache.split(setup.split_key) is not None
    run = Run(
        training,
        # Only a split column keeps held-out conditions out of a new model.
        recipe=None if setup.ood.any() and not has_split else model.recipe,
        n_train=record.n_cells or int(claimed.train.sum()),
        n_cells=int((~setup.ood).sum()),
        n_test=int(claimed.test.sum()),
        poisson=training.scores["finite_share"] == 1 and _is_poisson(setup),
        label_key=setup.label_key,
        batch_key=setup.batch_key,
        batch_is_stated="batch_key" not in setup.notes,
        has_batch=batches is not None
        and (setup.batch_key in codes or any(predictability(batches, each) > _DETERMINES for each in codes.values())),
        predicts_labels={} if labels is None else {key: predictability(labels, each) for key, each in codes.items()},
        suspects=parts["molecules"].params.get("suspect_covariates", ()) if "molecules" in parts else (),
        scarce_types=_scarce_types(setup),
        pretrained=record.continued,
    )
    return _with_data(run, setup)


def _with_data(run: Run, setup: Setup) -> Run:
    """Say which cells a new model should be trained on: those at hand, unless they lack most of the training cells."""
    data, claimed, model = setup.data, setup.claimed, setup.inputs.model
    if (claimed.train.sum() if claimed.recorded else data.n_obs) < run.n_train / 2:
        stored = setup.cache.training_inputs
        if stored is None or run.recipe is None:
            return replace(run, data="", n_cells=run.n_train, lacks_training_cells=True)
        return replace(run, data=run.recipe.data, n_cells=stored.data.n_obs, lacks_training_cells=True)
    n_features = sum(len(modality.features) for modality in model.modalities if modality.obsm is None)
    name, on_disk = ("mdata", False) if hasattr(data, "mod") else ("adata", data.isbacked)
    run = replace(run, data=name, has_other_genes=n_features != data.n_vars, on_disk=on_disk)
    if (roles := setup.cache.split(setup.split_key)) is None:
        return run
    key = setup.split_key or SPLIT_COLUMN
    spellings = list(map(str, obs_column(data, key)[roles == "train"].unique()))
    written = bool(spellings) and key in data.obs  # and not in a modality's
    return replace(run, data=name * written, split_key=key, train_values=spellings)


def _is_poisson(setup: Setup) -> bool:
    inputs, model = setup.inputs, setup.inputs.model
    if model.recipe is not None or "likelihood" in model.limits:
        return model.config.get("gene_likelihood") == "poisson"
    batch = next(inputs.batches(np.flatnonzero(inputs.measured & ~setup.ood)[:2], 2))
    with model.evaluating():
        decoded = model.decode({name: q.sample() for name, q in model.encode(batch).items()}, batch)
    return any(isinstance(each, Counts) and each.theta is None for each in decoded.values())


def _scarce_types(setup: Setup) -> list[str]:
    """Name the types that training had far too few of, for their share of the data."""
    labels, train = setup.labels, setup.claimed.train
    if labels is None or not train.any():
        return []
    trained, present = (
        np.bincount(labels.codes[cells] + 1, minlength=len(labels.names) + 1)[1:] for cells in (train, ~setup.ood)
    )
    expected = present * train.sum() / (~setup.ood).sum()
    return list(labels.names[(expected >= _FEWEST_OF_A_TYPE) & (trained < _SCARCE * expected)])
