"""The part of a confusion matrix that a plot has room for."""

import pandas as pd

_MOST_OTHERS = 10


def shares(counts: pd.DataFrame, labels: pd.Index) -> pd.DataFrame:
    """Divide these labels' cells among themselves, the other labels that take most of them, and all the rest."""
    rows = counts.loc[labels].div(counts.loc[labels].sum(axis=1), axis=0)
    taken = rows.drop(columns=labels).max()
    named = [*labels, *taken[taken > 0].nlargest(_MOST_OTHERS).index]
    rest = rows.drop(columns=named).sum(axis=1).rename("(any other)")
    return pd.concat([rows[named], rest], axis=1) if rest.any() else rows[named]
