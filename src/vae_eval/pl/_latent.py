"""`pl.latent`."""

import functools
from typing import Any, Literal

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, to_rgb
from matplotlib.lines import Line2D

from vae_eval import get
from vae_eval._docs import shared_params
from vae_eval._on_disk import Data
from vae_eval.metrics.misfit.layout import tsne
from vae_eval.pl import _style
from vae_eval.results import Result

_TAB20 = matplotlib.color_sequences["tab20"]
_COLOURS = [_TAB20[i] for i in (*range(0, 20, 2), *range(1, 20, 2)) if i not in (14, 15)]  # grey is for the rest
_REST = "#CFCFCF"
_MISFIT_RANGE = (0, 5)
# Ordinary scatter stays grey, so that a sound model's map looks calm.
_SHADES = LinearSegmentedColormap.from_list("misfit", [_REST, _REST, "#F0C878", _style.BAD, "#8C1D00", "black"])


@shared_params
def latent(
    adata: Data,
    key: str | None = None,
    *,
    color: Literal["misfit", "label", "batch"] = "misfit",
    ax: Axes | None = None,
) -> Axes:
    """Draw a map of the latent, from the sample of cells that :func:`vae_eval.tl.gates` or `tl.misfit` stored.

    It is your UMAP if that was of this latent when the tool ran, and otherwise a t-SNE. Small types and batches have
    more than their share of the sample.

    Parameters
    ----------
    {stored}
    color
        What to colour the cells by.
    ax
        Where to draw.

    Returns
    -------
    The Axes.

    Examples
    --------
    >>> result = ve.tl.misfit(adata, model)
    >>> ax = ve.pl.latent(adata, color="label")
    """
    if color not in ("misfit", "label", "batch"):
        raise ValueError(f"color must be 'misfit', 'label' or 'batch', not {color!r}.")
    needs = "on a model with a likelihood" if color == "misfit" else f"with {color}_key"
    result = get.find(adata, key, lambda result: has_map(result, color), f"ve.tl.misfit or ve.tl.gates {needs}")
    return draw_map(_style.panel(ax, (4.8, 3.6)), result, color)


def has_map(result: Result, color: str) -> bool:
    """Say whether a result has cells to colour in this way."""
    cells = result.tables.get("cells", ()) if result.tool == "misfit" else ()
    return color in cells and result.cells[color].notna().any()


def draw_map(ax: Axes, result: Result, color: str) -> Axes:
    """Draw the stored cells."""
    cells, umap = result.cells, result.params["umap_key"]
    coordinates = cells.filter(regex=r"^(x|y|z\d+)$").to_numpy(np.float32)
    x, y = (coordinates if umap else _laid_out(coordinates.tobytes(), len(cells))).T
    style: dict[str, Any] = {"s": 9 * _style.crowding(len(cells), 800), "linewidths": 0, "rasterized": True}
    if color == "misfit":
        order = np.argsort(cells["misfit"].to_numpy())  # the worst on top
        low, high = _MISFIT_RANGE
        dots = ax.scatter(x[order], y[order], c=cells["misfit"].iloc[order], cmap=_SHADES, vmin=low, vmax=high, **style)
        ax.figure.colorbar(dots, ax=ax, extend="both", shrink=0.7, label="SD above typical", ticks=range(low, high + 1))
    else:
        colours = _legend(ax, cells[color])
        ax.scatter(x, y, c=[colours.get(name, to_rgb(_REST)) for name in cells[color]], **style)
    title = "Misfit" if color == "misfit" else _style.short(result.params[f"{color}_key"])
    ax.set_title(title, fontsize=10)
    ax.set(xticks=[], yticks=[])
    ax.set_xlabel(f"{_style.short(umap) if umap else 't-SNE'} of the latent, {len(cells):,} cells", fontsize=8)
    ax.spines[:].set_visible(False)
    return ax


def _legend(ax: Axes, names: pd.Series) -> dict[str, Any]:
    """Give each of the commonest names a colour, and list them beside the map."""
    counts = names.value_counts()
    shown = sorted(counts.index[: len(_COLOURS)])
    colours = dict(zip(shown, _COLOURS, strict=False))
    entries = [(_style.short(name), colour) for name, colour in zip(shown, _COLOURS, strict=False)]
    if len(counts) > len(shown) or names.isna().any():
        entries.append((f"{len(counts) - len(shown):,} others" if len(counts) > len(shown) else "none", _REST))
    ax.legend(
        [Line2D([], [], marker="o", linestyle="", markersize=5, color=colour) for _, colour in entries],
        [text for text, _ in entries],
        loc="center left",
        bbox_to_anchor=(1, 0.5),
        fontsize=8 if len(entries) < 14 else 7,
        frameon=False,
        handletextpad=0,
        borderaxespad=0,
        labelspacing=0.3,
    )
    return colours


@functools.lru_cache(maxsize=1)  # the same cells are usually drawn in several colours
def _laid_out(coordinates: bytes, n_cells: int) -> np.ndarray:
    return tsne(np.frombuffer(coordinates, np.float32).reshape(n_cells, -1).copy())
