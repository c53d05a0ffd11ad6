"""Gate 2's checks of predicted perturbation responses."""

import math
from dataclasses import replace

import pandas as pd

from vae_eval.protocol.judge import Check, Judge
from vae_eval.results import Estimate, Result
from vae_eval.results.display import number

QUESTION = "Are unseen responses predicted?"

_CHANCE = 0.5


def checks(judge: Judge, result: Result) -> list[Check]:
    """Judge the held-out conditions as a whole and, where there are several large kinds of them, each kind too."""
    judged = [_leakage(judge, result), *_gene_coverage(judge, result)]
    scores = result.estimates
    if math.isnan(scores["skill"].value) or result.params["n_copied"]:
        reason = result.notes.get("skill", "Scores of predictions that were made from the held-out cells mean nothing.")
        return [*judged, judge.skip("skill", reason), judge.skip("discrimination", reason)]
    kinds = result.tables["by_kind"]
    table = result.tables["per_perturbation"]
    judged.append(_skill(judge, result, scores["skill"], scores["ceiling_skill"].value, table[table["decides"]]))
    if not math.isnan(scores["discrimination_p"].value):
        judged.append(_discrimination(judge, result, scores["discrimination"].value, scores["discrimination_p"].value))
    elif judge.side("response_variety", scores["variety"]) == "fail":
        reason = f"The predictions are nearly alike, and the true responses are not. {result.notes['discrimination_p']}"
        judged.append(judge.decide("discrimination", "inconclusive", reason))
    else:
        judged.append(judge.skip("discrimination", result.notes["discrimination_p"]))
    for kind in kinds[kinds["discrimination_p"].notna() & (len(kinds) > 1)].itertuples():
        skill = Estimate(kind.skill, kind.skill_low, kind.skill_high)
        rows = table[table["decides"] & (table["kind"] == kind.Index)]
        beats_baseline = _skill(judge, result, skill, kind.ceiling_skill, rows)
        discriminates = _discrimination(judge, result, kind.discrimination, kind.discrimination_p)
        judged += [replace(check, subject=kind.Index) for check in (beats_baseline, discriminates)]
    judged += [*_coverage(judge, result), *_variety(judge, result), _de_genes(judge, result)]
    return judged + _interactions(judge, result)


def _leakage(judge: Judge, result: Result) -> Check:
    params = result.params
    if params["n_leaked"]:
        reason = (
            f"Conditions that are called held out were trained on, and so were scored as seen: {params['leaked']}. "
            f"{params['leak']}"
        )
        return judge.decide("held_out_conditions", "fail", reason, Estimate(params["n_leaked"]))
    if params["n_copied"]:
        reason = (
            f"The predictions for {params['copied']} were made from the held-out cells: they copy these cells, or "
            "follow their sampling noise, which no model can predict."
        )
        return judge.decide("held_out_conditions", "fail", reason, Estimate(params["n_copied"]))
    if not params["n_held_out"]:
        return judge.skip("held_out_conditions", result.notes["skill"])
    if not params["leakage_checked"]:
        reason = "No copy of the held-out data was found. What the model was trained on is not on record."
        return judge.skip("held_out_conditions", reason)
    reason = "By the model's own record, it was trained on no cell of a held-out condition."
    return judge.decide("held_out_conditions", "pass", reason, Estimate(0))


def _gene_coverage(judge: Judge, result: Result) -> list[Check]:
    coverage = result.estimates["gene_coverage"]
    if coverage.value == 1:
        return []
    reason = f"The predicted genes hold {coverage.value:.0%} of the held-out conditions' response (squared shifts)."
    if judge.side("genes_predicted", coverage) == "pass":
        return [judge.decide("genes_predicted", "pass", reason, coverage)]
    if gaps := result.params["unpredicted_genes"]:
        reason += f" Genes that respond and have no prediction include {gaps}."
    remedy = (
        "Train on the genes that respond too, which ve.pp.variable_genes keeps when it is given the perturbation_key, "
        "or subset the data to the predicted genes for a verdict on those alone."
    )
    return [judge.decide("genes_predicted", "inconclusive", reason, coverage, remedy=remedy)]


def _skill(judge: Judge, result: Result, skill: Estimate, ceiling: float, conditions: pd.DataFrame) -> Check:
    unit = result.params["resampled"]
    status = judge.side("skill", skill)
    n, n_folds = len(conditions), conditions["fold"].nunique()
    baselines = " or ".join(conditions["baseline"].value_counts().index).replace("_", " ")
    error, baseline_error = (number(max(conditions[name].sum(), 0)) for name in ("error", "baseline_error"))
    reason = (
        f"On {n:,} held-out condition{'s' * (n > 1)}{f' in {n_folds:,} folds' * (n_folds > 1)} the model's squared "
        f"error is {error}, and that of the best baseline ({baselines}) is {baseline_error}"
        f"{'' if math.isnan(ceiling) else ', both net of sampling noise'}: skill {_with_interval(skill)}, where 0 is a "
        "tie and 1 is perfect."
    )
    remedy = "The model is not shown to beat the baseline. More held-out conditions, or more cells, would settle it."
    scope = ""
    if status == "inconclusive" and result.params["unmeasured_noise"]:
        reason += " Its upper end allows for sampling noise that the predictions may hold, and that cannot be measured."
        remedy += " If the predictions are means of sampled cells, pass those cells; if they are cells, predict more."
    if ceiling < 1:
        reason += f" The baseline's error is barely above the noise, so a perfect prediction can expect {ceiling:.2f}."
        if status == "fail" and skill.high >= 0:
            status = "inconclusive"
    if unit is None:
        status, remedy = "inconclusive", "Hold out at least 10 perturbations, or pass cells in place of shifts."
        reason += " That is too few to judge without cells to resample."
    elif unit != "conditions":
        named = result.params["deciding"] if result.params["n_deciding"] <= 3 else "these conditions"
        scope = f"The verdict holds for {named} only, not for unseen conditions in general."
        reason += f" With so few conditions, the interval comes from resampling {unit}. {scope}"
    if status == "pass" and not result.params["n_training"]:
        status = "inconclusive"
        remedy = (
            "Include the training perturbations in the data and list the others in held_out= or, for cross-validated "
            "predictions, pass folds=."
        )
        reason += (
            " With no training perturbation in the data no other baseline can be fitted, and this one is too easy."
        )
    remedy = {"pass": scope, "inconclusive": remedy}.get(status, "")
    check = judge.decide("skill", status, reason, skill, reference=ceiling, remedy=remedy)
    standing = {"pass": "better", "fail": "worse" if skill.high < 0 else "same"}
    check = replace(check, baseline=standing.get(status, ""))
    # A model that leads, and may be perfect, lacks evidence and not skill.
    may_be_perfect = judge.side("skill", Estimate(skill.value)) == "pass" and skill.high >= ceiling
    ties = status == "inconclusive" and skill.low <= 0 and not may_be_perfect
    return replace(check, flag=check.rule.flag) if ties else check


def _discrimination(judge: Judge, result: Result, score: float, p_value: float) -> Check:
    status = judge.side("discrimination", Estimate(p_value))
    verb = "are" if status == "pass" else "are not shown to be"
    reason = (
        f"Predictions {verb} closer to their own true response than to the others: discrimination is {score:.2f}, "
        f"where chance is {_CHANCE} (p = {p_value:.3f})."
    )
    remedy = "Check that each prediction carries the right label, and that the decoder uses the perturbation."
    if status == "fail" and math.isnan(result.estimates["variety"].value):
        status, remedy = "inconclusive", "Hold out conditions whose responses differ more, or measure more cells."
        reason += " The true responses barely differ beyond noise."
    return judge.decide("discrimination", status, reason, Estimate(p_value), remedy=remedy)


def _coverage(judge: Judge, result: Result) -> list[Check]:
    if not (n := result.params["n_unpredicted"]):
        return []
    reason = (
        f"There is no prediction for {n:,} of the held-out conditions with an effect ({result.params['unpredicted']})."
    )
    remedy = "Predict these too, or list only the others in held_out= for a verdict on those alone."
    return [judge.decide("conditions_predicted", "inconclusive", reason, Estimate(n), remedy=remedy)]


def _variety(judge: Judge, result: Result) -> list[Check]:
    variety, discrimination = result.estimates["variety"], result.estimates["discrimination"]
    if math.isnan(variety.value):
        return []
    status = judge.side("response_variety", variety)
    reason = f"The predicted responses vary between conditions {variety.value:.0%} as much as the true ones do."
    if status == "fail" and discrimination.low > _CHANCE:  # small, but distinct
        status, reason = "inconclusive", f"{reason} They are told apart, but their differences are too small."
    return [judge.decide("response_variety", status, reason, variety)]


def _de_genes(judge: Judge, result: Result) -> Check:
    overlap, r2 = result.estimates["top_de_overlap"], result.estimates["r2"]
    reason = (
        f"Of the top {result.params['n_top']} responding genes the model finds {overlap.value:.0%} with the right "
        f"sign; its R² over all genes is {r2.value:.2f}."
    )
    check = judge.score(
        "de_genes", result, "top_de_overlap", reason, reference=result.estimates["baseline_top_de_overlap"].value
    )
    return check if judge.side("de_genes_r2", Estimate(r2.value)) == "pass" else replace(check, flag=None)


def _interactions(judge: Judge, result: Result) -> list[Check]:
    if "interactions" not in result.tables:
        return []
    skill = result.estimates["interaction_skill"]
    n = len(result.tables["interactions"])
    reason = (
        f"On {n:,} held-out double{'s' * (n > 1)}, skill against the best additive model of the singles is "
        f"{_with_interval(skill)}."
    )
    if math.isnan(skill.low):
        return [judge.skip("interactions", f"{reason} That is too few to judge.")]
    return [judge.score("interactions", result, "interaction_skill", reason, reference=0.0)]


def _with_interval(estimate: Estimate) -> str:
    interval = "" if math.isnan(estimate.low) else f" (95% interval {estimate.low:z.2f} to {estimate.high:z.2f})"
    return f"{estimate.value:z.2f}{interval}"
