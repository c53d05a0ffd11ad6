"""Gate 2's checks of differential expression. They limit that use, and decide nothing."""

import math
from dataclasses import replace

from vae_eval.data.names import listing
from vae_eval.protocol.judge import Check, Judge, lowered
from vae_eval.results import Estimate, Result


def checks(judge: Judge, result: Result) -> list[Check]:
    """Judge the decoded fold changes, and the calls that are made from them."""
    if math.isnan(result.scores["lfc_pearson_gain"]):
        return [judge.skip("fold_changes", result.notes["lfc_pearson_gain"])]
    judged = [_fold_changes(judge, result), _false_calls(judge, result)]
    if judged[0].fitness == "fit" and judged[1].status == "skipped":
        brief = (
            f"Decoded fold changes match held-out counts, but no call could be checked: {lowered(judged[1].sentence)}"
        )
        judged[0] = replace(judged[0], fitness="limited", brief=brief)
    if judged[0].status == "skipped" and judged[1].fitness == "fit":
        judged.pop()
    if result.params["held_out"] in ("verified", "vouched") or any(check.fitness == "unfit" for check in judged):
        return judged
    reason = "Differential expression needs 10 verified held-out cells in a group, and no group has them."
    return [judge.skip("fold_changes", reason)]


def _fold_changes(judge: Judge, result: Result) -> Check:
    gain, score = result.estimates["lfc_pearson_gain"], result.scores
    if not any(result.estimates[name].low > 0 for name in ("lfc_pearson", "baseline_lfc_pearson")):
        return judge.skip("fold_changes", "The groups' fold changes do not replicate in the counts of other cells.")
    check = _graded(judge, result, "fold_changes", "lfc_pearson_gain", "")
    better = judge.side("fold_changes", Estimate(-gain.low)) == "fail"
    baseline = "better" if better else "same" if check.fitness == "fit" else "worse"
    words = {"better": "better than", "same": "about as well as", "worse": "less well than"}[baseline]
    groups = "cell type" if result.params["groupby"] else "cluster"
    model = 0.0 if math.isnan(score["lfc_pearson"]) else score["lfc_pearson"]
    reason = (
        f"Decoded fold changes of each {groups} against the rest match held-out counts {words} other cells' counts do "
        f"(r = {model:.2f} against {score['baseline_lfc_pearson']:.2f})."
    )
    figures = f"r = {model:.2f} against {score['baseline_lfc_pearson']:.2f}"
    check = replace(check, brief=f"Its fold changes hold in held-out cells {words} those from counts ({figures}).")
    table = result.per_group[result.per_group["held_out"]]
    poor = table.index[table["lfc_pearson_gain_high"] < judge.thresholds["fold_changes_unfit"]]
    if check.fitness == "fit" and len(poor):
        brief = f"Decoded fold changes match held-out counts overall (r = {model:.2f}), but not for {listing(poor)}."
        check = replace(check, fitness="limited", brief=brief)
    return replace(check, reason=reason, baseline=baseline)


def _false_calls(judge: Judge, result: Result) -> Check:
    rate, table = result.estimates["false_call_rate"], result.per_group
    if math.isnan(rate.value):
        return judge.skip("false_calls", result.notes["false_call_rate"])
    reason = (
        f"Of the genes that the model calls at a 5% false discovery rate, {rate.value:.0%} are not supported by "
        f"held-out counts (95% interval {rate.low:.0%} to {rate.high:.0%})"
    )
    n_absent = int(result.scores["n_no_count_genes"])
    poor = table.index[
        (table["false_call_rate_low"] > judge.thresholds["false_calls"]) | (table["n_no_count_genes"] > 0)
    ]
    reason += f", and {n_absent:,} of them occur in no cell" if n_absent else ""
    reason += f"; distrust the calls for {listing(poor)}." if len(poor) else "."
    check = _graded(judge, result, "false_calls", "false_call_rate", reason)
    if n_null := int(result.scores["n_null_calls"]):
        brief = f"The model calls {n_null:,} genes between random halves of one group, where none can differ."
        return replace(
            check, reason=f"{reason} {brief}", brief=brief, fitness="unfit" if check.fitness == "unfit" else "limited"
        )
    return replace(check, fitness="limited") if check.fitness == "fit" and len(poor) else check


def _graded(judge: Judge, result: Result, name: str, score: str, reason: str) -> Check:
    """Call the use fit if the estimate passes, and unfit if the whole interval is beyond the second threshold."""
    estimate = result.estimates[score]
    check = judge.score(name, result, score, reason, reference=0.0)
    if judge.side(f"{name}_unfit", estimate) == "fail":
        return replace(check, fitness="unfit")
    return replace(check, fitness="fit" if judge.side(name, Estimate(estimate.value)) == "pass" else "limited")
