"""Directives that render the checks, the red flags and the API from the code, so that the docs cannot drift."""

import inspect
import math
import re

from sphinx.util.docutils import SphinxDirective

import vae_eval as ve
from vae_eval.protocol.flags import FLAGS
from vae_eval.protocol.rules import RULES, TABLE

_DOTTED_CODE = re.compile(r"(\bve(?:\.\w+)+(?:\(\))?|\b\w+(?:_\w+)+\b(?![=(]))")


class Checks(SphinxDirective):
    """The table of checks: all of them, or those of the gates (`0`) and topics (`probe`) given as arguments."""

    optional_arguments = len(TABLE)

    def run(self):
        """Build the table."""
        lines = ["| Check | Passes | What is measured, and why the threshold lies there |", "|---|---|---|"]
        known = {*TABLE, *(str(rule.gate) for rule in RULES.values())}
        if unknown := set(self.arguments) - known:
            raise self.error(f"{sorted(unknown)} is not among {sorted(known)}.")
        for topic, rules in TABLE.items():
            for rule in rules:
                if not self.arguments or {topic, str(rule.gate)} & set(self.arguments):
                    sign = "≥" if rule.passes == "above" else "≤"
                    bar = "" if math.isnan(rule.threshold) else f"{sign}\N{NO-BREAK SPACE}{rule.threshold:g}"
                    flag = f" A failure raises `{rule.flag}`." if rule.flag else ""
                    meaning = f"**{_prose(rule.question)}.** {_prose(rule.why)}{flag}"
                    lines.append(f"| `{rule.name}` ({rule.role}) | {bar} | {meaning} |")
        return self.parse_text_to_nodes("\n".join(lines))


class RedFlags(SphinxDirective):
    """Every red flag, with its cause, what to do, and the checks that raise it."""

    def run(self):
        """Build the list."""
        lines = []
        for name, flag in FLAGS.items():
            lines += [f"(flag-{name.replace('_', '-')})=", f"`{name}`", f": {_prose(flag.cause)}", ""]
            lines += [f"  **Do:** {_prose(flag.action)}", ""]
            if flag.otherwise:
                lines += [f"  **Where that was done:** {_prose(flag.otherwise)}", ""]
            if checks := [f"`{rule.name}`" for rule in RULES.values() if rule.flag == name]:
                lines += [f"  Usually raised by {', '.join(checks)}.", ""]
            if flag.explains:
                lines += [f"  When it fails a gate, it stands for `{'`, `'.join(flag.explains)}` too.", ""]
        return self.parse_text_to_nodes("\n".join(lines))


class PublicNames(SphinxDirective):
    """A summary table of every public name of the parts given as arguments, and then the entry of each."""

    required_arguments = 1
    final_argument_whitespace = True

    def run(self):
        """Build the table and the entries."""
        names = {}
        for part in self.arguments[0].split():
            found = getattr(ve, part)
            members = {f"{part}.{name}": getattr(found, name) for name in getattr(found, "__all__", ())}
            names |= members if inspect.ismodule(found) else {part: found}
        lines = [".. autosummary::", "   :nosignatures:", "", *(f"   {name}" for name in names), ""]
        for name, found in names.items():
            kind, options = ("class", ["   :members:"]) if inspect.isclass(found) else ("function", [])
            lines += [f".. auto{kind}:: vae_eval.{name}", *options, ""]
        return self.parse_text_to_nodes("\n".join(["```{eval-rst}", *lines, "```"]))


def _prose(text):
    """Turn a plain sentence into Markdown, with names from the code set as code."""
    pieces = _DOTTED_CODE.split(text)
    return "".join(f"`{p}`" if place % 2 else re.sub(r"([*_|<$\[`])", r"\\\1", p) for place, p in enumerate(pieces))


def setup(app):
    """Register the directives."""
    app.add_directive("checks", Checks)
    app.add_directive("public-names", PublicNames)
    app.add_directive("red-flags", RedFlags)
    return {"parallel_read_safe": True}
