"""Say what to do next, in words and, where the model's make is known, as code."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import pandas as pd

from vae_eval.protocol.advice import causes
from vae_eval.protocol.advice.causes import Case, Fix
from vae_eval.protocol.advice.run import Run
from vae_eval.protocol.flags import FLAGS
from vae_eval.protocol.judge import HOLD_OUT_MORE, Check
from vae_eval.results.recipe import literal

_WARM_UP_SHARE = 0.25
_USUAL_TRAIN_SIZE = 0.9
_LARGE_TEST_SIZE = 0.3
_SCORED_CELLS = 2000
_TRAIN = "Train a new model"
_TASKS_OF_THEIR_OWN = ("mapping", "perturbation", "alignment")


class Advice(NamedTuple):
    """The next step: its `text`, any `code` that follows it, and the settings that this `changes`."""

    text: str
    code: str = ""
    changes: pd.DataFrame | None = None


def with_root_causes(checks: Sequence[Check], run: Run | None) -> list[Check]:
    """Rename `undertrained` where the poor fit is owed to a setting that no length of training overcomes."""
    case = _case(run, checks) if run else None
    if case is None or case.status("loss_settled") == "fail":
        return list(checks)
    flag = "undertrained"
    if causes.heavy_kl(case):
        flag = "posterior_collapse"
    elif 0 < case.run.n_latent <= causes.TINY_LATENT and case.status("loss_settled") == "pass":
        flag = "uninformative_latent"
    return [replace(check, flag=flag) if check.flag == "undertrained" else check for check in checks]


class Adviser:
    """The advice on one model. Without a `run`, it is the general advice of each flag."""

    def __init__(self, checks: Sequence[Check], run: Run | None) -> None:
        self._checks, self._run = checks, run

    @property
    def knows_the_run(self) -> bool:
        """Whether the model's settings and history are both known."""
        return self._run is not None and self._run.recipe is not None and self._run.epochs > 0

    def action(self, flag: str) -> str:
        """Advise on one flag."""
        if not (found := self._fixes(flag)):
            return self._without_fix(flag)
        return f"{_findings(found)} Train a new model with {self._in_words(found)}."

    def next_step(self, flags: Sequence[str], *, lead: str = "", limited: bool = False, usable: bool = False) -> Advice:
        """Advise on all flags at once, after a `lead` that says what else to do.

        A use that is `limited` is looked into even without a flag. An unfinished warm-up is always named.
        """
        found = [fix for flag in flags for fix in self._fixes(flag)]
        if flags and not self._fixes(flags[0]):
            lead = f"{lead} {self._without_fix(flags[0])}".strip()
        if limited and not found and self._run is not None:
            lead = f"{lead} {causes.cost_of_covariates(_case(self._run, self._checks))}".strip()
        order = "To improve on it, train a new model" if usable else _TRAIN
        return self._retrain(lead, found + self._fixes("") * limited, order)

    def settle(self, check: Check, remedy: str, flags: Sequence[str]) -> Advice:
        """Advise on a check that failed without a flag, or could not be decided."""
        run, found = self._run, [fix for flag in flags for fix in self._fixes(flag)]
        if run is None:
            return Advice(remedy)
        if check.rule.name == "model_runs" and run.recipe is not None and (rate := run.recipe.value("lr")):
            finding = "Training diverged, or these are not the model's data."
            return self._retrain("", [Fix(finding, "a lower learning rate", {"lr": float(f"{rate / 10:.2g}")})])
        if remedy.startswith(HOLD_OUT_MORE) and not run.lacks_training_cells:
            found += self._fixes("")
            if run.n_test < min(_SCORED_CELLS, 0.9 * _LARGE_TEST_SIZE * run.n_cells):
                finding = f"{run.n_test:,} held-out cells are too few to decide."
                words = f"{_LARGE_TEST_SIZE:.0%} of the cells held out (ve.pp.split with test_size={_LARGE_TEST_SIZE})"
                found.append(Fix(finding, words, {"test_size": _LARGE_TEST_SIZE}))
            borderline = "The model lies so near the threshold that no setting is likely to settle it."
            return self._retrain("" if found else borderline, found)
        if check.rule.gate == 1 and (check.rule.name == "held_out_cells" or not run.n_test) and run.recipe is not None:
            faulty = bool(found or causes.few_cells(_case(run, self._checks)))
            found += self._fixes("")
            if faulty:  # a new model is needed anyway, and its held-out cells will be known
                return self._retrain("", found)
            found.append(Fix("", "", {}))
            return self._retrain("", found, f"{remedy} Otherwise train a new model, and call train() only once")
        return self._retrain(remedy, found)

    def _fixes(self, flag: str) -> list[Fix]:
        behind = [check for check in self._checks if check.flag == flag]
        if self._run is None or (behind and all(check.rule.use in _TASKS_OF_THEIR_OWN for check in behind)):
            return []
        case = _case(self._run, self._checks, flag)
        # A check's own advice takes for granted that the model has been trained.
        if behind and all(check.action for check in behind) and not (case.run.recipe and causes.short(case)):
            return []
        return causes.fixes(case)

    def _without_fix(self, flag: str) -> str:
        """Fall back on the general advice, unless the model is known to have followed it."""
        behind, run = [check for check in self._checks if check.flag == flag], self._run
        if action := next((check.action for check in behind if check.action), ""):
            return action
        if run is None or all(check.rule.use in _TASKS_OF_THEIR_OWN for check in behind):
            return FLAGS[flag].action
        known = {"batch_effect": run.has_batch, "dispersion_mismatch": True, "undertrained": run.epochs > 0}
        return known.get(flag, not math.isnan(run.kl_weight)) * FLAGS[flag].otherwise or FLAGS[flag].action

    def _retrain(self, lead: str, found: list[Fix], order: str = _TRAIN) -> Advice:
        run = self._run
        if run is not None and (warm_up := causes.unfinished_warm_up(_case(run, self._checks))):
            found = [*found, warm_up]
        if run is None or not found:
            return Advice(lead)
        text = " ".join(filter(None, [lead, _findings(found), order]))
        changes = _changes(run, found)
        if not (code := _code(run, changes)):
            return Advice(f"{text} with {self._in_words(found)}.")
        was = _settings_then(run)
        rows = [(name, literal(was.get(name)), literal(value)) for name, value in changes.items()]
        return Advice(f"{text}:", code, pd.DataFrame(rows, columns=["setting", "was", "advised"]).set_index("setting"))

    def _in_words(self, found: Sequence[Fix]) -> str:
        if self._run is not None and self._run.recipe is not None:
            was = _settings_then(self._run)
            changes = _changes(self._run, found).items()
            settings = [f"{name}={literal(value)}" for name, value in changes if value != was.get(name)]
            if settings and all(fix.changes for fix in found):
                return ", ".join(settings)
        return ", and ".join(dict.fromkeys(fix.words for fix in found if fix.words)) or "the same settings"


def _case(run: Run, checks: Sequence[Check], flag: str = "") -> Case:
    """Index the checks by name. Of several modalities' checks, one with a flag stands for all."""
    return Case(run, {check.rule.name: check for check in sorted(checks, key=lambda check: bool(check.flag))}, flag)


def _findings(found: Sequence[Fix]) -> str:
    findings = list(dict.fromkeys(fix.finding for fix in found if fix.finding))
    if any("warm-up" in finding for finding in findings):  # which has given the epochs
        findings = [finding for finding in findings if not finding.startswith("Training was")]
    return " ".join(findings)


def _settings_then(run: Run) -> dict[str, Any]:
    """Return the settings of the model in hand, as far as they are known."""
    assert run.recipe is not None
    measured = {
        "max_epochs": run.epochs or None,
        "max_kl_weight": None if math.isnan(run.kl_weight) else float(f"{run.kl_weight:.3g}"),
        "n_epochs_kl_warmup": None,
        "test_size": round(1 - run.n_train / run.n_cells, 2) if run.n_train else None,
    }
    return {name: setting.value for name, setting in run.recipe.settings.items()} | measured


def _changes(run: Run, found: Sequence[Fix]) -> dict[str, Any]:
    """Merge the fixes, of which the first has the say, into settings that this family has."""
    if run.recipe is None:
        return {}
    settings = run.recipe.settings
    changes = {name: value for fix in reversed(found) for name, value in fix.changes.items()}
    if sizes := [fix.changes["test_size"] for fix in found if "test_size" in fix.changes]:
        changes["test_size"] = max(sizes)
    epochs = changes.pop("epochs", 0) or run.epochs or run.sound_epochs()
    if run.pretrained:  # the new model starts from nothing
        epochs = max(epochs, run.sound_epochs())
    changes["max_epochs" if "max_epochs" in settings else "epochs"] = epochs
    changes["n_epochs_kl_warmup"] = math.ceil(_WARM_UP_SHARE * epochs)
    return {name: value for name, value in changes.items() if name in settings or name == "test_size"}


def _code(run: Run, changes: Mapping[str, Any]) -> str:
    """Write the lines that train a new model. A second `train()` would split afresh, and leave no cell held out."""
    if (recipe := run.recipe) is None or not run.data:
        return ""
    changes, before, data, key = dict(changes), [], run.data, run.split_key
    train_values = run.train_values
    test_size = changes.pop("test_size", None)
    if test_size and (key is not None or "train_size" not in recipe.settings):
        options = {"test_size": test_size, "stratify": run.label_key, "key_added": None if key == "split" else key}
        written = [f"{name}={literal(value)}" for name, value in options.items() if value is not None]
        before.append(f"ve.pp.split({', '.join([data, *written])})")
        train_values = ["train"]
    rows = ":"
    if "split_key" in recipe.settings:
        changes["split_key"] = None if key == "split" else key
    elif key is not None:
        test = f" == {literal(train_values[0])}" if len(train_values) == 1 else f".isin({literal(train_values)})"
        rows = f"{data}.obs[{literal(key)}]{test}"
    else:
        share = 1 - test_size if test_size else min(run.n_train / run.n_cells or 1, _USUAL_TRAIN_SIZE)
        changes["train_size"] = None if (share := float(f"{share:.2g}")) == _USUAL_TRAIN_SIZE else share
    if rows != ":" or run.has_other_genes or run.lacks_training_cells:
        subset = f"[{rows}, {recipe.genes}]" if run.has_other_genes else f"[{rows}]" * (rows != ":")
        before.append(f"cells = {data}{subset}.{'to_memory' if run.on_disk else 'copy'}()")
        data = "cells"
    if run.training.params.get("kl_weight_rising") and run.kl_weight < 1:
        changes["max_kl_weight"] = None if changes.get("max_kl_weight", 1) == 1 else changes["max_kl_weight"]
    elif 0 < run.kl_weight != 1:  # the user's own choice stands, unless it is at fault
        changes.setdefault("max_kl_weight", float(f"{run.kl_weight:.3g}"))
    return recipe.code(data, changes, before)
