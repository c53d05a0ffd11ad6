import anndata as ad
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse, stats

import vae_eval as ve
from benchmarks import perturbation_vcc
from vae_eval.metrics.perturbation.wilcoxon import Rows, compare_groups


@pytest.fixture(scope="module")
def files():
    return perturbation_vcc.challenge_files(1500, 300, 10, library=3000)


@settings(max_examples=10, deadline=None)
@given(st.integers(0, 10_000))
def test_the_kernels_against_scipy_and_a_plain_jackknife(seed):
    rng = np.random.default_rng(seed)
    counts = rng.multinomial(60, rng.dirichlet(np.ones(20)), 100) * rng.integers(1, 3, (100, 1))  # full of ties
    groups, halves = np.repeat([0, 1, 2], [50, 30, 20]), rng.choice(3, (100, 1), p=[0.45, 0.45, 0.1])
    matrix, totals = sparse.csr_array(counts.astype(np.float32)), counts.sum(axis=1)
    controls, treated = (Rows(matrix, rows, totals[rows], np.ones(20)) for rows in np.split(np.arange(100), [50]))
    (whole,), (_, second) = compare_groups(controls, treated, np.array([30, 20]), halves, 1000)
    cpm = 1e6 * counts / totals[:, None]
    expected = stats.mannwhitneyu(cpm[groups == 2].round(3), cpm[groups == 0].round(3), method="asymptotic").pvalue
    np.testing.assert_allclose(2 * stats.norm.sf(whole.z[2]), np.nan_to_num(expected, nan=1), rtol=1e-4)
    for tests, cells in ((whole, groups == 1), (second, (groups == 1) & (halves[:, 0] == 1))):
        without = counts[cells].sum(axis=0) - counts[cells]
        profiles = np.log1p(1000 * without / without.sum(axis=1, keepdims=True))
        assert tests.noise[1] == pytest.approx((cells.sum() - 1) * profiles.var(axis=0).sum(), rel=0.01)
        np.testing.assert_allclose(tests.mean_cpm[1], cpm[cells].mean(axis=0), rtol=1e-4)


@pytest.mark.filterwarnings("ignore")
def test_the_six_scores_and_the_total_equal_cell_eval2(files):
    pytest.importorskip("cell_eval2")
    theirs = perturbation_vcc.theirs(*files, total=True)
    pd.testing.assert_series_equal(perturbation_vcc.ours(*files)[theirs.index], theirs, atol=1e-3, check_names=False)


def test_storage_and_gene_order_change_nothing(files, tmp_path, monkeypatch):
    real, predicted = (side.copy() for side in files)
    verdict = ve.tl.perturb_response(real, predictions=predicted, perturbation_key="target", suite="vcc")
    scores = verdict.intervals.filter(regex="^vcc", axis=0)
    assert (scores["low"] < scores["value"]).all() and (scores["value"] <= scores["high"]).all()
    assert (
        verdict.scores["vcc.total"] == pytest.approx(verdict.vcc["scaled"].mean()) and verdict.status == "inconclusive"
    )
    assert f"total is {verdict.scores['vcc.total']:.3f}" in " ".join(str(verdict).split())
    real.write_h5ad(tmp_path / "real.h5ad")
    backed = ad.read_h5ad(tmp_path / "real.h5ad", backed="r")
    assert ve.get.result(backed) == verdict
    monkeypatch.setattr(ve.settings, "n_threads", 3)
    shuffled = ad.AnnData(predicted.X.toarray()[:, ::-1], predicted.obs, predicted.var[::-1])
    np.testing.assert_allclose(perturbation_vcc.ours(backed, shuffled), scores["value"], atol=1e-5)


def test_an_incomplete_submission_has_no_scores(files):
    real, predicted = files
    options = {"perturbation_key": "target", "suite": "vcc", "held_out": ["G1", "G2", "G3"]}
    for cells, words in (
        (predicted[:, 1:], "every gene"),
        (predicted[predicted.obs["target"] != "G1"], "all predicted"),
    ):
        verdict = ve.tl.perturb_response(real.copy(), predictions=cells, **options)
        assert np.isnan(verdict.scores["vcc.total"]) and words in verdict.notes["vcc.pds_cosine"]
