"""Models that give only a latent: unknown classes, and any model on minified data."""

import contextlib
import copy
import logging
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from anndata import AnnData
from torch import Tensor
from torch.distributions import Distribution, Normal

from vae_eval._on_disk import Data, has_x, stored
from vae_eval.data.names import lookup, positions
from vae_eval.data.storage.readers import in_memory
from vae_eval.data.storage.subset import load_cells, load_mudata_cells
from vae_eval.models.interface import Batch, Capability, Modality
from vae_eval.models.likelihood import Likelihood
from vae_eval.models.saved import MINIFIED
from vae_eval.models.scvi_tools.base import ScviTools, restoring

_REMEDY = "Pass its latent as use_rep, or describe it with ve.models.wrap."


class LatentOnly(ScviTools):
    """A model that is never decoded."""

    reads_data = True

    def decode(self, latents: Mapping[str, Tensor], batch: Batch) -> dict[str, Likelihood]:
        """Refuse, with the reason."""
        raise ValueError(self.limits["likelihood"])


class Minified(LatentOnly):
    """Any model, on data that hold its posteriors in place of the counts."""

    def __init__(self, model: Any, full: ScviTools) -> None:
        super().__init__(model)
        # Loading TOTALVI or MULTIVI leaves the posterior's fields behind in the saved registry.
        saved = getattr(model.adata_manager, "_source_registry", None) or {}
        fields = {**saved.get("field_registries", {}), **self._fields}
        if "latent_qzm" not in fields:
            raise ValueError("The data are minified, but this model was not. Pass the original counts.")
        self._keys = [fields[field]["data_registry"]["attr_key"] for field in ("latent_qzm", "latent_qzv")]
        self._full = full
        self.logs_terms, self.may_read_labels = full.logs_terms, full.may_read_labels
        field = full._field_of[full.modalities[0].name]
        self.modalities = (self.modality(field, "X", "continuous"),)  # all zero, and never used
        reason = "The data are minified: they hold no counts to score or compare. Pass the original data."
        self.limits = {**full.limits, "likelihood": reason}

    def encode(self, batch: Batch) -> dict[str, Distribution]:
        """Return the stored posterior."""
        given = (np.asarray(lookup(batch.data.obsm, key, "adata.obsm")[batch.rows]) for key in self._keys)
        mean, variance = (torch.from_numpy(values).to(**self.placement) for values in given)
        return {"z": Normal(mean, variance.sqrt())}

    def prior(self, posterior: Mapping[str, Distribution], batch: Batch) -> dict[str, Distribution]:
        """Return the model's prior."""
        return self._full.prior(posterior, batch)


class Unknown(LatentOnly):
    """A class that no adapter describes. Its latent is its own `get_latent_representation` of a copy of the cells."""

    logs_terms = False
    may_read_labels = True

    def __init__(self, model: Any, reason: str) -> None:
        super().__init__(model)
        self._matrices = matrix_fields(model)
        if not self._matrices or not hasattr(model, "get_latent_representation"):
            raise TypeError(f"{self.name} has no latent representation of cells to ask for, and {reason}. {_REMEDY}")
        main = "X" if "X" in self._matrices else self._matrices[0]
        self.modalities = (self.modality(main, "X", self.declared_kind(main)),)
        self.limits = unknown_limits(model, reason)

    def encode(self, batch: Batch) -> dict[str, Distribution]:
        """Return the latent as the means of placeholders, whose variance no check uses."""
        assert batch.rows is not None
        cells = copy_of(batch.data, batch.rows, [self.modality(field, field, "continuous") for field in self._matrices])
        with isolated(self._model) as model:
            torch.default_generator.manual_seed(0)  # some models average over draws
            try:
                values = np.array(model.get_latent_representation(cells), np.float32)
            except (AssertionError, AttributeError, IndexError, NotImplementedError, TypeError) as error:
                raise TypeError(f"{self.name} gives no latent for an AnnData alone ({error}). {_REMEDY}") from error
        if values.ndim != 2 or len(values) != len(batch):
            raise TypeError(f"{self.name} gives a latent of shape {values.shape} for {len(batch)} cells. {_REMEDY}")
        latent = z = torch.from_numpy(values)
        if (values >= 0).all() and np.allclose(values.sum(axis=1), 1, atol=1e-3):
            # Proportions vary too little to count as active units, so use their centred log ratios.
            z = latent.clamp(min=1e-30).log()
            z -= z.mean(dim=1, keepdim=True)
        return {"z": Normal(z, 1.0), "given": Normal(latent, 1.0)}

    def embed(self, posterior: Mapping[str, Distribution]) -> Tensor:
        """Return the latent as the model gave it."""
        return posterior["given"].mean


def unknown_limits(model: Any, reason: str) -> dict[Capability, str]:
    """Say why a model's likelihood and prior are not used."""
    which = f"{type(model).__name__} (module {type(model.module).__name__})"
    text = f"The {{}} of {which} could not be verified: {{}}. Describe the model with ve.models.wrap."
    return {"likelihood": text.format("likelihood", reason), "prior": text.format("prior", reason)}


def matrix_fields(model: Any) -> list[str]:
    """Name the fields of the registry that are matrices of cells × features."""
    return [
        field
        for field, entry in model.registry_["field_registries"].items()
        if entry["data_registry"].get("attr_name") in ("X", "layers") and "column_names" in entry["state_registry"]
    ]


def copy_of(data: Data, rows: np.ndarray, modalities: Sequence[Modality]) -> Data:
    """Copy cells, with the model's features in the model's order, since scvi-tools checks only their number."""
    if not hasattr(data, "mod"):
        columns = positions(modalities[0].features, data.var_names, "genes or features", "adata")
        cells = data[rows, columns].copy() if _in_memory(data) else load_cells(data, rows, columns)
    elif any(not data[m.mod].var_names.astype(str).equals(m.features) for m in modalities):
        raise ValueError("This model needs every modality with the features that it was trained on, in order.")
    elif all(map(_in_memory, data.mod.values())):
        cells = data[rows].copy()
    else:
        cells = load_mudata_cells(data, rows)
    for key in ("_scvi_uuid", "_scvi_manager_uuid", MINIFIED):
        cells.uns.pop(key, None)
    return cells


@contextlib.contextmanager
def isolated(model: Any) -> Iterator[Any]:
    """Yield a copy of the model that shares its module, and afterwards restore scvi-tools' global state."""
    twin = copy.copy(model)
    twin.id = str(uuid.uuid4())
    logger = logging.getLogger("scvi")
    level = logger.level
    with restoring(twin.module, type(twin)._setup_adata_manager_store, type(twin)._per_instance_manager_store):
        try:
            logger.setLevel(logging.WARNING)
            if getattr(twin.module, "minified_data_type", None):  # so that it encodes the counts
                twin.module.minified_data_type = twin._adata = twin._adata_manager = None
            yield twin
        finally:
            logger.setLevel(level)


def _in_memory(adata: AnnData) -> bool:
    layers = [*([None] if has_x(adata) else []), *adata.layers]
    return all(in_memory(stored(adata, layer)[0]) for layer in layers)
