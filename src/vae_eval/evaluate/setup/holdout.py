"""Decide which cells the model was trained on, and which are truly held out."""

from dataclasses import dataclass

import numpy as np

from vae_eval.data.splits import SPLIT_COLUMN
from vae_eval.evaluate.setup.cache import Cache
from vae_eval.evaluate.setup.conditions import ScreenKeys, held_out_cells
from vae_eval.evaluate.setup.training_cells import possibly_trained, trained_on
from vae_eval.metrics.labels.agreement import nmi

REMEDY = "Call ve.pp.split(adata), train on the 'train' cells only, and pass split_key='split'."

_ALIKE_LABELS = 0.25  # the NMI above which training on one column gives another away


@dataclass(frozen=True)
class Holdout:
    """Boolean masks over all cells. A cell in none of them is of unknown standing.

    `leaked` cells were declared held out but trained on: they count as training cells. `ood` cells belong
    to held-out conditions. `note` says where the split came from, and what was assumed.
    """

    train: np.ndarray
    test: np.ndarray
    ood: np.ndarray
    leaked: np.ndarray
    split_key: str | None
    note: str


def find_holdout(cache: Cache, split_key: str | None, screen: ScreenKeys | None) -> Holdout:
    """Combine the split column with the model's own record. The column is `split_key`, or else "split" if valid."""
    nobody = np.zeros(cache.data.n_obs, bool)
    roles = cache.split(split_key)
    key = None if roles is None else split_key or SPLIT_COLUMN
    roles = np.full(len(nobody), "") if roles is None else roles
    ood = (roles == "ood") | (cache.split(None) == "ood")
    if screen is not None:
        ood |= held_out_cells(cache, screen, split_key)
    declared = (roles == "test") & ~ood
    record = trained_on(cache)
    remark = "" if cache.model is None else cache.model.training.remark
    if record is None:
        if key is not None:
            unchecked = ", and it could not be checked that the model never saw them" if cache.model else ""
            remark = f"Held-out cells are the 'test' cells of obs[{key!r}]{unchecked}. {remark}"
        return Holdout((roles == "train") & ~ood, declared, ood, nobody, key, remark.strip())
    trained, new = record
    training, doubtful = cache.inputs.model.training, possibly_trained(cache) & ~trained
    assert training.cells is not None
    if training.data is None and (absent := (~training.cells.isin(cache.data.obs_names)).sum()):
        remark = (
            f"{absent:,} of the training cells are not here by name. The model keeps only their names, "
            f"so it is assumed that they are not here under others. {remark}"
        )
    for covariate, codes in training.untrained.items():
        decodable = ~np.isin(cache.inputs.covariates[covariate], codes)
        new, doubtful = new & decodable, doubtful & decodable
    if split_key is None and new.any():
        source = f"Held-out cells are the {(new & ~ood).sum():,} that the model's own record leaves out of training."
        return Holdout(trained & ~ood, new & ~ood, ood, nobody, None, f"{source} {remark}".strip())
    vouched = doubtful if training.trusts_split else doubtful & ~possibly_trained(cache, outsiders=False)
    if (declared & vouched).any():
        new, remark = new | vouched, f"It could not be checked that no earlier training saw them. {remark}"
    if not trained.any() and not new.any() and not doubtful.any():
        remark = "None of the model's training cells is here by name, so it is unknown if these are new or renamed."
        return Holdout(nobody, declared, ood, nobody, key, remark)
    source = f"Held-out cells are the 'test' cells of obs[{key!r}] that the model was not trained on. " if key else ""
    return Holdout(trained & ~ood, declared & new, ood, declared & trained, key, f"{source}{remark}".strip())


def labels_seen_in_training(cache: Cache, key: str | None) -> np.ndarray:
    """Mark the cells whose labels the model may have trained on, under this key or one that says much the same."""
    names = cache.data.obs_names
    seen_in_any = np.zeros(len(names), bool)
    if cache.model is None or key is None or not (training := cache.model.training).labelled:
        return seen_in_any
    record = trained_on(cache)
    not_new = ~seen_in_any if record is None else ~record[1]
    for column, cells in training.labelled.items():
        if cells is None:
            seen = not_new
        else:  # a cell that may be a training cell under another name may be a labelled one
            known = cells if training.cells is None else training.cells.append(training.doubtful)
            renamed = not_new & ~names.isin(known)
            seen = names.isin(cells) | (renamed if record is not None or not names.isin(cells).any() else False)
        if column != key and column in cache.data.obs:
            trained, asked = (cache.labels(name, cell_types=True).codes[seen] for name in (column, key))
            both = (trained >= 0) & (asked >= 0)
            if both.any() and nmi(trained[both], asked[both]) < _ALIKE_LABELS:
                continue
        seen_in_any |= seen
    return seen_in_any
