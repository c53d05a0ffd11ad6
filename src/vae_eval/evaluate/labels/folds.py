"""Decide which cells train the probe, and which test it."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from vae_eval.data.names import listing
from vae_eval.evaluate.labels.cells import LabelledCells
from vae_eval.evaluate.setup.setup import Setup

_MANY_CELLS = 10_000
_FOLDS, _FOLDS_FOR_MANY = 10, 5


@dataclass(frozen=True)
class Folds:
    """Over `Setup.cells`: each `scored` cell is predicted from the `train` cells outside its own `fold`.

    `groups` holds the scored cells' group codes. `leaked` counts test cells whose labels the model trained on.
    """

    train: np.ndarray
    scored: np.ndarray
    fold: np.ndarray
    groups: np.ndarray | None
    leaked: int

    @property
    def numbers(self) -> np.ndarray:
        """The folds that have cells to score."""
        return np.unique(self.fold[self.scored])

    @property
    def fingerprint(self) -> bytes:
        """A key that is equal for equal folds."""
        return self.train.tobytes() + self.scored.tobytes() + self.fold.tobytes()


def make_folds(setup: Setup, cells: LabelledCells, split_key: str | None, group_key: str | None) -> Folds:
    """Follow the split, or else cross-validate; never train and test on one group. Drops what cannot be scored."""
    codes = cells.labels.codes
    train = tested = np.ones(len(codes), bool)
    units = np.arange(len(codes))
    if split_key is not None:
        roles = setup.cache.split(split_key)
        assert roles is not None
        if missing := [role for role in ("train", "test") if role not in roles]:
            raise ValueError(f"obs[{split_key!r}] has no {listing(missing)} cells. Make a split with ve.pp.split.")
        train, tested = roles[setup.cells] == "train", roles[setup.cells] == "test"
        cells.drop(~train & ~tested, "marked neither 'train' nor 'test'")
    if group_key is not None:
        groups = setup.cache.labels(group_key)
        if len(groups.names) < 2:
            raise ValueError(f"obs[{group_key!r}] has fewer than two groups, so none can be held out. Omit group_key.")
        units = groups.codes[setup.cells]
        cells.drop(units < 0, "without a group")

    assigned = tested & cells.usable
    fold = np.full(len(codes), -1)
    shared = np.isin(units, units[assigned]) & cells.usable
    n_folds = _FOLDS if cells.usable.sum() <= _MANY_CELLS else _FOLDS_FOR_MANY
    fold[shared] = _assign_folds(units[shared], codes[shared], n_folds) if (shared & train).any() else 0

    unlearnable = np.zeros(len(cells.labels.names), bool)
    for number in np.unique(fold[assigned]):
        unlearnable |= (cells.sizes(assigned & (fold == number)) > 0) & (cells.sizes(train & (fold != number)) == 0)
    why = "with no 'train' cells" if group_key is None else "that no other group has to learn from"
    cells.drop_classes(unlearnable, f"in classes {why}")
    tested = tested & cells.usable
    scored = tested & ~cells.label_seen
    leaked = 0 if split_key is None else int((tested & cells.label_seen).sum())
    return Folds(train & cells.usable, scored, fold, None if group_key is None else units[scored], leaked)


def _assign_folds(units: np.ndarray, codes: np.ndarray, n_folds: int) -> np.ndarray:
    """Assign cells or groups to the folds in turn, sorted by their rarest class, which spreads every class.

    The cells come in random order, and only that order breaks ties: the names of labels and groups play no part.
    """
    units, codes = pd.factorize(units)[0], pd.factorize(codes)[0]
    rarity = np.argsort(np.argsort(np.bincount(codes), kind="stable"))
    rarest = np.full(units.max() + 1, len(rarity))
    np.minimum.at(rarest, units, rarity[codes])
    return (np.argsort(np.argsort(rarest, kind="stable")) % n_folds)[units]
