import anndata
import matplotlib.pyplot as plt
import mudata
import numpy as np
import pandas as pd
import pytest

import vae_eval as ve
from benchmarks.mapping import cases
from vae_eval.cli import main
from vae_eval.metrics.mapping.novelty import novelty

QUERY = {"query_key": "role", "query": "query", "use_rep": "latent"}
COLUMNS = [f"mapping_{name}" for name in ("novelty", "novel", "label", "confidence")]


def of_query(adata):
    return adata.obs[adata.obs["role"] == "query"]


def test_a_complete_reference_passes_and_its_labels_carry_over(complete):
    verdict = ve.tl.mapping(complete, **QUERY)
    obs, reference = of_query(complete), complete.obs[complete.obs["role"] != "query"]
    assert verdict.status == "pass" and verdict.flags.empty and verdict.populations.empty
    assert (
        verdict.scores["novel_share"] == pytest.approx(obs["mapping_novel"].mean())
        and obs["mapping_novel"].mean() < 0.05
    )
    assert verdict.scores["accuracy"] == pytest.approx((obs["mapping_label"] == obs["cell_type"]).mean())
    assert verdict.scores["confident_accuracy"] > 0.95 and verdict.scores["confident_share"] > 0.5
    assert reference[COLUMNS].drop(columns="mapping_novel").isna().all(axis=None)


def test_a_missing_type_is_named_although_the_embedding_hides_it(lacking):
    verdict = ve.tl.mapping(lacking, **QUERY)
    obs = of_query(lacking)
    missing = obs["cell_type"] == "type_0"
    assert verdict.status == "fail" and list(verdict.flags["flag"]) == ["reference_mismatch"]
    assert obs["mapping_novel"][missing].mean() > 0.9 and obs["mapping_novel"][~missing].mean() < 0.05
    assert (obs["mapping_confidence"][obs["mapping_novel"]] < 0.5).all()
    assert verdict.populations[["label", "nearest_label"]].to_numpy().tolist() == [["type_0", "type_1"]]
    assert all(name in verdict.summary for name in ("type_0", "batch_2", "batch_3"))
    shares = lacking.to_df().pipe(lambda x: x.div(x.sum(axis=1), axis=0)).groupby(lacking.obs["cell_type"]).mean()
    assert shares[verdict.populations["markers"][1].split(", ")].idxmax().eq("type_0").all()


def test_the_querys_labels_play_no_part(lacking):
    ve.tl.mapping(lacking, **QUERY)
    hidden = lacking.copy()
    hidden.obs["cell_type"] = hidden.obs["cell_type"].where(hidden.obs["role"] != "query")
    verdict = ve.tl.mapping(hidden, **QUERY)
    pd.testing.assert_frame_equal(hidden.obs[COLUMNS], lacking.obs[COLUMNS])
    assert verdict.status == "fail" and np.isnan(verdict.scores["accuracy"]) and verdict.notes["accuracy"]

    del hidden.obs["cell_type"]
    assert ve.tl.mapping(hidden, **QUERY).status == "fail"
    assert hidden.obs["mapping_label"].isna().all() and hidden.obs["mapping_novel"].equals(lacking.obs["mapping_novel"])


@pytest.mark.parametrize("cheat", ["noise", "constant", "shuffled"])
def test_an_embedding_that_overlaps_without_meaning_fails(complete, cheat):
    rng, latent = np.random.default_rng(0), complete.obsm["latent"]
    cheats = {"noise": rng.normal(size=latent.shape), "constant": 0 * latent, "shuffled": rng.permutation(latent)}
    complete.obsm["latent"] = cheats[cheat]
    del complete.obs["cell_type"]
    assert ve.tl.mapping(complete, **QUERY).status == "fail"


def test_confident_labels_that_are_wrong_fail(complete):
    labels = complete.obs["cell_type"].astype(str)
    complete.obs["cell_type"] = labels.mask((complete.obs["role"] == "query") & (labels == "type_0"), "other")
    verdict = ve.tl.mapping(complete, **QUERY)
    assert verdict.status == "fail" and "The reference has no 'other'" in verdict.summary
    assert "'other' is given 'type_0'" in verdict.summary


def test_labels_that_are_right_about_as_often_as_asked_give_no_pass(complete):
    wrong = (complete.obs["role"] == "query") & (np.arange(complete.n_obs) % 7 == 0)
    complete.obs["cell_type"] = complete.obs["cell_type"].astype(str).mask(wrong, "other")
    assert ve.tl.mapping(complete, **QUERY).status == "inconclusive"


def test_a_type_that_the_reference_left_unlabelled_gets_no_confident_label(complete):
    of_type = complete.obs["cell_type"] == "type_0"
    complete.obs["cell_type"] = complete.obs["cell_type"].mask(of_type)
    assert ve.tl.mapping(complete, **QUERY).scores["novel_share"] < 0.05
    confident = of_query(complete)["mapping_confidence"] >= 0.9
    assert confident[of_type].mean() < 0.02 and confident[~of_type].mean() > 0.5


@pytest.mark.parametrize("fill", [0, np.nan])
def test_genes_that_only_the_query_has_make_nothing_novel(complete, fill):
    complete.X = complete.X.toarray().astype(float)
    complete.X[(complete.obs["role"] != "query").to_numpy(), 60:] = fill
    assert ve.tl.mapping(complete, **QUERY).status == "pass"


def test_a_displaced_sample_is_named_from_the_embedding_alone(complete):
    adata = anndata.AnnData(obs=complete.obs, obsm={"latent": complete.obsm["latent"]})
    verdict = ve.tl.mapping(adata, **QUERY)
    assert verdict.status == "inconclusive" and "no counts" in verdict.summary and "layer=" in verdict.next_step
    adata.obsm["latent"][(adata.obs["batch"] == "batch_3").to_numpy(), -1] += 8
    verdict = ve.tl.mapping(adata, **QUERY)
    assert verdict.status == "fail" and "batch_3" in verdict.summary and "batch_2" not in verdict.summary


def test_an_embedding_alone_shows_a_type_that_it_sets_a_little_apart(lacking):
    missing = (lacking.obs["cell_type"] == "type_0").to_numpy()
    lacking.obsm["latent"][missing, 0] += 4
    adata = anndata.AnnData(obs=lacking.obs, obsm={"latent": lacking.obsm["latent"]})
    assert ve.tl.mapping(adata, **QUERY).status == "fail" and adata.obs["mapping_novel"][missing].mean() > 0.8


def test_a_population_that_is_nearly_novel_gives_no_pass(complete, monkeypatch):
    def nearly(*views):
        found = novelty(*views)
        return found._replace(score=np.where(np.arange(len(found.score)) % 8, found.score, 0.98))

    monkeypatch.setattr("vae_eval.evaluate.mapping.evaluation.novelty", nearly)
    verdict = ve.tl.mapping(complete, **QUERY)
    assert verdict.status == "inconclusive" and "nearly so" in verdict.summary


def test_padded_genes_are_named_and_make_nothing_novel(complete):
    counts = pd.DataFrame(complete.X.toarray(), complete.obs_names, complete.var_names)
    padded = counts.sum().nlargest(12).index
    counts.loc[complete.obs["role"] == "query", padded] = 0
    complete.X = counts.to_numpy()
    verdict = ve.tl.mapping(complete, **QUERY)
    assert set(verdict.padded_genes.index) == set(padded) and list(verdict.flags["flag"]) == ["padded_genes"]
    assert verdict.scores["novel_share"] < 0.05 and verdict.padded_genes.index[0] in repr(verdict)


def test_order_and_storage_change_nothing(lacking, tmp_path):
    lacking.write_h5ad(tmp_path / "cells.h5ad")
    others = (
        lacking[lacking.obs["cell_type"].argsort().to_numpy()].copy(),
        anndata.read_h5ad(tmp_path / "cells.h5ad", backed="r"),
        mudata.MuData({"rna": lacking.copy()}),
    )
    others[-1].obsm["latent"] = lacking.obsm["latent"]
    expected = ve.tl.mapping(lacking, **QUERY)
    for other in others:
        assert ve.tl.mapping(other, **QUERY).summary == expected.summary
        np.testing.assert_allclose(
            other.obs["mapping_novelty"][lacking.obs_names], lacking.obs["mapping_novelty"], 1e-2
        )


def test_a_large_reference_is_sampled_and_keeps_its_rare_type(complete, caps):
    common = (complete.obs["role"] == "query") | (complete.obs["cell_type"] != "type_0")
    adata = complete[common | ((~common).cumsum() <= 30)].copy()
    caps(reference_cells=200)
    verdict = ve.tl.mapping(adata, **QUERY)
    assert verdict.provenance["sizes"]["reference cells"] < 300
    assert verdict.per_label.loc["type_0", "novel_share"] <= 0.05 and of_query(adata)["mapping_novelty"].notna().all()


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"query": "qeury"}, "Did you mean 'query'"),
        ({"query": None}, "Pass both"),
        ({"query": None, "query_key": None}, "Say which cells"),
        ({"query": ["query", "atlas"]}, "no reference cells"),
        ({"query_key": "few", "query": True}, "has 5 cells"),
        ({"query_key": "rol"}, "Did you mean 'role'"),
    ],
)
def test_bad_input_is_refused_and_writes_nothing(complete, changed, message):
    complete.obs["few"] = np.arange(complete.n_obs) < 5
    with pytest.raises((ValueError, KeyError), match=message):
        ve.tl.mapping(complete, **QUERY | changed)
    assert "vae_eval" not in complete.uns and "mapping_novel" not in complete.obs


@pytest.mark.parametrize("labelled", [True, False])
def test_the_command_writes_a_result_that_reopens_plots_and_reports(lacking, labelled, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lacking.obs["cell_type"] = lacking.obs["cell_type"].cat.rename_categories({"type_0": r"<b>$\x$"})
    if not labelled:
        del lacking.obs["cell_type"]
    lacking.write_h5ad("in.h5ad")
    with pytest.raises(SystemExit) as exit:
        main("mapping in.h5ad --use-rep latent --query-key role --query query -o out.h5ad -o page.html".split())
    assert exit.value.code == 1 and "does not explain" in capsys.readouterr().out
    saved = anndata.read_h5ad("out.h5ad")
    verdict = ve.tl.mapping(lacking, **QUERY)
    assert ve.get.result(saved).populations.equals(verdict.populations)
    assert saved.obs["mapping_novel"].equals(lacking.obs["mapping_novel"])
    page = (tmp_path / "page.html").read_text()
    assert "nearest_label" in page and "The query on its reference" in page and "<b>$" not in page
    ax = plt.subplots()[1]
    assert ve.pl.mapping(saved, ax=ax) is ax and len(ax.get_yticks()) == (4 if labelled else 2)


@pytest.mark.parametrize("left_out", [cases.COMPLETE, "B", "NK"])
def test_error_rates_on_real_cells(real, left_out):
    adata = cases.without(cases.ATLASES["citeseq"], left_out)
    adata.obsm["latent"] = cases.projected(adata, (adata.obs["role"] == "reference").to_numpy())
    verdict = ve.tl.mapping(adata, query_key="role", query="same", use_rep="latent")
    assert verdict.scores["confident_accuracy"] >= 0.85
    if left_out != cases.COMPLETE:
        assert verdict.per_label.loc[left_out, "novel_share"] >= 0.8 and verdict.status == "fail"
    else:
        assert verdict.scores["novel_share"] <= 0.05 and verdict.status == "pass"
