"""Time `tl.scib` against scib-metrics' `Benchmarker`, and compare their peak memory and their scores.

    python -m benchmarks.scib 20000 100000

Each side runs in a fresh process on the same generated latent, with the same unintegrated embedding: a first call,
then warm ones. The peer gets all cores and faiss's exact neighbours, so that the scores can be compared. If its
default search is faster, the difference is taken off its time.
"""

import argparse
import functools
import json
import logging
import os
import subprocess
import sys
import tempfile
import time
import warnings

import anndata as ad
import numpy as np

from benchmarks.timing import best_of, peak_megabytes, report

# Our name, the peer's, and how far they may differ on the same graph. A single k-means start cannot be reproduced.
AGREEMENT = (
    ("isolated_labels", "isolated_labels", 1e-5),
    ("kmeans_nmi", "nmi_ari_cluster_labels_kmeans_nmi", 0.05),
    ("kmeans_ari", "nmi_ari_cluster_labels_kmeans_ari", 0.15),
    ("silhouette_label", "silhouette_label", 1e-5),
    ("clisi", "clisi_knn", 1e-4),
    ("bras", "bras", 1e-5),
    ("ilisi", "ilisi_knn", 1e-4),
    ("kbet_per_label", "kbet_per_label", 0.02),
    ("graph_connectivity", "graph_connectivity", 1e-12),
    ("pcr_comparison", "pcr_comparison", 1e-4),
)
FAISS_CONNECTIVITY = 1e-3


def latent(n_cells, n_dims=30, n_labels=12, n_batches=4, separation=1.0):
    """Generate Gaussian cell types of unequal sizes, with a small batch effect left and a large one before."""
    rng = np.random.default_rng(0)
    shares = np.geomspace(8, 1, n_labels)
    labels, batches = rng.choice(n_labels, n_cells, p=shares / shares.sum()), rng.integers(n_batches, size=n_cells)
    values = rng.normal(size=(n_cells, n_dims)) + separation * rng.normal(size=(n_labels, n_dims))[labels]
    shifts = rng.normal(size=(n_batches, n_dims))[batches]
    adata = ad.AnnData(np.float32(values + shifts))
    adata.obs["label"], adata.obs["batch"] = np.char.mod("type %02d", labels), np.char.mod("batch %d", batches)
    adata.obsm["latent"], adata.obsm["before"] = np.float32(values + 0.1 * shifts), adata.X.copy()
    return adata


def allowed_with_faiss():
    """Return the tolerances. faiss rounds more coarsely, so its graph can differ where neighbours nearly tie."""
    return {name: tolerance for name, _, tolerance in AGREEMENT} | {"graph_connectivity": FAISS_CONNECTIVITY}


def faiss_neighbours(points, k):
    """Search exactly, as scib-metrics' tutorial on large data does."""
    import faiss

    index = faiss.IndexFlatL2(points.shape[1])
    index.add(points)
    squares, indices = index.search(points, k)
    return indices, np.sqrt(np.maximum(squares, 0))


def ours(adata):
    """Return our scores."""
    import vae_eval as ve

    ve.settings.progress = False
    result = ve.tl.scib(adata, use_rep="latent", batch_key="batch", label_key="label", unintegrated_rep="before")
    return result.scores.to_dict()


def prepared(adata, search):
    """Return the peer with its neighbours found, by `search(points, k) -> indices, distances` or by its default."""
    from scib_metrics.benchmark import Benchmarker
    from scib_metrics.nearest_neighbors import NeighborsResults

    logging.getLogger("scib_metrics").setLevel(logging.ERROR)
    options = {"pre_integrated_embedding_obsm_key": "before", "n_jobs": os.cpu_count(), "progress_bar": False}
    peer = Benchmarker(adata.copy(), "batch", "label", ["latent"], **options)
    peer.prepare(search and (lambda points, k: NeighborsResults(*search(points, k))))
    return peer


def theirs(adata, search):
    """Return the peer's scores."""
    peer = prepared(adata, search)
    peer.benchmark()
    row = peer.get_results(clean_names=False).loc["latent"]
    return {name: float(row[key]) for name, key, _ in AGREEMENT} | {"total": float(row["Total"])}


SIDES = {"ours": ours, "peer": lambda adata: theirs(adata, faiss_neighbours)}


def measure(side, n_cells, repeats):
    """Run one side in this process, and print what it took."""
    warnings.simplefilter("ignore")
    adata = latent(n_cells)
    start = time.perf_counter()
    scores = SIDES[side](adata)
    first = time.perf_counter() - start
    peak = peak_megabytes()
    warm = best_of(lambda: SIDES[side](adata), repeats)[0] if repeats else None
    saved = 0
    if side == "peer":
        prepared(latent(5000), None)  # compiles its default search
        exact, default = (
            best_of(functools.partial(prepared, adata, search), 1)[0] for search in (faiss_neighbours, None)
        )
        saved = max(0, exact - default)
    print(json.dumps({"first": first, "warm": warm, "saved": saved, "megabytes": peak, "scores": scores}))


def in_fresh_process(side, n_cells, repeats, **environment):
    """Run `measure` in a process of its own."""
    command = [sys.executable, "-m", "benchmarks.scib", str(n_cells), f"--side={side}", f"--repeats={repeats}"]
    done = subprocess.run(command, env=os.environ | environment, stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def compare(n_cells, repeats):
    """Print times and memory at one size, and check that the scores agree."""
    with tempfile.TemporaryDirectory() as cache:
        compiling = in_fresh_process("ours", n_cells, 0, NUMBA_CACHE_DIR=cache)
        own = in_fresh_process("ours", n_cells, repeats, NUMBA_CACHE_DIR=cache)
    peer = in_fresh_process("peer", n_cells, repeats)
    search, target = "default" if peer["saved"] else "faiss", 15 if n_cells >= 100_000 else 10
    report(
        f"scIB suite, {n_cells:,} cells, warm, {search} neighbours", own["warm"], peer["warm"] - peer["saved"], target
    )
    print(f"  first call with imports: {own['first']:.1f} s, or {compiling['first']:.1f} s when the kernels compile")
    print(f"  the peer's first call: {peer['first']:.1f} s")
    verdict = "met" if own["megabytes"] <= peer["megabytes"] / 2 else "MISSED"
    print(
        f"  peak memory of the process: {own['megabytes']:.0f} MB against {peer['megabytes']:.0f} MB (half: {verdict})"
    )
    for name, allowed in allowed_with_faiss().items():
        pair = own["scores"][name], peer["scores"][name]
        assert abs(pair[0] - pair[1]) <= allowed, f"{name}: {pair}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sizes", type=int, nargs="*", default=[20_000, 100_000])
    parser.add_argument("--repeats", type=int, default=1, help="warm calls on each side, of which the best counts")
    parser.add_argument("--side", choices=SIDES, help="measure only this side, in this process")
    arguments = parser.parse_args()
    for size in arguments.sizes:
        if arguments.side:
            measure(arguments.side, size, arguments.repeats)
        else:
            compare(size, arguments.repeats)
