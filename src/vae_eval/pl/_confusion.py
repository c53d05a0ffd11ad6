"""Draw a confusion matrix."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from vae_eval.pl._style import short

MOST_ANNOTATED = 16
_MOST_OTHERS = 10


def draw(ax: Axes, counts: pd.DataFrame, labels: pd.Index) -> None:
    """Draw the rows of `labels`. The columns are those labels, the others most often predicted, and all the rest."""
    rows = counts.loc[labels].div(counts.loc[labels].sum(axis=1), axis=0)
    others = rows.drop(columns=labels).max()
    named = [*labels, *others[others > 0].nlargest(_MOST_OTHERS).index]
    rest = rows.drop(columns=named).sum(axis=1).rename("(any other)")
    shares = pd.concat([rows[named], rest], axis=1) if rest.any() else rows[named]
    image = ax.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    ax.figure.colorbar(image, ax=ax, label="Share of the true label's cells", format=PercentFormatter(1), aspect=30)
    if len(labels) <= MOST_ANNOTATED:
        for row, column in np.argwhere(shares >= 0.005):
            share = shares.iloc[row, column]
            colour = "white" if share > 0.55 else "black"
            ax.text(column, row, f"{100 * share:.0f}", ha="center", va="center", fontsize=7, color=colour)
    ax.set_xticks(range(shares.shape[1]), map(short, shares.columns), rotation=90, fontsize=7)
    ax.set_yticks(range(len(labels)), map(short, labels), fontsize=8)
