"""Turn users' labels into integer codes, and find the columns that hold them."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

MAX_LEVELS = 10_000

_MISSING = frozenset({"", "nan", "<na>"})
_UNANNOTATED = _MISSING | {"na", "n/a", "unknown", "unlabeled", "unlabelled", "unassigned", "unannotated"}

# In order of preference, in lower case and without separators.
CELL_TYPE_COLUMNS = (
    "celltype", "celltypes", "celltypelabel", "celllabel", "celllabels", "cellontologyclass", "annotation",
    "annotations", "cellannotation", "finalannotation", "seuratannotations", "celltypel1", "celltypel2",
    "bulklabels", "label", "labels", "cellline", "cellidentity",
)  # fmt: skip
BATCH_COLUMNS = ("batch", "batchid", "batchkey", "batches")


@dataclass(frozen=True)
class Labels:
    """A code for each cell, -1 where it has no label, and the name of each code. Every name is in use."""

    codes: np.ndarray
    names: np.ndarray

    @property
    def sizes(self) -> np.ndarray:
        """The number of cells with each label."""
        return np.bincount(self.codes[self.codes >= 0], minlength=len(self.names))

    def take(self, rows: np.ndarray) -> Labels:
        """Keep these cells, and the names that they use."""
        codes = self.codes[rows]
        used = np.bincount(codes + 1, minlength=len(self.names) + 1)[1:] > 0
        return Labels(np.append(np.cumsum(used) - 1, -1)[codes].astype(np.int32), self.names[used])


def encode(values: Any, what: str = "labels", *, cell_types: bool = False, most: int = MAX_LEVELS) -> Labels:
    """Encode one label per cell.

    Missing values and blanks get -1. So do placeholders such as "unknown" among `cell_types`; elsewhere,
    as for batches, they may be real levels. `what` names the values in errors.
    """
    if np.ndim(values) != 1:
        raise ValueError(f"The {what} must be one value per cell, but have shape {np.shape(values)}.")
    codes, levels = pd.factorize(values if isinstance(values, pd.Series) else pd.Series(values))
    if len(levels) > most:
        raise ValueError(
            f"The {what} have {len(levels):,} distinct values, and the limit is {most:,}. "
            "They look like cell names or measurements: pass a column of categories."
        )
    texts = np.array([_text(level) for level in levels], dtype=object)
    absent = _UNANNOTATED if cell_types else _MISSING
    known = np.array([text.lower() not in absent for text in texts], dtype=bool)
    names = np.array(sorted(set(texts[known]), key=_natural_sort_key), dtype=object)
    return Labels(np.append(pd.Index(names).get_indexer(texts), -1)[codes].astype(np.int32), names)


def are_numbers(labels: Labels) -> bool:
    """Say whether the labels are bare cluster numbers, such as `3` or `cluster_3`."""
    return all(re.fullmatch(r"(cluster|leiden|louvain|c)?[ _-]?-?[\d.,]+", name, re.I) for name in labels.names)


def customary_columns(obs: pd.DataFrame, usual_names: tuple[str, ...]) -> list[str]:
    """List the columns that have one of these names, ignoring case and separators, in order of preference."""
    ranked = [
        (usual_names.index(plain), column != "cell_type", column)
        for column in obs.columns
        if (plain := re.sub(r"[ _.-]", "", str(column).lower())) in usual_names
    ]
    return [column for *_, column in sorted(ranked)]


def _text(level: object) -> str:
    # Integer labels turn into floats as soon as one is missing.
    return str(int(level)) if isinstance(level, float | np.floating) and level.is_integer() else str(level).strip()


def _natural_sort_key(name: str) -> list[int | str]:
    return [*(int(part) if i % 2 else part.lower() for i, part in enumerate(re.split(r"(\d+)", name))), -1, name]
