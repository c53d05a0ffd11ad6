import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, special, stats

from vae_eval.metrics.differential import support
from vae_eval.metrics.differential.calls import called, change_probabilities, pairs
from vae_eval.metrics.differential.fold_changes import BLOCKS, Contrasts, Pseudobulks, agreement
from vae_eval.metrics.differential.mixture import mixture_weights

seeds = st.integers(0, 2**32 - 1)


@given(seeds, st.sampled_from([0.0, 0.5]))
def test_probabilities_are_shares_of_log_fold_changes(seed, pseudocount):
    rng = np.random.default_rng(seed)
    draws = rng.lognormal(size=(30, 17)).astype(np.float32)
    first, second = rng.integers(30, size=(2, 50))
    changes = np.log2(draws[first] + pseudocount) - np.log2(draws[second] + pseudocount)
    up, down = (changes >= 0.25).mean(axis=0), (changes < -0.25).mean(axis=0)
    assert change_probabilities(draws, first, second, pseudocount) == pytest.approx(np.where(up >= down, up, -down))


@given(seeds)
def test_the_calls_are_the_longest_list_within_the_rate(seed):
    rng = np.random.default_rng(seed)
    sure = rng.beta(4, 0.7, 60)
    lengths = [n for n in range(1, 61) if 1 - np.sort(sure)[-n:].mean() <= 0.05]
    expected = stats.rankdata(-sure) <= max(lengths, default=0)
    assert np.array_equal(called(sure * rng.choice([-1, 1], 60)), expected)


@given(seeds)
def test_pairs_use_rows_by_their_weights(seed):
    rng = np.random.default_rng(seed)
    weights = rng.integers(3, size=(2, 20)) + np.eye(2, 20, 5)
    for side, rows in zip(weights, pairs(*weights, 500, rng), strict=True):
        assert np.abs(np.bincount(rows, minlength=20) - 500 * side / side.sum()).max() < 1


@given(seeds)
def test_mixture_weights_reach_the_likelihood_of_a_general_optimiser(seed):
    rng = np.random.default_rng(seed)
    likelihoods = stats.norm.pdf(rng.normal(rng.choice([0, 2.5], 200)), np.arange(-1, 5)[:, None])

    def loss(logits):
        return -np.log(special.softmax(logits) @ likelihoods).sum()

    weights = mixture_weights(likelihoods.astype(np.float32))
    assert weights.sum() == pytest.approx(1, abs=1e-4)
    assert loss(np.log(weights)) < optimize.minimize(loss, np.zeros(6)).fun + 0.05


@pytest.mark.parametrize("false_share", [0, 0.3, 1])
def test_calls_too_weak_to_test_alone_still_give_the_false_share(false_share):
    rng = np.random.default_rng(0)
    signs = rng.choice([-1, 1], 5000)
    claims = signs * rng.uniform(1, 2, 5000)
    true = np.where(np.arange(5000) < 5000 * false_share, 0, claims)
    counts = rng.poisson(4 * np.exp2([true / 2, -true / 2]))
    significant = stats.binom.sf(np.where(signs > 0, *counts) - 1, counts.sum(axis=0), 0.5) < 0.05
    assert significant.mean() < 0.5
    chances = support.false_chances(signs, claims, support.from_counts(counts, np.ones((2, 5000))))
    assert chances.mean() == pytest.approx(false_share, abs=0.05)


def test_the_ceiling_is_what_the_true_fold_changes_reach():
    rng = np.random.default_rng(0)
    means = rng.normal(0, 0.2, (3, 4000))
    real, others = (Pseudobulks(means + rng.normal(size=(BLOCKS, 3, 4000)), np.ones((BLOCKS, 3))) for _ in range(2))
    exact = Pseudobulks(np.tile(means, (BLOCKS, 1, 1)), np.ones((BLOCKS, 3)))
    found = agreement(Contrasts(np.array([1.0, 1, 2]), 3, logged=True), real, exact, others)
    reliability = 0.2**2 / (0.2**2 + 1 / BLOCKS)
    assert found.model[0] == pytest.approx(reliability**0.5, abs=0.03)
    assert found.ceiling == pytest.approx(reliability**0.5, abs=0.05)
    assert found.baseline[0] == pytest.approx(reliability, abs=0.04)
    first = [levels[0] - (levels[1] + 2 * levels[2]) / 3 for levels in (means, real.values.mean(axis=0))]
    assert found.model[0, 0] == pytest.approx(stats.pearsonr(*first)[0], abs=1e-5)


def test_the_baseline_beats_plain_counts_where_few_genes_change():
    rng = np.random.default_rng(0)
    rates = rng.lognormal(-1, 1, 3000) * np.exp(rng.normal(size=(4, 3000)) * (rng.random(3000) < 0.1))
    real, others = (rng.poisson(rates, (BLOCKS, 4, 3000)) for _ in range(2))
    real, others = (Pseudobulks(counts, counts.sum(axis=2)) for counts in (real, others))
    found = agreement(Contrasts(np.ones(4), 4, logged=False), real, others, others)
    assert (found.baseline[0] > found.model[0] + 0.03).all()
