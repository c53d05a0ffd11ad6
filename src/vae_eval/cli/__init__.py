"""The command `vae-eval`: arguments, files and exit codes."""

from vae_eval.cli.commands import main

__all__ = ["main"]
