"""Make and read the column that splits cells into training and held-out ones."""

from typing import Any

import numpy as np
import pandas as pd

from vae_eval.data.labels import encode
from vae_eval.data.names import listing, name_hashes, obs_column, random_order

SPLIT_COLUMN = "split"

_SPELLINGS = {
    "train": "train", "training": "train",
    "test": "test", "testing": "test", "heldout": "test", "holdout": "test",
    "val": "validation", "valid": "validation", "validation": "validation",
    "ood": "ood",
}  # fmt: skip


def read_split(data: Any, key: str | None, *, strict: bool = False) -> np.ndarray | None:
    """Return "train", "test", "ood" or "" (unassigned) for each cell, from `obs[key]` or else `obs["split"]`.

    Without a `key`, returns `None` if that column is missing or only shares the name. A `strict` caller, which is
    about to train on the split, also refuses a column that is a split only in part.
    Validation cells count as test cells only where there are no others, since they may have steered training.
    """
    name = SPLIT_COLUMN if key is None else key
    try:
        labels = encode(obs_column(data, name), f"values of obs[{name!r}]")
    except KeyError, ValueError:
        if key is None:
            return None
        raise
    roles = [_SPELLINGS.get("".join(filter(str.isalnum, label.lower()))) for label in labels.names]
    if None in roles:
        if key is None and not (strict and any(roles)):
            return None
        strange = [label for label, role in zip(labels.names, roles, strict=True) if role is None]
        raise ValueError(
            f"obs[{name!r}] holds {listing(strange)}, but a split is made of 'train' and 'test' "
            "(and optionally 'validation' and 'ood'). Rename the values, or make a split with ve.pp.split."
        )
    validation = "" if "test" in roles else "test"
    return np.array([validation if role == "validation" else role for role in roles] + [""])[labels.codes]


def split_to_replace(data: Any, key: str) -> np.ndarray | None:
    """Read the split that a new one in `obs[key]` would replace. Refuse a column that holds anything else."""
    if key not in data.obs:
        return None
    try:
        return read_split(data, key)
    except ValueError:
        raise ValueError(
            f"obs[{key!r}] holds {listing(obs_column(data, key).dropna().unique())}, which is no split into 'train' "
            "and 'test', and would be lost. Rename that column, or pass another key_added."
        ) from None


def assign_test(
    names: pd.Index, test_size: float, rng: np.random.Generator, strata: np.ndarray | None = None
) -> np.ndarray:
    """Mark a share of the names as held out, as evenly as can be over the integer `strata`.

    The choice follows the names, not their order. Every stratum keeps a member for training.
    """
    if not 0 < test_size < 1:
        raise ValueError(f"test_size must be a share between 0 and 1, such as 0.2, not {test_size!r}.")
    order = random_order(name_hashes(names), rng)
    shuffled = pd.factorize(np.zeros(len(names), int) if strata is None else strata[order])[0]
    sizes = np.bincount(shuffled)
    # Rounding the running total keeps the overall share exact.
    quotas = np.minimum(np.diff(np.rint(np.cumsum(sizes) * test_size), prepend=0), sizes - 1)
    if not quotas.any() and sizes.max(initial=0) > 1:
        quotas[sizes.argmax()] = 1
    test = np.empty(len(names), bool)
    test[order] = pd.Series(shuffled).groupby(shuffled).cumcount().to_numpy() < quotas[shuffled]
    return test
