"""What every plot shares: a colour-blind-safe palette, plain axes, and labels."""

from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from vae_eval.results.scores import Score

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
    """Shorten a long label in the middle, since similar labels often differ at the end, and escape it."""
    return literal(label if len(label) <= 34 else f"{label[:20]}…{label[-13:]}")


def crowding(n_points: int, threshold: int) -> float:
    """Return the factor by which to shrink markers, once there are more than `threshold` of them."""
    return min(1.0, (threshold / max(1, n_points)) ** 0.5)


def axis_label(score: Score, scale: str = "") -> str:
    """Label an axis with a score's title and direction, and what the ends of its `scale` mean."""
    return f"{score.title}\n({scale}{'; ' if scale else ''}{score.better} is better)"


def worst_of(title: str, n_shown: int, n_total: int) -> str:
    """Label an axis that may show only the worst of its categories."""
    return title if n_shown == n_total else f"{title}: the {n_shown} worst of {n_total:,}"


def label_rows(ax: Axes, n_cells: pd.Series, title: str, n_total: int) -> None:
    """Label the rows of a dot plot, from the top, with their names and numbers of cells."""
    ax.set_yticks(range(len(n_cells)), [f"{short(name)} ({n:,})" for name, n in n_cells.items()], fontsize=8)
    ax.set(ylim=(len(n_cells) - 0.5, -0.5), ylabel=worst_of(f"{title} (cells)", len(n_cells), n_total))
    ax.grid(axis="y", linewidth=0.4, alpha=0.4)


def panel(ax: Axes | None, size: tuple[float, float] = (4.5, 3.5)) -> Axes:
    """Return `ax`, or the only panel of a new figure, without the top and right frame lines."""
    ax = plt.subplots(figsize=size, layout="constrained")[1] if ax is None else ax
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def panels(n_rows: int, n_columns: int, size: tuple[float, float], **options: Any) -> tuple[Figure, list[Axes]]:
    """Return a new figure of this size, and its panels row by row."""
    figure, grid = plt.subplots(n_rows, n_columns, figsize=size, layout="constrained", squeeze=False, **options)
    return figure, [panel(ax) for ax in grid.ravel()]
