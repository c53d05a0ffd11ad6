"""The default unintegrated PCA of `tl.scib` on more cells than are held at once."""

import numpy as np
import pytest
from scipy import sparse

import vae_eval as ve
from vae_eval.evaluate.setup import baseline

AFFECTED = ["pcr_comparison", "batch_correction", "total"]


@pytest.fixture
def adata(blobs):
    return blobs(1500, shift=3, n_dims=120)


def scib(adata):
    return ve.tl.scib(adata, use_rep="latent")


@pytest.mark.parametrize(
    "values", [lambda x: x + 1e3, lambda x: sparse.csr_matrix(np.rint(np.exp(x / 2)))], ids=["offset", "counts"]
)
def test_few_genes_are_fitted_on_every_cell(adata, values, monkeypatch, caps):
    adata.X = values(adata.X)
    exact = scib(adata).scores["pcr_comparison"]
    caps(pca_cells=300)
    monkeypatch.setattr("vae_eval.data.storage.matrix._BLOCK_VALUES", 50_000)
    result = scib(adata)
    assert 0 < exact < 1 and result.scores["pcr_comparison"] == pytest.approx(exact, abs=1e-5)
    assert "unintegrated_rep" not in result.notes


@pytest.mark.parametrize("fault", ["constant", "nan", "infinite"])
def test_an_unusable_x_gives_a_reason(adata, fault, caps):
    caps(pca_cells=300)
    if fault == "constant":
        adata.X[:] = 1
    else:
        adata.X[7, 3] = np.nan if fault == "nan" else np.inf
    result = scib(adata)
    assert np.isnan(result.scores["pcr_comparison"]) and "nintegrated" in result.notes["pcr_comparison"]


def test_sampled_axes_are_noted_with_intervals_that_hold_the_exact_scores(adata, monkeypatch, caps):
    exact = scib(adata).scores
    caps(pca_cells=600)
    monkeypatch.setattr(baseline, "_STREAMED_GENES", 100)
    result = scib(adata)
    assert "600 random cells" in result.notes["unintegrated_rep"]
    for name in AFFECTED:
        _, low, high = result.estimates[name]
        assert low < exact[name] < high < low + 0.2
