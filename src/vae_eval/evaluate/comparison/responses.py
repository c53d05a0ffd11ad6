"""Compare predicted responses: on the same conditions and genes, beside the baselines and the ceiling."""

import functools
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import anndata
import numpy as np
import pandas as pd

from vae_eval.data.io.tables import read_predictions
from vae_eval.evaluate.comparison.runs import SCORES, Run, concerning, unused_name
from vae_eval.evaluate.perturbation.held_out import HeldOut, counted
from vae_eval.evaluate.perturbation.inputs.predictions import Given
from vae_eval.evaluate.perturbation.inputs.reading import Options
from vae_eval.evaluate.perturbation.inputs.scales import Values
from vae_eval.evaluate.perturbation.response import evaluate
from vae_eval.evaluate.perturbation.skill import Draws, draws_of_mean
from vae_eval.evaluate.setup import provenance
from vae_eval.evaluate.setup.arguments import resolve
from vae_eval.evaluate.setup.conditions import ScreenKeys
from vae_eval.evaluate.setup.setup import Setup
from vae_eval.protocol import perturbation as protocol
from vae_eval.protocol.judge import Judge
from vae_eval.protocol.verdict import conclude
from vae_eval.results import Result, Verdict

CEILING = "ceiling"

_NAMES = SCORES["perturb_response"]
_BLOCKING = ("held_out_conditions", "genes_predicted", "conditions_predicted")
_NO_REFERENCE = "Some scores are not defined for a baseline or for the ceiling."


@dataclass(eq=False)
class _Prediction:
    """One model or set of predictions, and what is kept of its latest evaluation."""

    source: Run
    setup: Setup
    predictions: Given | None
    options: Options

    def evaluate(self, genes: pd.Index | None = None, conditions: np.ndarray | None = None) -> HeldOut | None:
        with concerning(self.source.name):
            self.result, held_out = evaluate(
                self.setup, self.predictions, self.options, genes=genes, conditions=conditions
            )
        if genes is None:  # the verdict is that of the run by itself
            self.verdict = conclude(self.result, protocol.checks(Judge(), self.result))
        self.draws: dict[str, Draws] = {}
        if held_out is not None:
            self.rows, self.genes = held_out.errors.rows, held_out.errors.screen.design.genes
            self.draws = _draws(self.setup, held_out.skill, self.result.per_perturbation.iloc[self.rows])
        return held_out


def compare_responses(
    base: Setup,
    candidates: list[Run],
    options: Options,
    prediction_values: Values | Mapping[str, Values] | None,
    result: Result,
) -> list[Run]:
    """Score the candidates that predict responses. Returns further rows for the table: baselines and the ceiling."""
    assert base.screen is not None
    by_name = prediction_values if isinstance(prediction_values, Mapping) else None
    if unknown := set(map(str, by_name or ())) - {candidate.name for candidate in candidates}:
        raise ValueError(f"prediction_values names {sorted(unknown)}, which are not among the candidates.")
    runs = [
        _prediction(base, candidate, replace(options, prediction_values=declared))  # type: ignore[arg-type]
        for candidate in candidates
        for declared in [prediction_values if by_name is None else by_name.get(candidate.name)]
        if candidate.predictor is not None
    ]
    reference = _evaluate_alike(runs, base.screen) if runs else None
    for run in runs:
        _adopt(run)
    standard = None if reference is None else reference[0].result
    for candidate in candidates:
        parts = [] if candidate.stored is None else [candidate.stored, *candidate.stored.parts.values()]
        for part in (part for part in parts if part.tool == "perturb_response"):
            standard = standard or part
            _adopt_stored(candidate, part, standard)
    if standard is None:
        reasons = dict.fromkeys(f"{run.source.name}: {run.verdict.summary} {run.verdict.next_step}" for run in runs)
        raise ValueError(f"No candidate has a response that can be scored. {' '.join(reasons)}".strip())

    result.params |= {key: standard.params.get(key) for key in ("perturbation_key", "groupby", "scale", "n_deciding")}
    result.notes |= {key: standard.notes[key] for key in ("held_out", "left_out", "genes") if key in standard.notes}
    for run in runs:
        if run.result.params["scale"] != standard.params.get("scale"):
            run.source.unranked |= set(_NAMES[1:])
            result.notes["scale"] = (
                "Some candidates predict counts and others log values. Each one's skill is against the baselines on "
                "its own scale, and the other scores are ranked on one scale only."
            )
    tables = [run.result.per_perturbation.query("decides").assign(name=run.source.name) for run in runs]
    if tables:
        table = pd.concat(tables).set_index("name", append=True)
        columns = [name for name in ("error", "baseline_error", *_NAMES) if name in table]
        result.tables["per_perturbation"] = table[columns].groupby(level=table.index.names, sort=False).mean()
    return [] if reference is None else _references(*reference, candidates)


def _prediction(base: Setup, candidate: Run, options: Options) -> _Prediction:
    keys, entry = base.screen, candidate.predictor
    assert keys is not None
    with concerning(candidate.name):
        if isinstance(entry, str | os.PathLike):
            labels = [keys.perturbation_key, keys.groupby, keys.folds if isinstance(keys.folds, str) else None]
            entry = read_predictions(Path(entry), labels)
        if isinstance(entry, anndata.AnnData | pd.DataFrame):
            return _Prediction(candidate, base, entry, options)
        cache = resolve(base.data, entry).cache
    from vae_eval.models.wrapped import Wrapped  # imports torch

    its_keys = replace(keys, extrapolates=keys.extrapolates and isinstance(cache.model, Wrapped))
    setup = replace(base, cache=cache, screen=its_keys, sizes={})
    return _Prediction(candidate, setup, None, replace(options, prediction_values=None, layer=None))


def _evaluate_alike(runs: list[_Prediction], keys: ScreenKeys) -> tuple[_Prediction, HeldOut] | None:
    """Evaluate every run, and again where that is needed for pairing. Returns one that can be ranked, if any can."""

    def each(chosen: list[_Prediction], *limits: pd.Index | np.ndarray) -> tuple[_Prediction, HeldOut] | None:
        reference = None
        for run in chosen:
            held_out = run.evaluate(*limits)
            if held_out is not None and (
                reference is None or (_obstacle(reference[0].verdict) and not _obstacle(run.verdict))
            ):
                reference = run, held_out
        return reference

    reference = each(runs)
    masks = [run.result.per_perturbation["held_out"] for run in runs]
    if keys.held_out is None and not all(mask.equals(masks[0]) for mask in masks):
        # What one candidate was not trained on is held out for all, so that all meet the same baselines.
        held_out = list(masks[0].index[np.any(masks, axis=0)])
        for run in runs:
            run.setup = replace(run.setup, screen=replace(run.setup.screen or keys, held_out=held_out))
        reference = each(runs)
    ranked = [run for run in runs if not _obstacle(run.verdict)]
    if all(run.genes.equals(ranked[0].genes) and np.array_equal(run.rows, ranked[0].rows) for run in ranked):
        return reference
    genes = functools.reduce(pd.Index.intersection, (run.genes for run in ranked))
    rows = functools.reduce(lambda kept, run: kept[np.isin(kept, run.rows)], ranked, ranked[0].rows)
    if not len(rows):
        raise ValueError("No held-out condition has a detectable effect on the genes and the scale of every candidate.")
    return each(ranked, genes, rows)


def _obstacle(verdict: Verdict) -> str:
    """Say why a verdict's scores cannot be ranked: a leak, missing genes or conditions, or no skill at all."""
    checks = verdict.checks
    blocking = checks[checks["check"].isin(_BLOCKING) & checks["status"].isin(["fail", "inconclusive"])]
    return " ".join(blocking["reason"]) or verdict.notes.get("skill", "")


def _draws(setup: Setup, skill: Draws, table: pd.DataFrame) -> dict[str, Draws]:
    means = {name: draws_of_mean(setup, counted(table[name], name)) for name in _NAMES if name in table}
    return {"skill": skill, **means}


def _adopt(evaluated: _Prediction) -> None:
    """Take over the scores of a run."""
    run, result = evaluated.source, evaluated.result
    run.origin = provenance.describe(evaluated.setup) | result.provenance
    run.verdict = evaluated.verdict.status
    for name in (name for name in _NAMES if name in result.estimates):
        run.result.record(name, result.estimates[name], or_else=result.notes.get(name, ""))
    if obstacle := _obstacle(evaluated.verdict):
        run.unranked |= set(_NAMES)
        run.result.notes["not_ranked"] = f"{run.name!r} is not ranked. {obstacle}"
    else:
        run.draws = evaluated.draws


def _adopt_stored(candidate: Run, stored: Result, standard: Result) -> None:
    """Copy a stored result's scores. They are ranked only if it met the same baselines on the same conditions."""
    for name in (name for name in _NAMES if name in stored.estimates):
        candidate.result.record(name, stored.estimates[name], or_else=stored.notes.get(name, ""))
    candidate.verdict = stored.status if isinstance(stored, Verdict) else ""
    ours, theirs = (part.per_perturbation.query("decides").get("baseline_error") for part in (stored, standard))
    obstacle = _obstacle(stored) if isinstance(stored, Verdict) else ""
    if (
        ours is None
        or theirs is None
        or not ours.index.equals(theirs.index)
        or not np.allclose(ours, theirs, rtol=1e-3)
    ):
        obstacle = "It was scored on other conditions, genes or data, or against other baselines. Pass its predictions."
    if obstacle:
        candidate.unranked |= set(_NAMES)
        candidate.result.notes["not_ranked"] = f"{candidate.name!r} is not ranked. {obstacle}"


def _references(run: _Prediction, held_out: HeldOut, candidates: list[Run]) -> list[Run]:
    """Score each baseline as the candidates were, and add the ceiling."""
    rows = []
    for place, name in enumerate(held_out.errors.baselines):
        skill = replace(held_out.skills, as_model=place).reusing(held_out.skills).over(held_out.everything)
        baseline = Run(f"baseline: {name.replace('_', ' ')}", role="baseline")
        baseline.draws = _draws(run.setup, skill, held_out.scores(held_out.baseline(place)))
        for score, draws in baseline.draws.items():
            baseline.result.record(score, draws.estimate, or_else=_NO_REFERENCE)
        rows.append(baseline)
    ceiling = Run(CEILING, role="ceiling", unranked=set(_NAMES))
    for name in (name for name in _NAMES if name in run.result.estimates):
        ceiling.result.record(name, run.result.estimates.get(f"ceiling_{name}", math.nan), or_else=_NO_REFERENCE)
    for row in (*rows, ceiling):
        row.name = unused_name(row.name, candidates)
    return [*rows, ceiling]
