"""PCA, CCA, neighbour graphs and diffusion maps."""
