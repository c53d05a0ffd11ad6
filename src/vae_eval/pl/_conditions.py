"""What the plots of perturbation responses share."""

from typing import Any

import pandas as pd

from vae_eval import get
from vae_eval.pl._style import short
from vae_eval.results import Result


def find(adata: Any, key: str | None, table: str, needs: str = "") -> Result:
    """Return the perturbation result that has this table."""
    return get.find(
        adata,
        key,
        lambda found: found.tool == "perturb_response" and table in found.tables,
        f"ve.tl.perturb_response{needs}",
    )


def label(condition: Any) -> str:
    """Name a perturbation, or a (perturbation, group) pair, briefly."""
    return short(" in ".join(condition) if isinstance(condition, tuple) else str(condition))


def shown(result: Result) -> tuple[pd.DataFrame, str]:
    """Return the conditions that decide, or failing that all scored ones, and what to call them."""
    table = result.tables["per_perturbation"]
    if table["decides"].any():
        return table[table["decides"]], "held-out conditions"
    return table[table["r2"].notna()], "conditions that decide nothing"
