"""Gate 2's checks of the latent and the decoder on withheld molecules."""

import math
from dataclasses import replace

from vae_eval.data.names import listing
from vae_eval.protocol.integration import mixes_better_than_pca
from vae_eval.protocol.judge import HOLD_OUT_MORE, USUAL_DIMENSIONS, Check, Judge, dimensions
from vae_eval.results import Estimate, Result
from vae_eval.results.objects import Status

_MORE_CELLS = f"{HOLD_OUT_MORE} and train again, or pass label_key."
_WORDS = {"better": "better than", "same": "about as well as", "worse": "worse than"}
_FAIR_SHARE = 0.5
_TOO_FEW = "Too few cells are held out to show whether"


def checks(judge: Judge, result: Result, mixing: Result | None = None) -> list[Check]:
    """Judge the latent's neighbours and the decoder against PCA. Neither needs labels."""
    neighbours = _neighbours(judge, result, mixes_better_than_pca(judge, mixing))
    judged = [neighbours, *([] if neighbours.status == "fail" else _usual(judge, result)), _denoising(judge, result)]
    if result.params.get("held_out") != "unknown":
        return judged
    # Cells that were trained on can only flatter the model, so what speaks against it stands.
    reason = "Molecules are withheld from held-out cells, and those are not verified."
    return [
        check if check.status in ("fail", "skipped") or check.flag else judge.skip(check.rule.name, reason)
        for check in judged
    ]


def _neighbours(judge: Judge, result: Result, mixes_better: bool) -> Check:
    lead, usual = result.estimates["latent_advantage"], result.estimates["pca30_latent_advantage"]
    if math.isnan(lead.value):
        return judge.skip("neighbours", result.notes["latent_advantage"])
    suspects = result.params["suspect_covariates"]
    status: Status = "tie"
    basis = "neighbours"
    if judge.side("neighbours_margin", lead) == "fail":
        status, basis = "fail", "neighbours_margin"
    elif judge.side("neighbours", lead) == judge.side("neighbours", usual) == "pass" and not suspects:
        status = "pass"
    elif _may_be_far_behind(judge, lead):
        status = "inconclusive"
    baseline = "better" if status == "pass" else "worse" if judge.behind("neighbours_margin", lead) else "same"
    within = "Within a batch, a" if result.params["batch_key"] else "A"
    brief = f"{within} cell's neighbours in the latent predict its withheld molecules {_WORDS[baseline]} PCA's"
    shown = lead
    if status == "inconclusive":
        brief = f"{_TOO_FEW} a cell's neighbours in the latent predict its withheld molecules as well as PCA's"
    elif status == "tie" and judge.side("neighbours", lead) == "pass":
        shown = usual
        if judge.side("neighbours", usual) == "pass":
            brief = f"{brief.replace(_WORDS[baseline], _WORDS['better'])}, {_told(suspects)}"
    reason = f"{brief}: {_lead(lead)} against as many components, and {usual.value:+z.0%} against up to 30."
    check = judge.decide("neighbours", status, reason, lead, reference=0.0, basis=basis)
    check = replace(check, baseline=baseline, brief=f"{brief} ({shown.value:+z.0%}).")
    if status == "inconclusive":
        check = replace(check, advisory=True, baseline="", remedy=_MORE_CELLS)
    elif status == "fail":
        check = _with_cause(check, result, mixes_better)
    elif worse := _worse_in(judge, result, "latent_advantage"):
        check = replace(check, fitness="limited", brief=f"The latent keeps less than PCA of the structure in {worse}.")
    elif baseline == "worse":
        check = replace(check, fitness="limited")
    return check


def _usual(judge: Judge, result: Result) -> list[Check]:
    lead = result.estimates["pca30_latent_advantage"]
    if math.isnan(lead.value):
        return []
    n_dims = result.params["n_dimensions"]
    status = judge.side("usual_neighbours", lead)
    finding = {"pass": "keeps most", "fail": "loses much"}.get(status, "may lose much")
    reason = (
        f"With {dimensions(n_dims)}, the latent {finding} of what up to 30 components predict of withheld molecules: "
        f"{_lead(lead)}."
    )
    check = judge.decide("usual_neighbours", status, reason, lead, reference=0.0)
    if not judge.behind("usual_neighbours", lead):
        return [check]
    flag = check.rule.flag if n_dims < USUAL_DIMENSIONS else check.flag
    return [replace(check, baseline="worse", fitness="limited", flag=flag)]


def _with_cause(check: Check, result: Result, mixes_better: bool) -> Check:
    """Blame a loss of structure on the correction, if there is one to blame."""
    if not (suspects := result.params["suspect_covariates"]):
        # With labels, the check of their conservation names the cause.
        return replace(check, flag="overcorrection") if mixes_better and result.params["label_key"] is None else check
    columns = _columns(suspects)
    cause = f"The model corrects for {columns}, which holds most of the differences between cells, as cell types would."
    check = replace(check, flag="overcorrection", reason=f"{check.reason} {cause}", brief=cause)
    if result.params["batch_key"] not in suspects or result.params["label_key"] is not None:
        return check
    remedy = f"If {columns} is technical, pass it as batch_key. If it holds cell types, train without it."
    return replace(check, status="inconclusive", remedy=remedy)


def _denoising(judge: Judge, result: Result) -> Check:
    lead, gain = result.estimates["decoder_advantage"], result.estimates["decoder_gain"]
    if math.isnan(lead.value):
        return judge.skip("denoising", result.notes["decoder_advantage"])
    side = "fail" if lead.high < 0 else "pass" if judge.side("denoising", lead) == "pass" else "inconclusive"
    if side == "inconclusive" and _may_be_far_behind(judge, lead):
        reason = f"{_TOO_FEW} the decoder predicts withheld molecules as well as a tuned PCA smoother: {_lead(lead)}."
        return replace(judge.decide("denoising", "inconclusive", reason, lead, reference=0.0), advisory=True)
    head_start = _head_start(result) if side == "pass" else ""
    status: Status = "tie" if side == "inconclusive" or head_start else "pass" if side == "pass" else "fail"
    baseline = {"pass": "better", "fail": "worse"}.get(status, "same")
    brief = (
        f"The decoder predicts withheld molecules {_WORDS['better' if head_start else baseline]} a tuned PCA smoother"
    )
    brief += f", {head_start}" if head_start else ""
    check = judge.decide("denoising", status, f"{brief}: {_lead(lead)}.", lead, reference=0.0)
    check = replace(check, advisory=status == "fail", baseline=baseline, brief=f"{brief} ({lead.value:+z.0%}).")
    if not gain.low > 0:
        return replace(
            check, fitness="unfit", brief="The decoder predicts withheld molecules no better than the mean cell."
        )
    if worse := _worse_in(judge, result, "decoder_advantage"):
        return replace(
            check, fitness="limited", brief=f"{brief} overall ({lead.value:+z.0%}), and falls short in {worse}."
        )
    return replace(check, fitness="limited" if status == "fail" else "fit")


def _head_start(result: Result) -> str:
    """Say what the decoder had and the smoother lacked, if anything: the cell types, or far more cells."""
    if suspects := result.params["suspect_covariates"]:
        return _told(suspects)
    if result.params["n_reference"] < _FAIR_SHARE * result.params["n_other_cells"]:
        return f"but the smoother had only {result.params['n_reference']:,} of the cells, so that lead does not count"
    return ""


def _may_be_far_behind(judge: Judge, lead: Estimate) -> bool:
    return lead.low < 2 * judge.thresholds["neighbours_margin"]


def _columns(keys: list[str]) -> str:
    return " and ".join(f"obs[{key!r}]" for key in keys)


def _told(suspects: list[str]) -> str:
    return f"but the model is given {_columns(suspects)}, which may hold the cell types, so that lead does not count"


def _worse_in(judge: Judge, result: Result, score: str) -> str:
    """Name the cell types, or else the batches, whose whole interval is worse than the margin."""
    for axis, prefix in (("label", ""), ("batch", "batch ")):
        if (table := result.tables.get(f"per_{axis}")) is not None and len(table) > 1:
            worse = table[table[f"{score}_high"] < judge.thresholds["neighbours_margin"]].sort_values(score)
            if len(worse):
                return prefix + listing(worse.index, 3)
    return ""


def _lead(estimate: Estimate) -> str:
    return f"{estimate.value:+z.1%} (95% interval {estimate.low:+z.1%} to {estimate.high:+z.1%})"
