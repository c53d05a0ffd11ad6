"""Read users' files, and write ours whole or not at all."""

import contextlib
import csv
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from vae_eval.data.names import listing

DATA_SUFFIXES = (".h5ad", ".h5mu")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt")

_DELIMITERS = ",;\t"


def read_data(path: Path) -> Any:
    """Read an AnnData from h5ad or zarr, or a MuData from h5mu."""
    import anndata

    if not path.exists():
        raise ValueError(f"There is no file {str(path)!r}. Check the path.")
    suffix = path.suffix.lower()
    if suffix not in (*DATA_SUFFIXES, ".zarr"):
        raise ValueError(f"{str(path)!r} must end in .h5ad, .h5mu or .zarr. Save the data with adata.write_h5ad().")
    try:
        if suffix == ".h5mu":
            import mudata

            return mudata.read_h5mu(path)
        return anndata.read_zarr(path) if suffix == ".zarr" else anndata.read_h5ad(path)
    except MemoryError:
        raise
    except Exception as error:  # the readers raise a dozen kinds
        raise ValueError(f"{str(path)!r} is damaged, or is no {suffix} file ({error}). Save it again.") from error


def write_data(data: Any, path: Path) -> None:
    """Write an AnnData as h5ad, or a MuData as h5mu."""
    import anndata

    with anndata.settings.override(allow_write_nullable_strings=True):  # as files from pandas 3 hold them
        data.write(path)


def read_numbers(path: Path) -> pd.DataFrame:
    """Read a UTF-8 table of numbers that has names in its first row and column.

    Commas, semicolons or tabs separate the fields. Beside the last two, a comma is a decimal mark.
    """
    where = repr(str(path))
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            delimiter = max(_DELIMITERS, key=file.read(2**16).lstrip().partition("\n")[0].count)
            file.seek(0)
            reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True)
            lines = [(reader.line_num, row) for row in reader if any(map(str.strip, row))]
    except (UnicodeDecodeError, csv.Error) as error:
        raise ValueError(f"{where} is not CSV text in UTF-8 ({error}). Save it as 'CSV UTF-8'.") from error
    layout = "It needs the column names in its first line, and a name at the start of each further line."
    if len(lines) < 2:
        raise ValueError(f"{where} holds no table. {layout}")
    header = [name.strip() for name in lines.pop(0)[1]]
    if len(header) == len(lines[0][1]) - 1 and header[0]:  # R's write.table names no first column
        header.insert(0, "")
    while header and not header[-1]:
        header.pop()
    values = np.empty((len(lines), len(header) - 1))
    for place, (line, row) in enumerate(lines):
        if len(row) < len(header) or any(map(str.strip, row[len(header) :])) or len(header) < 2:
            raise ValueError(f"Line {line} of {where} has {len(row)} fields under {len(header)} names. {layout}")
        fields = row[1 : len(header)]
        try:
            values[place] = fields if delimiter == "," else [field.replace(",", ".") for field in fields]
        except ValueError as error:
            raise ValueError(f"Line {line} of {where} must hold a name and then only numbers: {error}.") from error
    return pd.DataFrame(values, [row[0].strip() for _, row in lines], header[1:])


def check_destination(path: Path, suffixes: Sequence[str]) -> None:
    """Refuse a path that could not be written, before any work is done."""
    if path.suffix.lower() not in suffixes:
        raise ValueError(f"{str(path)!r} must end in one of {listing(suffixes)}.")
    if path.is_dir():
        raise ValueError(f"{str(path)!r} is a folder. Name a file.")
    check_folder(path.parent)


def check_folder(folder: Path) -> None:
    """Refuse a folder that nothing can be written in."""
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise ValueError(f"The folder {str(folder)!r} is missing or read-only. Make it, or choose another.")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a place to write, whose content takes the place of `path` only if no error follows.

    Where that is a folder and `path` is one already, its files are moved in, and the other files there stay.
    """
    with tempfile.TemporaryDirectory(prefix=".vae-eval-", dir=path.resolve().parent) as folder:
        draft = Path(folder) / f"draft{path.suffix}"
        yield draft
        if path.is_dir():
            for file in draft.iterdir():
                file.replace(path / file.name)
        else:
            draft.replace(path.resolve())
