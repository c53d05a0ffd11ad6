"""Result objects, and the one reader and writer of `uns["vae_eval"]`."""

from vae_eval.results.objects import Estimate, Result, Verdict

__all__ = ["Estimate", "Result", "Verdict"]
