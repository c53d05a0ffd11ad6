"""A verdict on one screen: the status, a sentence, the uses and what to do next."""

import html
import textwrap
from typing import NamedTuple

from vae_eval.results import display

MOST_LINES = 25

_MORE = "The checks and notes: verdict.details(), or --details on the command line."


class UseRow(NamedTuple):
    """One use of the model, in words."""

    name: str
    status: str
    reason: str


class Screen(NamedTuple):
    """What every form of a verdict begins with. `code` is Python that does what `next_step` says, or empty."""

    status: str
    title: str
    summary: str
    uses: list[UseRow]
    flags: str
    next_step: str
    code: str

    def text(self, *, whole: bool = False) -> str:
        """Print for a terminal. Unless `whole`, sentences that would not fit the screen are dropped, or cut short."""
        name_width, status_width = (max((len(row[i]) for row in self.uses), default=0) for i in (0, 1))
        tags = [f"  {use.name:<{name_width}}  {use.status:<{status_width}}  " for use in self.uses]
        rows = [_Paragraph(use.reason, tag) for use, tag in zip(self.uses, tags, strict=True)]
        summary, flags, next_step = (
            _Paragraph(self.summary),
            _Paragraph(self.flags),
            _Paragraph(self.next_step, "Next: "),
        )
        code = [f"    {line}" for line in self.code.splitlines()]

        def lines() -> list[str]:
            table = [line for row in rows for line in row.lines]
            blocks = [self.title, *summary.lines], table, [*flags.lines, *next_step.lines, *code], [_MORE] * (not whole)
            return [line for block in blocks if block for line in ("", *block)][1:]

        # Why a use is fit matters least, and what to do most.
        if not whole and len(lines()) > MOST_LINES:
            rows = [
                _Paragraph("", tag) if use.status == "fit" else row
                for use, tag, row in zip(self.uses, tags, rows, strict=True)
            ]
        prose = [summary, next_step]
        for paragraphs, fewest in (rows, 2), ([flags], 2), (prose, 4), ([flags, *rows], 1), (prose, 1):
            while not whole and len(lines()) > MOST_LINES and any(len(each.lines) > fewest for each in paragraphs):
                max(paragraphs, key=lambda each: len(each.lines)).shorten()
        return "\n".join(lines())

    def html(self, *, whole: bool = False) -> str:
        """Print for a notebook."""
        page = [display.Section(self.title, []), display.Section("", [list(row) for row in self.uses])]
        title, uses = (display.html_section(section) for section in page)
        summary, flags, next_step, more = (
            f"<p>{html.escape(text)}</p>" if text else ""
            for text in (self.summary, self.flags, f"Next: {self.next_step}", "" if whole else _MORE)
        )
        code = f"<pre>{html.escape(self.code)}</pre>" if self.code else ""
        return display.as_literal_html([title, summary, uses, flags, next_step, code, more])


class _Paragraph:
    def __init__(self, text: str, tag: str = "") -> None:
        self._text = " ".join(text.split())
        self._wrapper = textwrap.TextWrapper(
            display.WIDTH, tag, " " * len(tag), placeholder=" ...", break_on_hyphens=False
        )
        self.lines = self._wrapper.wrap(self._text) or [tag.rstrip()] * bool(tag)

    def shorten(self) -> None:
        self._wrapper.max_lines = len(self.lines) - 1
        self.lines = self._wrapper.wrap(self._text)


class Details(NamedTuple):
    """A verdict's first screen, followed by its red flags, checks and notes."""

    screen: Screen
    page: display.Page

    def __repr__(self) -> str:
        return f"{self.screen.text(whole=True)}\n\n{display.as_text(self.page)}"

    def _repr_html_(self) -> str:
        return self.screen.html(whole=True) + display.as_html(self.page)


def first_screen(verdict: display.Printable) -> Screen:
    """Lay out the beginning of a verdict, for text, the notebook and the report alike. Nothing is said twice."""
    outcome = verdict.tables["outcome"].iloc[0]
    code = outcome.get("code", "")
    next_step = outcome.next_step.removesuffix(code).strip()
    uses = []
    said: dict[str, str] = {}
    for use in verdict.tables["uses"].itertuples() if "uses" in verdict.tables else ():
        name, finding = use.Index.replace("_", " "), use.reason.lower().removesuffix(".")
        pointer = "See above." if finding in outcome.summary.lower() else "See below." * (finding in next_step.lower())
        uses.append(UseRow(name, use.status, pointer or said.get(finding, use.reason)))
        said.setdefault(finding, f"As for {name}.")
    if all(row.reason == "See above." for row in uses):
        uses = [row._replace(reason="") for row in uses]
    names = list(verdict.tables["flags"]["flag"])
    flags = f"Red flag{'s' * (len(names) > 1)}: {', '.join(names)}" if names else ""
    flags = ". ".join(filter(None, [flags, outcome.get("finding", "")]))
    return Screen(outcome.status, f"Verdict: {outcome.status.upper()}", outcome.summary, uses, flags, next_step, code)
