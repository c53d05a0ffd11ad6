import numpy as np
import pytest
import scanpy as sc
from scipy import sparse

import vae_eval as ve


def log_normalise(adata):
    adata.layers["raw"] = adata.X.copy()
    sc.pp.normalize_total(adata)
    sc.pp.log1p(adata)


def poison(adata):
    adata.X.data[-1] = np.nan


def repeat_gene(adata):
    adata.var_names = [adata.var_names[1], *adata.var_names[1:]]


def rename_gene(adata):
    adata.var_names = ["other", *adata.var_names[1:]]


@pytest.mark.parametrize(
    ("spoil", "options", "error", "message"),
    [
        (log_normalise, {}, ValueError, "log-normalised.*'raw' looks like counts"),
        (lambda adata: sc.pp.normalize_total(adata, target_sum=1e4), {}, ValueError, "common total"),
        (sc.pp.scale, {}, ValueError, "negative"),
        (poison, {}, ValueError, "NaN.*cell_1199"),
        (rename_gene, {}, ValueError, "missing.*gene_0"),
        (repeat_gene, {}, ValueError, "more than once.*gene_1"),
        (lambda adata: adata.obs.insert(0, "kind", "T"), {"label_key": "kind"}, ValueError, "one class"),
        (None, {"label_key": "celltype"}, KeyError, "Did you mean 'cell_type'"),
        (None, {"split_key": "Split"}, KeyError, "Did you mean 'split'"),
        (None, {"preset": "Default"}, ValueError, "Did you mean 'default'"),
        (None, {"thresholds": {"generalization": 0.1}}, KeyError, "Did you mean 'generalisation'"),
        (None, {"thresholds": {"dispersion": np.nan}}, ValueError, "finite"),
        (None, {"key_added": "a/b"}, ValueError, "slashes"),
        (None, {"control": "ctrl"}, ValueError, "perturbation_key"),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_bad_input_is_named_and_changes_nothing(adata, model, spoil, options, error, message):
    if spoil:
        spoil(adata)
    before = adata.copy()
    with pytest.raises(error, match=message):
        ve.tl.gates(adata, model, **options)
    assert adata.obs.equals(before.obs)
    assert adata.uns.keys() == before.uns.keys()
    np.testing.assert_array_equal(*(sparse.csr_array(data.X).toarray() for data in (adata, before)))


def test_what_is_no_model_is_refused(adata, trained):
    with pytest.raises(TypeError, match="ve.models.wrap"):
        ve.tl.gates(adata, trained.net)
    with pytest.raises(TypeError, match="AnnData"):
        ve.tl.gates(trained.wrap(), adata)


def test_the_model_reads_its_layer(adata, trained):
    expected = ve.tl.intrinsic(adata, trained.wrap()).scores
    with pytest.raises(KeyError, match="'raw' is not in adata.layers"):
        ve.tl.intrinsic(adata, trained.wrap(layer="raw"))
    log_normalise(adata)
    assert ve.tl.intrinsic(adata, trained.wrap(layer="raw")).scores.equals(expected)


def test_fractional_estimates_are_counts_enough(adata, model):
    adata.X.data *= np.random.default_rng(0).uniform(0.97, 1.03, adata.X.nnz).astype(np.float32)
    assert ve.tl.gates(adata, model).gates["status"][1] == "pass"


def test_unsorted_sparse_data_stay_as_they_are(adata, model):
    expected = ve.tl.intrinsic(adata, model).scores
    mirrored = adata.X[:, ::-1].sorted_indices()
    adata.X = sparse.csr_matrix((mirrored.data, adata.n_vars - 1 - mirrored.indices, mirrored.indptr), adata.shape)
    stored = adata.X.indices.copy()
    np.testing.assert_allclose(ve.tl.intrinsic(adata, model).scores, expected, rtol=1e-4)
    np.testing.assert_array_equal(adata.X.indices, stored)
