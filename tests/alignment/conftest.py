import anndata as ad
import mudata
import numpy as np
import pandas as pd
import pytest

import vae_eval as ve


@pytest.fixture
def paired():
    """Build a MuData from embeddings by modality. Each is also its modality's X."""

    def build(labels=None, names=None, **embeddings):
        mods = {}
        for mod, z in embeddings.items():
            index = (names or {}).get(mod, [f"cell{i}" for i in range(len(z))])
            obs = pd.DataFrame({} if labels is None else {"cell_type": labels}, pd.Index(index))
            var = pd.DataFrame(index=[f"{mod}{j}" for j in range(z.shape[1])])
            mods[mod] = ad.AnnData(z.astype(np.float32), obs, var, obsm={"X_z": z})
        return mudata.MuData(mods)

    return build


@pytest.fixture
def blobs():
    """Two noisy views of 400 cells in 12 overlapping types, and the types."""
    rng = np.random.default_rng(0)
    types = rng.integers(12, size=400)
    cells = rng.normal(size=(12, 6))[types] + rng.normal(size=(400, 6))
    a, b = ((cells + rng.normal(0, 0.6, cells.shape)).astype(np.float32) for _ in range(2))
    return a, b, np.array([f"type{i}" for i in types])


@pytest.fixture
def simulated():
    mdata = ve.datasets.simulate_multimodal(600)
    ve.pp.split(mdata, test_size=0.3)
    return mdata


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == "alignment":
            item.add_marker(pytest.mark.filterwarnings("ignore::FutureWarning:mudata"))
