"""Share parts of docstrings between functions."""

import inspect
from collections.abc import Callable
from typing import TypeVar

F = TypeVar("F", bound=Callable)


def doc_params(**parts: str) -> Callable[[F], F]:
    """Replace each `{name}` in a function's docstring with that part. Write other braces twice."""

    def decorate(function: F) -> F:
        if function.__doc__:  # None under `python -OO`
            unindented = {name: inspect.cleandoc("\n" + part.rstrip()) for name, part in parts.items()}
            function.__doc__ = inspect.cleandoc(function.__doc__).format_map(unindented)
        return function

    return decorate
