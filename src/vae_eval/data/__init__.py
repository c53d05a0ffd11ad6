"""Reading matrices in blocks, turning labels into codes, and matching by name."""
