import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from vae_eval.kernels.distances import pack
from vae_eval.kernels.products import gram, times_packed

SIZES = st.sampled_from([1, 2, 63, 64, 65, 130, 300])


def with_zeros(rng, shape, density):
    return (rng.normal(size=shape) * (rng.random(shape) < density)).astype(np.float32)


@given(SIZES, SIZES, SIZES, st.floats(0, 1))
def test_a_packed_product_equals_numpy(n_rows, n_inner, n_columns, density):
    rng = np.random.default_rng(0)
    left, right = with_zeros(rng, (n_rows, n_inner), density), with_zeros(rng, (n_columns, n_inner), 1)
    np.testing.assert_allclose(times_packed(left, pack(right))[:, :n_columns], left @ right.T, atol=1e-4)


@given(SIZES, SIZES, st.floats(0, 1))
def test_the_gram_matrix_equals_numpy(n_rows, n_columns, density):
    block = with_zeros(np.random.default_rng(0), (n_rows, n_columns), density)
    np.testing.assert_allclose(gram(sparse.csr_array(block)), block.T.astype(float) @ block, rtol=1e-5, atol=1e-4)
