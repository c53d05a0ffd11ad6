"""Bring the results of earlier runs into a comparison, and name what was different about them."""

from typing import Any

import pandas as pd

from vae_eval.evaluate.comparison.runs import SCORES, Run, undefined_for
from vae_eval.evaluate.setup import provenance
from vae_eval.evaluate.setup.setup import Setup
from vae_eval.results import Result

Settings = dict[str, Any]

# Scores that differ in one of these answer different questions, and are not ranked together.
_DEFINING = {
    "probe": ("cells", "n_cells", "label_key", "split_key", "group_key", "n_scored"),
    "cluster": ("cells", "n_cells", "label_key", "method"),
    "mixing": ("cells", "n_cells", "batch_key", "label_key", "k", "alpha"),
}
_COLUMNS = {"label_key": "labels", "batch_key": "batches"}
_INCIDENTAL = ("seed", "preset")
_DIGESTS = {
    "cells": "other cells",
    "fingerprint": "other input values",
    "labels": "other labels",
    "batches": "other batches",
}
_NO_LIKELIHOOD = "A stored likelihood is not known to be of the same cells and genes as the rest. Pass the model."


def settings_of(result: Result) -> Settings:
    """Flatten what a result says of its data and its arguments."""
    return {**result.params, **result.provenance, **result.provenance.get("data", {})}


def refuse_stale(base: Setup, runs: list[Run]) -> None:
    """Refuse a stored result of these very cells whose labels or batches have been edited since."""
    cells = provenance.describe(base)["data"]["cells"]
    for run in runs:
        parts = {} if run.stored is None else _parts(run.stored)
        for tool in _DEFINING.keys() & parts.keys():
            settings = settings_of(parts[tool])
            for argument, digest in _COLUMNS.items():
                key = str(settings.get(argument))
                if argument not in _DEFINING[tool] or digest not in settings or settings["cells"] != cells:
                    continue
                if key in base.data.obs and provenance.column_digest(base, key) != settings[digest]:
                    raise ValueError(
                        f"The stored result {run.name!r} is stale: obs[{key!r}] has been edited since it was "
                        "computed. Run the tool again, or pass the model or the embedding itself."
                    )


def adopt_stored(runs: list[Run], present: Settings | None) -> pd.DataFrame:
    """Copy the scores of stored results, and tabulate how their settings differ from those of the `present` call.

    Where nothing is scored afresh, the first stored result of each tool sets the standard.
    """
    standards = {} if present is None else dict.fromkeys(_DEFINING, present)
    differences = _other_values(runs)
    for run in runs:
        if run.stored is None:
            continue
        parts = _parts(run.stored)
        for tool in (tool for tool in _DEFINING if tool in parts):
            run.adopt(parts[tool])
            settings = settings_of(parts[tool])
            standard = standards.setdefault(tool, settings)
            # Results from before these digests were kept have none.
            digests = [name for key, name in _COLUMNS.items() if key in _DEFINING[tool] and name in settings]
            for setting in (*_DEFINING[tool], *digests, *_INCIDENTAL):
                if setting in standard and settings.get(setting) != standard[setting]:
                    differences.append((run.name, setting, str(settings.get(setting)), str(standard[setting])))
                    run.unranked |= set() if setting in _INCIDENTAL else set(SCORES[tool])
    table = pd.DataFrame(differences, columns=["name", "setting", "value", "standard"])
    return table.drop_duplicates(ignore_index=True)


def adopt_likelihoods(runs: list[Run]) -> None:
    """Copy stored likelihoods, if there are no others and all are plainly of the same values and held-out cells.

    The model with no latent shows that: its score depends on nothing but the values, the split and the batches.
    """
    stored = {c: _parts(c.stored).get("intrinsic") for c in runs if c.stored is not None}
    undefined_for(stored, "intrinsic", _NO_LIKELIHOOD)
    parts = {c: part for c, part in stored.items() if part is not None and part.scores.notna().get("nll_null")}
    subjects = {
        (settings_of(part)["fingerprint"], part.params["n_importance_samples"], f"{part.scores['nll_null']:.6g}")
        for part in parts.values()
    }
    if len(subjects) == 1 and not any("nll_test" in run.paired for run in runs):
        for run, part in parts.items():
            run.adopt(part)


def describe_differences(differences: pd.DataFrame) -> str:
    """Put the table of differences into a sentence."""

    def phrase(row: Any) -> str:
        return _DIGESTS.get(row.setting, f"{row.setting} {row.value} instead of {row.standard}")

    by_name = differences.groupby("name", sort=False)
    phrases = [f"{name} had {', '.join(map(phrase, rows.itertuples()))}" for name, rows in by_name]
    return f"Stored results were made differently: {'; '.join(phrases)}."


def _other_values(runs: list[Run]) -> list[tuple[str, str, str, str]]:
    """List the stored results whose model read values that no live model reads, or else not those of the first."""
    stored = {c.name: settings_of(c.stored) for c in runs if c.stored is not None}
    digests = {name: each["fingerprint"] for name, each in stored.items() if each.get("model")}
    if not digests:
        return []
    models = [c.setup for c in runs if c.setup is not None and c.setup.model is not None]
    known = [provenance.describe(setup)["data"]["fingerprint"] for setup in models] or [*digests.values()][:1]
    return [(name, "fingerprint", str(each), str(known[0])) for name, each in digests.items() if each not in known]


def _parts(result: Result) -> dict[str, Result]:
    return {part.tool: part for part in (*result.parts.values(), result)}
