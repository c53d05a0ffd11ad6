"""`pl.interactions`."""

import numpy as np
from matplotlib.axes import Axes

from vae_eval._docs import shared_params
from vae_eval._on_disk import Data
from vae_eval.pl import _conditions
from vae_eval.pl._style import BAD, GOOD, REFERENCE, crowding, panel
from vae_eval.results.display import number

_MARKS = {"synergy": (GOOD, "^"), "additive": (REFERENCE, "o"), "suppression": (BAD, "v")}


@shared_params
@_conditions.with_example
def interactions(adata: Data, key: str | None = None, *, n_names: int = 4, ax: Axes | None = None) -> Axes:
    """Plot each held-out double's predicted against its true gain on the sum of its singles.

    A gain of 1 is additive. A model that only adds, or only shrinks the sum, gives a level row of points.

    Parameters
    ----------
    {stored}
    n_names
        How many of the doubles with the most extreme true gain to name.
    ax
        Where to draw.

    Returns
    -------
    The Axes.

    Examples
    --------
    {example}
    >>> ax = ve.pl.interactions(screen)
    """
    result = _conditions.find(adata, key, "interactions", " on held-out doubles whose singles were trained on")
    table = result.tables["interactions"].dropna(subset="true_gain")
    ax = panel(ax, (5.2, 4.4))
    shrink = crowding(len(table), 100)
    for kind, (colour, marker) in _MARKS.items():
        pairs = table[table["kind"] == kind]
        recovery = "" if kind == "additive" else f", AUROC {number(result.scores[f'{kind}_auroc'])}"
        name = f"{kind} ({len(pairs):,}{recovery})"
        ax.scatter("true_gain", "predicted_gain", 28 * shrink, colour, data=pairs, marker=marker, lw=0, label=name)
    gains = np.append(table[["true_gain", "predicted_gain"]].to_numpy(), [0.8, 1.2])
    _conditions.diagonal(ax, gains.min(), gains.max())
    for line in (ax.axhline, ax.axvline):
        line(1, color=REFERENCE, linewidth=0.5, linestyle=":", zorder=0)
    ranked = table.sort_values("true_gain")
    lowest = ranked.head(n_names // 2)
    for pairs, side in ((lowest, 1), (ranked.iloc[len(lowest) :].tail(n_names - n_names // 2), -1)):
        for place, pair in enumerate(pairs.sort_values("predicted_gain").itertuples()):
            ax.annotate(
                _conditions.label(pair.Index),
                (pair.true_gain, pair.predicted_gain),
                (4 * side, 22 + 12 * place),
                textcoords="offset points",
                ha="left" if side > 0 else "right",
                fontsize="x-small",
                bbox={"facecolor": "white", "alpha": 0.8, "linewidth": 0, "pad": 0.5},
                arrowprops=_conditions.LEADER,
            )
    ax.set(xlabel="true gain on the sum of the singles", ylabel="predicted gain")
    ax.set_title(f"Interaction skill {number(result.scores['interaction_skill'])}", fontsize="medium")
    ax.legend(fontsize="x-small", frameon=False, handletextpad=0.1, markerscale=shrink**-0.5)
    return ax
