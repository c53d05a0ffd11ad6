"""`pl.shift`."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.optimize import linear_sum_assignment

from vae_eval._docs import shared_params
from vae_eval._on_disk import Data
from vae_eval.data.names import unknown_key
from vae_eval.data.perturbations import Naming, name_of
from vae_eval.pl import _conditions
from vae_eval.pl._conditions import Condition
from vae_eval.pl._style import BASELINE, GOOD, MODEL, REFERENCE, panel, panels, short
from vae_eval.results import Result
from vae_eval.results.display import number

_DEFAULT_PANELS, _MOST_PANELS, _COLUMNS = 6, 48, 3
_NAME_WIDTH = 0.036  # of the range of the shifts, per letter
_NAME_HEIGHT = 0.055
_CELLS = {
    "control": ("control", REFERENCE, "."),
    "real": ("measured", GOOD, "^"),
    "predicted": ("predicted", MODEL, "o"),
}


@shared_params
@_conditions.with_example
def shift(
    adata: Data,
    key: str | None = None,
    *,
    perturbation: Condition | Sequence[Condition] | None = None,
    view: Literal["genes", "cells"] = "genes",
    n_names: int = 8,
    ax: Axes | None = None,
) -> Axes | Figure:
    """Plot the predicted against the measured response of single conditions: gene by gene, or cell by cell.

    A large screen stores, and so draws, only the largest shifts and an even sample of the rest. R² is over all genes,
    and net of the sampling noise of the model and of the baseline, as in the verdict.

    Parameters
    ----------
    {stored}
    perturbation
        A label, a (perturbation, group) tuple, or a list of these. By default, up to six held-out conditions spread
        from the best R² to the worst or, with `ax`, the median one.
    view
        `"genes"`: each gene's shift, with the best baseline beside it and the top genes named. `"cells"`: control,
        real and predicted cells in principal components, along the measured response and across it. That needs a model
        or predicted cells, and is stored for up to 48 held-out conditions.
    n_names
        How many of the true top genes to name.
    ax
        Where to draw a single condition.

    Returns
    -------
    The Axes for one condition, and the Figure for several.

    Examples
    --------
    {example}
    >>> figure = ve.pl.shift(screen)
    >>> ax = ve.pl.shift(screen, perturbation="G1")
    """
    if view not in ("genes", "cells"):
        raise ValueError(f"view must be 'genes' or 'cells', not {view!r}.")
    name, needs = ("per_gene", "") if view == "genes" else ("cells", " on a model or on predicted cells")
    result = _conditions.find(adata, key, name, needs)
    table = result.tables["per_perturbation"]
    points = result.tables[name].groupby(list(table.index.names) if table.index.nlevels > 1 else table.index.name)
    stored = table.index[table.index.isin(points.size().index)]
    chosen = _typical(result, stored, ax is not None) if perturbation is None else _named(result, stored, perturbation)
    if not 0 < len(chosen) <= (_MOST_PANELS if ax is None else 1):
        raise ValueError(
            f"{len(chosen)} conditions cannot be drawn: name one for ax, or 1 to {_MOST_PANELS} for a grid."
        )

    def draw(place: Axes, condition: Condition) -> Axes:
        scores = table.loc[condition]
        remark = "" if scores["decides"] else f", {scores['remark'] or scores['kind']}"
        place.set_title(f"{_conditions.label(condition)}{remark}", fontsize="medium")
        if view == "cells":
            return _draw_cells(place, points.get_group(condition), scores)
        return _draw_genes(place, points.get_group(condition), scores, n_names, _conditions.unit(result))

    if len(chosen) == 1:
        return draw(panel(ax, (4.8, 4.2)), chosen[0])
    n_columns = 2 if len(chosen) == 4 else min(_COLUMNS, len(chosen))
    n_rows = math.ceil(len(chosen) / n_columns)
    figure, axes = panels(n_rows, n_columns, (4.0 * n_columns, 3.6 * n_rows))
    for place, condition in zip(axes, chosen, strict=False):
        draw(place, condition)
    for unused in axes[len(chosen) :]:
        unused.remove()
    return figure


def _typical(result: Result, stored: pd.Index, one: bool) -> list[Condition]:
    ranked = _conditions.shown(result)[0].sort_values("r2", ascending=False).index
    ranked = ranked[ranked.isin(stored)]
    places = [len(ranked) // 2] if one else np.linspace(0, len(ranked) - 1, min(_DEFAULT_PANELS, len(ranked))).round()
    return [ranked[int(place)] for place in places]


def _named(result: Result, scored: pd.Index, wanted: Condition | Sequence[Condition]) -> list[Condition]:
    """Find scored conditions by any spelling. A label alone stands for all its groups."""
    names = scored.get_level_values(0)
    naming = Naming.of(names, (), result.params["control"], None)
    conditions = []
    for entry in [wanted] if isinstance(wanted, str) or (isinstance(wanted, tuple) and scored.nlevels > 1) else wanted:
        label, *group = entry if isinstance(entry, tuple) else (entry,)
        matches = scored[names == (label if label in names else name_of(naming.targets(str(label))))]
        matches = [match for match in matches if not group or match[1] == str(group[0])]
        if not matches:
            raise unknown_key(entry, "the scored conditions", map(_conditions.label, scored))
        conditions += matches
    return conditions


def _draw_genes(ax: Axes, genes: pd.DataFrame, scores: pd.Series, n_names: int, unit: str) -> Axes:
    top = genes[genes["top_de"]]
    if genes["baseline"].notna().any():
        name = f"baseline: {scores['baseline'].replace('_', ' ')} (R² {scores['baseline_r2']:z.2f})"
        ax.scatter(
            "true", "baseline", 10, BASELINE, data=genes, marker="x", alpha=0.55, label=name, lw=0.6, rasterized=True
        )
    name = f"model (R² {scores['r2']:z.2f})"
    ax.scatter("true", "predicted", 8, MODEL, data=genes, alpha=0.55, label=name, lw=0, rasterized=True)
    ax.scatter(top["true"], top["predicted"], 22, MODEL, edgecolors="black", linewidths=0.8, label="top measured genes")
    values = genes[["true", "predicted", "baseline"]].to_numpy()
    low, high = min(np.nanmin(values), 0), max(np.nanmax(values), 0)
    span = (high - low) or 1.0
    ends = genes["true"].min(), genes["true"].max()
    ax.plot(ends, ends, "--", color=REFERENCE, linewidth=0.8, zorder=0)  # it stops short of the names
    ax.set_ylim(low - 0.05 * span, high + 0.22 * span)  # room for the legend
    ax.set_xlabel(f"Measured shift (Δ {unit})", fontsize="small")
    ax.set_ylabel(f"Predicted shift (Δ {unit})", fontsize="small")
    ax.legend(loc="upper left", fontsize="x-small", frameon=False, handletextpad=0.1, borderaxespad=0.1)

    # Names stand in a margin beside the points: rising genes on the right, falling ones on the left.
    named = top.loc[top["true"].abs().nlargest(n_names).index]
    limits = [ends[0] - 0.05 * span, ends[1] + 0.05 * span]
    for side, sign in enumerate((-1, 1)):
        if len(on_side := named[sign * named["true"] > 0]):
            _name_genes(ax, on_side, limits[side] + sign * 0.03 * span, (low, high), sign)
            limits[side] += sign * span * (0.05 + _NAME_WIDTH * min(on_side["gene"].str.len().max(), 15))
    ax.set_xlim(*limits)
    return ax


def _name_genes(ax: Axes, genes: pd.DataFrame, x: float, heights: tuple[float, float], sign: int) -> None:
    """Stack names at `x`, near their genes' height. The shortest lines in total never cross."""
    span = (heights[1] - heights[0]) or 1.0
    step = span * min(_NAME_HEIGHT, 1 / len(genes))
    extent = step * (len(genes) - 1)
    start = np.clip(genes["predicted"].mean() - extent / 2, heights[0], heights[0] + span - extent)
    spots = np.column_stack([np.full(len(genes), x), start + step * np.arange(len(genes))])
    points = genes[["true", "predicted"]].to_numpy(float)
    _, places = linear_sum_assignment(np.linalg.norm(points[:, None] - spots, axis=2))
    line = _conditions.LEADER | {"shrinkA": 0, "shrinkB": 2, "relpos": (0 if sign > 0 else 1, 0.5), "patchA": None}
    align = "left" if sign > 0 else "right"
    for name, point, spot in zip(genes["gene"], points, spots[places], strict=True):
        ax.annotate(
            short(name),
            tuple(point),
            tuple(spot),
            arrowprops=line,
            ha=align,
            va="center",
            size="x-small",
            style="italic",
        )


def _draw_cells(ax: Axes, cells: pd.DataFrame, scores: pd.Series) -> Axes:
    for source, (name, colour, marker) in _CELLS.items():
        chosen = cells[cells["source"] == source]
        ax.scatter(chosen["along"], chosen["across"], 16, colour, marker=marker, alpha=0.65, lw=0, label=name)
    ax.set_xlabel("Along the measured response (log expression, in PCs)", fontsize="small")
    ax.set_ylabel("PC 1, across the response", fontsize="small")
    ax.set_ylim(top=ax.get_ylim()[1] + 0.22 * np.ptp(ax.get_ylim()))
    distances = "energy distance {}, baseline {}".format(
        *map(number, scores[["energy_distance", "baseline_energy_distance"]])
    )
    legend = ax.legend(loc="upper left", ncols=3, fontsize="x-small", frameon=False, handletextpad=0, alignment="left")
    legend.set_title(distances)
    legend.get_title().set_fontsize("x-small")
    return ax
