"""Adapters for scvi-tools models. They read the registry and call the module, so no AnnData is ever registered."""
