"""Score every cell for `tl.misfit`, or a small sample for a verdict."""

import numpy as np
import pandas as pd

from vae_eval.evaluate.misfit import tables
from vae_eval.evaluate.misfit.cell_map import cell_map
from vae_eval.evaluate.misfit.cells import Misfit, Scored, groupings, standardise
from vae_eval.evaluate.setup.setup import Setup
from vae_eval.metrics.misfit.scale import FEWEST_CELLS
from vae_eval.metrics.stats.sampling import Sample, complete_sample, scored_sample, stratified
from vae_eval.models.interface import NotFiniteError
from vae_eval.results import Estimate, Result
from vae_eval.results.scores import MISFIT

_MAPPED_CELLS = 1_500
_MOST_MAPPED_CELLS = 2_500
_TOO_FEW = f"Misfit is relative to other cells, and needs at least {FEWEST_CELLS} with counts."


def misfit(setup: Setup) -> tuple[Result, np.ndarray]:
    """Return the result and each cell's misfit. That is NaN without counts, or in a condition the model cannot read."""
    inputs = setup.inputs
    inputs.require_readable(~setup.ood)
    rows = setup.cells[inputs.measured[setup.cells]]
    if len(rows) < FEWEST_CELLS:
        raise ValueError(f"{_TOO_FEW} These data have {len(rows)}: pass more.")
    result, values = _by_cell(setup, rows, complete_sample(len(rows)), named=True)
    if np.isfinite(values).any():
        sample = stratified(len(rows), setup.preset.misfit_cells, groupings(setup, rows))
        setup.sizes.update({} if sample.is_complete else {"cells that score the genes": len(sample)})
        result.tables["per_gene"] = tables.per_gene(setup, rows[sample.rows])
    if n_left := setup.data.n_obs - len(rows):
        result.notes["unscored"] = f"{n_left:,} cells have no counts, or a condition new to the model: they get NaN."
    column = np.full(setup.data.n_obs, np.nan, np.float32)
    column[rows] = values
    return result, column


def sampled_misfit(setup: Setup) -> Result:
    """Score enough cells to find a type or batch that stands out, and to draw a map."""
    rows = setup.cells[(setup.inputs.measured & ~setup.ood)[setup.cells]]
    reason = _TOO_FEW
    if len(rows) >= FEWEST_CELLS:
        sample = scored_sample(len(rows), setup.preset.misfit_cells, groupings(setup, rows))
        try:
            return _by_cell(setup, rows[sample.rows], sample, named=False)[0]
        except NotFiniteError as error:
            reason = str(error)
    result = Result("misfit")
    result.undefined(MISFIT, reason)
    return result


def _by_cell(setup: Setup, rows: np.ndarray, sample: Sample, *, named: bool) -> tuple[Result, np.ndarray]:
    result = Result("misfit", {"label_key": setup.label_key, "batch_key": setup.batch_key})
    result.params |= {"split_key": setup.claimed.split_key, "n_cells": len(rows)}
    scored = Scored.of(setup.inputs, rows)
    cells = standardise(setup, rows, scored, sample.n_uniform) if scored.residuals else None
    if cells is not None and np.isfinite(cells.misfit).any():
        _record(setup, result, rows, sample, scored, cells)
    else:
        result.undefined(MISFIT, setup.inputs.model.limits.get("likelihood", _TOO_FEW))
    result.show(MISFIT)
    values = np.full(len(rows), np.nan) if cells is None else cells.misfit
    mapped = stratified(len(rows), _MAPPED_CELLS, groupings(setup, rows)).rows[:_MOST_MAPPED_CELLS]
    table, result.params["umap_key"] = cell_map(setup, rows[mapped], scored.latent[mapped], values[mapped])
    result.tables["cells"] = table.assign(cell=setup.data.obs_names[rows[mapped]]) if named else table
    return result, values


def _record(setup: Setup, result: Result, rows: np.ndarray, sample: Sample, scored: Scored, cells: Misfit) -> None:
    known = np.isfinite(cells.misfit)
    result.record("outlier_share", np.average(cells.misfit[known] > tables.OUTLIER, weights=sample.weights[known]))
    for axis, groups in (("label", setup.labels), ("batch", setup.batches)):
        score = f"worst_{axis}_misfit"
        if groups is None:
            result.undefined([score], f"Pass {axis}_key to get misfit by {axis}.")
            continue
        table = result.tables[f"per_{axis}"] = tables.per_group(cells, groups.take(rows), sample, axis)
        tested = table[["misfit", "misfit_low", "misfit_high"]].dropna()
        few = f"No {axis} has {tables.FEWEST_OF_A_GROUP} scored cells."
        result.record(score, Estimate(*tested.iloc[0]) if len(tested) else np.nan, or_else=few)
    result.record("held_out_gap", cells.gap, or_else=cells.remark)
    first = slice(min(sample.n_uniform, setup.preset.misfit_cells))
    both = pd.DataFrame({"misfit": cells.misfit[first], "depth": next(iter(scored.depths.values()))[first]})
    result.record("depth_correlation", both.corr("spearman").iat[0, 1], or_else="All cells have the same depth.")
