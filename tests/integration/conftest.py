import anndata as ad
import numpy as np
import pytest


def _blobs(n=600, *, n_labels=3, shares=(0.5, 0.5), shift=0.0, separation=3.0, n_dims=10, seed=0):
    """Labels `separation` apart. Batches lie `shift` apart in obsm["latent"], and far apart in X."""
    rng = np.random.default_rng(seed)
    labels, batches = np.arange(n) % n_labels, rng.choice(len(shares), n, p=shares)
    noise, axes = rng.normal(size=(n, n_dims)), np.eye(n_dims)
    types, moves = separation * axes[labels], axes[-1 - batches]
    adata = ad.AnnData(np.float32(noise + 3 * axes[labels] + 6 * moves))
    adata.obs["cell_type"], adata.obs["batch"] = np.char.mod("type %d", labels), np.char.mod("batch %d", batches)
    adata.obsm["latent"] = np.float32(noise + types + shift * moves)
    return adata


@pytest.fixture(scope="session")
def blobs():
    return _blobs
