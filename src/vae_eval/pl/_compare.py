"""`pl.compare`."""

import textwrap

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from vae_eval import get
from vae_eval._docs import shared_params
from vae_eval._on_disk import Data
from vae_eval.data.names import unknown_key
from vae_eval.pl import _style
from vae_eval.results import Result
from vae_eval.results.scores import BEST, COMPARED, Standing

_MAIN_SCORES = ("macro_f1", "nmi", "structure_kept", "within_label_mixing", "iwae", "decoder_advantage")
_RESPONSE_SCORES = ("r2", "centred_pearson", "weighted_r2", "top_de_overlap", "energy_distance")
_PER_ROW = 3
_CUT_OFF = dict.fromkeys(("skill", "r2", "weighted_r2"), -1.0)


@shared_params
def compare(adata: Data, key: str | None = None, *, score: str | None = None, ax: Axes | None = None) -> Figure | Axes:
    """Draw the scores of :func:`vae_eval.tl.compare`, marking the best candidate and those tied with it.

    A bar is the 95% interval of the paired difference from the best, with the variation between any replicates. A
    difference that another seed or the number of scores could explain is marked as not significant.

    Parameters
    ----------
    {stored}
    score
        One score to draw alone. By default, a panel for each main score.
    ax
        Where to draw one score: `score`, or else the one that the table is ranked by.

    Returns
    -------
    The figure, or the axes of the one score.

    Examples
    --------
    >>> result = ve.tl.compare(adata, {{"CVAE": model, "counts": "X"}})
    >>> ve.pl.compare(adata).savefig("comparison.pdf")
    """
    result = get.find(adata, key, lambda stored: stored.tool == "compare", "ve.tl.compare")
    height = 0.28 * len(result.table) + 1.1
    if score is not None or ax is not None:
        score = score or result.params["ranked_by"]
        known = result.per_score.index.unique("score")
        if score not in known:
            raise unknown_key(score, "the compared scores", known)
        ax = _panel(_style.panel(ax, (5.5, height + 0.6)), result, score)
        ax.legend(fontsize=8)
        return ax
    defined = result.table.columns[result.table.notna().any()]
    usual = (name for name in _RESPONSE_SCORES + _MAIN_SCORES if name in defined)
    main = result.table.loc[:, :"standing"].columns.intersection(list(COMPARED))
    scores = list(dict.fromkeys([*main, *usual]))
    n_columns = 2 if len(scores) == 4 else min(len(scores), _PER_ROW)
    n_rows = -(-len(scores) // n_columns)
    margin = 0.07 * min(34, max(map(len, result.table.index)))
    size = (max(6, 2.9 * n_columns + margin), height * n_rows + 0.5)
    figure, axes = _style.panels(n_rows, n_columns, size, sharey=True)
    legend: dict[str, Artist] = {}
    for panel, name in zip(axes, scores, strict=False):
        handles, labels = _panel(panel, result, name).get_legend_handles_labels()
        legend |= zip(labels, handles, strict=True)
    for unused in axes[len(scores) :]:
        unused.remove()
    figure.legend(
        legend.values(), legend, loc="outside lower center", ncols=min(3 * n_columns, 5), fontsize=8, frameon=False
    )
    return figure


def _panel(ax: Axes, result: Result, score: str) -> Axes:
    table = result.per_score.loc[score]
    record = COMPARED[score]
    rows = np.arange(len(table))
    standing = table["standing"]
    lowest = _CUT_OFF.get(score, record.low)
    value = table["value"].clip(lower=lowest)
    is_baseline = np.array(result.params.get("roles", "")) == "baseline"
    best = standing.isin(BEST)
    if best.any():
        top = table["value"][best].item()
        ax.axvline(max(top, lowest), color=_style.REFERENCE, linestyle=":", linewidth=1)
        ends = (top + table[["gap_low", "gap_high"]]).clip(lowest, record.high)
        ax.hlines(rows, ends["gap_low"], ends["gap_high"], color=_style.REFERENCE, linewidth=1.2)
    for label, chosen, style in (
        ("best", best, {"marker": "*", "markersize": 12}),
        ("not significantly worse", standing == Standing.TIED, {"marker": "o"}),
        ("worse", standing == Standing.WORSE, {"marker": "o", "markerfacecolor": "white"}),
        ("not ranked", standing.isin([Standing.ALONE, Standing.NOT_COMPARABLE, Standing.UNTESTED]), {"marker": "x"}),
    ):
        for members, colour, name in (
            (chosen & ~is_baseline, _style.MODEL, label),
            (chosen & is_baseline, _style.BASELINE, f"baseline, {label}"),
        ):
            if members.any():
                ax.plot(value[members], rows[members], linestyle="", color=colour, label=name, zorder=3, **style)
    if (ceiling := standing == Standing.CEILING).any():
        ax.plot(value[ceiling], rows[ceiling], "D", color="black", markersize=5, label="perfect prediction")
    for row in rows[table["value"] < lowest]:
        ax.annotate(f"{table['value'].iloc[row]:.1f}", (lowest, row), (6, 2), textcoords="offset points", fontsize=7)
    if (pca := result.table.get(f"pca_{score}")) is not None and pca.notna().any():
        ax.plot(pca, rows, "|", color=_style.BASELINE, markersize=12, markeredgewidth=2, label="PCA of equal size")
    for row in rows[value.isna()]:
        ax.text(0.02, row, "n/a", transform=ax.get_yaxis_transform(), va="center", color=_style.REFERENCE, fontsize=8)
    ax.set_yticks(rows, [_style.short(name) for name in table.index])
    ax.set_ylim(len(table) - 0.5, -0.5)
    ax.set_xlabel(_style.axis_label(record._replace(title=textwrap.fill(record.title, 32))), fontsize=9)
    ax.xaxis.set_major_locator(MaxNLocator(4))
    ax.ticklabel_format(axis="x", useOffset=False)
    ax.grid(axis="y", linewidth=0.4, alpha=0.4)
    return ax
