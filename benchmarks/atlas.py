"""`tl.gates` on a large file opened from disk, against scvi-tools computing the latent alone.

Run as `python -m benchmarks.atlas --cells 1000000`. The file is generated in a temporary folder.
"""

import argparse
import logging
import multiprocessing
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import anndata as ad
import h5py
import numpy as np
import pandas as pd
import scvi

import vae_eval as ve
from benchmarks.timing import best_of, peak_megabytes, report

BLOCK = 20_000


def write(folder, n_cells):
    """Train a model on one simulated block, and write that block followed by thinned copies of it."""
    warnings.simplefilter("ignore")
    first = ve.datasets.simulate_counts(BLOCK, 2000, n_types=20, n_batches=8, type_effect=0.8, depth=300)
    first.write_h5ad(folder / "atlas.h5ad")
    rng, n_blocks = np.random.default_rng(0), n_cells // BLOCK
    with h5py.File(folder / "atlas.h5ad", "r+") as file:
        del file["X"]
        first.X.indptr = first.X.indptr.astype(np.int64)
        ad.io.write_elem(file, "X", first.X)
        for _ in range(n_blocks - 1):
            thinned = first.X.copy()
            thinned.data = rng.binomial(thinned.data.astype(int), 0.9).astype(np.float32)
            thinned.eliminate_zeros()
            ad.io.sparse_dataset(file["X"]).append(thinned)
        obs = pd.concat([first.obs] * n_blocks)
        ad.io.write_elem(file, "obs", obs.set_axis([f"cell_{i}" for i in range(len(obs))]))
    scvi.model.SCVI.setup_anndata(first, batch_key="batch")
    model = scvi.model.SCVI(first)
    model.train(max_epochs=2, plan_kwargs={"n_epochs_kl_warmup": 1, "lr": 0.01}, enable_progress_bar=False)
    model.save(folder / "model", save_anndata=True)


def measure(folder):
    """Time both in this process, and read its peak memory before scvi-tools runs."""
    warnings.simplefilter("ignore")
    scvi.settings.verbosity, ve.settings.progress = logging.ERROR, False
    model, adata = scvi.model.SCVI.load(folder / "model"), ad.read_h5ad(folder / "atlas.h5ad", backed="r")
    ours, verdict = best_of(lambda: ve.tl.gates(adata, model, stop_early=False), 1)
    peak = peak_megabytes() / 1024
    assert {"intrinsic", "probe", "mixing"} <= verdict.parts.keys()
    print(f"Peak memory of the process: {peak:.2f} GB (target 3)")
    theirs, _ = best_of(lambda: model.get_latent_representation(adata), 1)
    report(f"First tl.gates on {adata.n_obs:,} cells, against get_latent_representation", ours, theirs, 1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", type=int, default=1_000_000)
    with tempfile.TemporaryDirectory() as name:
        for step, arguments in ((write, [parser.parse_args().cells]), (measure, [])):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                fresh.submit(step, Path(name), *arguments).result()
