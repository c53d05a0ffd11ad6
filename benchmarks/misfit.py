"""What `tl.misfit` finds on real data, and its time against scvi-tools' `get_reconstruction_error`.

`python -m benchmarks.misfit found [DATASET ...]` plants faults in the data of the zoo's `nb` models.
`python -m benchmarks.misfit time --cells 1000000` generates a file in a temporary folder.
"""

import argparse
import logging
import multiprocessing
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
import scvi
from scipy import sparse, stats
from sklearn.metrics import roc_auc_score

import vae_eval as ve
from benchmarks import atlas
from benchmarks.timing import best_of, peak_megabytes, report
from benchmarks.zoo import training
from benchmarks.zoo.recipes import DATASETS, RECIPES

PLANTED_SHARE = 0.05
SCALED_GENES = 20
FACTOR = 3


def distant_partners(counts, types, cells, rng):
    """Give each cell a partner from the 40% of cells whose type's profile is farthest from its own."""
    sums = np.array([counts[types == code].sum(axis=0) for code in range(types.max() + 1)])
    profiles = np.sqrt(sums / sums.sum(axis=1, keepdims=True))
    distances = np.linalg.norm(profiles[:, None] - profiles, axis=2)[:, types]
    return [rng.choice(np.flatnonzero(far >= np.quantile(far, 0.6))) for far in distances[types[cells]]]


def found(adata, model, dataset):
    """Plant each fault after training, and return the AUROC with which misfit finds it."""
    rng, counts = np.random.default_rng(0), adata.X.toarray()

    def run(values):
        data = ad.AnnData(sparse.csr_matrix(values, dtype=np.float32), adata.obs.copy(), adata.var.copy())
        data.obs["batch_or_half"] = adata.obs[dataset.batch] if dataset.batch else np.arange(adata.n_obs) % 2
        return ve.tl.misfit(data, model, label_key=dataset.label, batch_key="batch_or_half"), data.obs

    result, obs = run(counts)
    row = {
        "depth": stats.spearmanr(obs["misfit"], counts.sum(axis=1)).statistic,
        "held out": roc_auc_score(~np.isin(np.arange(adata.n_obs), model.train_indices), obs["misfit"]),
        "outliers": result.scores["outlier_share"],
    }
    planted = rng.random(adata.n_obs) < PLANTED_SHARE
    faults = {"shuffled": rng.permuted(counts[planted], axis=1)}
    if dataset.label:
        types = pd.factorize(adata.obs[dataset.label])[0]
        faults["doublets"] = counts[planted] + counts[distant_partners(counts, types, planted, rng)]
    for name, cells in faults.items():
        values = counts.copy()
        values[planted] = cells
        row[name] = roc_auc_score(planted, run(values)[1]["misfit"])
    in_batch = (obs["batch_or_half"] == obs["batch_or_half"].mode()[0]).to_numpy()
    genes = rng.choice(np.flatnonzero((counts[in_batch] > 0).sum(axis=0) >= 10), SCALED_GENES, replace=False)
    counts[np.ix_(in_batch, genes)] *= FACTOR
    table = run(counts)[0].per_gene
    row["scaled genes"] = roc_auc_score(table.index.isin(adata.var_names[genes]), table["misfit"])
    return row | {"named": result.notes["summary"]}


def measure(folder):
    """Time both on data opened from disk, and read the peak memory before scvi-tools runs."""
    warnings.simplefilter("ignore")
    scvi.settings.verbosity, ve.settings.progress = logging.ERROR, False
    model, adata = scvi.model.SCVI.load(folder / "model"), ad.read_h5ad(folder / "atlas.h5ad", backed="r")
    ve.tl.misfit(model.adata[:200].copy(), model)  # compiles the kernels, as only the first call ever does
    start = time.process_time()
    ours, _ = best_of(lambda: ve.tl.misfit(adata, model), 1)
    our_cpu = time.process_time() - start
    assert adata.obs["misfit"].notna().all()
    print(f"Peak memory of the process: {peak_megabytes() / 1024:.2f} GB (target 2)")
    fifth = adata[: adata.n_obs // 5].to_memory()  # in memory, which is its best case
    start = time.process_time()
    theirs, _ = best_of(lambda: model.get_reconstruction_error(fifth), 1)
    report(f"tl.misfit on {adata.n_obs:,} cells, against get_reconstruction_error on a fifth", ours, theirs, 1)
    report("The same in CPU time", our_cpu, time.process_time() - start, 1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["found", "time"])
    parser.add_argument("datasets", nargs="*")
    parser.add_argument("--cells", type=int, default=1_000_000)
    arguments = parser.parse_args()
    if arguments.part == "found":
        warnings.simplefilter("ignore")
        scvi.settings.verbosity, ve.settings.progress = logging.ERROR, False
        chosen = [dataset for dataset in DATASETS if dataset.name in arguments.datasets or not arguments.datasets]
        rows = {dataset.name: found(*training.load(dataset, RECIPES[0])[:2], dataset) for dataset in chosen}
        print(pd.DataFrame.from_dict(rows, orient="index").round(3).to_string())
    else:
        with tempfile.TemporaryDirectory() as name:
            for step, extra in ((atlas.write, [arguments.cells]), (measure, [])):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                    fresh.submit(step, Path(name), *extra).result()
