"""Which adapter serves which scvi-tools module."""

from collections.abc import Callable
from typing import Any

import scvi

from vae_eval.models.interface import Adapter
from vae_eval.models.scvi_tools.base import ScviTools
from vae_eval.models.scvi_tools.latent_only import Minified, Unknown
from vae_eval.models.scvi_tools.multivi import MultiVI
from vae_eval.models.scvi_tools.peakvi import PeakVI
from vae_eval.models.scvi_tools.rna import CondScvi, LinearScvi, Scvi
from vae_eval.models.scvi_tools.scanvi import Scanvi
from vae_eval.models.scvi_tools.totalvi import TotalVI

_ADAPTERS: dict[type, Callable[[Any], ScviTools]] = {
    scvi.module.VAE: Scvi,
    scvi.module.SCANVAE: Scanvi,
    scvi.module.LDVAE: LinearScvi,
    scvi.module.VAEC: CondScvi,
    scvi.module.PEAKVAE: PeakVI,
    scvi.module.MULTIVAE: MultiVI,
    scvi.module.TOTALVAE: TotalVI,
}


def adapt(model: Any, data: Any) -> Adapter:
    """Adapt a trained model. Modules are matched exactly: a subclass may have another likelihood or prior."""
    name = type(model).__name__
    if not model.is_trained_:
        raise ValueError(f"This {name} model is untrained. Call model.train() first.")
    if not getattr(model, "registry_", None):
        raise TypeError(f"This {name} model was made without data, so its genes are unknown. Use ve.models.wrap.")
    adapter = _ADAPTERS.get(type(model.module), Unknown)(model)
    without_counts = data.uns.get("_scvi_adata_minify_type") == "latent_posterior_parameters"
    if without_counts and isinstance(adapter, Scvi):
        if "latent_qzm" not in model.registry_["field_registries"]:
            raise ValueError("The data are minified, but this model was not. Pass the original counts.")
        return Minified(model, adapter)
    return adapter
