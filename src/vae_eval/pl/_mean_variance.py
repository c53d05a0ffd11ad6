"""`pl.mean_variance`."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from vae_eval import get
from vae_eval._docs import shared_params
from vae_eval._on_disk import Data
from vae_eval.data.names import lookup
from vae_eval.pl import _style
from vae_eval.results import Result
from vae_eval.results.display import number

_TREND_BINS = 12
_UNITS = {
    "counts": ("counts per cell", "counts²"),
    "binary": ("share of cells", "of 0 or 1"),
    "continuous": ("units of the data", "units of the data²"),
}
_CROWDED_FROM = 2000


@shared_params
def mean_variance(adata: Data, key: str | None = None, *, modality: str | None = None) -> Figure:
    """Draw real against generated cells, gene by gene: means, variances, and the mean–variance trend.

    It needs a result of :func:`vae_eval.tl.intrinsic` or :func:`vae_eval.tl.gates`.

    Parameters
    ----------
    {stored}
    modality
        For a model of several modalities, the one to draw. By default the first.

    Returns
    -------
    The figure.

    Examples
    --------
    >>> result = ve.tl.intrinsic(adata, model)
    >>> ve.pl.mean_variance(adata).savefig("mean_variance.pdf")
    """
    result = get.find(adata, key, _has_genes, "ve.tl.intrinsic or ve.tl.gates with held-out cells")
    parts = {name: part for name, part in result.parts.items() if "per_gene" in part.tables}
    result = next(iter(parts.values()), result) if modality is None else lookup(parts, modality, "the modalities")
    genes = result.per_gene
    source, prefix = ("generated", "") if "generated_mean" in genes else ("reconstructed", "reconstructed_")
    logarithmic = bool((genes[["real_mean", f"{source}_mean"]] >= 0).all(axis=None))
    if logarithmic:
        genes = genes[(genes[["real_variance", f"{source}_variance"]] > 0).all(axis=1)]
    figure, (*scatters, trend) = _style.panels(1, 3, (10, 3.4))
    size = 7 * _style.crowding(len(genes), _CROWDED_FROM)
    units = dict(zip(("mean", "variance"), _UNITS[result.params.get("kind", "continuous")], strict=True))
    for ax, (moment, unit) in zip(scatters, units.items(), strict=True):
        x, y = genes[f"real_{moment}"], genes[f"{source}_{moment}"]
        ends = [min(x.min(), y.min()), max(x.max(), y.max())]
        ax.scatter(x, y, s=size, color=_style.MODEL, alpha=0.5, linewidths=0, rasterized=True)
        ax.plot(ends, ends, color=_style.REFERENCE, linewidth=1)
        r, floor = (result.scores[f"{start}{moment}_r"] for start in (prefix, "floor_"))
        ax.text(0.04, 0.97, f"r = {number(r)}\nreal vs real: {number(floor)}", transform=ax.transAxes, va="top")
        ax.set(title=f"Gene {moment}s", xlabel=f"Real, held out ({unit})", ylabel=f"{source.capitalize()} ({unit})")
    _trend(trend, genes, "real", "black", "-", logarithmic)
    _trend(trend, genes, source, _style.MODEL, "--", logarithmic)
    trend.set(title="Mean–variance trend", xlabel=f"Mean ({units['mean']})", ylabel=f"Variance ({units['variance']})")
    trend.legend(frameon=False, loc="upper left")
    if logarithmic:
        for ax in figure.axes:
            ax.set(xscale="log", yscale="log")
    return figure


def _has_genes(result: Result) -> bool:
    return result.tool == "intrinsic" and any("per_gene" in part.tables for part in (result, *result.parts.values()))


def _trend(ax: Axes, genes: pd.DataFrame, source: str, colour: str, linestyle: str, logarithmic: bool) -> None:
    """Join the medians of bins that are equally wide on the axis, so that the line reaches the few highest genes."""
    points = genes[[f"{source}_mean", f"{source}_variance"]].sort_values(f"{source}_mean").to_numpy()
    edges = (np.geomspace if logarithmic else np.linspace)(points[0, 0], points[-1, 0], _TREND_BINS + 1)
    bins = np.split(points, np.searchsorted(points[:, 0], edges[1:-1]))
    medians = np.array([np.median(part, axis=0) for part in bins if len(part)])
    shrink = _style.crowding(len(points), _CROWDED_FROM)
    ax.scatter(
        points[:, 0], points[:, 1], s=5 * shrink, color=colour, alpha=0.18 * shrink, linewidths=0, rasterized=True
    )
    ax.plot(*medians.T, linestyle, color=colour, label=source)
