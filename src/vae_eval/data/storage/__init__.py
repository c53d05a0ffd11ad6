"""Read matrices in blocks, however they are stored."""
