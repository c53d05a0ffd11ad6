"""The adapters against scvi-tools' own latents and losses."""

import mudata
import numpy as np
import pandas as pd
import pytest
import torch

import vae_eval as ve
from vae_eval.evaluate.setup.arguments import resolve
from vae_eval.metrics.alignment.matching import foscttm
from vae_eval.models import passes
from vae_eval.models.multimodal import cross_predictions, modality_latents

scvi = pytest.importorskip("scvi")
pytestmark = pytest.mark.filterwarnings("ignore")

N = 120
ROWS = np.arange(N)
COVARIATES = {"batch_key": "batch", "categorical_covariate_keys": ["donor"], "continuous_covariate_keys": ["age"]}
FIELDS = {"rna": "rna_layer", "atac": "atac_layer", "protein": "protein_layer"}


def data(*names):
    whole = ve.datasets.simulate_multimodal(N, modalities=names)
    mdata = mudata.MuData({name: whole[name][:, :60].copy() for name in names})
    rng = np.random.default_rng(0)
    mdata.obs["cell_type"] = whole.obs["cell_type"]
    mdata.obs["batch"], mdata.obs["donor"] = pd.Categorical(ROWS % 3), pd.Categorical(rng.choice(["x", "y"], N))
    mdata.obs["panel"] = pd.Categorical(np.where(ROWS % 3 == 0, "small", "large"))
    mdata.obs["age"], mdata.obs["depth"] = rng.normal(size=N), rng.uniform(0.2, 0.9, N)
    mdata.obs["size"] = rng.uniform(1, 3, N)
    return mdata


def trained(family, mdata, setup=(), **options):
    scvi.settings.seed = 0
    if isinstance(mdata, mudata.MuData):
        family.setup_mudata(mdata, modalities={FIELDS[name]: name for name in mdata.mod}, **dict(setup))
    else:
        family.setup_anndata(mdata, "proteins", **dict(setup))
    model = family(mdata, n_latent=4, n_hidden=16, **options)
    model.train(2, lr=0.01, train_size=0.7, batch_size=32, enable_progress_bar=False, accelerator="cpu")
    return model


def forward(model):
    """Run the library's own pass over all cells."""
    with torch.no_grad():
        return model.module(next(iter(model._make_data_loader(model.adata, batch_size=N))))


def our_nll(call, latents):
    """Score the library's own latent draw."""
    adapter, batch = call.model, next(call.inputs.batches(ROWS, N))
    with adapter.evaluating():
        means = {name: q.mean for name, q in adapter.encode(batch).items()}
        decoded = adapter.decode(means | latents, batch)
        present = call.inputs.present
        return {
            name: -found.log_prob(batch.values[name])[:, 0].numpy() * present(name) for name, found in decoded.items()
        }


@pytest.mark.parametrize(
    ("names", "setup", "options"),
    [
        (("rna", "atac"), {}, {}),
        (("rna", "atac", "protein"), COVARIATES, {"gene_likelihood": "nb", "encode_covariates": True}),
        (("rna", "protein"), {"batch_key": "batch"}, {"protein_dispersion": "protein-batch", "fully_paired": True}),
        (
            ("rna", "atac"),
            {"size_factor_key": ["size", "depth"]},
            {"region_factors": False, "modality_weights": "universal"},
        ),
    ],
)
def test_multivi_equals_the_library(names, setup, options):
    mdata = data(*names)
    second = mdata[names[1]]
    second.X = type(second.X)(second.X.multiply(ROWS[:, None] >= 10)) if names[1] == "atac" else second.X
    model = trained(scvi.model.MULTIVI, mdata, setup, **options)
    call, (inferred, generated, loss) = resolve(mdata, model), forward(model)
    np.testing.assert_allclose(passes.latent_means(call.inputs, ROWS), model.get_latent_representation(), atol=1e-5)
    latents = modality_latents(call.inputs, ROWS, list(names))
    nll = our_nll(call, {"z": inferred["z"], "background": generated["log_pro_back_mean"]})
    words = {"rna": ("expr", "expression"), "atac": ("acc", "accessibility"), "protein": ("pro", "protein")}
    for name in names:
        present = call.inputs.present(name)
        np.testing.assert_allclose(latents[name][present], inferred[f"qzm_{words[name][0]}"][present], atol=1e-5)
        np.testing.assert_allclose(
            nll[name], loss.reconstruction_loss[f"reconstruction_loss_{words[name][1]}"], rtol=1e-3
        )
    scores = passes.cell_scores(call.inputs, ROWS, 5, np.random.default_rng(0))
    np.testing.assert_allclose(scores.kl, loss.kl_local["kl_divergence_z"], rtol=1e-4)
    assert np.isfinite(scores.iwae).all()


def test_multivi_is_not_scored_on_proteins_outside_a_batchs_panel():
    mdata, small, none = data("rna", "protein"), ROWS % 3 == 0, ROWS % 3 == 1
    complete = mdata.copy()
    mdata["protein"].X[small, :5] = mdata["protein"].X[none] = 0
    model = trained(scvi.model.MULTIVI, mdata, {"batch_key": "batch"})
    inferred, generated, _ = forward(model)
    latents, py = {"z": inferred["z"], "background": generated["log_pro_back_mean"]}, generated["py_"]
    mixture = scvi.distributions.NegativeBinomialMixture(py["rate_back"], py["rate_fore"], py["r"], py["mixing"])
    terms = -mixture.log_prob(torch.tensor(mdata["protein"].X).float()).numpy()
    terms[small, :5] = terms[none] = 0
    np.testing.assert_allclose(our_nll(resolve(mdata, model), latents)["protein"], terms.sum(axis=1), rtol=1e-3)

    # Counts that were only hidden from training are scored in full.
    expected = -mixture.log_prob(torch.tensor(complete["protein"].X).float()).sum(dim=1).numpy()
    scored = none | (complete["protein"].X[:, :5].sum(axis=1) > 0)
    np.testing.assert_allclose(
        our_nll(resolve(complete, model), latents)["protein"][scored], expected[scored], rtol=1e-3
    )


@pytest.mark.parametrize(
    ("plain", "setup", "options"),
    [
        (False, {}, {}),
        (
            True,
            COVARIATES,
            {"gene_likelihood": "zinb", "gene_dispersion": "gene-batch", "use_observed_lib_size": False},
        ),
        (True, {"size_factor_key": "size"}, {"latent_distribution": "ln"}),
        (False, {"batch_key": "batch", "panel_key": "panel"}, {"protein_dispersion": "protein-batch"}),
    ],
)
def test_totalvi_equals_the_library(plain, setup, options):
    mdata = data("rna", "protein")
    if "batch_key" in setup:
        mdata["protein"].X[ROWS % 3 == 0, :5] = 0
    if plain:
        adata = mdata["rna"].copy()
        adata.obs, adata.obsm["proteins"] = mdata.obs.copy(), mdata["protein"].to_df()
        mdata = adata
    model = trained(scvi.model.TOTALVI, mdata, setup, empirical_protein_background_prior=False, **options)
    with torch.no_grad():
        model.module.log_per_batch_efficiency.normal_(0, 0.3)
    call, (inferred, generated, loss) = resolve(mdata, model), forward(model)
    adapter, batch = call.model, next(call.inputs.batches(ROWS, N))
    latents = {"z": inferred["untran_z"], "background": generated["log_pro_back_mean"]}
    nll = our_nll(call, latents | ({} if model.module.use_observed_lib_size else {"library": inferred["untran_l"]}))
    np.testing.assert_allclose(nll["rna"], loss.reconstruction_loss["reconst_loss_gene"], rtol=1e-3)
    np.testing.assert_allclose(nll["protein"], loss.reconstruction_loss["reconst_loss_protein"], rtol=1e-3)
    with adapter.evaluating():
        posterior = adapter.encode(batch)
        prior, (q, p) = adapter.prior(posterior, batch), adapter.dependent_latents(latents, batch)["background"]
    kl = sum(torch.distributions.kl_divergence(posterior[name], prior[name]).sum(dim=1) for name in posterior)
    np.testing.assert_allclose(kl, loss.kl_local["kl_div_z"] + loss.kl_local["kl_div_l_gene"], rtol=1e-4)
    measured = batch.values["protein"].new_ones(N, 30, dtype=bool)
    measured[ROWS % 3 == 0, :5] = "batch_key" not in setup
    theirs = torch.distributions.Normal(generated["py_"]["back_alpha"], generated["py_"]["back_beta"])
    expected = torch.distributions.kl_divergence(theirs, inferred["back_mean_prior"]) * measured
    np.testing.assert_allclose(torch.distributions.kl_divergence(q, p), expected, rtol=1e-4, atol=1e-5)

    result = ve.tl.align(mdata, model)
    assert np.isnan(result.scores["foscttm"]) and "no latent per modality" in result.notes["foscttm"]
    assert list(result.per_prediction.index) == [("rna", "protein")]
    assert np.isfinite(result.scores["prediction_pearson"])
    checks = ve.tl.gates(mdata, model, preset="smoke", stop_early=False).checks.set_index("check")
    assert checks.loc["alignment", "status"] == "skipped"


@pytest.fixture(scope="module")
def multivi():
    mdata = data("rna", "atac")
    return mdata, trained(scvi.model.MULTIVI, mdata)


def test_multivi_is_aligned_on_its_held_out_cells_and_left_as_it_was(multivi):
    mdata, model = multivi
    held_out = model.validation_indices
    latents = [model.get_latent_representation(modality=m, indices=held_out) for m in ("expression", "accessibility")]
    state, columns = torch.get_rng_state(), list(mdata.obs)
    result = ve.tl.align(mdata, model)
    assert result.scores["foscttm"] == pytest.approx(foscttm(*latents))
    assert list(result.per_prediction.index) == [("rna", "atac"), ("atac", "rna")]
    assert torch.equal(state, torch.get_rng_state()) and list(mdata.obs) == columns


def test_a_prediction_knows_nothing_of_its_target(multivi):
    mdata, model = multivi
    scrambled = mdata.copy()
    scrambled["rna"].X = scrambled["rna"].X[::-1]
    found = [
        np.concatenate([*cross_predictions(resolve(d, model).inputs, ROWS, "atac", "rna")]) for d in (mdata, scrambled)
    ]
    np.testing.assert_array_equal(*found)


def test_per_cell_weights_give_way_to_equal_ones():
    mdata = data("rna", "atac")
    inputs = resolve(mdata, trained(scvi.model.MULTIVI, mdata, modality_weights="cell")).inputs
    both = inputs.present("atac") & inputs.present("rna")
    halfway = np.mean(list(modality_latents(inputs, ROWS, ["rna", "atac"]).values()), axis=0)
    np.testing.assert_allclose(passes.latent_means(inputs, ROWS)[both], halfway[both], atol=1e-5)


def test_gates_judges_each_modality_and_the_alignment(multivi):
    mdata, model = multivi
    verdict = ve.tl.gates(mdata, model, stop_early=False)
    checks = verdict.checks.set_index("check")
    assert verdict.scores["align.foscttm"] == pytest.approx(ve.tl.align(mdata, model).scores["foscttm"])
    assert checks.loc["alignment", "status"] in ("fail", "inconclusive")  # two epochs teach it nothing
    assert all(checks[checks["gate"] == 1].index.str.contains(name).any() for name in ("rna", "atac"))
