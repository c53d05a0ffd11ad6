"""Does the model predict responses to perturbations that it has not seen?"""

from vae_eval.evaluate.perturbation.response import held_out_cells, perturb_response

__all__ = ["held_out_cells", "perturb_response"]
