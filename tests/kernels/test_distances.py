import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

import vae_eval as ve
from vae_eval.kernels import distances, neighbors
from vae_eval.kernels.neighbors import nearest, nearest_others, roughly_nearest
from vae_eval.kernels.sums import distance_sums

seeds = st.integers(0, 2**32 - 1)


def lattice(seed, n, n_dims):
    """Whole coordinates: many ties and duplicates, and squared distances that float32 holds exactly."""
    return np.random.default_rng(seed).integers(-3, 4, (n, n_dims)).astype(np.float32)


def swept(rows, columns):
    found = np.full((len(rows), len(columns)), np.nan, np.float32)
    distances.sweep(rows, columns, lambda tile, down, across, _: found.__setitem__((down, across), tile), list)
    return found


@given(seeds, st.integers(1, 300), st.integers(1, 1200), st.integers(1, 40))
def test_tiles_cover_every_pair(seed, n_rows, n_columns, n_dims):
    rng = np.random.default_rng(seed)
    rows, columns = rng.normal(size=(n_rows, n_dims)), rng.normal(size=(n_columns, n_dims))
    np.testing.assert_allclose(swept(rows, columns), cdist(rows, columns, "sqeuclidean"), rtol=1e-5, atol=1e-6)


def test_a_pair_has_the_same_bits_everywhere():
    a, b = np.random.default_rng(0).normal(1e4, 1, (2, 333, 17)).astype(np.float32)
    b[:50] = a[:50]
    whole = distances.between(a, b)
    assert (whole.diagonal()[:50] == 0).all()
    np.testing.assert_array_equal(whole, swept(b, a).T)
    np.testing.assert_array_equal(whole.diagonal(), distances.paired(a, b))


@given(seeds, st.integers(2, 700), st.integers(1, 6), st.integers(1, 130), st.sampled_from([0, 1e4]))
def test_neighbours_are_exact_and_ties_go_to_the_lower_index(seed, n, n_dims, k, offset):
    points, k = lattice(seed, n, n_dims) + np.float32(offset), min(k, n - 1)
    full = cdist(points, points)
    np.fill_diagonal(full, np.inf)
    indices, found = nearest(points, k)
    np.testing.assert_array_equal(indices, np.argsort(full, axis=1, kind="stable")[:, :k])
    np.testing.assert_allclose(found, np.sort(full, axis=1)[:, :k], rtol=1e-6)


@given(seeds, st.integers(1, 200), st.integers(1, 400))
def test_queries_search_another_set(seed, n_queries, n):
    points, queries, k = lattice(seed, n, 4), lattice(seed + 1, n_queries, 4), min(n, 20)
    expected = np.argsort(cdist(queries, points), axis=1, kind="stable")[:, :k]
    np.testing.assert_array_equal(nearest(points, k, queries)[0], expected)


@given(seeds, st.integers(1, 600))
def test_some_rows_get_the_neighbours_that_they_have_among_all(seed, n_rows):
    points, rows = lattice(seed, 500, 3), np.random.default_rng(seed).integers(500, size=n_rows)
    for found, whole in zip(nearest_others(points, 20, rows), nearest(points, 20), strict=True):
        np.testing.assert_array_equal(found, whole[rows])


def test_a_rough_search_finds_real_distances_and_more_neighbours_with_more_candidates():
    points = np.random.default_rng(0).normal(size=(5000, 8)).astype(np.float32)
    exact, recalls = nearest(points, 10)[1], []
    for candidates in (200, 1500, 5000):
        indices, found = roughly_nearest(points, 10, candidates)
        np.testing.assert_allclose(found, np.linalg.norm(points[indices] - points[:, None], axis=2), rtol=1e-5)
        assert (found >= exact).all()
        recalls.append(np.mean(found <= exact[:, -1:]))
    assert 5 * 200 / 5000 < recalls[0] < recalls[1] < recalls[2] == 1  # far better than candidates taken blindly


def test_clusters_that_only_just_keep_apart_lose_no_neighbour():
    rng = np.random.default_rng(0)
    points = rng.normal(size=(2500, 60)) + 0.8 * rng.normal(size=(20, 60))[rng.integers(20, size=2500)]
    np.testing.assert_allclose(nearest(points, 110)[1], np.sort(cdist(points, points), axis=1)[:, 1:111], rtol=1e-5)


@given(seeds, st.sampled_from([0, 3, 100]), st.integers(1, 4), st.sampled_from([1, 2**-20, 2**20]))
def test_what_one_panel_learns_of_another_loses_no_neighbour_and_no_tie(seed, window, k, scale):
    points = lattice(seed, 700, 12) * np.float32(scale)
    points[:200] *= 64  # beyond the range of the levels
    full = cdist(points, points, "sqeuclidean") + np.diag(np.full(700, np.inf))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(neighbors, "_MOST_LEVEL_BYTES", window * 11 * distances.PANEL)
        np.testing.assert_array_equal(nearest(points, k)[0], np.argsort(full, axis=1, kind="stable")[:, :k])


@pytest.mark.parametrize("n_dims", [2, 10, 100])
def test_pruning_loses_no_neighbour(n_dims, monkeypatch):
    rng = np.random.default_rng(n_dims)
    clusters = rng.integers(30, size=3000)
    points = 1e7 + 20 * rng.normal(size=(30, n_dims))[clusters]
    points += rng.normal(size=points.shape) * rng.lognormal(size=30)[clusters, None]
    indices, found = nearest(points, 150)
    np.testing.assert_allclose(found, np.sort(cdist(points, points), axis=1)[:, 1:151], rtol=1e-5, atol=2e-5)
    monkeypatch.setattr(ve.settings, "n_threads", 1)
    np.testing.assert_array_equal(nearest(points, 150)[0], indices)


@given(seeds, st.integers(1, 150), st.integers(1, 1100))
def test_distance_sums(seed, n, n_members):
    points, members = lattice(seed, n, 5), lattice(seed + 1, n_members, 5)
    np.testing.assert_allclose(distance_sums(points, members), cdist(points, members).sum(axis=1), rtol=1e-5)


def test_read_only_and_strided_input():
    points = np.asfortranarray(lattice(0, 100, 6))[:, ::2]
    points.flags.writeable = False
    np.testing.assert_array_equal(nearest(points, 5)[0], nearest(points.copy(), 5)[0])


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30])
def test_unusable_coordinates_are_refused(value):
    points = lattice(0, 100, 3)
    points[7, 1] = value
    with pytest.raises(ValueError, match="finite"):
        nearest(points, 5)


def test_impossible_searches_are_refused():
    with pytest.raises(ValueError, match="Ask for fewer"):
        nearest(lattice(0, 10, 3), 10)
    with pytest.raises(ValueError, match="one space"):
        nearest(lattice(0, 10, 3), 2, lattice(0, 10, 4))
    with pytest.raises(ValueError, match="one space"):
        distances.between(lattice(0, 10, 3), lattice(0, 10, 4))
    with pytest.raises(ValueError, match="as many"):
        distances.paired(lattice(0, 100, 3), lattice(0, 10, 3))


def test_kernels_are_right_on_a_processor_with_narrow_vectors(tmp_path):
    script = """
import numpy as np
from vae_eval.kernels import lanes, neighbors, sums
assert lanes.LANES == 16
points = np.random.default_rng(0).integers(9, size=(333, 4)).astype(np.float32)
full = np.linalg.norm(points[:, None] - points, axis=2)
np.testing.assert_allclose(neighbors.nearest(points, 20)[1], np.sort(full, axis=1)[:, 1:21])
np.testing.assert_allclose(sums.distance_sums(points, points), full.sum(axis=1), rtol=1e-5)
"""
    generic = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": "", "NUMBA_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", script], env=os.environ | generic, check=True)
