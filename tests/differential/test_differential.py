import dataclasses

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import torch

import vae_eval as ve
from benchmarks.differential import FAULTS, simulate
from vae_eval._call import one_call
from vae_eval.data.storage.matrix import Matrix
from vae_eval.evaluate.differential.evaluation import differential
from vae_eval.evaluate.setup.arguments import resolve
from vae_eval.evaluate.setup.presets import PRESETS


def run(screen, fault="none", adata=None, **options):
    adata = screen.adata.copy() if adata is None else adata
    return ve.tl.differential(adata, screen.model(screen.faulty(fault, 1)), **options)


@pytest.mark.parametrize("fault", FAULTS)
def test_the_false_call_rate_is_the_true_one(screen, fault):
    n_calls, rate = screen.true_rate(screen.faulty(fault, 1), 1500)
    scores = run(screen, fault).scores
    assert scores["false_call_rate"] == pytest.approx(rate, abs=0.05)
    assert scores["n_calls"] == pytest.approx(n_calls, rel=0.05)
    assert scores["n_null_calls"] == 0


def test_a_true_decoder_reaches_the_ceiling_and_faulty_ones_lose_to_the_baseline(screen):
    true = run(screen)
    assert true.scores["lfc_pearson"] == pytest.approx(true.scores["ceiling_lfc_pearson"], abs=0.03)
    assert true.estimates["lfc_pearson_gain"].low > 0
    assert true.scores["lfc_slope"] == pytest.approx(1, abs=0.1)
    assert true.params["held_out"] == "vouched"
    assert run(screen, "few invented").estimates["lfc_pearson_gain"].high < -0.05
    assert abs(run(screen, "shuffled").scores["lfc_pearson"]) < 0.1
    assert run(screen, "exaggerated").scores["lfc_slope"] > 2


def test_the_tables_name_the_faulty_group_and_genes(screen):
    logits = screen.logits.copy()
    unchanged = np.flatnonzero((np.ptp(logits, axis=0) == 0) & (logits[0] > 0))[:20]
    logits[2, unchanged] += 0.7
    logits[:, -3:] = np.array([-4, -4, -2, -4])[:, None]
    result = ve.tl.differential(screen.adata.copy(), screen.model(logits))
    listed = result.unsupported.query("group == 'type_2'")
    wrong = set(screen.adata.var_names[[*unchanged, -3, -2, -1]])
    assert len(wrong ^ set(listed["gene"])) <= 3
    assert result.scores["n_no_count_genes"] == (listed["total_counts"] == 0).sum() == 3
    assert result.per_group["false_call_rate"].idxmax() == result.per_group["lfc_pearson_gain"].idxmin() == "type_2"


def test_memorised_noise_is_caught_on_held_out_cells():
    null = simulate(400, 400, depth=300, shares=(0.5, 0.5))
    adata = null.adata
    adata.obs["code"] = np.arange(400) % 8
    adata.obs["split"] = np.where(np.arange(400) < 120, "test", "train")
    train = adata[adata.obs["split"] == "train"]
    memorised = np.log([train.X[train.obs["code"].to_numpy() == code].sum(axis=0).A1 + 0.5 for code in range(8)])
    scores = ve.tl.differential(adata, null.model(memorised), groupby="code").scores
    assert abs(scores["lfc_pearson"]) < 0.1
    assert scores["false_call_rate"] > 0.8


def test_a_decoder_that_ignores_the_cell_has_no_scores(screen):
    flat = dataclasses.replace(screen, loadings=0 * screen.loadings)
    result = ve.tl.differential(screen.adata.copy(), flat.model(screen.logits[[0, 0, 0, 0]]))
    assert result.scores[["lfc_pearson", "false_call_rate"]].isna().all()
    assert "same expression" in result.notes["lfc_pearson"]
    assert "calls no gene" in result.notes["false_call_rate"]
    assert result.scores["lfc_pearson_gain"] < -0.5


def test_groups_without_held_out_cells_stay_out_of_the_scores(screen):
    adata = screen.adata.copy()
    rare = adata.obs["cell_type"] == "type_3"
    adata = adata[~rare | ((adata.obs["split"] == "train") & (rare.cumsum() < 60))].copy()
    adata.obs["cell_type"] = np.where(np.arange(adata.n_obs) < 5, "tiny", adata.obs["cell_type"])
    result = run(screen, adata=adata)
    table = result.per_group
    assert list(table.index[~table["held_out"]]) == ["tiny", "type_3"]
    assert list(table.index[table["lfc_pearson"].isna()]) == ["tiny"]
    assert result.scores["lfc_pearson"] == pytest.approx(table["lfc_pearson"][table["held_out"]].mean())
    assert "type_3" in result.notes["held_out"]
    assert "tiny" in result.notes["left_out"]

    seen = run(screen, adata=adata[adata.obs["split"] == "train"].copy())
    assert seen.params["held_out"] == "none"
    assert "may have trained" in seen.notes["held_out"]


@pytest.mark.parametrize("batches", [1, 2])
def test_without_labels_the_groups_are_clusters_of_the_data(screen, batches, caps):
    caps(grouped_cells=600)
    adata = screen.adata.copy()
    sizes = adata.obs.pop("cell_type").value_counts()
    adata.obs["batch"] = np.arange(adata.n_obs) % batches
    result = run(screen, adata=adata)  # whose latent says nothing of the groups
    assert result.per_group["n_cells"].to_numpy() == pytest.approx(sizes.to_numpy(), abs=10)
    assert result.scores["false_call_rate"] < 0.05


def test_order_and_storage_change_nothing(screen, tmp_path):
    adata = screen.adata.copy()
    del adata.obs["cell_type"]
    adata.write_h5ad(tmp_path / "cells.h5ad")
    shuffled = adata[np.random.default_rng(0).permutation(adata.n_obs)][:, np.arange(adata.n_vars)[::-1]].copy()
    shuffled.X = shuffled.X.toarray()
    expected = run(screen, "flipped", adata)
    for other in (shuffled, ad.read_h5ad(tmp_path / "cells.h5ad", backed="r")):
        result = run(screen, "flipped", other)
        pd.testing.assert_frame_equal(result.intervals, expected.intervals, atol=1e-4)
        pd.testing.assert_frame_equal(result.unsupported, expected.unsupported, atol=1e-4)
    adata.write_h5ad(tmp_path / "scored.h5ad")
    assert ve.get.result(ad.read_h5ad(tmp_path / "scored.h5ad"), "differential") == expected


def test_a_sample_reads_only_its_own_cells(screen, monkeypatch):
    preset = dataclasses.replace(PRESETS["default"], embedding_cells=900, counted_cells=600)
    read, rows = Matrix.read, []
    with one_call():
        setup = resolve(screen.adata, screen.model(screen.logits), label_key=None, preset=preset)
        assert setup.holdout.test.any()
        monkeypatch.setattr(Matrix, "read", lambda self, some: rows.extend(some) or read(self, some))
        result = differential(setup, criticism=False)
    assert len(set(rows)) == 600
    assert set(rows) <= set(setup.cells)
    assert result.per_group["n_cells"].sum() == pytest.approx(1600, rel=0.02)
    assert result.scores["false_call_rate"] < 0.05


@pytest.mark.parametrize("centred", [False, True])
def test_log_values(screen, centred):
    adata = screen.adata.copy()
    values = adata.X.toarray()
    values = np.log1p(values * 3000 / values.sum(axis=1, keepdims=True))
    adata.X = values - centred * values.mean(axis=0)
    train = adata[adata.obs["split"] == "train"]
    means = torch.tensor(train.to_df().groupby(train.obs["code"]).mean().to_numpy())

    def scores(table):
        model = ve.models.wrap(
            lambda x, _: torch.distributions.Normal(torch.zeros(len(x), 1), 1.0),
            lambda z, covariates, _: torch.distributions.Normal(table[covariates["code"].ravel()] + 0.05 * z, 1.0),
            var_names=adata.var_names,
            covariates=["code"],
            train_cells=train.obs_names,
        )
        return ve.tl.differential(adata, model).scores

    right, wrong = scores(means), scores(means.roll(1, dims=1))
    assert right["lfc_pearson"] > 0.8 > 0.2 > wrong["lfc_pearson"]
    assert np.isnan(right["marker_f1"])
    if centred:
        assert np.isnan(right["false_call_rate"])
    else:
        assert right["false_call_rate"] < 0.2 < 0.7 < wrong["false_call_rate"]


def test_of_several_modalities_the_rna_is_scored_in_the_cells_that_have_it(screen):
    rna = screen.adata[100:].copy()
    protein = ad.AnnData(pd.DataFrame(1.0, screen.adata.obs_names, ["CD3", "CD4"], "float32"))
    mdata = pytest.importorskip("mudata").MuData({"protein": protein, "rna": rna})
    mdata.obs[["code", "kind"]] = screen.adata.obs[["code", "cell_type"]]
    shares = torch.tensor(screen.logits, dtype=torch.float32).softmax(dim=1)
    model = ve.models.wrap(
        dict.fromkeys(mdata.mod, lambda x, _: torch.distributions.Normal(torch.zeros(len(x), 2), 1.0)),
        {
            "protein": lambda z, *_: torch.distributions.Poisson(z.exp()),
            "rna": lambda z, covariates, n: torch.distributions.Poisson(shares[covariates["code"].ravel()] * n),
        },
        var_names={name: mdata[name].var_names for name in mdata.mod},
        covariates=["code"],
    )
    result = ve.tl.differential(mdata, model, groupby="kind")
    assert result.params["modality"] == "rna"
    assert result.per_group["n_cells"].sum() == rna.n_obs
    assert result.scores["lfc_pearson_gain"] > 0


def test_a_broken_decoder_has_no_scores(screen):
    def decode(z, covariates, library):
        rates = torch.where(z > 3, torch.nan, library.expand(-1, screen.adata.n_vars))
        return torch.distributions.Poisson(rates, validate_args=False)

    def encode(x, covariates):
        return torch.distributions.Normal(torch.zeros(len(x), 1), 1.5)

    result = ve.tl.differential(screen.adata.copy(), ve.models.wrap(encode, decode, var_names=screen.adata.var_names))
    assert result.scores.isna().all()
    assert all("NaN" in result.notes[name] for name in result.scores.index)


def test_too_few_cells_and_bad_groups(screen, tmp_path):
    for n_cells in (12, 45):
        adata = screen.adata[:n_cells].copy()
        result = run(screen, adata=adata)
        adata.write_h5ad(tmp_path / "few.h5ad")
        assert ve.get.result(ad.read_h5ad(tmp_path / "few.h5ad"), "differential") == result
        assert result.per_group.index.name == "group"
        assert np.isnan(result.scores["lfc_pearson"])
        assert "20 cells" in result.notes["lfc_pearson"]
        assert result.unsupported.empty
    adata = screen.adata.copy()
    adata.obs["same"] = "a"
    with pytest.raises(ValueError, match="fewer than two groups"):
        run(screen, adata=adata, groupby="same")
    with pytest.raises(KeyError, match="celltype"):
        run(screen, adata=adata, groupby="celltype")
    assert "vae_eval" not in adata.uns
