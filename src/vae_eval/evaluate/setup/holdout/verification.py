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
_FEWEST_LEFT = 40


def verify(
    cache: Cache, claim: Holdout, ood: np.ndarray, streams: Streams, preset: Preset, *, trusted: bool
) -> Holdout:
    """Return the claim with its evidence, and without the cells that it is wrong about."""
    if cache.model is None:
        return replace(claim, evidence="vouched")
    from vae_eval.evaluate.setup.holdout.evidence import Evidence  # imports torch

    training, evidence = cache.model.training, Evidence(cache, streams, preset)
    holdout = _verified(cache, claim, evidence)
    if holdout.evidence == "unknown" and _record_is_disputed(cache, claim):
        # The positions may be what is wrong, so the split column gets its turn. Only a gap can settle which is right.
        claim = from_column(cache, claim.split_key, ood)
        holdout = _verified(cache, claim, evidence, disputed=True)
    if holdout.evidence == "unknown" and trusted and claim.test.any():
        note = f"{claim.note} You vouched for them."
        holdout = replace(claim, evidence="vouched", note=note, began_trained=holdout.began_trained)
    if holdout.evidence == "unknown" or holdout.recorded:
        holdout = replace(holdout, note=f"{holdout.note} {training.note}".strip())
    if holdout.evidence == "unknown" and claim.test.any():
        holdout = replace(holdout, note=f"{holdout.note} {VOUCH}")
    return _without_copies(holdout, *evidence.near_duplicates(holdout))


def _record_is_disputed(cache: Cache, claim: Holdout) -> bool:
    return claim.recorded and cache.inputs.model.training.by_position and bool(claim.leaked.any())


def _verified(cache: Cache, claim: Holdout, evidence: Evidence, *, disputed: bool = False) -> Holdout:
    """Try each kind of evidence in turn, the cheapest first."""
    training = cache.inputs.model.training
    if claim.recorded and training.vouched:
        return replace(claim, evidence="vouched")
    claim = replace(claim, began_trained=evidence.began_trained(claim))
    if not claim.test.any() and not claim.leaked.any():
        return claim

    def verified(why: str, test: np.ndarray = claim.test) -> Holdout:
        return replace(claim, test=test, evidence="verified", note=f"{claim.note} {why}")

    doubtful = _seen_earlier(cache, claim)
    reliable = claim.recorded and len(training.losses) > 0 and not training.by_position
    if reliable and not doubtful[claim.test].any():
        return verified("Its record shows that no training saw them.")
    if not (disputed or _record_is_disputed(cache, claim)) and evidence.has_no_room(claim):
        return verified("The model has too little room to memorise its training cells for a wrong split to matter.")
    if evidence.has_no_gain(claim) and not doubtful[claim.test].any():
        return verified("The model has memorised nothing, since it gains nothing even on its training cells.")
    confirmed = _with_a_gap(cache, claim, evidence, doubtful, certain=claim.test & ~doubtful & reliable)
    if confirmed is not None:
        return verified("They fit worse than its training cells, as only unseen cells do.", confirmed)
    return _unknown(cache, claim, doubtful)


def _seen_earlier(cache: Cache, claim: Holdout) -> np.ndarray:
    """Mark the cells that training before the latest run may have seen."""
    training = cache.inputs.model.training
    unrecorded = claim.began_trained and not training.continued
    if claim.recorded and not unrecorded:
        return possibly_trained(cache)
    return np.full(len(claim.test), unrecorded or training.repeated)


def _with_a_gap(
    cache: Cache, claim: Holdout, evidence: Evidence, doubtful: np.ndarray, certain: np.ndarray
) -> np.ndarray | None:
    """Return the cells that a gap confirms, with those that are `certain` anyway, or `None` if nothing is confirmed.

    The cells of the model's own split, and those outside its data, can each be wrong without the other.
    """
    inside = in_model_data(cache) & claim.recorded
    record_holds = evidence.validation_cells_fit_worse(claim, doubtful=bool((doubtful & inside & ~claim.train).any()))
    if not record_holds and _record_is_disputed(cache, claim):
        return None
    confirmed = certain | (claim.test & (inside | ~doubtful) & record_holds)
    outside = claim.test & ~inside & ~confirmed
    if outside.any() and evidence.fit_worse(claim, outside, doubtful=bool(doubtful[outside].any())):
        confirmed |= outside
    return confirmed if confirmed.any() or (record_holds and not claim.test.any()) else None


def _unknown(cache: Cache, claim: Holdout, doubtful: np.ndarray) -> Holdout:
    """Say why nothing is verified. Cells that earlier training may have seen are not scored at all."""
    if doubtful[claim.test].any():
        unrecorded = claim.began_trained and not cache.inputs.model.training.repeated
        began = "Its history begins at a trained model's loss. " if unrecorded else ""
        note = f"{began}Earlier training may have seen the cells that are called held out."
        return replace(claim, test=claim.test & ~doubtful, note=note)
    cause = (
        "If the cells were reordered since, load the model with them in their training order."
        if claim.recorded
        else "Was the split made before training?"
    )
    return replace(claim, note=f"{claim.note} Their fit does not show that the model never saw them. {cause}")


def _without_copies(holdout: Holdout, checked: np.ndarray, copies: np.ndarray) -> Holdout:
    if not copies.any():
        return holdout
    note = (
        f"{copies.sum():,} of {checked.sum():,} held-out cells are near-duplicates of training cells. "
        "Remove duplicated cells before splitting."
    )
    holdout = replace(holdout, leaked=holdout.leaked | (copies & (holdout.split_key is not None)))
    test = (checked if copies.sum() > _STRAY_COPIES * checked.sum() else holdout.test) & ~copies
    if test.sum() < min(_FEWEST_LEFT, copies.sum()):
        return replace(holdout, test=np.zeros_like(test), evidence="unknown", note=note)
    return replace(holdout, test=test, note=f"{holdout.note} {note}")
