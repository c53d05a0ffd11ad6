import anndata as ad
import numpy as np
import pandas as pd
import pytest
import torch
from torch.distributions import Normal, Poisson

import vae_eval as ve


@pytest.fixture
def adata():
    """Counts whose types PCA separates only in part, with embeddings from perfect to useless."""
    data = ve.datasets.simulate_counts(900, 120, n_types=4, n_batches=2, type_effect=0.15, batch_effect=0.4, rng=1)
    rng = np.random.default_rng(0)
    centres = np.eye(4, 6)[data.obs["cell_type"].cat.codes]
    for name, separation in {"perfect": 20, "fair": 2.5, "twin": 2.5, "noise": 0}.items():
        data.obsm[name] = separation * centres + rng.normal(size=centres.shape)
    data.obs["donor"] = rng.choice(list("abcdef"), data.n_obs)
    return data


@pytest.fixture
def bare():
    """Make an AnnData that has an embedding `z` and no X."""

    def make(values, labels, **columns):
        obs = pd.DataFrame({"cell_type": labels, **columns}, [f"cell{i}" for i in range(len(values))])
        return ad.AnnData(obs=obs, obsm={"z": values})

    return make


@pytest.fixture
def linear_model():
    """Make a model that encodes by random projection, and decodes every cell to the mean profile, blurred or not."""

    def make(data, train_cells, *, genes=slice(None), blur=0.0):
        profile = torch.tensor(np.asarray(data.X[:, genes].sum(axis=0)).ravel() + 1.0, dtype=torch.float32)
        profile = profile ** (1 - blur) / (profile ** (1 - blur)).sum()
        weights = torch.randn(len(profile), 6, generator=torch.Generator().manual_seed(0)) / 30
        return ve.models.wrap(
            lambda x, covariates: Normal(torch.log1p(x) @ weights, 1.0),
            lambda z, covariates, library: Poisson(library * profile),
            var_names=data.var_names[genes],
            train_cells=train_cells,
        )

    return make
