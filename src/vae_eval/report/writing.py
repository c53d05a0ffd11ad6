"""Choose the result and the format, and write the file."""

import os
from pathlib import Path

from vae_eval import get
from vae_eval._on_disk import Data
from vae_eval.data.io.drafts import replacing
from vae_eval.data.io.files import check_destination
from vae_eval.data.names import UnknownKeyError
from vae_eval.report.record import as_json

SUFFIXES = (".html", ".htm", ".json")


def write(adata: Data, path: str | os.PathLike[str], key: str | None) -> None:
    """Write the report that :func:`vae_eval.report` describes."""
    if not hasattr(adata, "uns"):
        raise TypeError(f"Pass the AnnData or MuData that the tool was run on, not a {type(adata).__name__}.")
    path = Path(path).expanduser()
    check_destination(path, SUFFIXES)
    key = default_key(adata) if key is None else key
    if path.suffix.lower() == ".json":
        pieces = as_json(get.result(adata, key), key)
    else:
        from vae_eval.report.page import as_html  # imports matplotlib

        pieces = iter([as_html(adata, key)])
    with replacing(path) as draft, draft.open("w", encoding="utf-8") as file:
        file.writelines(pieces)


def default_key(adata: Data) -> str:
    """Name the latest verdict or, where there is none, the latest result."""
    stored = get.results(adata)
    if stored.empty:
        raise UnknownKeyError("The data hold no results to report. Run a tool such as ve.tl.gates first.")
    return (stored.index if stored["status"].isna().all() else stored.dropna().index)[0]
