"""Verify that the cells which are called held out were not trained on.

A record can be wrong in many ways, so the evidence comes from the model itself. Unseen cells fit worse than training
cells, which a wrong record cannot imitate. Where a model has too many training cells to memorise them there is no
such gap, and a wrong record would do no harm.
"""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from vae_eval.evaluate.setup.cache import Cache
from vae_eval.evaluate.setup.holdout.claimed import Holdout, from_column
from vae_eval.evaluate.setup.presets import Preset
from vae_eval.evaluate.setup.streams import Streams
from vae_eval.evaluate.setup.training_cells import in_model_data, possibly_trained

if TYPE_CHECKING:
    from vae_eval.evaluate.setup.holdout.evidence import Evidence

VOUCH = "If you are sure that no training saw them, pass trust_split=True (--trust-split)."

_STRAY_COPIES = 0.005  # with more, the cells that were not checked for copies are not held out either


def verify(
    cache: Cache, claim: Holdout, ood: np.ndarray, streams: Streams, preset: Preset, *, trusted: bool
) -> Holdout:
    """Return the claim with its evidence, and without the cells that it is wrong about."""
    if cache.model is None:
        return replace(claim, evidence="vouched")
    from vae_eval.evaluate.setup.holdout.evidence import Evidence  # imports torch

    training, evidence = cache.model.training, Evidence(cache, streams, preset)
    holdout = _verified(cache, claim, evidence)
    if holdout.evidence == "unknown" and claim.recorded and training.by_position and claim.leaked.any():
        # The positions may be what is wrong, so they do not convict the split column.
        claim = from_column(cache, claim.split_key, ood)
        holdout = _verified(cache, claim, evidence)
    if holdout.evidence == "unknown" and trusted and claim.test.any():
        note = f"{claim.note} You vouched for them."
        holdout = replace(claim, evidence="vouched", note=note, began_trained=holdout.began_trained)
    holdout = replace(holdout, note=f"{holdout.note} {training.note}".strip())
    if holdout.evidence == "unknown" and claim.test.any():
        holdout = replace(holdout, note=f"{holdout.note} {VOUCH}")

    checked, copies = evidence.near_duplicates(holdout)
    if not copies.any():
        return holdout
    return replace(
        holdout,
        test=(checked if copies.sum() > _STRAY_COPIES * checked.sum() else holdout.test) & ~copies,
        leaked=holdout.leaked | (copies & (holdout.split_key is not None)),
        note=f"{copies.sum():,} of {checked.sum():,} held-out cells are near-duplicates of training cells, and were "
        f"left out. Remove duplicated cells before splitting. {holdout.note}",
    )


def _verified(cache: Cache, claim: Holdout, evidence: "Evidence") -> Holdout:
    training = cache.inputs.model.training

    def verified(why: str, test: np.ndarray = claim.test) -> Holdout:
        return replace(claim, test=test, evidence="verified", note=f"{claim.note} {why}")

    if claim.recorded and training.losses is None:
        return replace(claim, evidence="vouched")
    claim = replace(claim, began_trained=evidence.began_trained(claim))
    if not claim.test.any() and not claim.leaked.any():
        return claim
    everyone = np.ones(len(claim.test), bool)
    doubtful = possibly_trained(cache) if claim.recorded else everyone & training.repeated
    # A history that begins at a trained model tells of earlier training that the record does not.
    doubtful = everyone if claim.began_trained and not training.continued else doubtful
    has_history = training.losses is not None and len(training.losses) > 0
    reliable = claim.recorded and has_history and not training.by_position
    certain = claim.test & ~doubtful & reliable
    if reliable and (certain == claim.test).all():
        return verified("The record covers all of its training.")
    if evidence.has_no_room(claim):
        return verified("The model has too little room to memorise its training cells for a wrong split to matter.")
    if evidence.has_no_gain(claim) and not doubtful[claim.test].any():
        return verified("The model has memorised nothing, since it gains nothing even on its training cells.")

    # The cells of the model's own split, and those outside its data, can each be wrong without the other.
    inside = in_model_data(cache) & claim.recorded
    order_holds = evidence.validation_cells_fit_worse(claim, doubtful=bool((doubtful & inside & ~claim.train).any()))
    confirmed = certain | (claim.test & (inside | ~doubtful) & order_holds)
    outside = claim.test & ~inside & ~confirmed
    if outside.any() and evidence.fit_worse(claim, outside, doubtful=bool(doubtful[outside].any())):
        confirmed |= outside
    if confirmed.any() or (order_holds and not claim.test.any()):
        return verified("They fit worse than its training cells, as only unseen cells do.", confirmed)
    if doubtful[claim.test].any():
        began = (
            "Its history begins at a trained model's loss. " if claim.began_trained and not training.repeated else ""
        )
        note = f"{began}Earlier training may have seen the cells that are called held out."
        return replace(claim, test=claim.test & ~doubtful, note=note)
    cause = (
        "scvi-tools records its split by row position: load the model with its cells in their training order."
        if claim.recorded
        else "Was the split made before training?"
    )
    return replace(claim, note=f"{claim.note} Nothing shows that the model never saw them. {cause}")
