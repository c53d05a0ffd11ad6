"""Gate 2's checks of batch mixing and label conservation."""

from dataclasses import replace

from vae_eval.protocol.judge import Check, Judge
from vae_eval.results import Estimate, Result

_NO_BATCH = "Batch mixing was not checked, since there is no batch column. If the data have batches, pass batch_key."
_NO_LABELS = "Batch mixing is judged within cell types, and there are none. Pass label_key."


def checks(judge: Judge, result: Result | None) -> list[Check]:
    """Judge the result of `evaluate.mixing`, or `None` where there is no batch column."""
    if reason := _unanswerable(judge, result):
        return [judge.skip(name, reason) for name in ("batch_mixing", "label_conservation")]
    assert result is not None
    # Only a clear and large shortfall decides, so a wide interval holds nothing back.
    return [_informing(check) if check.status == "inconclusive" else check for check in _judged(judge, result)]


def mixes_better_than_pca(judge: Judge, result: Result | None) -> bool:
    """Say whether batches mix clearly better within cell types than in PCA, and not by blurring the types."""
    if result is None or _unanswerable(judge, result):
        return False
    blurred = judge.side("label_conservation", result.estimates["label_conservation_gain"]) == "fail"
    return _gains(judge, result) and not blurred


def _unanswerable(judge: Judge, result: Result | None) -> str:
    if result is None or "within_label_mixing" not in result.estimates:
        return _NO_BATCH if result is None else _NO_LABELS
    skipped = judge.side("batch_mixing", result.estimates["within_label_mixing"]) == "skipped"
    return result.notes["within_label_mixing"] if skipped else ""


def _judged(judge: Judge, result: Result) -> list[Check]:
    mixing = _mixing(judge, result)
    return [mixing, _conservation(judge, result, mixed=mixing.status == "pass" or _gains(judge, result))]


def _gains(judge: Judge, result: Result) -> bool:
    return judge.side("mixing_gain", result.estimates["within_label_mixing_gain"]) == "pass"


def _mixing(judge: Judge, result: Result) -> Check:
    own, pca = result.estimates["within_label_mixing"], result.estimates["pca_within_label_mixing"]
    status = judge.side("batch_mixing", own)
    finding = {"pass": "mix", "fail": "stay apart", "inconclusive": "mix only in part"}[status]
    beside = "" if "pca_within_label_mixing" in result.notes else f", against {pca.value:.0%} in PCA"
    by_label = result.per_label["within_label_mixing"]
    reason = (
        f"Batches ({result.params['batch_key']}) {finding} within cell types: cells have {own.value:.0%} of the "
        f"neighbours from other batches that perfect mixing would give{beside}."
    )
    if by_label.count() > 1:
        reason += f" The least mixed type is {by_label.idxmin()} ({by_label.min():.0%})."
    worst = result.estimates["least_mixed_batch"]
    if status != "fail" and judge.side("batch_mixing", worst) == "fail":
        reason = f"{reason} But batch {result.params['least_mixed_batch']} stays apart ({worst.value:.0%})."
        return _informing(judge.decide("batch_mixing", "fail", reason, worst))
    check = judge.decide("batch_mixing", status, reason, own, reference=pca.value)
    if status == "inconclusive" and judge.side("batch_mixing", Estimate(own.value)) == "fail":
        return replace(check, flag=check.rule.flag)
    return _informing(check) if status == "fail" and _gains(judge, result) else check


def _conservation(judge: Judge, result: Result, *, mixed: bool) -> Check:
    name = "label_conservation"
    gain, own, pca = (result.estimates[score] for score in (f"{name}_gain", name, f"pca_{name}"))
    status = judge.side(name, gain)
    if status == "skipped":
        return judge.skip(name, result.notes[f"{name}_gain"])
    finding = {
        "pass": "stay apart better than in PCA" if gain.low > 0 else "stay apart about as well as in PCA",
        "fail": "blur far more than in PCA",
        "inconclusive": "may blur more than in PCA, though not clearly enough to decide",
    }[status]
    reason = (
        f"Cell types {finding}: the purity of a cell's neighbourhood, from 0 by chance to 1, "
        f"is {own.value:.2f} against {pca.value:.2f}."
    )
    check = judge.decide(name, status, reason, gain, reference=0.0)
    # Where the batches did not mix either, it was not their correction that blurred the types.
    return check if mixed or status != "fail" else replace(check, flag="uninformative_latent")


def _informing(check: Check) -> Check:
    return replace(check, rule=replace(check.rule, role="informs"))
