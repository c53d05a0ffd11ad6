"""The command `vae-eval`: arguments, files and exit codes."""

from vae_eval.cli import mapping, perturbations  # noqa: F401  (they register their commands)
from vae_eval.cli.commands import main

__all__ = ["main"]
