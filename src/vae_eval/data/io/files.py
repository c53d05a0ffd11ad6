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

from vae_eval.data.names import listing, lookup

DATA_SUFFIXES = (".h5ad", ".h5mu")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
SCVI_FILE = "model.pt"

_DELIMITERS = ",;\t"


def read_data(path: Path) -> Any:
    """Read an AnnData from h5ad or zarr, a MuData from h5mu, or one modality of it from `file.h5mu/name`.

    Large matrices stay on disk.
    """
    import anndata

    from vae_eval.data.io.large import open_large

    if path.parent.suffix.lower() == ".h5mu":
        return lookup(read_data(path.parent).mod, path.name, f"the modalities of {str(path.parent)!r}")
    if not path.exists():
        raise ValueError(f"There is no file {str(path)!r}. Check the path.")
    suffix = path.suffix.lower()
    if suffix not in (*DATA_SUFFIXES, ".zarr"):
        raise ValueError(f"{str(path)!r} must end in .h5ad, .h5mu or .zarr. Save the data with adata.write_h5ad().")
    try:
        if (large := open_large(path)) is not None:
            return large
        if suffix == ".h5mu":
            import mudata

            return mudata.read_h5mu(path)
        return anndata.read_zarr(path) if suffix == ".zarr" else anndata.read_h5ad(path)
    except MemoryError:
        raise
    except Exception as error:  # the readers raise a dozen kinds
        raise ValueError(f"{str(path)!r} is damaged, or is no {suffix} file ({error}). Save it again.") from error


def data_beside(model_file: Path) -> list[Path]:
    """List the data files that scvi-tools saved with `<prefix>model.pt`. Any other file has none."""
    if not model_file.name.endswith(SCVI_FILE):
        return []
    prefix = model_file.name.removesuffix(SCVI_FILE)
    return [path for name in ("adata.h5ad", "mdata.h5mu") if (path := model_file.with_name(prefix + name)).exists()]


def write_data(data: Any, path: Path) -> None:
    """Write an AnnData as h5ad, or a MuData as h5mu."""
    import anndata

    from vae_eval.data.io.large import write_in_blocks

    with anndata.settings.override(allow_write_nullable_strings=True):  # as files from pandas 3 hold them
        write_in_blocks(data, path)


def read_numbers(path: Path) -> pd.DataFrame:
    """Read a UTF-8 table of numbers that has names in its first row and column.

    Commas, semicolons or tabs separate the fields. Beside the last two, a comma is a decimal mark.
    """
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            delimiter = max(_DELIMITERS, key=file.read(2**16).lstrip().partition("\n")[0].count)
            file.seek(0)
            reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True)
            return _numbers(((reader.line_num, row) for row in reader if any(map(str.strip, row))), delimiter != ",")
    except (UnicodeDecodeError, csv.Error) as error:
        raise ValueError(f"{str(path)!r} is not CSV text in UTF-8 ({error}). Save it as 'CSV UTF-8'.") from error
    except ValueError as error:
        raise ValueError(
            f"{str(path)!r} cannot be read: {error}. It needs the column names in its first line, with no title "
            "above them, and on each further line a name and then only numbers."
        ) from error


def _numbers(lines: Iterator[tuple[int, list[str]]], decimal_comma: bool) -> pd.DataFrame:
    header = [name.strip() for name in next(lines, (0, []))[1]]
    while header and not header[-1]:
        header.pop()
    names: list[str] = []
    values = []
    for line, row in lines:
        if not names and len(row) == len(header) + 1 and header[0] and row[-1].strip():
            header.insert(0, "")  # R's write.table names no first column
        if len(row) < len(header) or any(map(str.strip, row[len(header) :])) or len(header) < 2:
            raise ValueError(f"line {line} has {len(row)} fields, and the header has {len(header)}")
        fields = row[1 : len(header)]
        try:
            values.append(np.array([field.replace(",", ".") for field in fields] if decimal_comma else fields, float))
        except ValueError as error:
            raise ValueError(f"in line {line}, {error}") from error
        names.append(row[0].strip())
    if not names:
        raise ValueError("it holds no table")
    return pd.DataFrame(np.stack(values), names, header[1:])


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
    place = path if path.is_dir() else path.resolve().parent  # a folder may be a mount, or its parent read-only
    with tempfile.TemporaryDirectory(prefix=".vae-eval-", dir=place) as folder:
        draft = Path(folder) / f"draft{path.suffix}"
        yield draft
        if path.is_dir():
            for file in draft.iterdir():
                file.replace(path / file.name)
        else:
            draft.replace(path.resolve())
