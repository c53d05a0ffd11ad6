"""Gate 2's checks of the probe and the clustering."""

from dataclasses import replace

from vae_eval.protocol.integration import mixes_better_than_pca
from vae_eval.protocol.judge import Check, Judge
from vae_eval.results import Estimate, Result
from vae_eval.results.objects import Status

_CIRCULAR = "Labels that were made by clustering a PCA favour PCA: if yours were, judge with independent ones too."
_FEW_DIMS = 10
_HIDE_LABELS = "Hold cells out from all training, and pass the training cells' names to wrap as train_cells."
_OWN_CLUSTERS = "Pass as label_key cell types that were not derived from this latent, such as those of a reference."
_OTHER_LABELS = "Pass a label_key that the encoder is not given, or train a model without that covariate."


def probe_checks(judge: Judge, result: Result, mixing: Result | None = None) -> list[Check]:
    """Judge the probe against PCA. A latent that only ties may still earn its pass by `mixing` batches better."""
    check = _probe(judge, result, mixes_better_than_pca(judge, mixing))
    if check.status in ("pass", "inconclusive") and result.params.get("encoder_reads_labels"):
        reason = f"The encoder is given these labels, so reading them back proves nothing. {check.reason}"
        check = replace(check, status="inconclusive", reason=reason, remedy=_OTHER_LABELS, flag=None)
    elif check.status in ("pass", "inconclusive") and result.params.get("labels_are_clusters"):
        check = replace(check, status="inconclusive", reason=result.notes["circular"], remedy=_OWN_CLUSTERS, flag=None)
    elif check.status == "pass" and result.params.get("labels_in_doubt"):
        check = replace(check, status="inconclusive", reason=result.notes["labels_seen"], remedy=_HIDE_LABELS)
    if leaked := result.params.get("n_leaked"):
        reason = f"The model may have trained on the labels of {leaked:,} 'test' cells, which were not scored."
        check = replace(check, reason=f"{check.reason} {reason}", flag=check.flag or "leakage")
    share = result.estimates.get("batch_predicts_labels")
    checks = [check, *_usual_pca(judge, result)]
    if (
        all(each.status != "fail" for each in checks)
        or share is None
        or judge.side("labels_not_removed", share) == "pass"
    ):
        return checks
    key = result.params["model_batch_key"]
    reason = f"The model corrects for obs[{key!r}], which almost determines the labels, so it removes them."
    return [*checks, judge.decide("labels_not_removed", "fail", reason, share, reference=0)]


def _usual_pca(judge: Judge, result: Result) -> list[Check]:
    if "pca30_accuracy_gain" not in result.estimates:
        return []
    latent, pca, gain = (result.estimates[name] for name in ("macro_f1", "pca30_macro_f1", "pca30_macro_f1_gain"))
    status = judge.side("usual_pca", gain)
    # Rare labels widen the interval, and must not hide a loss that is plain in the estimate and certain in accuracy.
    if judge.side("usual_pca", Estimate(gain.value)) == "fail" and result.estimates["pca30_accuracy_gain"].high < 0:
        status, gain = "fail", gain if status == "fail" else Estimate(gain.value)
    n_dims = result.params["n_dimensions"]
    finding = {"pass": "keep most", "fail": "lose much"}.get(status, "may lose much")
    reason = (
        f"Its {n_dims} dimensions {finding} of what 30 principal components "
        f"hold: macro-F1 is {latent.value:.2f} against {pca.value:.2f}."
    )
    action = f"Give the model more latent dimensions: 10 or more, in place of {n_dims}." if n_dims < _FEW_DIMS else ""
    return [replace(judge.decide("usual_pca", status, reason, gain, reference=0.0), action=action)]


def _probe(judge: Judge, result: Result, mixes_better: bool) -> Check:
    gain, latent, pca = (result.estimates[name] for name in ("macro_f1_gain", "macro_f1", "pca_macro_f1"))
    margin = judge.side("probe_margin", gain)
    if margin == "skipped":
        return judge.skip("probe", result.notes["macro_f1_gain"])
    figures = (
        f"macro-F1 for {result.params['label_key']} is {latent.value:.3f} against PCA's {pca.value:.3f} "
        f"(difference {gain.value:+.3f}, 95% interval {gain.low:+.3f} to {gain.high:+.3f})"
    )

    def decide(status: Status, basis: str, reason: str, estimate: Estimate = gain, reference: float = 0.0) -> Check:
        return judge.decide("probe", status, reason, estimate, reference=reference, basis=basis)

    if margin == "fail":
        return decide("fail", "probe_margin", f"The latent tells labels apart worse than PCA: {figures}. {_CIRCULAR}")
    informative = latent.low > result.estimates["chance_macro_f1"].value
    holds_up = not result.estimates.get("held_out_macro_f1_gain", gain).value < 0
    if not holds_up and gain.low > 0:
        figures += ", but that lead is gone on the held-out cells"
    elif (
        result.params.get("wider_than_usual") and judge.side("probe", result.estimates["pca30_macro_f1_gain"]) != "pass"
    ):
        holds_up = False  # the probe overfits the noise in so many components
        figures += f", and 30 components reach {result.scores['pca30_macro_f1']:.3f}"
    if informative and holds_up and judge.side("probe", gain) == "pass":
        return decide("pass", "probe", f"The latent tells labels apart better than PCA: {figures}.")
    if judge.side("probe_near_perfect", latent) == judge.side("probe_near_perfect", Estimate(pca.value)) == "pass":
        reason = f"The latent and PCA both tell labels apart almost perfectly: {figures}."
        return decide("pass", "probe_near_perfect", reason, latent, pca.value)
    if informative and mixes_better:
        reason = f"The latent tells labels apart about as well as PCA, and mixes batches clearly better: {figures}."
        if margin == "pass":
            return decide("pass", "probe_margin", reason)
        # One class of ten cells can make macro-F1's interval wider than the margin, however many other cells there are.
        overall = result.estimates["accuracy_gain"]
        if judge.side("probe_margin", Estimate(gain.value)) == judge.side("probe_margin", overall) == "pass":
            reason += f" Rare labels widen that interval; for accuracy it is {overall.low:+.3f} to {overall.high:+.3f}."
            return decide("pass", "probe_margin", reason, overall)
    reason = f"The latent is no better than PCA at telling labels apart: {figures}."
    tie = decide("inconclusive", "probe", f"{reason} {_CIRCULAR}" if gain.value < 0 else reason)
    return replace(tie, flag=tie.rule.flag)


def cluster_checks(judge: Judge, result: Result) -> list[Check]:
    """Judge the clustering against PCA's."""
    gain, latent, pca = (result.estimates[name] for name in ("nmi_gain", "nmi", "pca_nmi"))
    status = judge.side("clustering", gain)
    if status == "skipped":
        return [judge.skip("clustering", result.notes["nmi_gain"])]
    finding = {
        "pass": "match the labels better than PCA's" if gain.low > 0 else "match the labels nearly as well as PCA's",
        "fail": "match the labels far worse than PCA's",
        "inconclusive": "match the labels less well than PCA's, though not clearly enough to decide",
    }[status]
    if gain.low <= 0 <= gain.high:
        finding = "and of PCA cannot be told apart in how they match the labels"
    reason = f"Clusters of the latent {finding}: NMI is {latent.value:.2f} against {pca.value:.2f}."
    return [judge.decide("clustering", status, reason, gain, reference=0.0)]
