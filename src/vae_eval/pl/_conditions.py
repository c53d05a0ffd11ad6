"""What the plots of perturbation responses share."""

import pandas as pd
from matplotlib.axes import Axes

from vae_eval import get
from vae_eval._on_disk import Data
from vae_eval.pl._style import REFERENCE, short
from vae_eval.results import Result

Condition = str | tuple[str, str]

STORED = """
adata
    The data that :func:`vae_eval.tl.perturb_response` or :func:`vae_eval.tl.gates` was run on.
key
    The stored result; by default the latest that has what is drawn.
"""
EXAMPLE = """
>>> adata = ve.datasets.simulate_screen(n_singles=12, n_doubles=40, n_genes=100, n_cells=30)
>>> ve.pp.hold_out_perturbations(adata, perturbation_key="perturbation", scheme="doubles")
>>> verdict = ve.tl.perturb_response(adata, perturbation_key="perturbation", predictions=adata.varm["shifts"].T)
"""
LEADER = {"arrowstyle": "-", "color": REFERENCE, "linewidth": 0.4}


def find(adata: Data, key: str | None, table: str, needs: str = "") -> Result:
    """Return the perturbation result that has this table."""
    made_by = f"ve.tl.perturb_response{needs}"
    return get.find(adata, key, lambda result: result.tool == "perturb_response" and table in result.tables, made_by)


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
