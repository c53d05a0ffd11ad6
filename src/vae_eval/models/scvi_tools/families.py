"""Choose the adapter for a scvi-tools model."""

import pkgutil
from typing import Any

import scvi

from vae_eval._on_disk import Data
from vae_eval.models.interface import Adapter
from vae_eval.models.saved import MINIFIED
from vae_eval.models.scvi_tools.base import ScviTools
from vae_eval.models.scvi_tools.latent_only import Minified, Unknown

# By class in `scvi.module`. Each adapter is imported on demand, so a change in scvi-tools breaks one family at most.
_ADAPTERS = {
    "VAE": "rna:Scvi",
    "SCANVAE": "scanvi:Scanvi",
    "LDVAE": "rna:Scvi",
    "VAEC": "rna:CondScvi",
    "PEAKVAE": "peakvi:PeakVI",
    "MULTIVAE": "multimodal.multivi:MultiVI",
    "TOTALVAE": "multimodal.totalvi:TotalVI",
}
# A subclass of VAE that keeps these gets scVI's faster adapter.
_KEPT = (
    "_get_inference_input",
    "inference",
    "_regular_inference",
    "_get_generative_input",
    "generative",
    "_compute_local_library_params",
)


def adapt(model: Any, data: Data) -> Adapter:
    """Adapt a trained model. Modules are known by their exact class: a subclass may have another loss, so is tried."""
    name = type(model).__name__
    if not getattr(model, "registry_", None):
        raise TypeError(f"This {name} model keeps no record of the genes of one data set. Use ve.models.wrap.")
    module = type(model.module)
    minified = data.uns.get(MINIFIED) == "latent_posterior_parameters"
    adapter: ScviTools
    if module.__name__ in _ADAPTERS and module is getattr(scvi.module, module.__name__, None):
        adapter = _imported(_ADAPTERS[module.__name__])(model)
    elif minified:
        adapter = Unknown(model, "the data are minified, and hold no counts to try it on")
    else:
        as_scvi = all(getattr(module, method, None) is getattr(scvi.module.VAE, method) for method in _KEPT)
        adapter = _imported("admission:admit")(
            model, data, _imported("rna:Scvi" if as_scvi else "any_module:AnyModule")
        )
    if not model.is_trained_:  # only now, since some classes that are refused above never set it
        raise ValueError(f"This {name} model is untrained. Call model.train() first.")
    return Minified(model, adapter) if minified else adapter


def _imported(name: str) -> Any:
    return pkgutil.resolve_name(f"{__package__}.{name}")
