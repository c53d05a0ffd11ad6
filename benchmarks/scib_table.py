"""Time the scIB table of five embeddings against scib-metrics' `Benchmarker`, and compare values and order.

    python -m benchmarks.scib_table 100000

Both sides are warmed up, and start from the same unintegrated embedding. The peer gets all cores and
faiss's exact neighbours. If its default search is faster on the first embedding, that saving is taken off its time
for each of the five. `--no-default-search` skips that trial.
"""

import argparse
import logging
import os
import time
import warnings

import numpy as np
import pandas as pd

import vae_eval as ve
from benchmarks import scib
from benchmarks.timing import best_of, report

# How much of the batch effect each embedding keeps, and how much noise blurs it.
EMBEDDINGS = {"good": (0.1, 0), "half": (0.4, 0), "apart": (1, 0), "blurred": (0.1, 1), "noisy": (0.1, 3)}
KEYS = {"batch_key": "batch", "label_key": "label"}
# JAX compiles anew for every size. Up to this one that would be much of the peer's time.
WARM_UP_CELLS = 20_000


def embedded(n_cells):
    """Generate cells with five embeddings."""
    adata, rng = scib.latent(n_cells), np.random.default_rng(1)
    shifts = (adata.obsm["before"] - adata.obsm["latent"]) / 0.9
    for name, (kept, noise) in EMBEDDINGS.items():
        values = adata.obsm["before"] - (1 - kept) * shifts
        adata.obsm[name] = np.float32(values + noise * rng.normal(size=values.shape))
    return adata


def ours(adata):
    """Return our table."""
    return ve.tl.scib(adata, use_rep=list(EMBEDDINGS), unintegrated_rep="before", **KEYS).scib


def theirs(adata, keys=tuple(EMBEDDINGS)):
    """Return the peer's table, under our names and in the order that it draws."""
    from scib_metrics.benchmark import Benchmarker
    from scib_metrics.nearest_neighbors import NeighborsResults

    logging.getLogger("scib_metrics").setLevel(logging.ERROR)
    options = {"pre_integrated_embedding_obsm_key": "before", "n_jobs": os.cpu_count(), "progress_bar": False}
    peer = Benchmarker(adata.copy(), embedding_obsm_keys=list(keys), **KEYS, **options)
    peer.prepare(lambda points, k: NeighborsResults(*scib.faiss_neighbours(points, k)))
    peer.benchmark()
    names = {key: name for name, key, _ in scib.AGREEMENT} | {"Total": "total"}
    table = peer.get_results(clean_names=False).loc[list(keys), list(names)].rename(columns=names).astype(float)
    return table.sort_values("total", ascending=False)


def main(n_cells, default_search):
    """Print the ratio of the times and the largest differences, and check that the tables agree."""
    ve.settings.progress = False
    warnings.simplefilter("ignore")
    few, adata = embedded(min(n_cells, WARM_UP_CELLS)), embedded(n_cells)
    ours(few), theirs(few, ["good"])
    start = time.process_time()
    own_time, own = best_of(lambda: ours(adata), 1)
    middle = time.process_time()
    peer_time, peer = best_of(lambda: theirs(adata), 1)
    print(f"CPU time: {middle - start:.1f} s against {time.process_time() - middle:.1f} s")
    if default_search:
        scib.prepared(scib.latent(5000), None)  # compiles it
        exact, default = (best_of(lambda s=s: scib.prepared(adata, s), 1)[0] for s in (scib.faiss_neighbours, None))
        peer_time -= len(EMBEDDINGS) * max(0, exact - default)
    report(f"scIB table, five embeddings of {n_cells:,} cells", own_time, peer_time, 25)
    differences = (own[peer.columns] - peer).abs().max()
    print(pd.DataFrame({"ours": own["total"], "peer": peer["total"]}).loc[own.index], differences, sep="\n")
    assert list(own.index) == list(peer.index)
    assert all(differences[name] <= allowed for name, allowed in scib.allowed_with_faiss().items())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cells", type=int, nargs="?", default=100_000)
    parser.add_argument("--default-search", action=argparse.BooleanOptionalAction, default=True)
    arguments = parser.parse_args()
    main(arguments.cells, arguments.default_search)
