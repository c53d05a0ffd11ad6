"""Gate 2's checks of predicted perturbation responses."""

import math
from dataclasses import replace

from vae_eval.protocol.judge import Check, Judge
from vae_eval.results import Estimate, Result

QUESTION = "Are unseen responses predicted?"

_CHANCE = 0.5


def checks(judge: Judge, result: Result) -> list[Check]:
    """Judge the held-out conditions as a whole and, where there are several large kinds of them, each kind too."""
    judged = [_leakage(judge, result)]
    if math.isnan(result.estimates["skill"].value):
        return [
            *judged,
            judge.skip("skill", result.notes["skill"]),
            judge.skip("discrimination", result.notes["skill"]),
        ]
    scores = result.estimates
    kinds = result.tables["by_kind"]
    baselines = " or ".join(dict.fromkeys(kinds["baseline"])).replace("_", " ")
    n = result.params["n_deciding"]
    judged.append(_skill(judge, result, scores["skill"], scores["ceiling_skill"].value, baselines, n))
    if not math.isnan(scores["discrimination_p"].value):
        judged.append(_discrimination(judge, scores["discrimination"].value, scores["discrimination_p"].value))
    elif judge.side("response_variety", scores["variety"]) == "fail":
        reason = f"The predictions are nearly alike, and the true responses are not. {result.notes['discrimination_p']}"
        judged.append(judge.decide("discrimination", "inconclusive", reason))
    else:
        judged.append(judge.skip("discrimination", result.notes["discrimination_p"]))
    for kind in kinds[kinds["discrimination_p"].notna() & (len(kinds) > 1)].itertuples():
        skill = Estimate(kind.skill, kind.skill_low, kind.skill_high)
        beats_baseline = _skill(judge, result, skill, kind.ceiling_skill, kind.baseline.replace("_", " "), kind.n)
        discriminates = _discrimination(judge, kind.discrimination, kind.discrimination_p)
        judged += [replace(check, subject=kind.Index) for check in (beats_baseline, discriminates)]
    judged += [*_coverage(judge, result), *_variety(judge, result), _de_genes(judge, result)]
    return judged + _interactions(judge, result)


def _leakage(judge: Judge, result: Result) -> Check:
    params = result.params
    if params["n_leaked"]:
        reason = f"Conditions that are called held out were trained on, and so were scored as seen: {params['leaked']}."
        return judge.decide("held_out_conditions", "fail", reason, Estimate(params["n_leaked"]))
    if not params["leakage_checked"]:
        return judge.skip(
            "held_out_conditions", "Leakage was not checked, as there is no record of the training cells."
        )
    if not params["n_held_out"]:
        return judge.skip("held_out_conditions", result.notes["skill"])
    reason = "By the model's own record, it was trained on no cell of a held-out condition."
    return judge.decide("held_out_conditions", "pass", reason, Estimate(0))


def _skill(judge: Judge, result: Result, skill: Estimate, ceiling: float, baselines: str, n: int) -> Check:
    unit = result.params["resampled"]
    status = judge.side("skill", skill)
    verb = f"removes {skill.value:.0%} of" if skill.value >= 0 else f"has {1 - skill.value:.2f} times"
    reason = (
        f"On {n:,} held-out condition{'s' * (n > 1)} the model {verb} the squared error of the best baseline "
        f"({baselines}): skill {_with_interval(skill)}"
        + ("." if math.isnan(ceiling) else f", where sampling noise allows {ceiling:.2f}.")
    )
    remedy = "The model is not shown to beat the baseline. More held-out conditions, or more cells, would settle it."
    scope = ""
    if unit is None:
        status, remedy = "inconclusive", "Hold out at least 10 perturbations, or pass cells in place of shifts."
        reason += " That is too few to judge without cells to resample."
    elif unit != "conditions":
        scope = f"The verdict holds for {result.params['deciding']} only, not for unseen conditions in general."
        reason += f" With so few conditions, the interval comes from resampling {unit}. {scope}"
    if status == "pass" and not result.params["n_training"]:
        status = "inconclusive"
        remedy = "Include the training perturbations in the data, and list the others in held_out=."
        reason += (
            " With no training perturbation in the data no other baseline can be fitted, and this one is too easy."
        )
    remedy = {"pass": scope, "inconclusive": remedy}.get(status, "")
    check = judge.decide("skill", status, reason, skill, reference=ceiling, remedy=remedy)
    return replace(check, flag=check.rule.flag) if status == "inconclusive" and skill.low <= 0 else check


def _discrimination(judge: Judge, score: float, p_value: float) -> Check:
    status = judge.side("discrimination", Estimate(p_value))
    verb = "are" if status == "pass" else "are not shown to be"
    reason = (
        f"Predictions {verb} closer to their own true response than to the others: discrimination is {score:.2f}, "
        f"where chance is {_CHANCE} (p = {p_value:.3f})."
    )
    remedy = "Check that each prediction carries the right label, and that the decoder uses the perturbation."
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
    if "interaction_skill" not in result.estimates:
        return []
    skill = result.estimates["interaction_skill"]
    n = len(result.tables["interactions"])
    reason = (
        f"On {n:,} held-out double{'s' * (n > 1)}, skill against the best multiple of the sum of the singles is "
        f"{_with_interval(skill)}."
    )
    if math.isnan(skill.low):
        return [judge.skip("interactions", f"{reason} That is too few to judge.")]
    return [judge.score("interactions", result, "interaction_skill", reason, reference=0.0)]


def _with_interval(estimate: Estimate) -> str:
    interval = "" if math.isnan(estimate.low) else f" (95% interval {estimate.low:.2f} to {estimate.high:.2f})"
    return f"{estimate.value:.2f}{interval}"
