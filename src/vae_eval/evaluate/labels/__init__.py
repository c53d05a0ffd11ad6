"""How well an embedding recovers the labels."""
