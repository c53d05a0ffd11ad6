"""Thresholds of the alignment checks."""

from vae_eval.protocol.rule import Rule

RULES: tuple[Rule, ...] = ()
