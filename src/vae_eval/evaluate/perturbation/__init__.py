"""Does the model predict responses to perturbations that it has not seen?"""
