import anndata as ad
import numpy as np
import pandas as pd
import pytest

import vae_eval as ve

SMALL = {"n_singles": 14, "n_doubles": 60, "n_null": 2, "n_genes": 120, "n_cells": 40, "n_controls": 400}


@pytest.fixture(scope="session")
def simulate():
    return lambda **changes: ve.datasets.simulate_screen(**{**SMALL, **changes})


@pytest.fixture(scope="session")
def _screen(simulate):
    adata = simulate()
    ve.pp.hold_out_perturbations(adata, perturbation_key="perturbation", scheme="doubles")
    return adata


@pytest.fixture
def screen(_screen):
    """A screen with interactions, 18 of whose doubles are held out."""
    return _screen.copy()


@pytest.fixture
def truth(screen):
    return screen.varm["shifts"].T


@pytest.fixture
def held_out(screen):
    return sorted(set(screen.obs["perturbation"][screen.obs["split"] == "ood"]))


@pytest.fixture(scope="session")
def _both(simulate):
    both = simulate(n_cells=100, n_controls=800)
    ve.pp.hold_out_perturbations(both, perturbation_key="perturbation", scheme="doubles")
    return both


@pytest.fixture
def halves(_both):
    """Real cells, and a second draw of the same screen as predicted cells."""
    return _both[::2].copy(), _both[1::2].copy()


@pytest.fixture(scope="session")
def logged():
    def log_normalise(adata, total=1e4):
        counts = adata.to_df().to_numpy()
        return ad.AnnData(np.log1p(total * counts / counts.sum(axis=1, keepdims=True)), adata.obs, adata.var)

    return log_normalise


@pytest.fixture(scope="session")
def judge():
    return lambda adata, predictions=None, model=None, **options: ve.tl.perturb_response(
        adata, model, predictions=predictions, **{"perturbation_key": "perturbation", **options}
    )


@pytest.fixture(scope="session")
def cvae(_screen):
    return ve.models.CVAE.train(_screen, perturbation_key="perturbation", epochs=6)


@pytest.fixture(scope="session")
def _cell_types():
    """Three cell types, each with its own response to one stimulus, and the true shifts."""
    rng, genes, parts = np.random.default_rng(0), [f"G{i}" for i in range(80)], {}
    common = rng.normal(0, 0.4, 80)
    for seed, name in enumerate(["B", "NK", "T"]):
        shifts = pd.DataFrame([common + rng.normal(0, 0.3, 80)], ["stimulated"], genes)
        parts[name] = ve.datasets.simulate_screen(shifts=shifts, n_cells=150, n_controls=150, rng=seed)
    adata = ad.concat(parts, label="cell_type", index_unique="-")
    adata.obs["donor"] = rng.choice(list("abcd"), adata.n_obs)
    return adata, pd.concat({name: part.varm["shifts"].T for name, part in parts.items()}).swaplevel()


@pytest.fixture
def cell_types(_cell_types):
    return _cell_types[0].copy(), _cell_types[1]
