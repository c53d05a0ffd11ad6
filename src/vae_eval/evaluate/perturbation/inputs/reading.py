"""Measure both sides of a screen, on the genes that they share and on the scale of the predictions."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pandas as pd

from vae_eval.data.storage.matrix import Matrix
from vae_eval.evaluate.perturbation.inputs import predictions as given
from vae_eval.evaluate.perturbation.inputs import scales
from vae_eval.evaluate.perturbation.inputs.predictions import Given, Predictions
from vae_eval.evaluate.perturbation.inputs.scales import Values
from vae_eval.evaluate.perturbation.inputs.screen import Screen, gene_responses, screen_of_cells, screen_of_shifts
from vae_eval.evaluate.setup.conditions import Design, Roles, find_roles
from vae_eval.evaluate.setup.setup import Setup
from vae_eval.metrics.perturbation.pseudobulks import Cells, Scaling

_CLEARLY = 1.1  # times the estimated noise, which may be a tenth too low in genes with few counts


@dataclass(frozen=True)
class Options:
    """The arguments of `tl.perturb_response` that concern the values. Without `values`, the model's scale is taken."""

    values: Values | None = None
    prediction_values: Values | None = None
    layer: str | None = None
    replicate_key: str | None = None
    n_top: int = 20
    target_sum: float | None = None
    suite: Literal["vcc"] | None = None


@dataclass(frozen=True)
class Responses:
    """The true and the predicted responses, the conditions' roles, and how much of the response the genes cover."""

    screen: Screen
    predicted: Predictions
    roles: Roles
    coverage: tuple[float, list[str]]
    n_genes: int


def read_responses(setup: Setup, predictions: Given | None, options: Options, only: pd.Index | None) -> Responses:
    """Read the model's or the given predictions, and the truth. `only` may limit the genes further."""
    keys, values = setup.screen, options.values
    assert keys is not None and values is not None
    perturbations, groups = keys.read(setup.cache, needs_control=values != "shifts")
    if setup.model is not None:  # a model names its genes, so a screen past the limits is refused before it is read
        Design.of(perturbations, groups, setup.model.modalities[0].features)
    whole = _matrix(setup, options.layer)
    if predictions is None:
        names = setup.inputs.model.modalities[0].features
    else:
        predictions = given.tidy(predictions, keys, values, options.prediction_values)
        names = given.genes_of(predictions)
        if isinstance(predictions, pd.DataFrame):
            given.refuse_transposed(predictions, whole.features, perturbations.labels.names)
    ours, theirs = given.common_genes(whole.features, names)
    if only is not None:
        ours, theirs = (places[whole.features[ours].isin(only)] for places in (ours, theirs))
    design = Design.of(perturbations, groups, whole.features[ours])
    labelled = None if predictions is None else given.read_labels(predictions, design, keys)
    roles = find_roles(setup.cache, design, keys, setup.split_key, labelled)
    scaling = Scaling() if values == "shifts" else scales.data_scaling(setup.data, whole, values)

    def measure(design: Design, cells: Cells) -> Screen:
        if values == "shifts":
            return screen_of_shifts(design, cells.matrix.select(np.arange(len(whole.features))[cells.columns]))
        return screen_of_cells(setup, design, cells)

    complete = len(ours) == len(whole.features)
    real = Cells(whole, scaling, slice(None) if complete else ours)
    if predictions is None or labelled is None:
        from vae_eval.evaluate.perturbation.inputs.decoded import from_model  # imports torch

        screen = measure(design, Cells(whole.select(ours), scaling, slice(None)))
        predicted = from_model(setup, screen, roles, keys, theirs)
    elif isinstance(predictions, pd.DataFrame):
        screen = measure(design, real)
        predicted = given.from_table(predictions, theirs, labelled, screen, options.prediction_values == "shifts")
    else:
        layer = options.layer if options.layer in list(predictions.layers) else None
        matrix = Matrix.of(predictions, layer, "predictions").select(theirs)
        real, its_scaling = scales.on_predicted_scale(
            real, predictions, matrix, options.prediction_values, options.target_sum
        )
        screen = measure(design, real)
        predicted = given.from_cells(
            setup, Cells(matrix, its_scaling, slice(None)), predictions.obs_names, labelled, screen, roles.held_out
        )
    coverage: tuple[float, list[str]] = (1.0, [])
    if not complete and roles.held_out.any():
        in_all_genes = Design.of(perturbations, groups, whole.features)
        if values != "shifts":
            in_all_genes = in_all_genes.with_only(roles.held_out)
        judged = replace(scaling, mean_of_logs=real.scaling.mean_of_logs, target_sum=real.scaling.target_sum)
        unabridged = measure(in_all_genes, Cells(whole, judged, slice(None)))
        rows = np.flatnonzero(roles.held_out) if values == "shifts" else np.arange(roles.held_out.sum())
        coverage = _gene_coverage(unabridged, rows, ours)
    return Responses(screen, predicted, roles, coverage, len(whole.features))


def _matrix(setup: Setup, layer: str | None) -> Matrix:
    """Find the real values, in all their genes."""
    data = setup.data
    if setup.model is None:
        if hasattr(data, "mod"):
            raise TypeError(f"Predictions are scored on one modality: pass, say, mdata[{next(iter(data.mod))!r}].")
        return Matrix.of(data, layer)
    modality = setup.model.modalities[0]
    if layer not in (None, modality.layer):
        raise ValueError(f"layer={layer!r}, but a model is judged on the values that it reads. Leave layer out.")
    read = setup.inputs.matrices[modality.name]
    if modality.mod is not None and not data[modality.mod].obs_names.equals(data.obs_names):
        raise ValueError(
            f"Shifts are taken in mdata[{modality.mod!r}], which must hold every cell, in the MuData's order."
        )
    owner = data if modality.mod is None else data[modality.mod]
    return read if modality.obsm is not None or owner.n_vars == read.shape[1] else Matrix.of(owner, modality.layer)


def _gene_coverage(whole: Screen, rows: np.ndarray, predicted: np.ndarray) -> tuple[float, list[str]]:
    """Return the share of these conditions' squared shifts that lies in the `predicted` genes, and the worst gaps.

    With cells, a set of genes holds its significant shifts or, if that is more, all that clearly exceeds its noise. In
    few cells most of a response is spread over genes that are not significant by themselves.
    """
    significant, excess = np.zeros((2, whole.true.shape[1]))
    for row in rows[whole.skip_reasons[rows] == ""][:, None]:
        sizes = strong = whole.true[row] ** 2 * whole.scored[row]
        if whole.bulks is not None:
            strong = gene_responses(whole.bulks, row, whole.design.control_rows[row], whole.scored[row])
        if strong.any():
            significant += strong[0]
            excess += (sizes - _CLEARLY * np.add(*whole.gene_noise(row)))[0]
    if not significant.any():
        return len(predicted) / len(significant), []
    covered = np.isin(np.arange(len(significant)), predicted)
    inside, outside = (max(significant[genes].sum(), excess[genes].sum()) for genes in (covered, ~covered))
    significant[covered] = 0
    gaps = np.argsort(-significant, kind="stable")[: min(5, np.count_nonzero(significant))]
    return float(inside / (inside + outside)), list(whole.design.genes[gaps])
