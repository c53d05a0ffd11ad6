"""`pl.probe`."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from vae_eval import get
from vae_eval._docs import shared_params
from vae_eval._on_disk import Data
from vae_eval.pl import _confusion, _style
from vae_eval.results import Result
from vae_eval.results.scores import PROBE

_MOST_CLASSES = 40


@shared_params
def probe(adata: Data, key: str | None = None, *, ax: Axes | None = None) -> Figure | Axes:
    """Draw each label's F1 beside PCA's, and the confusion matrix.

    It needs a result of :func:`vae_eval.tl.probe` or :func:`vae_eval.tl.gates`. Of more than 40 labels, the 40
    with the lowest F1 are shown, with the labels that they are most often confused with.

    Parameters
    ----------
    {stored}
    ax
        Where to draw the F1 panel alone.

    Returns
    -------
    The figure, or `ax`.

    Examples
    --------
    >>> result = ve.tl.probe(adata, model)
    >>> ve.pl.probe(adata).savefig("probe.pdf")
    """
    result = get.find(adata, key, lambda r: r.tool == "probe" and "per_class" in r.tables, "ve.tl.probe with labels")
    shown = result.per_class[result.per_class["f1"].rank(method="first") <= _MOST_CLASSES]
    if ax is not None:
        _scores(_style.panel(ax), result, shown)
        return ax
    side = max(2.6, 0.2 * len(shown), 0.3 * min(len(shown), _confusion.MOST_ANNOTATED))
    text = 0.07 * max(len(_style.short(label)) for label in shown.index)
    figure, (left, right) = _style.panels(1, 2, (side + text + 5, side + text + 1.2), width_ratios=[3, side])
    _scores(left, result, shown)
    _confusion.draw(right, result.confusion, shown.index)
    right.tick_params(labelleft=False)
    right.set_title("Predicted label", fontsize=10)
    return figure


def _scores(ax: Axes, result: Result, shown: pd.DataFrame) -> None:
    rows = np.arange(len(shown))
    score = PROBE["macro_f1"]
    name = _style.short(result.params["use_rep"] or "latent")
    ax.hlines(rows, shown["f1"], shown["pca_f1"].fillna(shown["f1"]), color=_style.REFERENCE, linewidth=1)
    ax.plot(shown["f1"], rows, "o", color=_style.MODEL, markersize=5, label=name, zorder=3)
    title = f"{score.title} {result.scores[score.name]:.3f}"
    if result.params["baseline"]:
        hollow: dict[str, Any] = {"markerfacecolor": "white", "markeredgewidth": 1.5, "markersize": 7}
        ax.plot(shown["pca_f1"], rows, "s", color=_style.BASELINE, label=result.params["baseline"], **hollow)
        gain = result.estimates["macro_f1_gain"]
        title += f", PCA {result.scores['pca_macro_f1']:.3f}"
        title += f"\ndifference {gain.value:+.3f} ({gain.low:+.3f} to {gain.high:+.3f})"
    _style.label_rows(ax, shown["n_cells"], "Label", len(result.per_class))
    ax.set(xlim=(score.low - 0.04, score.high + 0.04), xlabel=f"F1 ({score.better} is better)")
    ax.set_title(title, fontsize=10)
    ax.legend(fontsize=8, loc="best")
