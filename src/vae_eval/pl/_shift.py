"""`pl.shift`."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from vae_eval._docs import doc_params
from vae_eval._on_disk import Data
from vae_eval.data.names import unknown_key
from vae_eval.data.perturbations import Naming, name_of
from vae_eval.pl import _conditions
from vae_eval.pl._conditions import Condition
from vae_eval.pl._style import BASELINE, MODEL, literal, panel, panels
from vae_eval.results import Result

_DEFAULT_PANELS, _MOST_PANELS, _COLUMNS = 6, 48, 3


@doc_params(stored=_conditions.STORED, example=_conditions.EXAMPLE)
def shift(
    adata: Data,
    key: str | None = None,
    *,
    perturbation: Condition | Sequence[Condition] | None = None,
    n_names: int = 8,
    ax: Axes | None = None,
) -> Axes | Figure:
    """Plot each gene's predicted against its true shift, with the best baseline beside it and the top genes named.

    A large screen stores, and so draws, only the largest shifts and an even sample of the rest. R² is over all genes.

    Parameters
    ----------
    {stored}
    perturbation
        A label, a (perturbation, group) tuple, or a list of these. By default, up to six held-out conditions spread
        from the best R² to the worst or, with `ax`, the median one.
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
    >>> figure = ve.pl.shift(adata)
    >>> ax = ve.pl.shift(adata, perturbation="G1")
    """
    result = _conditions.find(adata, key, "per_gene")
    table = result.tables["per_perturbation"]
    chosen = _typical(result, ax is not None) if perturbation is None else _named(result, perturbation)
    if not 0 < len(chosen) <= (_MOST_PANELS if ax is None else 1):
        raise ValueError(
            f"{len(chosen)} conditions cannot be drawn: name one for ax, or 1 to {_MOST_PANELS} for a grid."
        )
    genes = result.tables["per_gene"].groupby(list(table.index.names) if table.index.nlevels > 1 else table.index.name)
    if len(chosen) == 1:
        return _draw(panel(ax, (4.8, 4.2)), genes.get_group(chosen[0]), table.loc[chosen[0]], n_names)
    n_columns = min(_COLUMNS, len(chosen))
    n_rows = math.ceil(len(chosen) / n_columns)
    figure, axes = panels(n_rows, n_columns, (3.9 * n_columns, 3.5 * n_rows))
    for place, condition in zip(axes, chosen, strict=False):
        _draw(place, genes.get_group(condition), table.loc[condition], n_names)
    for unused in axes[len(chosen) :]:
        unused.remove()
    return figure


def _typical(result: Result, one: bool) -> list[Condition]:
    ranked = _conditions.shown(result)[0].sort_values("r2", ascending=False).index
    places = [len(ranked) // 2] if one else np.linspace(0, len(ranked) - 1, min(_DEFAULT_PANELS, len(ranked))).round()
    return [ranked[int(place)] for place in places]


def _named(result: Result, wanted: Condition | Sequence[Condition]) -> list[Condition]:
    """Find scored conditions by any spelling. A label alone stands for all its groups."""
    table = result.tables["per_perturbation"]
    scored = table.index[table["r2"].notna()]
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


def _draw(ax: Axes, genes: pd.DataFrame, scores: pd.Series, n_names: int) -> Axes:
    top = genes[genes["top_de"]]
    if genes["baseline"].notna().any():
        name = f"{scores['baseline'].replace('_', ' ')} baseline (R² {scores['baseline_r2']:.2f})"
        ax.scatter(
            "true", "baseline", 12, BASELINE, data=genes, marker="x", alpha=0.6, label=name, lw=0.7, rasterized=True
        )
    name = f"model (R² {scores['r2']:.2f})"
    ax.scatter("true", "predicted", 9, MODEL, data=genes, alpha=0.55, label=name, lw=0, rasterized=True)
    ax.scatter(top["true"], top["predicted"], 24, MODEL, edgecolors="black", linewidths=0.8, label="true top genes")
    values = genes[["true", "predicted", "baseline"]].to_numpy()
    _conditions.diagonal(ax, min(np.nanmin(values), 0), max(np.nanmax(values), 0))
    remark = "" if scores["decides"] else f", {scores['remark'] or scores['kind']}"
    ax.set(xlabel=f"true shift ({len(genes):,} genes drawn)", ylabel="predicted shift")
    ax.set_title(f"{_conditions.label(scores.name)}{remark}", fontsize="medium")
    ax.legend(loc="upper left", fontsize="x-small", frameon=False, handletextpad=0.1, borderaxespad=0.1)

    # Names stand in a column in the empty corner below the diagonal, or above it for genes that fall.
    named = top.loc[top["true"].abs().nlargest(n_names).index].sort_values("true")
    for rising, (x, y, align) in {True: (0.99, 0.04, "right"), False: (0.02, 0.42, "left")}.items():
        for place, gene in enumerate(named[(named["true"] > 0) == rising].itertuples()):
            line = _conditions.LEADER | {"shrinkB": 3, "relpos": (0 if rising else 1, 0.5)}
            point = (gene.true, gene.predicted)
            spot = (x, y + place * 0.38 / max(8, len(named)))
            ax.annotate(literal(gene.gene), point, spot, "data", "axes fraction", line, ha=align, fontsize="x-small")
    return ax
