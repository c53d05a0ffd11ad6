import anndata
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import scvi
import torch
from scipy import sparse, stats
from sklearn.metrics import roc_auc_score

import vae_eval as ve
from vae_eval.evaluate.setup.arguments import resolve
from vae_eval.metrics.misfit.layout import tsne
from vae_eval.protocol.misfit import summary


def with_counts(adata, counts):
    adata.X = sparse.csr_matrix(counts.astype(np.float32))
    return adata


def test_the_true_model_follows_no_depth_and_names_no_group(cells, oracle):
    result = ve.tl.misfit(cells, oracle(cells))
    misfit = cells.obs["misfit"]
    assert abs(stats.spearmanr(misfit, cells.X.sum(axis=1).A1).statistic) < 0.1
    assert abs(misfit.median()) < 0.1
    assert result.notes["summary"].startswith("No cell type or batch")
    assert result.per_gene["misfit"].max() < 4
    means = misfit.groupby(cells.obs["batch"]).mean()
    np.testing.assert_allclose(result.per_batch["misfit"], means[result.per_batch.index], atol=1e-5)


def test_shuffled_cells_doublets_and_a_scaled_gene_are_found(cells, oracle):
    counts, types = cells.X.toarray(), cells.obs["cell_type"].to_numpy()
    counts[:30] = np.random.default_rng(0).permuted(counts[:30], axis=1)
    counts[30:60] += counts[[np.flatnonzero(types != own)[100 + i] for i, own in enumerate(types[30:60])]]
    gene = np.argsort(counts.mean(axis=0))[150]
    counts[cells.obs["batch"] == "b", gene] *= 3
    result = ve.tl.misfit(with_counts(cells, counts), oracle(cells))
    misfit = cells.obs["misfit"].to_numpy()
    assert roc_auc_score(np.arange(1170) < 30, np.delete(misfit, range(30, 60))) > 0.97
    assert roc_auc_score(np.arange(1170) < 30, misfit[30:]) > 0.85
    scaled = result.per_gene.loc[cells.var_names[gene]]
    assert scaled["worst_in"] == "b" and scaled["observed"] > 2 * scaled["expected"]
    assert (result.per_gene["bias"] > scaled["bias"]).mean() < 0.1


def test_the_verdict_names_a_type_that_training_lacked_and_writes_no_column(cells, oracle):
    cells.obs.loc[cells.obs["cell_type"] == "type_2", "split"] = "test"
    cells = cells[cells.obs["cell_type"] != "type_3"].copy()
    sound, blind = (ve.tl.gates(cells, oracle(cells, n_types), preset="smoke") for n_types in (3, 2))
    assert "cell type 'type_2' badly" in " ".join(str(blind).split()) and "badly" not in str(sound)
    check = blind.checks.set_index("check").loc["even_fit"]
    assert (check["status"], check["decides"]) == ("fail", False)
    assert "misfit" not in cells.obs


def test_new_cells_that_are_all_bad_are_not_excused_as_unseen(cells, oracle):
    model = oracle(cells, 2, train_cells=cells.obs_names[cells.obs["cell_type"] != "type_2"])
    del cells.obs["split"]
    result = ve.tl.misfit(cells, model)
    assert result.per_label.loc["type_2", "misfit"] > 3 and np.isnan(result.scores["held_out_gap"])


@pytest.fixture(scope="module")
def overfitted():
    adata = ve.datasets.simulate_counts(500, 150, n_types=3, n_batches=2, type_effect=1)
    scvi.model.SCVI.setup_anndata(adata, batch_key="batch")
    torch.manual_seed(0)
    model = scvi.model.SCVI(adata, dropout_rate=0)
    rows = [np.arange(128), np.arange(128, 500), np.empty(0, int)]
    options = {"datasplitter_kwargs": {"external_indexing": rows}, "plan_kwargs": {"lr": 0.01}}
    model.train(max_epochs=60, accelerator="cpu", enable_progress_bar=False, **options)
    return adata, model


def test_training_cells_are_allowed_for(overfitted):
    adata, model = overfitted[0].copy(), overfitted[1]
    assert ve.tl.misfit(adata, model).scores["held_out_gap"] > 1.5
    assert roc_auc_score(np.arange(500) >= 128, adata.obs["misfit"]) == pytest.approx(0.5, abs=0.07)


def test_a_query_alone_is_held_against_the_models_own_cells(overfitted):
    adata, model = overfitted
    query = adata[300:400].copy()
    query.obs_names = [f"query_{i}" for i in range(100)]
    ve.tl.misfit(query, model)
    assert abs(query.obs["misfit"].median()) < 0.5
    ve.tl.misfit(with_counts(query, np.random.default_rng(0).permuted(query.X.toarray(), axis=1)), model)
    assert query.obs["misfit"].median() > 2


def test_a_subset_is_not_its_own_measure(overfitted):
    adata, model = overfitted[0].copy(), overfitted[1]
    ve.tl.misfit(adata, model)
    worst = adata[adata.obs["misfit"] > 0].copy()
    before = worst.obs["misfit"].median()
    ve.tl.misfit(worst, model)
    assert before > 0.4 and worst.obs["misfit"].median() == pytest.approx(before, abs=0.15)


def test_order_and_storage_play_no_part(overfitted, tmp_path):
    adata, model = overfitted[0].copy(), overfitted[1]
    adata[::-1].copy().write_h5ad(tmp_path / "reversed.h5ad")
    backed = anndata.read_h5ad(tmp_path / "reversed.h5ad", backed="r")
    first, second = (ve.tl.misfit(data, model) for data in (adata, backed))
    np.testing.assert_allclose(backed.obs["misfit"][adata.obs_names], adata.obs["misfit"], atol=2e-3)
    pd.testing.assert_frame_equal(first.per_gene.sort_index(), second.per_gene.sort_index(), atol=2e-3)


def test_only_our_own_column_is_replaced(cells, oracle, tmp_path):
    model = oracle(cells)
    ve.tl.misfit(cells, model)
    cells[::-2].copy().write_h5ad(tmp_path / "subset.h5ad")
    ve.tl.misfit(anndata.read_h5ad(tmp_path / "subset.h5ad"), model)
    for column in (np.arange(cells.n_obs) / 2, "mine"):
        cells.obs["misfit"] = column
        with pytest.raises(ValueError, match="key_added"):
            ve.tl.misfit(cells, model)
        assert (cells.obs["misfit"] == column).all()
    ve.tl.misfit(cells, model, key_added="other")
    assert cells.obs["other"].notna().all() and (cells.obs["misfit"] == "mine").all()


def test_empty_cells_get_nan_and_no_labels_are_needed(cells, oracle):
    model, counts = oracle(cells), cells.X.toarray()
    counts[:5] = 0
    cells.obs = cells.obs[[]]
    result = ve.tl.misfit(with_counts(cells, counts), model)
    assert list(np.flatnonzero(cells.obs["misfit"].isna())) == [0, 1, 2, 3, 4]
    assert set(result.tables) == {"cells", "per_gene"} and len(ve.pl.misfit(cells).axes) == 3
    with pytest.raises(KeyError, match="label_key"):
        ve.pl.latent(cells, color="label")
    with pytest.raises(ValueError, match="at least 30"):
        ve.tl.misfit(cells[:20].copy(), model, key_added="few")


def test_a_gaussian_decoder_of_log_values_finds_shuffled_cells(cells):
    counts = cells.X.toarray()
    logs = np.log1p(1e3 * counts / counts.sum(axis=1, keepdims=True))
    centre = logs.mean(axis=0)
    axes = torch.tensor(np.linalg.svd(logs - centre, full_matrices=False)[2][:4])
    logs[:30] = np.random.default_rng(0).permuted(logs[:30], axis=1)
    model = ve.models.wrap(
        lambda x, _: torch.distributions.Normal((x - torch.tensor(centre)) @ axes.T, 0.01),
        lambda z, *_: z @ axes + torch.tensor(centre),
        var_names=cells.var_names,
        decodes_means=True,
    )
    ve.tl.misfit(with_counts(cells, logs), model)
    assert roc_auc_score(np.arange(cells.n_obs) < 30, cells.obs["misfit"]) > 0.97
    assert abs(stats.spearmanr(cells.obs["misfit"], counts.sum(axis=1)).statistic) < 0.3


def test_every_modality_counts():
    mdata = ve.datasets.simulate_multimodal(300, modalities=("rna", "protein"), n_cell_types=3)
    scvi.model.TOTALVI.setup_mudata(mdata, modalities={"rna_layer": "rna", "protein_layer": "protein"})
    model = scvi.model.TOTALVI(mdata)
    model.train(max_epochs=5, accelerator="cpu", enable_progress_bar=False)
    before = ve.tl.misfit(spoiled := mdata.copy(), model), spoiled.obs["misfit"].copy()
    assert before[0].per_gene["modality"].value_counts().to_dict() == {m: mdata[m].n_vars for m in mdata.mod}
    proteins = sparse.csr_matrix(spoiled["protein"].X).toarray()
    proteins[:10, ::2] = 50 * proteins.max()
    spoiled["protein"].X = proteins
    ve.tl.misfit(spoiled, model)
    assert (spoiled.obs["misfit"] - before[1])[:10].mean() > 1


def test_the_users_umap_is_taken_only_if_it_is_of_this_latent(overfitted):
    adata, model = overfitted[0].copy(), overfitted[1]
    latent = model.get_latent_representation()
    other = np.random.default_rng(0).normal(size=latent.shape).astype(np.float32)
    adata.uns["neighbors"] = {"connectivities_key": "connectivities", "params": {"use_rep": "X_latent"}}
    for rep, source, expected in ((latent, other, None), (other, latent, None), (latent, latent, "X_umap")):
        adata.obsm["X_latent"], adata.obsm["X_umap"] = rep, tsne(source)
        result = ve.tl.misfit(adata, model)
        assert result.params["umap_key"] == expected
    drawn = ve.pl.latent(adata, color="batch").collections[0].get_offsets()
    np.testing.assert_allclose(drawn, adata[result.cells["cell"]].obsm["X_umap"])


def test_plots_draw_the_stored_values(cells, oracle):
    result = ve.tl.misfit(cells, oracle(cells, 2))
    bare = anndata.AnnData(uns=cells.uns)
    assert len(ve.pl.misfit(bare).axes) == 5
    ax = plt.subplots()[1]
    assert ve.pl.misfit(bare, view="labels", ax=ax) is ax
    np.testing.assert_allclose(ax.lines[0].get_xdata(), result.per_label["misfit"])
    np.testing.assert_allclose(ve.pl.latent(bare).collections[0].get_array(), np.sort(result.cells["misfit"]))
    with pytest.raises(ValueError, match="view must be"):
        ve.pl.misfit(bare, view="types")


@pytest.mark.parametrize("options", [{}, {"encode_covariates": True, "n_layers": 2, "deeply_inject_covariates": True}])
def test_the_encoder_that_skips_zeros_gives_the_librarys_latent(cells, options):
    cells.obs["age"] = np.linspace(0, 1, cells.n_obs)
    scvi.model.SCVI.setup_anndata(cells, batch_key="batch", continuous_covariate_keys=["age"])
    model = scvi.model.SCVI(cells, **options)
    model.train(max_epochs=1, accelerator="cpu", enable_progress_bar=False)
    setup = resolve(cells, model)
    np.testing.assert_allclose(setup.embedding.values, model.get_latent_representation()[setup.cells], atol=1e-4)
    assert vars(setup.model)["_past_the_genes"] is not None


def test_a_type_that_only_expresses_many_genes_is_not_named():
    def finding(excess_low):
        row = {"misfit": 3.0, "misfit_low": 2.5, "misfit_high": 3.5, "excess_low": excess_low}
        return summary(ve.results.Result("misfit", tables={"per_label": pd.DataFrame([row], ["rich"])}))

    assert "'rich'" in finding(2.0) and "'rich'" not in finding(0.1)


def test_the_summary_counts_all_bad_groups_and_speaks_only_of_those_it_saw():
    def finding(misfit):
        table = pd.DataFrame(misfit, ["a", "b", "c"], ["misfit", "misfit_low", "misfit_high", "excess_low"])
        return summary(ve.results.Result("misfit", tables={"per_batch": table}))

    assert "the batch 'a' and 2 more badly" in finding(5.0) and finding(0.0).startswith("No batch stands out")
