"""Gate 0's checks."""

from dataclasses import replace

from vae_eval.data.scale import DESCRIPTIONS
from vae_eval.protocol.judge import Check, Judge
from vae_eval.results import Estimate, Result


def checks(judge: Judge, result: Result) -> list[Check]:
    """Judge whether the run can be trusted."""
    score = result.scores
    matched = "; ".join(
        f"all {found['features']:,} features are in {found['where']}"
        + ("" if found["kind"] == "continuous" else f", as {DESCRIPTIONS[found['scale']]}")
        for found in result.params["matched"]
    )
    n_cells, finite = result.params["trial_cells"], score["finite_share"]
    runs = (
        f"{n_cells} cells went through the model with finite results."
        if finite == 1
        else f"The model gave NaN or infinite results for {1 - finite:.0%} of {n_cells} cells."
    )
    diverged = "Training diverged, or these are not the model's data. Train again, with a lower learning rate."
    settled = judge.side("loss_settled", result.estimates["late_slope"]) == "pass"
    return [
        judge.decide("data_match", "pass", f"The data match the model: {matched}."),
        judge.score("model_runs", result, "finite_share", runs, remedy=diverged),
        judge.score("loss_fell", result, "loss_fall", f"The loss {_moved(score['loss_fall'])} in training."),
        judge.score(
            "reconstruction_improved", result, "reconstruction_fall",
            f"The reconstruction error {_moved(score['reconstruction_fall'])} in training.",
        ),
        judge.score(
            "loss_settled", result, "late_slope",
            "The loss was no longer falling fast when training stopped." if settled
            else f"When training stopped, the loss was still falling at {score['late_slope']:.0%} of its average pace.",
        ),
        _kl_off_floor(judge, result),
        judge.score(
            "kl_settling", result, "kl_change",
            f"The KL moved by {score['kl_change']:.0%} in the last fifth of training.",
        ),
        *_warm_up(judge, result),
        judge.score(
            "validation_tracks", result, "validation_rebound",
            f"The validation loss ended {score['validation_rebound']:.1%} above its best.",
        ),
    ]  # fmt: skip


def _warm_up(judge: Judge, result: Result) -> list[Check]:
    if "kl_weight" not in result.params:
        return []
    weight, rising = Estimate(result.params["kl_weight"]), result.params["kl_weight_rising"]
    if rising and judge.side("kl_warmup", weight) == "fail":
        reason = f"The KL warm-up did not finish: its weight was still rising at {weight.value:.2g}."
        return [judge.decide("kl_warmup", "fail", reason, weight)]
    return [judge.decide("kl_warmup", "pass", f"The KL's weight ended at {weight.value:.3g}.")]


def _kl_off_floor(judge: Judge, result: Result) -> Check:
    share, level = result.scores["kl_of_peak"], result.estimates.get("kl", Estimate(float("nan")))
    reason = f"The KL, which measures what the latent holds, ended at {share:.{int(share < 0.1)}%} of its peak."
    check = judge.score("kl_off_floor", result, "kl_of_peak", reason)
    if check.status == "fail" and judge.side("latent_used", level) != "fail":
        # Some encoders start far from the prior, and a fall from there is no collapse.
        return judge.skip("kl_off_floor", "The KL curve has a spike that hides its shape; Gate 1 measures its level.")
    if check.status == "fail":
        return replace(check, reason=f"{reason} It is now {level.value:.2g} nats per cell: next to nothing.")
    return check


def _moved(fall: float) -> str:
    return f"{'fell' if fall >= 0 else 'rose'} by {abs(fall):.{0 if abs(fall) >= 0.1 else 1}%}"
