"""How badly a model explains each cell and gene, on a scale that allows for depth and for training."""
