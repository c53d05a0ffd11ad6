import anndata as ad
import numpy as np
import pytest
from scipy import stats
from sklearn.neighbors import NearestNeighbors

import vae_eval as ve
from vae_eval.evaluate.comparison import likelihoods
from vae_eval.evaluate.comparison.candidates import Candidate, difference
from vae_eval.evaluate.comparison.ranking import ASPECTS, Ranking
from vae_eval.evaluate.comparison.runs import Run
from vae_eval.evaluate.comparison.splits import Splits
from vae_eval.results import Estimate

SCORES = [score for scores in ASPECTS.values() for score in scores]


def candidate(name, values, reach=0.0):
    """Make a candidate from runs × scores, whose cells add an interval of this reach."""
    runs = [Run(name) for _ in values]
    for run, row in zip(runs, values, strict=True):
        for score, value in zip(SCORES, row, strict=False):
            run.result.record(score, Estimate(value, value - reach, value + reach))
    return Candidate(runs)


@pytest.mark.parametrize(("n", "m"), [(2, 2), (3, 3), (4, 1)])
def test_the_interval_between_runs_is_students(n, m):
    first, second = np.split(np.random.default_rng(0).normal(size=(n + m, 1)), [n])
    found = difference(candidate("a", first), candidate("b", second), SCORES[0]).estimate
    assert found[1:] == pytest.approx(np.ravel(stats.ttest_ind(first, second).confidence_interval()))


@pytest.mark.parametrize(("n", "m"), [(2, 2), (2, 6)])
def test_runs_of_one_setting_seldom_differ_in_any_of_many_scores(n, m):
    rng, n_different, n_trials = np.random.default_rng(0), 0, 150
    for _ in range(n_trials):
        pair = [candidate(name, rng.normal(size=(size, len(SCORES))), 0.1) for name, size in (("a", n), ("b", m))]
        ranking = Ranking(pair, SCORES)
        n_different += any(ranking.leads(*order, score) for order in (pair, pair[::-1]) for score in SCORES)
    assert stats.binomtest(n_different, n_trials, 0.05, "greater").pvalue > 0.1  # uncorrected, half would


def test_a_run_that_is_entered_twice_counts_once():
    twice, other = candidate("a", [[0.50], [0.50]], 0.001), candidate("b", [[0.51], [0.51]], 0.001)
    assert difference(twice, other, SCORES[0]).degrees == 0
    assert Ranking([twice, other], SCORES[:1]).pairs()["finding"].item() == "may be the seed's, or chance"


def test_a_rival_whose_runs_agree_does_not_vouch_for_a_single_seed():
    steady = candidate("steady", [[0.5], [0.5001], [0.5002]], 0.001)
    for value, differs in ((0.52, False), (0.6, True)):
        single = candidate("single", [[value]], 0.001)
        assert Ranking([single, steady], SCORES[:1]).leads(single, steady, SCORES[0]) == differs


def test_a_run_has_no_agreement_with_itself(adata):
    adata.obsm["a"], adata.obsm["b"] = np.random.default_rng(0).normal(size=(2, adata.n_obs, 4))
    stability = ve.tl.compare(adata, {"twice": ["a", "a"], "three": ["a", "b", "a"]}).stability
    assert stability["n_runs"].to_dict() == {"three": 2} and stability["neighbour_stability"].item() < 0.1


def test_one_badly_fitted_cell_does_not_hide_a_gap(adata, linear_model, monkeypatch):
    def per_cell(setup, rows):
        totals = measured(setup, rows)
        if next(calls):
            totals["iwae"] = totals["iwae"] - 0.1 * abs(totals["iwae"].mean()) - 1e6 * (rows == rows[0])
        return totals

    measured, calls = likelihoods._per_cell, iter([False, True])
    monkeypatch.setattr(likelihoods, "_per_cell", per_cell)
    models = dict.fromkeys(["good", "poor"], linear_model(adata, adata.obs_names[::2]))
    standings = ve.tl.compare(adata, models).per_score["standing"]
    assert standings["iwae", "poor"] != "worse" and standings["robust_iwae", "poor"] == "worse"


def test_lists_are_candidates_with_the_mean_of_their_runs(adata, tmp_path):
    rng, centres = np.random.default_rng(1), np.eye(4, 6)[adata.obs["cell_type"].cat.codes]
    for key, separation in {"a0": 2.4, "a1": 2.6, "a2": 2.5, "b0": 2.3, "b1": 2.7, "c0": 1, "c1": 1.1}.items():
        adata.obsm[key] = separation * centres + rng.normal(size=centres.shape)
    lists = {"a": ["a0", "a1", "a2"], "b": ["b0", "b1"], "c": ["c0", "c1"]}
    result = ve.tl.compare(adata, lists)
    assert result.table["standing"]["c"] == "worse" and "worse" not in set(result.table["standing"][:2])
    singles = [ve.tl.probe(adata, use_rep=key).estimates["macro_f1"] for key in lists["b"]]
    value, low, high = result.estimates["b.macro_f1"]
    assert value == pytest.approx(np.mean(singles, axis=0)[0]) and low < min(each.low for each in singles) < high
    assert len(result.provenance["candidates"]["a"]["runs"]) == 3 and "single runs" not in result.notes["summary"]

    first, second = (NearestNeighbors(n_neighbors=14).fit(adata.obsm[key]).kneighbors()[1] for key in lists["b"])
    shared = np.mean([len(set(one) & set(other)) / 14 for one, other in zip(first, second, strict=True)])
    assert result.stability.loc["b", "neighbour_stability"] == pytest.approx(shared, abs=1e-3)
    assert result.table["cluster_stability"]["a"] > 0.3 > result.table["cluster_stability"]["c"]
    adata.write_h5ad(tmp_path / "cells.h5ad")
    assert ve.get.result(ad.read_h5ad(tmp_path / "cells.h5ad"), "compare") == result


def test_seeds_that_held_out_different_cells_compare_by_likelihood(adata, linear_model):
    folds = np.random.default_rng(0).permutation(adata.n_obs) % 4
    runs = [linear_model(adata, adata.obs_names[folds != i], blur=blur) for i, blur in enumerate([0, 0, 0.5, 0.5])]
    del adata.obs["cell_type"], adata.obs["batch"]
    result = ve.tl.compare(adata, {"sharp": runs[:2], "blurred": runs[2:]})
    counts, profile = adata.X.toarray(), np.asarray(adata.X.sum(axis=0)).ravel() + 1.0
    nll = -stats.poisson.logpmf(counts, counts.sum(axis=1, keepdims=True) * profile / profile.sum()).sum(axis=1)
    assert result.table["nll_test"]["sharp"] == pytest.approx(nll.mean(), rel=0.01)
    assert result.per_score.loc["iwae", "standing"].tolist() == ["best", "worse"]
    assert "own held-out" in result.notes["held_out"]
    assert set(result.table["standing"]) == {"loses structure"} and result.params["chosen"] is None


def test_held_out_cells_of_different_kinds_do_not_compare(adata, linear_model):
    runs = {name: linear_model(adata, cells.index) for name, cells in adata.obs.groupby("batch")}
    result = ve.tl.compare(adata, runs)
    assert result.table["iwae"].isna().all() and "different kinds" in result.notes[f"{next(iter(runs))}.iwae"]


def test_the_adjusted_mean_has_a_narrow_and_honest_interval():
    rng, covered, widths = np.random.default_rng(0), [], []
    for _ in range(200):
        depth = rng.lognormal(0, 0.5, 600)
        values, scored = 100 * depth + rng.normal(0, 5 * depth), [np.arange(600) % 6 == i for i in range(2)]
        splits = Splits(np.arange(600), scored, np.column_stack([np.ones(600), depth]))
        first, second = (splits.mean(values[cells], cells) for cells in scored)
        _, low, high = (first - second).estimate(highest=np.inf)
        covered.append(low < 0 < high)
        widths.append(high - low)
    assert 0.92 < np.mean(covered) < 0.99 and np.mean(widths) < 4  # 34 without the adjustment
