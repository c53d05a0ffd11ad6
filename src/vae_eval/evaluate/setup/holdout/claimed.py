"""Which cells the model's record and the split column call held out."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from vae_eval.data.splits import SPLIT_COLUMN
from vae_eval.evaluate.setup.cache import Cache
from vae_eval.evaluate.setup.conditions import ScreenKeys, held_out_cells
from vae_eval.evaluate.setup.training_cells import possibly_trained, trained_on

REMEDY = "Call ve.pp.split(adata), train on the 'train' cells only, and pass split_key='split'."


@dataclass(frozen=True, eq=False)
class Holdout:
    """Boolean masks over all cells. A cell in none of them is neither trained on nor held out, as far as is known.

    Attributes
    ----------
    leaked
        Cells that the split column calls held out, but that were trained on. They count as training cells.
    split_key
        The column that the held-out cells come from, if they do.
    recorded
        Whether the training cells come from the model's record.
    evidence, note
        Whether the `test` cells can be taken as held out, and why.
    began_trained
        Whether the training history turned out to begin at a model that was trained already.
    """

    train: np.ndarray
    test: np.ndarray
    leaked: np.ndarray
    split_key: str | None
    recorded: bool
    note: str
    evidence: Literal["verified", "vouched", "unknown"] = "unknown"
    began_trained: bool = False


def held_out_conditions(cache: Cache, split_key: str | None, screen: ScreenKeys | None) -> np.ndarray:
    """Mark the cells that a split calls `ood`, and those of a screen's held-out conditions."""
    ood = np.zeros(cache.data.n_obs, bool) | (cache.split(split_key) == "ood") | (cache.split(None) == "ood")
    return ood if screen is None else ood | held_out_cells(cache, screen, split_key)


def from_column(cache: Cache, split_key: str | None, ood: np.ndarray) -> Holdout:
    """Take the split column at its word. It is `split_key`, or else "split" if that is a split."""
    nobody = np.zeros(cache.data.n_obs, bool)
    if (roles := cache.split(split_key)) is None:
        return Holdout(nobody, nobody, nobody, None, recorded=False, note="")
    key = split_key or SPLIT_COLUMN
    note = f"Held-out cells are the 'test' cells of obs[{key!r}]."
    return Holdout((roles == "train") & ~ood, (roles == "test") & ~ood, nobody, key, recorded=False, note=note)


def claimed_holdout(cache: Cache, split_key: str | None, ood: np.ndarray) -> Holdout:
    """Combine the split column with the model's record, which comes first unless `split_key` is given."""
    column, record = from_column(cache, split_key, ood), trained_on(cache)
    if record is None:
        return column
    trained, new = record
    doubtful = possibly_trained(cache) & ~trained
    if not (trained | new | doubtful).any():  # the training cells are not here by name, but may be under others
        return column
    for covariate, codes in cache.inputs.model.training.untrained.items():
        decodable = ~np.isin(cache.inputs.covariates[covariate], codes)
        new, doubtful = new & decodable, doubtful & decodable
    if column.split_key is None or (split_key is None and new.any()):
        test = (new if new.any() else doubtful) & ~ood
        note = "Held-out cells are those that the model's record leaves out of training."
        return Holdout(trained & ~ood, test, column.leaked, None, recorded=True, note=note if test.any() else "")
    note = f"Held-out cells are the 'test' cells of obs[{column.split_key!r}] that the model was not trained on."
    test = column.test & (new | doubtful)
    return Holdout(trained & ~ood, test, column.test & trained, column.split_key, recorded=True, note=note)
