"""One setting governs every library's threads during a call."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import threadpoolctl
import torch

import vae_eval as ve
from vae_eval._call import n_threads, one_call
from vae_eval._team import Memo
from vae_eval.kernels import threads
from vae_eval.models.runtime import sharing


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


def test_idle_threads_help_with_nested_work(generous):
    together = threading.Barrier(8, timeout=20)
    arrivals = threads.run(lambda n: threads.run(lambda _: together.wait(), range(n)), [0, 8, 0])
    assert sorted(arrivals[1]) == list(range(8))


def test_a_thread_that_waits_for_a_value_helps_to_compute_it(generous, monkeypatch):
    monkeypatch.setattr(ve.settings, "n_threads", 2)
    memo, together, computed = Memo(), threading.Barrier(2, timeout=20), []

    def compute():
        computed.append(threads.run(lambda _: together.wait(), range(2)))
        return object()

    assert len(set(threads.run(lambda _: memo.get("key", compute), range(3)))) == len(computed) == 1


def test_no_more_threads_work_at_once_than_were_asked_for(generous, monkeypatch):
    monkeypatch.setattr(ve.settings, "n_threads", 3)
    memo, at_work, counts = Memo(), set(), []

    def leaf(number):
        at_work.add(threading.get_ident())
        time.sleep(0.001)
        counts.append(len(at_work))
        at_work.remove(threading.get_ident())
        return number

    def branch(number):
        return sum(memo.get(number % 3, lambda: threads.run(leaf, range(20)))) + sum(threads.run(leaf, range(number)))

    assert threads.run(branch, range(12)) == [190 + sum(range(number)) for number in range(12)]
    assert max(counts) <= 3


def test_the_first_item_s_error_is_raised_whichever_comes_first(generous):
    failed = threading.Event()

    def work(number):
        if number == 0:
            failed.wait(20)
        failed.set()
        raise ValueError(number)

    with pytest.raises(ValueError, match="0"):
        threads.run(work, range(2))


@pytest.mark.parametrize("interrupted", [0, 1])
def test_an_interrupt_stops_every_thread(generous, interrupted):
    done, before = [], threading.active_count()

    def work(number):
        if number == interrupted:
            raise KeyboardInterrupt
        threads.run(lambda _: done.append(time.sleep(0.01)), range(10_000))

    with pytest.raises(KeyboardInterrupt):
        threads.run(work, range(3))
    assert len(done) < 10_000 and threading.active_count() <= before and libraries() == generous


def test_threads_draw_what_each_would_draw_alone(generous):
    module = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Dropout().eval())

    def draw(seed):
        sharing.seed(seed, torch.device("cpu"))
        ones, kinds = torch.ones(500), torch.distributions
        sources = kinds.Normal(ones, 1), kinds.Gamma(ones, 1), kinds.Categorical(torch.ones(500, 3))
        draws = [source.sample() for source in sources * 3] + [sources[0].rsample(), ones.clone().uniform_()]
        return torch.stack([*draws, torch.nn.functional.gumbel_softmax(ones)]).numpy()

    def beside_others(seed):
        with sharing.beside_others(), sharing.evaluation_mode(module):
            return draw(seed) * module(torch.ones(500)).numpy()

    with torch.random.fork_rng([]):
        expected = [draw(seed) for seed in range(24)]
    before = torch.get_rng_state()
    np.testing.assert_allclose(threads.run(beside_others, range(24)), expected, rtol=1e-5)
    assert torch.equal(torch.get_rng_state(), before) and [part.training for part in module] == [True, False]


@pytest.mark.parametrize("value", [0, -1, 1.5, "2", True])
def test_nonsense_is_refused(value):
    before = ve.settings.n_threads
    with pytest.raises((TypeError, ValueError), match="whole number of 1 or more"):
        ve.settings.n_threads = value
    assert ve.settings.n_threads == before


@pytest.mark.parametrize("module", [ve.tl, ve.pp])
def test_every_tool_is_one_call(module):
    assert [name for name in module.__all__ if not hasattr(getattr(module, name), "__wrapped__")] == []
