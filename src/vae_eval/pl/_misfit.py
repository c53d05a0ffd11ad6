"""`pl.misfit`."""

from typing import Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from vae_eval import get
from vae_eval._docs import shared_params
from vae_eval._on_disk import Data
from vae_eval.pl import _style
from vae_eval.pl._latent import draw_map, has_map
from vae_eval.results import Result

_MOST_ROWS = 15
_TABLES = {"cells": "cells", "genes": "per_gene", "labels": "per_label", "batches": "per_batch"}


@shared_params
def misfit(
    adata: Data,
    key: str | None = None,
    *,
    view: Literal["cells", "genes", "labels", "batches"] | None = None,
    ax: Axes | None = None,
) -> Axes | Figure:
    """Draw where the model is wrong: the cells on a map of the latent, and the worst genes, cell types and batches.

    It needs a result of :func:`vae_eval.tl.misfit`, or of :func:`vae_eval.tl.gates`, which scores no genes.

    Parameters
    ----------
    {stored}
    view
        The one panel to draw. By default all that the result has or, with `ax`, the cells.
    ax
        Where to draw one panel.

    Returns
    -------
    The Axes for one panel, and the Figure for several.

    Examples
    --------
    >>> result = ve.tl.misfit(adata, model)
    >>> figure = ve.pl.misfit(adata)
    >>> ax = ve.pl.misfit(adata, view="genes")
    """
    if view not in (None, *_TABLES):
        raise ValueError(f"view must be 'cells', 'genes', 'labels' or 'batches', not {view!r}.")
    needed = _TABLES[view or "cells"]
    made_by = "ve.tl.misfit" + {"per_label": " with label_key", "per_batch": " with batch_key"}.get(needed, "")
    result = get.find(adata, key, lambda result: has_map(result, "misfit") and needed in result.tables, made_by)
    views = [name for name, table in _TABLES.items() if table in result.tables]
    if view or ax is not None or len(views) == 1:
        n_rows = min(len(result.tables[needed]), _MOST_ROWS)
        return _draw(_style.panel(ax, (4.8, 1.2 + 0.17 * n_rows)), result, view or "cells")
    n_rows = -(-len(views) // 2)
    figure, axes = _style.panels(n_rows, 2, (10, 3.6 * n_rows))
    for place, name in zip(axes, views, strict=False):
        _draw(place, result, name)
    for unused in axes[len(views) :]:
        unused.remove()
    return figure


def _draw(ax: Axes, result: Result, view: str) -> Axes:
    if view == "cells":
        return draw_map(ax, result, "misfit")
    table = result.tables[_TABLES[view]]
    shown = table.head(_MOST_ROWS)
    rows = np.arange(len(shown))
    ax.plot(shown["misfit"], rows, "o", color=_style.MODEL, markersize=5, zorder=3)
    ax.axvline(0, color=_style.REFERENCE, linewidth=0.8)
    if view == "genes":
        ax.set_yticks(rows, [_gene_label(gene) for gene in shown.itertuples()], fontsize=8)
        ax.set(ylim=(len(shown) - 0.5, -0.5), ylabel=_style.worst_of("Genes", len(shown), len(table)))
        ax.grid(axis="y", linewidth=0.4, alpha=0.4)
        ax.set_xlabel("Misfit (standard errors)")
        return ax
    ax.hlines(rows, shown["misfit_low"], shown["misfit_high"], color=_style.MODEL, linewidth=1)
    _style.label_rows(ax, shown["n_cells"], "Label" if view == "labels" else "Batch", len(table))
    ax.set_xlabel("Misfit (SD above typical)")
    ax.set_xlim(min(-1, ax.get_xlim()[0]), max(3.2, ax.get_xlim()[1]))  # so that trifles look like trifles
    return ax


def _gene_label(gene: tuple) -> str:
    name, fields = _style.short(gene[0]), gene._asdict()  # type: ignore[attr-defined]
    if fields["scatter"] > fields["bias"]:
        return f"{name}: scatters"
    side = "under" if fields["observed"] > fields["expected"] else "over"
    return f"{name}: {side}predicted in {_style.short(fields['worst_in'])}"
