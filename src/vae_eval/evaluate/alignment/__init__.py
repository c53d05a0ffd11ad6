"""How well a model aligns paired modalities."""
