"""Compare scores with thresholds."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Literal

from vae_eval.data.names import unknown_key
from vae_eval.protocol.rule import Rule
from vae_eval.protocol.rules import RULES
from vae_eval.results import Estimate, Result
from vae_eval.results.objects import Status

HOLD_OUT_MORE = "Hold out more cells (ve.pp.split with a larger test_size)"
USUAL_DIMENSIONS = 10


@dataclass(frozen=True)
class Check:
    """The outcome of one rule.

    `reason` is a full sentence that a biologist can read by itself. `flag` is the red flag raised, if any.
    `subject` tells apart several uses of one rule, such as one per modality. `remedy` is what would settle
    a check that did not pass or, for a task that passed, a limit on what the pass means. `action` replaces the
    flag's general advice. `basis` is the setting whose threshold decided, if not the rule's own. An `advisory`
    outcome of a deciding rule only informs.

    For the rule's use, `baseline` says whether the model is better than the baseline, the same or worse; `fitness`
    replaces what follows from the status; and `brief` is the reason in one sentence. A `caveat` is a clause without
    figures for the sentence of a verdict that passes, such as "'B cells' are not integrated".
    """

    rule: Rule
    status: Status
    reason: str
    estimate: Estimate = Estimate(math.nan)
    reference: float = math.nan
    flag: str | None = None
    subject: str = ""
    remedy: str = ""
    action: str = ""
    basis: Rule | None = None
    advisory: bool = False
    baseline: str = ""
    fitness: Literal["", "fit", "limited", "unfit"] = ""
    brief: str = ""
    caveat: str = ""

    @property
    def sentence(self) -> str:
        """The finding in one sentence."""
        sentence = self.brief or re.split(r"(?<=\.) (?=[A-Z])", self.reason)[0]
        return f"[{self.subject}] {sentence}" if self.subject else sentence

    @property
    def decides(self) -> bool:
        """Whether the gate's status follows this outcome."""
        role = self.rule.role
        return not (role == "informs" or self.advisory or (role == "vetoes" and self.status == "inconclusive"))


class Judge:
    """The table of rules, with the user's thresholds in place of the defaults."""

    def __init__(self, thresholds: Mapping[str, float] | None = None) -> None:
        if not isinstance(thresholds, Mapping | None):
            raise TypeError("thresholds must map the names of checks to numbers: see ve.protocol.thresholds().")
        self.rules = dict(RULES)
        for name, value in (thresholds or {}).items():
            if name not in self.thresholds:
                raise unknown_key(name, "the table of thresholds (ve.protocol.thresholds())", self.thresholds)
            if not isinstance(value, Real) or not math.isfinite(value):
                raise ValueError(f"thresholds[{name!r}] must be a finite number, not {value!r}.")
            self.rules[name] = replace(RULES[name], threshold=float(value))

    @property
    def thresholds(self) -> dict[str, float]:
        """Every threshold in force, by name."""
        return {name: rule.threshold for name, rule in self.rules.items() if not math.isnan(rule.threshold)}

    def side(self, name: str, estimate: Estimate) -> Status:
        """Say where the whole interval lies; a value without one is taken as exact."""
        rule = self.rules[name]
        if math.isnan(estimate.value):
            return "skipped"
        low, high = (estimate.value if math.isnan(end) else end for end in (estimate.low, estimate.high))
        if rule.passes == "above":
            return "pass" if low >= rule.threshold else "fail" if high < rule.threshold else "inconclusive"
        return "pass" if high <= rule.threshold else "fail" if low > rule.threshold else "inconclusive"

    def score(
        self, name: str, result: Result, score: str, reason: str, *, reference: float = math.nan, remedy: str = ""
    ) -> Check:
        """Judge one score of a result. An undefined score is skipped, with the result's note as the reason."""
        estimate = result.estimates[score]
        if math.isnan(estimate.value):
            return self.skip(name, result.notes[score])
        return self.decide(name, self.side(name, estimate), reason, estimate, reference=reference, remedy=remedy)

    def decide(
        self,
        name: str,
        status: Status,
        reason: str,
        estimate: Estimate = Estimate(math.nan),
        *,
        reference: float = math.nan,
        remedy: str = "",
        basis: str | None = None,
    ) -> Check:
        """Record a status that was reached by other means. A failure raises the rule's flag."""
        rule = self.rules[name]
        flag = rule.flag if status == "fail" else None
        return Check(rule, status, reason, estimate, reference, flag, remedy=remedy, basis=self.rules[basis or name])

    def behind(self, margin: str, lead: Estimate) -> bool:
        """Say whether a lead that does not fail is still surely negative, and probably beyond the margin."""
        return lead.high < 0 and self.side(margin, Estimate(lead.value)) == "fail"

    def skip(self, name: str, reason: str) -> Check:
        """Record that a check could not be made. The reason says how to get it."""
        return Check(self.rules[name], "skipped", reason)


def dimensions(n_dims: int) -> str:
    """Write the size of a latent."""
    return f"{n_dims} dimension{'s' * (n_dims > 1)}"


def lowered(sentence: str) -> str:
    """Fit a sentence into another. An abbreviation keeps its capitals."""
    return sentence if sentence[1:2].isupper() else sentence[0].lower() + sentence[1:]
