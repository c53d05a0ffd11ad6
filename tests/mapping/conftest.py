import numpy as np
import pytest

import vae_eval as ve


@pytest.fixture(scope="session")
def _cells():
    adata = ve.datasets.simulate_counts(1200, 120, n_types=4, n_batches=4, type_effect=0.9, batch_effect=0.05)
    adata.obs["role"] = np.where(adata.obs["batch"].isin(["batch_2", "batch_3"]), "query", "atlas")
    rng = np.random.default_rng(0)
    adata.obsm["latent"] = 4 * np.eye(8)[adata.obs["cell_type"].cat.codes] + rng.normal(size=(adata.n_obs, 8))
    return adata


@pytest.fixture
def complete(_cells):
    """Two batches are the query, and the reference has every type."""
    return _cells.copy()


@pytest.fixture
def lacking(_cells):
    """The reference lacks `type_0`, and the embedding drops that type onto `type_1`."""
    adata = _cells[(_cells.obs["role"] == "query") | (_cells.obs["cell_type"] != "type_0")].copy()
    adata.obsm["latent"][(adata.obs["cell_type"] == "type_0").to_numpy(), :2] += [-4, 4]
    return adata
