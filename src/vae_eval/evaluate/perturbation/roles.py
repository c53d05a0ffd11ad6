"""Decide which conditions are held out, which were trained on, and whether any is both."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from vae_eval.data.labels import encode
from vae_eval.data.names import obs_column
from vae_eval.data.perturbations import MOST_CONDITIONS, Targets, read_held_out
from vae_eval.data.splits import SPLIT_COLUMN, read_split
from vae_eval.evaluate.context import Context
from vae_eval.evaluate.holdout import trained_on
from vae_eval.evaluate.perturbation.screen import Design

SEEN = "seen"


@dataclass(frozen=True)
class Roles:
    """Masks over the conditions. One in neither `held_out` nor `seen` takes no part.

    Attributes
    ----------
    leaked
        Called held out, but trained on. They count as seen.
    checked
        Whether the model's own record was there to find leaks.
    spellings
        The labels, as they are spelled, that the model is known or taken to have been trained on.
    """

    held_out: np.ndarray
    seen: np.ndarray
    leaked: np.ndarray
    checked: bool
    spellings: frozenset[str]
    source: str

    def kinds(self, design: Design) -> np.ndarray:
        """Say of each condition how new it is to the model."""
        trained = {targets for targets, seen in zip(design.conditions.targets, self.seen, strict=True) if seen}
        genes = set().union(*trained)

        def kind(targets: Targets) -> str:
            n_seen = len(genes.intersection(targets))
            if targets in trained:
                return "seen in other groups"
            return "unseen single" if len(targets) == 1 else f"{n_seen}/{len(targets)} seen"

        kinds = np.array([kind(targets) for targets in design.conditions.targets], object)
        return np.where(self.held_out, kinds, np.where(self.seen, SEEN, "unused"))


def find_roles(
    context: Context, design: Design, key: str, held_out: Any, split_key: str | None, predicted: np.ndarray | None
) -> Roles:
    """Take the held-out conditions from `held_out`, the split or the model's record, else the `predicted` ones."""
    split, record = _split(context, split_key), trained_on(context)
    has_record = record is not None and bool(record[0].any())
    train = record[0] if record is not None and has_record else split == "train"
    trained, ood = design.any_cell(train), design.any_cell(split == "ood")
    untrained = ~trained & train.any()
    if held_out is not None:
        naming, conditions = design.perturbations.naming, design.conditions
        called, source = (
            read_held_out(held_out, naming, conditions.targets, conditions.groups, design.groups),
            "held_out",
        )
    elif ood.any():
        called, source = ood, "the 'ood' cells of the split"
        partly = np.flatnonzero(ood & design.any_cell(split == "train"))
        if len(partly):
            raise ValueError(
                f"The split marks only some cells of {design.listing(partly)} as 'ood', and others as 'train'. If they "
                "were held out in some cell types, pass that column as groupby; otherwise hold out whole conditions."
            )
    elif has_record:
        called, source = untrained, "the model's record of its training cells"
    elif (untrained & design.any_cell(split == "test")).any() or predicted is None:
        called, source = untrained & design.any_cell(split == "test"), "the split, as those with no 'train' cell"
    else:
        called, source = predicted, "the predictions, all of which were taken to be for unseen conditions"

    (spellings, recorded), leaked = _record(context, design, key), np.zeros(len(called), bool)
    if context.model is not None:
        # A label alone shows a leak only if it is held out in every group.
        kept = {targets for targets, out in zip(design.conditions.targets, called, strict=True) if not out}
        shown = recorded - kept
        leaked = called & (trained | [targets in shown for targets in design.conditions.targets])
    seen = leaked | ~(called | ood | untrained)
    if not spellings:
        used = train if train.any() else np.append(seen, True)[design.codes]
        spellings = frozenset(design.perturbations.labels.take(np.flatnonzero(used)).names)
    checked = has_record or bool(recorded)
    return Roles(called & ~leaked, seen, leaked, checked, spellings, f"The held-out conditions come from {source}.")


def _split(context: Context, split_key: str | None) -> np.ndarray:
    if split_key is not None:
        return read_split(context.column(split_key), split_key)
    try:
        return read_split(context.column(SPLIT_COLUMN), SPLIT_COLUMN)
    except (KeyError, ValueError):  # no such column, or one that only shares the name
        return np.full(context.data.n_obs, "")


def _record(context: Context, design: Design, key: str) -> tuple[frozenset[str], frozenset[Targets]]:
    """Return the labels and the perturbations that the model itself records, which needs none of its cells here."""
    if context.model is None:
        return frozenset(), frozenset()
    from vae_eval.models.counterfactual import TargetSets, conditioning  # imports torch

    covariate, training = conditioning(context.model, key), context.model.training
    if isinstance(covariate, TargetSets):
        return frozenset(), covariate.trained
    if training.data is None:
        return frozenset(), frozenset()
    spellings = frozenset(encode(obs_column(training.data, key).iloc[training.rows], most=MOST_CONDITIONS).names)
    return spellings, frozenset(map(design.perturbations.naming.targets, spellings))
