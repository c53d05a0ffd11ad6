import anndata as ad
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import vae_eval as ve
from benchmarks.differential import criticism_scores, simulate
from vae_eval.evaluate.setup.arguments import resolve
from vae_eval.evaluate.setup.streams import Stream
from vae_eval.metrics.differential.calls import pseudocount
from vae_eval.models.likelihood import Counts

scvi = pytest.importorskip("scvi")


class OfArrays(ad.AnnData):
    """Takes the values of the xarray objects that scvi.criticism puts in `X`, which scanpy cannot work on."""

    def __setattr__(self, name, value):
        super().__setattr__(name, sparse.csr_matrix(value.values) if name == "X" and hasattr(value, "dims") else value)


@pytest.fixture(scope="module")
def fitted():
    """A small scVI model with zero inflation, of three unequal groups."""
    adata = simulate(500, 120, depth=400, shares=(0.5, 0.3, 0.2)).adata
    del adata.obs["split"]
    adata.obs["cell_type"] = adata.obs["cell_type"].astype("category")
    np.random.seed(0)
    pytest.importorskip("torch").manual_seed(0)
    scvi.model.SCVI.setup_anndata(adata)
    model = scvi.model.SCVI(adata, n_hidden=32, n_latent=3)
    split = {"external_indexing": [np.arange(400), np.arange(400, 500), np.arange(0)]}
    model.train(25, plan_kwargs={"lr": 2e-2}, datasplitter_kwargs=split, enable_progress_bar=False, logger=False)
    return adata, model


def test_the_calls_are_scvi_tools(fitted):
    adata, model = fitted
    table = model.differential_expression(groupby="cell_type", mode="change", silent=True)
    calls = table[table["is_de_fdr_0.05"]]
    ours = ve.tl.differential(adata.copy(), model)
    assert len(calls) > 20
    assert ours.per_group["n_calls"].to_numpy() == pytest.approx(calls.groupby("group1").size().to_numpy(), abs=3)


def test_the_pseudocount_is_scvi_tools():
    from scvi.model.base._differential import estimate_pseudocounts_offset

    rng = np.random.default_rng(0)
    scales, counts = rng.lognormal(-6, 1, (2, 50, 80)), rng.exponential(0.05, (2, 80))
    expected = estimate_pseudocounts_offset(*scales, *(counts < 0.01))
    assert pseudocount(scales.max(axis=1), counts) == pytest.approx(expected)


def test_the_criticism_scores_are_scvi_tools_on_the_same_draws(fitted, monkeypatch):
    pytest.importorskip("leidenalg")
    xarray = pytest.importorskip("xarray")
    adata, model = fitted
    sample, draws = Counts.sample, []
    monkeypatch.setattr(Counts, "sample", lambda *arguments: draws.append(sample(*arguments)) or draws[-1])
    ours = ve.tl.differential(adata.copy(), model).scores
    order = np.argsort(resolve(adata).shuffled(np.arange(adata.n_obs), Stream.CRITICISM))
    in_order = np.stack(draws, axis=2)[order]

    def store_dense(check, indices):  # its sparse arrays take many seconds to compile
        arrays = {"model": (("cells", "features", "samples"), in_order), "Raw": (("cells", "features"), adata.to_df())}
        check.samples_dataset = xarray.Dataset(arrays)

    monkeypatch.setattr("scvi.criticism.PosteriorPredictiveCheck._store_posterior_predictive_samples", store_dense)
    monkeypatch.setattr("scvi.criticism._ppc.AnnData", OfArrays)
    theirs = criticism_scores(adata, model, "cell_type")
    pd.testing.assert_series_equal(ours[theirs.index], theirs, atol=1e-3, check_names=False)
