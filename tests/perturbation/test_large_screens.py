import tracemalloc

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import vae_eval as ve
from vae_eval.data.storage.matrix import Matrix
from vae_eval.evaluate.perturbation import jackknife
from vae_eval.metrics.perturbation import baselines as response_baselines
from vae_eval.metrics.perturbation import blockwise, shifts, summing
from vae_eval.metrics.perturbation.baselines import Conditions, TrainingShifts, fit_baselines
from vae_eval.metrics.perturbation.weights import Weights


@pytest.mark.parametrize("layout", [sparse.csr_array, sparse.csc_array])
@pytest.mark.parametrize("n_held_out", [3, 18])
def test_results_do_not_depend_on_the_size_of_blocks(screen, truth, held_out, judge, monkeypatch, layout, n_held_out):
    screen.X, screen.obs["donor"] = layout(screen.X), (np.arange(screen.n_obs) % 3).astype(str)
    options = {"held_out": held_out[:n_held_out], "replicate_key": "donor"}
    whole = judge(screen, truth, **options)
    monkeypatch.setattr(blockwise, "BLOCK_VALUES", 1000)
    monkeypatch.setattr(summing, "BLOCK_VALUES", 3000)
    monkeypatch.setattr(summing, "_VALUES_PER_PASS", 3000)
    monkeypatch.setattr(jackknife, "_HELD_VALUES", 8000)
    monkeypatch.setattr(shifts, "_GENES_PER_TILE", 50)
    monkeypatch.setattr(shifts, "_FEWEST_ROWS", 7)
    monkeypatch.setattr(shifts, "_MOST_ROWS", 7)
    in_blocks = judge(screen, truth, **options)
    pd.testing.assert_frame_equal(in_blocks.intervals, whole.intervals, atol=1e-5)
    for name, table in whole.tables.items():
        pd.testing.assert_frame_equal(in_blocks.tables[name], table, atol=1e-5)


def test_weights_act_as_the_table_that_they_stand_for():
    rng, sets = np.random.default_rng(0), [np.arange(9), np.array([2]), np.array([2, 5, 7])]
    terms, factors = [[sets[0]], [sets[1], sets[2]], [sets[2], sets[2]], [], [sets[0], sets[1]]], np.arange(1, 6) / 4
    table = np.array([sum((np.isin(range(9), rows) / len(rows) for rows in own), np.zeros(9)) for own in terms])
    weights, table, values = Weights.of(terms, 9).times(factors), table * factors[:, None], rng.random((9, 4))
    np.testing.assert_allclose(weights @ values, table @ values, rtol=1e-6)
    np.testing.assert_allclose(weights.noise(values[:, 0]), table**2 @ values[:, 0], rtol=1e-6)
    np.testing.assert_array_equal(weights.exceed(0.3), table.max(axis=0) >= 0.3)
    joined = Weights.join(
        [(weights, np.arange(5) * 2, np.arange(9) + 1), (weights, np.arange(5) * 2 + 1, np.arange(9))], (10, 10)
    )
    np.testing.assert_allclose((joined @ np.eye(10))[::2, 1:], table, rtol=1e-6)
    np.testing.assert_allclose((joined @ np.eye(10))[1::2, :9], table, rtol=1e-6)


@pytest.mark.parametrize("n_genes", [50, 90])
def test_the_linear_baseline_of_a_large_screen_is_the_exact_one(monkeypatch, n_genes):
    table = np.random.default_rng(0).normal(size=(60, n_genes)).astype(np.float32)
    conditions = Conditions([(f"G{i % 50}",) for i in range(63)], np.zeros(63, int), {f"G{i}": i for i in range(50)})
    training, wanted = (
        TrainingShifts.without_noise(conditions[np.arange(60)], table),
        np.arange(60, 63),
    )
    exact = fit_baselines(training, conditions[wanted])[0]["linear"].shifts
    monkeypatch.setattr(response_baselines, "_EXACT_SIZE", 30)
    np.testing.assert_allclose(fit_baselines(training, conditions[wanted])[0]["linear"].shifts, exact, atol=1e-4)


def test_memory_does_not_grow_with_the_square_of_the_conditions(judge):
    """A single table of held-out × training conditions would take 108 MB."""
    rng, labels = np.random.default_rng(0), [f"T{i}" for i in range(12_000)]
    true = pd.DataFrame(rng.normal(size=(12_000, 12)).astype(np.float32), labels, [f"G{i}" for i in range(12)])
    conditions = Conditions([(label,) for label in labels], np.zeros(12_000, int), {})
    training = TrainingShifts.without_noise(conditions[np.arange(9000)], true.to_numpy()[:9000])
    tracemalloc.start()
    fit_baselines(training, conditions[np.arange(9000, 12_000)])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6
    data = ad.AnnData(true, pd.DataFrame({"perturbation": labels}, labels))
    assert judge(data, true.iloc[:30], values="shifts").scores["r2"] == pytest.approx(1)


def test_variety_is_kept_when_most_genes_are_targets(simulate, judge):
    """Conditions are then compared on few genes, and only these genes' noise may be taken off."""
    both = simulate(n_singles=100, n_doubles=0, n_null=0, n_cells=60)
    first = (both.obs.groupby("perturbation", observed=True).cumcount() % 2 == 0).to_numpy()
    assert judge(both[first].copy(), both[~first].copy()).scores["variety"] == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("argument", ["perturbation_key", "groupby", "replicate_key"])
def test_barcodes_are_refused_before_any_value_is_read(judge, monkeypatch, argument):
    names = [f"cell{i}" for i in range(12_000)]
    obs = pd.DataFrame({"perturbation": ["control", "A"] * 6000, "barcode": names}, names)
    data = ad.AnnData(sparse.csr_array((12_000, 3), dtype=np.float32), obs)
    monkeypatch.delattr(Matrix, "read")
    with pytest.raises(ValueError, match="12,000 distinct values.*cell names"):
        judge(data, data, **{argument: "barcode"})


def test_tables_past_the_limit_are_refused(screen, truth, judge, monkeypatch):
    monkeypatch.setattr(summing, "MOST_VALUES", 1000)
    for call in (lambda: judge(screen, truth), lambda: ve.metrics.profiles(screen.X, screen.obs["perturbation"])):
        with pytest.raises(ValueError, match="conditions × 120 genes are over the limit"):
            call()
