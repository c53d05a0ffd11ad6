"""Does the model predict responses to perturbations that it has not seen?"""

from vae_eval.evaluate.perturbation.response import perturb_response

__all__ = ["perturb_response"]
