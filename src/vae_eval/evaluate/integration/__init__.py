"""How well an embedding mixes batches."""
