from dataclasses import replace

import anndata as ad
import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy import stats

import vae_eval as ve
from vae_eval.evaluate.setup import baseline

EMBEDDINGS = {"A": "fair", "$b^$ <i>/γδ": "twin", "noise": "noise"}


def test_scores_are_those_of_the_single_tools_and_the_pca_is_fitted_once(adata, monkeypatch):
    fits, fit_pca = [], baseline.fit_pcas
    monkeypatch.setattr(baseline, "fit_pcas", lambda *args, **options: fits.append(1) or fit_pca(*args, **options))
    table = ve.tl.compare(adata, EMBEDDINGS).table
    assert list(table.index) == list(EMBEDDINGS) and len(fits) == 1
    for tool in (ve.tl.probe, ve.tl.cluster, ve.tl.mixing):
        scores = tool(adata, use_rep="fair").scores
        shared = table.columns.intersection(scores.index)
        assert len(shared) >= 4
        np.testing.assert_allclose(table.loc["A", shared].astype(float), scores[shared])


def test_equals_are_tied_and_a_worse_candidate_is_named(adata):
    result = ve.tl.compare(adata, EMBEDDINGS)
    assert set(result.table["standing"][:2]) == {"best, but not clearly", "cannot be told apart from the best"}
    assert result.table.loc["noise", "standing"] == "worse" and "'noise' is worse" in result.notes["summary"]
    assert "may be the seed's" in result.notes["summary"]


def test_pairing_shows_a_difference_that_separate_intervals_hide(adata):
    adata.obsm["damaged"] = adata.obsm["fair"].copy()
    adata.obsm["damaged"][:30] = 0
    result = ve.tl.compare(adata, {"whole": "fair", "damaged": "damaged"})
    assert result.estimates["damaged.accuracy"].high > result.estimates["whole.accuracy"].low
    assert result.pairs.set_index("score").loc["accuracy", "low"] > 0


def test_likelihoods_are_paired_on_the_cells_that_all_held_out(adata, linear_model):
    names = adata.obs_names
    models = {"sharp": linear_model(adata, names[:600]), "blurred": linear_model(adata, names[400:750], blur=0.5)}
    result = ve.tl.compare(adata, {**models, "embedding": "fair"})
    counts, profile = adata.X[750:].toarray(), np.asarray(adata.X.sum(axis=0)).ravel() + 1.0
    sharp, blurred = (
        -stats.poisson.logpmf(counts, counts.sum(axis=1, keepdims=True) * p / p.sum()).sum(axis=1)
        for p in (profile, profile**0.5)
    )
    assert result.params["n_held_out"] == 150
    np.testing.assert_allclose(result.table["nll_test"], [sharp.mean(), blurred.mean(), np.nan], rtol=1e-4)
    pair = result.pairs.set_index("score").loc["nll_test"]
    assert (pair["low"], pair["high"]) == pytest.approx(stats.ttest_rel(sharp, blurred).confidence_interval(), rel=1e-3)
    assert pair["finding"] == "sharp is better" and "no likelihood" in result.notes["embedding.iwae"]


@pytest.mark.parametrize(
    ("trained", "genes", "words"), [(slice(600), slice(50), "same genes"), (slice(20, 900), slice(None), "by all")]
)
def test_unlike_likelihoods_are_not_compared(adata, linear_model, trained, genes, words):
    first, second = (
        linear_model(adata, adata.obs_names[:600]),
        linear_model(adata, adata.obs_names[trained], genes=genes),
    )
    result = ve.tl.compare(adata, {"first": first, "second": second})
    assert result.table["iwae"].isna().all() and words in result.notes["second.iwae"]
    assert result.table["macro_f1"].notna().all()


def test_labels_that_one_model_trained_on_are_scored_for_none(adata, linear_model):
    some, every = (linear_model(adata, adata.obs_names[:700]) for _ in range(2))
    some.training = replace(some.training, labelled={"cell_type": adata.obs_names[:300]})
    every.training = replace(every.training, labelled={"cell_type": adata.obs_names})
    result = ve.tl.compare(adata, {"embedding": "fair", "some": some, "every": every})
    assert result.params["n_scored"] == 600
    assert result.table["macro_f1"].isna().tolist() == [False, False, True]
    assert result.per_score.loc["label_conservation", "standing"].tolist() == [
        "no rival",
        "not comparable",
        "undefined",
    ]


def test_stored_results_compare_and_their_differences_are_named(adata):
    ve.tl.probe(adata, use_rep="perfect", key_added="earlier", rng=1)
    elsewhere = ve.tl.probe(adata[:500].copy(), use_rep="perfect", label_key="batch")
    result = ve.tl.compare(adata, {"now": "fair", "earlier": "earlier", "elsewhere": elsewhere})
    assert result.table["standing"].tolist() == ["worse", "best", "not comparable"]
    settings = result.differences.groupby("name")["setting"].agg(set)
    assert settings["earlier"] == {"seed"} and {"cells", "label_key"} <= settings["elsewhere"]
    assert not result.pairs["paired"].any() and "not taken" in result.notes["earlier.nmi"]


def test_stored_likelihoods_compare_only_on_the_same_split(adata, linear_model):
    names = adata.obs_names
    for key, cells, blur in (("sharp", names[:600], 0), ("blurred", names[:600], 0.5), ("other", names[300:], 0)):
        ve.tl.intrinsic(adata, linear_model(adata, cells, blur=blur), key_added=key)
    assert ve.tl.compare(adata, {"a": "sharp", "b": "blurred"}).table["standing"].tolist() == ["best", "worse"]
    with pytest.raises(ValueError, match="nothing to compare"):
        ve.tl.compare(adata, {"a": "sharp", "b": "other"})


@pytest.mark.parametrize(
    ("candidates", "error", "words"),
    [
        (["fair"], TypeError, "as a dict"),
        ({}, ValueError, "from 1 to"),
        ({"a": "fair", "b": "twn"}, KeyError, "Did you mean 'twin'"),
        ({"a": np.zeros((900, 2))}, TypeError, "adata.obsm"),
        ({"a": "fair", "b": object()}, TypeError, "candidate 'b'"),
    ],
)
def test_bad_candidates_are_refused(adata, candidates, error, words):
    with pytest.raises(error, match=words):
        ve.tl.compare(adata, candidates)
    assert "vae_eval" not in adata.uns


def test_a_saved_comparison_is_read_back_and_drawn(adata, tmp_path):
    result = ve.tl.compare(adata, EMBEDDINGS)
    adata.write_h5ad(tmp_path / "cells.h5ad")
    saved = ad.read_h5ad(tmp_path / "cells.h5ad")
    assert ve.get.result(saved, "compare") == result
    ve.pl.compare(saved).canvas.draw()
    ax = plt.subplots()[1]
    assert ve.pl.compare(saved, ax=ax, score="ari") is ax
    assert next(line for line in ax.lines if line.get_label() == "best").get_xdata() == result.table["ari"].max()
    with pytest.raises(KeyError, match="Did you mean 'macro_f1'"):
        ve.pl.compare(saved, score="macrof1")


@pytest.mark.parametrize(("key", "said"), [("noise", True), ("perfect", False)])
def test_the_summary_says_when_none_beats_pca(adata, key, said):
    assert ("above that of PCA" in ve.tl.compare(adata, {"only": key}).notes["summary"]) == said


def test_a_candidate_may_be_named_like_a_column(adata):
    assert "macro_f1" in repr(ve.tl.compare(adata, {"score": "fair"}))


def test_a_stored_model_of_other_genes_is_named(adata, linear_model):
    whole, half = (linear_model(adata, adata.obs_names[:600], genes=genes) for genes in (slice(None), slice(60)))
    stored = {"same": ve.tl.probe(adata, whole), "half": ve.tl.probe(adata, half)}
    for candidates in (stored, {"now": whole, **stored}):
        assert ve.tl.compare(adata, candidates).notes["differences"].endswith(": half had other input values.")


def test_conservation_of_labels_that_were_trained_on_is_not_scored(adata, linear_model):
    model = linear_model(adata, adata.obs_names[:600])
    assert "revealed" not in ve.tl.mixing(adata, model).notes
    model.training = replace(model.training, labelled={"cell_type": adata.obs_names[:300]})
    unseen = ve.tl.mixing(adata, model)
    adata.obs["hidden"] = adata.obs["cell_type"].where(np.arange(adata.n_obs) >= 300)
    model.training = replace(model.training, labelled={})
    assert "300 cells" in unseen.notes["revealed"]
    assert (
        unseen.scores["label_conservation"]
        == ve.tl.mixing(adata, model, label_key="hidden").scores["label_conservation"]
    )


@pytest.fixture
def embedded():
    adata = ve.datasets.simulate_counts(600, 60, n_types=3, n_batches=2)
    types = np.eye(3)[adata.obs["cell_type"].cat.codes]
    for name, blur in {"X_true": 0.7, "blurred": 1.0}.items():
        adata.obsm[name] = types + np.random.default_rng(0).normal(0, blur, types.shape)
    return adata


@pytest.mark.parametrize(("tool", "column"), [("probe", "cell_type"), ("mixing", "batch")])
def test_a_stored_result_is_stale_once_its_labels_are_edited(embedded, tool, column):
    getattr(ve.tl, tool)(embedded, use_rep="X_true", key_added="earlier")
    candidates = {"earlier": "earlier", "now": "blurred"}
    assert "not comparable" not in set(ve.tl.compare(embedded[::-1].copy(), candidates).table["standing"])
    embedded.obs[column] = np.roll(embedded.obs[column].to_numpy(), 1)
    for entries in (candidates, {"earlier": "earlier", "again": "earlier"}):
        with pytest.raises(ValueError, match=f"'earlier' is stale: obs..{column}"):
            ve.tl.compare(embedded, entries)
    without_digests = ve.get.result(embedded, "earlier")
    without_digests.provenance["data"] = {
        k: v for k, v in without_digests.provenance["data"].items() if k not in ("labels", "batches")
    }
    assert len(ve.tl.compare(embedded, {"earlier": without_digests, "now": "blurred"}).table) == 2


def test_an_embedding_that_may_have_seen_the_labels_is_not_ranked_by_them(embedded):
    embedded.obsm["X_scANVI"] = embedded.obsm["X_true"]
    stored = ve.tl.probe(embedded, use_rep="X_scANVI")
    result = ve.tl.compare(embedded, {"scANVI": "X_scANVI", "stored": stored, "blurred": "blurred", "counts": "X"})
    standing = result.per_score["standing"].unstack("score")
    assert set(standing.loc["scANVI", ["macro_f1", "nmi", "label_conservation"]]) == {"not comparable"}
    assert standing.loc["stored", "macro_f1"] == "not comparable" != standing.loc["scANVI", "structure_kept"]
    assert "trained on labels" in result.notes["scANVI.labels_seen"] and "stored.labels_seen" in result.notes


def test_an_embedding_that_is_too_good_for_the_expression_is_named_in_the_summary(adata):
    adata.obsm["told"] = np.eye(adata.obs["cell_type"].nunique())[adata.obs["cell_type"].cat.codes]
    adata.obsm["told"] += np.random.default_rng(0).normal(0, 0.05, adata.obsm["told"].shape)
    summary = ve.tl.compare(adata, {"told": "told", "noise": "noise"}).notes["summary"]
    assert "'told' may have been trained on the labels" in summary and "'noise' may" not in summary
