"""Choose the adapter for a scvi-tools model."""

import pkgutil
from typing import Any

import scvi

from vae_eval._on_disk import Data
from vae_eval.models.interface import Adapter
from vae_eval.models.saved import MINIFIED
from vae_eval.models.scvi_tools.latent_only import Minified, Unknown

# By class in `scvi.module`. Each adapter is imported on demand, so a change in scvi-tools breaks one family at most.
_ADAPTERS = {
    "VAE": "rna:Scvi",
    "SCANVAE": "scanvi:Scanvi",
    "LDVAE": "rna:LinearScvi",
    "VAEC": "rna:CondScvi",
    "PEAKVAE": "peakvi:PeakVI",
    "MULTIVAE": "multivi:MultiVI",
    "TOTALVAE": "totalvi:TotalVI",
}


def adapt(model: Any, data: Data) -> Adapter:
    """Adapt a trained model. Modules are matched exactly: a subclass may have another likelihood or prior."""
    name = type(model).__name__
    if not model.is_trained_:
        raise ValueError(f"This {name} model is untrained. Call model.train() first.")
    if not getattr(model, "registry_", None):
        raise TypeError(f"This {name} model keeps no record of the genes of one data set. Use ve.models.wrap.")
    module = type(model.module)
    if module.__name__ in _ADAPTERS and module is getattr(scvi.module, module.__name__, None):
        adapter = pkgutil.resolve_name(f"{__package__}.{_ADAPTERS[module.__name__]}")(model)
    else:
        adapter = Unknown(model)
    return Minified(model, adapter) if data.uns.get(MINIFIED) == "latent_posterior_parameters" else adapter
