import numpy as np
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse, stats

from vae_eval.metrics.intrinsic.duplicates import poisson_distance
from vae_eval.metrics.intrinsic.gap import are_exchangeable, generalisation_gaps
from vae_eval.metrics.intrinsic.independent import fit_normal

seeds = st.integers(0, 2**32 - 1)


@given(seeds)
def test_without_outliers_the_gap_is_that_of_least_squares(seed):
    rng = np.random.default_rng(seed)
    features, held_out = rng.normal(size=(2000, 3)), np.arange(2000) < 400
    loss = features @ [1, 2, 3] + 0.5 * held_out + rng.uniform(-1, 1, 2000)
    fit = sm.OLS(loss, sm.add_constant(np.column_stack([held_out, features]))).fit(cov_type="HC1")
    assert generalisation_gaps(loss, held_out.astype(int), features)[0][:2] == pytest.approx(
        (fit.params[1], fit.bse[1])
    )


def test_a_random_split_of_heavy_tailed_losses_shows_no_gap():
    rng = np.random.default_rng(0)
    gaps = [
        generalisation_gaps(rng.lognormal(0, 1.5, 600), (np.arange(600) < 60).astype(int), rng.normal(size=(600, 10)))[
            0
        ]
        for _ in range(500)
    ]
    assert sum(gap.value > 3 * gap.error for gap in gaps) <= 2


@pytest.mark.parametrize("share", [0, 0.3, 0.6])
def test_training_cells_among_the_held_out_ones_show_in_the_overlap(share):
    rng = np.random.default_rng(0)
    held_out = np.arange(6000) < 2000
    loss = rng.uniform(size=6000) + 1.2 * (np.arange(6000) < 2000 * (1 - share))
    gap = generalisation_gaps(loss, held_out.astype(int), np.empty((6000, 0)))[0]
    assert gap.overlap == pytest.approx(share, abs=0.07)


def test_a_split_that_follows_a_feature_is_not_exchangeable():
    features = np.random.default_rng(0).normal(size=(500, 8))
    assert are_exchangeable(np.arange(500) < 100, features) and not are_exchangeable(features[:, 3] > 1, features)


@given(seeds)
def test_the_poisson_distance_is_pearsons_statistic(seed):
    counts = np.random.default_rng(seed).poisson([[2], [5]], (2, 40)).astype(np.float32)
    expected = stats.chi2_contingency(counts[:, counts.any(axis=0)], correction=False)
    noise, chance = poisson_distance(sparse.csr_array(counts[:1]), sparse.csr_array(counts[1:]))
    assert (noise[0], chance[0]) == pytest.approx((expected.statistic / expected.dof, 1 - expected.pvalue), rel=1e-4)


def test_the_normal_null_fits_new_cells_of_sparse_genes_as_well_as_its_own():
    values = np.log1p(5 * np.random.default_rng(0).poisson(np.geomspace(1e-4, 1, 500), (2000, 500)))
    means, deviations = fit_normal(values[:1000], np.zeros(1000, int), 1)
    fitted, new = (-stats.norm.logpdf(part, means, deviations).sum(axis=1).mean() for part in np.split(values, 2))
    assert 0 < new - fitted < 0.1 * 500


def test_the_normal_null_keeps_the_variances_of_features_on_very_different_scales():
    scales = np.geomspace(0.01, 10, 20)
    deviations = fit_normal(np.random.default_rng(0).normal(0, scales, (2000, 20)), np.zeros(2000, int), 1)[1]
    np.testing.assert_allclose(deviations[0], scales, rtol=0.1)
