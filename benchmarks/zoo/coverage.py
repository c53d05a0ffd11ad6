"""How often Gate 1's 95% intervals cover the truth. Run as `python -m benchmarks.zoo.coverage`.

The model is fixed, and each repetition draws new cells. The truth of a score is its mean over all repetitions.
"""

import anndata as ad
import numpy as np
import pandas as pd
import torch
from torch.distributions import Normal, Poisson

import vae_eval as ve
from benchmarks.zoo.__main__ import count

SCORES = ["nll_test", "kl", "elbo", "iwae", "gain_test", "gain_kept", "dispersion", "frechet_position", "mmd", "recall"]
REPETITIONS, N_GENES = 400, 60


def main():
    """Print the share of intervals that hold the truth."""
    ve.settings.progress = False
    rng = np.random.default_rng(0)
    weights = rng.normal(0, 0.5, (3, N_GENES))
    loadings, readout = (torch.tensor(x, dtype=torch.float32) for x in (weights, np.linalg.pinv(weights)))
    model = ve.models.wrap(
        lambda x, _: Normal((x.log1p() - x.log1p().mean(1, keepdim=True)) @ readout * 1.2, 0.1),
        lambda z, _, library: Poisson((0.8 * z @ loadings).softmax(1) * library),
        var_names=[str(gene) for gene in range(N_GENES)],
    )
    found = []
    for seed in range(REPETITIONS):
        counts = rng.poisson(np.exp(1.5 + rng.normal(size=(1200, 3)) @ weights)).astype(np.float32)
        obs = pd.DataFrame({"split": ["train"] * 900 + ["test"] * 300}, [str(cell) for cell in range(1200)])
        found.append(
            ve.tl.intrinsic(ad.AnnData(counts, obs), model, n_importance_samples=5, rng=seed).intervals.loc[SCORES]
        )
    truth = sum(table["value"] for table in found) / REPETITIONS
    covered = sum(truth.between(table["low"], table["high"]).astype(int) for table in found)
    print(covered.map(lambda hits: count(hits, REPETITIONS)).to_markdown())


if __name__ == "__main__":
    main()
