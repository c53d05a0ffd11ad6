"""Gate 1's checks."""

from dataclasses import replace

from vae_eval.data.names import listing
from vae_eval.protocol.judge import Check, Judge
from vae_eval.results import Estimate, Result
from vae_eval.results.display import number

_NOISE_ACTIONS = {
    "continuous": "The decoder's standard deviation does not match its errors. Return only the mean from decode, and "
    "pass decodes_means=True to ve.models.wrap: the noise is then estimated for each gene.",
    "binary": "The decoder is too sure of its probabilities. Train for fewer epochs, or with more dropout.",
}


def checks(judge: Judge, result: Result) -> list[Check]:
    """Judge whether the model is good on its own terms, modality by modality where it has several."""
    score = result.scores
    judged = []
    if result.params["held_out"] == "unknown" and score["n_test"]:
        reason = result.notes["held_out"]
        judged.append(
            judge.decide("held_out_cells", "inconclusive", "The held-out cells could not be verified.", remedy=reason)
        )
    elif score["n_test"]:
        judged.append(judge.decide("held_out_cells", "pass", result.notes["held_out"]))
    if (
        result.params["split_key"] is not None
        and score["n_leaked"] + score["n_test"] > 0
        and (result.params["has_record"] or score["n_leaked"])
    ):
        share = Estimate(score["n_leaked"] / (score["n_leaked"] + score["n_test"]))
        reason = f"The model was trained on {number(score['n_leaked'])} ({share.value:.0%}) of the 'test' cells."
        judged.append(judge.decide("no_leakage", judge.side("no_leakage", share), reason, share, reference=0))
    active = f"{number(score['active_units'])} of {len(result.per_dimension)} latent dimensions vary from cell to cell."
    judged += [
        judge.score(
            "latent_used",
            result,
            "kl_z",
            f"The latent holds {number(score['kl_z'])} nats of information per cell (KL).",
            reference=0,
        ),
        judge.score("active_units", result, "active_units", active, reference=len(result.per_dimension)),
    ]
    prior_fits = judge.side("prior_misfit", result.estimates["prior_misfit"]) == "pass"
    for subject, part in (result.parts or {"": result}).items():
        judged += [replace(check, subject=subject) for check in _modality(judge, part, prior_fits)]
    if untrained := result.params.get("untrained_labels"):
        count = Estimate(len(untrained))
        reason = f"None of the training cells here is of type {listing(untrained)}, so the model cannot know that type."
        judged.append(judge.decide("every_type_trained", judge.side("every_type_trained", count), reason, count))
    return judged


def _modality(judge: Judge, result: Result, prior_fits: bool) -> list[Check]:
    """Judge one modality. Several faults share symptoms, so a failed check takes the flag that the others point to."""
    checks = {
        check.rule.name: check
        for check in (*_likelihood(judge, result), _dispersion(judge, result), *_generated(judge, result))
    }
    gain, kept, dispersion = checks["held_out_gain"], checks["generalisation"], checks["dispersion"]
    if gain.flag and dispersion.flag and result.scores[["explained", "explained_train"]].max() > 0:
        gain = replace(gain, flag=dispersion.flag)
    elif gain.flag and kept.status != "skipped":
        gain = replace(gain, flag="overfitting")

    generated = checks["generated_cells"]
    decoder_poor = judge.side("reconstructed_cells", result.estimates["reconstructed_frechet_position"]) == "fail"
    # Where a decoder's means are good, the noise that it states for continuous values is what spoils its cells.
    too_wide = dispersion.estimate.high < 1 / dispersion.rule.threshold**2
    if (
        generated.flag
        and result.params["kind"] == "continuous"
        and (too_wide or (decoder_poor and gain.status == "pass"))
    ):
        generated = replace(generated, flag="dispersion_mismatch")
    if generated.flag == "prior_mismatch" and prior_fits and checks["every_type_generated"].flag and not gain.flag:
        generated = replace(generated, flag="mode_collapse")
    elif generated.flag == "prior_mismatch" and decoder_poor:
        generated = replace(generated, flag=gain.flag or dispersion.flag or kept.flag or "undertrained")
    judged = (checks | {"held_out_gain": gain, "generated_cells": generated}).values()
    action = _NOISE_ACTIONS.get(result.params["kind"], "")
    return [replace(check, action=action) if check.flag == "dispersion_mismatch" else check for check in judged]


def _likelihood(judge: Judge, result: Result) -> list[Check]:
    gain, kept = result.estimates["gain_test"], result.estimates["gain_kept"]
    size = gain if gain.value >= 0 else Estimate(-gain.value, -gain.high, -gain.low)
    reason = (
        f"It reconstructs held-out cells {'better' if gain.value >= 0 else 'worse'} than a model with no latent, "
        f"by {number(size.value)} nats per cell ({_span(size)})."
    )
    beats_null = judge.score("held_out_gain", result, "gain_test", reason, reference=0)
    on_training = result.estimates["gain_train"]
    if beats_null.status == "skipped" and judge.side("held_out_gain", on_training) == "fail":
        reason = f"Even on training cells it is {number(-on_training.value)} nats worse than a model with no latent."
        beats_null = judge.decide("held_out_gain", "fail", reason, on_training, reference=0)

    reason = (
        f"Over a model with no latent it gains {number(gain.value)} nats on a held-out cell and "
        f"{number(on_training.value)} on a training cell, a ratio of {kept.value:z.2f} ({_span(kept)})."
    )
    generalises = judge.score("generalisation", result, "gain_kept", reason, reference=1)
    reason = f"It has begun to overfit: it gains only {kept.value:z.2f} times as much on held-out as on training cells."
    warning = judge.score("generalisation_warning", result, "gain_kept", reason, reference=1)
    return [beats_null, generalises, *([warning] if warning.status == "fail" != generalises.status else [])]


def _dispersion(judge: Judge, result: Result) -> Check:
    score = "dispersion" if "dispersion_train" in result.notes else "dispersion_train"
    ratio = result.estimates[score]
    finding = {"pass": "allows for enough", "fail": "allows for too little"}.get(
        judge.side("dispersion", ratio), "may allow for too little"
    )
    reason = (
        f"The decoder {finding} noise: the variance of real cells is {ratio.value:.2f} times its own ({_span(ratio)})."
    )
    check = judge.score("dispersion", result, score, reason, reference=1)
    return check if check.status == "skipped" else replace(check, brief=f"{reason.partition(' (95%')[0]}.")


def _generated(judge: Judge, result: Result) -> list[Check]:
    score, position = result.scores, result.estimates["frechet_position"]
    looks, *variety = [
        judge.score(
            "generated_cells", result, "frechet_position",
            f"Generated cells lie at a distance of {position.value:z.2f} from real ones ({_span(position)}), and "
            f"reconstructed cells at {score['reconstructed_frechet_position']:z.2f}. Shuffled genes give 1.",
            reference=0,
        ),
        judge.score(
            "generated_variety", result, "relative_recall",
            f"Generated cells cover {score['recall']:.0%} of the real ones, where other real cells cover "
            f"{score['floor_recall']:.0%}.",
            reference=1,
        ),
        judge.score(
            "every_type_generated", result, "rarest_label_share",
            f"The least generated common cell type, {result.params.get('rarest_label')!r}, appears "
            f"{score['rarest_label_share']:.2f} times as often as among real cells.",
            reference=1,
        ),
    ]  # fmt: skip
    finding = {"pass": "look real", "fail": "do not look real", "inconclusive": "may not look real"}
    if looks.status in finding:
        scale = f"distance {position.value:z.2f}, against 1 for shuffled genes"
        looks = replace(looks, brief=f"Generated cells {finding[looks.status]} ({scale}).")
    if variety[1].flag:
        variety[1] = replace(variety[1], caveat=f"it rarely generates {result.params['rarest_label']!r}")
    return [looks, *variety]


def _span(estimate: Estimate) -> str:
    digits = 0 if abs(estimate.value) >= 100 else 1 if abs(estimate.value) >= 10 else 2
    return f"95% interval {estimate.low:z,.{digits}f} to {estimate.high:z,.{digits}f}"
