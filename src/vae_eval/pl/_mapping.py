"""`pl.mapping`."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from vae_eval import get
from vae_eval._docs import shared_params
from vae_eval._on_disk import Data
from vae_eval.pl import _style
from vae_eval.results import Result

_MOST_ROWS = 30
_PREDICTORS = {"": ("neighbours", _style.MODEL, "o"), "classifier_": ("the model's classifier", _style.ACCENT, "s")}


@shared_params
def mapping(adata: Data, key: str | None = None, *, ax: Axes | None = None) -> Figure | Axes:
    """Draw the query's novelty by label, its novel cells by sample, and how often confident labels are right.

    It needs a result of :func:`vae_eval.tl.mapping`, or of :func:`vae_eval.tl.gates` with a query. Of more than 30
    labels or samples, the 30 with most novel cells are shown. The last panel needs labels on the query.

    Parameters
    ----------
    {stored}
    ax
        Where to draw the novelty alone.

    Returns
    -------
    The figure, or `ax`.

    Examples
    --------
    >>> verdict = ve.tl.mapping(adata, model, query_key="batch", query="batch_1")
    >>> ve.pl.mapping(adata).savefig("mapping.pdf")
    """
    result = get.find(adata, key, lambda r: r.tool == "mapping" and "per_sample" in r.tables, "ve.tl.mapping")
    groups, title = result.per_sample, "Sample"
    if "per_label" in result.tables:
        groups, title = result.per_label, f"{result.params['grouped_by'].capitalize()} label"
    if ax is not None:
        _novelty(_style.panel(ax), groups, title)
        return ax
    checked = any(f"{prefix}calibration" in result.tables for prefix in _PREDICTORS)
    n_rows = min(_MOST_ROWS, max(len(groups), len(result.per_sample)))
    text = sum(0.07 * max(len(_style.short(name)) for name in table.index) for table in (groups, result.per_sample))
    figure, axes = _style.panels(1, 2 + checked, (text + 6.5 + 3 * checked, max(3.2, 1.2 + 0.22 * n_rows)))
    _novelty(axes[0], groups, title)
    _samples(axes[1], result)
    if checked:
        _calibration(axes[2], result)
    return figure


def _worst(table: pd.DataFrame) -> pd.DataFrame:
    return table.sort_values(["low", "novelty_50"], ascending=False).head(_MOST_ROWS)


def _novelty(ax: Axes, table: pd.DataFrame, title: str) -> None:
    shown = _worst(table)
    rows, colours = np.arange(len(shown)), np.where(shown["novelty_50"] > 1, _style.BAD, _style.MODEL)
    ax.hlines(rows, shown["novelty_10"], shown["novelty_90"], colors=colours.tolist(), linewidth=1.5)
    ax.scatter(shown["novelty_50"], rows, c=colours, s=22, zorder=3)
    ax.axvline(1, color=_style.REFERENCE, linestyle="--", linewidth=1)
    _style.label_rows(ax, shown["n_cells"], title, len(table))
    ax.set(xlim=(0, None), xlabel="Novelty (above 1 is novel)\nmedian, 10th to 90th percentile")
    ax.set_title("Distance from the reference", fontsize=10)


def _samples(ax: Axes, result: Result) -> None:
    shown = _worst(result.per_sample)
    rows, limit = np.arange(len(shown)), result.provenance["thresholds"]["samples_explained"]
    colours = np.where(shown["low"] > limit, _style.BAD, _style.MODEL)
    ax.hlines(rows, shown["low"], shown["high"], colors=colours.tolist(), linewidth=1.5)
    ax.scatter(shown["novel_share"], rows, c=colours, s=22, zorder=3)
    ax.axvline(limit, color=_style.REFERENCE, linestyle="--", linewidth=1)
    _style.label_rows(ax, shown["n_cells"], "Sample", len(result.per_sample))
    ax.set(xlim=(-0.01, max(2 * limit, shown["high"].max()) + 0.02), xlabel="Novel cells, with 95% interval")
    ax.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    ax.set_title(f"{result.scores['novel_share']:.1%} of the query is novel", fontsize=10)


def _calibration(ax: Axes, result: Result) -> None:
    ax.plot([0, 1], [0, 1], color=_style.REFERENCE, linestyle="--", linewidth=1)
    for prefix, (name, colour, marker) in _PREDICTORS.items():
        if (bins := result.tables.get(f"{prefix}calibration")) is not None:
            sizes = 8 + 120 * bins["n_cells"] / bins["n_cells"].sum()
            ax.scatter(bins["confidence"], bins["accuracy"], sizes, colour, marker=marker, label=name, clip_on=False)
    ax.set(xlim=(-0.03, 1.03), ylim=(-0.03, 1.03), xlabel="Confidence\n(larger marks hold more cells)")
    ax.set_ylabel("Share of labels that are right")
    ax.set_title("Predicted labels", fontsize=10)
    ax.legend(fontsize=8, loc="best")
