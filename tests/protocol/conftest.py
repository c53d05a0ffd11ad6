from types import SimpleNamespace

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.distributions import MultivariateNormal, NegativeBinomial, Normal, kl_divergence

import vae_eval as ve


class Net(nn.Module):
    def __init__(self, n_genes):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(n_genes, 48), nn.BatchNorm1d(48), nn.ReLU(), nn.Linear(48, 12))
        self.decoder = nn.Sequential(nn.Linear(6, 48), nn.ReLU(), nn.Linear(48, n_genes))
        self.log_theta = nn.Parameter(torch.ones(n_genes))

    def encode(self, x, covariates):
        mean, log_sd = self.encoder(x.log1p()).chunk(2, dim=1)
        return Normal(mean, log_sd.exp())

    def decode(self, z, covariates, library):
        log_mean = self.decoder(z).log_softmax(dim=1) + library.log()
        return NegativeBinomial(self.log_theta.exp(), logits=log_mean - self.log_theta, validate_args=False)


@pytest.fixture(scope="session")
def trained():
    """Simulated counts with a split, and a small VAE trained on its 'train' cells."""
    adata = ve.datasets.simulate_counts(1200, 120, n_types=4, type_effect=0.7, depth=400)
    ve.pp.split(adata, test_size=0.3)
    train = adata[adata.obs["split"] == "train"]
    counts = torch.tensor(train.X.toarray())
    with torch.random.fork_rng():
        torch.manual_seed(0)
        net = Net(adata.n_vars)
        optimiser = torch.optim.Adam(net.parameters(), 5e-3)
        for _ in range(700):
            x = counts[torch.randint(len(counts), (96,))]
            q = net.encode(x, {})
            fit = net.decode(q.rsample(), {}, x.sum(1, keepdim=True)).log_prob(x).sum(1)
            optimiser.zero_grad()
            (kl_divergence(q, Normal(0.0, 1.0)).sum(1) - fit).mean().backward()
            optimiser.step()

    def wrap(encode=net.encode, decode=net.decode, **options):
        options = {"var_names": adata.var_names, "train_cells": train.obs_names, "module": net, **options}
        return ve.models.wrap(encode, decode, **options)

    return SimpleNamespace(adata=adata, net=net.eval(), wrap=wrap)


@pytest.fixture
def adata(trained):
    return trained.adata.copy()


@pytest.fixture
def model(trained):
    return trained.wrap()


@pytest.fixture(scope="session")
def judged(trained):
    """Data that hold a verdict with every part, made under awkward labels."""
    adata = trained.adata.copy()
    adata.obs["cell_type"] = adata.obs["cell_type"].cat.rename_categories(["CD4/CD8", "<b>", "$x^$", "γδ T"])
    adata.obs["batch"] = np.arange(adata.n_obs) % 2
    history = {"loss": 200 + 50 * 0.7 ** np.arange(30), "val_loss": 205 + 50 * 0.7 ** np.arange(30), "kl": np.ones(30)}
    return SimpleNamespace(adata=adata, verdict=ve.tl.gates(adata, trained.wrap(history=history)))


@pytest.fixture(scope="session")
def linear_gaussian():
    """x = Wz + noise, with the exact posterior and marginal."""
    rng = np.random.default_rng(0)
    weights, noise = rng.normal(size=(12, 3)), 0.8
    values = rng.normal(size=(900, 3)) @ weights.T + noise * rng.normal(size=(900, 12))
    obs = pd.DataFrame({"split": ["train"] * 500 + ["test"] * 400}, [f"c{i}" for i in range(900)])
    adata = ad.AnnData(values.astype(np.float32), obs)
    w = torch.tensor(weights, dtype=torch.float32)
    covariance = torch.linalg.inv(torch.eye(3) + w.T @ w / noise**2)

    def wrap(widen=1.0):
        return ve.models.wrap(
            lambda x, _: MultivariateNormal(x @ w @ covariance / noise**2, covariance * widen),
            lambda z, *_: Normal(z @ w.T, noise),
            var_names=adata.var_names,
        )

    marginal = MultivariateNormal(torch.zeros(12), w @ w.T + noise**2 * torch.eye(12))
    return SimpleNamespace(adata=adata, wrap=wrap, log_p=marginal.log_prob(torch.tensor(adata.X[500:])).mean().item())
