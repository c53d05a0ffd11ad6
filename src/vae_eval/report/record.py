"""A result as strict JSON."""

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from vae_eval.results import Result, Verdict, store

FORMAT = 1

_VERDICT_TABLES = ("gates", "checks", "flags", "uses")
_ROWS_AT_ONCE = 20_000
_encode = json.JSONEncoder(allow_nan=False, ensure_ascii=False).encode


def as_json(result: Result, key: str) -> Iterator[str]:
    """Write a result and its parts, piece by piece. What is not a finite number becomes `null`."""
    yield from _iterencode({"format": FORMAT, "key": key, **_describe(result)})
    yield "\n"


def _describe(result: Result) -> dict[str, Any]:
    tables = dict(result.tables)
    verdict = {}
    if isinstance(result, Verdict):
        verdict = tables.pop("outcome").iloc[0].to_dict() | {
            name: tables.pop(name) for name in _VERDICT_TABLES if name in tables
        }
    estimates = result.estimates.items()
    return {
        "tool": result.tool,
        **verdict,
        "scores": {name: estimate.value for name, estimate in estimates},
        "intervals": {name: [low, high] for name, (_, low, high) in estimates if not math.isnan(low)},
        "notes": result.notes,
        "params": result.params,
        "provenance": result.provenance,
        "tables": tables,
        "parts": {name: _describe(part) for name, part in result.parts.items()},
    }


def _iterencode(value: object) -> Iterator[str]:
    if isinstance(value, pd.DataFrame):
        yield from _encode_table(value)
    elif isinstance(value, Mapping):
        yield "{"
        for i, (name, entry) in enumerate(value.items()):
            yield f"{', ' * bool(i)}{_encode(name)}: "
            yield from _iterencode(entry)
        yield "}"
    elif isinstance(value, list):
        yield f"[{', '.join(''.join(_iterencode(entry)) for entry in value)}]"
    else:
        yield "null" if isinstance(value, float) and not math.isfinite(value) else _encode(value)


def _encode_table(table: pd.DataFrame) -> Iterator[str]:
    """Encode the rows. Users' labels never become keys: a table with a column per label gets a row per entry."""
    flat, _ = store.flatten(table)
    row = "{" + ", ".join(f"{_encode(name)}: %s" for name in flat.columns) + "}"
    yield "["
    for start in range(0, len(flat), _ROWS_AT_ONCE):
        columns = [_encode_column(column) for _, column in flat.iloc[start : start + _ROWS_AT_ONCE].items()]
        yield ", " * bool(start) + ", ".join(map(row.__mod__, zip(*columns, strict=True)))
    yield "]"


def _encode_column(column: pd.Series) -> list[str]:
    """Encode a column at once. With a dict per row a large report takes 1.5 times as long, and `to_json` rounds."""
    if column.dtype.kind == "f":
        values = column.to_numpy(object)
        values[~np.isfinite(column.to_numpy())] = None
        return _encode(values.tolist())[1:-1].split(", ")
    codes, levels = pd.factorize(column)
    return np.array([*map(_encode, levels.tolist()), "null"], object)[codes].tolist()
