"""Features that a batch did not measure count nowhere."""

import anndata as ad
import mudata
import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from torch import distributions as D

import vae_eval as ve

N, LACKING = 600, 5
SMALL = np.arange(N) % 2 == 1


def with_gaps(gap=0.0):
    """Proteins that are noise, in a deep batch and in one with a smaller panel, beside RNA that tells the batch."""
    rng = np.random.default_rng(0)
    obs = pd.DataFrame({"batch": np.where(SMALL, "small", "big")}, [f"c{i}" for i in range(N)])
    obs["cell_type"] = rng.choice(list("ABC"), N)
    rna = rng.poisson(np.exp(1 + rng.normal(size=(2, 20)))[SMALL.astype(int)]).astype(np.float32)
    protein = rng.poisson(np.where(SMALL[:, None], 1, 3) * np.linspace(60, 20, 12)).astype(np.float32)
    protein[SMALL, :LACKING] = gap
    tables = {"rna": rna, "protein": protein}
    mdata = mudata.MuData(
        {name: ad.AnnData(pd.DataFrame(x, obs.index).add_prefix(name), obs.copy()) for name, x in tables.items()}
    )
    ve.pp.split(mdata, test_size=0.5)
    return mdata


@pytest.mark.parametrize(("gap", "store"), [(0, np.asarray), (0, sparse.csr_matrix), (np.nan, np.asarray)])
def test_given_predictions_are_scored_on_the_measured_values(gap, store):
    mdata = with_gaps(gap)
    truth, test, types = with_gaps(np.nan)["protein"].to_df(), mdata.obs["split"] == "test", mdata["rna"].obs.cell_type
    predicted = (truth + np.random.default_rng(1).normal(0, 30, truth.shape)).fillna(gap)
    mdata["protein"].X = store(mdata["protein"].X)
    result = ve.tl.align(mdata, predictions={"protein": predicted})
    means = truth[~test].groupby(types, observed=True).mean().loc[types].set_axis(truth.index)
    for prefix, values in {"": predicted, "baseline_": means}.items():
        errors = (truth - values)[test] ** 2
        np.testing.assert_allclose(result.per_feature[f"{prefix}mse"], errors.mean(), rtol=1e-4)
        np.testing.assert_allclose(result.per_feature[f"{prefix}pearson"], truth[test].corrwith(values), atol=1e-4)
        assert result.scores[f"{prefix}prediction_mse"] == pytest.approx(np.nanmean(errors), rel=1e-4)
    profiles = [x[test].where(truth.notna()).groupby(types, observed=True).mean() for x in (truth, predicted)]
    centred = [(x - x.mean()).to_numpy().ravel() for x in profiles]
    assert result.scores["type_mean_r"] == pytest.approx(np.corrcoef(*centred)[0, 1], abs=1e-4)
    assert "'protein0'" in result.notes["panels"] and f"protein{LACKING}" not in result.notes["panels"]


@pytest.mark.parametrize("column", ["batch", "panel"])
def test_a_model_that_knows_only_the_panel_predicts_and_aligns_nothing(column):
    mdata = with_gaps()
    for adata in mdata.mod.values():
        adata.obs = adata.obs.rename(columns={"batch": column})
    profiles = {
        name: torch.tensor(np.stack([a.X[~SMALL].mean(0), a.X[SMALL].mean(0)])) for name, a in mdata.mod.items()
    }

    def encode(x, covariates):
        return D.Normal(100.0 * covariates[column][:, None] + x[:, -2:] / x[:, -4:].sum(1, keepdim=True).add(1), 1.0)

    model = ve.models.wrap(
        dict.fromkeys(profiles, encode),
        {name: lambda z, c, _, p=p: D.Poisson(p[c[column].long()] + 1e-6) for name, p in profiles.items()},
        var_names={name: adata.var_names for name, adata in mdata.mod.items()},
        covariates={column: ["big", "small"]},
        train_cells=mdata.obs_names[mdata.obs["split"] == "train"],
    )
    result = ve.tl.align(mdata, model)
    protein = result.per_prediction.loc[("rna", "protein")]
    assert abs(protein["prediction_pearson"]) < 0.05 and abs(protein["prediction_skill"]) < 0.05
    for score in ("foscttm", "cca_foscttm", "within_type_foscttm"):
        assert result.scores[score] == pytest.approx(0.5, abs=0.05)
    assert result.scores["chance_recall_at_10"] == pytest.approx(20 / result.scores["n_pairs"])
    assert result.recall_curve["chance"].iloc[0] == pytest.approx(result.scores["chance_recall_at_1"])
    assert np.isnan(result.scores["prediction_mse"]) and "scales" in result.notes["prediction_mse"]
    assert result.scores["protein.prediction_mse"] == protein["prediction_mse"]


def test_zeros_that_chance_or_biology_explain_are_measurements():
    mdata = with_gaps(1)
    mdata["protein"].X = mdata["protein"].X.copy()
    mdata["protein"].X[:, 0] = np.isin(np.arange(N), [0, 2, 4])  # too rare to be missed in the other batch
    genes = np.random.default_rng(0).poisson(1, (N, 600)).astype(np.float32)
    genes[SMALL, :6] = 0
    rna = ad.AnnData(pd.DataFrame(genes, mdata.obs_names).add_prefix("gene"))
    mdata = mudata.MuData({"rna": rna, "protein": mdata["protein"]})
    assert "panels" not in ve.tl.align(mdata, predictions={"rna": rna}).notes
    genes[SMALL, :100] = 0
    rna.X = genes
    assert "95 more of 'rna'" in ve.tl.align(mdata, predictions={"rna": rna}).notes["panels"]


@pytest.mark.parametrize("store", [np.asarray, sparse.csr_matrix])
def test_totalvi_earns_nothing_for_the_gaps_that_it_is_told_of(store):
    scvi = pytest.importorskip("scvi")
    mdata = with_gaps()
    mdata["protein"].X = store(mdata["protein"].X)
    modalities = {"rna_layer": "rna", "protein_layer": "protein", "batch_key": "rna"}
    scvi.model.TOTALVI.setup_mudata(mdata, batch_key="batch", modalities=modalities)
    model = scvi.model.TOTALVI(mdata, n_hidden=16, n_latent=3, empirical_protein_background_prior=False)
    model.train(1, train_size=0.5, accelerator="cpu", enable_progress_bar=False)
    del mdata.obs["split"]
    assert abs(ve.tl.align(mdata, model).scores["prediction_pearson"]) < 0.1


def test_gate_1_gives_nothing_for_knowing_the_panel():
    mdata = with_gaps()
    for adata in mdata.mod.values():
        adata.obs["panel"], adata.obs["batch"] = adata.obs["batch"], np.where(np.arange(N) < N // 2, "x", "y")
    means = {name: torch.tensor(np.stack([a.X[~SMALL].mean(0), a.X[SMALL].mean(0)])) for name, a in mdata.mod.items()}

    def decoder(mean):
        return lambda z, c, library: D.Poisson(library * (mean / mean.sum(1, keepdim=True))[c["panel"].long()] + 1e-6)

    model = ve.models.wrap(
        dict.fromkeys(means, lambda x, _: D.Normal(0.01 * x[:, -2:], 1.0)),
        {name: decoder(mean) for name, mean in means.items()},
        var_names={name: adata.var_names for name, adata in mdata.mod.items()},
        covariates={"batch": ["x", "y"], "panel": ["big", "small"]},
        train_cells=mdata.obs_names[mdata.obs["split"] == "train"],
    )
    model.batch_key = "batch"
    protein = ve.tl.intrinsic(mdata, model, n_importance_samples=2).parts["protein"]
    assert abs(protein.scores["gain_test"]) < 0.5 and abs(protein.scores["explained"]) < 0.2
    assert list(protein.per_gene.index) == list(mdata["protein"].var_names[LACKING:])
