import anndata
import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from torch.distributions import NegativeBinomial, Normal

import vae_eval as ve

N_CELLS, N_GENES, THETA = 1200, 300, 5.0


@pytest.fixture(scope="session")
def profiles():
    """Four types, of which the last expresses far more genes than the others."""
    rng = np.random.default_rng(0)
    rates = rng.lognormal(0, np.array([[2.0], [2.0], [2.0], [0.3]]), (4, N_GENES))
    return rates / rates.sum(axis=1, keepdims=True)


@pytest.fixture
def cells(profiles):
    """Negative binomial counts whose depths span a factor of 50. The last type is rare."""
    rng = np.random.default_rng(1)
    types = rng.choice(4, N_CELLS, p=[0.4, 0.35, 0.2, 0.05])
    means = profiles[types] * rng.lognormal(np.log(600), 0.7, (N_CELLS, 1))
    obs = pd.DataFrame(index=[f"cell_{i}" for i in range(N_CELLS)])
    obs["cell_type"] = pd.Categorical([f"type_{code}" for code in types])
    obs["batch"] = pd.Categorical(rng.choice(["a", "b", "c"], N_CELLS))
    obs["split"] = np.where(np.arange(N_CELLS) % 4, "train", "test")
    counts = rng.negative_binomial(THETA, THETA / (THETA + means)).astype(np.float32)
    return anndata.AnnData(sparse.csr_matrix(counts), obs, pd.DataFrame(index=[f"g{i}" for i in range(N_GENES)]))


@pytest.fixture
def oracle(profiles):
    """Wrap the model that made the cells, or one that knows only the first `n_types`."""

    def wrap(adata, n_types=4, **options):
        known = torch.tensor(profiles[:n_types], dtype=torch.float32)

        def encode(x, covariates):
            return Normal((x @ known.log().T).softmax(dim=1), 1e-4)

        def decode(z, covariates, library):
            return NegativeBinomial(torch.tensor(THETA), logits=(library * known[z.argmax(dim=1)] / THETA).log())

        options = {"train_cells": adata.obs_names[adata.obs["split"] == "train"], **options}
        return ve.models.wrap(encode, decode, var_names=adata.var_names, **options)

    return wrap
