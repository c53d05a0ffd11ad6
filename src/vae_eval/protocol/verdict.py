"""Combine checks into gates, red flags and a verdict."""

from collections.abc import Sequence

import pandas as pd

from vae_eval.protocol import misfit
from vae_eval.protocol.advice import headline
from vae_eval.protocol.advice.adviser import Advice, Adviser, with_root_causes
from vae_eval.protocol.advice.run import Run
from vae_eval.protocol.advice.uses import uses
from vae_eval.protocol.flags import FLAGS
from vae_eval.protocol.judge import HOLD_OUT_MORE, Check, lowered
from vae_eval.protocol.rules import GATES
from vae_eval.results import Result, Verdict
from vae_eval.results.objects import Status

_TASKS = ("task", "asked")
_CONTESTS = (*_TASKS, "earns")
_SPANS_THRESHOLD = "The interval spans the threshold: more cells would settle it."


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


def conclude(
    result: Result, checks: Sequence[Check], *, withheld: str = "", question: str = "", run: Run | None = None
) -> Verdict:
    """Turn a result and its checks into a verdict: the worst of the gates that the checks belong to.

    A reason in `withheld` turns a pass or a tie into "inconclusive". A tool that judges predictions alone puts its own
    `question` in place of the gate's, and has no table of uses. The advice is made to fit the `run`.
    """
    checks = with_root_causes(checks, run)
    by_gate = {gate: [c for c in checks if c.rule.gate == gate] for gate in sorted({c.rule.gate for c in checks})}
    statuses = {gate: gate_status(members) for gate, members in by_gate.items()}
    adviser = Adviser(checks, run)
    flags = _flags(checks, adviser)
    raised, fit_for = list(flags["flag"]), uses(checks, withheld)
    finding = result.notes.get("vcc", "")
    if "fail" in statuses.values():
        failed = [check for check in checks if check.status == "fail" and check.decides]
        first = min(failed, key=lambda check: [*raised, check.flag].index(check.flag))
        status, summary = "fail", headline.failed(first, checks, fit_for)
        if question:
            summary = f"Do not rely on these predictions. {_reason(first)}"
        elif first.flag and first.rule.use is None:  # no use has it for its reason
            finding = first.sentence
        remedy = first.remedy or "Find the cause of this failure before relying on the model."
        advice = adviser.next_step(raised) if raised else adviser.settle(first, remedy, raised)
        if not question and (fit_for["status"] == "fit").any():
            advice = advice._replace(text=f"Use it only for what is marked fit. {advice.text}")
    elif not set(statuses.values()) <= {"pass", "tie"}:
        first = next(check for members in by_gate.values() for check in _open(members))
        status, summary = "inconclusive", headline.undecided(first)
        if first.status == "skipped":
            summary = f"Not yet shown to be usable: nothing tests whether {lowered(_subject(first))}."
            advice = adviser.settle(first, _lack(first, checks), raised)
        elif first.flag and not first.remedy:
            advice = adviser.next_step([first.flag, *raised])
        else:
            remedy = f"{HOLD_OUT_MORE} and train again." if first.rule.gate == 1 else _SPANS_THRESHOLD
            advice = adviser.settle(first, first.remedy or remedy, raised)
        if question:
            summary = "These predictions are not yet shown to be of use."
            summary += f" {_reason(first)}" * (first.status != "skipped")
    elif withheld:
        status, summary = "inconclusive", "No check failed, but this run cannot give a pass."
        advice = adviser.next_step(raised, lead=withheld)
    else:
        status = "tie" if "tie" in statuses.values() else "pass"
        summary = _predictions_pass(checks) if question else headline.sound(status, checks, fit_for, raised)
        advice = _use_it(status, checks, fit_for, raised, adviser)
    unsaid = [check.reason for check in checks if check.rule.name == misfit.RULE and check.caveat not in summary]
    finding = " ".join([finding, *unsaid]).strip()
    outcome = {"status": status, "summary": summary, "next_step": f"{advice.text}\n{advice.code}".strip()}
    tables = {
        "outcome": pd.DataFrame([outcome | {"finding": finding, "code": advice.code}]),
        "gates": pd.DataFrame(
            [(g, question or GATES[g], s) for g, s in statuses.items()], columns=["gate", "question", "status"]
        ),
        "checks": pd.DataFrame([_row(check) for members in by_gate.values() for check in members]),
        "flags": flags,
        **({} if question else {"uses": fit_for}),
        **({} if advice.changes is None else {"advice": advice.changes}),
    }
    return Verdict(**{**vars(result), "tables": {**result.tables, **tables}})


def _predictions_pass(checks: Sequence[Check]) -> str:
    won = next(check for check in checks if check.status == "pass" and check.rule.role in _TASKS)
    return f"These predictions beat the simple baselines. {won.sentence}"


def _use_it(status: str, checks: Sequence[Check], fit_for: pd.DataFrame, flags: list[str], adviser: Adviser) -> Advice:
    """Advise on a pass or a tie."""
    limited = not {"limited", "unfit"}.isdisjoint(fit_for["status"])
    fit = fit_for["status"] == "fit"
    lead = "Use it." if fit.all() else "Use it for what is marked fit." if fit.any() else "Use it within these limits."
    if status == "tie":
        lead = f"{lead[:-1]}, or use the baseline, which is simpler."
    provisos = [c.remedy for c in checks if c.status == "pass" and c.rule.role in _TASKS and c.remedy]
    lead = " ".join(dict.fromkeys([lead, *provisos]))
    advice = adviser.next_step(flags, lead=lead, limited=limited, usable=True)
    if limited and advice.text == lead and adviser.knows_the_run:
        return Advice(f"{lead} No change of its settings is known to lift these limits.")
    return advice


def _subject(check: Check) -> str:
    """Say what a skipped check would have shown."""
    if check.rule.gate == 1:
        return "It fits cells that it has not seen"
    return "It beats the simple baselines" if check.rule.gate else check.rule.question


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


def _flags(checks: Sequence[Check], adviser: Adviser) -> pd.DataFrame:
    """Tabulate the raised flags: those behind a failed gate first, and root causes before symptoms."""
    raised = {name: behind for name in FLAGS if (behind := [check for check in checks if check.flag == name])}
    decisive = {name for name, behind in raised.items() if any(c.status == "fail" and c.decides for c in behind)}
    explained = {symptom for name in decisive for symptom in FLAGS[name].explains}
    rows = [
        (name, " ".join(dict.fromkeys(map(_reason, raised[name]))), FLAGS[name].cause, adviser.action(name))
        for name in sorted(raised, key=lambda name: name not in decisive)
        if name not in explained
    ]
    return pd.DataFrame(rows, columns=["flag", "evidence", "cause", "action"])
