"""`pl.scib`."""

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import Colormap

from vae_eval import get
from vae_eval._docs import shared_params
from vae_eval._on_disk import Data
from vae_eval.pl import _style
from vae_eval.results import Result
from vae_eval.results.scores import SCIB, SCIB_BATCH, SCIB_BIO, SCIB_BIO_WEIGHT

_AGGREGATES = ("batch_correction", "bio_conservation", "total")
_BAR = 1.45  # the width of an aggregate's column; a metric's is 1
_GAP = 0.35
_INCHES = 0.76, 0.46  # of a metric's cell
_HEADER = 1.9  # rows
_SMALLEST_SPREAD = 0.02  # so that colours do not magnify the third decimal


@shared_params
def scib(adata: Data, key: str | None = None, *, min_max_scale: bool = False, ax: Axes | None = None) -> Axes:
    """Draw the scIB table: a row for each candidate, the highest total first, with a disc for each metric.

    A disc's colour places the value within its column, from purple to green. The aggregates are bars from 0 to 1.
    The result is that of :func:`vae_eval.tl.scib`, or of :func:`vae_eval.tl.compare` with `suite="scib"`.

    Parameters
    ----------
    {stored}
    min_max_scale
        Scale each metric from 0 for the worst row to 1 for the best before the aggregates are taken, as the scIB
        paper does. The order then depends on which rows there are.
    ax
        Where to draw.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> result = ve.tl.compare(adata, {{"CVAE": model}}, batch_key="batch", suite="scib")
    >>> ve.pl.scib(adata).figure.savefig("scib.pdf")
    """
    result = get.find(adata, key, lambda r: r.tool == "scib" or "scib" in r.tables, "ve.tl.scib")
    table = _scaled(_table(result)) if min_max_scale else _table(result)
    table = table.sort_values("total", ascending=False, kind="stable")
    names = [_style.short(name) for name in table.index]
    groups = {"Bio conservation": list(SCIB_BIO), "Batch correction": list(SCIB_BATCH), "Aggregates": _AGGREGATES}
    width = len(SCIB_BIO) + len(SCIB_BATCH) + _BAR * len(_AGGREGATES) + 2 * _GAP
    size = (_INCHES[0] * width + 0.09 * max(map(len, names)) + 0.4, _INCHES[1] * (len(table) + _HEADER) + 0.2)
    ax = _style.panel(ax, size)
    left = 0.0
    for heading, scores in groups.items():
        start = left
        for score in scores:
            draw, step = (_bars, _BAR) if score in _AGGREGATES else (_discs, 1.0)
            draw(ax, table[score].to_numpy(), left)
            title = "\n".join(SCIB[score].title.removesuffix(" acceptance rate").split())
            ax.text(left + step / 2, -0.6, title, ha="center", va="bottom", fontsize=8)
            left += step
        ax.text((start + left) / 2, -1.6, heading, ha="center", va="bottom", fontsize=10, fontweight="bold")
        ax.hlines(-1.5, start + 0.1, left - 0.1, color="black", linewidth=0.8)
        left += _GAP
    ax.hlines(np.arange(1, len(table)) - 0.5, 0, width, color=_style.REFERENCE, linewidth=0.4, linestyle=":")
    ax.hlines([-0.5, len(table) - 0.5], 0, width, color="black", linewidth=0.8)
    ax.set(xlim=(0, width), ylim=(len(table) - 0.45, -0.2 - _HEADER), xticks=[])
    ax.set_yticks(range(len(table)), names, fontweight="bold")
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    return ax


def _table(result: Result) -> pd.DataFrame:
    if "scib" in result.tables:
        return result.tables["scib"]
    return result.scores[list(SCIB)].to_frame(result.params.get("use_rep") or "latent").T


def _scaled(table: pd.DataFrame) -> pd.DataFrame:
    if len(table) < 2:
        raise ValueError("min_max_scale needs two rows or more. Pass a list of keys to ve.tl.scib.")
    spread = table.max() - table.min()
    table = (table - table.min()) / spread.where(spread > 0, 1)
    bio, batch = (table[list(scores)].mean(axis=1, skipna=False) for scores in (SCIB_BIO, SCIB_BATCH))
    total = SCIB_BIO_WEIGHT * bio + (1 - SCIB_BIO_WEIGHT) * batch
    return table.assign(bio_conservation=bio, batch_correction=batch, total=total)


def _discs(ax: Axes, values: np.ndarray, left: float) -> None:
    defined = values[~np.isnan(values)]
    centre, spread = (np.median(defined), max(defined.std(), _SMALLEST_SPREAD)) if len(defined) else (0, 1)
    for row, value in enumerate(values):
        fill, ink = _colours(mpl.colormaps["PRGn"], 0.5 + (value - centre) / (5 * spread))
        disc = {"boxstyle": "circle,pad=0.3", "facecolor": fill, "edgecolor": "none"}
        ax.text(left + 0.5, row, _text(value), ha="center", va="center", fontsize=8, color=ink, bbox=disc)


def _bars(ax: Axes, values: np.ndarray, left: float) -> None:
    for row, value in enumerate(values):
        length = 0.9 * _BAR * np.clip(np.nan_to_num(value), 0, 1)
        ax.barh(row, length, 0.7, left + 0.05, color=_colours(mpl.colormaps["YlGnBu"], value)[0])
        inside = value > 0.6
        place = left + (0.12 if inside else 0.12 + length)
        ax.text(place, row, _text(value), va="center", fontsize=8, color="white" if inside else "black")


def _colours(palette: Colormap, position: float) -> tuple[tuple[float, ...], str]:
    """Return a fill, which is clear for NaN, and a colour of text that can be read on it."""
    fill = palette(position)
    return fill, "white" if fill[3] and np.dot(fill[:3], (0.3, 0.59, 0.11)) < 0.5 else "black"


def _text(value: float) -> str:
    return "n/a" if np.isnan(value) else f"{value:z.2f}"
