"""Count how often the intervals of a sampled `tl.scib` hold the exact scores, and show the sample's bias.

    python -m benchmarks.scib_coverage

The samples are small, so that on these moderate data they leave out as much as the default does on an atlas. The
real latents are principal components. k-means is not sampled but follows the seed, so the exact aggregates take
each run's own.
"""

import argparse
import warnings

import numpy as np
import pandas as pd

import vae_eval as ve
from benchmarks import adult, real_data
from benchmarks.scib import latent
from benchmarks.scib_agreement import prepared
from vae_eval.metrics.integration.scib import BATCH, BIO

SHOWN = ["isolated_labels", "silhouette_label", "clisi", "ilisi", "kbet_per_label", "graph_connectivity"]


def census():
    """Lay out the Adult table with income as the label and sex as the batch."""
    adata = adult.preprocess(real_data.read("adult_income"))
    values = np.asarray(adata.X, np.float64)
    adata.obsm["before"] = np.float32(values @ np.linalg.eigh(values.T @ values)[1][:, ::-1])
    adata.obsm["latent"] = adata.obsm["before"][:, 3:18].copy()
    adata.obs["label"], adata.obs["batch"] = adata.obs["income"], adata.obs["sex"]
    return adata


CASES = {
    "12 types, 30 dimensions": (lambda: latent(20_000), 1_000),
    "5 types, 10 dimensions": (lambda: latent(20_000, 10, 5, 2), 1_000),
    "40 overlapping types, 20 batches": (lambda: latent(20_000, 50, 40, 20, 0.5), 1_000),
    "pbmc_3studies": (lambda: prepared(real_data.read("pbmc_3studies"), None, "batch", "cell_type"), 500),
    "adult_income": (census, 1_000),
}


def scib(adata, **options):
    """Return our scores with their intervals."""
    keys = {"batch_key": "batch", "label_key": "label", "unintegrated_rep": "before"}
    return ve.tl.scib(adata, use_rep="latent", **keys, **options).intervals


def measure(adata, size, n_seeds):
    """Return each score's coverage, mean error and mean width."""
    exact, runs = scib(adata, sample_size="all")["value"].copy(), []
    for seed in range(n_seeds):
        found = scib(adata, sample_size=size, rng=seed)
        exact.update(found["value"].filter(like="kmeans"))
        bio, batch = exact[list(BIO)].mean(), exact[list(BATCH)].mean()
        truth = pd.Series({**exact[SHOWN], "bio_conservation": bio, "batch_correction": batch})
        truth["total"] = 0.6 * bio + 0.4 * batch
        value, low, high = found.loc[truth.index].to_numpy().T
        covered = (low - 1e-7 <= truth) & (truth <= high + 1e-7)
        runs.append(pd.DataFrame({"exact": truth, "coverage": covered, "error": value - truth, "width": high - low}))
    return pd.concat(runs).groupby(level=0, sort=False).mean()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--seeds", type=int, default=20)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    ve.settings.progress = False
    tables = {name: measure(CASES[name][0](), CASES[name][1], arguments.seeds) for name in arguments.cases}
    for name, table in {**tables, "all": sum(tables.values()) / len(tables)}.items():
        print(name, table.round(4).to_string(), sep="\n", end="\n\n")
