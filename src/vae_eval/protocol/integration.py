"""Gate 2's checks of batch mixing and label conservation."""

import math
from dataclasses import replace

from vae_eval.data.names import listing
from vae_eval.protocol.judge import Check, Judge
from vae_eval.results import Estimate, Result

_SMALL_GROUP = 0.1
_NO_LABELS = "Batch mixing is judged within cell types or shared populations, and there are none. Pass label_key."


def checks(judge: Judge, result: Result) -> list[Check]:
    """Judge the mixing of batches within cell types, and whether the types stay apart."""
    if reason := _skip_reason(result):
        return [judge.skip(name, reason) for name in ("batch_mixing", "label_conservation")]
    mixing = _mixing(judge, result)
    conservation = _conservation(judge, result, mixed=mixing.status == "pass" or _gains(judge, result))
    return [mixing, *_groups(judge, result), *_gain(judge, result), *([conservation] if _labelled(result) else [])]


def mixes_better_than_pca(judge: Judge, result: Result | None) -> bool:
    """Say whether batches mix clearly better within cell types than in PCA, and not by blurring the types."""
    if result is None or _skip_reason(result):
        return False
    blurred = judge.side("label_conservation", result.estimates["label_conservation_gain"]) == "fail"
    return _gains(judge, result) and not blurred


def _skip_reason(result: Result) -> str:
    return result.notes.get("within_label_mixing", "") if "within_label_mixing" in result.estimates else _NO_LABELS


def _gains(judge: Judge, result: Result) -> bool:
    return judge.side("mixing_gain", result.estimates["within_label_mixing_gain"]) == "pass"


def _labelled(result: Result) -> bool:
    return not result.params.get("populations")


def _gain(judge: Judge, result: Result) -> list[Check]:
    gain = result.estimates["within_label_mixing_gain"]
    if math.isnan(gain.value):
        return []
    won = mixes_better_than_pca(judge, result)
    reason = (
        f"The latent mixes batches {'clearly' if won else 'not clearly'} better than PCA: {100 * gain.value:+z.0f} "
        f"points (95% interval {100 * gain.low:+z.0f} to {100 * gain.high:+z.0f})."
    )
    if _gains(judge, result) and not won:
        reason = "The latent mixes batches better than PCA, but it blurs the cell types too."
    worse = judge.side("mixing_gain", Estimate(-gain.high)) == "pass"
    check = judge.decide("mixing_gain", "pass" if won else "tie", reason, gain, reference=0.0)
    return [replace(check, baseline="better" if won else "worse" if worse else "same")]


def _mixing(judge: Judge, result: Result) -> Check:
    latent, pca = result.estimates["within_label_mixing"], result.estimates["pca_within_label_mixing"]
    status = judge.side("batch_mixing", latent)
    finding = {"pass": "mix", "fail": "stay apart", "inconclusive": "mix only in part"}[status]
    beside = "" if "pca_within_label_mixing" in result.notes else f", against {pca.value:.0%} in PCA"
    by_label = result.per_label["within_label_mixing"]
    groups = "cell types" if _labelled(result) else "the populations that they share"
    headline = f"Batches ({result.params['batch_key']}) {finding} within {groups}"
    reason = (
        f"{headline}: cells have {latent.value:.0%} of the neighbours from other batches that perfect mixing would "
        f"give{beside}."
    )
    if by_label.count() > 1 and _labelled(result):
        reason += f" The least mixed type is {by_label.idxmin()} ({by_label.min():.0%})."
    brief = f"Batches {finding} ({latent.value:.0%} of perfect mixing{beside})"
    worst = result.estimates["least_mixed_batch"]
    if status != "fail" and judge.side("batch_mixing", worst) == "fail":
        apart = f"batch {result.params['least_mixed_batch']} stays apart ({worst.value:.0%})."
        check = judge.decide("batch_mixing", "fail", f"{reason} But {apart}", worst)
        caveat = f"batch {result.params['least_mixed_batch']!r} is not integrated"
        brief = f"{brief}, but the least mixed batch has only {worst.value:.0%}."
        return replace(check, advisory=True, brief=brief, caveat=caveat)
    check = judge.decide("batch_mixing", status, reason, latent, reference=pca.value)
    check = replace(check, brief=f"{brief}.")
    if status == "fail":
        return replace(check, advisory=_gains(judge, result))
    if len(unmixed := by_label[by_label < check.rule.threshold].sort_values()):
        share = result.per_label["n_cells"][unmixed.index].sum() / result.per_label["n_cells"].sum()
        where = f"cells of type {listing(unmixed.index, 3)}" if _labelled(result) else f"{share:.0%} of the cells"
        least = f"the least mixed {'type' if _labelled(result) else 'population'} has only {unmixed.iloc[0]:.0%}"
        brief = f"{brief}, {'but' if status == 'pass' else 'and'} {least}."
        check = replace(check, brief=brief, caveat=f"{where} are not integrated")
    flagged = status == "inconclusive" and judge.side("batch_mixing", Estimate(latent.value)) == "fail"
    fit = status == "pass" and not len(unmixed)
    return replace(check, flag=check.rule.flag if flagged else None, fitness="fit" if fit else "limited")


def _groups(judge: Judge, result: Result) -> list[Check]:
    apart_anyway = judge.side("batch_mixing", result.estimates["within_label_mixing"]) == "fail"
    if "least_mixed_group" not in result.params or apart_anyway:
        return []
    small = result.scores["least_mixed_group_size"] < _SMALL_GROUP
    if small and result.params["least_mixed_group"] == [result.params["least_mixed_batch"]]:
        return []  # batch_mixing has named it
    share, pca = result.estimates["between_group_mixing"], result.estimates["pca_between_group_mixing"]
    status = judge.side("batch_groups", share)
    finding = "stay apart from" if status == "fail" else "mix least with"
    reason = (
        f"The cells of {listing(result.params['least_mixed_group'])} {finding} the other batches: across the two "
        f"groups, cells have {share.value:.0%} of the neighbours that perfect mixing would give."
    )
    gains = judge.side("mixing_gain", Estimate(share.value - pca.value)) == "pass"
    advisory = status == "fail" and (gains or small)
    return [replace(judge.decide("batch_groups", status, reason, share, reference=pca.value), advisory=advisory)]


def _conservation(judge: Judge, result: Result, *, mixed: bool) -> Check:
    name = "label_conservation"
    gain, latent, pca = (result.estimates[score] for score in (f"{name}_gain", name, f"pca_{name}"))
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
        f"is {latent.value:.2f} against {pca.value:.2f}."
    )
    check = judge.decide(name, status, reason, gain, reference=0.0)
    # Where the batches did not mix either, it was not their correction that blurred the types.
    return check if mixed or status != "fail" else replace(check, flag="uninformative_latent")
