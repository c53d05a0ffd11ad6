"""`pl.probe`."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from vae_eval import get
from vae_eval.pl import _confusion, _style
from vae_eval.results import Result

_MOST_CLASSES = 40
_MOST_ANNOTATED = 16


def probe(adata: Any, key: str | None = None, *, ax: Axes | None = None) -> Figure | Axes:
    """Draw each label's F1 beside PCA's, and what its cells were mistaken for.

    Of more than 40 labels, the 40 with the lowest F1 are shown, with the labels that they are most often taken for.

    Parameters
    ----------
    adata
        The AnnData or MuData that holds a result of :func:`vae_eval.tl.probe` or :func:`vae_eval.tl.gates`.
    key
        Which stored result to draw. By default, the latest that has a probe.
    ax
        Where to draw the F1 panel alone.

    Returns
    -------
    The figure, or `ax`.

    Examples
    --------
    >>> ve.pl.probe(adata).savefig("probe.pdf")
    """
    result = get.find(adata, key, lambda r: r.tool == "probe" and "per_class" in r.tables, "ve.tl.probe with labels")
    shown = result.per_class[result.per_class["f1"].rank(method="first") <= _MOST_CLASSES]
    if ax is not None:
        _scores(_style.panel(ax), result, shown)
        return ax
    side = max(2.6, 0.2 * len(shown), 0.3 * min(len(shown), _MOST_ANNOTATED))
    text = 0.07 * max(len(_style.short(label)) for label in shown.index)
    figure, (left, right) = _style.panels(1, 2, (side + text + 5, side + text + 1.2), width_ratios=[3, side])
    _scores(left, result, shown)
    _mistakes(right, result.confusion, shown.index)
    return figure


def _scores(ax: Axes, result: Result, shown: pd.DataFrame) -> None:
    rows, scores = np.arange(len(shown)), result.scores
    name = _style.short(result.params["use_rep"] or "latent")
    ax.hlines(rows, shown["f1"], shown["pca_f1"].fillna(shown["f1"]), color=_style.REFERENCE, linewidth=1)
    ax.plot(shown["f1"], rows, "o", color=_style.MODEL, markersize=5, label=name, zorder=3)
    title = f"Macro-F1 {scores['macro_f1']:.3f}"
    if result.params["baseline"]:
        hollow: dict[str, Any] = {"markerfacecolor": "white", "markeredgewidth": 1.5, "markersize": 7}
        ax.plot(shown["pca_f1"], rows, "s", color=_style.BASELINE, label=result.params["baseline"], **hollow)
        gain = result.estimates["macro_f1_gain"]
        title += (
            f", PCA {scores['pca_macro_f1']:.3f}\ndifference {gain.value:+.3f} ({gain.low:+.3f} to {gain.high:+.3f})"
        )
    hidden = len(result.per_class) - len(shown)
    ax.set_yticks(rows, [f"{_style.short(label)} ({n:,})" for label, n in shown["n_cells"].items()], fontsize=8)
    ax.set(xlim=(-0.04, 1.04), ylim=(len(shown) - 0.5, -0.5), xlabel="F1 (higher is better)")
    ax.set_ylabel(
        f"The {len(shown)} hardest of {len(result.per_class):,} labels (cells)" if hidden else "Label (cells)"
    )
    ax.set_title(title, fontsize=10)
    ax.grid(axis="y", linewidth=0.4, alpha=0.4)
    ax.legend(fontsize=8, loc="best")


def _mistakes(ax: Axes, counts: pd.DataFrame, labels: pd.Index) -> None:
    shares = _confusion.shares(counts, labels)
    values, columns = shares.to_numpy(), [_style.short(label) for label in shares.columns]
    image = ax.imshow(100 * values, cmap="Blues", vmin=0, vmax=100, aspect="auto")
    if len(labels) <= _MOST_ANNOTATED:
        for row, column in np.argwhere(values >= 0.005):
            share = values[row, column]
            colour = "white" if share > 0.55 else "black"
            ax.text(column, row, f"{100 * share:.0f}", ha="center", va="center", fontsize=7, color=colour)
    ax.set_xticks(range(len(columns)), columns, rotation=90, fontsize=8)
    ax.set_yticks(range(len(labels)), [""] * len(labels))
    ax.set_title("Predicted label", fontsize=10)
    ax.figure.colorbar(image, ax=ax, label="% of the label's cells", aspect=30)
