import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import ortho_group
from sklearn.calibration import calibration_curve
from sklearn.neighbors import KNeighborsClassifier, NearestNeighbors

from vae_eval.metrics.mapping.matching import Match, Pool, Reference
from vae_eval.metrics.mapping.novelty import novelty
from vae_eval.metrics.mapping.transfer import calibration_error, reliability, transfer


def blobs(rng, sizes, n_dims=12):
    types = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    return (7 * np.eye(n_dims)[types] + rng.normal(size=(len(types), n_dims))).astype(np.float32), types


def scored(reference, query):
    return novelty((reference, query), (reference, query), np.zeros(len(query), int))


def test_gap_agrees_with_a_plain_computation():
    rng = np.random.default_rng(0)
    reference, query = blobs(rng, [80, 80])[0], blobs(rng, [30, 30, 30])[0]
    search = NearestNeighbors(n_neighbors=10).fit(reference)
    own = reference - reference[search.kneighbors(return_distance=False)].mean(axis=1)
    matches = search.kneighbors(query, return_distance=False)
    around = NearestNeighbors(n_neighbors=16).fit(query).kneighbors(query, return_distance=False)
    residuals = (query - (reference + own)[matches].mean(axis=1))[around].mean(axis=1)
    expected = np.linalg.norm(residuals, axis=1) / np.linalg.norm(own, axis=1)[matches][around].mean(axis=(1, 2))
    np.testing.assert_allclose(Pool(query, 1000, 16).gap(Match(Reference(reference), query)), expected, rtol=1e-3)


@given(st.integers(0, 1000), st.floats(1e-3, 1e3))
def test_novelty_ignores_rotation_scale_and_offset(seed, scale):
    rng = np.random.default_rng(seed)
    sides = blobs(rng, [60, 60])[0], blobs(rng, [25, 25, 25])[0]
    turn = ortho_group.rvs(12, random_state=seed)
    moved = scored(*((side @ turn + 1e4) * scale for side in sides)).score
    assert np.mean(np.isclose(moved, scored(*sides).score, rtol=0.02)) > 0.9  # rounding can swap a neighbour


@pytest.mark.parametrize(
    ("in_reference", "in_query"),
    [([300, 300, 60], [20, 20, 400]), ([300, 300, 300], [0, 300]), ([2500] * 2, [2500] * 2), ([100] * 3, [1000] * 3)],
    ids=["other composition", "one type", "large", "query larger than reference"],
)
def test_known_types_are_not_novel(in_reference, in_query):
    rng = np.random.default_rng(0)
    assert (scored(blobs(rng, in_reference)[0], blobs(rng, in_query)[0]).score > 1).mean() <= 0.05


def test_a_type_with_few_reference_cells_is_not_novel():
    rng = np.random.default_rng(0)
    scores = [scored(blobs(rng, [300, 300, 40])[0], blobs(rng, [20, 20, 400])[0]).score for _ in range(10)]
    assert (np.array(scores) > 1).mean() <= 0.05


@pytest.mark.parametrize("in_query", [[200, 200, 60], [0, 0, 200], [2000, 2000, 25]], ids=["mixed", "alone", "rare"])
def test_an_unknown_type_is_novel(in_query):
    rng = np.random.default_rng(0)
    query, types = blobs(rng, in_query)
    assert (scored(blobs(rng, [300, 300])[0], query).score[types == 2] > 1).mean() >= 0.8


def test_a_batch_effect_that_the_embedding_removed_hides_nothing_and_marks_nothing():
    rng = np.random.default_rng(0)
    reference, (query, types) = blobs(rng, [200, 200, 200])[0], blobs(rng, [100, 100, 100, 60])
    embedded = query + 7 * (types == 3)[:, None] * (np.eye(12)[0] - np.eye(12)[3])
    novel = novelty((reference, embedded), (reference, query + 5 * np.eye(12)[11]), types * 0).score > 1
    assert novel[types == 3].mean() >= 0.8 and novel[types < 3].mean() <= 0.05


def test_labels_are_those_of_scikit_learn():
    rng = np.random.default_rng(0)
    reference, query = rng.normal(size=(400, 6)), rng.normal(size=(200, 6))
    labels = (reference[:, 0] > 0).astype(int)
    found = novelty((reference, query), None, np.zeros(200, int))
    chosen, confidence = transfer(found, labels, np.ones(400))
    shares = KNeighborsClassifier(15).fit(reference, labels).predict_proba(query)
    np.testing.assert_array_equal(chosen, shares.argmax(axis=1))
    np.testing.assert_allclose(confidence[found.score < 0.9], shares.max(axis=1)[found.score < 0.9])


@given(st.integers(0, 1000))
def test_calibration_agrees_with_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    confidence = rng.random(200)
    right = rng.random(200) < confidence**2
    accuracy, mean = calibration_curve(right, confidence, n_bins=10)
    np.testing.assert_allclose(reliability(confidence, right)[["accuracy", "confidence"]], np.c_[accuracy, mean])
    sizes = np.histogram(confidence, 10, (0, 1))[0]
    assert calibration_error(confidence, right) == pytest.approx(np.abs(accuracy - mean) @ sizes[sizes > 0] / 200)
