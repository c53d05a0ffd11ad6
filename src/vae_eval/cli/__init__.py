"""The command `vae-eval`: arguments, files and exit codes."""

from vae_eval.cli import perturbations  # noqa: F401  (registers its commands)
from vae_eval.cli.commands import main

__all__ = ["main"]
