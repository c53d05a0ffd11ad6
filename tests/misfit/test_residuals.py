import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.manifold import trustworthiness

from vae_eval.kernels.counts import residual_sums
from vae_eval.metrics.misfit.layout import tsne
from vae_eval.metrics.misfit.scale import Scale, among_training_cells
from vae_eval.models.likelihood import Counts, General
from vae_eval.models.residuals.terms import moments, terms


@given(st.integers(0, 999), st.sampled_from(["poisson", "nb", "zinb"]), st.booleans())
def test_the_kernel_and_torch_match_moments_from_scipy(seed, family, softmax):
    rng = np.random.default_rng(seed)
    logits, zero_logits = rng.normal(-1, 2, (2, 7, 37))
    library, theta, rows = rng.uniform(5, 5000, (7, 1)), rng.lognormal(0, 1, (3, 37)), rng.integers(3, size=7)
    rate = library * np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True) if softmax else np.exp(logits)
    law = stats.poisson(rate) if family == "poisson" else stats.nbinom(theta[rows], theta[rows] / (theta[rows] + rate))
    kept = 1 / (1 + np.exp(zero_logits)) if family == "zinb" else 1
    mean = kept * law.mean()
    variance = kept * (law.var() + law.mean() ** 2) - mean**2
    values = law.rvs(random_state=rng)
    expected = np.log1p((values - mean) ** 2 / (variance + 1e-3) / 10).sum(axis=1)

    def tensor(numbers, used=True):
        return torch.tensor(numbers, dtype=torch.float32) if used else None

    parameters = tensor(library, softmax), tensor(theta, family != "poisson"), torch.tensor(rows)
    counts = Counts(tensor(logits), None, *parameters, tensor(zero_logits, family == "zinb"))
    fused = counts.by_kernel(residual_sums, tensor(values))
    np.testing.assert_allclose(fused[:, 0], expected, rtol=1e-3)
    plain = np.column_stack([term.sum(dim=1) for term in terms(tensor(values), *moments(counts), "counts")])
    np.testing.assert_allclose(fused, plain, rtol=1e-3)


@pytest.mark.parametrize("rate", [0.02, 0.3, 50.0])
def test_the_expected_term_is_near_the_mean_term_of_drawn_counts(rate):
    likelihood = General(torch.distributions.Poisson(torch.full((1, 50_000), rate)))
    values = torch.tensor(np.random.default_rng(0).poisson(rate, (1, 50_000)), dtype=torch.float32)
    observed, expected = terms(values, *moments(likelihood), "counts")
    assert float(observed.sum()) == pytest.approx(float(expected.sum()), rel=0.15)


def test_a_distribution_without_a_finite_variance_is_still_scored():
    mean, variance = moments(General(torch.distributions.StudentT(1.5, torch.zeros(2, 3))))
    assert (mean == 0).all() and (variance == 1).all()


@given(st.integers(0, 999), st.floats(-2, 2), st.floats(0, 3))
def test_the_scale_removes_depth_and_the_cost_of_being_unseen(seed, slope, gap):
    rng = np.random.default_rng(seed)
    depths, noise, trained = rng.normal(7, 1, 4000), rng.normal(size=4000), np.arange(4000) < 3000
    values = slope * depths + 0.3 * (noise + gap * ~trained)
    scale = Scale.fit(values, depths, trained, ~trained, extend=True)
    assert scale.gap == pytest.approx(gap, abs=0.3)
    assert np.sqrt(np.mean((scale(values, depths, trained) - noise) ** 2)) < 0.25


def test_held_out_cells_far_from_any_training_cell_earn_no_allowance():
    latent = np.random.default_rng(0).normal(size=(600, 3)).astype(np.float32)
    latent[500:] += 20
    trained = np.arange(600) < 400
    kept = among_training_cells(latent, trained)
    assert kept[400:500].mean() > 0.9 and not kept[500:].any() and not kept[:400].any()
    assert not among_training_cells(latent, trained, [(np.arange(600) >= 450).astype(int)])[450:].any()


def test_the_layout_keeps_neighbours_that_two_components_lose():
    rng = np.random.default_rng(0)
    points = (6 * np.eye(10)[rng.integers(10, size=500)] + rng.normal(size=(500, 10))).astype(np.float32)
    centred = points - points.mean(axis=0)
    flat = centred @ np.linalg.svd(centred, full_matrices=False)[2][:2].T
    assert trustworthiness(points, tsne(points)) > 0.95 > trustworthiness(points, flat)


@pytest.mark.parametrize("points", [np.zeros((50, 3)), np.arange(50.0)[:, None], np.eye(4)])
def test_degenerate_latents_get_a_finite_layout(points):
    layout = tsne(points.astype(np.float32))
    assert layout.shape == (len(points), 2) and np.isfinite(layout).all()
