"""Gates 0 and 1: training curves, likelihood, use of the latent, and generated cells."""
