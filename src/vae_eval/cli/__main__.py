"""`python -m vae_eval.cli`."""

from vae_eval.cli import main

main()
