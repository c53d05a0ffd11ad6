"""`pl.perturbations`."""

import numpy as np
from matplotlib.axes import Axes

from vae_eval._docs import doc_params
from vae_eval._on_disk import Data
from vae_eval.data.names import unknown_key
from vae_eval.pl import _conditions
from vae_eval.pl._style import BASELINE, MODEL, REFERENCE, crowding, panel
from vae_eval.results.display import number
from vae_eval.results.scores import RESPONSE

_AXES = {name: score.title for name, score in RESPONSE.items()} | {"error": "Squared error, less the baseline's noise"}
_MOST_NAMED, _MOST_JOINED = 60, 200
_LOWEST_R2 = -1.0


@doc_params(stored=_conditions.STORED, example=_conditions.EXAMPLE)
def perturbations(adata: Data, key: str | None = None, *, score: str = "r2", ax: Axes | None = None) -> Axes:
    """Plot the model, the best baseline and the ceiling for each held-out condition with an effect.

    Parameters
    ----------
    {stored}
    score
        `"r2"`, `"pearson"`, `"top_de_overlap"`, `"top_de_jaccard"`, `"discrimination"` or `"error"`.
        An R² below −1 is drawn at the edge.
    ax
        Where to draw.

    Returns
    -------
    The Axes.

    Examples
    --------
    {example}
    >>> ax = ve.pl.perturbations(adata)
    """
    result = _conditions.find(adata, key, "per_gene")
    table, what = _conditions.shown(result)
    if score not in _AXES or score not in table:
        raise unknown_key(score, "the scores of this result", [name for name in _AXES if name in table])
    table = table.sort_values(score, ascending=score != "error", na_position="first")
    named = len(table) <= _MOST_NAMED
    ax = panel(ax, (6, max(2.4, 1.6 + 0.17 * len(table)) if named else 6))
    baselines = ", ".join(table["baseline"].dropna().unique()).replace("_", " ") if "baseline" in table else ""
    series = {
        f"ceiling_{score}": ("ceiling", "|", "black"),
        f"baseline_{score}": (f"best baseline ({baselines})", "x", BASELINE),
        score: ("model", "o", MODEL),
    }
    values = table[[column for column in series if column in table]].dropna(axis=1, how="all")
    clipped = score == "r2" and bool((values < _LOWEST_R2).any(axis=None))
    values = values.clip(lower=_LOWEST_R2)
    rows = np.arange(len(table))
    if len(table) <= _MOST_JOINED:
        ax.hlines(rows, values.min(axis=1), values.max(axis=1), REFERENCE, linewidth=0.5, alpha=0.5, zorder=0)
    shrink = crowding(len(table), _MOST_NAMED)
    for column in values:
        label, marker, colour = series[column]
        width = 1.5 * shrink**0.5 * (column != score)
        ax.scatter(values[column], rows, 26 * shrink, colour, marker=marker, label=label, linewidths=width)
    if named:
        ax.set_yticks(rows, [_conditions.label(condition) for condition in table.index], fontsize="x-small")
    else:
        ax.set(yticks=[], ylabel=f"{len(table):,} {what}")
    ax.set(xlabel=_AXES[score] + " (cut off at −1)" * clipped, ylim=(-1, len(table)))
    skill = result.estimates["skill"]
    interval = "" if np.isnan(skill.low) else f" ({number(skill.low)} to {number(skill.high)})"
    title = what.capitalize() + ("" if np.isnan(skill.value) else f": skill {number(skill.value)}{interval}")
    ax.set_title(title, fontsize="medium", pad=20)
    if len(values.columns):
        ax.legend(loc=(0, 1), ncols=3, fontsize="x-small", frameon=False, handletextpad=0.1, markerscale=shrink**-0.5)
    return ax
