"""`pl.mixing`."""

import math
import textwrap
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from vae_eval import get
from vae_eval._docs import shared_params
from vae_eval._on_disk import Data
from vae_eval.pl import _style
from vae_eval.results import Result
from vae_eval.results.scores import MIXING, MIXING_BY_LABEL, Score

_MOST_ROWS = 40
_KBET = MIXING["kbet_rejection"]
_MIXING = MIXING_BY_LABEL["within_label_mixing"]
_CONSERVATION = MIXING_BY_LABEL["label_conservation"]
_MIXING_AXIS = _style.axis_label(_MIXING, "0 separate, 1 mixed")
_MARKERS: dict[str, dict[str, Any]] = {
    "": {"marker": "o", "color": _style.MODEL, "markersize": 5.5, "zorder": 4},
    "pca_": {"marker": "s", "color": _style.BASELINE, "markersize": 7, "mfc": "white", "mew": 1.5, "zorder": 3},
}


@shared_params
def mixing(adata: Data, key: str | None = None, *, ax: Axes | None = None) -> Figure | Axes:
    """Draw batch mixing in each label, and the trade-off between mixing and label conservation, beside PCA.

    It needs a result of :func:`vae_eval.tl.mixing` or :func:`vae_eval.tl.gates`. Of more than 40 labels, the 40
    least mixed are shown. Where mixing within labels is undefined, the one panel has kBET for each batch.

    Parameters
    ----------
    {stored}
    ax
        Where to draw the first panel alone.

    Returns
    -------
    The figure, or `ax`.

    Examples
    --------
    >>> result = ve.tl.mixing(adata, model)
    >>> ve.pl.mixing(adata).savefig("mixing.pdf")
    """
    result = get.find(adata, key, lambda stored: stored.tool == "mixing", "ve.tl.mixing")
    by_label = not math.isnan(result.scores.get(_MIXING.name, math.nan))
    table = result.per_label if by_label else result.per_batch
    draw = _by_label if by_label else _by_batch
    if ax is not None:
        draw(_style.panel(ax), result)
        return ax
    height = max(3.6, 1.6 + 0.19 * min(len(table), _MOST_ROWS))
    width = 4.2 + 0.065 * max((len(_style.short(name)) for name in table.index), default=0)
    both = by_label and not math.isnan(result.scores[_CONSERVATION.name])
    figure, axes = _style.panels(1, 1 + both, (width + 3.6 * both, height))
    draw(axes[0], result)
    if both:
        _trade_off(axes[1], result)
    return figure


def _by_label(ax: Axes, result: Result) -> None:
    table = result.per_label.dropna(subset=_MIXING.name).sort_values(_MIXING.name)
    unit = "population" if result.params.get("populations") else "label"
    _rows(ax, result, table, _MIXING, 1.0, unit.capitalize())
    skipped = len(result.per_label) - len(table)
    note = f"\n{skipped:,} of {len(result.per_label):,} {unit}s are too small or in one batch" if skipped else ""
    ax.set_title(f"Mixing of {_style.short(result.params['batch_key'])} by {unit}{note}", fontsize=10)
    ax.set_xlabel(_MIXING_AXIS.replace("label", unit))


def _by_batch(ax: Axes, result: Result) -> None:
    name = _KBET.name
    if name not in result.per_batch:
        reason = _style.literal(textwrap.fill(result.notes[name], 45))
        ax.text(0.5, 0.5, reason, ha="center", va="center", transform=ax.transAxes)
        ax.set_axis_off()
        return
    table = result.per_batch.sort_values(name, ascending=False)
    _rows(ax, result, table, _KBET, result.scores[f"shuffled_{name}"], "Batch")
    ax.set_title(f"Mixing of {_style.short(result.params['batch_key'])} over all cells", fontsize=10)
    ax.set_xlabel(_style.axis_label(_KBET))


def _rows(ax: Axes, result: Result, table: pd.DataFrame, score: Score, shuffled: float, unit: str) -> None:
    """Draw a row for each of the first labels or batches: the score, PCA's, and a line for shuffled batches."""
    name = score.name
    shown = table.head(_MOST_ROWS)
    rows = np.arange(len(shown))
    ax.hlines(rows, shown[name], shown.get(f"pca_{name}", shown[name]), color=_style.REFERENCE, linewidth=0.8)
    for prefix, marker in _MARKERS.items():
        if prefix + name in shown:
            ax.plot(shown[prefix + name], rows, linestyle="", label=_name(result, prefix), **marker)
    ax.axvline(shuffled, color=_style.REFERENCE, linestyle="--", linewidth=1, label="shuffled batches")
    _style.label_rows(ax, shown["n_cells"], unit, len(table))
    ax.set_xlim(_xlim(ax, score))
    ax.set_ylim(top=-0.8 - min(1.7, len(shown) / 10))  # room for the legend
    ax.legend(fontsize=8, loc="upper center", ncols=3, columnspacing=0.8, handletextpad=0.2, borderaxespad=0.1)


def _trade_off(ax: Axes, result: Result) -> None:
    for prefix, marker in _MARKERS.items():
        x, y = (result.estimates[prefix + score.name] for score in (_MIXING, _CONSERVATION))
        if not math.isnan(x.value + y.value):
            xerr, yerr = ([[end.value - end.low], [end.high - end.value]] for end in (x, y))
            ax.errorbar(x.value, y.value, yerr, xerr, linestyle="", label=_name(result, prefix), **marker)
    for text, corner in {"batch effect": (0.02, 1.05), "ideal": (0.98, 1.05), "overcorrected": (0.98, -0.1)}.items():
        side = "left" if corner[0] < 0.5 else "right"
        ax.text(*corner, text, ha=side, color=_style.REFERENCE, fontsize=8, style="italic")
    ax.set(xlim=_xlim(ax, _MIXING), ylim=(-0.13, 1.12), xlabel=_MIXING_AXIS, box_aspect=1, anchor="N")
    ax.set_ylabel(_style.axis_label(_CONSERVATION, "0 chance, 1 pure"))
    ax.set_title("Mixing against conservation\nwith 95% intervals", fontsize=10)
    ax.legend(fontsize=8, loc="lower left")


def _xlim(ax: Axes, score: Score) -> tuple[float, float]:
    return score.low - 0.05, max(score.high + 0.05, ax.get_xlim()[1])


def _name(result: Result, prefix: str) -> str:
    return "PCA" if prefix else _style.short(result.params["use_rep"] or "latent")
