import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg, stats
from scipy.spatial.distance import cdist

from vae_eval.metrics.alignment import matching as alignment
from vae_eval.metrics.alignment.prediction import Agreement, profile_agreement
from vae_eval.metrics.linalg.cca import fit_cca


def brute_counts(a, b, labels, metric="sqeuclidean"):
    """Directions × (closer, tied) × cells, among the cells of the same label."""
    found = []
    for d in (cdist(a, b, metric), cdist(b, a, metric)):
        own, same = d.diagonal()[:, None], labels[:, None] == labels
        found.append([((d < own) & same).sum(axis=1), ((d == own) & same).sum(axis=1) - 1])
    return np.array(found)


def test_points_on_a_line():
    a, b = np.array([[0], [1], [4], [9]]), np.array([[1], [-1], [7], [8]])
    ranks = alignment.partner_ranks(*alignment.coordinates(a, b))[0]
    assert ranks.foscttm.mean(axis=1) == pytest.approx([1 / 6, 1 / 4])
    assert ranks.recall(1).mean(axis=1) == pytest.approx([1 / 2, 1 / 4])
    assert alignment.foscttm(a, b) == pytest.approx(5 / 24)
    assert alignment.recall_at_k(a, b, 2) == 1
    assert np.isnan(alignment.recall_at_k(a, b, 4))


@given(
    n=st.sampled_from([2, 3, 65, 130, 1100]),
    dims=st.integers(1, 5),
    n_labels=st.integers(1, 40),
    offset=st.sampled_from([0, 10_000]),
    dtype=st.sampled_from([np.float32, np.float64]),
    seed=st.integers(0, 99),
)
def test_counts_equal_brute_force_with_ties_duplicates_and_offsets(n, dims, n_labels, offset, dtype, seed):
    rng = np.random.default_rng(seed)
    a, b = (rng.integers(-6, 7, (2, n, dims)) / 4 + offset).astype(dtype)
    labels = rng.integers(n_labels, size=n)
    both = alignment.partner_ranks(*alignment.coordinates(a, b), labels)
    for ranks, groups in zip(both, (np.zeros(n), labels), strict=True):
        np.testing.assert_array_equal(np.stack([ranks.closer, ranks.tied], axis=1), brute_counts(a, b, groups))
        np.testing.assert_array_equal(ranks.rivals, (groups[:, None] == groups).sum(axis=1) - 1)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_repeated_cells_far_from_the_origin(blobs, metric):
    a, b = (np.repeat(z[:100].astype(float), 3, axis=0) + 10_000 for z in blobs[:2])
    closer, tied = brute_counts(a, b, np.zeros(300), metric).transpose(1, 0, 2)
    assert tied.min() == 2
    assert alignment.foscttm(a, b, metric=metric) == pytest.approx(np.mean(closer + tied / 2) / 299, abs=1e-5)


def test_balanced_values_are_those_of_random_mixing():
    foreign = stats.hypergeom(79, 40, 30)
    assert alignment.balanced_mixing(40) == pytest.approx(foreign.mean() / 30)
    entropies = [stats.entropy([i, 30 - i], base=2) for i in range(31)]
    assert alignment.balanced_entropy(40, 30) == pytest.approx(foreign.pmf(range(31)) @ entropies)


@pytest.mark.parametrize(
    ("a", "b", "options", "message"),
    [
        (np.ones((3, 2)), np.ones((3, 3)), {}, "equal shape"),
        (np.eye(3), np.full((3, 3), np.nan), {}, "NaN"),
        (np.eye(3), np.tril(np.ones((3, 3)), -1), {"metric": "cosine"}, "origin"),
        (np.eye(3), np.eye(3), {"metric": "manhattan"}, "metric"),
    ],
)
def test_bad_arrays(a, b, options, message):
    with pytest.raises(ValueError, match=message):
        alignment.foscttm(a, b, **options)


def test_canonical_correlations_are_the_cosines_of_the_principal_angles(blobs):
    a, b = blobs[0].astype(float), blobs[1][:, :4] + 50.0
    cca = fit_cca(a, b, 3)
    angles = linalg.subspace_angles(a - a.mean(axis=0), b - b.mean(axis=0, dtype=float))
    assert cca.correlations == pytest.approx(np.cos(angles)[::-1][:3], abs=1e-6)
    u, v = cca.project(a, b)
    assert [np.corrcoef(u[:, j], v[:, j])[0, 1] for j in range(3)] == pytest.approx(cca.correlations, abs=1e-5)


@pytest.mark.parametrize("offset", [0, 10_000])
def test_agreement_in_blocks_equals_scipy(blobs, offset):
    observed, predicted = blobs[0] + np.float32(offset), blobs[1] + np.float32(offset)
    found = Agreement(6)
    for rows in np.array_split(np.arange(400), 3):
        found.add(observed[rows], predicted[rows], rows)
    r = [
        stats.pearsonr(y, p).statistic for y, p in zip(observed.T.astype(float), predicted.T.astype(float), strict=True)
    ]
    assert found.pearson == pytest.approx(r)
    assert found.mse == pytest.approx(np.mean((observed.astype(float) - predicted) ** 2, axis=0))
    value, low, high = found.mean_pearson()
    assert value == pytest.approx(np.mean(r)) and value - 0.05 < low < value < high < value + 0.05


def test_constant_features_are_undefined_but_constant_predictions_earn_nothing():
    varying, constant = np.arange(17, dtype=np.uint8), np.full(17, 16, np.uint8)
    found = Agreement(3)
    found.add(np.c_[varying, constant, varying], np.c_[varying, 0 * constant, constant], np.arange(17))
    np.testing.assert_allclose(found.pearson, [1, np.nan, np.nan])
    assert found.mse[1] == 256
    assert found.mean_pearson().value == pytest.approx(0.5)


def test_knowing_the_abundant_features_is_no_agreement_of_profiles():
    rng = np.random.default_rng(0)
    abundance = rng.lognormal(3, 1, 500)
    observed, unrelated = abundance + rng.normal(size=(2, 5, 500))
    assert abs(profile_agreement(observed, unrelated)) < 0.1
    assert profile_agreement(observed, np.tile(abundance, (5, 1))) == 0
    assert profile_agreement(observed, 2 * observed) == pytest.approx(1)
