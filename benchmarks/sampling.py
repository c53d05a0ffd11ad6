"""Sampled scores against those of all cells, on an atlas with rare types and a small batch that lies apart.

Run as `python -m benchmarks.sampling --cells 1000000 --seeds 20`.
"""

import argparse
import dataclasses

import anndata as ad
import numpy as np
import pandas as pd

import vae_eval as ve
from vae_eval.evaluate.integration.mixing import capped_mixing
from vae_eval.evaluate.labels.probe import probe
from vae_eval.evaluate.setup.arguments import resolve
from vae_eval.evaluate.setup.presets import PRESETS

DEFAULT = PRESETS["default"]
SCORES = [
    "accuracy", "macro_f1", "label_conservation", "within_label_mixing", "least_mixed_batch", "mean_kbet_rejection",
    "kbet_rejection", "ilisi",
]  # fmt: skip


def atlas(n_cells, n_types=12, rarest=0.0005, seed=0):
    """Place types of falling size in 10 dimensions. The rare ones overlap others, and batch "small" lies apart."""
    rng = np.random.default_rng(seed)
    shares = np.geomspace(0.45, rarest, n_types)
    types = rng.choice(n_types, n_cells, p=shares / shares.sum())
    batches = rng.choice(4, n_cells, p=[0.4, 0.35, 0.25 - 3 * rarest, 3 * rarest])
    offsets = rng.normal(size=(4, 10)) * np.array([[0.15], [0.15], [0.15], [2]])
    points = rng.normal(size=(n_types, 10))[types] * 1.3 + offsets[batches] + rng.normal(size=(n_cells, 10))
    obs = pd.DataFrame(
        {"cell_type": pd.Categorical.from_codes(types, [f"type {i}" for i in range(n_types)])}
        | {"batch": pd.Categorical.from_codes(batches, ["a", "b", "c", "small"])},
        [f"cell {i}" for i in range(n_cells)],
    )
    return ad.AnnData(obs=obs, obsm={"latent": points.astype(np.float32)})


def capped(adata, cap, neighbour_cap, seed, *, stratify=True):
    """Return Gate 2's estimates under these caps, from a stratified or a uniform sample."""
    preset = dataclasses.replace(DEFAULT, embedding_cells=cap, neighbour_cells=neighbour_cap)
    keys = {"label_key": "cell_type", "batch_key": "batch"}
    if not stratify:  # a uniform sample is the cells that a call without labels or batches embeds
        sample = resolve(adata, rng=seed, preset=preset).cells
        adata = adata[np.sort(sample)]
    setup = resolve(adata, use_rep="latent", rng=seed, preset=preset, **keys)
    return capped_mixing(setup).estimates | probe(setup).estimates


def summary(runs, exact):
    """Give each score's mean over the runs, and how often its interval holds the exact value."""
    return {
        name: f"{np.mean([run[name].value for run in runs]):.3f} "
        f"({sum(run[name].low <= exact[name].value <= run[name].high for run in runs)}/{len(runs)})"
        for name in SCORES
        if name in runs[0]
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", type=int, default=1_000_000)
    parser.add_argument("--caps", type=int, nargs=2, default=[DEFAULT.embedding_cells, DEFAULT.neighbour_cells])
    parser.add_argument("--seeds", type=int, default=20)
    arguments = parser.parse_args()
    ve.settings.progress = False
    adata, seeds = atlas(arguments.cells), range(arguments.seeds)
    exact = capped(adata, arguments.cells, arguments.cells, 0)
    runs = {
        "default preset": [capped(adata, *arguments.caps, seed) for seed in seeds],
        "uniform sample": [capped(adata, arguments.caps[0], arguments.caps[0], seed, stratify=False) for seed in seeds],
        "sample against all": [
            ve.tl.mixing(adata, use_rep="latent", sample_size=20_000, rng=seed).estimates for seed in seeds
        ],
    }
    table = {"all cells": {name: f"{exact[name].value:.3f}" for name in SCORES}}
    print(pd.DataFrame(table | {way: summary(found, exact) for way, found in runs.items()}).fillna("").to_markdown())
