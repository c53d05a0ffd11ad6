"""Find the adapter for whatever the user passes as a model."""

import sys

from vae_eval._on_disk import Data
from vae_eval.models.interface import Adapter
from vae_eval.models.wrapped import Wrapped


def adapter_for(model: object, data: Data) -> Adapter:
    """Return the model itself if it is an adapter, or adapt a trained scvi-tools model to the data."""
    if isinstance(model, Wrapped):
        return model.for_data(data)
    if isinstance(model, Adapter):
        return model
    # A scvi-tools model cannot exist before its package is imported.
    if "scvi" in sys.modules and isinstance(model, sys.modules["scvi"].model.base.BaseModelClass):
        from vae_eval.models.scvi_tools.families import adapt

        return adapt(model, data)
    raise TypeError(
        f"A model must be a trained scvi-tools model or come from ve.models.wrap, not {type(model).__name__}. "
        "To evaluate an embedding, pass its obsm key as use_rep."
    )
