"""Say what a model is fit for, from the checks that concern each use."""

from collections.abc import Sequence
from typing import get_args

import pandas as pd

from vae_eval.protocol.judge import Check, lowered
from vae_eval.protocol.rule import Use

_WORST_FIRST = ("unfit", "limited", "untested", "fit")
_LOST_STRUCTURE = ("overcorrection", "uninformative_latent")
# These are scored on all cells against PCA, whether or not the model's own checks could be decided.
_WITHOUT_HELD_OUT_CELLS = ("embedding", "integration", "mapping")


def uses(checks: Sequence[Check], withheld: str = "") -> pd.DataFrame:
    """Tabulate the uses that any check concerns. With a reason in `withheld`, none is fit."""
    whole = [check for check in checks if check.rule.use is None and check.decides]
    rows = {}
    for use in get_args(Use):
        if not (own := [check for check in checks if check.rule.use == use]):
            continue
        if use == "integration":  # blurring everything mixes batches perfectly
            own += [check for check in checks if check.rule.use == "embedding" and check.flag in _LOST_STRUCTURE]
        status, reason = _judge(own)
        if use == "integration" and status == "fit" and not _structure_shown(checks):
            status, reason = "untested", f"{reason[:-1]}, but nothing shows that the cell types stay apart."
        status, reason = _in_view_of_the_model(use, status, reason, whole, withheld)
        baselines = {check.baseline for check in own}
        baseline = next((word for word in ("worse", "better", "same") if word in baselines), "")
        rows[use] = status, "" if status == "untested" else baseline, reason
    return pd.DataFrame(rows.values(), pd.Index(list(rows), name="use"), ["status", "baseline", "reason"])


def _structure_shown(checks: Sequence[Check]) -> bool:
    return any(check.rule.use == "embedding" and check.status in ("pass", "tie") for check in checks)


def _judge(checks: Sequence[Check]) -> tuple[str, str]:
    """Return the worst finding with its sentence. Among equals, a lead over the baseline says most."""
    findings = [(finding, check) for check in checks if (finding := _fitness(check))]
    if not findings:
        lacking = [check for check in checks if check.rule.role == "task"] or checks[:1]
        first, *others = dict.fromkeys(check.sentence[:-1] for check in lacking)
        return "untested", ", and ".join([first, *map(lowered, others)]) + "."
    finding, check = min(findings, key=lambda pair: (_WORST_FIRST.index(pair[0]), pair[1].baseline != "better"))
    return finding, check.sentence


def _fitness(check: Check) -> str:
    """Say what one check shows. Passing a check that can only veto is no evidence of fitness."""
    if check.status == "fail" and check.decides:
        return "unfit"
    if check.fitness:
        return check.fitness
    if check.status == "fail" or check.flag:
        return "limited"
    if _undecided(check):
        return "untested"
    return "fit" if check.status in ("pass", "tie") and check.rule.role in ("required", "task", "asked") else ""


def _undecided(check: Check) -> bool:
    missing = check.status == "skipped" and check.rule.role in ("required", "asked")
    return check.decides and (missing or check.status == "inconclusive")


def _in_view_of_the_model(use: str, status: str, reason: str, whole: Sequence[Check], withheld: str) -> tuple[str, str]:
    """Hold a use back where the checks of the `whole` model failed, or could not be decided."""
    failed = [check for check in whole if check.status == "fail"]
    if any(check.flag == "posterior_collapse" for check in failed):
        return "unfit", "The latent has collapsed."
    if status == "untested" and failed:
        return status, "Not tested, since the model as a whole fails."
    if status != "fit":
        return status, reason
    if failed:
        return "limited", "Its own checks pass, but the model as a whole fails."
    if any(map(_undecided, whole)) and use not in _WITHOUT_HELD_OUT_CELLS:
        return "untested", "Its own checks pass, but the model as a whole is not yet shown to be sound."
    return ("untested", withheld) if withheld else (status, reason)
