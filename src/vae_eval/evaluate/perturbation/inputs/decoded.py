"""Predicted shifts from a model that decodes control cells under each perturbation."""

import math
from dataclasses import replace

import numpy as np
from scipy import sparse

from vae_eval.data.labels import encode
from vae_eval.data.perturbations import MOST_CONDITIONS
from vae_eval.data.storage.matrix import Block
from vae_eval.evaluate.perturbation.inputs.predictions import Predictions
from vae_eval.evaluate.perturbation.inputs.screen import Screen
from vae_eval.evaluate.setup.conditions import Roles, ScreenKeys
from vae_eval.evaluate.setup.setup import Setup
from vae_eval.evaluate.setup.streams import Stream
from vae_eval.kernels.group_sums import PROFILE_TOTAL
from vae_eval.kernels.threads import spans
from vae_eval.metrics.perturbation.pseudobulks import Scaling
from vae_eval.models.counterfactual import TargetSets, conditioning, decoded_cells, decoded_means
from vae_eval.models.interface import Adapter
from vae_eval.models.wrapped import Wrapped

_DECODED_ROWS = 2**15
_MEANS_AT_ONCE = 2**22
_FEWEST_CONTROLS = 64


def from_model(setup: Setup, screen: Screen, roles: Roles, keys: ScreenKeys, genes: np.ndarray) -> Predictions:
    """Decode every condition that the decoder was trained on or can represent, and keep these of its `genes`.

    The controls are decoded with the same latent draws and library sizes, so the decoder's bias cancels in a shift.
    """
    design, inputs = screen.design, setup.inputs
    assert screen.bulks is not None and screen.order is not None
    if keys.extrapolates and not isinstance(inputs.model, Wrapped):
        raise ValueError(
            f"extrapolates is for models from ve.models.wrap: a {inputs.model.name} says what it can decode."
        )
    predicted = Predictions.blank(screen)
    spelled = design.perturbations.labels.codes
    skip_reasons = _skip_reasons(inputs.model, screen, roles, keys)
    decodable = np.append(skip_reasons == "", False)[spelled] & inputs.readable
    predicted.skip_reasons[design.codes[design.codes >= 0]] = skip_reasons[spelled[design.codes >= 0]]

    # Of several spellings of one perturbation, the decoder is given the commonest.
    rows = np.flatnonzero(decodable & (design.codes >= 0))
    rows = rows[np.lexsort((spelled[rows], design.perturbations.labels.sizes[spelled[rows]]))]
    examples = np.full(len(design.conditions), -1)
    examples[design.codes[rows]] = rows
    wanted = (examples >= 0) & (screen.skip_reasons == "") & (roles.held_out | roles.seen)

    key = keys.perturbation_key
    values = inputs.covariates[key]
    groups = design.conditions.groups
    scaling = screen.bulks.scaling
    usable = decodable & inputs.present(inputs.model.modalities[0].name)
    size = int(np.clip(_DECODED_ROWS // max(1, wanted.sum()), _FEWEST_CONTROLS, setup.preset.decoded_controls))
    origins = screen.control_profiles.copy()
    encoded = {}
    for group in np.unique(groups[wanted]):
        chosen = np.flatnonzero(wanted & (groups == group))
        controls = screen.order.of_group(len(groups) + group)
        controls = controls[usable[controls]]
        if not len(controls):
            predicted.skip_reasons[chosen] = "the model was not trained on the label or the covariates of the controls"
            continue
        if len(controls) > size:
            setup.sizes["decoded control cells"] = size
        encoded[group] = controls = controls[:size]
        inputs.prefetch(controls)
        commonest = controls[np.argmax(np.bincount(spelled[controls])[spelled[controls]])]
        for part in spans(len(chosen), max(1, _MEANS_AT_ONCE // len(design.genes))):
            asked = values[np.append(commonest, examples[chosen[part]])]
            profiles = _profiles(
                decoded_means(inputs, key, controls, asked, setup.rng(Stream.DECODING))[:, genes], scaling
            )
            origins[group] = profiles[0]
            predicted.shifts[chosen[part]] = profiles[1:] - profiles[0]
        predicted.skip_reasons[chosen] = ""
    predicted.skip_reasons[~wanted & (predicted.skip_reasons == "")] = "not decoded"

    def sample_cells(rows: np.ndarray, n_cells: int) -> tuple[Block, np.ndarray]:
        blocks: dict[int, sparse.csr_array] = {}
        for group in np.unique(groups[rows]):
            chosen = np.sort(rows[groups[rows] == group])
            # From the end, as the baseline's cells are the first controls.
            controls, rng = encoded[group][-n_cells:], setup.rng(Stream.DECODED_CELLS)
            blocks |= dict(
                zip(chosen, decoded_cells(inputs, key, controls, values[examples[chosen]], rng), strict=True)
            )
        cells = sparse.vstack([blocks[row] for row in rows], "csr")[:, genes]
        return scaling.log_cells(cells), np.array([blocks[row].shape[0] for row in rows])

    return replace(predicted, origins=origins, sample_cells=sample_cells, decoded=True)


def _profiles(means: np.ndarray, scaling: Scaling) -> np.ndarray:
    """Turn the decoder's averaged means into profiles."""
    if not np.isfinite(means).all() or not (scaling.mean_of_logs or (means.sum(axis=1) > 0).all()):
        raise ValueError(
            "The decoder gave NaN, infinite or no counts for control cells. Check that training converged."
        )
    if scaling.mean_of_logs:
        return means * math.log(scaling.base)
    return np.log1p(PROFILE_TOTAL * np.maximum(means, 0) / means.sum(axis=1, keepdims=True))


def _skip_reasons(model: Adapter, screen: Screen, roles: Roles, keys: ScreenKeys) -> np.ndarray:
    """Say for each label, as it is spelled, why the decoder cannot take it."""
    covariate = conditioning(model, keys.perturbation_key)
    perturbations = screen.design.perturbations
    names = perturbations.labels.names
    if isinstance(covariate, TargetSets):
        as_trained = replace(perturbations.naming, guides={}, sep="+")  # the model knows guides by their own names
        targets = map(as_trained.targets, names) if perturbations.by_guide else perturbations.targets
        return np.array([covariate.skip_reason(members) for members in targets], object)
    listed = set(names if covariate.categories is None else encode(covariate.categories, most=MOST_CONDITIONS).names)
    usable = listed if keys.extrapolates else listed & roles.spellings
    untrained = "the decoder was never trained on this label and cannot represent it"
    if isinstance(model, Wrapped) and not keys.extrapolates:
        untrained += ", unless it builds labels from parts: then pass extrapolates=True to ve.tl.perturb_response"
    return np.array(["" if name in usable else untrained for name in names], object)
