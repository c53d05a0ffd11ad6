"""Combine checks into gates, red flags and a verdict."""

from collections.abc import Sequence

import pandas as pd

from vae_eval.protocol.flags import FLAGS
from vae_eval.protocol.judge import Check, lowered
from vae_eval.protocol.rules import GATES
from vae_eval.protocol.uses import uses
from vae_eval.results import Result, Verdict
from vae_eval.results.objects import Status

_TASKS = ("task", "asked")
_CONTESTS = (*_TASKS, "earns")


def gate_status(checks: Sequence[Check]) -> Status:
    """Decide one gate from its checks."""
    ran = [check for check in checks if check.status != "skipped"]
    if not ran:
        return "skipped"
    if any(check.status == "fail" and check.decides for check in ran):
        return "fail"
    if _open(checks):
        return "inconclusive"
    contests = [check for check in ran if check.rule.role in _CONTESTS]
    won = not contests or any(check.status == "pass" for check in contests)
    return "pass" if won and not _tied_as_asked(checks) else "tie"


def conclude(result: Result, checks: Sequence[Check], *, withheld: str = "", question: str = "") -> Verdict:
    """Turn a result and its checks into a verdict: the worst of the gates that the checks belong to.

    A reason in `withheld` turns a pass or a tie into "inconclusive". A tool that judges one task puts its own
    `question` in place of the gate's, and has no table of uses.
    """
    by_gate = {gate: [c for c in checks if c.rule.gate == gate] for gate in sorted({c.rule.gate for c in checks})}
    statuses = {gate: gate_status(members) for gate, members in by_gate.items()}
    flags = _flags(checks)
    fit_for = uses(checks, withheld)
    advice = flags["action"].iloc[0] if len(flags) else ""
    passed = [str(gate) for gate, status in statuses.items() if status == "pass"]
    so_far = f"Gate{'s' * (len(passed) > 1)} {' and '.join(passed)} passed. " if passed else ""
    if "fail" in statuses.values():
        failed = [check for check in checks if check.status == "fail" and check.decides]
        rank = {flag: place for place, flag in enumerate(flags["flag"])}
        first = min(failed, key=lambda check: rank.get(check.flag, len(rank)))
        status, summary = "fail", f"{so_far}Gate {first.rule.gate} failed. {_reason(first)}"
        next_step = advice or first.remedy or "Do not rely on this model until the failed check is explained."
    elif not set(statuses.values()) <= {"pass", "tie"}:
        first = next(check for members in by_gate.values() for check in _open(members))
        status, summary = "inconclusive", f"{so_far}Gate {first.rule.gate} could not be decided. {_reason(first)}"
        if first.status == "skipped":
            summary, next_step = (
                f"{so_far}Gate {first.rule.gate} lacks the evidence to be decided.",
                _lack(first, checks),
            )
        else:
            flag_advice = _action([first]) if first.flag else ""
            next_step = (
                first.remedy or flag_advice or "The interval spans the threshold: more held-out cells would help."
            )
    elif withheld:
        status, summary, next_step = "inconclusive", "No check failed, but this run cannot give a pass.", withheld
    else:
        status = "tie" if "tie" in statuses.values() else "pass"
        summary, next_step = _sound(status, checks, fit_for, advice)
    tables = {
        "outcome": pd.DataFrame({"status": [status], "summary": [summary], "next_step": [next_step]}),
        "gates": pd.DataFrame(
            [(g, question or GATES[g], s) for g, s in statuses.items()], columns=["gate", "question", "status"]
        ),
        "checks": pd.DataFrame([_row(check) for members in by_gate.values() for check in members]),
        "flags": flags,
        **({} if question else {"uses": fit_for}),
    }
    return Verdict(**{**vars(result), "tables": {**result.tables, **tables}})


def _sound(status: str, checks: Sequence[Check], fit_for: pd.DataFrame, advice: str) -> tuple[str, str]:
    """Write the summary and the next step of a pass or a tie."""
    provisos = [c.remedy for c in checks if c.status == "pass" and c.rule.role in _TASKS and c.remedy]
    won = [check for check in checks if check.status == "pass" and check.rule.role in _CONTESTS]
    summary = "Every deciding check passed."
    if won and any(check.status == "tie" for check in checks):
        decisive = min(_tied_as_asked(checks) or won, key=lambda check: check.baseline != "better")
        summary = f"The model is sound. {decisive.sentence}"
    elif status == "tie":
        summary = "The model is sound, and about as good as the simple baseline, but clearly better at nothing."
    limits = [
        f"{words} {' and '.join(names).replace('_', ' ')}"
        for kind, words in (("unfit", "not for"), ("limited", "with limits for"))
        if len(names := fit_for.index[fit_for["status"] == kind]) and len(fit_for) > 1
    ]
    next_step = f"The model can be used{', but ' + ', and '.join(limits) if limits else ''}."
    if advice:
        next_step += f" Heed the red flag: {lowered(advice)}"
    elif not won:
        next_step += " The baseline would serve as well."
    return " ".join([summary, *provisos]), next_step


def _tied_as_asked(checks: Sequence[Check]) -> list[Check]:
    return [check for check in checks if check.status == "tie" and check.rule.role == "asked"]


def _open(checks: Sequence[Check]) -> list[Check]:
    """List the checks that leave a gate undecided."""
    unclear = [check for check in checks if check.status == "inconclusive" and check.decides]
    skipped = [check for check in checks if check.status == "skipped" and check.decides]
    lacking = [check for check in skipped if check.rule.role in ("required", "asked")]
    tasks = [check for check in checks if check.rule.role in _TASKS]
    if any(check.rule.gate == 2 for check in checks) and not any(check.status in ("pass", "tie") for check in tasks):
        return lacking + unclear + sorted(tasks or checks, key=lambda check: check.status == "skipped")
    return lacking + unclear


def _lack(first: Check, checks: Sequence[Check]) -> str:
    """Say what a skipped check needs. Any one task would do, so each says what kept it from running."""
    wanting = [check for check in checks if check.rule.role == "task"] if first.rule.role == "task" else [first]
    return " ".join(dict.fromkeys(map(_reason, wanting)))


def _reason(check: Check) -> str:
    return f"[{check.subject}] {check.reason}" if check.subject else check.reason


def _action(checks: Sequence[Check]) -> str:
    """Advise on the flag that these checks raised."""
    return next((check.action for check in checks if check.action), FLAGS[checks[0].flag or ""].action)


def _row(check: Check) -> dict[str, object]:
    rule, basis = check.rule, check.basis or check.rule
    return {
        "gate": rule.gate,
        "check": f"{rule.name}[{check.subject}]" if check.subject else rule.name,
        "status": check.status,
        "decides": check.decides,
        "value": float(check.estimate.value),
        "reference": float(check.reference),
        "threshold": basis.threshold,
        "reason": _reason(check),
        "low": float(check.estimate.low),
        "high": float(check.estimate.high),
        "passes": basis.passes,
        "question": f"{basis.question} [{check.subject}]" if check.subject else basis.question,
    }


def _flags(checks: Sequence[Check]) -> pd.DataFrame:
    """Tabulate the raised flags: those behind a failed gate first, and root causes before symptoms."""
    raised = {name: behind for name in FLAGS if (behind := [check for check in checks if check.flag == name])}
    decisive = {name for name, behind in raised.items() if any(c.status == "fail" and c.decides for c in behind)}
    explained = {symptom for name in decisive for symptom in FLAGS[name].explains}
    rows = [
        (name, " ".join(dict.fromkeys(map(_reason, raised[name]))), FLAGS[name].cause, _action(raised[name]))
        for name in sorted(raised, key=lambda name: name not in decisive)
        if name not in explained
    ]
    return pd.DataFrame(rows, columns=["flag", "evidence", "cause", "action"])
