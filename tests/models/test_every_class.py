"""Every model class of the installed scvi-tools gets full checks, checks of its latent, or a clear refusal."""

import importlib.util

import anndata
import mudata
import numpy as np
import pandas as pd
import pytest
import scvi
import torch
from scipy.stats import sem

import vae_eval as ve
from vae_eval.evaluate.setup.arguments import resolve
from vae_eval.models import passes

pytestmark = pytest.mark.filterwarnings("ignore")

INSTALLED = {
    name: family
    for package in (scvi.model, scvi.external)
    for name, family in vars(package).items()
    if isinstance(family, type) and issubclass(family, scvi.model.base.BaseModelClass)
}
FULL = [
    *("SCVI", "SCANVI", "LinearSCVI", "CondSCVI", "PEAKVI", "POISSONVI", "TOTALVI", "MULTIVI"),
    *("CYTOVI", "DRVI", "JointEmbeddingSCVI"),
]
# With words of the reason that the verdict gives.
LATENT = {
    "AUTOZI": "global KL",
    "SysVI": "failed",
    "SCAR": "reconstruction loss",
    "SCVIVA": "reconstruction loss",
    "VIVS": "reconstruction loss",
    "MRVI": "does not give qz",
    "ContrastiveVI": "failed",
    "TOTALANVI": "failed",
    "AmortizedLDA": "no BaseModuleClass",
    "Decipher": "no BaseModuleClass",
    "RESOLVI": "no BaseModuleClass",
    "VELOVI": "one matrix",
    "METHYLVI": "one matrix",
    "METHYLANVI": "one matrix",
}
REFUSED = [
    *("CellAssign", "DestVI", "RNAStereoscope", "SpatialStereoscope", "SOLO", "Tangram"),
    *("GIMVI", "DIAGVI", "SCBASSET"),
]
N, GENES = 100, 30


def tiny():
    adata = ve.datasets.simulate_counts(N, GENES, n_types=2, n_batches=2, depth=300, type_effect=1)
    adata.X = adata.X.toarray().astype(np.float32)
    rng = np.random.default_rng(0)
    adata.obs["donor"], adata.obs["size"] = rng.choice(["x", "y"], N), adata.X.sum(axis=1) / adata.X.sum() * N
    adata.obs["rna_count_based"] = 1 / N
    adata.obsm["proteins"] = rng.poisson(20, (N, 5)).astype(np.float32)
    adata.obsm["spatial"] = adata.obsm["X_spatial"] = rng.random((N, 2))
    adata.obsm["X_scVI"] = rng.normal(size=(N, 3))
    adata.layers["half"] = rng.binomial(adata.X.astype(int), 0.5).astype(np.float32)
    adata.layers["whole"] = adata.X.copy()
    return adata


def fitted(model, **options):
    model.train(max_epochs=1, accelerator="cpu", **options)
    return model


def build(name):
    """Return tiny data and a model of them, after one step of training."""
    scvi.settings.seed = 0
    family, data = INSTALLED[name], tiny()
    batch, types = {"batch_key": "batch"}, {"labels_key": "cell_type"}
    semi, proteins = {**types, "unlabeled_category": "none"}, {"protein_expression_obsm_key": "proteins"}
    setup, options, training = batch, {}, {}
    match name:
        case "SCANVI":
            setup = batch | semi
        case "CondSCVI" | "RNAStereoscope":
            setup, options = types, {"prior": "mog"} if name == "CondSCVI" else {}
        case "RESOLVI":
            options = {"background_ratio": 0.1, "median_distance": 0.1}
        case "POISSONVI":  # which wants fragments, and so fewer twos than ones
            data.X = np.random.default_rng(0).poisson(0.5, data.shape).astype(np.float32)
        case "TOTALVI" | "TOTALANVI":
            setup = batch | proteins | (semi if name == "TOTALANVI" else {})
            options = {"empirical_protein_background_prior": False}
        case "CYTOVI" | "SysVI":
            data.X, setup = np.log1p(data.X), batch | (types if name == "CYTOVI" else {})
        case "AmortizedLDA" | "Decipher":
            setup = {}
        case "MRVI":
            setup = batch | {"sample_key": "donor"}
        case "VIVS":
            setup = batch | {"y_obsm_key": "proteins"}
        case "SCAR":
            options = {"ambient_profile": np.full((1, GENES), 1 / GENES), "gene_likelihood": "nb"}
        case "ContrastiveVI":
            training = {"background_indices": np.arange(N // 2), "target_indices": np.arange(N // 2, N)}
        case "VELOVI":
            setup = {"spliced_layer": "whole", "unspliced_layer": "half"}
        case "SCVIVA":
            family.preprocessing_anndata(data, k_nn=5, sample_key="donor")
            setup = batch | {"sample_key": "donor"}
        case "CellAssign":
            setup = {"size_factor_key": "size"}
            options = {"cell_type_markers": pd.DataFrame(np.eye(2)[np.arange(GENES) % 2], data.var_names)}
        case "MULTIVI":
            data = mudata.MuData({"rna": data[:, :20].copy(), "atac": data[:, 20:].copy()})
            family.setup_mudata(data, modalities={"rna_layer": "rna", "atac_layer": "atac"})
            return data, fitted(family(data))
        case "METHYLVI" | "METHYLANVI":
            obs, data = data.obs, mudata.MuData({"mCG": data})
            data.obs["cell_type"] = obs["cell_type"]
            labelled = semi if name == "METHYLANVI" else {}
            family.setup_mudata(data, mc_layer="half", cov_layer="whole", methylation_contexts=["mCG"], **labelled)
            return data, fitted(family(data))
        case "Tangram":
            data = mudata.MuData({"sc": data, "sp": tiny()})
            family.setup_mudata(data, modalities={"density_prior_key": "sp", "sc_layer": "sc", "sp_layer": "sp"})
            return data, fitted(family(data))
        case "SOLO":
            scvi.model.SCVI.setup_anndata(data)
            return data, fitted(family.from_scvi_model(fitted(scvi.model.SCVI(data))))
        case "DestVI" | "SpatialStereoscope":
            family.setup_anndata(data)
            reference = build("CondSCVI" if name == "DestVI" else "RNAStereoscope")[1]
            options = {"vamp_prior_p": 2} if name == "DestVI" else {}
            return data, fitted(family.from_rna_model(data, reference, **options))
        case "GIMVI":
            family.setup_anndata(data), family.setup_anndata(spatial := tiny())
            return data, fitted(family(data, spatial))
        case "SCBASSET":  # whose rows are regions
            codes = np.random.default_rng(0).integers(4, size=(GENES, 1344))
            regions = anndata.AnnData((data.X.T > 0).astype(np.float32), obsm={"dna": codes})
            family.setup_anndata(regions, dna_code_key="dna")
            model = family(regions)
            model.is_trained_ = True  # a step of its convolutions takes seconds
            return regions, model
        case "DIAGVI" if not importlib.util.find_spec("torch_geometric"):
            return data, object.__new__(family)
        case "DIAGVI":
            family.setup_anndata(data), family.setup_anndata(other := tiny())
            return data, fitted(family({"one": data, "other": other}))
    family.setup_anndata(data, **setup)
    return data, fitted(family(data, **options), **training)


def own_loss(generated, loss):
    """Return the module's negative ELBO per cell, less the penalties that MultiVI and totalVI list as KL terms."""
    penalty = loss.kl_local.get("kl_divergence_paired", torch.zeros(())).sum()
    if "per_batch_efficiency" in generated:
        penalty = -torch.distributions.LogNormal(0, 1).log_prob(generated["per_batch_efficiency"]).sum()
    return float(loss.reconstruction_loss_sum + loss.kl_local_sum - penalty) / N


def test_no_class_is_new():
    assert sorted(INSTALLED) == sorted([*FULL, *LATENT, *REFUSED])


@pytest.mark.parametrize("name", FULL)
def test_full_checks_agree_with_its_own_elbo(name):
    data, model = build(name)
    verdict = ve.tl.gates(data, model, preset="smoke", stop_early=False)
    assert verdict.scores[["intrinsic.nll_train", "intrinsic.kl_z"]].notna().all(), verdict.parts["intrinsic"].notes

    inputs, rows = resolve(data, model).inputs, np.arange(N)
    scores = [passes.cell_scores(inputs, rows, 2, np.random.default_rng(seed)) for seed in range(10)]
    ours = [(sum(each.nll.values()) + each.kl).mean() for each in scores]
    tensors = next(iter(model._make_data_loader(model.adata, batch_size=N)))
    with torch.no_grad():
        theirs = [own_loss(*model.module(tensors)[1:]) for _ in range(10)]
    error = np.hypot(sem(ours), sem(theirs))
    assert abs(np.mean(ours) - np.mean(theirs)) < 5 * error < 0.1 * abs(np.mean(theirs))


@pytest.mark.parametrize("name", LATENT)
def test_latent_checks_are_of_its_own_latent(name):
    data, model = build(name)
    verdict = ve.tl.gates(data, model, label_key="cell_type", preset="smoke", stop_early=False)
    intrinsic = verdict.parts["intrinsic"]
    assert intrinsic.scores[["nll_train", "nll_test", "kl", "kl_z", "elbo", "iwae", "recall"]].isna().all()
    assert LATENT[name] in intrinsic.notes["nll_test"] and verdict.checks["reason"].str.contains(LATENT[name]).any()
    assert verdict.status != "pass" and np.isfinite(intrinsic.scores["active_units"])
    latent = passes.latent_means(resolve(data, model).inputs, np.arange(N))
    np.testing.assert_allclose(latent, model.get_latent_representation(), atol=0.06 if "LDA" in name else 1e-4)


@pytest.mark.parametrize("name", REFUSED)
def test_refusal_names_the_class_and_a_remedy(name):
    data, model = build(name)
    with pytest.raises(TypeError, match=f"{name}.*(use_rep|wrap)"):
        ve.tl.gates(data, model, preset="smoke")
    assert "vae_eval" not in data.uns
