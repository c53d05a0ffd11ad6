"""Evaluate predicted responses: read the truth and the predictions, and choose the conditions that decide."""

import functools
import zlib

import anndata
import numpy as np
import pandas as pd
from scipy.stats import false_discovery_control

from vae_eval.data.labels import Labels
from vae_eval.data.names import listing
from vae_eval.data.storage.matrix import Matrix
from vae_eval.evaluate.perturbation import predictions as given
from vae_eval.evaluate.perturbation.predictions import Predictions
from vae_eval.evaluate.perturbation.scores import MEANS, Scorer, score_held_out
from vae_eval.evaluate.perturbation.screen import Screen, Values, screen_of_cells, screen_of_shifts
from vae_eval.evaluate.setup.conditions import Design, Roles, find_roles
from vae_eval.evaluate.setup.setup import Setup
from vae_eval.kernels import threads
from vae_eval.metrics.perturbation import detection
from vae_eval.metrics.perturbation.blockwise import by_rows, table_of
from vae_eval.metrics.perturbation.shifts import squares
from vae_eval.results import Result
from vae_eval.results.scores import RESPONSE

_NO_EFFECT = "no detectable effect"
_REMEDY = "Call ve.pp.hold_out_perturbations before training, or list the conditions that were left out in held_out=."


def perturb_response(
    setup: Setup,
    *,
    predictions: anndata.AnnData | pd.DataFrame | None = None,
    values: Values | None = None,
    prediction_values: Values | None = None,
    layer: str | None = None,
    replicate_key: str | None = None,
    n_top: int = 20,
) -> Result:
    """Score the model, or `predictions`, on the held-out conditions. See `tl.perturb_response`.

    Without `values`, as in the gates, a model is judged on the scale that it reads.
    """
    keys = setup.screen
    assert keys is not None
    if values is None:
        logged = setup.model is not None and setup.inputs.scale(setup.model.modalities[0].name) == "log"
        values = "log" if logged else "counts"
    _check_arguments(setup, predictions, values, prediction_values, n_top)
    perturbations, groups = keys.read(setup.cache, needs_control=values != "shifts")
    replicates = None if replicate_key is None else setup.cache.labels(replicate_key)
    if isinstance(predictions, anndata.AnnData) and "shifts" in (values, prediction_values):
        predictions = given.as_table(predictions, keys)
    # A model names its genes, so a screen past the limits is refused before its counts are read.
    design = None if setup.model is None else Design.of(perturbations, groups, setup.model.modalities[0].features)
    matrix = _matrix(setup, predictions, layer)
    design = design or Design.of(perturbations, groups, matrix.features)
    screen = (
        screen_of_shifts(design, matrix)
        if values == "shifts"
        else screen_of_cells(setup, design, matrix, values, replicates)
    )

    if predictions is None:
        from vae_eval.evaluate.perturbation.decoded import from_model  # imports torch

        roles = find_roles(setup.cache, design, keys, setup.split_key, None)
        predicted = from_model(setup, screen, roles, keys)
    else:
        if isinstance(predictions, pd.DataFrame):
            predicted = given.from_table(predictions, screen)
        else:
            predicted = given.from_cells(predictions, screen, keys, layer, prediction_values)
        roles = find_roles(setup.cache, design, keys, setup.split_key, predicted.skip_reasons == "")

    controls = list(perturbations.labels.names[[not targets for targets in perturbations.targets]])
    params = {"perturbation_key": keys.perturbation_key, "control": controls, "groupby": keys.groupby, "values": values}
    result = Result("perturb_response", {**params, "sep": keys.sep, "replicate_key": replicate_key, "n_top": n_top})
    # Scoring is many small matrix products, for which a BLAS thread pool costs more than it saves.
    threads.run(lambda _: _score(setup, screen, predicted, roles, replicates, result), [None])
    _add_notes(setup, screen, predicted, roles, result)
    result.show(RESPONSE)
    return result


def _check_arguments(
    setup: Setup,
    predictions: anndata.AnnData | pd.DataFrame | None,
    values: str,
    prediction_values: str | None,
    n_top: int,
) -> None:
    if (setup.model is None) == (predictions is None):
        raise ValueError("Pass either a trained model or predictions=, and not both.")
    if not isinstance(predictions, anndata.AnnData | pd.DataFrame | None):
        raise TypeError(
            "predictions must be an AnnData of predicted cells or a DataFrame of shifts (perturbations × genes), "
            f"so that it can be matched by name, not {type(predictions).__name__}."
        )
    if predictions is not None and 0 in predictions.shape:
        raise ValueError("predictions is empty. Check the filter that made it.")
    for name, scale in {"values": values, "prediction_values": prediction_values or values}.items():
        if scale not in ("counts", "log", "shifts"):
            raise ValueError(f"{name} must be 'counts', 'log' or 'shifts', not {scale!r}.")
    if values == "shifts" and (predictions is None or prediction_values not in (None, "shifts")):
        raise ValueError(
            "With values='shifts' there are no control cells to start from. Pass predicted shifts as predictions=."
        )
    if not isinstance(n_top, int | np.integer) or n_top < 1:
        raise ValueError(f"n_top must be a whole number of 1 or more, not {n_top!r}.")


def _matrix(setup: Setup, predictions: anndata.AnnData | pd.DataFrame | None, layer: str | None) -> Matrix:
    """Find the real values. Against cells, decoded or given, both sides are normalised over the genes they share."""
    data = setup.data
    if setup.model is not None:
        modality = setup.model.modalities[0]
        if layer not in (None, modality.layer):
            raise ValueError(f"layer={layer!r}, but a model is judged on the values that it reads. Leave layer out.")
        matrix = setup.inputs.matrices[modality.name]
        if modality.mod is not None and not data[modality.mod].obs_names.equals(data.obs_names):
            raise ValueError(
                f"Shifts are taken in mdata[{modality.mod!r}], which must hold every cell, in the MuData's order."
            )
        return matrix
    if hasattr(data, "mod"):
        raise TypeError(f"Predictions are scored on one modality: pass, say, mdata[{next(iter(data.mod))!r}].")
    matrix = Matrix.of(data, layer)
    if not isinstance(predictions, anndata.AnnData):
        return matrix
    return matrix.select(given.common_genes(matrix.features, predictions.var_names)[0])


def _score(
    setup: Setup, screen: Screen, predicted: Predictions, roles: Roles, replicates: Labels | None, result: Result
) -> None:
    design = screen.design
    scored = design.conditions.scored(len(design.genes)) & predicted.genes
    measured = screen.skip_reasons == ""
    sizes = by_rows(lambda some: squares(screen.true[some] * scored[some]), *scored.shape)
    table = pd.DataFrame({"kind": roles.kinds(design), "held_out": roles.held_out})
    significant = None
    detectable = measured & (sizes > 0)
    if (cells := screen.cells) is not None:
        cells.compared = predicted.genes
        q_values = np.full(len(table), np.nan)
        for group in np.unique(design.conditions.groups[measured]):
            rows = np.flatnonzero(measured & (design.conditions.groups == group))
            q_values[rows] = cells.effect_p_values(rows, scored)
        q_values[measured] = false_discovery_control(q_values[measured])
        significant = table_of(lambda some: cells.significant(some) & scored[some], *scored.shape, dtype=bool)
        detectable &= q_values < detection.FDR
        n_de_genes = significant.sum(axis=1) * measured
        table = table.assign(n_cells=cells.sizes[: len(table)], n_de_genes=n_de_genes, effect_q=q_values)
    usable = measured & (predicted.skip_reasons == "") & (roles.held_out | roles.seen)
    remarks = np.select(
        [~measured, predicted.skip_reasons != "", ~detectable],
        [screen.skip_reasons, predicted.skip_reasons, _NO_EFFECT],
        "",
    )
    table = table.assign(detectable=detectable, decides=usable & detectable & roles.held_out, remark=remarks)

    # Conditions go by the size of their shift, so that no random draw depends on their names.
    order = np.argsort(sizes, kind="stable")
    rows, deciding = order[usable[order]], order[table["decides"].to_numpy()[order]]
    scorer = Scorer(setup, screen, predicted, scored, significant, result.params["n_top"])
    per_condition, top = scorer.by_condition(rows)
    table = table.join([per_condition, scorer.ceilings(rows)])
    baseline = screen.true[:0]
    if len(deciding):
        against_baseline, baseline = score_held_out(
            scorer, table, deciding, np.flatnonzero(roles.seen & measured), replicates, result
        )
        table = table.join(against_baseline)
    else:
        result.undefined([*MEANS, "skill", "discrimination_p", "variety"], _why_nothing_decides(design, roles, remarks))
        table["discrimination"] = np.nan
    seen = rows[(roles.seen & detectable)[rows]]
    if len(seen):
        table.loc[seen, "discrimination"] = scorer.discrimination(seen, predicted.shifts[seen])[0]
        scorer.record_means(result, table.loc[seen], "seen_")

    unpredicted = np.flatnonzero(roles.held_out & detectable & ~usable)
    result.params |= {
        "n_held_out": int(roles.held_out.sum()),
        "n_deciding": len(deciding),
        "n_training": int((roles.seen & measured).sum()),
        "deciding": design.listing(np.sort(deciding)),
        "n_unpredicted": len(unpredicted),
        "unpredicted": _list_remarks(design, unpredicted, remarks),
        "n_leaked": int(roles.leaked.sum()),
        "leaked": design.listing(np.flatnonzero(roles.leaked)),
        "leakage_checked": roles.checked,
    }
    result.tables["per_perturbation"] = table.set_index(design.index)
    if len(rows):
        result.tables["per_gene"] = scorer.per_gene(rows, top, deciding, baseline)
    result.provenance["shifts"] = {"true": _digest(screen.true, rows), "predicted": _digest(predicted.shifts, rows)}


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


def _add_notes(setup: Setup, screen: Screen, predicted: Predictions, roles: Roles, result: Result) -> None:
    """Note what was assumed and what was left out."""
    design = screen.design
    table = result.tables["per_perturbation"]
    notes = result.notes
    notes |= predicted.notes
    if roles.held_out.any():
        notes["held_out"] = roles.source
    left_out = np.flatnonzero(table["held_out"] & ~table["detectable"])
    if len(left_out) and table["decides"].any():
        reasons = _list_remarks(design, left_out, table["remark"].to_numpy())
        notes["left_out"] = f"{len(left_out):,} of the held-out conditions decide nothing ({reasons})."
    unlabelled = ((design.codes < 0) & (design.control_groups < 0)).sum()
    if unlabelled:
        notes["unlabelled"] = f"{unlabelled:,} cells have no perturbation label or no group, and were left out."
    if predicted.genes.sum() < setup.data.n_vars and not hasattr(setup.data, "mod"):
        notes["genes"] = (
            f"The scores cover the {predicted.genes.sum():,} predicted genes of the data's {setup.data.n_vars:,}."
        )
    absent = sorted(set().union(*design.conditions.targets) - set(design.conditions.columns))
    if absent and design.conditions.columns:
        notes["targets"] = (
            f"These targets are not among the genes, so the linear baseline cannot use them: {listing(absent)}."
        )
    skill, ceiling = (result.estimates.get(name) for name in ("skill", "ceiling_skill"))
    if skill and ceiling and skill.low > ceiling.value + 0.1:
        notes["ceiling"] = (
            "Skill is above what sampling noise allows. Check that the predictions never saw the held-out cells."
        )
