"""Thresholds of the probe checks."""

from vae_eval.protocol.rule import Rule

RULES: tuple[Rule, ...] = ()
