import numpy as np
import pandas as pd
import pytest

import vae_eval as ve
from benchmarks.differential import criticism_scores, simulate
from vae_eval.metrics.differential.calls import pseudocount
from vae_eval.models.likelihood import Counts

scvi = pytest.importorskip("scvi")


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
    sparse = pytest.importorskip("sparse")
    adata, model = fitted
    sample, draws = Counts.sample, []
    monkeypatch.setattr(Counts, "sample", lambda *arguments: draws.append(sample(*arguments)) or draws[-1])
    generate, orders = ve.models.passes.generate, []
    monkeypatch.setattr(ve.models.passes, "generate", lambda *a, **k: orders.append(a[2]) or generate(*a, **k))
    ours = ve.tl.differential(adata.copy(), model).scores
    in_order = np.stack([draw[np.argsort(rows)] for draw, rows in zip(draws, orders, strict=True)], axis=2)
    monkeypatch.setattr(model, "posterior_predictive_sample", lambda *_, **__: sparse.GCXS.from_numpy(in_order))
    theirs = criticism_scores(adata, model, "cell_type")
    pd.testing.assert_series_equal(ours[theirs.index], theirs, atol=1e-3, check_names=False)
