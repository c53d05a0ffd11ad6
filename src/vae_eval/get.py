"""Stored results as objects and tables."""

from collections.abc import Callable, Iterator

import pandas as pd

from vae_eval._on_disk import Data
from vae_eval.data.names import UnknownKeyError, lookup
from vae_eval.results import Result, store

__all__ = ["result", "results"]


def result(adata: Data, key: str | None = None) -> Result:
    """Return a stored result, also from a saved file.

    Parameters
    ----------
    adata
        The AnnData or MuData that the tool was run on.
    key
        The tool's name, or the `key_added` that it was given. By default, the latest result.

    Returns
    -------
    The object that the tool returned.

    Examples
    --------
    >>> result = ve.tl.cluster(adata, model)
    >>> ve.get.result(adata, "cluster") == result
    True
    """
    return find(adata, key, lambda _: True, "a tool such as ve.tl.gates")


def results(adata: Data) -> pd.DataFrame:
    """List the stored results, the latest first.

    Parameters
    ----------
    adata
        The AnnData or MuData that the tools were run on.

    Returns
    -------
    A row for each key, with the `tool` that made the result and, for a verdict, its `status`.

    Examples
    --------
    >>> result = ve.tl.cluster(adata, model, key_added="clusters")
    >>> ve.get.results(adata)["tool"].to_dict()
    {'clusters': 'cluster'}
    """
    stored = {key: store.unpack(entry) for key, entry in store.entries(adata).items()}
    rows = [(item.tool, getattr(item, "status", None)) for item in stored.values()]
    return pd.DataFrame(rows, pd.Index(list(stored), name="key"), ["tool", "status"])


def find(adata: Data, key: str | None, matches: Callable[[Result], bool], made_by: str) -> Result:
    """Return the result under `key`, or its part, that `matches`. With no key, search from the latest."""
    stored = store.entries(adata, key)
    for entry in stored.values() if key is None else [lookup(stored, key, f"uns[{store.UNS_KEY!r}]")]:
        for candidate in _with_parts(store.unpack(entry)):
            if matches(candidate):
                return candidate
    subject = "No stored result has" if key is None else f"The result {key!r} does not have"
    raise UnknownKeyError(f"{subject} what is needed here. Run {made_by} first.")


def _with_parts(parent: Result) -> Iterator[Result]:
    yield parent
    for part in parent.parts.values():
        yield from _with_parts(part)
