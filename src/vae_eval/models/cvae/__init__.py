"""A small reference conditional VAE, and the worked example of the model interface."""

from vae_eval.models.cvae.model import CVAE

__all__ = ["CVAE"]
