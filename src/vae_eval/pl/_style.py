"""What every plot shares: colours that survive colour blindness, plain axes, and text that stays text."""

from typing import Any

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.figure import Figure

MODEL = "#0072B2"
BASELINE = "#E69F00"
REFERENCE = "#6B6B6B"
GOOD = "#009E73"
BAD = "#D55E00"
ACCENT = "#CC79A7"


def literal(text: object) -> str:
    """Keep matplotlib from reading a user's text as mathematics."""
    return str(text).replace("$", r"\$")


def short(label: str) -> str:
    """Cut the middle out of a long label, whose end often tells it from its like, and keep it text."""
    return literal(label if len(label) <= 34 else f"{label[:20]}…{label[-13:]}")


def crowding(n_points: int, roomy: int) -> float:
    """Return the factor by which to shrink marks, once there are more than `roomy` of them."""
    return min(1.0, (roomy / max(1, n_points)) ** 0.5)


def panel(ax: Axes | None, size: tuple[float, float] = (4.5, 3.5)) -> Axes:
    """Return `ax`, or the only panel of a new figure, without the top and right frame lines."""
    ax = plt.subplots(figsize=size, layout="constrained")[1] if ax is None else ax
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def panels(n_rows: int, n_columns: int, size: tuple[float, float], **options: Any) -> tuple[Figure, list[Axes]]:
    """Return a new figure of this size, and its panels row by row."""
    figure, grid = plt.subplots(n_rows, n_columns, figsize=size, layout="constrained", squeeze=False, **options)
    return figure, [panel(ax) for ax in grid.ravel()]
