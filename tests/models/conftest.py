import logging

import numpy as np
import pytest
import scvi
import torch

import vae_eval as ve


@pytest.fixture(autouse=True)
def unseeded():
    """Give scvi-tools its default of no seed, under which every `train()` splits afresh."""
    seed, scvi.settings.seed = scvi.settings.seed, None
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    torch.manual_seed(0)
    yield
    scvi.settings.seed = seed


@pytest.fixture
def cells():
    """200 cells with every kind of column that a model can be set up with."""
    adata = ve.datasets.simulate_counts(200, 60, n_types=3, n_batches=3, depth=300, type_effect=1)
    rng = np.random.default_rng(0)
    adata.obs["donor"] = rng.choice(["x", "y"], 200)
    adata.obs["age"] = rng.normal(size=200)
    adata.obs["size"] = rng.lognormal(1, 0.2, 200)
    adata.obs["given"] = np.where(rng.random(200) < 0.5, adata.obs["cell_type"].astype(str), "hidden")
    return adata


@pytest.fixture
def train():
    """Train briefly. `held_out` (a mask) replaces scvi-tools' random split."""

    def train(model, epochs=2, held_out=None, **options):
        if held_out is not None:
            rows = [np.flatnonzero(~np.asarray(held_out)), np.flatnonzero(held_out), np.empty(0, int)]
            options["datasplitter_kwargs"] = {"external_indexing": rows}
        model.train(max_epochs=epochs, accelerator="cpu", enable_progress_bar=False, **options)
        return model

    return train


@pytest.fixture
def fit(train):
    """Set up, build and train a model."""

    def fit(adata, family=scvi.model.SCVI, setup=None, model=None, **options):
        family.setup_anndata(adata, **{"batch_key": "batch", **(setup or {})})
        return train(family(adata, **{"n_hidden": 32, "n_latent": 4, **(model or {})}), **options)

    return fit


@pytest.fixture
def reload(tmp_path):
    """Save a model and load it again, with these data or none."""

    def reload(model, adata):
        model.save(tmp_path / "model", overwrite=True)
        return type(model).load(str(tmp_path / "model"), False if adata is None else adata, accelerator="cpu")

    return reload
