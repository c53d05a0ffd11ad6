"""A result as one HTML page."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import jinja2
import pandas as pd

from vae_eval import get
from vae_eval._on_disk import Data
from vae_eval.report.figures import images
from vae_eval.report.ordering import worst_first
from vae_eval.results import Result, Verdict, display
from vae_eval.results.screen import first_screen

_MOST_ROWS = 250
_MOST_COLUMNS = 40
_TITLES = {
    "training": "Training",
    "intrinsic": "Likelihood and generated cells",
    "misfit": "Misfit",
    "probe": "Cell types (probe)",
    "cluster": "Clustering",
    "mixing": "Batch mixing",
    "molecules": "Withheld molecules",
    "differential": "Differential expression",
    "scib": "scIB metrics",
    "perturb_response": "Perturbation responses",
    "mapping": "Query on its reference",
    "align": "Alignment of modalities",
    "compare": "Comparison",
}
_SHOWN_ELSEWHERE = ("outcome", "gates", "checks", "flags", "uses", "history", "cells")
_EXPANDED = (
    "table",
    "scib",
    "stability",
    "populations",
    "per_sample",
    "per_class",
    "per_batch",
    "per_label",
    "per_perturbation",
    "per_direction",
    "vcc",
)


class _Table(NamedTuple):
    name: str
    header: list[str]
    rows: list[list[str]]
    numeric: list[bool]
    order: str
    remark: str
    expanded: bool


class _Part(NamedTuple):
    title: str
    scores: display.Section
    notes: list[str]
    tables: list[_Table]


def as_html(adata: Data, key: str) -> str:
    """Render the result under `key`, with its plots."""
    result = get.result(adata, key)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("vae_eval.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    drawn = list(images(adata, key))
    named = {result.tool: result, **result.parts}
    return environment.get_template("page.html").render(
        title=_TITLES.get(result.tool, result.tool),
        key=key,
        verdict=result if isinstance(result, Verdict) else None,
        screen=first_screen(result) if isinstance(result, Verdict) else None,
        finding=result.notes.get("summary"),
        provenance=result.provenance,
        display=display,
        maps=[image for image in drawn if image.plot == "latent"],
        images=[image for image in drawn if image.plot != "latent"],
        parts=[_part(name, part) for name, part in named.items() if part.tool != "gates"],
        remarks=[note for _, note in display.notes_section(result).rows] if result.tool == "gates" else [],
        record={"Arguments": list(_flat(result.params)), "Run": list(_flat(result.provenance))},
    )


def _part(name: str, result: Result) -> _Part:
    tables = [_table(name, table) for name, table in result.tables.items() if name not in _SHOWN_ELSEWHERE]
    return _Part(
        _TITLES.get(name, name),
        display.scores_section(result),
        list(dict.fromkeys(note for about, note in result.notes.items() if about != "summary")),
        [table for table in tables if table.rows],
    )


def _table(name: str, table: pd.DataFrame) -> _Table:
    table, order = worst_first(name, table)
    shown = table.iloc[:_MOST_ROWS, :_MOST_COLUMNS]
    remark = ""
    if shown.shape != table.shape:
        remark = (
            f"Cut to {len(shown):,} of {len(table):,} rows and {shown.shape[1]} of {table.shape[1]:,} columns. "
            "The JSON report holds all."
        )
    shown = shown.reset_index(drop=shown.index.names == [None], allow_duplicates=True)
    header = [str(column) for column in shown.columns]
    if table.columns.name is not None:
        header[0] += f" ↓ {table.columns.name} →"
    rows = [list(map(display.cell_text, row)) for row in shown.itertuples(index=False)]
    return _Table(name, header, rows, [kind.kind in "iuf" for kind in shown.dtypes], order, remark, name in _EXPANDED)


def _flat(record: Mapping[str, object]) -> Iterator[tuple[str, str]]:
    """Yield the name and text of each value that is set."""
    for name, value in record.items():
        if text := _inline(value):
            yield name, text


def _inline(value: object) -> str:
    if isinstance(value, Mapping):
        return ", ".join(
            f"{name}: ({text})" if isinstance(value[name], Mapping) else f"{name}: {text}"
            for name, text in _flat(value)
        )
    return "" if value is None else str(value)
