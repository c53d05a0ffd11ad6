"""The one table of checks and thresholds, each with its reason."""

from vae_eval.protocol import _rules_alignment, _rules_mixing, _rules_perturbation, _rules_probe
from vae_eval.protocol.rule import Rule

GATES = {0: "Can the run be trusted?", 1: "Is the model good on its own terms?", 2: "Is the latent useful?"}

_TABLE: tuple[Rule, ...] = (
    *_rules_probe.RULES,
    *_rules_mixing.RULES,
    *_rules_perturbation.RULES,
    *_rules_alignment.RULES,
)

RULES = {rule.name: rule for rule in _TABLE}
