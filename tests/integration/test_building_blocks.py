import functools

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist, pdist
from sklearn import metrics as oracle
from sklearn.cluster import KMeans

import vae_eval as ve
from vae_eval.kernels.descent import refined
from vae_eval.kernels.neighbors import nearest, roughly_nearest
from vae_eval.metrics.integration import neighborhoods
from vae_eval.metrics.integration.cells import members_of
from vae_eval.metrics.integration.silhouettes import cosine_silhouettes, silhouettes
from vae_eval.metrics.labels.agreement import ari, nmi
from vae_eval.metrics.labels.kmeans import kmeans, typical_kmeans
from vae_eval.metrics.linalg.diffusion import diffusion_map, leading_eigenpairs
from vae_eval.metrics.linalg.graph import fuzzy_graph

seeds = st.integers(0, 2**32 - 1)


def clusters(seed, n, n_groups, n_dims, separation):
    rng = np.random.default_rng(seed)
    codes = rng.permutation(np.append(np.arange(n_groups), rng.geometric(0.3, n - n_groups) % n_groups))
    shapes = rng.lognormal(0, 0.7, (n_groups, n_dims))
    centres = separation * rng.normal(size=(n_groups, n_dims))
    return rng.standard_t(4, (n, n_dims)) * shapes[codes] + centres[codes], codes


@given(seeds, st.integers(2, 8), st.integers(2, 30))
def test_nmi_and_ari_equal_scikit_learns(seed, n_first, n_second):
    rng = np.random.default_rng(seed)
    first = rng.integers(n_first, size=200)
    second = np.where(rng.random(200) < 0.5, first, rng.integers(n_second, size=200))
    assert nmi(first, second) == pytest.approx(oracle.normalized_mutual_info_score(first, second), abs=1e-12)
    assert ari(first.astype(str), list(second)) == pytest.approx(oracle.adjusted_rand_score(first, second), abs=1e-12)


def test_agreement_of_single_groups_is_undefined_and_missing_labels_are_left_out():
    assert np.isnan([nmi(["a"] * 5, ["b"] * 5), ari(["a"] * 5, ["b"] * 5)]).all()
    assert ari(["a", "a", "b", "b", None], [1, 1, 2, 2, 1]) == 1
    with pytest.raises(ValueError, match="one label per cell"):
        nmi([1, 2], [1, 2, 3])


@pytest.mark.parametrize("container", [list, np.array, np.int8, np.float32, pd.Series, pd.Categorical])
def test_minus_one_is_an_ordinary_label_in_any_container(container):
    noisy, truth = [0, 0, 1, 1, -1, -1], [0, 0, 1, 1, 0, 1]
    assert ari(container(noisy), container(truth)) == pytest.approx(oracle.adjusted_rand_score(noisy, truth))
    assert nmi(container(truth), container(noisy)) == pytest.approx(oracle.normalized_mutual_info_score(truth, noisy))


def test_minus_one_is_an_ordinary_batch_and_label_in_the_integration_scores():
    points, labels = clusters(0, 400, 3, 5, 2)
    batches = np.arange(400) % 2
    for score in (
        functools.partial(ve.metrics.scib, unintegrated=points + batches[:, None]),
        ve.metrics.within_label_mixing,
    ):
        np.testing.assert_allclose(score(points, batches - 1, labels - 1), score(points, batches, labels))


@pytest.mark.parametrize("n", [900, 7000])
def test_kmeans_is_as_tight_as_scikit_learns_in_any_row_order(n):
    points, codes = clusters(0, n, 6, 8, 4)
    found = kmeans(points, 6, np.random.default_rng(0))
    cost = sum(points[found == code].var(axis=0).sum() * np.sum(found == code) for code in range(6))
    assert cost <= 1.02 * KMeans(6, n_init=10, random_state=0).fit(points).inertia_
    np.testing.assert_array_equal(kmeans(points[::-1], 6, np.random.default_rng(0))[::-1], found)
    singles = [nmi(codes, KMeans(6, n_init=1, random_state=seed).fit_predict(points)) for seed in range(15)]
    assert nmi(codes, typical_kmeans(points, codes, np.random.default_rng(0))) == pytest.approx(
        np.median(singles), abs=0.05
    )


@given(seeds, st.integers(2, 30), st.integers(1, 12))
def test_kmeans_leaves_each_point_with_the_nearest_mean(seed, n_groups, n_dims):
    points = clusters(seed, 500, 4, n_dims, 1)[0]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("vae_eval.metrics.labels.kmeans._BLOCK", 200)
        found = np.unique(kmeans(points, n_groups, np.random.default_rng(seed)), return_inverse=True)[1]
    gaps = cdist(points, [points[found == code].mean(axis=0) for code in range(found.max() + 1)])
    np.testing.assert_allclose(gaps[np.arange(500), found], gaps.min(axis=1), atol=1e-4)


def test_descent_finds_most_of_the_neighbours_that_a_rough_search_missed():
    points = np.random.default_rng(0).normal(size=(3000, 20)).astype(np.float32)
    rough, exact = roughly_nearest(points, 30, 800), nearest(points, 10)[1]
    indices, found = refined(points, np.arange(3000), *rough, 10)
    np.testing.assert_allclose(found, np.linalg.norm(points[indices] - points[:, None], axis=2), rtol=1e-5)
    assert (found <= rough[1][:, :10]).all() and (found >= exact - 1e-5).all()
    assert np.mean(found > exact[:, -1:] + 1e-5) < np.mean(rough[1][:, :10] > exact[:, -1:]) / 2


@given(seeds, st.integers(2, 25), st.integers(1, 12), st.sampled_from([0, 1, 3, 30]))
def test_silhouettes_equal_scikit_learns_whatever_is_pruned(seed, n_groups, n_dims, separation):
    points, codes = clusters(seed, 400, n_groups, n_dims, separation)
    expected = oracle.silhouette_samples(cdist(points, points), codes, metric="precomputed")
    members = members_of(codes, n_groups)
    np.testing.assert_allclose(silhouettes(points + 1e4, members, np.arange(400)), expected, atol=1e-5)
    rows = np.random.default_rng(seed).permutation(400)[:30]
    np.testing.assert_allclose(silhouettes(points, members, rows), expected[rows], atol=1e-5)


@given(seeds, st.integers(2, 6))
def test_cosine_silhouettes_equal_the_sum_over_pairs(seed, n_groups):
    points, codes = clusters(seed, 60, n_groups, 5, 1)
    full, same = cdist(points, points, "cosine"), codes == codes[:, None]
    own = (full * same).sum(axis=1) / np.maximum(same.sum(axis=1) - 1, 1)
    other = (full * ~same).sum(axis=1) / (~same).sum(axis=1)
    expected = np.where(same.sum(axis=1) > 1, (other - own) / np.maximum(own, other), 0)
    found = cosine_silhouettes(points / np.linalg.norm(points, axis=1, keepdims=True), codes)
    np.testing.assert_allclose(found, expected, atol=1e-9)


@pytest.mark.parametrize(
    ("n", "n_dims", "n_parts"), [(60, 5, 1), (350, 30, 1), (1100, 30, 1), (1100, 2, 1), (900, 1, 3)]
)
def test_diffusion_distances_equal_those_of_a_dense_decomposition(n, n_dims, n_parts, monkeypatch):
    points = np.random.default_rng(0).normal(size=(n, n_dims)) + 100 * (np.arange(n) % n_parts)[:, None]
    graph = fuzzy_graph(*nearest(points, 49))
    kernel = graph.toarray().astype(float)
    kernel /= np.outer(kernel.sum(axis=1), kernel.sum(axis=1))
    values, vectors = np.linalg.eigh(kernel / np.sqrt(np.outer(kernel.sum(axis=1), kernel.sum(axis=1))))
    best = np.argsort(-np.abs(values))[: min(100, n - 1)]
    scales = np.append(np.ones(n_parts), values[best[n_parts:]] / (1 - values[best[n_parts:]]))
    for blocks_from in (n + 1, 0):
        monkeypatch.setattr("vae_eval.metrics.linalg.diffusion._BLOCKS_FROM", blocks_from)
        found = diffusion_map(graph, connected_components(graph)[1], 100)
        np.testing.assert_allclose(pdist(found), pdist(vectors[:, best] * scales), rtol=1e-2, atol=1e-3)


@pytest.mark.parametrize("n_distinct", [40, 300])
def test_blocks_find_the_leading_values_when_they_repeat(n_distinct, monkeypatch):
    monkeypatch.setattr("vae_eval.metrics.linalg.diffusion._BLOCKS_FROM", 0)
    spectrum = np.append(1, np.resize(np.linspace(0.99, 0, n_distinct), 1200)).astype(np.float32)
    matrix = sparse.diags_array(spectrum, format="csr")
    values, vectors = leading_eigenpairs(matrix, np.eye(1, 1201, dtype=np.float32), 100)
    np.testing.assert_allclose(values, np.sort(spectrum)[-2:-102:-1], atol=1e-3)
    np.testing.assert_allclose(vectors @ vectors.T, np.eye(100), atol=1e-3)


@pytest.mark.parametrize(
    ("distances", "codes", "perplexity", "expected"),
    [
        ([1, 2], [0, 1], 4 / 3**0.75, 1.6),
        ([1, 1, 1, 1], [0, 0, 1, 1], 4, 2),
        ([1, 1, 1, 1], [0, 0, 0, 1], 4, 1.6),
        ([1, 1, 1, 1], [0, 0, 0, 0], 4, 1),
        ([0, 0, 0, 5], [0, 0, 1, 2], 2, 1.8),  # the ties alone exceed the perplexity
    ],
)
def test_lisi_by_hand(distances, codes, perplexity, expected):
    found = neighborhoods.lisi(np.arange(len(codes))[None], np.float32([distances]), perplexity, [np.array(codes)])
    assert found.item() == pytest.approx(expected, abs=1e-4)


def test_kbet_by_hand():
    halves = np.repeat([[0, 1, 2, 3], [4, 5, 6, 7]], 4, axis=0)
    np.testing.assert_allclose(neighborhoods.kbet_statistics(halves, np.repeat([0, 1], 4)), 4)
    np.testing.assert_allclose(neighborhoods.kbet_statistics(halves, np.array([0, 0, 0, 1, 0, 1, 1, 1])), 1)
