"""Stored results as objects and tables."""

from collections.abc import Callable, Iterator
from typing import Any

import pandas as pd

from vae_eval.data.names import UnknownKeyError, lookup
from vae_eval.results import Result, store

__all__ = ["result", "results"]


def result(adata: Any, key: str | None = None) -> Result:
    """Give back the object that a tool returned, also from a saved file.

    Parameters
    ----------
    adata
        The AnnData or MuData that the tool was run on.
    key
        The tool's name, or the `key_added` that it was given. By default, the latest result.

    Examples
    --------
    >>> verdict = ve.get.result(adata, "gates")
    >>> verdict.parts["probe"].per_class
    """
    return find(adata, key, lambda _: True, "a tool such as ve.tl.gates")


def results(adata: Any) -> pd.DataFrame:
    """List the stored results, the latest first, with the tool that made each and its status if it is a verdict.

    Examples
    --------
    >>> ve.get.results(adata)
    """
    stored = {key: store.unpack(entry) for key, entry in store.entries(adata).items()}
    rows = [(found.tool, getattr(found, "status", None)) for found in stored.values()]
    return pd.DataFrame(rows, pd.Index(list(stored), name="key"), ["tool", "status"])


def find(adata: Any, key: str | None, suits: Callable[[Result], bool], made_by: str) -> Result:
    """Return the result under `key`, or the part of it, that `suits`; with no key, the latest that does."""
    stored = store.entries(adata)
    for entry in stored.values() if key is None else [lookup(stored, key, f"uns[{store.UNS_KEY!r}]")]:
        for candidate in _with_parts(store.unpack(entry)):
            if suits(candidate):
                return candidate
    subject = "No stored result has" if key is None else f"The result {key!r} does not have"
    raise UnknownKeyError(f"{subject} what is needed here. Run {made_by} first.")


def _with_parts(found: Result) -> Iterator[Result]:
    yield found
    for part in found.parts.values():
        yield from _with_parts(part)
