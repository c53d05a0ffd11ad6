"""Decide which cells the model was trained on, and which are truly held out."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from vae_eval.data.splits import SPLIT_COLUMN, read_split
from vae_eval.evaluate.context import Context

if TYPE_CHECKING:
    from vae_eval.models.inputs import Inputs

REMEDY = "Call ve.pp.split(adata), train on the 'train' cells only, and pass split_key='split'."

# Different cells can have equal values by chance when they have fewer non-zero ones than this.
_DISTINCTIVE = 20


@dataclass(frozen=True)
class Holdout:
    """Boolean masks over all cells. A cell in none of them is of unknown standing.

    `leaked` cells were declared held out but trained on: they count as training cells. `ood` cells belong
    to held-out conditions. `remark` says where the split came from, and what was assumed.
    """

    train: np.ndarray
    test: np.ndarray
    ood: np.ndarray
    leaked: np.ndarray
    split_key: str | None
    remark: str


def holdout(context: Context, split_key: str | None) -> Holdout:
    """Combine the split column with the model's own record. The column is `split_key`, or else "split" if valid."""
    roles, key = np.full(context.data.n_obs, ""), split_key
    if split_key is not None:
        roles = read_split(context.column(split_key), split_key)
    elif context.default_split is not None:
        roles, key = context.default_split, SPLIT_COLUMN
    ood, nobody = (roles == "ood") | context.ood, np.zeros(len(roles), bool)
    declared = (roles == "test") & ~ood
    record = trained_on(context)
    remark = "" if context.model is None else context.model.training.remark
    if record is None:
        if key is not None:
            unchecked = ", and it could not be checked that the model never saw them" if context.model else ""
            remark = f"Held-out cells are the 'test' cells of obs[{key!r}]{unchecked}. {remark}"
        return Holdout((roles == "train") & ~ood, declared, ood, nobody, key, remark.strip())
    trained, new = record
    training, doubtful = context.inputs.model.training, _in_doubt(context) & ~trained
    assert training.cells is not None
    if training.data is None and (absent := (~training.cells.isin(context.data.obs_names)).sum()):
        remark = (
            f"{absent:,} of the training cells are not here by name. The model keeps only their names, "
            f"so it is assumed that they are not here under others. {remark}"
        )
    for covariate, codes in training.untrained.items():
        decodable = ~np.isin(context.inputs.covariates[covariate], codes)
        new, doubtful = new & decodable, doubtful & decodable
    if split_key is None and new.any():
        source = f"Held-out cells are the {(new & ~ood).sum():,} that the model's own record leaves out of training."
        return Holdout(trained & ~ood, new & ~ood, ood, nobody, None, f"{source} {remark}".strip())
    vouched = doubtful if training.trusts_split else doubtful & ~_in_doubt(context, outsiders=False)
    if (declared & vouched).any():
        new, remark = new | vouched, f"It could not be checked that no earlier training saw them. {remark}"
    if not trained.any() and not new.any() and not doubtful.any():
        remark = "None of the model's training cells is here by name, so it is unknown if these are new or renamed."
        return Holdout(nobody, declared, ood, nobody, key, remark)
    source = f"Held-out cells are the 'test' cells of obs[{key!r}] that the model was not trained on. " if key else ""
    return Holdout(trained & ~ood, declared & new, ood, declared & trained, key, f"{source}{remark}".strip())


def trained_on(context: Context) -> tuple[np.ndarray, np.ndarray] | None:
    """Mark the cells that the model is known to have been trained on, and those known to be new to it.

    Returns `None` without a model, or if it has no record.
    """
    if context.model is None or context.model.training.cells is None:
        return None
    trained, absent = context.once(("trained on", id(context.model)), lambda: _trained_on(context))
    return trained, absent & ~_in_doubt(context)


def training_inputs(context: Context) -> "Inputs | None":
    """Return the data that the model holds, if their values are still those that it was trained on."""
    inputs, held = context.inputs, context.shared["training inputs"]
    if held is None or not all(survey.detected.any() for survey in held.surveys.values()):
        return None
    counts = [name for name, kind in inputs.kinds.items() if kind != "continuous"]
    return held if all(held.scale(name) in ("counts", "estimates") for name in counts) else None


def _trained_on(context: Context) -> tuple[np.ndarray, np.ndarray]:
    inputs, names = context.inputs, context.data.obs_names
    training, held = inputs.model.training, training_inputs(context)
    assert training.cells is not None
    distinctive = sum(survey.detected for survey in inputs.surveys.values()) >= _DISTINCTIVE

    def with_values_of(fingerprints: np.ndarray) -> np.ndarray:
        return pd.Index(inputs.fingerprints).isin(fingerprints)

    if held is inputs:
        trained = np.zeros(len(names), bool)
        trained[training.rows] = True
        trained |= with_values_of(inputs.fingerprints[trained]) & distinctive
        return trained, ~trained
    named = names.isin(training.cells)
    if held is not None:
        same = with_values_of(held.fingerprints[training.rows])
        # Under a training cell's name but with other values, a cell may be either an edit of it or a namesake.
        return same & (named | distinctive), ~named & ~same
    trained = named | (with_values_of(inputs.fingerprints[named]) & distinctive)
    if training.data is not None:
        return trained, ~trained & names.isin(training.data.obs_names)
    # Without their values, training cells that are not here by name could be here under another.
    absent = training.cells[~training.cells.isin(names)]
    if not named.any() and len(names) >= len(absent):
        return trained, trained
    return trained, ~trained & ~_contains_any(names, absent)


def _in_doubt(context: Context, *, outsiders: bool = True) -> np.ndarray:
    """Mark the cells that training may have seen, although the model's record does not list them."""
    training, names = context.inputs.model.training, context.data.obs_names
    if training.complete and training.doubtful.empty:
        return np.zeros(len(names), bool)
    own = pd.Index([]) if training.data is None else training.data.obs_names
    doubtful, among_own = names.isin(training.doubtful), names.isin(own)
    if (held := training_inputs(context)) is not None:
        fingerprints = pd.Index(context.inputs.fingerprints)
        doubtful |= fingerprints.isin(held.fingerprints[own.isin(training.doubtful)])
        among_own = fingerprints.isin(held.fingerprints)
    return doubtful | ~among_own if outsiders and not training.complete else doubtful


def _contains_any(names: pd.Index, originals: pd.Index) -> np.ndarray:
    """Mark names that are one of `originals` with a prefix or suffix, as concatenation leaves them."""
    found = np.zeros(len(names), bool)
    if len(originals):
        for affix in (r"^[^-_:]*[-_:]", r"[-_:][^-_:]*$"):
            found |= names.str.replace(affix, "", regex=True).isin(originals)
    return found
