"""Gate 2's checks of the alignment of modalities."""

import math
from dataclasses import replace

import pandas as pd

from vae_eval.protocol.judge import HOLD_OUT_MORE, Check, Judge
from vae_eval.results import Estimate, Result
from vae_eval.results.objects import Status

LEAST_PAIRS = 20
_NOT_ALIGNED = "Train on paired cells with a term that draws their latents together, and train for longer."


def checks(judge: Judge, result: Result) -> list[Check]:
    """Judge each pair of modalities against CCA, and each cross-modal prediction against the cell type's mean."""
    # Many multimodal models have one joint latent, and so nothing to align.
    return [replace(check, advisory=check.status == "skipped") for check in _checks(judge, result)]


def _checks(judge: Judge, result: Result) -> list[Check]:
    if not result.params["held_out"]:
        return [judge.skip("alignment", "Alignment is judged on held-out cells, and none are known. Split first.")]
    pairs = result.tables.get("per_pair", pd.DataFrame())
    matching = [
        replace(_pair(judge, result, row, names), subject=" and ".join(names) if len(pairs) > 1 else "")
        for names, row in pairs.iterrows()
    ] or [judge.skip("alignment", result.notes["foscttm"])]
    if len(pairs) and "fused" in result.notes:
        matching.append(judge.skip("alignment", result.notes["fused"]))
    predictions = result.tables.get("per_prediction", pd.DataFrame())
    return matching + [_prediction(judge, result, row, names) for names, row in predictions.iterrows()]


def _pair(judge: Judge, result: Result, row: pd.Series, names: tuple[str, str]) -> Check:
    if row["n_pairs"] < LEAST_PAIRS:
        reason = f"Alignment needs {LEAST_PAIRS} held-out paired cells, and has {row['n_pairs']:.0f}. Hold out more."
        return judge.skip("alignment", reason)
    model, cca, gain = (_estimate(row, name) for name in ("foscttm", "cca_foscttm", "foscttm_gain"))
    beside = "" if math.isnan(cca.value) else f"{cca.value:.1%} with CCA and "
    figures = f"{model.value:.1%} of other cells lie closer than a cell's own partner, against {beside}50% by chance"
    subject = f"The model matches {names[0]} and {names[1]} cells"

    def decide(status: Status, basis: str, reason: str, estimate: Estimate = gain, reference: float = 0.0) -> Check:
        check = judge.decide("alignment", status, f"{reason}: {figures}.", estimate, reference=reference, basis=basis)
        won = status == "pass" and basis != "alignment_near_perfect"
        return replace(check, baseline="better" if won else "worse" if status == "fail" else "same")

    above_chance, margin = judge.side("alignment_chance", model), judge.side("alignment_margin", gain)
    if margin == "fail":
        return decide("fail", "alignment_margin", f"{subject} worse than CCA, a linear method, does")
    if above_chance != "pass":
        check = decide(above_chance, "alignment_chance", f"{subject} hardly better than chance", model, 0.5)
        return replace(check, flag=None, remedy=_NOT_ALIGNED)
    if judge.side("alignment", gain) == "pass" and gain.value != 0:
        return decide("pass", "alignment", f"{subject} better than CCA does")
    if judge.side("alignment_near_perfect", model) == "pass":
        return decide("pass", "alignment_near_perfect", f"{subject} almost perfectly", model, cca.value)
    if margin == "skipped":
        return judge.skip("alignment", result.notes["foscttm_gain"])
    if margin == "pass" and _estimate(row, "label_transfer_gain").low > 0:
        return decide("pass", "alignment_margin", f"{subject} about as well as CCA, and transfers cell types better")
    if judge.side("alignment_margin", Estimate(gain.value)) == "pass":
        if not gain.high < 0:
            return decide("tie", "alignment", f"{subject} about as well as CCA, a linear method, does")
        check = decide("tie", "alignment", f"{subject} a little less well than CCA, a linear method, does")
        return replace(check, baseline="worse", fitness="limited")
    check = decide("inconclusive", "alignment_margin", f"{subject} less well than CCA, though not clearly so")
    return replace(check, remedy=f"{HOLD_OUT_MORE} and train again.")


def _prediction(judge: Judge, result: Result, row: pd.Series, names: tuple[str, str]) -> Check:
    skill = _estimate(row, "prediction_skill")
    if math.isnan(skill.value):
        check = judge.skip("cross_prediction", result.notes["prediction_skill"])
    else:
        baseline = "its cell type's mean" if result.params["label_key"] else "the mean of all cells"
        reason = (
            f"Predicting a cell's {names[1]} gives {abs(skill.value):.1%} {'less' if skill.value > 0 else 'more'} "
            f"squared error than taking {baseline}; the mean r per feature is {row['prediction_pearson']:.2f}."
        )
        status = judge.side("cross_prediction", skill)
        # A constant can beat a mean that was estimated from few cells.
        if status == "pass" and not _estimate(row, "prediction_pearson").low > 0:
            status, reason = "inconclusive", f"{reason} It does not follow the differences between cells."
        check = judge.decide("cross_prediction", status, reason, skill, reference=0.0)
    return replace(check, subject=" to ".join(names))


def _estimate(row: pd.Series, score: str) -> Estimate:
    return Estimate(*(float(row.get(score + suffix, math.nan)) for suffix in ("", "_low", "_high")))
