"""Decide which cells train the probe, and which test it."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from vae_eval.data.names import listing
from vae_eval.data.splits import read_split
from vae_eval.evaluate.context import Context
from vae_eval.evaluate.targets import Targets

_MANY_CELLS = 10_000
_FOLDS, _FOLDS_FOR_MANY = 10, 5


@dataclass(frozen=True)
class Folds:
    """Over `context.cells`: each `scored` cell is predicted from the `trainers` outside its own `fold`.

    `groups` holds the scored cells' group codes. `leaked` counts test cells whose labels the model trained on.
    """

    trainers: np.ndarray
    scored: np.ndarray
    fold: np.ndarray
    groups: np.ndarray | None
    leaked: int

    @property
    def numbers(self) -> np.ndarray:
        """The folds that have cells to score."""
        return np.unique(self.fold[self.scored])


def make_folds(context: Context, targets: Targets, split_key: str | None, group_key: str | None) -> Folds:
    """Follow the split, or else cross-validate; never train and test on one group. Drops what cannot be scored."""
    codes = targets.labels.codes
    trainers = tested = np.ones(len(codes), bool)
    units = np.arange(len(codes))
    if split_key is not None:
        roles = read_split(context.column(split_key), split_key)
        if lacking := [role for role in ("train", "test") if role not in roles]:
            raise ValueError(f"obs[{split_key!r}] has no {listing(lacking)} cells. Make a split with ve.pp.split.")
        trainers, tested = roles[context.cells] == "train", roles[context.cells] == "test"
        targets.drop(~trainers & ~tested, "marked neither 'train' nor 'test'")
    if group_key is not None:
        groups = context.labels(group_key)
        if len(groups.names) < 2:
            raise ValueError(f"obs[{group_key!r}] has fewer than two groups, so none can be held out. Omit group_key.")
        units = groups.codes[context.cells]
        targets.drop(units < 0, "without a group")

    dealt = tested & targets.usable
    fold = np.full(len(codes), -1)
    shared = np.isin(units, units[dealt]) & targets.usable
    n_folds = _FOLDS if targets.usable.sum() <= _MANY_CELLS else _FOLDS_FOR_MANY
    fold[shared] = _deal(units[shared], codes[shared], n_folds) if (shared & trainers).any() else 0

    unlearnable = np.zeros(len(targets.labels.names), bool)
    for number in np.unique(fold[dealt]):
        unlearnable |= (targets.sizes(dealt & (fold == number)) > 0) & (targets.sizes(trainers & (fold != number)) == 0)
    apart = "with no 'train' cells" if group_key is None else "that no other group has to learn from"
    targets.drop_classes(unlearnable, f"in classes {apart}")
    tested = tested & targets.usable
    scored = tested & ~targets.revealed
    leaked = 0 if split_key is None else int((tested & targets.revealed).sum())
    return Folds(trainers & targets.usable, scored, fold, None if group_key is None else units[scored], leaked)


def _deal(units: np.ndarray, codes: np.ndarray, n_folds: int) -> np.ndarray:
    """Deal cells or groups out in turn, sorted by the rarest class that each holds, which spreads every class.

    The cells come in random order, and only that order breaks ties: the names of labels and groups play no part.
    """
    units, codes = pd.factorize(units)[0], pd.factorize(codes)[0]
    rarity = np.argsort(np.argsort(np.bincount(codes), kind="stable"))
    rarest = np.full(units.max() + 1, len(rarity))
    np.minimum.at(rarest, units, rarity[codes])
    return (np.argsort(np.argsort(rarest, kind="stable")) % n_folds)[units]
