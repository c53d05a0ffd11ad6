import dataclasses
import itertools

import numpy as np
import pytest

import vae_eval as ve
from vae_eval.evaluate import gates, tasks
from vae_eval.evaluate.setup.arguments import resolve
from vae_eval.evaluate.setup.presets import PRESETS
from vae_eval.protocol import rules
from vae_eval.protocol.rule import Rule
from vae_eval.results import Result


@pytest.mark.parametrize("cap", [500, 30_000])
def test_evaluations_give_the_same_result_in_any_order(adata, model, cap):
    adata.obs["batch"] = np.arange(adata.n_obs) % 3
    preset = dataclasses.replace(PRESETS["smoke"], embedding_cells=cap, neighbour_cells=2 * cap)

    def run(order):
        setup = resolve(adata, model, label_key=None, batch_key=None, preset=preset)
        return {task.name: task.evaluate(setup) for task in order if task.applies(setup)}, setup.sizes

    expected = run(tasks.TASKS)
    assert set(expected[0]) == {task.name for task in tasks.TASKS} - {"mapping", "perturb_response", "align"}
    for order in itertools.permutations(tasks.TASKS[2:5]):
        assert run([*tasks.TASKS[:4:-1], *order, *tasks.TASKS[1::-1]]) == expected


def test_a_setup_and_its_cache_cannot_be_changed(adata, model):
    setup = resolve(adata, model)
    for owner, name in ((setup, "label_key"), (setup, "cells"), (setup, "holdout"), (setup.cache, "inputs")):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(owner, name, None)


@pytest.mark.parametrize(("threshold", "status"), [(0.01, "pass"), (100, "fail")])
def test_a_new_task_is_an_evaluation_a_row_and_a_rule(adata, model, monkeypatch, tmp_path, threshold, status):
    def evaluate(setup):
        result = Result("spread")
        result.record("spread", setup.embedding.values.std())
        return result

    def checks(judge, result):
        return [judge.score("spread", result, "spread", f"The latent's spread is {result.scores['spread']:.2f}.")]

    rule = Rule("spread", 2, "task", "The latent is spread out", "An example.", "above", threshold)
    monkeypatch.setitem(rules.TABLE, "spread", (rule,))
    monkeypatch.setitem(rules.RULES, "spread", rule)
    monkeypatch.setattr(gates, "TASKS", [*tasks.TASKS, tasks.Task("spread", evaluate, checks)])
    verdict = ve.tl.gates(adata, model)
    assert verdict.status == status and verdict.scores["spread.spread"] > 0
    ve.report(adata, tmp_path / "page.html")
    assert "spread is" in str(verdict.details()) and "spread is" in (tmp_path / "page.html").read_text()
