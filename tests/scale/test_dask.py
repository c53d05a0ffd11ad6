"""With Dask-backed counts, the model and the group sums run on the active scheduler."""

import os
import pickle
import random
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import anndata
import cloudpickle
import dask
import dask.array
import numpy as np
import pandas as pd
import pytest
import scvi
import torch
import zarr
from distributed import Client, LocalCluster, get_task_stream

import vae_eval as ve
from vae_eval._call import one_call
from vae_eval.data.storage.matrix import Matrix
from vae_eval.models.resolve import adapter_for

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("small_blocks")]


def chunked(adata, chunks, dense=False):
    adata = adata.copy()
    adata.X = dask.array.from_array(adata.X.toarray() if dense else adata.X, chunks=chunks, asarray=False)
    return adata


def wrapped(adata, noticing):
    """A model with dropout, left in training mode, that calls `noticing` whenever it encodes."""
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        encoder = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(adata.n_vars, 3))
        decoder = torch.nn.Linear(3, adata.n_vars)

    def encode(x, _):
        noticing()
        return torch.distributions.Normal(encoder(x.log1p()), 0.3)

    def decode(z, _, library):
        return torch.distributions.Poisson(decoder(z).softmax(dim=1) * library)

    return ve.models.wrap(encode, decode, var_names=adata.var_names[::-1]), encoder


def same(found, expected):
    pd.testing.assert_series_equal(found.scores, expected.scores, rtol=1e-4, atol=1e-5)


def test_threads_share_the_model_without_changing_it_or_any_random_state(atlas, monkeypatch):
    monkeypatch.setattr("vae_eval.models.passes._BATCH_VALUES", 1)
    threads, unpicklable = set(), threading.Lock()
    model, encoder = wrapped(atlas.adata, lambda: unpicklable and threads.add(threading.get_ident()))
    expected = ve.tl.intrinsic(atlas.adata, model, n_importance_samples=3)
    states = torch.get_rng_state(), np.random.get_state()[1], random.getstate()
    with dask.config.set(num_workers=4):
        same(ve.tl.intrinsic(chunked(atlas.adata, (170, 25), dense=True), model, n_importance_samples=3), expected)
    assert len(threads) > 2 and all(part.training for part in encoder.modules())
    assert torch.equal(states[0], torch.get_rng_state()) and (states[1] == np.random.get_state()[1]).all()
    assert states[2] == random.getstate()


@pytest.mark.parametrize("chunks", [(64, -1), (300, 20)])
def test_group_sums_take_one_pass_on_the_active_scheduler(screen, counted, chunks):
    labels, (counts, reads), graphs = screen.obs["perturbation"], counted(screen.X, chunks), []

    def scheduler(graph, keys, **_):
        graphs.append({dask.utils.key_split(key) for key in graph.__dask_graph__()})
        return dask.get(graph, keys)

    with dask.config.set(scheduler=scheduler):
        pd.testing.assert_frame_equal(ve.metrics.profiles(counts, labels), ve.metrics.profiles(screen.X, labels))
    assert len(graphs) == 1 and "sum_groups" in graphs[0] and set(reads.values()) == {1}


def test_an_error_in_a_task_is_the_error_of_memory(atlas):
    model, encoder = wrapped(atlas.adata, lambda: None)
    encoder[1].weight.data[0, 0] = np.nan
    with pytest.raises(ValueError, match="training diverged"):
        ve.tl.probe(chunked(atlas.adata, (500, -1)), model)
    assert encoder.training


def test_no_task_has_the_model_once_a_call_is_interrupted(atlas, monkeypatch):
    monkeypatch.setattr("vae_eval.models.passes._BATCH_VALUES", 1)
    calls = []

    def noticing():
        if threading.current_thread() is not threading.main_thread():
            calls.append(None)
            if len(calls) == 1:
                time.sleep(0.1)  # while other tasks line up
                raise KeyboardInterrupt
            time.sleep(0.05)

    model, encoder = wrapped(atlas.adata, noticing)
    with ThreadPoolExecutor(4) as pool, dask.config.set(scheduler=pool):
        with pytest.raises(KeyboardInterrupt):
            ve.tl.probe(chunked(atlas.adata, (500, -1)), model)
        n_calls = len(calls)
        assert all(part.training for part in encoder.modules())
    assert len(calls) == n_calls


def test_calls_in_two_threads_give_what_each_gives_alone(atlas):
    model, encoder = wrapped(atlas.adata, lambda: time.sleep(0.01))

    def score(adata):
        return ve.tl.intrinsic(adata, model, n_importance_samples=3)

    expected = score(atlas.adata)
    with ThreadPoolExecutor(2) as pool:
        for found in pool.map(score, [atlas.adata.copy(), chunked(atlas.adata, (500, -1))]):
            same(found, expected)
    assert all(part.training for part in encoder.modules())


def test_a_function_that_mentions_the_package_can_be_sent_to_workers():
    assert pickle.loads(cloudpickle.dumps(lambda: ve.report))() is ve.report


def test_a_scvi_tools_model_travels_without_its_data(atlas):
    scvi.model.SCVI.setup_anndata(atlas.adata)
    model = scvi.model.SCVI(atlas.adata, n_hidden=8)
    model.train(1, accelerator="cpu", enable_progress_bar=False)
    adapter = adapter_for(model, atlas.adata)
    assert adapter.training.data is atlas.adata
    packed = cloudpickle.dumps(adapter.without_data())
    assert b"anndata" not in packed and b"lightning" not in packed and len(packed) < atlas.adata.X.data.nbytes
    assert pickle.loads(packed).fingerprint() == adapter.fingerprint() and adapter.training.data is atlas.adata


class Witness:
    """Leaves a file for each time that it is unpickled or called in a process, and can kill a worker once."""

    def __init__(self, folder):
        self.folder, self.home = folder, os.getpid()

    def __setstate__(self, state):
        vars(self).update(state)
        self.note("received")

    def note(self, what):
        with (self.folder / f"{what}-{os.getpid()}").open("a") as file:
            return file.write("x") and file.tell()

    def __call__(self):
        if self.note("ran") == 3 and os.getpid() != self.home:
            try:
                (self.folder / "armed").rename(self.folder / f"killed-{os.getpid()}")
            except FileNotFoundError:
                return
            os.kill(os.getpid(), signal.SIGKILL)

    def counts(self, what):
        return {int(f.name.split("-")[1]): f.stat().st_size for f in self.folder.glob(f"{what}-*")}


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_a_cluster_gives_the_same_result_although_a_worker_is_killed(atlas, screen, tmp_path, monkeypatch, request):
    monkeypatch.setattr("vae_eval.models.passes._BATCH_VALUES", 1)
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    request.addfinalizer(lambda: cloudpickle.unregister_pickle_by_value(sys.modules[__name__]))
    witness = Witness(tmp_path)
    model, _ = wrapped(atlas.adata, witness)
    expected = atlas.judge(atlas.adata, model)
    screening = {"predictions": screen.varm["shifts"].T, "perturbation_key": "perturbation"}
    atlas.adata.write_zarr(tmp_path / "atlas.zarr")
    atlas.adata.X = anndata.experimental.read_elem_lazy(zarr.open(tmp_path / "atlas.zarr")["X"], chunks=(200, -1))
    (tmp_path / "armed").touch()
    no_dashboard = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    loopback = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": no_dashboard}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, local_directory=tmp_path, **loopback) as cluster,
        Client(cluster) as client,
    ):
        same(atlas.judge(atlas.adata, model), expected)
        killed, received, ran = (witness.counts(what) for what in ("killed", "received", "ran"))
        assert len(killed) == 1 and len(ran.keys() - {os.getpid()}) >= 2
        assert received == dict.fromkeys(ran.keys() - {os.getpid()}, 1)
        assert not any(name.startswith("vae-eval") for name in cluster.scheduler.worker_plugins)

        with one_call():
            matrix, rows = Matrix.of(atlas.adata), np.arange(0, 1000, 7)
            matrix.prefetch(rows)
            assert matrix.read(rows).sum() and client.futures
        client.scheduler_info()  # futures are released on the client's loop
        assert not client.futures  # although `matrix` lives on, as it would in a traceback

        with get_task_stream(client) as stream:
            found = ve.tl.perturb_response(chunked(screen, (100, -1)), **screening)
        same(found, ve.tl.perturb_response(screen, **screening))
        assert "sum_groups" in {dask.utils.key_split(task["key"]) for task in stream.data}

        lock = threading.Lock()
        with pytest.raises(TypeError, match="cannot be sent to Dask's workers"):
            ve.tl.probe(atlas.adata, wrapped(atlas.adata, lambda: lock)[0])
