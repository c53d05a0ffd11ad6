"""`pl.perturbations`."""

import numpy as np
from matplotlib.axes import Axes

from vae_eval._docs import shared_params
from vae_eval._on_disk import Data
from vae_eval.data.names import unknown_key
from vae_eval.pl import _conditions
from vae_eval.pl._style import BASELINE, MODEL, REFERENCE, axis_label, crowding, panel
from vae_eval.results.scores import RESPONSE, Score

_SCORES = RESPONSE | {"error": Score("error", "Squared error, net of sampling noise", "lower")}
_MOST_NAMED, _MOST_JOINED = 60, 200
_LOWEST_R2 = -1.0
_SQUARED = ("error", "weighted_mse")


@shared_params
@_conditions.with_example
def perturbations(adata: Data, key: str | None = None, *, score: str = "r2", ax: Axes | None = None) -> Axes:
    """Plot the model, the best baseline and the ceiling for each held-out condition with an effect.

    Parameters
    ----------
    {stored}
    score
        `"error"`, whose sums the verdict compares, or any score of single conditions, such as `"r2"`, `"pearson"` or
        `"energy_distance"`. The R² puts the model and the baseline in the same order as the error does. One below −1
        is drawn at the edge.
    ax
        Where to draw.

    Returns
    -------
    The Axes.

    Examples
    --------
    {example}
    >>> ax = ve.pl.perturbations(screen)
    """
    result = _conditions.find(adata, key, "per_gene")
    table, what = _conditions.shown(result)
    if score not in _SCORES or score not in table:
        raise unknown_key(score, "the scores of this result", [name for name in _SCORES if name in table])
    record = _SCORES[score]
    table = table.sort_values(score, ascending=record.better == "higher", na_position="first")
    named = len(table) <= _MOST_NAMED
    ax = panel(ax, (6.4, max(2.6, 1.7 + 0.18 * len(table)) if named else 6))
    baselines = table["baseline"].dropna().unique() if "baseline" in table else []
    series = {
        f"ceiling_{score}": ("perfect prediction", "|", "black"),
        f"control_{score}": ("copy of the controls", "+", REFERENCE),
        f"baseline_{score}": (
            f"baseline: {baselines[0]}".replace("_", " ") if len(baselines) == 1 else "best baseline",
            "x",
            BASELINE,
        ),
        score: ("model", "o", MODEL),
    }
    values = table[[column for column in series if column in table]].dropna(axis=1, how="all")
    clipped = score in ("r2", "weighted_r2") and bool((values < _LOWEST_R2).any(axis=None))
    values = values.clip(lower=_LOWEST_R2) if clipped else values
    rows = np.arange(len(table))
    if len(table) <= _MOST_JOINED:
        ax.hlines(rows, values.min(axis=1), values.max(axis=1), REFERENCE, linewidth=0.5, alpha=0.5, zorder=0)
    shrink = crowding(len(table), _MOST_NAMED)
    for column in values:
        label, marker, colour = series[column]
        width = 1.5 * shrink**0.5 * (column != score)
        ax.scatter(values[column], rows, 30 * shrink, colour, marker=marker, label=label, linewidths=width)
    if named:
        ax.set_yticks(rows, [_conditions.label(condition) for condition in table.index], fontsize=8)
    else:
        ax.set(yticks=[], ylabel=f"{len(table):,} {what}")
    units = {"energy_distance": "log expression, in PCs"} | dict.fromkeys(
        _SQUARED, f"squared Δ {_conditions.unit(result)}"
    )
    ax.set_xlabel(axis_label(record, "cut off at −1" if clipped else units.get(score, "")), fontsize=9)
    ax.set_ylim(-0.7, len(table) - 0.3)
    skill = result.estimates["skill"]
    interval = "" if np.isnan(skill.low) else f" (95% interval {skill.low:z.2f} to {skill.high:z.2f})"
    title = what.capitalize() + ("" if np.isnan(skill.value) else f": skill {skill.value:z.2f}{interval}")
    if result.params.get("n_copied"):
        title = f"{what.capitalize()}: the predictions copy the held-out cells"
    ax.set_title(title, fontsize="medium", pad=20)
    if len(values.columns):
        handles, labels = ax.get_legend_handles_labels()
        spacing = {"handletextpad": 0.1, "columnspacing": 0.8, "markerscale": shrink**-0.5}
        ax.legend(handles[::-1], labels[::-1], loc=(0, 1), ncols=4, fontsize=8, frameon=False, **spacing)
    return ax
