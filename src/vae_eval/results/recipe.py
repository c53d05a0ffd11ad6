"""The calls that train a model, as data and as lines of Python."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from vae_eval.results.display import WIDTH

_INDENT = "    "
_MOST_LINES = 7


class Setting(NamedTuple):
    """An argument of one call. `plan` is scvi-tools' `plan_kwargs`. Those left at their default are not `given`."""

    call: Literal["setup", "model", "train", "plan"]
    value: Any = None
    given: bool = False


@dataclass(frozen=True)
class Recipe:
    """How to make a model like this one.

    Attributes
    ----------
    family, setup
        Its class as users write it, and the method that registers the data. Without one, `family.train` does all.
    settings
        Every argument that is known or can be advised, by name.
    genes
        An expression for the features of `model`.
    usual_epochs
        The length of a sound run, if that does not depend on the number of cells.
    data
        An expression for the data that `model` holds, if it holds any.
    """

    family: str
    setup: str
    settings: Mapping[str, Setting]
    genes: str
    usual_epochs: int = 0
    data: str = ""

    def value(self, name: str) -> Any:
        """Return a setting's value, or `None` if the model lacks it."""
        return self.settings[name].value if name in self.settings else None

    def code(self, data: str, changes: Mapping[str, Any], before: list[str]) -> str:
        """Write the lines that train a new `model` on `data`. Return none if an argument cannot be written down."""
        calls: dict[str, dict[str, Any]] = {"setup": {}, "model": {}, "train": {}, "plan": {}}
        for name, (call, value, given) in self.settings.items():
            if changes.get(name, value) is not None if name in changes else given:
                calls[call][name] = changes.get(name, value)
        train = calls["train"] | ({"plan_kwargs": calls["plan"]} if calls["plan"] else {})
        statements = [(f"model = {self.family}.train", [data], train)]
        if self.setup:
            statements = [
                (f"{self.family}.{self.setup}", [data], calls["setup"]),
                (f"model = {self.family}", [data], calls["model"]),
                ("model.train", [], train),
            ]
        try:
            written = [
                (function, [*first, *(f"{name}={literal(value)}" for name, value in named.items())])
                for function, first, named in statements
            ]
        except TypeError:
            return ""
        lines = before + [line for function, arguments in written for line in _wrapped(function, arguments)]
        if len(lines) > _MOST_LINES:
            lines = before + [f"{function}({', '.join(arguments)})" for function, arguments in written]
        return "\n".join(lines)


def literal(value: Any) -> str:
    """Write a value as Python, on one line. Text stays text, whatever it holds."""
    match value:
        case np.generic():
            return literal(value.item())
        case str():
            return repr(value) if set(value) & {"'", '"'} else f'"{repr(value)[1:-1]}"'
        case None | bool() | int():
            return repr(value)
        case float() if np.isfinite(value):
            return repr(value)
        case list() | tuple():
            return f"[{', '.join(map(literal, value))}]"
        case Mapping():
            return "{" + ", ".join(f"{literal(key)}: {literal(each)}" for key, each in value.items()) + "}"
    raise TypeError(f"A {type(value).__name__} has no literal.")


def _wrapped(function: str, arguments: list[str]) -> list[str]:
    first, *others = arguments or [""]
    lines = [f"{function}({first}"]
    for argument in others:
        if len(f"{_INDENT}{lines[-1]}, {argument},") <= WIDTH:
            lines[-1] += f", {argument}"
        else:
            lines[-1:] = f"{lines[-1]},", _INDENT + argument
    return [*lines[:-1], f"{lines[-1]})"]
