from typing import NamedTuple

import anndata
import numpy as np
import pytest

import vae_eval as ve
from vae_eval.cli import main


class Outcome(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Run `vae-eval` in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit:
            main([str(argument) for argument in arguments])
        return Outcome(exit.value.code, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    adata = ve.datasets.simulate_counts(1500, 100, n_types=4, n_batches=2, type_effect=0.8)
    adata.obsm["noise"] = np.random.default_rng(0).normal(size=(adata.n_obs, 5))
    ve.pp.split(adata)
    path = tmp_path_factory.mktemp("data") / "my cells.h5ad"
    adata.write_h5ad(path)
    return path


@pytest.fixture(scope="session")
def cvae(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cvae")
    ve.models.CVAE.train(anndata.read_h5ad(data), batch_key="batch").save(folder)
    return folder
