"""The checks, thresholds and red flags: scores in, verdict out."""

import pandas as pd

from vae_eval.protocol.rules import RULES

__all__ = ["thresholds"]


def thresholds() -> pd.DataFrame:
    """Return the table of checks, with each default threshold and the reason for it.

    The index holds the names that `thresholds=` takes.

    Examples
    --------
    >>> ve.protocol.thresholds().loc["generalisation"]
    """
    return pd.DataFrame([vars(rule) for rule in RULES.values()]).set_index("name")
