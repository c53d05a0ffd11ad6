import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg
from scipy.spatial.distance import cdist, pdist

import vae_eval as ve
from vae_eval.metrics.intrinsic import generated, moments
from vae_eval.metrics.labels.discriminant import Discriminant
from vae_eval.metrics.stats import intervals


@st.composite
def samples(draw):
    rng, d = np.random.default_rng(draw(st.integers(0, 10**6))), draw(st.integers(2, 6))
    offset = draw(st.sampled_from([0, 1e4]))
    real = rng.normal(size=(draw(st.integers(20, 200)), d))
    return real + offset, rng.normal(0.3, 1, (draw(st.integers(20, 200)), d)) @ rng.normal(size=(d, d)) + offset


@given(samples())
def test_frechet_equals_its_formula(pair):
    (a, b), (cov_a, cov_b) = pair, (np.cov(x.T) for x in pair)
    expected = np.sum((a.mean(0) - b.mean(0)) ** 2) + np.trace(cov_a + cov_b - 2 * linalg.sqrtm(cov_a @ cov_b).real)
    assert ve.metrics.frechet(a, b) == pytest.approx(expected, rel=1e-6, abs=1e-6)
    assert ve.metrics.frechet(a, a) == pytest.approx(0, abs=1e-6)


@given(samples())
def test_mmd_equals_brute_force(pair):
    a, b = pair

    def kernel(distances):
        return np.exp(-(distances**2) / (2 * np.median(pdist(a)) ** 2)).mean()

    assert ve.metrics.mmd(a, b) == pytest.approx(
        kernel(pdist(a)) + kernel(pdist(b)) - 2 * kernel(cdist(a, b)), abs=1e-5
    )


@given(samples(), st.integers(1, 6))
def test_precision_recall_and_coverage_equal_brute_force(pair, k):
    a, b = pair
    reach_a, reach_b = (np.sort(cdist(x, x), axis=1)[:, k] for x in pair)
    across = cdist(a, b)
    assert ve.metrics.precision_recall(a, b, k=k) == {
        "precision": (across <= reach_a[:, None]).any(0).mean(),
        "recall": (across <= reach_b).any(1).mean(),
        "coverage": (across.min(1) <= reach_a).mean(),
    }


def test_the_jackknife_leaves_out_what_it_says():
    a, b = np.random.default_rng(0).normal(size=(2, 100, 4))
    assert generated.frechet_jackknife(a, b, 5)[1] == pytest.approx(ve.metrics.frechet(a[20:], b[20:]))
    expected = ve.metrics.mmd(a[:80], b[:80], bandwidth=2)
    assert generated.mmd_jackknife(a, b, 2, 5)[-1] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("metric", ["frechet", "mmd", "precision_recall"])
def test_bad_samples_are_refused(metric):
    good = np.random.default_rng(0).normal(size=(30, 3))
    for bad, message in ((good * np.nan, "NaN"), (good[:, :2], "same dimensions"), (good[:1], "at least")):
        with pytest.raises(ValueError, match=message):
            getattr(ve.metrics, metric)(good, bad)


def test_gene_summaries_agree_as_expected():
    rng = np.random.default_rng(0)
    counts = rng.poisson(rng.lognormal(size=50), (300, 50)).astype(np.float32)
    real, doubled = moments.GeneSummary.of(counts), moments.GeneSummary.of(2 * counts)
    np.testing.assert_allclose(real.variance, counts.var(0, ddof=1), rtol=1e-4)
    found = moments.agreement(real, doubled, counts=True)
    assert [found["zeros_r"], found["trend_error"]] == pytest.approx([1, 1])
    assert found["mean_r"] == pytest.approx(np.corrcoef(np.log1p([counts.mean(0), 2 * counts.mean(0)]))[0, 1])


def test_intervals_cover_the_truth():
    rng = np.random.default_rng(0)
    means = [intervals.of_mean(rng.normal(size=12)) for _ in range(2000)]
    shares = [intervals.of_share(rng.binomial(80, 0.9) / 80, 80) for _ in range(2000)]
    assert 0.93 < np.mean([found.low < 0 < found.high for found in means]) < 0.97
    assert 0.93 < np.mean([found.low < 0.9 < found.high for found in shares]) < 0.97


def test_the_discriminant_follows_the_pooled_covariance_and_not_the_nearest_mean():
    rng = np.random.default_rng(0)
    codes = np.repeat([3, 7], 200)
    points = rng.normal(size=(400, 2)) * [10, 0.1] + np.where(codes[:, None] == 7, [5, 1], 0)
    np.testing.assert_array_equal(Discriminant(points, codes).classify(np.array([[5, 0.1], [0, 0.9]])), [3, 7])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("rows", "codes", "expected"),
    [
        ([0], [4], [4]),
        ([0, 1, 2], [4, 4, 4], [4]),
        ([0, 1, 2], [4, 5, 6], [4]),
        ([0, 1, 1], [4, 5, 5], [5]),
        (range(60), np.arange(60) // 20, [0, 1, 2]),
        (range(60), np.minimum(np.arange(60) // 20 * 2, 4) + (np.arange(60) == 59), [0, 2, 4, 5]),
    ],
    ids=["one cell", "one class", "a class per cell", "no variance within", "three classes", "a class of one"],
)
def test_the_discriminant_takes_degenerate_labels_without_a_warning(rows, codes, expected):
    points = np.random.default_rng(0).normal(size=(60, 3)) + 20 * np.eye(3).repeat(20, axis=0)
    points[59] *= 3
    classify = Discriminant(points[list(rows)], np.array(codes)).classify
    np.testing.assert_array_equal(np.unique(classify(points)), expected)


def test_discriminants_on_several_threads_leave_the_warning_filters():
    points = np.random.default_rng(0).normal(size=(2000, 30)).astype(np.float32)

    def classify(_):
        return Discriminant(points[:200], np.arange(200) % 3).classify(points)

    classify(None)
    before = list(warnings.filters)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(classify, range(200)))
    finally:
        sys.setswitchinterval(interval)
    assert warnings.filters == before
