"""What all scvi-tools models share: the registry of their inputs, and the record of their training."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.distributions import Distribution

from vae_eval.models.history import tidy_history
from vae_eval.models.interface import Adapter, Batch, Covariate, Modality, Training
from vae_eval.models.likelihood import Kind

_SOFTMAX_DRAWS = 512
_CATEGORICAL = "extra_categorical_covs"
_CONTINUOUS = "extra_continuous_covs"


class ScviTools(Adapter):
    """The base of the scvi-tools adapters. Subclasses set `modalities`, named by their registry fields."""

    module: Any

    def __init__(self, model: Any, *, reads_labels: bool = False) -> None:
        self.name, self.module = type(model).__name__, model.module
        self._fields = model.registry_["field_registries"]
        self._setup = model.registry_["setup_args"]
        self._columns = self._registered_columns(reads_labels)
        self.covariates = tuple({c.key: c for columns in self._columns.values() for c in columns}.values())
        self.batch_key, self.label_key = self._setup.get("batch_key"), self._setup.get("labels_key")
        arguments = model.init_params_
        nested = {name: value for group in arguments["kwargs"].values() for name, value in group.items()}
        self.config = {**arguments["non_kwargs"], **nested, "setup": dict(self._setup)}
        self.training = _training(model)

    def modality(self, field: str, name: str, kind: Kind) -> Modality:
        """Describe the matrix that is registered as `field`."""
        place, state = self._fields[field]["data_registry"], self._fields[field]["state_registry"]
        where = {"layers": "layer", "obsm": "obsm"}.get(place["attr_name"])
        features = pd.Index(state["column_names"]).astype(str)
        return Modality(
            place.get("mod_key") or name,
            features,
            kind,
            mod=place.get("mod_key"),
            **({where: place["attr_key"]} if where else {}),
        )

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
            dtype = self.placement["dtype"] if columns[0].categories is None else torch.int64
            tensors[field] = torch.stack([column.to(dtype) for column in stacked], dim=1)
        return tensors

    def _registered_columns(self, reads_labels: bool) -> dict[str, list[Covariate]]:
        def state(field: str) -> Mapping[str, Any]:
            return self._fields.get(field, {}).get("state_registry", {})

        def mod(field: str) -> str | None:
            return self._fields[field]["data_registry"].get("mod_key")

        columns = {}
        for field in ("batch", "labels") if reads_labels else ("batch",):
            if key := self._setup.get(f"{field}_key"):
                columns[field] = [Covariate(key, pd.Index(state(field)["categorical_mapping"]), mod(field))]
        if keys := list(state(_CATEGORICAL).get("field_keys", ())):
            known = state(_CATEGORICAL)["mappings"]
            columns[_CATEGORICAL] = [Covariate(key, pd.Index(known[key]), mod(_CATEGORICAL)) for key in keys]
        if keys := list(state(_CONTINUOUS).get("columns", ())):
            columns[_CONTINUOUS] = [Covariate(key, mod=mod(_CONTINUOUS)) for key in keys]
        if factors := self._setup.get("size_factor_key"):
            keys = [factors] if isinstance(factors, str) else factors
            columns["size_factor"] = [Covariate(key, mod=mod("size_factor")) for key in keys]
        return columns


def _training(model: Any) -> Training:
    """Recover the training cells, which scvi-tools records by row position only."""
    # Its `train_loss` moves with the KL warm-up, so the loss is rebuilt from its two terms.
    curves = {
        name: curve for name, curve in (model.history_ or {}).items() if name not in ("train_loss", "validation_loss")
    }
    history = tidy_history(curves) if "reconstruction_loss_train" in curves else None
    parts = [model.train_indices_, model.validation_indices_, model.test_indices_]
    if parts[0] is None:
        return Training(remark="The model has no record of its training cells.", history=history)
    recorded = sum(len(part) for part in parts if part is not None)
    if model.adata is None or model.adata.n_obs != recorded:
        holds = "no data" if model.adata is None else f"{model.adata.n_obs:,}"
        return Training(
            remark=f"scvi-tools recorded the split of {recorded:,} cells by position, but the model now holds {holds}, "
            "so its training cells are unknown. Load it with the data that it was trained on, in their original order.",
            history=history,
        )
    rows = np.asarray(parts[0])
    remark = "scvi-tools records its split by row position, so model.adata is assumed to be in its training order."
    return Training(model.adata.obs_names[rows], model.adata, rows, remark, history=history)
