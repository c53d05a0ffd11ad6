"""The groups of cells that are compared: the labels, or else clusters of the PCA."""

import numpy as np

from vae_eval.data.labels import Labels
from vae_eval.evaluate.setup.baseline import USUAL_COMPONENTS, baselines
from vae_eval.evaluate.setup.embedding import Embedding
from vae_eval.evaluate.setup.setup import Setup
from vae_eval.evaluate.setup.streams import Stream
from vae_eval.metrics.integration.populations import shared_populations
from vae_eval.metrics.labels.communities import extended, leiden
from vae_eval.metrics.linalg.graph import NEIGHBOURS, fuzzy_graph

_RESOLUTION = 0.5
_FEWEST_POOLED = 4


def groups_of(setup: Setup, usable: np.ndarray) -> Labels:
    """Give a group to the `usable` cells among `setup.cells`, and -1 to all other rows of the data."""
    codes, keep = np.full(setup.data.n_obs, -1, np.int32), usable[setup.cells]
    rows = setup.cells[keep]
    if setup.labels is not None:
        codes[rows] = setup.labels.codes[rows]
        return Labels(codes, setup.labels.names)
    pca = baselines(setup, USUAL_COMPONENTS, scaled=False).get("pca")
    if pca is not None and len(rows) > NEIGHBOURS:
        clusters = _clusters(setup, pca.values[keep], rows)
        codes[rows] = np.argsort(np.argsort(-np.bincount(clusters), kind="stable"))[clusters]
    return Labels(codes, np.array([f"cluster {code}" for code in range(codes.max() + 1)], object))


def largest(groups: Labels, fewest: int, most: int) -> tuple[np.ndarray, np.ndarray]:
    """Choose the `most` largest groups of at least `fewest` cells. Returns them, and each cell's place among them.

    The cells of all other groups share the next place, since they still belong to the rest in every comparison.
    """
    sizes = groups.sizes
    chosen = np.argsort(-sizes, kind="stable")[:most]
    chosen = np.sort(chosen[sizes[chosen] >= fewest])
    pooled = len(chosen) if sizes.sum() - sizes[chosen].sum() >= _FEWEST_POOLED else -1
    places = np.append(np.full(len(sizes), pooled), -1)
    places[chosen] = np.arange(len(chosen))
    return chosen, places[groups.codes]


def _clusters(setup: Setup, points: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Cluster the first cells, across any batches, and give each other cell the cluster of its nearest."""
    n_fitted, rng = setup.preset.grouped_cells, setup.rng(Stream.DIFFERENTIAL_GROUPS)
    if setup.batches is not None:
        batches = setup.batches.codes[rows] + 1
        if (clusters := shared_populations(points, batches, n_fitted, rng)).any():
            return clusters
    fitted = Embedding("PCA", points[:n_fitted])
    return extended(leiden(fuzzy_graph(*fitted.neighbors(NEIGHBOURS)), _RESOLUTION, rng), points)
