"""One setting governs every library's threads during a call."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest
import threadpoolctl
import torch

import vae_eval as ve
from vae_eval._call import n_threads, one_call
from vae_eval.kernels import threads


def libraries():
    return {"torch": torch.get_num_threads()} | {
        i["filepath"]: i["num_threads"] for i in threadpoolctl.threadpool_info()
    }


@pytest.fixture
def generous(monkeypatch):
    """Eight CPUs, and three threads in every library."""
    monkeypatch.setattr("joblib.cpu_count", lambda: 8)
    before = torch.get_num_threads()
    with threadpoolctl.threadpool_limits(3):
        torch.set_num_threads(3)
        yield libraries()
        torch.set_num_threads(before)


@pytest.mark.parametrize(("setting", "expected"), [(1, 1), (4, 4), (None, 3)])
def test_libraries_follow_the_setting_and_are_restored_after_an_error(atlas, generous, monkeypatch, setting, expected):
    seen = []

    def encode(x, _):
        seen.append(libraries())
        raise ZeroDivisionError

    monkeypatch.setattr(ve.settings, "n_threads", setting)
    with pytest.raises(ZeroDivisionError):
        ve.tl.probe(atlas.adata, ve.models.wrap(encode, encode, var_names=atlas.adata.var_names))
    assert set(seen[0].values()) == {expected} and libraries() == generous


def test_a_call_in_another_thread_leaves_the_libraries_to_this_one(monkeypatch):
    monkeypatch.setattr("joblib.cpu_count", lambda: 8)
    monkeypatch.setattr(ve.settings, "n_threads", 3)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(one_call()(lambda: None)).result()
        with one_call():
            assert set(libraries().values()) == {3}


def test_the_cpu_allowance_caps_the_setting_and_the_libraries(generous, monkeypatch):
    monkeypatch.setattr("joblib.cpu_count", lambda: 2)
    for setting in (None, 64):
        monkeypatch.setattr(ve.settings, "n_threads", setting)
        with one_call():
            assert set(libraries().values()) == {2}
            assert len(set(threads.run(lambda _: threading.get_ident(), range(50)))) <= 2


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_the_allowance_follows_the_affinity():
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(before)})
    try:
        assert n_threads() == 1
    finally:
        os.sched_setaffinity(0, before)


def test_results_do_not_depend_on_the_setting(atlas, generous, monkeypatch):
    monkeypatch.setattr(ve.settings, "n_threads", 1)
    pd.testing.assert_series_equal(
        atlas.judge(atlas.adata, atlas.model).scores, atlas.verdict.scores, rtol=1e-4, atol=1e-5
    )


@pytest.mark.parametrize("value", [0, -1, 1.5, "2", True])
def test_nonsense_is_refused(value):
    before = ve.settings.n_threads
    with pytest.raises((TypeError, ValueError), match="whole number of 1 or more"):
        ve.settings.n_threads = value
    assert ve.settings.n_threads == before


@pytest.mark.parametrize("module", [ve.tl, ve.pp])
def test_every_tool_is_one_call(module):
    assert [name for name in module.__all__ if not hasattr(getattr(module, name), "__wrapped__")] == []
