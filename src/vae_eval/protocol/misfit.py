"""Name the cell type or batch that the model explains badly, if one stands out."""

from dataclasses import replace

from vae_eval.protocol.judge import Check, Judge
from vae_eval.results import Estimate, Result
from vae_eval.results.display import number

RULE = "even_fit"

_NOUNS = {"label": "cell type", "batch": "batch"}


def checks(judge: Judge, result: Result) -> list[Check]:
    """Fail if a group's whole interval lies beyond the threshold. The reason names the worst such group."""
    groups = [
        (noun, row)
        for axis, noun in _NOUNS.items()
        if f"per_{axis}" in result.tables
        for row in result.tables[f"per_{axis}"].dropna().itertuples()
    ]
    if not groups:
        return [judge.skip(RULE, result.notes.get("outlier_share", "Misfit by group needs label_key or batch_key."))]
    # A type with diverse transcripts is far from any reconstruction, but then the decoder says so.
    suspects = [group for group in groups if group[1].excess_low > judge.thresholds[RULE]]
    noun, worst = max(suspects or groups, key=lambda group: group[1].misfit_low)
    estimate = Estimate(worst.misfit, worst.misfit_low, worst.misfit_high)
    if not suspects or judge.side(RULE, estimate) != "fail":
        tested = " or ".join(dict.fromkeys(noun for noun, _ in groups))
        return [judge.decide(RULE, "pass", f"No {tested} stands out as badly explained.")]
    n_others = sum(kind == noun and row.misfit_low > judge.thresholds[RULE] for kind, row in suspects) - 1
    finding = f"explains the {noun} {worst.Index!r}{f' and {n_others:,} more' * (n_others > 0)} badly"
    reason = f"The model {finding}: misfit {number(worst.misfit)}, where 0 is typical."
    return [replace(judge.decide(RULE, "fail", reason, estimate), caveat=f"it {finding}")]


def summary(result: Result) -> str:
    """Say in a sentence which group stands out. Without groups to compare, return an empty string."""
    (check,) = checks(Judge(), result)
    return "" if check.status == "skipped" else check.reason
