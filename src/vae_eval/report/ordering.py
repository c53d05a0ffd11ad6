"""Put the rows of a table in the order in which they need attention."""

import numpy as np
import pandas as pd

# A table is sorted by the first of these columns that it has: by the lowest value (1), or by the highest (-1).
_WORST = {
    "misfit": -1,
    "f1": 1,
    "within_label_mixing": 1,
    "kbet_rejection": -1,
    "decoder_advantage": 1,
    "latent_advantage": 1,
    "false_chance": -1,
    "lfc_pearson": 1,
    "foscttm": -1,
    "r2": 1,
    "pearson": 1,
    "pds_cosine": 1,
    "interaction_pearson": 1,
    "kbet_per_label": 1,
    "silhouette_label": 1,
}
_RANKED_ALREADY = ("table", "baselines", "differences", "vcc")


def worst_first(name: str, table: pd.DataFrame) -> tuple[pd.DataFrame, str]:
    """Sort a table, and say by what. Rows that decide a verdict come before the others, and missing values last."""
    if table.columns.name is not None or name in _RANKED_ALREADY or len(table) < 2:
        return table, ""
    goodness, words = _goodness(table)
    if goodness is None:
        return table, ""
    aside = ~table["decides"] if "decides" in table else table["baseline"].isna() if "top_de" in table else False
    return table.iloc[np.lexsort((goodness, np.broadcast_to(aside, len(table))))], f"worst first, by {words}"


def _goodness(table: pd.DataFrame) -> tuple[pd.Series | None, str]:
    if "true" in table and "predicted" in table:
        return -(table["predicted"] - table["true"]).abs(), "the error of the shift"
    if "generated_share" in table:
        return table["generated_share"] / table["real_share"], "generated over real share"
    for source in ("generated", "reconstructed"):
        if f"{source}_mean" in table:
            spread = np.sqrt(table["real_variance"] + table[f"{source}_variance"])
            return -(table[f"{source}_mean"] - table["real_mean"]).abs() / spread, "the error of the mean, in SDs"
    column = next((column for column in _WORST if column in table and table[column].notna().any()), None)
    return (None, "") if column is None else (_WORST[column] * table[column], column)
