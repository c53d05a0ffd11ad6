"""Read and write users' files."""

import functools
import io
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from vae_eval._on_disk import Data
from vae_eval.data.names import listing, lookup

DATA_SUFFIXES = (".h5ad", ".h5mu")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
SCVI_FILE = "model.pt"

_BLANK = ",;\t \n"


def read_data(path: Path) -> Data:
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
    except Exception as error:  # the readers raise many kinds of error
        raise ValueError(f"{str(path)!r} is damaged, or is not a {suffix} file ({error}). Save it again.") from error


def data_beside(model_file: Path) -> list[Path]:
    """List the data files that scvi-tools saved with `<prefix>model.pt`. Any other file has none."""
    if not model_file.name.endswith(SCVI_FILE):
        return []
    prefix = model_file.name.removesuffix(SCVI_FILE)
    return [path for name in ("adata.h5ad", "mdata.h5mu") if (path := model_file.with_name(prefix + name)).exists()]


def write_data(data: Data, path: Path) -> None:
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
        return _read_numbers(path)
    except UnicodeDecodeError as error:
        raise ValueError(f"{str(path)!r} is not CSV text in UTF-8 ({error}). Save it as 'CSV UTF-8'.") from error
    except ValueError as error:
        raise ValueError(
            f"{str(path)!r} cannot be read: {str(error).strip()}. It needs the column names in its first line, with "
            "no title above them, and on each further line a name and then only numbers."
        ) from error


def _read_numbers(path: Path) -> pd.DataFrame:
    with path.open(encoding="utf-8-sig") as file:
        n_skipped, first = next(((n, line) for n, line in enumerate(file, 1) if line.strip(_BLANK)), (0, ""))
    sep = max(",;\t", key=first.count)
    read = functools.partial(pd.read_csv, sep=sep, header=None, skipinitialspace=True, keep_default_na=False)
    # The header is read apart, because pandas would rename a repeated gene.
    header = [name.strip() for name in read(io.StringIO(first.rstrip(_BLANK)), dtype=str).iloc[0]]
    table = read(path, skiprows=n_skipped, dtype={0: str}, na_values="", low_memory=False).dropna(how="all")
    width = np.flatnonzero(table.notna().any()).max(initial=0) + 1  # spreadsheets add empty columns
    if header[0] and width == len(header) + 1:
        header.insert(0, "")  # R's write.table names no first column
    if width > len(header) or len(header) < 2:
        raise ValueError(f"its rows have {width} fields, and the header has {len(header)}")
    names = table[0].fillna("").str.strip().to_numpy()
    table = table.reindex(columns=range(1, len(header)))
    numbers = pd.DataFrame(np.column_stack([_numbers(column, sep) for _, column in table.items()]), names, header[1:])
    if numbers.isna().any(axis=None):
        row, column = np.argwhere(numbers.isna())[0]
        value = table.iloc[row].fillna("").iloc[column]
        raise ValueError(f"row {names[row]!r} has {str(value)!r} for {header[column + 1]!r}")
    return numbers


def _numbers(column: pd.Series, sep: str) -> np.ndarray:
    if column.dtype.kind not in "iuf":
        text = column.astype(str)
        column = pd.to_numeric(text if sep == "," else text.str.replace(",", "."), errors="coerce")
    return column.to_numpy(float)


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
