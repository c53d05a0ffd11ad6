"""How often the paired intervals of the probe and the clustering cover a true difference of zero.

    python -m benchmarks.probe_coverage [data sets per row]

Two embeddings are equally good by construction: they share their class centres and a part of their noise.
"""

import sys

import anndata as ad
import numpy as np
import pandas as pd

import vae_eval as ve

EVEN, UNEVEN = np.full(6, 1 / 6), np.array([0.4, 0.25, 0.15, 0.1, 0.06, 0.025, 0.01, 0.005])
CASES = {
    "6 even classes, 600 cells, hard": (600, EVEN, 0.5),
    "6 even classes, 2,000 cells, easy": (2000, EVEN, 1.2),
    "8 classes down to 0.5%, 2,000 cells": (2000, UNEVEN, 1.0),
}


def twins(n_cells, shares, separation, rng):
    """Draw labelled cells with two exchangeable embeddings, `a` and `b`."""
    codes = rng.choice(len(shares), n_cells, p=shares)
    common = rng.normal(0, separation, (len(shares), 10))[codes] + rng.normal(0, 0.8, (n_cells, 10))
    obs = pd.DataFrame({"cell_type": [f"type {code}" for code in codes]}, np.arange(n_cells).astype(str))
    return ad.AnnData(obs=obs, obsm={key: common + rng.normal(0, 0.6, common.shape) for key in "ab"})


def main(n_sets=200):
    """Print the share of intervals that hold zero, which should be 0.95."""
    ve.settings.progress = False
    rng, rows = np.random.default_rng(0), {}
    for name, case in CASES.items():
        pairs = pd.concat(ve.tl.compare(twins(*case, rng), {"a": "a", "b": "b"}).pairs for _ in range(n_sets))
        rows[name] = ((pairs["low"] <= 0) & (pairs["high"] >= 0)).groupby(pairs["score"].to_numpy(), sort=False).mean()
    print(pd.DataFrame(rows).T.round(3).to_string())


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
