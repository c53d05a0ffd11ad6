"""Ask whether differential expression from a model can be believed."""

import numpy as np
import pandas as pd

from vae_eval.data.labels import Labels
from vae_eval.data.names import listing
from vae_eval.evaluate.differential import criticism as predictive
from vae_eval.evaluate.differential import scores
from vae_eval.evaluate.differential.calls import check_calls, make_calls
from vae_eval.evaluate.differential.cells import FEWEST_CELLS, count, divide
from vae_eval.evaluate.differential.decoding import decode
from vae_eval.evaluate.differential.groups import groups_of, largest
from vae_eval.evaluate.setup.holdout.claimed import REMEDY
from vae_eval.evaluate.setup.setup import Setup
from vae_eval.metrics.differential.fold_changes import BLOCKS, Contrasts, agreement
from vae_eval.results import Result
from vae_eval.results.scores import DIFFERENTIAL

_OWN_SCORES = (*scores.FOLD_CHANGE_SCORES, *scores.CALL_SCORES)
_FEWEST_GENES = 10
_HELD_OUT_REST = 0.75


def differential(setup: Setup, *, criticism: bool = True) -> Result:
    """Score fold changes and calls of each group against the rest, and with `criticism` the model cards' checks."""
    inputs = setup.inputs
    name = next((name for name in inputs.matrices if name.lower() == "rna"), next(iter(inputs.matrices)))
    result = Result("differential", {"groupby": setup.label_key, "batch_key": setup.batch_key, "modality": name})
    result.params |= {"split_key": setup.holdout.split_key, "held_out": "none"}
    result.tables = scores.empty_tables()
    usable = inputs.without_gaps[name][0] & ~setup.ood
    if reason := _why_not(setup, name, usable):
        result.undefined((*_OWN_SCORES, *(predictive.ALL_SCORES if criticism else ())), reason)
        result.show(DIFFERENTIAL)
        return result

    groups = groups_of(setup, usable)
    if setup.labels is None:
        result.notes["groups"] = f"Without labels, the groups are {len(groups.names)} clusters of the PCA."
    sizes = np.bincount(groups.codes[setup.cells] + 1, setup.cell_sample.weights, len(groups.names) + 1)[1:]
    table = pd.DataFrame({"n_cells": np.rint(sizes).astype(int)}, pd.Index(groups.names, name="group"))
    table = table.join(_compare(setup, result, name, groups)).reindex(columns=scores.GROUP_COLUMNS)
    table["held_out"] = table["held_out"].eq(True)
    if criticism and inputs.kinds[name] == "counts":
        table = table.join(predictive.record_criticism(setup, result, name, usable, groups))
    elif criticism:
        result.undefined(predictive.ALL_SCORES, "scvi-tools' checks need a model of counts.")
    result.tables["per_group"] = table[table["n_cells"] > 0].rename_axis("group")
    result.show(DIFFERENTIAL)
    return result


def _why_not(setup: Setup, name: str, usable: np.ndarray) -> str:
    inputs = setup.inputs
    if inputs.kinds[name] == "binary":
        return "The model reads accessibility, which has no fold changes of expression."
    if len(inputs.matrices[name].features[inputs.without_gaps[name][1]]) < _FEWEST_GENES:
        return f"Fold changes are compared over at least {_FEWEST_GENES} genes."
    if usable[setup.cells].sum() < FEWEST_CELLS:
        return f"Fewer than {FEWEST_CELLS} cells have counts and are not 'ood'. Pass more cells."
    return inputs.model.limits.get("likelihood", "")


def _compare(setup: Setup, result: Result, name: str, groups: Labels) -> pd.DataFrame:
    """Record the scores of fold changes and calls, and return them by group."""
    inputs, most = setup.inputs, setup.preset.differential_groups
    chosen, places = largest(groups, FEWEST_CELLS, most)
    if not len(chosen) or np.count_nonzero(places == 0) + FEWEST_CELLS > np.count_nonzero(places >= 0):
        result.undefined(
            _OWN_SCORES, f"There are no two groups of {FEWEST_CELLS} cells. Name larger ones with groupby."
        )
        return pd.DataFrame()
    if len(others := np.setdiff1d(np.flatnonzero(groups.sizes), chosen)):
        result.notes["left_out"] = (
            f"Not scored, under {FEWEST_CELLS} cells or beyond the {most} largest: {listing(groups.names[others])}."
        )
    scale = inputs.scale(name) if inputs.kinds[name] == "continuous" else "counts"
    logged, matrix = scale in ("log", "signed"), inputs.matrices[name]
    matrix = matrix.select(np.arange(matrix.shape[1])[inputs.without_gaps[name][1]])
    division = divide(setup, places)
    decoded, counted = inputs.side_by_side(
        lambda: decode(setup, name, division, logged=logged), lambda: count(matrix, division, logged=logged)
    )
    if not np.isfinite(decoded.sums.values).all():
        result.undefined(_OWN_SCORES, "The decoder gives NaN, infinite or no expression for some cells.")
        return pd.DataFrame()

    contrasts = Contrasts(division.sizes, len(chosen), logged)
    held_out = division.held_out[: len(chosen)] & (contrasts.rest @ division.held_out >= _HELD_OUT_REST)
    table = pd.DataFrame({"held_out": held_out}, groups.names[chosen])
    table["n_checking_cells"] = [len(cells) for cells in division.checking[: len(chosen)]]
    scored = _scored(setup, result, table)
    scores.record_fold_changes(
        result, table, scored, agreement(contrasts, counted.checking, decoded.sums, counted.given)
    )
    if scale in ("signed", "normalised"):
        result.undefined(scores.CALL_SCORES, "Calls need counts or their logs, and the model reads neither.")
        return table
    calls = make_calls(setup, contrasts, division, counted, decoded)
    support = check_calls(contrasts, counted, decoded, calls)
    distinct = np.arange(len(chosen)) < (1 if len(division.sizes) == 2 else len(chosen))
    scores.record_calls(result, table, scored, distinct, calls, support)
    changes = [contrasts.fold_changes(sums.levels()) for sums in (decoded.sums, counted.checking)]
    result.tables["unsupported"] = scores.unsupported(table.index[distinct], matrix.features, calls, support, changes)
    return table


def _scored(setup: Setup, result: Result, table: pd.DataFrame) -> np.ndarray:
    """Mark the groups that the overall scores are over: those checked on held-out cells, if there are any."""
    held_out = table["held_out"].to_numpy()
    if not held_out.any():
        result.notes["held_out"] = (
            f"The groups lack {BLOCKS} held-out cells each, so the model is checked on cells that it may have trained "
            f"on, which flatters an overfitted model. {REMEDY}"
        )
        return ~held_out
    result.params["held_out"] = setup.holdout.evidence
    remarks = [setup.holdout.note] if setup.holdout.evidence == "unknown" else []
    if not held_out.all():
        remarks.append(f"With too few held-out cells, {listing(table.index[~held_out])} are scored in per_group alone.")
    if remarks:
        result.notes["held_out"] = " ".join(remarks)
    return held_out
