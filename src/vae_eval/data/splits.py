"""Read a column that splits cells into training and held-out ones."""

from typing import Any

import numpy as np

from vae_eval.data.labels import encode
from vae_eval.data.names import listing

SPLIT_COLUMN = "split"

_SPELLINGS = {
    "train": "train", "training": "train",
    "test": "test", "testing": "test", "heldout": "test", "holdout": "test",
    "val": "validation", "valid": "validation", "validation": "validation",
    "ood": "ood",
}  # fmt: skip


def read_split(values: Any, key: str) -> np.ndarray:
    """Return "train", "test", "ood" or "" (unassigned) for each cell.

    Validation cells count as test cells only where there are no others, since they may have steered training.
    """
    labels = encode(values, f"values of obs[{key!r}]")
    roles = [_SPELLINGS.get("".join(filter(str.isalnum, name.lower()))) for name in labels.names]
    if None in roles:
        strange = [name for name, role in zip(labels.names, roles, strict=True) if role is None]
        raise ValueError(
            f"obs[{key!r}] holds {listing(strange)}, but a split is made of 'train' and 'test' "
            "(and optionally 'validation' and 'ood'). Rename the values, or make a split with ve.pp.split."
        )
    validation = "" if "test" in roles else "test"
    return np.array([validation if role == "validation" else role for role in roles] + [""])[labels.codes]
