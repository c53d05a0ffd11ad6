"""Thresholds of the perturbation checks."""

from vae_eval.protocol.rule import Rule

RULES: tuple[Rule, ...] = ()
