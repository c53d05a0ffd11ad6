import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg, sparse

from vae_eval.kernels.products import compressed, gram, strips, times_dense, times_strips, times_symmetric
from vae_eval.metrics.linalg.pca import fit_pca, fit_pcas

SIZES = st.sampled_from([1, 2, 63, 64, 65, 130, 300])


def with_zeros(rng, shape, density):
    return (rng.normal(size=shape) * (rng.random(shape) < density)).astype(np.float32)


@given(SIZES, SIZES, SIZES, st.floats(0, 1))
def test_a_packed_product_equals_numpy(n_rows, n_inner, n_columns, density):
    rng = np.random.default_rng(0)
    left, right = with_zeros(rng, (n_rows, n_inner), density), with_zeros(rng, (n_columns, n_inner), 1)
    np.testing.assert_allclose(times_strips(left, strips(right))[:, :n_columns], left @ right.T, atol=1e-4)


@given(SIZES, SIZES, st.floats(0, 1))
def test_the_gram_matrix_equals_numpy(n_rows, n_columns, density):
    block = with_zeros(np.random.default_rng(0), (n_rows, n_columns), density)
    np.testing.assert_allclose(gram(sparse.csr_array(block)), block.T.astype(float) @ block, rtol=1e-5, atol=1e-4)


@given(st.sampled_from([0, 1, 70, 2100]), SIZES, st.sampled_from([0, 1, 30, 32, 70]), st.floats(0, 1))
def test_a_sparse_product_equals_numpy(n_rows, n_inner, n_columns, density):
    rng = np.random.default_rng(0)
    left, right = with_zeros(rng, (n_rows, n_inner), density), with_zeros(rng, (n_inner, n_columns), 1)
    np.testing.assert_allclose(times_dense(sparse.csr_array(left), right), left @ right, atol=1e-4)


@given(SIZES, SIZES, st.floats(0, 1))
def test_a_compressed_block_equals_scipys(n_rows, n_columns, density):
    block = with_zeros(np.random.default_rng(0), (n_rows, n_columns), density)
    block[0, 0] = np.nan
    found, expected = compressed(block), sparse.csr_array(block)
    for name in ("indptr", "indices", "data"):
        np.testing.assert_array_equal(getattr(found, name), getattr(expected, name))


@given(SIZES)
def test_a_symmetric_product_equals_numpy(size):
    half = with_zeros(np.random.default_rng(0), (size, size), 1)
    np.testing.assert_allclose(times_symmetric(half + half.T, half[0]), (half + half.T) @ half[0], rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("n_rare", [0, 10, 150])
def test_pcas_that_share_a_gram_matrix_are_those_fitted_alone(n_rare):
    rng = np.random.default_rng(0)
    values = rng.poisson(np.exp(rng.normal(size=(600, 4)) @ rng.normal(0, 0.3, (4, 220)))).astype(np.float32)
    values[:, :n_rare] = np.outer(rng.random(600) < 0.008, 1 + rng.random(n_rare))  # capped, and in the same cells
    block = sparse.csr_array(np.log1p(values))
    for scale, found in zip((False, True), fit_pcas(block, 4, (False, True)), strict=True):
        expected = fit_pca(block.toarray(), 4, scale=scale)
        np.testing.assert_allclose(found.project(block), expected.project(block.toarray()), atol=2e-3)


@pytest.mark.parametrize("n_cells", [60, 1010], ids=["among features", "among cells"])
@pytest.mark.parametrize(("rank", "noise"), [(6, 0.3), (3, 0)], ids=["noisy", "of low rank"])
def test_a_pca_of_many_features_has_the_eigenvectors_of_their_covariance(n_cells, rank, noise):
    rng = np.random.default_rng(0)
    values = rng.random((n_cells, rank)) @ with_zeros(rng, (rank, 2600), 0.02)
    values = np.float32(values + noise * with_zeros(rng, values.shape, 0.02))
    found, centred = fit_pca(sparse.csr_array(values), 12), values - values.mean(axis=0, dtype=float)
    squares = linalg.svdvals(np.float32(centred))[: 12 if noise else rank] ** 2
    np.testing.assert_allclose(found.variances * (n_cells - 1), squares, rtol=1e-4)
    np.testing.assert_allclose(found.loadings.T @ found.loadings, np.eye(len(squares)), atol=1e-3)
    np.testing.assert_allclose(centred.T @ (centred @ found.loadings) / squares, found.loadings, atol=1e-3)


def test_a_pca_of_many_features_is_exact_beside_one_that_dwarfs_the_rest():
    values = np.random.default_rng(0).normal(size=(200, 2600)).astype(np.float32)
    values[:, 0] *= 1000
    squares = linalg.svdvals(values - values.mean(axis=0, dtype=float))[:10] ** 2
    np.testing.assert_allclose(fit_pca(values, 10).variances * 199, squares, rtol=1e-3)


@pytest.mark.parametrize(("dtype", "offset"), [(np.float32, 1e3), (np.float64, 1e4)])
def test_an_offset_adds_no_component_to_a_pca_of_many_features(dtype, offset):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(100, 3)) @ rng.normal(size=(3, 2600))
    squares = linalg.svdvals(values - values.mean(axis=0))[:3] ** 2
    np.testing.assert_allclose(fit_pca((values + offset).astype(dtype), 8).variances * 99, squares, rtol=1e-4)
