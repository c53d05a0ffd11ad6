"""Every supported model and configuration against scvi-tools' own numbers."""

import numpy as np
import pytest
import scvi
import torch
from scipy.stats import sem
from scvi.model import PEAKVI, SCANVI, SCVI, CondSCVI, LinearSCVI

import vae_eval as ve
from vae_eval.evaluate.setup.arguments import resolve
from vae_eval.models import passes

COVARIATES = {"categorical_covariate_keys": ["donor"], "continuous_covariate_keys": ["age"]}
TYPES = {"labels_key": "cell_type"}
SOME_LABELS = {"labels_key": "given", "unlabeled_category": "hidden"}
EMBEDDING = {"batch_representation": "embedding"}

CASES = {
    **{name: (SCVI, {}, {"gene_likelihood": name}) for name in ("zinb", "nb", "poisson", "normal")},
    **{name: (SCVI, TYPES, {"dispersion": name}) for name in ("gene-batch", "gene-label", "gene-cell")},
    "no batch": (SCVI, {"batch_key": None}, {}),
    "latent library": (SCVI, {}, {"use_observed_lib_size": False}),
    "size factor": (SCVI, {"size_factor_key": "size"}, {}),
    "covariates": (SCVI, COVARIATES, {"n_layers": 2}),
    "encoded covariates": (SCVI, COVARIATES, {"encode_covariates": True, "use_observed_lib_size": False}),
    "embedding": (SCVI, COVARIATES, {**EMBEDDING, "dispersion": "gene-batch"}),
    "encoded embedding": (SCVI, {}, {**EMBEDDING, "encode_covariates": True}),
    "layer norm": (SCVI, {}, {"use_batch_norm": "none", "use_layer_norm": "both", "log_variational": False}),
    "layer": (SCVI, {"layer": "counts"}, {}),
    "logistic normal": (SCVI, {}, {"latent_distribution": "ln"}),
    "scanvi": (SCANVI, SOME_LABELS | COVARIATES, {}),
    "scanvi, latent library": (SCANVI, SOME_LABELS, {"use_observed_lib_size": False, "linear_classifier": True}),
    "linear": (LinearSCVI, {}, {}),
    "linear zinb": (LinearSCVI, {"batch_key": None}, {"gene_likelihood": "zinb", "bias": True}),
    "linear plain": (LinearSCVI, {}, {"use_batch_norm": False, "latent_distribution": "ln"}),
    "condscvi": (CondSCVI, TYPES, {}),
    "condscvi mixture": (CondSCVI, TYPES, {"prior": "mog", "encode_covariates": True}),
    "peakvi": (PEAKVI, COVARIATES, {"encode_covariates": True}),
    "peakvi plain": (PEAKVI, {}, {"model_depth": False, "region_factors": False}),
    "poissonvi": (scvi.external.POISSONVI, {}, {}),
}
# Elsewhere scvi-tools has no marginal likelihood, or one that is no estimate of it.
WITH_MARGINAL = ["zinb", "nb", "poisson", "gene-batch", "latent library", "size factor", "covariates", "linear"]


@pytest.fixture
def model(name, cells, fit):
    family, setup, options = CASES[name]
    if "layer" in setup:
        cells.layers["counts"], cells.X = cells.X.copy(), cells.X.log1p()
    return fit(cells, family, setup, options)


def forward(model):
    """Run the library's own data loader, encoder, decoder and loss on all cells."""
    tensors = next(iter(model._make_data_loader(model.adata, batch_size=1000)))
    with torch.no_grad():
        return tensors, *model.module(tensors)


def total(terms):
    return sum(terms.values()).numpy()


def assert_same_mean(ours, theirs):
    """Compare two sets of Monte Carlo estimates, and return the standard error of their difference."""
    error = float(np.hypot(sem(ours), sem(theirs)))
    assert abs(np.mean(ours) - np.mean(theirs)) < 5 * error
    return error


@pytest.mark.parametrize("name", CASES)
def test_latent_likelihood_and_elbo(name, cells, model):
    shuffled = cells[:, ::-1].copy()
    inputs, rows = resolve(shuffled, model).inputs, np.arange(cells.n_obs)
    adapter, softmax = inputs.model, CASES[name][2].get("latent_distribution") == "ln"
    expected = model.get_latent_representation()
    np.testing.assert_allclose(passes.latent_means(inputs, rows), expected, atol=0.02 if softmax else 1e-5)

    # At the library's own draw of the latent variables, the likelihood is the same number.
    tensors, inferred, decoded, loss = forward(model)
    with adapter.evaluating():
        batch = next(inputs.batches(rows, 1000))
        latents = {key: inferred.get(key, q.mean) for key, q in adapter.encode(batch).items()}
        likelihood = adapter.decode(latents | ({"z": inferred["z"].log()} if softmax else {}), batch)["X"]
        nll, mean = -likelihood.log_prob(batch.values["X"])[:, 0].numpy(), likelihood.mean
    if isinstance(model, SCANVI):  # whose reconstruction loss is not the NLL
        np.testing.assert_allclose(nll, -decoded["px"].log_prob(tensors["X"]).sum(dim=1), rtol=1e-4)
    else:
        np.testing.assert_allclose(nll, total(loss.reconstruction_loss), rtol=1e-4)
    if not isinstance(model, PEAKVI):
        np.testing.assert_allclose(mean, decoded["px"].mean, rtol=1e-4, atol=1e-6)

    # Many samples of a cell share part of the decoder's work, and score as they do one by one.
    with adapter.evaluating():
        few = next(inputs.batches(rows[:5], 5))
        repeated = few.repeated(40)
        draws = {key: q.sample((40,)).transpose(0, 1).flatten(0, 1) for key, q in adapter.encode(few).items()}
        likelihood, values = passes.decode_sample(adapter, draws, repeated)["X"], few.values["X"]
        together, alone = (likelihood.log_prob(each).ravel() for each in (values, values.repeat_interleave(40, dim=0)))
    np.testing.assert_allclose(together, alone, rtol=1e-5)

    # Averaged over draws, the ELBO is the library's; and so is the KL, exactly where it has a closed form.
    ours = [passes.cell_scores(inputs, rows, 2, np.random.default_rng(seed)) for seed in range(12)]
    theirs = [forward(model)[-1] for _ in range(12)]
    assert_same_mean(
        [(each.nll["X"] + each.kl).mean() for each in ours],
        [(total(each.reconstruction_loss) + total(each.kl_local)).mean() for each in theirs],
    )
    if not isinstance(model, SCANVI) and name != "condscvi mixture":
        np.testing.assert_allclose(ours[0].kl, total(loss.kl_local), rtol=1e-4, atol=1e-5)

    verdict = ve.tl.gates(shuffled, model, preset="smoke", stop_early=False)
    assert verdict.scores["intrinsic.n_train"] == len(model.train_indices)
    assert verdict.scores["intrinsic.n_test"] == len(model.validation_indices)


@pytest.mark.parametrize("name", WITH_MARGINAL)
def test_marginal_likelihood(model, cells):
    rows = np.sort(model.validation_indices)
    options = {"indices": rows, "n_mc_samples": 200, "n_mc_samples_per_pass": 200, "return_mean": False}
    theirs = [float(model.get_marginal_ll(**options).mean()) for _ in range(8)]
    ours = [ve.tl.intrinsic(cells, model, n_importance_samples=200, rng=rng).scores for rng in range(8)]
    error = assert_same_mean([scores["iwae"] for scores in ours], theirs)
    assert np.mean(theirs) - ours[0]["elbo"] > 10 * error  # so the ELBO would not pass for it


def test_scanvi_prior_is_the_hierarchy_and_not_a_standard_normal(cells, fit):
    model = fit(cells, SCANVI, SOME_LABELS, {"n_latent": 2, "y_prior": torch.tensor([[0.7, 0.2, 0.1]])})
    decoder = model.module.decoder_z1_z2
    decoder.mean_decoder.bias.data += 3
    inputs = resolve(cells, model).inputs
    with inputs.model.evaluating():
        batch = next(inputs.batches(np.arange(2), 2))
        prior = inputs.model.prior(inputs.model.encode(batch), batch)["z"]
        labels = torch.tensor([0] * 7 + [1] * 2 + [2]).repeat(4000)[:, None]
        mean, variance = decoder(torch.randn(len(labels), 2), labels)
        points = mean.mean(dim=0) + torch.tensor([[0.0, 0.0], [1.0, -1.0]])
        density = torch.distributions.Normal(mean, variance.sqrt()).log_prob(points[:, None]).sum(dim=2).exp().mean(1)
        estimate = prior.log_prob(points.expand(40_000, 2, 2)).exp().mean(dim=0)
        drawn = prior.sample((20_000,)).flatten(0, 1)
    np.testing.assert_allclose(estimate, density, rtol=0.05)
    np.testing.assert_allclose(drawn.mean(dim=0), mean.mean(dim=0), atol=0.03)
    np.testing.assert_allclose(drawn.var(dim=0), mean.var(dim=0) + variance.mean(dim=0), rtol=0.05)


def test_scanvi_with_a_logistic_normal_latent_has_no_prior(cells, fit):
    result = ve.tl.intrinsic(cells, fit(cells, SCANVI, SOME_LABELS, {"latent_distribution": "ln"}))
    assert np.isfinite(result.scores["nll_test"])
    assert result.scores[["kl", "elbo", "iwae"]].isna().all()
    assert "no valid prior" in result.notes["iwae"]


@pytest.mark.parametrize("name", ["encoded covariates", "scanvi", "linear", "condscvi", "peakvi"])
def test_saved_and_loaded_gives_the_same_scores(model, cells, reload):
    before, after = (ve.tl.intrinsic(cells, m).scores for m in (model, reload(model, cells.copy())))
    np.testing.assert_array_equal(after, before)


@pytest.mark.parametrize("name", ["embedding", "condscvi"])
def test_decoding_under_another_batch(model, cells):
    other = cells.copy()
    other.obs["batch"] = "batch_2"
    tensors, inferred, *_ = forward(model)
    arguments = model.module._get_generative_input(tensors, inferred) | {"batch_index": tensors["batch"] * 0 + 2}
    inputs = resolve(other, model).inputs
    with inputs.model.evaluating():
        latents = {name: inferred[name] for name in ("z", "library")}
        found = inputs.model.decode(latents, next(inputs.batches(np.arange(200), 200)))["X"].mean
        np.testing.assert_allclose(found, model.module.generative(**arguments)["px"].mean, rtol=1e-4)
