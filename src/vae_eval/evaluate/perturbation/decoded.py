"""Predicted shifts from a model that decodes control cells under each perturbation."""

import numpy as np

from vae_eval.data.labels import encode
from vae_eval.data.perturbations import MOST_CONDITIONS
from vae_eval.evaluate.perturbation.predictions import Predictions
from vae_eval.evaluate.perturbation.screen import Screen
from vae_eval.evaluate.setup.conditions import Roles, ScreenKeys
from vae_eval.evaluate.setup.setup import Setup
from vae_eval.evaluate.setup.streams import Stream
from vae_eval.kernels.group_sums import PROFILE_TOTAL
from vae_eval.kernels.threads import spans
from vae_eval.models.counterfactual import TargetSets, conditioning, decoded_totals
from vae_eval.models.interface import Adapter
from vae_eval.models.wrapped import Wrapped

_DECODED_ROWS = 2**15
_TOTALS_AT_ONCE = 2**22
_FEWEST_CONTROLS = 64


def from_model(setup: Setup, screen: Screen, roles: Roles, keys: ScreenKeys) -> Predictions:
    """Decode every condition that the decoder was trained on or can represent."""
    design, cells = screen.design, screen.cells
    inputs = setup.inputs
    predicted = Predictions.blank(screen)
    assert cells is not None
    if keys.extrapolates and not isinstance(inputs.model, Wrapped):
        raise ValueError(
            f"extrapolates is for models from ve.models.wrap: a {inputs.model.name} says what it can decode."
        )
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

    size = int(np.clip(_DECODED_ROWS // max(1, wanted.sum()), _FEWEST_CONTROLS, setup.preset.decoded_controls))
    candidates = cells.controls[np.isin(cells.codes[cells.controls], cells.whole)]
    candidates = candidates[decodable[candidates] & inputs.present(inputs.model.modalities[0].name)[candidates]]
    for group in np.unique(design.conditions.groups[wanted]):
        chosen = np.flatnonzero(wanted & (design.conditions.groups == group))
        controls = candidates[design.control_groups[candidates] == group]
        if not len(controls):
            predicted.skip_reasons[chosen] = "the model was not trained on the label or the covariates of the controls"
            continue
        if len(controls) > size:
            setup.sizes["decoded control cells"] = size
        inputs.prefetch(controls[:size])
        for part in spans(len(chosen), max(1, _TOTALS_AT_ONCE // len(design.genes))):
            rng = setup.rng(Stream.DECODING)
            totals = decoded_totals(
                inputs, keys.perturbation_key, controls[:size], examples[chosen[part]], rng, cells.logged
            )
            predicted.shifts[chosen[part]] = _shifts(totals)
        predicted.skip_reasons[chosen] = ""
    predicted.skip_reasons[~wanted & (predicted.skip_reasons == "")] = "not decoded"
    return predicted


def _shifts(totals: np.ndarray) -> np.ndarray:
    """Take the shifts of summed means from the first, which is the controls'."""
    if not np.isfinite(totals).all() or (totals.sum(axis=1) <= 0).any():
        raise ValueError(
            "The decoder gave NaN, infinite or no counts for control cells. Check that training converged."
        )
    profiles = np.log1p(PROFILE_TOTAL * np.maximum(totals, 0) / totals.sum(axis=1, keepdims=True))
    return profiles[1:] - profiles[0]


def _skip_reasons(model: Adapter, screen: Screen, roles: Roles, keys: ScreenKeys) -> np.ndarray:
    """Say for each label, as it is spelled, why the decoder cannot take it."""
    covariate = conditioning(model, keys.perturbation_key)
    perturbations = screen.design.perturbations
    if isinstance(covariate, TargetSets):
        return np.array([covariate.skip_reason(targets) for targets in perturbations.targets], object)
    names = perturbations.labels.names
    listed = set(names if covariate.categories is None else encode(covariate.categories, most=MOST_CONDITIONS).names)
    usable = listed if keys.extrapolates else listed & roles.spellings
    untrained = "the decoder was never trained on this label and cannot represent it"
    if isinstance(model, Wrapped) and not keys.extrapolates:
        untrained += ", unless it builds labels from parts: then pass extrapolates=True to ve.tl.perturb_response"
    return np.array(["" if name in usable else untrained for name in names], object)
