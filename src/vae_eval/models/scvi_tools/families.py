"""Which adapter serves which scvi-tools module."""

from typing import Any

import scvi

from vae_eval.models.interface import Adapter
from vae_eval.models.scvi_tools.rna import Scvi


def adapt(model: Any) -> Adapter:
    """Adapt a trained model. Modules are matched exactly: a subclass may have another likelihood or prior."""
    if not model.is_trained_:
        raise ValueError(f"This {type(model).__name__} model is untrained. Call model.train() first.")
    if type(model.module) is scvi.module.VAE:
        return Scvi(model)
    raise TypeError(f"{type(model).__name__} is not supported. Pass its latent as use_rep, or use ve.models.wrap.")
