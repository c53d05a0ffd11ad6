"""Reproduce the raw-data row of the CoMP authors' table for UCI Adult (Foster et al. 2021).

python -m benchmarks.adult
"""

import anndata as ad
import pandas as pd

import vae_eval as ve
from benchmarks import real_data

PUBLISHED = {"accuracy for sex": 0.796, "accuracy for income": 0.849, "silhouette of males": 0.067, "kBET": 0.786}
TOLERANCES = (0.01, 0.01, 0.01, 0.03)

_RARE_COUNTRIES = [f"native_country={name}" for name in ("Holand-Netherlands", "Vietnam", "Yugoslavia")]


def preprocess(adata):
    """Prepare the table as the authors did. Their sampling weight `fnlwgt` is not in this copy of it."""
    table = adata.to_df()
    complete = table.filter(like="=unknown").sum(axis=1) == 0
    table = table.loc[complete, (adata.var["source_column"] != "education").to_numpy()].copy()
    table["relationship=Husband"] += table.pop("relationship=Wife")
    table = table.drop(columns=_RARE_COUNTRIES).loc[:, lambda kept: kept.std() > 0]
    return ad.AnnData((table - table.mean()) / table.std(), obs=adata.obs[complete].copy())


def raw_data_row(adata):
    """Return our figures beside the published ones."""
    adata = preprocess(adata)
    mixing = ve.tl.mixing(adata, use_rep="X", batch_key="sex")
    found = [ve.tl.probe(adata, use_rep="X", label_key=key).scores["accuracy"] for key in ("sex", "income")]
    found += [mixing.per_batch.loc["Male", "local_silhouette"], mixing.scores["kbet_rejection"]]
    return pd.DataFrame({"published": PUBLISHED.values(), "found": found, "tolerance": TOLERANCES}, list(PUBLISHED))


if __name__ == "__main__":
    row = raw_data_row(real_data.read("adult_income"))
    print(row.assign(within=(row["found"] - row["published"]).abs() <= row["tolerance"]).round(3))
