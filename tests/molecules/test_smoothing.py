import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from scipy.spatial.distance import cdist

from vae_eval.metrics.molecules.smoothing import (
    PRIOR_MOLECULES,
    SHARED_MOLECULES_PER_GENE,
    WEIGHTINGS,
    Withheld,
    advantage,
    tuned,
)
from vae_eval.metrics.molecules.thinning import are_molecules, thin


def csr(values):
    return sparse.csr_array(np.asarray(values, np.float32))


@given(st.integers(0, 10_000), st.integers(1, 3))
def test_smoothers_equal_brute_force(seed, n_batches):
    rng = np.random.default_rng(seed)
    reference, withheld = rng.poisson(0.6, (130, 25)), rng.poisson(0.3, (12, 25)) + np.eye(12, 25)
    batches, theirs = rng.integers(n_batches, size=12), np.arange(130) % n_batches
    queries, points = rng.normal(size=(12, 3)), rng.normal(size=(130, 3))
    target = Withheld(csr(withheld), batches, csr(reference), theirs)
    found = target.neighbours(queries, points, np.minimum(target.batch_sizes, 100))
    weights = np.array(list(WEIGHTINGS.values()))

    overall = (reference.sum(0) + 0.5) / (reference.sum(0) + 0.5).sum()
    sums = np.array([reference[theirs == batch].sum(0) for batch in batches])
    choices = [(sums + 25 * n * overall) / (sums.sum(1, keepdims=True) + 25 * n) for n in SHARED_MOLECULES_PER_GENE]
    profiles = max(choices, key=lambda each: np.average(np.log(each), axis=1, weights=withheld).sum())
    expected = np.empty((len(weights), len(PRIOR_MOLECULES), 12))
    for cell, batch in enumerate(batches):
        own, profile = reference[theirs == batch], profiles[cell]
        closest = own[cdist(queries[[cell]], points[theirs == batch])[0].argsort()[:100]]
        for w, weight in enumerate(weights):
            for p, prior in enumerate(PRIOR_MOLECULES):
                pooled = weight[: len(closest)] @ closest + prior * profile
                expected[w, p, cell] = np.average(np.log(pooled / pooled.sum() / profile), weights=withheld[cell])
    np.testing.assert_allclose(target.smoothed(found, weights), expected.reshape(-1, 12), atol=1e-5)


def test_the_parts_add_up_and_are_independent():
    counts = csr(np.random.default_rng(0).poisson(4, (2000, 20)))
    kept, withheld = (part.toarray() for part in thin(counts, np.random.default_rng(1)))
    np.testing.assert_array_equal(kept + withheld, counts.toarray())
    assert withheld.mean() == pytest.approx(0.8, abs=0.02)
    assert abs(np.corrcoef(kept.ravel(), withheld.ravel())[0, 1]) < 0.02


def test_tuning_gains_nothing_from_luck_and_finds_a_better_setting():
    noise = np.random.default_rng(0).normal(size=(100, 48, 500))
    assert noise.mean(axis=2).max(axis=1).mean() > 0.08
    assert abs(np.mean([tuned(gains) for gains in noise])) < 0.02
    noise[0, 7] += 1
    np.testing.assert_array_equal(tuned(noise[0]), noise[0, 7])


def test_the_interval_of_an_advantage_holds_the_truth():
    rng = np.random.default_rng(0)
    baselines = rng.gamma(2, 0.15, (1000, 200))
    leads = [advantage(1.1 * each + rng.normal(0, 0.1, 200), each) for each in baselines]
    assert 0.93 <= np.mean([lead.low <= 0.1 <= lead.high for lead in leads]) <= 0.97
    assert np.isnan(advantage(baselines[0], baselines[0] - baselines[0].mean()).value)


def test_reads_and_estimates_are_not_molecules():
    rng = np.random.default_rng(0)
    molecules = rng.negative_binomial(1, 1 / (1 + rng.lognormal(-1, 2, 300)), (400, 300))
    assert are_molecules(csr(molecules))
    assert are_molecules(csr(rng.poisson(30, (400, 50))))
    assert not are_molecules(csr(rng.poisson(8 * molecules)))
    assert not are_molecules(csr(molecules * 1.01))


def test_real_technologies_are_told_apart(real):
    pancreas, lung = real("pancreas_5tech"), real("cellbench_lung_lines")
    verdicts = {
        name: are_molecules(sparse.csr_array(pancreas.X[rows]))
        for name, rows in pancreas.obs.groupby("batch").indices.items()
    }
    assert not any(umi for name, umi in verdicts.items() if "smart" in name.lower() or "fluidigm" in name.lower())
    assert all(are_molecules(sparse.csr_array(lung.X[rows])) for rows in lung.obs.groupby("batch").indices.values())
