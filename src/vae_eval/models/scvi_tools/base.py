"""What all scvi-tools models share: the registry of their inputs, and the record of their training."""

import contextlib
import functools
import random
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.distributions import Distribution

from vae_eval.models.interface import Adapter, Batch, Covariate, Modality, Training
from vae_eval.models.likelihood import Kind
from vae_eval.models.scvi_tools.query import query_batches
from vae_eval.models.scvi_tools.record import read_recipe, read_record
from vae_eval.results.recipe import Recipe

_SOFTMAX_DRAWS = 512
_CATEGORICAL = "extra_categorical_covs"
_CONTINUOUS = "extra_continuous_covs"
_WHOLE = ("batch", "labels", _CATEGORICAL)  # the fields that scvi-tools loads as integers


class ScviTools(Adapter):
    """The base of the scvi-tools adapters. Subclasses set `modalities`, the main one first.

    Attributes
    ----------
    logs_terms
        Whether the history's reconstruction and KL curves are known to mean just that.
    other_columns
        By field of the registry, the `obs` columns that are no covariates unless `reads` names them, such as labels.
    """

    module: Any
    logs_terms = True
    may_read_labels = False

    def __init__(self, model: Any, reads: Collection[str] = ()) -> None:
        self._model, self.name, self.module = model, type(model).__name__, model.module
        self._fields = model.registry_["field_registries"]
        self._setup = model.registry_["setup_args"]
        self._field_of: dict[str, str] = {}
        self._columns = self._usual_columns()
        single = {field: self._column(field) for field in self._fields if field not in self._columns}
        self.other_columns = {field: column for field, column in single.items() if column is not None}
        self._columns |= {field: [column] for field, column in self.other_columns.items() if field in reads}
        self.covariates = tuple({c.key: c for columns in self._columns.values() for c in columns}.values())
        self.batch_key, self.label_key = self._setup.get("batch_key"), self._setup.get("labels_key")
        arguments = getattr(model, "init_params_", {"non_kwargs": {}, "kwargs": {}})
        nested = {name: value for group in arguments["kwargs"].values() for name, value in group.items()}
        self.config = {**arguments["non_kwargs"], **nested, "setup": dict(self._setup)}

    @functools.cached_property
    def training(self) -> Training:  # type: ignore[override]
        """What the model remembers of its training, as far as that can be trusted."""
        field = self._field_of[self.modalities[0].name]
        return read_record(self._model, self, field, logs_terms=self.logs_terms)

    @functools.cached_property
    def query_batches(self) -> pd.Index | None:  # type: ignore[override]
        """The batches that scArches added, if this is a query model."""
        return query_batches(self._model)

    @functools.cached_property
    def recipe(self) -> Recipe | None:  # type: ignore[override]
        """The calls that made the model, as far as it remembers them."""
        return read_recipe(self._model)

    @property
    def unlabelled(self) -> Mapping[str, Any]:  # type: ignore[override]
        """By `obs` column, the label that marks a cell as unlabelled."""
        states = [state for state in map(self._state, self._fields) if "unlabeled_category" in state]
        return {state["original_key"]: state["unlabeled_category"] for state in states}

    @property
    def has_other_fields(self) -> bool:
        """Whether training was given anything but the values and the usual covariates, and so maybe labels."""
        usual = {"X", "batch", "labels", "size_factor", _CATEGORICAL, _CONTINUOUS}
        return bool(self.other_columns) or any(self._fields[f]["data_registry"] for f in self._fields.keys() - usual)

    def without_data(self) -> Adapter:
        """Leave out the scvi-tools model too, which holds its data and its trainer."""
        twin: Any = super().without_data()
        twin._model = twin.recipe = None
        return twin

    def modality(self, field: str, name: str, kind: Kind) -> Modality:
        """Describe the matrix that is registered as `field`."""
        place, state = self._fields[field]["data_registry"], self._fields[field]["state_registry"]
        where = {"layers": "layer", "obsm": "obsm"}.get(place["attr_name"])
        features = pd.Index(state["column_names"]).astype(str)
        name = place.get("mod_key") or name
        self._field_of[name] = field
        return Modality(name, features, kind, mod=place.get("mod_key"), **({where: place["attr_key"]} if where else {}))

    def declared_kind(self, field: str) -> Kind:
        """Say whether the model's setup declares a matrix to hold counts."""
        declared = (f for f in getattr(self._model.adata_manager, "fields", ()) if f.registry_key == field)
        counts = any(getattr(getattr(f, "adata_field", f), "is_count_data", False) for f in declared)
        return "counts" if counts else "continuous"

    def embed(self, posterior: Mapping[str, Distribution]) -> Tensor:
        """Return the posterior mean, after the softmax of a logistic-normal latent."""
        q = posterior["z"]
        if getattr(self.module, "latent_distribution", None) != "ln":
            return q.mean
        # The same mirrored draws for every cell, so that its embedding depends on nothing else.
        noise = torch.randn(_SOFTMAX_DRAWS // 2, 1, q.mean.shape[1], generator=torch.Generator().manual_seed(0))
        return (q.mean + q.stddev * torch.cat([noise, -noise]).to(q.mean)).softmax(dim=-1).mean(dim=0)

    def tensors(self, batch: Batch) -> dict[str, Tensor]:
        """Return the covariates as the module's own data loader would."""
        zeros = torch.zeros(len(batch), 1, dtype=torch.int64, device=next(iter(batch.library.values())).device)
        tensors = {"batch": zeros, "labels": zeros}
        for field, columns in self._columns.items():
            stacked = [batch.covariates[column.key] for column in columns]
            dtype = torch.int64 if field in _WHOLE else self.placement["dtype"]
            tensors[field] = torch.stack([column.to(dtype) for column in stacked], dim=1)
        return tensors

    def _state(self, field: str) -> Mapping[str, Any]:
        return self._fields.get(field, {}).get("state_registry", {})

    def _column(self, field: str) -> Covariate | None:
        """Describe a field that is one of the user's `obs` columns, and not one that scvi-tools made up."""
        place, state = self._fields.get(field, {}).get("data_registry", {}), self._state(field)
        key = self._setup.get(f"{field}_key") or state.get("original_key") or place.get("attr_key")
        if place.get("attr_name") != "obs" or not isinstance(key, str) or key.startswith(("_scvi", "_indices")):
            return None
        known = pd.Index(state["categorical_mapping"]) if "categorical_mapping" in state else None
        return Covariate(key, known, place.get("mod_key"))

    def _usual_columns(self) -> dict[str, list[Covariate]]:
        state = self._state

        def mod(field: str) -> str | None:
            return self._fields[field]["data_registry"].get("mod_key")

        columns = {"batch": [batch]} if (batch := self._column("batch")) else {}
        if keys := list(state(_CATEGORICAL).get("field_keys", ())):
            known = state(_CATEGORICAL)["mappings"]
            columns[_CATEGORICAL] = [Covariate(key, pd.Index(known[key]), mod(_CATEGORICAL)) for key in keys]
        if keys := list(state(_CONTINUOUS).get("columns", ())):
            columns[_CONTINUOUS] = [Covariate(key, mod=mod(_CONTINUOUS)) for key in keys]
        if (factors := self._setup.get("size_factor_key")) and "size_factor" in self._fields:
            keys = [factors] if isinstance(factors, str) else factors
            columns["size_factor"] = [Covariate(key, mod=mod("size_factor")) for key in keys]
        return columns


@contextlib.contextmanager
def restoring(*owners: Any) -> Iterator[None]:
    """Afterwards restore these objects' attributes, or dicts' entries, and NumPy's and Python's random states."""
    stores = [owner if isinstance(owner, dict) else vars(owner) for owner in owners]
    before = [dict(store) for store in stores]
    numpy_state, python_state = np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        for store, entries in zip(stores, before, strict=True):
            for added in store.keys() - entries.keys():
                del store[added]
            store.update(entries)
        np.random.set_state(numpy_state)
        random.setstate(python_state)
