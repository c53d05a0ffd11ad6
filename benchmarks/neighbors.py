"""Time the exact 90 nearest neighbours against faiss's flat index.

python -m benchmarks.neighbors 100000
"""

import argparse
import functools

import numpy as np

import vae_eval as ve
from benchmarks.scib import faiss_neighbours, latent
from benchmarks.timing import best_of, report
from vae_eval.kernels.neighbors import nearest

# The spread of the cluster centres, in standard deviations of a cluster, and the target.
CASES = {"distinct clusters": (3.0, 4), "touching clusters": (1.0, 4), "structureless": (0.0, 1)}


def compare(n_cells, n_dims, repeats):
    """Print one line per kind of data, and check that the distances agree."""
    for name, (separation, target) in CASES.items():
        points = latent(n_cells, n_dims, separation=separation).obsm["latent"]
        nearest(points[:200], 89)
        ours, (_, distances) = best_of(functools.partial(nearest, points, 89), repeats)
        theirs, (_, expected) = best_of(functools.partial(faiss_neighbours, points, 90), repeats)
        np.testing.assert_allclose(distances, expected[:, 1:], atol=1e-3)  # faiss counts the cell itself
        report(f"90-NN, {n_cells:,} × {n_dims}, {name}", ours, theirs, target)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sizes", type=int, nargs="*", default=[100_000])
    parser.add_argument("--dims", type=int, default=30)
    parser.add_argument("--repeats", type=int, default=2)
    arguments = parser.parse_args()
    ve.settings.progress = False
    for size in arguments.sizes:
        compare(size, arguments.dims, arguments.repeats)
