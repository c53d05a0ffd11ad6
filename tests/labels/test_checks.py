import pandas as pd
import pytest

from vae_eval.evaluate.labels.cluster import cluster
from vae_eval.evaluate.labels.probe import probe
from vae_eval.evaluate.setup.arguments import resolve
from vae_eval.protocol.judge import Judge
from vae_eval.protocol.labels import cluster_checks, probe_checks
from vae_eval.protocol.verdict import gate_status
from vae_eval.results import Estimate, Result


def around(value, reach):
    return Estimate(value, value - reach, value + reach)


def judged(own, pca, reach=0.01, *, accuracy=(0, 0.05), nmi=(0, 0.01), lost=0.0, n_lost=400, leaked=0, thresholds=None):
    probed = Result("probe", {"label_key": "cell_type", "n_leaked": leaked})
    probed.estimates = {
        "macro_f1": around(own, reach),
        "pca_macro_f1": around(pca, reach),
        "macro_f1_gain": around(own - pca, reach),
        "accuracy_gain": around(*accuracy),
        "chance_macro_f1": Estimate(0.1),
    }
    clustered = Result("cluster")
    clustered.estimates = {"nmi": Estimate(0.7 + nmi[0]), "pca_nmi": Estimate(0.7), "nmi_gain": around(*nmi)}
    probed.tables["per_class"] = pd.DataFrame(
        {"f1": [own + lost / 3, own + lost / 3, own - 2 * lost / 3], "pca_f1": pca, "n_cells": [400, 400, n_lost]},
        ["T", "NK", "B"],
    )
    return probe_checks(Judge(thresholds), probed) + cluster_checks(Judge(thresholds), clustered)


def from_embedding(adata, use_rep):
    setup = resolve(adata, use_rep=use_rep, label_key=None)
    return probe_checks(Judge(), probe(setup)) + cluster_checks(Judge(), cluster(setup))


@pytest.mark.parametrize(
    ("scores", "options", "status", "words"),
    [
        ((0.85, 0.80), {}, "pass", "better than PCA"),
        ((0.98, 0.99), {}, "pass", "almost perfectly"),
        ((0.80, 0.81), {}, "tie", "about as well as PCA"),
        ((0.805, 0.80), {}, "tie", "about as well as PCA"),
        ((0.80, 0.81, 0.2), {"accuracy": (0, 0.01)}, "tie", "about as well as PCA"),
        ((0.80, 0.81, 0.2), {}, "inconclusive", "do not show"),
        ((0.80, 0.85, 0.03), {}, "tie", "less well than PCA"),
        ((0.10, 0.10), {}, "inconclusive", "do not show"),
        ((0.70, 0.80), {}, "fail", "clustering a PCA favour PCA"),
        ((0.70, 0.80), {"thresholds": {"probe_margin": -0.2}}, "tie", "about as well as PCA"),
    ],
)
def test_the_probe_must_earn_its_pass(scores, options, status, words):
    check = judged(*scores, **options)[0]
    assert check.status == status and words in check.reason
    assert check.flag == ("uninformative_latent" if status == "fail" else None)
    if status in ("pass", "fail"):
        assert (
            check.estimate.low >= check.basis.threshold
            if status == "pass"
            else check.estimate.high < check.basis.threshold
        )


def test_a_type_of_a_few_cells_limits_the_embedding_but_fails_nothing():
    rare, common = (judged(0.7, 0.9, lost=0.6, n_lost=n_cells)[0] for n_cells in (8, 400))
    assert (rare.status, rare.fitness, rare.flag, common.status) == ("tie", "limited", None, "fail")
    assert "loses the rare 'B'" in rare.sentence
    assert judged(0.6, 0.9, lost=0.6, n_lost=8)[0].status == "fail"


def test_a_blurred_type_limits_the_embedding_by_name():
    kept, blurred = judged(0.8, 0.8)[0], judged(0.8, 0.8, lost=0.45)[0]
    assert (kept.fitness, blurred.fitness) == ("", "limited")
    assert "blurs 'B'." in blurred.sentence


@pytest.mark.parametrize(("nmi", "status"), [((-0.05, 0.02), "pass"), ((-0.1, 0.2), "pass"), ((-0.3, 0.05), "fail")])
def test_clustering_decides_only_by_a_large_and_clear_loss(nmi, status):
    assert gate_status(judged(0.9, 0.8, nmi=nmi)) == status


def test_test_cells_whose_labels_were_trained_on_are_flagged():
    assert judged(0.9, 0.8, leaked=40)[0].flag == "leakage"


@pytest.mark.parametrize(("embedding", "status"), [("perfect", "pass"), ("noise", "fail")])
def test_from_an_embedding_to_the_gate(adata, embedding, status):
    assert gate_status(from_embedding(adata, embedding)) == status


def test_without_labels_the_checks_say_what_to_pass(adata):
    del adata.obs["cell_type"]
    for check in from_embedding(adata, "fair"):
        assert check.status == "skipped" and "Pass label_key" in check.reason
