"""A page from stored results and plots. Every `import vae_eval` runs this file, so keep its imports light."""

from __future__ import annotations  # so that inspect.signature does not need the names that are imported for typing

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vae_eval._on_disk import Data

__all__ = ["report"]


def report(adata: Data, path: str | os.PathLike[str], *, key: str | None = None) -> None:
    """Write a stored result as one self-contained HTML page, or as strict JSON.

    The file is written atomically, and replaces any file at `path`, whose permissions it keeps.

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
    >>> verdict = ve.tl.gates(adata, model, preset="smoke")
    >>> ve.report(adata, "verdict.html")
    """
    from vae_eval.report.writing import write

    write(adata, path, key)
