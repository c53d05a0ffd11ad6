"""Lay a result out once, and print it as text or HTML."""

import html
import math
import textwrap
from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

import pandas as pd

REFERENCES = {
    "pca": "PCA",
    "cca": "CCA",
    "control": "controls",
    "baseline": "baseline",
    "ceiling": "ceiling",
    "balanced": "balanced",
    "chance": "chance",
    "shuffled": "shuffled",
    "floor": "real vs real",
}

WIDTH = 100

_PRINTED_TABLES = {
    "stability": ("Agreement between runs", []),
    "scib": ("scIB", ["bio_conservation", "batch_correction", "total"]),
}


class Printable(Protocol):
    """What is printed of a result. A verdict also has the tables `outcome`, `gates`, `checks` and `flags`."""

    tool: str
    estimates: dict[str, Any]
    better: dict[str, Any]
    notes: dict[str, str]
    tables: dict[str, pd.DataFrame]


class Section(NamedTuple):
    """A heading over rows. Without a `header`, each row is a tag and a sentence."""

    heading: str
    rows: list[list[str]]
    header: list[str] | None = None


Page = list[Section]


def number(value: float) -> str:
    """Write a score with about three significant digits."""
    if math.isnan(value):
        return "n/a"
    if abs(value) >= 100 or value == round(value):
        return f"{value:,.0f}"
    return f"{value:.1f}" if abs(value) >= 10 else f"{value:.2f}" if abs(value) >= 1 else f"{value:z.3f}"


def cell_text(value: object) -> str:
    """Write one entry of a table."""
    return number(value) if isinstance(value, float) else str(value)


def mark(status: str, decides: bool) -> str:
    """Return a check's status as `checks` has it, and say so where a failure decides nothing."""
    return "fail, informs" if status == "fail" and not decides else status


def criterion(check: Any) -> str:
    """Write the value of a row of `checks` beside its threshold."""
    if math.isnan(check.value) or math.isnan(check.threshold):
        return ""
    verb = "wins at" if check.status == "tie" else "needs"
    return f"{number(check.value)}, {verb} {'>=' if check.passes == 'above' else '<='} {check.threshold:.3g}"


def scores_section(result: Printable) -> Section:
    """Lay out the main scores beside their references."""
    estimates = result.estimates
    references = [prefix for prefix in REFERENCES if any(f"{prefix}_{name}" in estimates for name in result.better)]
    rows = []
    for name, better in result.better.items():
        value, low, high = estimates[name]
        interval = "" if math.isnan(low) else f"{number(low)} to {number(high)}"
        beside = [estimates.get(f"{prefix}_{name}") for prefix in references]
        rows.append([name, number(value), interval, *(number(e.value) if e else "" for e in beside), better])
    header = ["score", "value", "95% interval", *(REFERENCES[prefix] for prefix in references), "better if"]
    return Section(f"vae-eval {result.tool}", rows, header)


def scores_page(result: Printable) -> Page:
    """Lay out the main scores, or else a comparison with its finding first, and the notes."""
    page, tables = [scores_section(result)], result.tables
    if "table" in tables:
        finding = [["-", line] for line in result.notes.get("summary", "").splitlines()]
        page = [Section(page[0].heading, finding), _table("", tables["table"].loc[:, :"standing"])]
    for name, (heading, columns) in _PRINTED_TABLES.items():
        if name in tables:
            page.append(_table(heading, tables[name][columns or slice(None)]))
    return [*page, notes_section(result), Section(f"Tables: {', '.join(tables) or 'none'}", [])]


def _table(heading: str, table: pd.DataFrame) -> Section:
    table = table.reset_index()
    cells = [list(map(cell_text, row)) for row in table.to_numpy(object)]
    return Section(heading, cells, [str(column) for column in table.columns])


def details_page(verdict: Printable) -> Page:
    """Lay out what follows a verdict's first screen: the red flags, each gate's checks, and the notes."""
    page = []
    for place, flag in enumerate(verdict.tables["flags"].itertuples()):
        rows = [["Cause", flag.cause], *[["Do", flag.action]] * (place > 0)]  # the first is the next step
        page.append(Section(f"Red flag: {flag.flag}", rows))
    for gate in verdict.tables["gates"].itertuples():
        rows = [
            [
                mark(check.status, check.decides),
                f"{check.reason} [{bar}]" if (bar := criterion(check)) else check.reason,
            ]
            for check in gate_checks(verdict, gate.gate)
        ]
        page.append(Section(f"Gate {gate.gate}. {gate.question} {gate.status.upper()}", rows))
    return [*page, notes_section(verdict)]


def gate_checks(verdict: Printable, gate: int) -> list[Any]:
    """List the rows of one gate's checks, without those that repeat a reason."""
    return list(
        verdict.tables["checks"][verdict.tables["checks"]["gate"] == gate]
        .drop_duplicates(["status", "reason"])
        .itertuples()
    )


def notes_section(result: Printable) -> Section:
    """Lay out the distinct notes."""
    notes = result.notes
    if "checks" in result.tables:  # a verdict's checks already explain its undefined scores
        notes = {name: note for name, note in notes.items() if name not in result.estimates}
        notes = {name: note for name, note in notes.items() if note not in set(result.tables["checks"]["reason"])}
    printed = notes.get("summary") if "table" in result.tables else None
    rows = [["-", note] for note in dict.fromkeys(notes.values()) if note != printed]
    return Section("Notes" if rows else "", rows)


def as_text(page: Page) -> str:
    """Print a page for a terminal."""
    blocks = []
    for heading, rows, header in page:
        lines = [heading] if heading else []
        if header and rows:
            widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
            lines += ["  " + "  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in (header, *rows)]
        elif rows:
            width = max(len(tag) for tag, _ in rows)
            for tag, sentence in rows:
                first = f"  {tag:<{width}}  "
                lines.append(textwrap.fill(sentence, WIDTH, initial_indent=first, subsequent_indent=" " * len(first)))
        blocks.append("\n".join(lines))
    return "\n\n".join(filter(None, blocks))


def as_html(page: Page) -> str:
    """Print a page for a notebook."""
    return as_literal_html(map(html_section, page))


def html_section(section: Section) -> str:
    """Print one section, keeping users' text from being read as markup."""

    def line(cells: list[str], tag: str) -> str:
        return "<tr>" + "".join(f'<{tag} style="text-align:left">{html.escape(c)}</{tag}>' for c in cells) + "</tr>"

    heading, rows, header = section
    body = (line(header, "th") if header else "") + "".join(line(row, "td") for row in rows)
    table = f'<table style="margin-left:0">{body}</table>' if rows else ""
    return (f"<p><strong>{html.escape(heading)}</strong></p>" if heading else "") + table


def as_literal_html(blocks: Iterable[str]) -> str:
    """Join blocks, keeping users' text from being read as mathematics."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(blocks)}</div>'
