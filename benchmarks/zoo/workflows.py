"""Sound and faulty models, put through the things that people do between training and evaluation."""

import copy
import tempfile

import anndata as ad
import numpy as np
import scvi
import torch
from torch import nn
from torch.distributions import Normal, kl_divergence

import vae_eval as ve
from benchmarks import real_data
from benchmarks.zoo import training
from benchmarks.zoo.recipes import DATASETS
from benchmarks.zoo.truth import Case, Condition

NAMES = ("kang2018_ifnb", "pbmc_zheng2017_facs", "citeseq_pbmc10k_rna_protein", "snare_cortex_rna_atac")
N_GENES = 500
SOUND = Condition("none", False)
# Condition, cells, the model's arguments, epochs and KL weight.
RECIPES = {
    "sound": (SOUND, 2400, {}, 60, 1),
    "overfitted": (Condition("overfitting", True), 600, {"n_hidden": 256, "n_latent": 20, "dropout_rate": 0}, 400, 1),
    "collapsed": (Condition("posterior_collapse", True), 1200, {}, 60, 100),
}
QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


def fit(adata, dataset, recipe, **options):
    """Train scVI on a copy of these cells."""
    _, _, arguments, epochs, kl_weight = RECIPES[recipe]
    adata = adata.copy()
    scvi.settings.seed = 0
    scvi.model.SCVI.setup_anndata(adata, batch_key=dataset.batch)
    model = scvi.model.SCVI(adata, gene_likelihood="nb", **arguments)
    plan = {"n_epochs_kl_warmup": epochs // 4, "max_kl_weight": kl_weight, "lr": 3e-3}
    model.train(**{"max_epochs": epochs, "train_size": 0.75, "plan_kwargs": plan} | QUIET | options)
    return model


def reloaded(model, adata):
    """Save a model, and load it with a copy of these cells."""
    with tempfile.TemporaryDirectory() as folder:
        model.save(folder, overwrite=True)
        return type(model).load(folder, adata.copy(), accelerator="cpu")


def trained_again(model, recipe, epochs, **options):
    """Go on training a copy of the model, under a new seed and so with a new split."""
    model = reloaded(model, model.adata)
    scvi.settings.seed = 1
    plan = {"n_epochs_kl_warmup": 1, "max_kl_weight": RECIPES[recipe][-1]}
    with tempfile.TemporaryDirectory() as folder:
        scvi.settings.logging_dir = folder
        model.train(epochs, train_size=0.75, plan_kwargs=plan, **QUIET, **options)
    return model


def wrapped(model, batch_key, **options):
    """Hand scVI's networks to `wrap`, as if they were the user's own."""
    module = copy.deepcopy(model.module)

    def batch(covariates, rows):
        return covariates[batch_key][:, None] if batch_key else torch.zeros(len(rows), 1, dtype=torch.int64)

    return ve.models.wrap(
        lambda x, covariates: module.inference(x, batch(covariates, x))["qz"],
        lambda z, covariates, library: module.generative(z, library.log(), batch(covariates, z))["px"],
        var_names=model.adata.var_names,
        module=module,
        covariates={batch_key: list(model.adata.obs[batch_key].cat.categories)} if batch_key else (),
        **options,
    )


def with_split(adata, train_cells=None):
    """Return a copy with a split column: the true one, or a new one that training knew nothing of."""
    adata = adata.copy()
    if train_cells is None:
        ve.pp.split(adata, test_size=0.25, rng=5)
    else:
        adata.obs["split"] = np.where(adata.obs_names.isin(train_cells), "train", "test")
    return adata


def scanvi(model, adata, label):
    """Go on from scVI to scANVI, on these cells."""
    semi = scvi.model.SCANVI.from_scvi_model(reloaded(model, model.adata), "Unknown", label, adata=adata.copy())
    semi.train(10, **QUIET)
    return semi


def scvi_workflows(adata, dataset, recipe):
    """Yield each workflow's name, data and model."""
    model = fit(adata, dataset, recipe)
    train_cells = adata.obs_names[model.train_indices]
    yield "as trained", adata, model
    yield "saved and loaded", adata, reloaded(model, adata)
    by_type = adata[adata.obs[dataset.label].argsort(kind="stable").to_numpy()].copy()
    yield "evaluated sorted", by_type, reloaded(model, adata)
    yield "loaded sorted", by_type, reloaded(model, by_type)
    half = adata.n_obs // 2
    partly = adata[np.r_[:half, half + np.random.default_rng(0).permutation(adata.n_obs - half)]].copy()
    yield "loaded half shuffled", partly, reloaded(model, partly)
    subset = adata[10:].copy()
    yield "evaluated on a subset", subset, reloaded(model, adata)
    yield "loaded with a subset, true split", with_split(subset, train_cells), reloaded(model, subset)
    yield "loaded with a subset, split late", with_split(subset), reloaded(model, subset)
    yield "trained twice", adata, (twice := trained_again(model, recipe, 10))
    yield "trained twice and saved", adata, reloaded(twice, adata)
    for epochs in (5, 60):
        twice = trained_again(model, recipe, epochs, enable_checkpointing=True)
        yield f"{epochs} more epochs with checkpoints", adata, twice
        yield f"{epochs} more epochs with checkpoints, saved", adata, reloaded(twice, adata)
    yield "wrapped", adata, wrapped(model, dataset.batch, train_cells=train_cells)
    yield "wrapped, true split", with_split(adata, train_cells), wrapped(model, dataset.batch)
    yield "wrapped, split late", with_split(adata), wrapped(model, dataset.batch)
    late = with_split(adata)
    yield "scANVI on a later split", late, scanvi(model, late[late.obs["split"] == "train"], dataset.label)

    split = with_split(adata)
    train = split[split.obs["split"] == "train"]
    model = fit(train, dataset, recipe, train_size=0.9)
    yield "trained on a copy, saved", split, reloaded(model, train)
    yield "scVI and scANVI on a copy", split, scanvi(model, train, dataset.label)

    copies = ad.concat([adata] * 2, index_unique="-")
    copies.X.data = np.random.default_rng(0).binomial(copies.X.data.astype(int), 0.95).astype(np.float32)
    yield "duplicated", copies, fit(copies, dataset, recipe, max_epochs=RECIPES[recipe][3] // 2)


def checkpointed(adata, dataset):
    """Train long, and restore the best epoch, which makes a sound model of it."""
    with tempfile.TemporaryDirectory() as folder:
        best = scvi.train.SaveCheckpoint(folder, monitor="elbo_validation", load_best_on_end=True)
        model = fit(adata, dataset, "overfitted", max_epochs=200, callbacks=[best], check_val_every_n_epoch=5)
    yield "best checkpoint restored", adata, model
    yield "best checkpoint restored, saved", adata, reloaded(model, adata)


def on_log_values(adata, recipe):
    """Yield a VAE trained on the squared error of log values, wrapped in each of the documented ways."""
    adata = with_split(adata)
    counts = adata.X.toarray()
    adata.X = np.log1p(counts / counts.sum(axis=1, keepdims=True) * np.median(counts.sum(axis=1)))
    train = adata[adata.obs["split"] == "train"]
    steps, kl_weight = {"sound": (600, 1), "overfitted": (4000, 0.1), "collapsed": (600, 200)}[recipe]
    width, x = RECIPES[recipe][2].get("n_hidden", 64), torch.tensor(train.X)
    torch.manual_seed(0)
    encoder = nn.Sequential(nn.Linear(N_GENES, width), nn.ReLU(), nn.Linear(width, 20))
    decoder = nn.Sequential(nn.Linear(10, width), nn.ReLU(), nn.Linear(width, N_GENES))
    optimiser = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], 3e-3)

    def encode(values, _):
        mean, log_sd = encoder(values - x.mean(dim=0)).chunk(2, dim=1)
        return Normal(mean, log_sd.clamp(-6, 3).exp())

    def decode(z, *_):
        return decoder(z) + x.mean(dim=0)

    for _ in range(steps):
        values = x[torch.randint(len(x), (128,))]
        posterior = encode(values, {})
        error = (decode(posterior.rsample()) - values).square().sum(dim=1) / (2 * x.var(dim=0).mean())
        optimiser.zero_grad()
        (error + kl_weight * kl_divergence(posterior, Normal(0.0, 1.0)).sum(dim=1)).mean().backward()
        optimiser.step()
    sd = (decode(encode(x, {}).sample()) - x).square().mean().sqrt().item()
    shared = {"var_names": adata.var_names, "train_cells": train.obs_names}
    yield "log values, means", adata, ve.models.wrap(encode, decode, decodes_means=True, **shared)
    yield "log values, one deviation", adata, ve.models.wrap(encode, lambda z, *_: Normal(decode(z), sd), **shared)


def cases(name):
    """Yield every workflow of every recipe, on one data set."""
    dataset = next(dataset for dataset in DATASETS if dataset.name == name)
    cells = real_data.variable_genes(training.split(dataset)[0], N_GENES)
    cells = cells[np.random.default_rng(0).permutation(cells.n_obs)]
    options = {"label_key": dataset.label, "batch_key": dataset.batch}
    for recipe, (truth, n_cells, *_) in RECIPES.items():
        adata = cells[:n_cells].copy()
        for workflow, data, model in scvi_workflows(adata, dataset, recipe):
            yield Case(f"{recipe}: {workflow}", truth, data, model, options)
        # These models are not told the batch, so they are not asked to mix it.
        for workflow, data, model in on_log_values(adata, recipe):
            yield Case(f"{recipe}: {workflow}", truth, data, model, {"label_key": dataset.label})
    for workflow, data, model in checkpointed(cells[:2400].copy(), dataset):
        yield Case(f"sound: {workflow}", SOUND, data, model, options)
