"""Thresholds of the mixing checks."""

from vae_eval.protocol.rule import Rule

RULES: tuple[Rule, ...] = ()
