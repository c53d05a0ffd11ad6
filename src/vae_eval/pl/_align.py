"""`pl.align`."""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from vae_eval import get
from vae_eval._docs import shared_params
from vae_eval._on_disk import Data
from vae_eval.data.names import UnknownKeyError, listing, unknown_key
from vae_eval.pl import _confusion, _style
from vae_eval.results import Result, scores

Pair = tuple[str, str]

_MOST_TYPES = 30


@shared_params
def align(
    adata: Data,
    key: str | None = None,
    *,
    kind: Literal["recall", "foscttm", "confusion", "features"] | None = None,
    modalities: tuple[str, str] | None = None,
    ax: Axes | None = None,
) -> Axes | Figure:
    """Draw how well two modalities align, from :func:`vae_eval.tl.align` or :func:`vae_eval.tl.gates`.

    Of more than 30 cell types, each panel shows the 30 that do worst in it.

    Parameters
    ----------
    {stored}
    kind
        One panel: `"recall"` against k, `"foscttm"` by cell type, the `"confusion"` of label transfer, or the
        correlation of predicted and observed `"features"`. By default every panel that the result has.
    modalities
        The pair to draw; labels are transferred from the first to the second. By default the pair with most cells,
        in the direction that transfers labels worse.
    ax
        Where to draw one panel: `kind`, or else the first that the result has.

    Returns
    -------
    The Axes of one panel, or the Figure of all.

    Examples
    --------
    >>> result = ve.tl.align(mdata, use_rep="X_latent", label_key="cell_type")
    >>> figure = ve.pl.align(mdata)
    """
    if kind is not None and kind not in _PANELS:
        raise ValueError(str(unknown_key(kind, "the kinds of panel", _PANELS)))
    result = get.find(adata, key, lambda stored: stored.tool == "align", "ve.tl.align")
    pair = _pair(result, modalities)
    kinds = [name for name, (table, _) in _PANELS.items() if kind in (None, name) and len(_rows(result, table, pair))]
    if not kinds:
        score = {"foscttm": "within_type_foscttm", "confusion": "label_transfer_accuracy"}.get(kind or "", "foscttm")
        why = "Pass a model or predictions to ve.tl.align." if kind == "features" else result.notes.get(score, "")
        # With no panel at all, a report goes on without this plot.
        raise (ValueError if kind else UnknownKeyError)(
            f"This alignment has nothing to draw for {kind or 'any panel'}. {why}"
        )
    figure = None
    width, height = _panel_size(result, pair, kinds)
    if ax is None and kind is None:
        n_columns, n_rows = min(2, len(kinds)), (len(kinds) + 1) // 2
        figure, axes = _style.panels(n_rows, n_columns, (width * n_columns, height * n_rows))
        for spare in axes[len(kinds) :]:
            spare.remove()
    else:
        axes = [_style.panel(ax, (width, height))]
    for name, panel in zip(kinds, axes, strict=False):
        table, draw = _PANELS[name]
        draw(panel, _rows(result, table, pair), pair)
    return figure or axes[0]


def _pair(result: Result, modalities: Pair | None) -> Pair:
    known = result.params["modalities"]
    if modalities is not None:
        if len(modalities) != 2 or len(set(modalities) & set(known)) != 2:
            raise ValueError(f"modalities must be two of {listing(known)}, not {modalities!r}.")
        return modalities[0], modalities[1]
    if "per_pair" not in result.tables:
        return known[0], known[1]
    pair = result.tables["per_pair"]["n_pairs"].idxmax()
    macro_f1 = _rows(result, "per_direction", pair).get("macro_f1")
    return pair if macro_f1 is None or macro_f1.isna().any() else macro_f1.idxmin()


def _panel_size(result: Result, pair: Pair, kinds: list[str]) -> tuple[float, float]:
    """Leave room for many types, and for long names."""
    labels = _rows(result, "per_label", pair).index.get_level_values(-1) if {"foscttm", "confusion"} & {*kinds} else []
    text = 0.055 * max((len(_style.short(label)) for label in labels), default=0)
    side = 0.13 * min(len(labels), _MOST_TYPES)
    return max(5.5, 1.4 * side + text + 0.6), max(4.6, side + text / 2 + 1.2)


def _rows(result: Result, name: str, pair: Pair) -> pd.DataFrame:
    """Take a table's rows for this pair, in either order. Predictions are all shown."""
    table = result.tables.get(name, pd.DataFrame())
    if table.empty or name == "per_feature":
        return table
    return table[table.index.get_level_values(0).isin(pair) & table.index.get_level_values(1).isin(pair)]


def _recall(ax: Axes, table: pd.DataFrame, pair: Pair) -> None:
    ks = table.index.get_level_values("k")
    ax.plot(ks, table["recall"], color=_style.MODEL, linewidth=2, label="latent")
    if "cca_recall" in table:
        ax.plot(ks, table["cca_recall"], "--", color=_style.BASELINE, linewidth=2, label="CCA")
    ax.plot(ks, table["chance"], ":", color=_style.REFERENCE, label="chance")
    ax.set(xscale="log", ylim=(0, 1.02), xlabel="k nearest cells", ylabel="Share of cells with their match among them")
    ax.set_title(f"Recall between {_style.short(pair[0])} and {_style.short(pair[1])}")
    ax.legend(frameon=False)


def _foscttm(ax: Axes, table: pd.DataFrame, pair: Pair) -> None:
    shown = table.sort_values("foscttm", na_position="first").tail(_MOST_TYPES).droplevel([0, 1])
    series: tuple[tuple[str, str, dict[str, Any]], ...] = (
        ("foscttm", "among all cells", {"color": _style.MODEL}),
        ("within_type_foscttm", "within the type", {"edgecolor": _style.MODEL, "facecolor": "none", "marker": "s"}),
        ("cca_foscttm", "CCA, all cells", {"color": _style.BASELINE, "marker": "x"}),
    )
    for column, label, style in series:
        if column in table:
            ax.scatter(shown[column], np.arange(len(shown)), 30, label=label, clip_on=False, **style)
    ax.axvline(0.5, color=_style.REFERENCE, linestyle=":", label="chance")
    _style.label_rows(ax, shown["n_cells"], "Cell type", len(table))
    score = scores.alignment(())["foscttm"]
    ax.set(xlim=(score.low, None), xlabel=_style.axis_label(score), title="Matching by cell type")
    ax.legend(frameon=False, loc="upper center", bbox_to_anchor=(0.5, -0.18), ncols=2, fontsize="small")


def _transfer(ax: Axes, table: pd.DataFrame, pair: Pair) -> None:
    counts = table[table.index.get_level_values("source") == pair[0]].droplevel([0, 1])
    recall = np.diag(counts[counts.index]) / counts.sum(axis=1)
    shown = counts.index[recall.rank(method="first", na_option="bottom") <= _MOST_TYPES]
    _confusion.draw(ax, counts, shown)
    ax.set(xlabel="Transferred label", ylabel=_style.worst_of("True label", len(shown), len(counts)))
    ax.set_title(f"Labels from {_style.short(pair[0])} to {_style.short(pair[1])}")


def _features(ax: Axes, table: pd.DataFrame, pair: Pair) -> None:
    colours = (_style.MODEL, _style.ACCENT, _style.GOOD, _style.BAD, _style.BASELINE, _style.REFERENCE)
    groups = table[table.index.get_level_values("target").isin(pair)].groupby(level=[0, 1], sort=False)
    for ((source, target), features), colour, marker in zip(groups, colours, "o^sDvP", strict=False):
        label = _style.short(target) + (", as given" if source == "given" else f" from {_style.short(source)}")
        # A baseline that is the same for every cell has no correlation.
        baseline = features["baseline_pearson"].fillna(0)
        many = len(features) > 200
        size, alpha = (5, 0.35) if many else (25, 0.9)
        ax.scatter(baseline, features["pearson"], size, colour, marker=marker, alpha=alpha, lw=0, rasterized=many)
        ax.scatter([], [], 25, colour, marker=marker, label=label)
    ax.axline((0, 0), slope=1, color=_style.REFERENCE, linestyle=":", label="equal to the cell type's mean")
    ax.set(xlabel="Pearson r of the cell type's mean", ylabel="Pearson r of the prediction")
    ax.set_title("Cross-modal prediction, per feature")
    ax.legend(frameon=False, fontsize="small")


_PANELS: dict[str, tuple[str, Callable[[Axes, pd.DataFrame, Pair], None]]] = {
    "recall": ("recall_curve", _recall),
    "foscttm": ("per_label", _foscttm),
    "confusion": ("confusion", _transfer),
    "features": ("per_feature", _features),
}
