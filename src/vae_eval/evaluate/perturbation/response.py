"""Evaluate predicted responses: read the truth and the predictions, and choose the conditions that decide."""

import functools
import math
import zlib
from dataclasses import replace

import anndata
import numpy as np
import pandas as pd

from vae_eval.data.names import listing
from vae_eval.evaluate.perturbation import vcc
from vae_eval.evaluate.perturbation.copies import copied_profiles
from vae_eval.evaluate.perturbation.doubles import INTERACTIONS, score_doubles
from vae_eval.evaluate.perturbation.errors import BaselineErrors, fit_folds
from vae_eval.evaluate.perturbation.held_out import PAPER, HeldOut, record_seen
from vae_eval.evaluate.perturbation.inputs.predictions import Given
from vae_eval.evaluate.perturbation.inputs.reading import Options, Responses, read_responses
from vae_eval.evaluate.perturbation.inputs.screen import find_effects
from vae_eval.evaluate.perturbation.noise import prediction_noise
from vae_eval.evaluate.perturbation.scores import MEANS, Scorer, Side
from vae_eval.evaluate.setup.conditions import Design, Roles
from vae_eval.evaluate.setup.setup import Setup
from vae_eval.kernels import threads
from vae_eval.metrics.perturbation import detection
from vae_eval.metrics.perturbation.blockwise import by_rows
from vae_eval.metrics.perturbation.shifts import squares
from vae_eval.results import Result
from vae_eval.results.scores import RESPONSE, VCC

SCORES = (
    *(prefix + name for prefix in ("", "baseline_") for name in (*MEANS, *PAPER)),
    *("skill", "discrimination_p", "variety", "gene_coverage", *INTERACTIONS),
    *(f"ceiling_{name}" for name in ("skill", "r2", "pearson", *PAPER)),
    *("control_expression_r2", "control_top_expression_r2", "chance_discrimination"),
    *(f"seen_{name}" for name in MEANS),
)

_OTHER_LEVEL = 1.2
_NO_EFFECT = "no detectable effect"
_REMEDY = "Call ve.pp.hold_out_perturbations before training, or list the conditions that were left out in held_out=."


def perturb_response(setup: Setup, predictions: Given | None = None, options: Options = Options()) -> Result:
    """Score the model, or `predictions`, on the held-out conditions. See `tl.perturb_response`."""
    return evaluate(setup, predictions, options)[0]


def evaluate(
    setup: Setup,
    predictions: Given | None,
    options: Options,
    *,
    genes: pd.Index | None = None,
    conditions: np.ndarray | None = None,
) -> tuple[Result, HeldOut | None]:
    """Also return the comparison with the baselines. For pairing, it can be limited to `genes` and `conditions`."""
    keys = setup.screen
    assert keys is not None
    if options.values is None:
        logged = setup.model is not None and setup.inputs.scale(setup.model.modalities[0].name) == "log"
        options = replace(options, values="log" if logged else "counts")
    _check_arguments(setup, predictions, options)
    if options.replicate_key is not None:
        setup.cache.labels(options.replicate_key)
    responses = read_responses(setup, predictions, options, genes)
    screen = responses.screen
    perturbations = screen.design.perturbations
    params = {
        "perturbation_key": keys.perturbation_key,
        "control": list(perturbations.labels.names[[not targets for targets in perturbations.targets]]),
        **{name: getattr(keys, name) for name in ("groupby", "sep", "target_key")},
        **{name: getattr(options, name) for name in ("values", "replicate_key", "n_top", "suite")},
        "scale": "shifts" if screen.bulks is None else "log" if screen.bulks.scaling.mean_of_logs else "counts",
    }
    result = Result("perturb_response", params)
    # Scoring is many small matrix products, for which a BLAS thread pool costs more than it saves.
    with threads.serial_blas():
        held_out = _score(setup, responses, options, conditions, result)
        result.estimates = {name: result.estimates[name] for name in SCORES}
        if options.suite == "vcc":
            vcc.score(setup, responses, result)
    _add_notes(responses, result)
    result.show(RESPONSE | VCC)
    return result, held_out


def _check_arguments(setup: Setup, predictions: Given | None, options: Options) -> None:
    if (setup.model is None) == (predictions is None):
        raise ValueError("Pass either a trained model or predictions=, and not both.")
    if not isinstance(predictions, anndata.AnnData | pd.DataFrame | None):
        raise TypeError(
            "predictions must be an AnnData of predicted cells or a DataFrame of shifts (perturbations × genes), "
            f"so that it can be matched by name, not {type(predictions).__name__}."
        )
    if predictions is not None and 0 in predictions.shape:
        raise ValueError("predictions is empty. Check the filter that made it.")
    values, declared = options.values, options.prediction_values
    for name, scale in {"values": values, "prediction_values": declared or values}.items():
        if scale not in ("counts", "log", "shifts"):
            raise ValueError(f"{name} must be 'counts', 'log' or 'shifts', not {scale!r}.")
    if values == "shifts" and (predictions is None or declared not in (None, "shifts")):
        raise ValueError(
            "With values='shifts' there are no control cells to start from. Pass predicted shifts as predictions=."
        )
    if not isinstance(options.n_top, int | np.integer) or options.n_top < 1:
        raise ValueError(f"n_top must be a whole number of 1 or more, not {options.n_top!r}.")
    total = options.target_sum
    if total is not None and not (isinstance(total, int | float | np.number) and 0 < total < np.inf):
        raise ValueError(f"target_sum must be a positive number, such as 1e4, not {total!r}.")
    if options.suite not in (None, "vcc"):
        raise ValueError(f"suite must be 'vcc' or None, not {options.suite!r}.")
    if options.suite == "vcc":
        vcc.check_arguments(setup, options)


def _score(
    setup: Setup, responses: Responses, options: Options, only: np.ndarray | None, result: Result
) -> HeldOut | None:
    screen, predicted, roles = responses.screen, responses.predicted, responses.roles
    design = screen.design
    measured = screen.skip_reasons == ""
    sizes = by_rows(lambda some: squares(screen.true[some] * screen.scored[some]), *screen.true.shape)
    columns = {"kind": roles.kinds(design), "held_out": roles.held_out}
    effects = None if screen.bulks is None else find_effects(screen)
    detectable = measured & (sizes > 0)
    if screen.bulks is not None and effects is not None:
        detectable &= effects.q_values < detection.FDR
        n_cells, n_de_genes = screen.bulks.sizes[: len(sizes)], effects.significant.sum(axis=1)
        columns |= {"n_cells": n_cells, "n_de_genes": n_de_genes, "effect_q": effects.q_values}
    usable = measured & (predicted.skip_reasons == "") & (roles.held_out | roles.seen)
    decides = usable & detectable & roles.held_out
    # Conditions go by the size of their shift, so that no random draw depends on their names.
    order = np.argsort(sizes, kind="stable")
    rows, deciding = order[usable[order]], order[decides[order]] if only is None else only
    decides = np.isin(np.arange(len(sizes)), deciding)
    remarks = np.select(
        [~measured, predicted.skip_reasons != "", ~detectable],
        [screen.skip_reasons, predicted.skip_reasons, _NO_EFFECT],
        "",
    )
    table = pd.DataFrame(columns | {"detectable": detectable, "decides": decides, "remark": remarks})

    scorer = Scorer(setup, screen, effects, options.n_top)
    noise = prediction_noise(screen, predicted, rows, deciding)
    credit = noise.total
    held_out = None
    if len(deciding):
        fitted = fit_folds(screen, roles, deciding)
        errors = BaselineErrors(screen, predicted, noise, deciding, fitted.baselines, fitted.row_noise)
        replicates = None if options.replicate_key is None else setup.cache.labels(options.replicate_key)
        held_out = HeldOut(scorer, errors, fitted, columns["kind"][deciding], roles.folds[deciding], replicates)
        credit[deciding] = held_out.skills.granted
    model = Side(rows, predicted.shifts[rows], credit[rows], np.full(len(rows), noise.shared), predicted.origins)
    per_condition, top = scorer.by_condition(model)
    table = pd.concat([table, per_condition, scorer.ceilings(rows)], axis=1)
    copied = np.zeros(len(sizes), bool)
    if held_out is None:
        result.undefined(SCORES, _why_nothing_decides(design, roles, remarks))
        table["discrimination"] = np.nan
    else:
        table = pd.concat([table, held_out.record(table.loc[deciding], result)], axis=1)
        score_doubles(held_out, roles, result)
        copied[deciding] = copied_profiles(screen, effects, held_out.model, held_out.best)
        copied[deciding] |= held_out.cells is not None and held_out.cells.copied()
    seen = (roles.seen & detectable)[rows]
    if seen.any():
        table.loc[rows[seen], "discrimination"] = scorer.discrimination(model[seen])[0]
        record_seen(setup, table.loc[rows[seen]], result)
    else:
        result.undefined([f"seen_{name}" for name in MEANS], "No training condition with an effect was predicted.")
    result.record("chance_discrimination", 0.5)
    result.record("gene_coverage", responses.coverage[0])
    result.notes = {name: note for name, note in result.notes.items() if np.isnan(result.estimates[name].value)}

    unpredicted = np.flatnonzero(roles.held_out & detectable & ~usable)
    n_training = [(roles.training(fold) & measured).sum() for fold in np.unique(roles.folds[deciding])]
    result.params |= {
        "n_held_out": int(roles.held_out.sum()),
        "n_deciding": len(deciding),
        "n_folds": len(n_training),
        "n_training": int(min(n_training, default=(roles.seen & measured).sum())),
        "deciding": design.listing(np.sort(deciding)),
        "n_unpredicted": len(unpredicted),
        "unpredicted": _list_remarks(design, unpredicted, remarks),
        "unpredicted_genes": listing(responses.coverage[1]),
        "n_leaked": int(roles.leaked.sum()),
        "leaked": design.listing(np.flatnonzero(roles.leaked)),
        "leak": roles.leak,
        "leakage_checked": roles.evidence == "record",
        "n_copied": int(copied.sum()),
        "copied": design.listing(np.flatnonzero(copied)),
    }
    result.tables["per_perturbation"] = table.sort_index().set_index(design.index)
    if len(rows):
        result.tables["per_gene"] = scorer.per_gene(model, top, held_out.best if held_out else None)
    result.provenance["shifts"] = {"true": _digest(screen.true, rows), "predicted": _digest(predicted.shifts, rows)}
    return held_out


def _digest(shifts: np.ndarray, rows: np.ndarray) -> str:
    return f"{functools.reduce(lambda crc, row: zlib.crc32(shifts[row].round(4), crc), rows, 0):08x}"


def _list_remarks(design: Design, rows: np.ndarray, remarks: np.ndarray) -> str:
    """List the conditions under each of the first few remarks."""
    return "; ".join(
        f"{design.listing(rows[remarks[rows] == remark])}: {remark}" for remark in pd.unique(remarks[rows])[:3]
    )


def _why_nothing_decides(design: Design, roles: Roles, remarks: np.ndarray) -> str:
    if roles.held_out.any():
        return (
            f"No held-out condition can be scored ({_list_remarks(design, np.flatnonzero(roles.held_out), remarks)})."
        )
    if roles.leaked.any():
        return f"Every condition that was called held out was trained on. {_REMEDY}"
    within = " If they were left out in some cell types only, pass that column as groupby." * (design.groups is None)
    return f"No condition is held out, so only the fit to seen ones was scored. {_REMEDY}{within}"


def _add_notes(responses: Responses, result: Result) -> None:
    """Note what was assumed and what was left out."""
    design, bulks = responses.screen.design, responses.screen.bulks
    table = result.tables["per_perturbation"]
    notes = result.notes
    notes |= responses.predicted.notes
    if responses.roles.held_out.any():
        notes["held_out"] = responses.roles.source
    left_out = np.flatnonzero(table["held_out"] & ~table["detectable"])
    if len(left_out) and table["decides"].any():
        reasons = _list_remarks(design, left_out, table["remark"].to_numpy())
        notes["left_out"] = f"The verdict leaves out {len(left_out):,} of the held-out conditions ({reasons})."
    if unlabelled := (design.bulk_codes < 0).sum():
        notes["unlabelled"] = f"{unlabelled:,} cells have no perturbation label or no group, and were left out."
    if len(design.genes) < responses.n_genes:
        notes["genes"] = (
            f"The scores cover the {len(design.genes):,} predicted genes of the data's {responses.n_genes:,}."
        )
    if bulks is not None and bulks.scaling.mean_of_logs and not bulks.scaling.stored_log:
        notes["scale"] = (
            f"The real counts were scaled to {bulks.scaling.target_sum:,.0f} a cell and logged, like the predictions."
        )
    if bulks is not None and bulks.scaling.base != math.e:
        notes["scale"] = (
            f"The data are logarithms to base {bulks.scaling.base:g}. All shifts, given or reported, are natural ones."
        )
    if bulks is not None and bulks.scaling.mean_of_logs and (predicted := responses.predicted.bulks) is not None:
        rows = np.flatnonzero(table["decides"])
        level = predicted.means[rows].sum() / max(float(bulks.means[rows].sum()), 1e-30)
        if len(rows) and not 1 / _OTHER_LEVEL < level < _OTHER_LEVEL:
            notes["level"] = (
                f"The predicted log values are {level:.2f} times as large as the real ones. Check that both were "
                "normalised over the same genes and to the same total, and that uns['log1p'] gives the base of each."
            )
    absent = sorted(set().union(*design.conditions.targets) - set(design.conditions.columns))
    if absent and design.conditions.columns:
        notes["targets"] = (
            f"These targets are not among the genes, so the linear baseline cannot use them: {listing(absent)}."
        )
