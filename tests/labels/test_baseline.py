from dataclasses import replace

import anndata as ad
import numpy as np
import pytest
import scanpy as sc
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from sklearn.decomposition import PCA

import vae_eval as ve
from vae_eval.evaluate.setup import baseline
from vae_eval.evaluate.setup.arguments import resolve
from vae_eval.evaluate.setup.setup import Shared
from vae_eval.metrics.linalg.pca import fit_pca


def assert_same_up_to_sign(ours, theirs, tolerance=2e-3):
    signs = np.sign(np.sum(ours * theirs, axis=0))
    np.testing.assert_allclose(ours * signs, theirs, atol=tolerance * theirs.std())


def in_row_order(setup, embedding):
    return embedding.values[np.argsort(setup.cells)]


@pytest.mark.parametrize("n_features", [20, 400, 2600], ids=["direct", "covariance", "implicit"])
@pytest.mark.parametrize("layout", [np.asarray, sparse.csr_array])
def test_pca_equals_scikit_learn_on_new_cells(n_features, layout):
    rng = np.random.default_rng(0)
    rates = np.exp(rng.normal(size=(300, 4)) * [0.8, 0.6, 0.4, 0.3] @ rng.normal(size=(4, n_features)) - 1)
    values = np.log1p(rng.poisson(rates)).astype(np.float32)
    ours, theirs = fit_pca(layout(values[:200]), 4), PCA(4, svd_solver="full").fit(values[:200].astype(float))
    assert_same_up_to_sign(ours.project(layout(values[200:])), theirs.transform(values[200:]))
    np.testing.assert_allclose(ours.variances, theirs.explained_variance_, rtol=1e-4)


@given(st.integers(0, 4), st.booleans(), st.sampled_from([0, 100]))
def test_pca_keeps_as_many_components_as_the_rank(rank, scale, offset):
    rng = np.random.default_rng(rank)
    values = (rng.normal(size=(50, rank)) @ rng.normal(size=(rank, 8)) + offset).astype(np.float32)
    assert fit_pca(values, 6, scale=scale).project(values).shape == (50, rank)


@pytest.mark.filterwarnings("ignore:zero-centering")
@pytest.mark.parametrize("n_genes", [300, 5200])
def test_baselines_equal_scanpy(n_genes):
    counts = ve.datasets.simulate_counts(400, n_genes, depth=3000)
    setup = resolve(counts)
    found, peer = baseline.baselines(setup, 5), counts.copy()
    sc.pp.normalize_total(peer)
    sc.pp.log1p(peer)
    if n_genes > 5000:
        sc.pp.highly_variable_genes(peer, n_top_genes=2000, subset=True)
    assert_same_up_to_sign(in_row_order(setup, found["pca"]), sc.pp.pca(peer.X, 5))
    sc.pp.scale(peer, max_value=10)
    assert_same_up_to_sign(in_row_order(setup, found["scaled_pca"]), sc.pp.pca(peer.X, 5))


@pytest.mark.parametrize("shift", [0, -1], ids=["log", "signed"])
def test_values_that_are_not_counts_are_used_as_they_are(adata, shift):
    adata.X = np.log1p(adata.X.toarray()) + shift
    setup = resolve(adata)
    assert_same_up_to_sign(in_row_order(setup, baseline.baselines(setup, 3)["pca"]), PCA(3).fit_transform(adata.X))


def test_a_model_brings_its_own_genes(adata, linear_model):
    with_model = baseline.baselines(resolve(adata, linear_model(adata, None, genes=slice(50))))
    on_its_genes = baseline.baselines(resolve(adata[:, :50].copy()), 6)
    np.testing.assert_array_equal(with_model["pca"].values, on_its_genes["pca"].values)


def test_cells_beyond_the_fitted_sample_are_projected(adata, caps):
    whole = baseline.baselines(resolve(adata), 1)["pca"].values
    caps(pca_cells=300)
    setup = resolve(adata)
    assert abs(np.corrcoef(baseline.baselines(setup, 1)["pca"].values.T, whole.T)[0, 1]) > 0.99
    assert setup.sizes["cells that fit the PCA"] == 300


def test_storage_leaves_no_trace(adata, tmp_path):
    adata.write_h5ad(tmp_path / "cells.h5ad")
    stores = [ad.AnnData(x, adata.obs) for x in (adata.X.toarray(), adata.X.tocsc())]
    expected = baseline.baselines(resolve(adata), 5)["scaled_pca"].values
    for data in (*stores, ad.read_h5ad(tmp_path / "cells.h5ad", backed="r"), adata[::-1]):
        np.testing.assert_array_equal(baseline.baselines(resolve(data), 5)["scaled_pca"].values, expected)


def test_a_smaller_pca_is_cut_from_the_larger(adata):
    setup = resolve(adata)
    setup = replace(setup, shared=Shared(setup.embeddable, setup.cache, n_components=20))
    large, small = baseline.baselines(setup, 20)["pca"], baseline.baselines(setup, 4)["pca"]
    np.testing.assert_array_equal(small.values, large.values[:, :4])
    assert baseline.baselines(setup, 4)["pca"] is small


@pytest.mark.parametrize("fill", [0, 1, np.nan, np.inf])
@pytest.mark.filterwarnings("ignore:invalid value")
def test_without_usable_x_the_baseline_is_undefined(adata, fill):
    adata.X = np.full(adata.shape, fill, np.float32)
    result = ve.tl.probe(adata, use_rep="fair")
    assert result.scores["macro_f1"] > 0.8
    assert result.scores[["pca_macro_f1", "macro_f1_gain"]].isna().all()
    assert "no PCA" in result.notes["pca_macro_f1"]


@pytest.mark.parametrize("normalised", [False, True])
def test_wide_accessibility_data_keep_all_their_regions(normalised):
    rng = np.random.default_rng(0)
    types = np.arange(600) % 3
    rates = 0.012 * rng.gamma(2, 0.5, size=(3, 12_000))
    regions = ad.AnnData(sparse.csr_matrix(rng.poisson(rates[types]), dtype=np.float32))
    regions.obs["cell_type"], regions.obsm["noise"] = types.astype(str), rng.normal(size=(600, 3))
    if normalised:
        sc.pp.normalize_total(regions, target_sum=1e4)
        sc.pp.log1p(regions)
    assert ve.tl.probe(regions, label_key="cell_type", use_rep="noise").scores["pca_macro_f1"] > 0.9
