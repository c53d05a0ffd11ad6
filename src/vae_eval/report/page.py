"""A result as one HTML page."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jinja2
import pandas as pd

from vae_eval import get
from vae_eval.report.figures import images
from vae_eval.results import Result, Verdict, display

_MOST_ROWS = 250
_MOST_COLUMNS = 40
_TITLES = {
    "training": "Training",
    "intrinsic": "The model on its own terms",
    "probe": "Cell types (probe)",
    "cluster": "Clustering",
    "mixing": "Batch mixing",
    "scib": "scIB metrics",
    "perturb_response": "Perturbation responses",
    "align": "Alignment of modalities",
    "compare": "Comparison",
}
_SHOWN_ELSEWHERE = ("outcome", "gates", "checks", "flags", "history")
_UNFOLDED = ("table", "per_class", "per_batch", "per_label", "per_perturbation", "per_direction")


class _Table(NamedTuple):
    name: str
    header: list[str]
    rows: list[list[str]]
    numeric: list[bool]
    remark: str
    unfolded: bool


class _Part(NamedTuple):
    title: str
    scores: display.Section
    notes: list[str]
    tables: list[_Table]


def as_html(adata: Any, key: str) -> str:
    """Render the result under `key`, with its plots."""
    result = get.result(adata, key)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("vae_eval.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    named = {result.tool: result, **result.parts}
    return environment.get_template("page.html").render(
        title=_TITLES.get(result.tool, result.tool),
        key=key,
        verdict=result if isinstance(result, Verdict) else None,
        finding=result.notes.get("summary"),
        provenance=result.provenance,
        mark=display.mark,
        images=list(images(adata, key)),
        parts=[_part(name, part) for name, part in named.items() if part.tool != "gates"],
        remarks=[note for _, note in display.verdict_page(result)[-1].rows] if result.tool == "gates" else [],
        record={"Arguments": list(_flat(result.params)), "Run": list(_flat(result.provenance))},
    )


def _part(name: str, result: Result) -> _Part:
    tables = [_table(name, table) for name, table in result.tables.items() if name not in _SHOWN_ELSEWHERE]
    return _Part(
        _TITLES.get(name, name),
        display.scores_page(result)[0],
        list(dict.fromkeys(result.notes.values())),
        [table for table in tables if table.rows],
    )


def _table(name: str, whole: pd.DataFrame) -> _Table:
    if whole.columns.name is None and "held_out" in whole:  # these rows decide, so they must survive the cut
        whole = whole.sort_values("held_out", ascending=False, kind="stable")
    shown = whole.iloc[:_MOST_ROWS, :_MOST_COLUMNS]
    remark = ""
    if shown.shape != whole.shape:
        remark = (
            f"Cut to {len(shown):,} of {len(whole):,} rows and {shown.shape[1]} of {whole.shape[1]:,} columns. "
            "The JSON report holds all."
        )
    shown = shown.reset_index(drop=shown.index.names == [None], allow_duplicates=True)
    header = [str(column) for column in shown.columns]
    if whole.columns.name is not None:
        header[0] += f" ↓ {whole.columns.name} →"
    rows = [[_text(value) for value in row] for row in shown.itertuples(index=False)]
    return _Table(name, header, rows, [kind.kind in "iuf" for kind in shown.dtypes], remark, name in _UNFOLDED)


def _text(value: Any) -> str:
    return display.number(value) if isinstance(value, float) else str(value)


def _flat(record: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """List what is set, a line per name, with nested values on that line."""
    for name, value in record.items():
        if text := _inline(value):
            yield name, text


def _inline(value: Any) -> str:
    if isinstance(value, Mapping):
        return ", ".join(
            f"{name}: ({text})" if isinstance(value[name], Mapping) else f"{name}: {text}"
            for name, text in _flat(value)
        )
    return "" if value is None else str(value)
