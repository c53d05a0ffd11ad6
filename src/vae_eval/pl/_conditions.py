"""What the plots of perturbation responses share."""

import pandas as pd
from matplotlib.axes import Axes

from vae_eval import get
from vae_eval._docs import doc_params
from vae_eval._on_disk import Data
from vae_eval.pl._style import REFERENCE, short
from vae_eval.results import Result

Condition = str | tuple[str, str]

_EXAMPLE = """
>>> ve.pp.hold_out_perturbations(screen, perturbation_key="perturbation", scheme="doubles")
>>> verdict = ve.tl.perturb_response(screen, perturbation_key="perturbation", predictions=screen.varm["shifts"].T)
"""
with_example = doc_params(example=_EXAMPLE, stored="{stored}")
UNITS = {"counts": "log1p counts per 10,000", "log": "mean log expression", "shifts": "units of the data"}
LEADER = {"arrowstyle": "-", "color": REFERENCE, "linewidth": 0.4}


def find(adata: Data, key: str | None, table: str, needs: str = "") -> Result:
    """Return the perturbation result that has this table."""
    made_by = f"ve.tl.perturb_response{needs}"
    return get.find(adata, key, lambda result: result.tool == "perturb_response" and table in result.tables, made_by)


def unit(result: Result) -> str:
    """Name what a shift is a difference of."""
    return UNITS[result.params.get("scale", "shifts" if result.params["values"] == "shifts" else "counts")]


def label(condition: object) -> str:
    """Name a perturbation, or a (perturbation, group) pair, briefly."""
    return short(" in ".join(condition) if isinstance(condition, tuple) else str(condition))


def shown(result: Result) -> tuple[pd.DataFrame, str]:
    """Return the conditions that decide, or failing that all scored ones, and what to call them."""
    table = result.tables["per_perturbation"]
    if table["decides"].any():
        return table[table["decides"]], "held-out conditions"
    return table[table["r2"].notna()], "conditions outside the verdict"


def diagonal(ax: Axes, low: float, high: float) -> None:
    """Give both axes this range and a margin, and draw the line of equality."""
    margin = 0.1 * ((high - low) or 1.0)
    limits = (low - margin, high + margin)
    ax.plot(limits, limits, "--", color=REFERENCE, linewidth=0.8, zorder=0)
    ax.set(xlim=limits, ylim=limits)
