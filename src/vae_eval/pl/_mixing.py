"""`pl.mixing`."""

import math
import textwrap
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from vae_eval import get
from vae_eval.pl import _style
from vae_eval.results import Result

_MOST_ROWS = 40
_MIXING, _CONSERVATION = "within_label_mixing", "label_conservation"
_MIXING_AXIS = "Batch mixing within labels\n(0 apart, 1 perfect; higher is better)"
_MARKS: dict[str, dict[str, Any]] = {
    "": {"marker": "o", "color": _style.MODEL, "markersize": 5.5, "zorder": 4},
    "pca_": {"marker": "s", "color": _style.BASELINE, "markersize": 7, "mfc": "white", "mew": 1.5, "zorder": 3},
}


def mixing(adata: Any, key: str | None = None, *, ax: Axes | None = None) -> Figure | Axes:
    """Draw batch mixing in each label, and the trade-off between mixing and label conservation, beside PCA.

    Of more than 40 labels, the 40 least mixed are shown. Where mixing within labels is undefined, the one
    panel has kBET for each batch.

    Parameters
    ----------
    adata
        The AnnData or MuData that holds a result of :func:`vae_eval.tl.mixing` or :func:`vae_eval.tl.gates`.
    key
        Which stored result to draw. By default, the latest that has mixing scores.
    ax
        Where to draw the first panel alone.

    Returns
    -------
    The figure, or `ax`.

    Examples
    --------
    >>> ve.pl.mixing(adata).savefig("mixing.pdf")
    """
    result = get.find(adata, key, lambda found: found.tool == "mixing", "ve.tl.mixing")
    by_label = not math.isnan(result.scores.get(_MIXING, math.nan))
    table = result.per_label if by_label else result.per_batch
    draw = _by_label if by_label else _by_batch
    if ax is not None:
        draw(_style.panel(ax), result)
        return ax
    height = max(3.6, 1.6 + 0.19 * min(len(table), _MOST_ROWS))
    width = 4.2 + 0.065 * max((len(_style.short(name)) for name in table.index), default=0)
    both = by_label and not math.isnan(result.scores[_CONSERVATION])
    figure, axes = _style.panels(1, 1 + both, (width + 3.6 * both, height))
    draw(axes[0], result)
    if both:
        _trade_off(axes[1], result)
    return figure


def _by_label(ax: Axes, result: Result) -> None:
    table = result.per_label.dropna(subset=_MIXING).sort_values(_MIXING)
    _rows(ax, result, table, _MIXING, 1.0, "label")
    skipped = len(result.per_label) - len(table)
    note = f"\n{skipped:,} of {len(result.per_label):,} labels are too small or in one batch" if skipped else ""
    ax.set_title(f"Mixing of {_style.short(result.params['batch_key'])} by label{note}", fontsize=10)
    ax.set_xlabel(_MIXING_AXIS)


def _by_batch(ax: Axes, result: Result) -> None:
    name = "kbet_rejection"
    if name not in result.per_batch:
        reason = _style.literal(textwrap.fill(result.notes[name], 45))
        ax.text(0.5, 0.5, reason, ha="center", va="center", transform=ax.transAxes)
        ax.set_axis_off()
        return
    _rows(
        ax,
        result,
        result.per_batch.sort_values(name, ascending=False),
        name,
        result.scores[f"shuffled_{name}"],
        "batch",
    )
    ax.set_title(f"Mixing of {_style.short(result.params['batch_key'])} over all cells", fontsize=10)
    ax.set_xlabel("kBET rejection rate (lower is better)")


def _rows(ax: Axes, result: Result, table: pd.DataFrame, name: str, shuffled: float, unit: str) -> None:
    """Draw a row for each of the first labels or batches: the score, PCA's, and a line where shuffling puts it."""
    shown = table.head(_MOST_ROWS)
    rows = np.arange(len(shown))
    ax.hlines(rows, shown[name], shown.get(f"pca_{name}", shown[name]), color=_style.REFERENCE, linewidth=0.8)
    for prefix, mark in _MARKS.items():
        if prefix + name in shown:
            ax.plot(shown[prefix + name], rows, linestyle="", label=_name(result, prefix), **mark)
    ax.axvline(shuffled, color=_style.REFERENCE, linestyle="--", linewidth=1, label="shuffled batches")
    ax.set_yticks(rows, [f"{_style.short(row)} ({n:,})" for row, n in shown["n_cells"].items()], fontsize=8)
    ax.set(xlim=(-0.05, max(1.05, ax.get_xlim()[1])), ylim=(len(shown) - 0.5, -0.8 - min(1.7, len(shown) / 10)))
    hidden = len(table) > len(shown)
    ax.set_ylabel(f"The {len(shown)} least mixed of {len(table):,} (cells)" if hidden else f"{unit.title()} (cells)")
    ax.grid(axis="y", linewidth=0.4, alpha=0.4)
    ax.legend(fontsize=8, loc="upper center", ncols=3, columnspacing=0.8, handletextpad=0.2, borderaxespad=0.1)


def _trade_off(ax: Axes, result: Result) -> None:
    for prefix, mark in _MARKS.items():
        x, y = (result.estimates[prefix + name] for name in (_MIXING, _CONSERVATION))
        if not math.isnan(x.value + y.value):
            reach_x, reach_y = ([[end.value - end.low], [end.high - end.value]] for end in (x, y))
            ax.errorbar(x.value, y.value, reach_y, reach_x, linestyle="", label=_name(result, prefix), **mark)
    for x_place, y_place, meaning in (
        (0.02, 1.05, "batch effect"),
        (0.98, 1.05, "ideal"),
        (0.98, -0.1, "overcorrected"),
    ):
        side = "left" if x_place < 0.5 else "right"
        ax.text(x_place, y_place, meaning, ha=side, color=_style.REFERENCE, fontsize=8, style="italic")
    ax.set(xlim=(-0.05, max(1.05, ax.get_xlim()[1])), ylim=(-0.13, 1.12), xlabel=_MIXING_AXIS, box_aspect=1, anchor="N")
    ax.set_ylabel("Label conservation\n(0 chance, 1 pure; higher is better)")
    ax.set_title("Mixing against conservation\nwith 95% intervals", fontsize=10)
    ax.legend(fontsize=8, loc="lower left")


def _name(result: Result, prefix: str) -> str:
    return "PCA" if prefix else _style.short(result.params["use_rep"] or "latent")
