"""A page from stored results and plots. Every `import vae_eval` runs this file, so it imports next to nothing."""

import os
from typing import Any

__all__ = ["report"]


def report(adata: Any, path: str | os.PathLike[str], *, key: str | None = None) -> None:
    """Write a stored result as one self-contained HTML page, or as strict JSON.

    The file appears whole or not at all, and replaces any file at `path`.

    Parameters
    ----------
    adata
        The AnnData or MuData that a tool was run on. Only the stored results are read.
    path
        The file to write, ending in `.html` or `.json`.
    key
        The stored result. By default the latest verdict or, where there is none, the latest result.

    Examples
    --------
    >>> ve.tl.gates(adata, model)
    >>> ve.report(adata, "verdict.html")
    """
    from vae_eval.report.writing import write

    write(adata, path, key)
