"""Time `tl.align` beside UniVI's `evaluate_alignment`, and score a large set exactly.

python -m benchmarks.alignment --pairs 20000 --large 200000
"""

import argparse
import multiprocessing
import time
import warnings
from concurrent.futures import ProcessPoolExecutor

import anndata as ad
import mudata
import numpy as np
import pandas as pd

import vae_eval as ve
from benchmarks.timing import best_of, peak_megabytes, report

KS = (1, 10, 50)


def paired_blobs(n, dims, spread, n_types=15):
    """Make two noisy views of cells from types whose centres lie `spread` apart, each also as its own X."""
    rng = np.random.default_rng(0)
    types = rng.integers(n_types, size=n)
    cells = rng.normal(0, spread, (n_types, dims))[types] + rng.normal(size=(n, dims))
    obs = pd.DataFrame({"cell_type": pd.Categorical(types.astype(str))}, [f"cell{i}" for i in range(n)])
    views = {name: (cells + rng.normal(0, 0.7, (n, dims))).astype(np.float32) for name in ("rna", "atac")}
    with warnings.catch_warnings(action="ignore"):
        return mudata.MuData({name: ad.AnnData(z, obs.copy(), obsm={"X_z": z}) for name, z in views.items()})


def ours(mdata, baseline):
    """Run the whole tool, from matching names to storing the result."""
    return ve.tl.align(mdata, use_rep="X_z", label_key="cell_type", recall_ks=KS, baseline=baseline)


def shared_scores(result):
    """Pick the scores that UniVI computes too, some of them in one direction only."""
    one_way = ["foscttm", *(f"recall_at_{k}" for k in KS), "label_transfer_accuracy"]
    both_ways = ["modality_mixing", "modality_entropy", "worst_direction_macro_f1"]
    return result.per_direction.loc["rna", "atac"][one_way].to_dict() | result.scores[both_ways].to_dict()


def univi(mdata):
    """Return UniVI's time, and its scores under our names."""
    from univi.evaluation import evaluate_alignment

    labels = mdata["rna"].obs["cell_type"].to_numpy(str)
    arguments = {"Z1": mdata["rna"].X, "Z2": mdata["atac"].X, "labels_source": labels, "labels_target": labels}
    seconds, peer = best_of(lambda: evaluate_alignment(**arguments, recall_ks=KS, json_safe=False), 1)
    return seconds, {
        "foscttm": peer["foscttm_mean"],
        **{f"recall_at_{k}": peer["recall_at_k"][k]["mean"] for k in KS},
        "label_transfer_accuracy": peer["label_transfer_acc"],
        "modality_mixing": peer["modality_mixing_mean"],
        "modality_entropy": peer["modality_entropy_mean"],
        "worst_direction_macro_f1": peer["worst_direction_macro_f1"],
    }


def beside_univi(n, dims, spread):
    """Time both on one input, and check that they agree."""
    mdata = paired_blobs(n, dims, spread)
    theirs, expected = univi(mdata)
    plain, result = best_of(lambda: ours(mdata, False))
    for name, found in shared_scores(result).items():
        assert abs(found - expected[name]) <= 2 / n, (name, found, expected[name])
    task = f"{n:,} pairs x {dims}, types {spread:g} sd apart"
    report(f"{task}, UniVI's scores", plain, theirs, 15)
    report(f"{task}, with the CCA baseline too", best_of(lambda: ours(mdata, True))[0], theirs, 15)


def large(n, dims):
    """Score every pair, and print the time and this process's peak memory."""
    ve.settings.progress = False
    mdata = paired_blobs(n, dims, 2.0)
    start = time.perf_counter()
    result = ours(mdata, True)
    seconds = time.perf_counter() - start
    assert result.scores["n_pairs"] == n
    peak = peak_megabytes() / 1024
    print(f"{n:,} pairs x {dims}: {seconds:.1f} s, peak {peak:.2f} GB (target 2, {'met' if peak < 2 else 'MISSED'})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=20_000, help="pairs beside UniVI; 0 skips")
    parser.add_argument("--large", type=int, default=200_000, help="pairs for the memory figure; 0 skips")
    parser.add_argument("--dims", type=int, default=30)
    parser.add_argument("--spreads", type=float, nargs="+", default=[2.0, 0.0], help="0 leaves nothing to prune")
    args = parser.parse_args()
    ve.settings.progress = False
    if args.large:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            fresh.submit(large, args.large, args.dims).result()
    for spread in args.spreads if args.pairs else ():
        beside_univi(args.pairs, args.dims, spread)
