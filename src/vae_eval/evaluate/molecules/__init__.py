"""Denoising and the latent, judged on molecules that the model was not shown."""
