"""Which adapter serves which scvi-tools module."""

from collections.abc import Callable
from typing import Any

import scvi

from vae_eval.models.interface import Adapter
from vae_eval.models.scvi_tools.multivi import MultiVI
from vae_eval.models.scvi_tools.rna import Scvi
from vae_eval.models.scvi_tools.totalvi import TotalVI

_ADAPTERS: dict[type, Callable[[Any], Adapter]] = {
    scvi.module.VAE: Scvi,
    scvi.module.MULTIVAE: MultiVI,
    scvi.module.TOTALVAE: TotalVI,
}


def adapt(model: Any) -> Adapter:
    """Adapt a trained model. Modules are matched exactly: a subclass may have another likelihood or prior."""
    if not model.is_trained_:
        raise ValueError(f"This {type(model).__name__} model is untrained. Call model.train() first.")
    if type(model.module) in _ADAPTERS:
        return _ADAPTERS[type(model.module)](model)
    raise TypeError(f"{type(model).__name__} is not supported. Pass its latent as use_rep, or use ve.models.wrap.")
