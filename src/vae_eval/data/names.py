"""Look things up, and pair them, by name."""

import difflib
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from vae_eval._on_disk import Data, column_of


class UnknownKeyError(KeyError):
    """A key that is not there. Unlike a plain `KeyError`, it prints its message unquoted."""

    def __str__(self) -> str:
        return str(self.args[0])


def listing(names: Iterable[object], most: int = 5) -> str:
    """Quote the first few names and count the rest."""
    names = list(names)
    shown = ", ".join(repr(str(name)) for name in names[:most])
    return f"{shown} and {len(names) - most:,} more" if len(names) > most else shown


def unknown_key(key: object, where: str, known: Iterable[object]) -> UnknownKeyError:
    """Build the error for a `key` that `where` lacks, listing the near matches."""
    by_case = {str(name).lower(): name for name in known if name is not None}
    near = [by_case[match] for match in difflib.get_close_matches(str(key).lower(), by_case, cutoff=0.5)]
    if near:
        hint = f"Did you mean {listing(near)}?"
    else:
        hint = f"Choose from {listing(by_case.values(), 12)}." if by_case else "It is empty."
    return UnknownKeyError(f"{key!r} is not in {where}. {hint}")


def lookup(container: Any, key: str, where: str) -> Any:
    """Return `container[key]`, or raise an error that lists the near matches."""
    if not isinstance(key, str):
        raise TypeError(f"A key of {where} must be a string, not {type(key).__name__}. Store the values and name them.")
    if key not in container:
        raise unknown_key(key, where, container.keys())
    return container[key]


def obs_column(data: Data, key: str, where: str = "adata.obs") -> pd.Series:
    """Return an `obs` column. In a MuData it may lie in the modalities' `obs`, and is then matched by cell name."""
    if isinstance(key, str) and key not in data.obs:
        columns = [column_of(mod.obs, key) for mod in getattr(data, "mod", {}).values() if key in mod.obs]
        if (
            columns
            and columns[0].index.equals(data.obs_names)
            and columns[0].notna().all()
            and data.obs_names.is_unique
        ):
            return columns[0]
        if columns:
            merged = pd.concat(columns).dropna()
            return merged[~merged.index.duplicated()].reindex(data.obs_names)
    lookup(data.obs, key, where)
    return column_of(data.obs, key)


def positions(wanted: pd.Index, present: pd.Index, what: str, where: str) -> np.ndarray:
    """Find each wanted name in `present`; `what` (say "genes") and `where` word the errors."""
    repeated = present[present.duplicated()].intersection(wanted)
    if len(repeated):
        raise ValueError(
            f"Some {what} occur more than once in {where}, so they cannot be matched by name: {listing(repeated)}. "
            "Remove the duplicates or make the names unique."
        )
    first = np.flatnonzero(~present.duplicated())
    indices = present[first].get_indexer(wanted)
    if (indices < 0).any():
        missing = wanted[indices < 0]
        raise ValueError(
            f"{len(missing):,} of the {len(wanted):,} {what} that are needed are missing from {where}: "
            f"{listing(missing)}. Pass data that hold them all, under the same names."
        )
    return first[indices]


def modality_rows(mdata: Data, mod: str) -> np.ndarray:
    """Find each of a MuData's cells in one modality, by name: -1 where it is absent."""
    names = mdata[mod].obs_names
    rows = np.full(mdata.n_obs, -1)
    if names.equals(mdata.obs_names) and names.is_unique:
        return np.arange(mdata.n_obs)
    inside = mdata.obs_names.isin(names)
    rows[inside] = positions(mdata.obs_names[inside], names, "cells", f"mdata[{mod!r}]")
    return rows


def name_hashes(names: pd.Index) -> np.ndarray:
    """Hash each name, independently of the others."""
    return pd.util.hash_array(names.to_numpy(object), categorize=False)


def random_order(hashes: np.ndarray, rng: np.random.Generator, size: int | None = None) -> np.ndarray:
    """Permute items by their `name_hashes`, whatever their order. With `size`, return only so many of the first."""
    keys = pd.util.hash_array(hashes ^ rng.integers(2**63, dtype=np.uint64))
    if size is not None and 0 < size < len(keys):
        first = np.flatnonzero(keys <= np.partition(keys, size - 1)[size - 1])
        return first[np.argsort(keys[first], kind="stable")[:size]]
    order = np.argsort(keys)  # several times as fast as the stable sort, which only equal names need
    return (order if np.diff(keys[order]).all() else np.argsort(keys, kind="stable"))[:size]
