"""`pl.mean_variance`."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from vae_eval import get
from vae_eval.data.names import lookup
from vae_eval.pl import _style

_TREND_BINS = 20
_ROOMY = 2000


def mean_variance(adata: Any, key: str | None = None, *, modality: str | None = None) -> Figure:
    """Draw real against generated cells, gene by gene: means, variances, and the mean–variance trend.

    Parameters
    ----------
    adata
        The data on which :func:`vae_eval.tl.gates` or :func:`vae_eval.tl.intrinsic` was run.
    key
        The stored result. By default the latest with generated cells.
    modality
        For a model of several modalities, the one to draw. By default the first.

    Examples
    --------
    >>> ve.pl.mean_variance(adata).savefig("mean_variance.pdf")
    """
    result = get.find(
        adata,
        key,
        lambda found: (
            found.tool == "intrinsic" and any("per_gene" in part.tables for part in (found, *found.parts.values()))
        ),
        "ve.tl.intrinsic or ve.tl.gates with held-out cells",
    )
    parts = {name: part for name, part in result.parts.items() if "per_gene" in part.tables}
    result = next(iter(parts.values()), result) if modality is None else lookup(parts, modality, "the modalities")
    genes = result.per_gene
    made = "generated" if "generated_mean" in genes else "reconstructed"
    logarithmic = bool((genes[["real_mean", f"{made}_mean"]] >= 0).all(axis=None))
    if logarithmic:
        genes = genes[(genes[["real_variance", f"{made}_variance"]] > 0).all(axis=1)]
    figure, (*agreements, trend) = _style.panels(1, 3, (10, 3.4))
    for ax, what in zip(agreements, ("mean", "variance"), strict=True):
        real, other = genes[f"real_{what}"], genes[f"{made}_{what}"]
        ends = [min(real.min(), other.min()), max(real.max(), other.max())]
        ax.scatter(
            real,
            other,
            s=7 * _style.crowding(len(genes), _ROOMY),
            color=_style.MODEL,
            alpha=0.5,
            linewidths=0,
            rasterized=True,
        )
        ax.plot(ends, ends, color=_style.REFERENCE, linewidth=1)
        prefix = "" if made == "generated" else "reconstructed_"
        correlation, floor = (result.scores[f"{start}{what}_r"] for start in (prefix, "floor_"))
        ax.text(0.04, 0.97, f"r = {correlation:.3f}\nreal against real: {floor:.3f}", transform=ax.transAxes, va="top")
        ax.set(
            title=f"{what.capitalize()} of each gene", xlabel="Real held-out cells", ylabel=f"{made.capitalize()} cells"
        )
    _trend(trend, genes, "real", "black", "-")
    _trend(trend, genes, made, _style.MODEL, "--")
    trend.set(title="Mean–variance trend", xlabel="Mean", ylabel="Variance")
    trend.legend(frameon=False, loc="upper left")
    if logarithmic:
        for ax in figure.axes:
            ax.set(xscale="log", yscale="log")
    return figure


def _trend(ax: Axes, genes: pd.DataFrame, source: str, colour: str, dashes: str) -> None:
    points = genes[[f"{source}_mean", f"{source}_variance"]].sort_values(f"{source}_mean").to_numpy()
    medians = np.array([np.median(part, axis=0) for part in np.array_split(points, min(_TREND_BINS, len(points)))])
    shrink = _style.crowding(len(points), _ROOMY)
    ax.scatter(
        points[:, 0], points[:, 1], s=5 * shrink, color=colour, alpha=0.18 * shrink, linewidths=0, rasterized=True
    )
    ax.plot(*medians.T, dashes, color=colour, label=source)
