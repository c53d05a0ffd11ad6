"""The checks, thresholds and red flags: scores in, verdict out."""

import pandas as pd

from vae_eval.protocol.rules import RULES

__all__ = ["thresholds"]


def thresholds() -> pd.DataFrame:
    """Return the table of checks, with each default threshold and the reason for it.

    Returns
    -------
    A row for each check, indexed by the names that `thresholds=` takes.

    Examples
    --------
    >>> reason = ve.protocol.thresholds().loc["generalisation", "why"]
    """
    return pd.DataFrame([vars(rule) for rule in RULES.values()]).set_index("name")
