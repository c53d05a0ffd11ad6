import anndata as ad
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse, stats
from scipy.spatial.distance import cdist, pdist
from sklearn.linear_model import TheilSenRegressor
from sklearn.metrics import mean_squared_error, r2_score
from sklearn.preprocessing import minmax_scale

import vae_eval as ve
from vae_eval.kernels.group_sums import GroupSums
from vae_eval.metrics.perturbation import detection, shifts
from vae_eval.metrics.perturbation.baselines import Conditions, TrainingShifts, fit_baselines
from vae_eval.metrics.perturbation.pseudobulks import Scaling

seeds = st.integers(0, 10_000)


def tables(seed, shape=(12, 40)):
    rng = np.random.default_rng(seed)
    true = rng.normal(size=shape)
    return true, 0.3 * true + rng.normal(size=shape), rng.random(shape) < 0.8


@given(seeds)
def test_r2_and_pearson_on_the_scored_genes(seed):
    true, predicted, scored = tables(seed)
    rows = [(t[keep], p[keep]) for t, p, keep in zip(true, predicted, scored, strict=True)]
    assert ve.metrics.shift_r2(true, predicted, scored=scored) == pytest.approx([r2_score(*row) for row in rows])
    assert ve.metrics.shift_pearson(true, predicted, scored=scored) == pytest.approx(
        [stats.pearsonr(*r)[0] for r in rows]
    )


def test_constant_shifts_have_no_score():
    assert ve.metrics.shift_r2([[1, 0, -1]] * 2, [[2, 0, -2], [-1, 0, 1]]) == pytest.approx([0, -3])
    assert np.isnan(ve.metrics.shift_r2([[0.1] * 3], [[1, 2, 3]])).all()
    assert np.isnan(ve.metrics.shift_pearson([[1, 2, 3]], [[0.1] * 3])).all()


@given(seeds, st.integers(1, 50))
def test_top_genes_against_sets(seed, n_top):
    true, predicted, significant = tables(seed)
    found = ve.metrics.top_de(true, predicted, n_top=n_top, significant=significant)
    for t, p, keep, overlap, jaccard in zip(true, predicted, significant, *found[:2], strict=True):
        ours = {(g, t[g] > 0) for g in [g for g in np.argsort(-abs(t)) if keep[g]][:n_top]}
        theirs = {(g, p[g] > 0) for g in np.argsort(-abs(p))[: len(ours)]}
        assert (overlap, jaccard) == pytest.approx(
            (len(ours & theirs) / len(ours), len(ours & theirs) / len(ours | theirs))
        )


def test_flat_predictions_earn_no_top_genes():
    true = np.arange(1.0, 101)[None]
    assert ve.metrics.top_de(true, 0 * true).overlap == 0
    assert ve.metrics.top_de(true, 0 * true + 1).overlap == 0
    assert np.isnan(ve.metrics.top_de(true, true, significant=true < 0).overlap)


@given(seeds)
def test_discrimination_by_mid_ranks(seed):
    true, predicted, _ = tables(seed)
    true[3] = 2 * true[2]
    ranks = stats.rankdata(cdist(predicted, true, "cosine").round(9), axis=1).diagonal()
    assert ve.metrics.discrimination(true, 0.01 * predicted) == pytest.approx(1 - (ranks - 1) / 11)
    assert ve.metrics.discrimination(true, 0 * predicted) == pytest.approx(0.5)


def test_the_permutation_test_holds_its_level():
    rng = np.random.default_rng(0)

    def p_value(true, predicted):
        return shifts.permutation_p_value(
            shifts.permuted_discrimination(true, predicted, shifts.permutations(12, 199, rng))
        )

    assert 0.02 < np.mean([p_value(*rng.normal(size=(2, 12, 20))) <= 0.05 for _ in range(300)]) < 0.08
    assert p_value(rng.normal(size=(12, 20)), np.ones((12, 20))) == 1


def test_scores_agree_with_cell_eval(simulate, judge):
    """The same settings: means of logs, all controls and no target genes. cell-eval divides ranks by P."""
    from cell_eval import PerturbationAnndataPair
    from cell_eval.metrics import discrimination_score, pearson_delta

    real = simulate(n_doubles=0, effect=0.1)
    real.X, real.var_names = np.log1p(real.X.toarray()), "gene_" + real.var_names
    predicted = ad.AnnData(np.abs(real.X + np.random.default_rng(0).normal(0, 3, real.shape)), real.obs, real.var)
    means = [cells.to_df().groupby(cells.obs["perturbation"].astype(str)).mean() for cells in (real, predicted)]
    true, guessed = (table.drop("control") - table.loc["control"] for table in means)
    table = ad.AnnData(true, obs=pd.DataFrame({"perturbation": true.index}, true.index).rename_axis(None))
    ours = judge(table, guessed, values="shifts").per_perturbation
    pair = PerturbationAnndataPair(real=real, pred=predicted, pert_col="perturbation", control_pert="control")
    assert ours["pearson"].to_dict() == pytest.approx(pearson_delta(pair), abs=1e-4)
    rescaled = 1 - (1 - ours["discrimination"]) * (len(ours) - 1) / len(ours)
    assert rescaled.min() < 0.9
    assert rescaled.to_dict() == pytest.approx(discrimination_score(pair, metric="cosine"))


@pytest.mark.parametrize(
    "store", [np.asarray, sparse.csr_matrix, sparse.csc_array, lambda x: sparse.csr_array(x, dtype="u2")]
)
def test_profiles_sum_before_the_log(store):
    counts = np.random.default_rng(0).poisson(1, (50, 9))
    labels = np.repeat(["a", "b"], 25)
    sums = pd.DataFrame(counts).groupby(labels).sum().to_numpy()
    assert ve.metrics.profiles(store(counts), labels).to_numpy() == pytest.approx(
        np.log1p(1e4 * sums / sums.sum(1)[:, None])
    )


@pytest.mark.parametrize("library", [300, 5000])
def test_the_noise_of_profiles_is_that_between_repeats(library):
    cells = ve.datasets.simulate_screen(n_singles=1, n_doubles=0, n_null=0, effect=0, n_controls=5920, library=library)
    sums = GroupSums.zeros(200, cells.n_vars)
    sums.add(cells.X, np.arange(6000) // 30)
    profiles, noise = np.log1p(sums.rates()), Scaling().noise(sums.rates(), sums.variances())
    assert noise.mean(axis=0).sum() == pytest.approx(profiles.var(axis=0, ddof=1).sum(), rel=0.1)


def test_benjamini_hochberg():
    z = np.random.default_rng(0).normal(0, 2, (5, 200))
    expected = stats.false_discovery_control(2 * stats.norm.sf(abs(z)), axis=1)
    assert (detection.significant_genes(abs(z)) == (expected <= 0.05)).all()


def test_the_linear_baseline_follows_its_paper():
    rng, n = np.random.default_rng(0), 15
    table = rng.normal(size=(n, 60)).astype(np.float32)
    conditions = Conditions([(f"G{i}",) for i in range(n + 3)], np.zeros(n + 3, int), {f"G{i}": i for i in range(60)})
    training = TrainingShifts.without_noise(conditions[np.arange(n)], table)
    found = fit_baselines(training, conditions[np.arange(n, n + 3)])[0]["linear"].shifts

    y = np.column_stack([table.T, np.zeros(60)])
    left, strengths, _ = np.linalg.svd(y - y.mean(axis=0), full_matrices=False)
    genes, mean, ridge = (left * strengths)[:, :10], y.mean(axis=1, keepdims=True), 0.1 * np.eye(10)
    targets = np.vstack([genes[:n], np.zeros(10)])
    w = (
        np.linalg.inv(genes.T @ genes + ridge)
        @ genes.T
        @ (y - mean)
        @ targets
        @ np.linalg.inv(targets.T @ targets + ridge)
    )
    assert found == pytest.approx((genes @ w @ genes[n : n + 3].T + mean).T, abs=1e-4)


@given(seeds)
def test_the_energy_distance_against_pairwise_means(seed):
    rng = np.random.default_rng(seed)
    x, y = rng.normal(size=(9, 4)), rng.normal(1, 2, size=(14, 4))
    expected = 2 * cdist(x, y).mean() - pdist(x).mean() - pdist(y).mean()
    assert ve.metrics.energy_distance(x, y) == pytest.approx(expected, abs=1e-4)
    assert ve.metrics.energy_distance(x, y[:1]) == pytest.approx(2 * cdist(x, y[:1]).mean() - pdist(x).mean(), abs=1e-4)


@given(seeds)
def test_weighted_mse_against_scikit_learn(seed):
    true, predicted, _ = tables(seed)
    statistics = np.random.default_rng(seed + 1).normal(size=true.shape)
    weights = minmax_scale(np.abs(statistics), axis=1) ** 2
    expected = [mean_squared_error(t, p, sample_weight=w) for t, p, w in zip(true, predicted, weights, strict=True)]
    assert ve.metrics.weighted_mse(true, predicted, statistics) == pytest.approx(expected)
    assert np.isnan(ve.metrics.weighted_mse(true, predicted, np.ones_like(true))).all()


def distance_correlation(x, y):
    a, b = (cdist(*[v.reshape(len(v), -1)] * 2) for v in (x, y))
    a, b = (d - d.mean(0) - d.mean(1)[:, None] + d.mean() for d in (a, b))
    return np.sqrt((a * b).mean() / np.sqrt((a * a).mean() * (b * b).mean()))


def test_the_interaction_fit():
    rng = np.random.default_rng(0)
    a, b, noise = rng.normal(size=(3, 120))
    double = 1.2 * a + 0.4 * b + 0.3 * noise + 20 * (np.arange(120) < 3)
    found = ve.metrics.interaction_fit(a, b, double).iloc[0]
    expected = TheilSenRegressor(fit_intercept=False, random_state=0).fit(np.column_stack([a, b]), double).coef_
    assert found[["c1", "c2"]].to_numpy() == pytest.approx(expected, abs=0.02)
    assert found["similarity"] == pytest.approx(distance_correlation(np.column_stack([a, b]), double), abs=1e-4)
    assert found["equality"] == pytest.approx(
        distance_correlation(b, double) / distance_correlation(a, double), abs=1e-4
    )
    assert ve.metrics.interaction_fit(a, b, a + b)["magnitude"].item() == pytest.approx(2**0.5, abs=1e-3)
    assert np.isnan(ve.metrics.interaction_fit(a, 2 * a, double)["c1"].item())
