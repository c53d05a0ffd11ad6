"""Measure how often the intervals of a sampled `tl.align` cover the exact scores.

python -m benchmarks.alignment_coverage [--pairs 10000] [--sample 1000] [--seeds 200]
"""

import argparse
import warnings

import anndata as ad
import mudata
import numpy as np
import pandas as pd

import vae_eval as ve

# Without a sample these are estimates too, from 3,000 cells.
NEVER_EXACT = ["cca_label_transfer_accuracy", "cca_worst_direction_macro_f1", "label_transfer_gain"]


def uneven_types(n):
    """Make two noisy views of 12 overlapping types, each 0.6 times as common as the last."""
    rng, shares = np.random.default_rng(0), 0.6 ** np.arange(12)
    types = rng.choice(12, n, p=shares / shares.sum())
    cells = rng.normal(0, 1.2, (12, 10))[types] + rng.normal(size=(n, 10))
    obs = pd.DataFrame({"cell_type": pd.Categorical(types.astype(str))}, [f"cell{i}" for i in range(n)])
    views = {name: (cells + rng.normal(0, 0.7, cells.shape)).astype(np.float32) for name in ("rna", "atac")}
    with warnings.catch_warnings(action="ignore"):
        return mudata.MuData({name: ad.AnnData(z, obs.copy(), obsm={"X_z": z}) for name, z in views.items()})


def coverage(mdata, sample_size, n_seeds):
    """Tabulate each exact score, the mean of its estimates, and the share of intervals that hold it."""

    def intervals(**options):
        return ve.tl.align(mdata, use_rep="X_z", label_key="cell_type", **options).intervals

    exact = intervals(sample_size="all").dropna().drop(NEVER_EXACT)["value"]
    runs = [intervals(sample_size=sample_size, rng=seed).loc[exact.index] for seed in range(n_seeds)]
    covered = sum(exact.between(run["low"], run["high"]) / n_seeds for run in runs)
    return pd.DataFrame({"exact": exact, "mean": sum(run["value"] for run in runs) / n_seeds, "covered": covered})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=10_000)
    parser.add_argument("--sample", type=int, default=1_000)
    parser.add_argument("--seeds", type=int, default=200)
    args = parser.parse_args()
    ve.settings.progress = False
    print(coverage(uneven_types(args.pairs), args.sample, args.seeds).round(4).to_string())
