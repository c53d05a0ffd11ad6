"""A result as strict JSON."""

import json
import math
from collections.abc import Mapping
from typing import Any

import pandas as pd

from vae_eval.results import Result, Verdict

FORMAT = 1

_VERDICT_TABLES = ("gates", "checks", "flags")


def as_json(result: Result, key: str) -> str:
    """Write a result and its parts. What is not a finite number becomes `null`."""
    record = {"format": FORMAT, "key": key, **_describe(result)}
    return json.dumps(_finite(record), allow_nan=False, ensure_ascii=False) + "\n"


def _describe(result: Result) -> dict[str, Any]:
    tables = {name: _rows(table) for name, table in result.tables.items()}
    verdict = {}
    if isinstance(result, Verdict):
        verdict = tables.pop("outcome")[0] | {name: tables.pop(name) for name in _VERDICT_TABLES}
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


def _rows(table: pd.DataFrame) -> list[Any]:
    """List the rows. Users' labels never become keys: a table with a column per label gets a row per entry."""
    if table.columns.name is not None:
        table = table.stack(future_stack=True).to_frame("value")
    return table.reset_index(drop=table.index.names == [None]).to_dict("records")


def _finite(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _finite(entry) for name, entry in value.items()}
    if isinstance(value, list):
        return [_finite(entry) for entry in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
