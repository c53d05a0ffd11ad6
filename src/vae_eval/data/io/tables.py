"""Read predictions as users save them: data files, delimited text, spreadsheets and parquet."""

import csv
import functools
from collections.abc import Collection
from pathlib import Path

import numpy as np
import pandas as pd

from vae_eval._on_disk import Data
from vae_eval.data.io.files import DATA_SUFFIXES, read_data
from vae_eval.data.names import listing

_TEXT = (".csv", ".tsv", ".txt", ".tab")
_COMPRESSED = (".gz", ".bz2", ".xz", ".zip")
_SUFFIXES = (*_TEXT, ".xlsx", ".parquet", ".pq")
_BLANK = ",;\t \n"
_HEADER_LINES = 20


def is_prediction_file(path: Path) -> bool:
    """Say whether a name ends as files of predictions do."""
    return _kind(path) in (*_SUFFIXES, *DATA_SUFFIXES, ".zarr") or path.parent.suffix.lower() == ".h5mu"


def read_predictions(path: Path, keys: Collection[str | None] = ()) -> Data | pd.DataFrame:
    """Read predicted cells, or a table whose columns `keys` may hold labels."""
    if not is_prediction_file(path):
        raise ValueError(
            f"{str(path)!r} must end in one of {listing(('.h5ad', '.zarr', *_SUFFIXES), 9)}; text may also be "
            "compressed. In R, save a table with write.csv()."
        )
    return read_table(path, keys) if _kind(path) in _SUFFIXES else read_data(path)


def read_table(path: Path, keys: Collection[str | None] = ()) -> pd.DataFrame:
    """Read a table of numbers under a header, and index it by its labels.

    These are in the columns `keys`, or in the first column and any text columns that follow it. Row numbers go.
    Commas, semicolons, tabs or spaces separate the fields of text. Beside the last three, a comma is a decimal mark.
    """
    if not path.is_file():
        raise ValueError(f"There is no file {str(path)!r}. Check the path.")
    try:
        if _kind(path) in _TEXT:
            return _indexed(*_read_text(path), keys)
        if _kind(path) == ".xlsx":
            sheet = pd.read_excel(path, header=None, keep_default_na=False, na_values="").dropna(how="all")
            sheet = sheet.dropna(axis=1, how="all")
            if sheet.iloc[:, 0].isna().iloc[1:].any():  # pandas merges the cells of a label that repeats
                sheet.iloc[1:, 0] = sheet.iloc[1:, 0].ffill()
            return _indexed([*sheet.iloc[0].fillna("").astype(str)], sheet.iloc[1:].infer_objects(), False, keys)
        table = pd.read_parquet(path)
        table = table.reset_index(names=[name or "" for name in table.index.names], allow_duplicates=True)
        return _indexed([*map(str, table.columns)], table, False, keys)
    except UnicodeDecodeError as error:
        raise ValueError(f"{str(path)!r} is not CSV text in UTF-8 ({error}). Save it as 'CSV UTF-8'.") from error
    except MemoryError, ImportError:
        raise
    except Exception as error:  # the readers raise many kinds of error
        raise ValueError(
            f"{str(path)!r} cannot be read: {str(error).strip()}. A table of predictions (CSV, TSV, xlsx or parquet) "
            "needs the genes in its first line, with no title above them, and on each further line a perturbation, "
            "perhaps a group, and then only numbers."
        ) from error


def _kind(path: Path) -> str:
    return (Path(path.stem) if path.suffix.lower() in _COMPRESSED else path).suffix.lower()


def _read_text(path: Path) -> tuple[list[str], pd.DataFrame, bool]:
    """Return the header, the rows, and whether a comma may be a decimal mark."""
    read = functools.partial(pd.read_csv, path, header=None, encoding="utf-8-sig", keep_default_na=False)
    lines = read(sep="\x1f", quoting=csv.QUOTE_NONE, dtype=str, nrows=_HEADER_LINES, skip_blank_lines=False, names=[0])[
        0
    ]
    n_skipped, first = next(((n, line) for n, line in enumerate(lines.fillna("")) if line.strip(_BLANK)), (0, ""))
    sep = max(",;\t", key=first.count) if set(first) & set(",;\t") else " "
    read = functools.partial(read, sep=sep, skipinitialspace=True)
    # The header is read apart, because pandas would rename a repeated gene.
    header = [name.strip() for name in read(skiprows=n_skipped, nrows=1, dtype=str).iloc[0]]
    rows = read(skiprows=n_skipped + 1, dtype=dict.fromkeys(range(4), str), na_values="", low_memory=False)
    rows = rows.dropna(how="all")
    width = np.flatnonzero(rows.notna().any()).max(initial=0) + 1  # spreadsheets add empty columns
    while len(header) > 1 and not header[-1]:
        header.pop()
    if header[0] and width == len(header) + 1:
        header.insert(0, "")  # R's write.table names no first column
    if width > len(header) or len(header) < 2:
        raise ValueError(f"its rows have {width} fields, and the header has {len(header)}")
    return header, rows.reindex(columns=range(len(header))), sep != ","


def _indexed(header: list[str], rows: pd.DataFrame, decimal_comma: bool, keys: Collection[str | None]) -> pd.DataFrame:
    columns = [column for _, column in rows.items()]
    numbers = [_numbers(column, decimal_comma) for column in columns]
    labels = [place for place, name in enumerate(header) if name and name in keys]
    n_leading = 1
    while n_leading < len(header) - 1 and np.isnan(numbers[n_leading]).all() and columns[n_leading].notna().all():
        n_leading += 1
    leading = [place for place in range(n_leading) if place not in labels]
    if labels and header[0] not in ("", "X", "index") and not np.isnan(numbers[0]).any():
        leading = leading[1:] if 0 in leading else leading  # the first column is a gene
    values = [place for place in range(len(header)) if place not in (*leading, *labels)]
    if 0 in leading and len(leading + labels) > 1 and not np.isnan(numbers[0]).any():
        leading.remove(0)  # row numbers
    places = sorted(leading + labels)
    levels = [columns[place].fillna("").astype(str).str.strip().to_numpy() for place in places]
    index = pd.MultiIndex.from_arrays(levels, names=[header[place] or None for place in places])
    table = pd.DataFrame(np.column_stack([numbers[place] for place in values]), index, [header[p] for p in values])
    if table.isna().any(axis=None):
        row, column = np.argwhere(table.isna())[0]
        value = columns[values[column]].fillna("").iloc[row]
        raise ValueError(f"row {levels[0][row]!r} has {str(value)!r} for {header[values[column]]!r}")
    return table.set_axis(index.get_level_values(0)) if len(places) == 1 else table


def _numbers(column: pd.Series, decimal_comma: bool) -> np.ndarray:
    if column.dtype.kind not in "iuf":
        text = column.astype(str)
        column = pd.to_numeric(text.str.replace(",", ".") if decimal_comma else text, errors="coerce")
    return column.to_numpy(float, na_value=np.nan)
