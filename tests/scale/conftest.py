import collections
import threading
from types import SimpleNamespace

import dask.array
import numpy as np
import pytest

import vae_eval as ve


@pytest.fixture(scope="session")
def _atlas():
    adata = ve.datasets.simulate_counts(1200, 60, n_types=3, n_batches=2, type_effect=0.7, depth=200)
    ve.pp.split(adata, test_size=0.3)
    adata.obsm["given"] = np.random.default_rng(0).normal(size=(adata.n_obs, 4)) + 1e6
    adata.obsm["given"][:, 0] += adata.obs["cell_type"].cat.codes
    model = ve.models.CVAE.train(adata, batch_key="batch", epochs=2)
    return SimpleNamespace(adata=adata, model=model, verdict=judge(adata.copy(), model))


@pytest.fixture
def atlas(_atlas):
    """Simulated counts, a briefly trained model, its smoke verdict from memory, and the call that gave that."""
    return SimpleNamespace(**{**vars(_atlas), "adata": _atlas.adata.copy()}, judge=judge)


def judge(adata, model):
    return ve.tl.gates(adata, model, preset="smoke", stop_early=False)


@pytest.fixture(scope="session")
def _screen():
    adata = ve.datasets.simulate_screen(n_singles=8, n_doubles=10, n_genes=50, n_cells=30, n_controls=200)
    ve.pp.hold_out_perturbations(adata, perturbation_key="perturbation", scheme="doubles")
    return adata


@pytest.fixture
def screen(_screen):
    return _screen.copy()


@pytest.fixture
def small_blocks(monkeypatch):
    """Shrink every size, so that small data take the routes of large ones."""
    for name, size in {
        "storage.matrix._BLOCK_VALUES": 2**14,
        "storage.readers._RUN_VALUES": 2**11,
        "storage.readers._GAP_VALUES": 2**6,
        "storage.readers._SPOOL_BYTES": 2**12,
        "storage.row_cache._TILE_BYTES": 2**16,
        "io.large._LARGE_VALUES": 2**8,
        "io.large._COPIED_VALUES": 2**10,
    }.items():
        monkeypatch.setattr(f"vae_eval.data.{name}", size)


@pytest.fixture
def counted():
    """Turn a matrix into Dask chunks, and count how often each is read."""

    def chunked(matrix, chunks):
        reads, lock = collections.Counter(), threading.Lock()

        def read(block, block_id=None):
            with lock:
                reads[block_id] += 1
            return block

        array = dask.array.from_array(matrix, chunks=chunks, asarray=False)
        return array.map_blocks(read, meta=array._meta, name=f"read-{id(reads)}"), reads

    return chunked
