"""The one reader and writer of `uns["vae_eval"]`. `docs/format.md` describes what it writes."""

import json
from collections.abc import Mapping
from typing import Any, cast

import numpy as np
import pandas as pd

from vae_eval._on_disk import Data, loaded, set_uns
from vae_eval.results.objects import Estimate, Result, Verdict

FORMAT = 1
UNS_KEY = "vae_eval"

_FIELDS = frozenset({"format", "tool", "sequence", "scores", "tables", "parts", "record"})


def check_key(key: object) -> None:
    """Refuse a key that h5ad or zarr could not store, before any work is done."""
    if key is None:
        return
    if not isinstance(key, str):
        raise TypeError(f"key_added must be a string, not {type(key).__name__}.")
    if not key.strip(".") or key.startswith("__") or key == "zarr.json" or set(key) & set("/\\\0"):
        raise ValueError(f"key_added={key!r} cannot be saved in h5ad or zarr. Use a plain name without slashes.")


def write[R: Result](adata: Data, result: R, key: str | None = None) -> R:
    """Store a result as the latest, and return it as it will be read back."""
    check_key(key)
    stored = _everything(adata)
    sequence = 1 + max(map(_sequence, stored.values()), default=0)
    entry = {**_pack(result), "format": FORMAT, "sequence": sequence}
    unpacked = unpack(entry)
    # A whole new dict: writing into the old one would change the parent of a view.
    set_uns(adata, UNS_KEY, {**stored, key or result.tool: entry})
    return cast(R, unpacked)


def entries(adata: Data, wanted: str | None = None) -> dict[str, Any]:
    """Return the whole entries by key, the latest first. If only a part of the `wanted` one is left, say so.

    `anndata.concat` merges `uns` field by field, and keeps of two results only what they have in common.
    """
    stored = _everything(adata)
    whole = {key: entry for key, entry in stored.items() if _is_whole(entry)}
    if isinstance(wanted, str) and wanted in stored.keys() - whole.keys():
        raise ValueError(
            f"Only a part of the result {wanted!r} is left, as after anndata.concat. Run its tool again on these data."
        )
    return dict(sorted(whole.items(), key=lambda item: -_sequence(item[1])))


def _everything(adata: Data) -> Mapping[str, Any]:
    stored = loaded(adata.uns.get(UNS_KEY, {}))
    if not isinstance(stored, Mapping) or not all(
        isinstance(entry, Mapping) and ("format" in entry or entry.keys() <= _FIELDS) for entry in stored.values()
    ):
        raise ValueError(f"uns[{UNS_KEY!r}] holds something other than vae-eval results. Move it to another key.")
    return stored


def _sequence(entry: Mapping[str, Any]) -> int:
    return int(entry.get("sequence", 0))


def _is_whole(entry: Mapping[str, Any]) -> bool:
    if entry.get("format", FORMAT) > FORMAT:  # for `unpack` to refuse
        return True
    if not entry.keys() >= {"tool", "scores", "record"}:
        return False
    record, parts = json.loads(entry["record"]), entry.get("parts", {})
    return all(name in entry.get("tables", {}) for name in record["tables"]) and all(
        _is_whole(parts.get(str(i), {})) for i in range(len(record["parts"]))
    )


def unpack(entry: Mapping[str, Any]) -> Result:
    """Rebuild the result that an entry holds."""
    if entry.get("format", FORMAT) > FORMAT:
        raise ValueError(f"This result has format {entry['format']}, from a newer vae-eval. Upgrade to open it.")
    record = json.loads(entry["record"])
    scores = entry["scores"]
    return (Verdict if "outcome" in record["tables"] else Result)(
        tool=str(entry["tool"]),
        params=record["params"],
        estimates={str(n): Estimate(*row) for n, row in zip(scores.index, scores.to_numpy().tolist(), strict=True)},
        better=record["better"],
        notes=record["notes"],
        tables={name: _unpack_table(entry["tables"][name], layout) for name, layout in record["tables"].items()},
        provenance=record["provenance"],
        parts={name: unpack(entry["parts"][str(i)]) for i, name in enumerate(record["parts"])},
    )


def _pack(result: Result) -> dict[str, Any]:
    tables = {name: _pack_table(table) for name, table in result.tables.items()}
    record = {
        "params": result.params,
        "better": result.better,
        "notes": result.notes,
        "provenance": result.provenance,
        "tables": {name: layout for name, (_, layout) in tables.items()},
        "parts": list(result.parts),
    }
    scores = result.intervals
    return {
        "tool": result.tool,
        "scores": scores.set_axis(pd.Index(scores.index, dtype=object)),
        "tables": {name: table for name, (table, _) in tables.items()},
        "parts": {str(i): _pack(part) for i, part in enumerate(result.parts.values())},
        "record": json.dumps(record, default=_json_default),
    }


def _json_default(value: object) -> object:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def flatten(table: pd.DataFrame) -> tuple[pd.DataFrame, dict[str, Any]]:
    """Reset a named index, and melt columns under a named axis (users' labels). Also return the layout."""
    layout: dict[str, Any] = {"index": [name for name in table.index.names if name is not None]}
    if table.columns.name is not None:
        layout |= {"axis": table.columns.name, "columns": [str(column) for column in table.columns]}
        flat = table.index.repeat(table.shape[1]).to_frame(index=False)
        flat[table.columns.name] = np.tile(np.array(layout["columns"], dtype=object), len(table))
        flat["value"] = table.to_numpy().ravel()
    else:
        flat = table.reset_index(drop=not layout["index"])
    return flat, layout


def _pack_table(table: pd.DataFrame) -> tuple[pd.DataFrame, dict[str, Any]]:
    flat, layout = flatten(table)
    if not all(isinstance(name, str) and name.isidentifier() for name in flat.columns):
        raise TypeError(f"Columns {list(flat.columns)} cannot be stored: name the column axis if they are labels.")
    return pd.DataFrame({name: _storable(column) for name, column in flat.items()}), layout


def _storable(column: pd.Series) -> np.ndarray | pd.Categorical:
    """Keep numbers, and turn all else into categorical text, which every format can store with missing values."""
    column = column.infer_objects() if column.dtype == object else column
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf":
        return column.to_numpy(copy=True)
    if pd.api.types.is_numeric_dtype(column.dtype):
        return column.to_numpy(float, na_value=np.nan)
    codes, levels = pd.factorize(column)
    texts, names = pd.factorize(np.array([str(level) for level in levels], dtype=object))
    return pd.Categorical.from_codes(np.append(texts, -1)[codes], pd.Index(names, dtype=object))


def _unpack_table(stored: pd.DataFrame, layout: dict[str, Any]) -> pd.DataFrame:
    flat = pd.DataFrame({str(name): column.to_numpy(copy=True) for name, column in stored.items()})
    if "axis" not in layout:
        return flat.set_index(layout["index"]) if layout["index"] else flat
    width = max(1, len(layout["columns"]))
    index = flat.iloc[::width].set_index(layout["index"]).index
    values = flat["value"].to_numpy().reshape(len(index), len(layout["columns"]))
    return pd.DataFrame(values, index, pd.Index(layout["columns"], name=layout["axis"]))
