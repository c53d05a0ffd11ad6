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
from vae_eval.evaluate.comparison.candidates import SCORES, Candidate, concerning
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
from vae_eval.metrics.stats import intervals
from vae_eval.protocol import perturbation as protocol
from vae_eval.protocol.judge import Judge
from vae_eval.protocol.verdict import conclude
from vae_eval.results import Estimate, Result, Verdict

CEILING = "ceiling"

_NAMES = SCORES["perturb_response"]
_BLOCKING = ("held_out_conditions", "genes_predicted", "conditions_predicted")
_NO_REFERENCE = "Some scores are not defined for a baseline or for the ceiling."
_WORST_FIRST = ("fail", "inconclusive", "pass")


@dataclass(eq=False)
class _Run:
    """One model or set of predictions, and what is kept of its latest evaluation."""

    candidate: Candidate
    setup: Setup
    predictions: Given | None
    options: Options

    def evaluate(self, genes: pd.Index | None = None, conditions: np.ndarray | None = None) -> HeldOut | None:
        with concerning(self.candidate.name):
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
    candidates: list[Candidate],
    options: Options,
    prediction_values: Values | Mapping[str, Values] | None,
    result: Result,
) -> list[Candidate]:
    """Score the candidates that predict responses. Returns further rows for the table: baselines and the ceiling."""
    assert base.screen is not None
    by_name = prediction_values if isinstance(prediction_values, Mapping) else None
    if unknown := set(map(str, by_name or ())) - {candidate.name for candidate in candidates}:
        raise ValueError(f"prediction_values names {sorted(unknown)}, which are not among the candidates.")
    runs = [
        _run(base, candidate, entry, replace(options, prediction_values=declared))  # type: ignore[arg-type]
        for candidate in candidates
        for declared in [prediction_values if by_name is None else by_name.get(candidate.name)]
        for entry in candidate.predictors
    ]
    reference = _evaluate_alike(runs, base.screen) if runs else None
    for candidate in dict.fromkeys(run.candidate for run in runs):
        _adopt(candidate, [run for run in runs if run.candidate is candidate])
    standard = None if reference is None else reference[0].result
    for candidate in candidates:
        parts = [] if candidate.stored is None else [candidate.stored, *candidate.stored.parts.values()]
        for part in (part for part in parts if part.tool == "perturb_response"):
            standard = standard or part
            _adopt_stored(candidate, part, standard)
    if standard is None:
        reasons = dict.fromkeys(f"{run.candidate.name}: {run.verdict.summary} {run.verdict.next_step}" for run in runs)
        raise ValueError(f"No candidate has a response that can be scored. {' '.join(reasons)}".strip())

    result.params |= {key: standard.params.get(key) for key in ("perturbation_key", "groupby", "scale", "n_deciding")}
    result.notes |= {key: standard.notes[key] for key in ("held_out", "left_out", "genes") if key in standard.notes}
    for run in runs:
        if run.result.params["scale"] != standard.params.get("scale"):
            run.candidate.unranked |= set(_NAMES[1:])
            result.notes["scale"] = (
                "Some candidates predict counts and others log values. Each one's skill is against the baselines on "
                "its own scale, and the other scores are ranked on one scale only."
            )
    tables = [run.result.per_perturbation.query("decides").assign(name=run.candidate.name) for run in runs]
    if tables:
        table = pd.concat(tables).set_index("name", append=True)
        columns = [name for name in ("error", "baseline_error", *_NAMES) if name in table]
        result.tables["per_perturbation"] = table[columns].groupby(level=table.index.names, sort=False).mean()
    return [] if reference is None else _references(*reference, taken={candidate.name for candidate in candidates})


def _run(base: Setup, candidate: Candidate, entry: object, options: Options) -> _Run:
    keys = base.screen
    assert keys is not None
    with concerning(candidate.name):
        if isinstance(entry, str | os.PathLike):
            labels = [keys.perturbation_key, keys.groupby, keys.folds if isinstance(keys.folds, str) else None]
            entry = read_predictions(Path(entry), labels)
        if isinstance(entry, anndata.AnnData | pd.DataFrame):
            return _Run(candidate, base, entry, options)
        cache = resolve(base.data, entry).cache
    from vae_eval.models.wrapped import Wrapped  # imports torch

    its_keys = replace(keys, extrapolates=keys.extrapolates and isinstance(cache.model, Wrapped))
    setup = replace(base, cache=cache, screen=its_keys, sizes={})
    return _Run(candidate, setup, None, replace(options, prediction_values=None, layer=None))


def _evaluate_alike(runs: list[_Run], keys: ScreenKeys) -> tuple[_Run, HeldOut] | None:
    """Evaluate every run, and again where that is needed for pairing. Returns one that can be ranked, if any can."""

    def each(chosen: list[_Run], *limits: pd.Index | np.ndarray) -> tuple[_Run, HeldOut] | None:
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


def _adopt(candidate: Candidate, runs: list[_Run]) -> None:
    """Take over the scores of a candidate's runs. Several are averaged, and their scatter widens the intervals."""
    candidate.origins = [provenance.describe(run.setup) | run.result.provenance for run in runs]
    candidate.verdict = min((run.verdict.status for run in runs), key=_WORST_FIRST.index)
    if obstacle := next(filter(None, (_obstacle(run.verdict) for run in runs)), ""):
        candidate.unranked |= set(_NAMES)
        candidate.result.notes["not_ranked"] = f"{candidate.name!r} is not ranked. {obstacle}"
    for name in (name for name in _NAMES if name in runs[0].result.estimates):
        estimates = np.array([run.result.estimates[name] for run in runs])
        value, low, high = estimates.mean(axis=0)
        scatter = intervals.of_mean(estimates[:, 0]).high - value if len(runs) > 1 else 0.0
        estimate = Estimate(value, value - math.hypot(value - low, scatter), value + math.hypot(high - value, scatter))
        reason = next((run.result.notes[name] for run in runs if name in run.result.notes), "")
        candidate.result.record(name, estimate, or_else=reason)
        if not obstacle and all(name in run.draws for run in runs):
            _, bootstrap, jackknife, unpaired, *credits = (
                np.mean(part, axis=0) for part in zip(*(run.draws[name] for run in runs), strict=True)
            )
            candidate.draws[name] = Draws(estimate, bootstrap, jackknife, math.hypot(unpaired, scatter), *credits)


def _adopt_stored(candidate: Candidate, stored: Result, standard: Result) -> None:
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


def _references(run: _Run, held_out: HeldOut, taken: set[str]) -> list[Candidate]:
    """Score each baseline as the candidates were, and add the ceiling."""
    rows = []
    for place, name in enumerate(held_out.errors.baselines):
        skill = replace(held_out.skills, as_model=place).reusing(held_out.skills).over(held_out.everything)
        baseline = Candidate(f"baseline: {name.replace('_', ' ')}", role="baseline")
        baseline.draws = _draws(run.setup, skill, held_out.scores(held_out.baseline(place)))
        for score, draws in baseline.draws.items():
            baseline.result.record(score, draws.estimate, or_else=_NO_REFERENCE)
        rows.append(baseline)
    ceiling = Candidate(CEILING, role="ceiling", unranked=set(_NAMES))
    for name in (name for name in _NAMES if name in run.result.estimates):
        ceiling.result.record(name, run.result.estimates.get(f"ceiling_{name}", math.nan), or_else=_NO_REFERENCE)
    for row in (*rows, ceiling):
        while row.name in taken:
            row.name += " (reference)"
    return [*rows, ceiling]
