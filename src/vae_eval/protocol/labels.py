"""Gate 2's checks of the probe and the clustering."""

import functools
from dataclasses import replace

from vae_eval.data.names import listing
from vae_eval.protocol.judge import Check, Judge, dimensions
from vae_eval.results import Estimate, Result
from vae_eval.results.objects import Status

_CIRCULAR = "Labels that were made by clustering a PCA favour PCA: if yours were, judge with independent ones too."
_FEWEST_OF_A_TYPE = 20
_MORE_LABELS = "Pass more labelled cells, or a label_key of cell types that differ in their expression."
_HIDE_LABELS = "Hold cells out from all training, and pass the training cells' names to wrap as train_cells."
_OWN_CLUSTERS = "Pass as label_key cell types that were not derived from this latent, such as those of a reference."
_OTHER_LABELS = "Pass a label_key that the encoder is not given, or train a model without that covariate."


def probe_checks(judge: Judge, result: Result) -> list[Check]:
    """Judge the probe against PCA. Where the labels prove nothing, the tasks that need none decide."""
    check = _probe(judge, result)
    undecided = functools.partial(replace, check, status="inconclusive", baseline="", fitness="", brief="")
    standing = check.status in ("pass", "tie", "inconclusive")
    if standing and result.params.get("encoder_reads_labels"):
        reason = f"The encoder is given these labels, so reading them back proves nothing. {check.reason}"
        check = undecided(reason=reason, remedy=_OTHER_LABELS, advisory=False)
    elif standing and result.params.get("labels_are_clusters"):
        check = undecided(reason=result.notes["circular"], remedy=_OWN_CLUSTERS, advisory=True)
    elif standing and result.params.get("labels_in_doubt"):
        check = undecided(reason=result.notes["labels_seen"], remedy=_HIDE_LABELS, advisory=False)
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
    finding = {"pass": "keeps most", "fail": "loses much"}.get(status, "may lose much")
    reason = (
        f"With {dimensions(n_dims)}, the latent {finding} of what 30 principal components "
        f"hold: macro-F1 is {latent.value:.3f} against {pca.value:.3f}."
    )
    check = judge.decide("usual_pca", status, reason, gain, reference=0.0)
    return [replace(check, baseline="worse" if status == "fail" else "")]


def _probe(judge: Judge, result: Result) -> Check:
    gain, latent, pca = (result.estimates[name] for name in ("macro_f1_gain", "macro_f1", "pca_macro_f1"))
    margin = judge.side("probe_margin", gain)
    if margin == "skipped":
        return judge.skip("probe", result.notes["macro_f1_gain"])
    figures = (
        f"macro-F1 for {result.params['label_key']} is {latent.value:.3f} against PCA's {pca.value:.3f} "
        f"(difference {gain.value:+.3f}, 95% interval {gain.low:+.3f} to {gain.high:+.3f}; it fails below "
        f"{judge.thresholds['probe_margin']:+g})"
    )

    lost = _lost_types(judge, result)

    def decide(status: Status, basis: str, finding: str, baseline: str, estimate: Estimate = gain) -> Check:
        reference = 0.0 if estimate is gain else pca.value
        check = judge.decide("probe", status, f"{finding}: {figures}.", estimate, reference=reference, basis=basis)
        brief = f"{finding} (macro-F1 {latent.value:.3f} against {pca.value:.3f}){lost and f', and blurs {lost}'}."
        return replace(check, baseline=baseline, brief=brief, fitness="limited" if lost or baseline == "worse" else "")

    if margin == "fail" and (rare := _rare_types_to_blame(judge, result)):
        finding = f"The latent tells the common labels apart about as well as PCA, but loses the rare {rare}"
        return decide("tie", "probe", finding, "worse")
    if margin == "fail":
        check = decide("fail", "probe_margin", "The latent tells labels apart worse than PCA", "worse")
        return replace(check, reason=f"{check.reason} {_CIRCULAR}")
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
        return decide("pass", "probe", "The latent tells labels apart better than PCA", "better")
    if judge.side("probe_near_perfect", latent) == judge.side("probe_near_perfect", Estimate(pca.value)) == "pass":
        finding = "The latent and PCA both tell labels apart almost perfectly"
        return decide("pass", "probe_near_perfect", finding, "same", latent)
    # One class of ten cells can widen macro-F1's interval at will, however many other cells there are.
    known = "pass" in (judge.side("usual_pca", gain), judge.side("probe_margin", result.estimates["accuracy_gain"]))
    if not (informative and known):
        finding = "These labels do not show whether the latent is as good as PCA"
        return replace(decide("inconclusive", "probe", finding, ""), advisory=True, fitness="", remedy=_MORE_LABELS)
    if not judge.behind("probe_margin", gain):
        return decide("tie", "probe", "The latent tells labels apart about as well as PCA", "same")
    check = decide("tie", "probe", "The latent tells labels apart a little less well than PCA", "worse")
    return replace(check, reason=f"{check.reason} {_CIRCULAR}")


def _rare_types_to_blame(judge: Judge, result: Result) -> str:
    """Name the rare types that are behind, if the others are within the margin. A few cells' fate hangs on the seed."""
    table = result.per_class
    loss, rare = table["f1"] - table["pca_f1"], table["n_cells"] < _FEWEST_OF_A_TYPE
    if (~rare).sum() < 2 or judge.side("probe_margin", Estimate(loss[~rare].mean())) != "pass":
        return ""
    behind = loss[rare & (loss < judge.thresholds["probe_margin"])].sort_values().index
    return listing(behind) if len(behind) else ""


def _lost_types(judge: Judge, result: Result) -> str:
    """Name the types whose F1 is far below PCA's, by more than their number of cells leaves to chance."""
    table = result.per_class[result.per_class["n_cells"] >= _FEWEST_OF_A_TYPE]
    loss = (table["f1"] - table["pca_f1"] + table["n_cells"] ** -0.5).sort_values()
    lost = loss.index[loss < judge.thresholds["usual_pca"]]
    return listing(lost) if len(lost) else ""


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
