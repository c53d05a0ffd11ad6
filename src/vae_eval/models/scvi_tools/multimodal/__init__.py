"""Adapters for the scvi-tools models that read several modalities."""
