"""The one sentence that a verdict begins with."""

from collections.abc import Iterable, Sequence

import pandas as pd

from vae_eval.protocol.flags import FLAGS
from vae_eval.protocol.judge import Check, lowered

_MOST_CAVEATS = 2


def failed(first: Check, checks: Sequence[Check], uses: pd.DataFrame) -> str:
    """Say what a model that failed is not for, and why."""
    why = lowered(FLAGS[first.flag].cause if first.flag else first.sentence)
    if any(check.status == "fail" and check.decides and check.rule.use is None for check in checks):
        return f"Do not use this model: {why}"
    unfit = list(uses.index[uses["status"] == "unfit"])
    others = [use for use in unfit if use != first.rule.use]
    if others and others != unfit and first.rule.use != "embedding":  # a poor embedding explains the others too
        return f"Not usable for {_named(others, 'or')}, nor for {_named(set(unfit) - set(others), 'or')}: {why}"
    return f"Not usable for {_named(unfit, 'or')}: {why}"


def undecided(first: Check) -> str:
    """Say what keeps a verdict open."""
    return f"Not yet shown to be usable: {lowered(first.sentence)}"


def sound(status: str, checks: Sequence[Check], uses: pd.DataFrame, flags: Sequence[str]) -> str:
    """Say what a model that passed or tied is for, and where it falls short. If nowhere, say what it is better at."""
    with_caveat = [check for check in sorted(checks, key=lambda check: not check.flag) if check.caveat]
    named = {check.flag for check in with_caveat}
    caveats = [lowered(FLAGS[flag].cause[:-1]) for flag in flags[:1] if flag not in named]
    caveats = list(dict.fromkeys([*caveats, *(check.caveat for check in with_caveat)]))[:_MOST_CAVEATS]
    if status == "tie":
        caveats.insert(0, "only about as good as a simple baseline such as PCA")
    if len(unfit := uses.index[uses["status"] == "unfit"]):
        caveats.append(f"it is not for {_named(unfit, 'or')}")
    elif not caveats and len(limited := uses.index[uses["status"] == "limited"]):
        caveats.append(f"it has limits for {_named(limited, 'and')}")
    fit = uses.index[uses["status"] == "fit"]
    lead = f"Usable for {_named(fit, 'and')}" if 0 < len(fit) < len(uses) else "Usable"
    if caveats:
        return f"{lead}, but {', and '.join(caveats)}."
    better = fit[uses["baseline"][fit] == "better"]
    return f"{lead}, and better than a simple baseline for {_named(better, 'and')}." if len(better) else f"{lead}."


def _named(uses: Iterable[str], conjunction: str) -> str:
    *others, last = (use.replace("_", " ") for use in uses)
    return f"{', '.join(others)} {conjunction} {last}" if others else last
