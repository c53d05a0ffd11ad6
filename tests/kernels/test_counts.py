import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, special, stats

from vae_eval.metrics.intrinsic import independent
from vae_eval.models.likelihood import Counts
from vae_eval.models.runtime.logits import HiddenLayer

FAMILIES = st.sampled_from(["poisson", "nb", "zinb"])


def exact(counts, mean, theta, zero_logits):
    if theta is None:
        return stats.poisson.logpmf(counts, mean)
    # SciPy's own takes 1 - p, which loses a tiny mean.
    ways = special.gammaln(counts + theta) - special.gammaln(theta) - special.gammaln(counts + 1)
    plain = ways + counts * np.log(mean / theta) - (counts + theta) * np.log1p(mean / theta)
    if zero_logits is None:
        return plain
    kept = plain + special.log_expit(-zero_logits)
    return np.where(counts == 0, np.logaddexp(kept, special.log_expit(zero_logits)), kept)


def tensor(values):
    return None if values is None else torch.tensor(values, dtype=torch.float32)


@given(st.integers(0, 10**6), FAMILIES, st.sampled_from([1, 7, 300]), st.sampled_from([1, 3, 1000]), st.floats(0.1, 6))
def test_log_likelihood_equals_the_formula_in_double_precision(seed, family, n_genes, n_samples, spread):
    rng = np.random.default_rng(seed)
    counts = rng.poisson(rng.lognormal(-1, 2, (4, n_genes)))
    logits = rng.normal(rng.normal(0, 50), spread, (4 * n_samples, n_genes)).astype(np.float32)
    library = rng.lognormal(6, 1, (len(logits), 1))
    table = None if family == "poisson" else rng.lognormal(0, 3, (2, n_genes))
    rows = rng.integers(2, size=len(logits))
    zero = rng.normal(0, 2 * spread, logits.shape) if family == "zinb" else None
    found = Counts(tensor(logits), None, tensor(library), tensor(table), torch.tensor(rows), tensor(zero))
    mean = special.softmax(logits.astype(float), axis=1) * library
    expected = exact(counts.repeat(n_samples, 0), mean, None if table is None else table[rows], zero).sum(1)
    np.testing.assert_allclose(found.log_prob(tensor(counts)).ravel(), expected, rtol=3e-5, atol=5e-3)


@pytest.mark.parametrize("where", ["inputs", "library", "theta", "zero_inputs"])
def test_nan_is_never_swallowed(where):
    parts = {"inputs": torch.zeros(1, 40), "library": torch.ones(1, 1), "theta": torch.ones(40)}
    parts["zero_inputs"] = torch.zeros(1, 40)
    parts[where].view(-1)[0] = np.nan
    assert Counts(**parts).log_prob(torch.zeros(1, 40)).isnan().all()


@pytest.mark.parametrize("family", ["poisson", "nb", "zinb"])
def test_draws_follow_the_distribution(family):
    n, mean = 20_000, np.array([0.05, 1, 8, 29, 31, 900])
    theta = None if family == "poisson" else np.array([0.1, 2, 500, 0.5, 3, 10])
    zero = np.full((n, 6), -1.0) if family == "zinb" else None
    counts = Counts(tensor(np.log(np.tile(mean, (n, 1)))), theta=tensor(theta), zero_inputs=tensor(zero))
    drawn = counts.sample(np.random.default_rng(0))
    grid = np.arange(5000)[:, None]
    cumulative = np.exp(exact(grid, mean, theta, None if zero is None else zero[0])).cumsum(0)
    observed = np.stack([np.searchsorted(np.sort(column), grid[:, 0], "right") for column in drawn.T], 1) / n
    assert np.abs(observed - cumulative).max() < 2 / np.sqrt(n)
    np.testing.assert_allclose(counts.mean[0], (1 - cumulative).sum(0), rtol=1e-3)


def test_the_model_with_no_latent_is_as_good_as_a_direct_fit():
    rng = np.random.default_rng(0)
    batches, theta = np.arange(1200) % 2, rng.lognormal(0, 1, 15)
    means = rng.lognormal(0, 0.5, (1200, 1)) * rng.lognormal(0, 1.5, (2, 15))[batches]
    counts = rng.poisson(rng.gamma(theta, means / theta)).astype(np.float32)
    totals = counts.sum(1, keepdims=True) + 1e-9
    shares, thetas = independent.fit_negative_binomial(counts, batches, 2)
    found = -exact(counts, totals * shares[batches], thetas[batches], None).sum()

    def direct(x, depth):
        start = [np.log(x.sum() / depth.sum()), 0]
        return optimize.minimize(lambda p: -exact(x, depth * np.exp(p[0]), np.exp(p[1]), None).sum(), start).fun

    best = sum(direct(x, totals[batches == b, 0]) for b in (0, 1) for x in counts[batches == b].T.astype(float))
    assert best - 1 < found < best * 1.001


def test_the_binary_and_normal_fits_recover_their_parameters():
    rng = np.random.default_rng(0)
    depths, rates, batches = rng.lognormal(0, 0.6, 20_000), np.array([0.05, 0.5, 2]), np.zeros(20_000, int)
    detected = (rng.random((20_000, 3)) < 1 - np.exp(-depths[:, None] * rates)).astype(np.float32)
    np.testing.assert_allclose(independent.fit_bernoulli(detected, batches, 1, depths)[0], rates, rtol=0.08)
    means, spreads = independent.fit_normal(rng.normal(5, rates, (20_000, 3)), batches, 2)
    np.testing.assert_allclose([means[1], spreads[1]], [[5, 5, 5], rates], rtol=0.02)


@given(st.integers(0, 10**6), st.sampled_from([4, 18, 20, 100, 1000]), st.sampled_from([5, 700, 3000]), st.floats(0, 3))
def test_knowing_the_hidden_layer_leaves_the_likelihood_as_it_is(seed, n_samples, n_genes, spread):
    rng = np.random.default_rng(seed)
    counts, slope = rng.poisson(1, (3, n_genes)), rng.normal(size=(20, 4))
    z = rng.normal(size=(3, 4)).repeat(n_samples, 0) + rng.normal(0, spread, (3 * n_samples, 4))
    values = z @ slope.T + rng.normal(size=(3, 20)).repeat(n_samples, 0)
    heads, hidden = [torch.nn.Linear(20, n_genes) for _ in range(2)], tensor(values).relu()
    library, theta = torch.full((len(z), 1), float(n_genes)), torch.ones(n_genes)
    layer = HiddenLayer(tensor(values), tensor(z), tensor(slope))
    found = Counts(hidden, heads[0], library, theta, None, hidden, heads[1], layer).log_prob(tensor(counts))
    logits, zero = (head(hidden).detach().double().numpy() for head in heads)
    expected = exact(counts.repeat(n_samples, 0), special.softmax(logits, axis=1) * n_genes, 1.0, zero).sum(1)
    np.testing.assert_allclose(found.ravel(), expected, rtol=3e-5, atol=5e-3)
