"""Cluster an embedding and compare the clusters with the labels, and do the same on PCA."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from vae_eval.data.names import unknown_key
from vae_eval.evaluate.labels.against_pca import TESTED, record_against_pca, undefined_against_pca
from vae_eval.evaluate.labels.cells import LABELS_TRAINED_ON, labelled_cells, why_no_labels
from vae_eval.evaluate.setup.baseline import baselines
from vae_eval.evaluate.setup.embedding import Embedding
from vae_eval.evaluate.setup.paired import PairedResult
from vae_eval.evaluate.setup.setup import Setup
from vae_eval.evaluate.setup.streams import Stream
from vae_eval.metrics.labels.agreement import ari, nmi
from vae_eval.metrics.labels.communities import best_leiden
from vae_eval.metrics.labels.kmeans import kmeans
from vae_eval.metrics.linalg.graph import NEIGHBOURS, fuzzy_graph
from vae_eval.metrics.stats.jackknife import Jackknifed, over_runs
from vae_eval.results.scores import CLUSTER

MEASURES = {"nmi": nmi, "ari": ari}
METHODS = ("leiden", "kmeans")

_RUNS = 3
_MIN_CELLS = 30


@dataclass(frozen=True)
class Clustering:
    """The scores of one embedding, and the median over its runs of the resolution and the number of clusters."""

    scores: dict[str, Jackknifed]
    resolution: float
    n_clusters: int


def cluster(setup: Setup, *, method: str = "leiden") -> PairedResult:
    """Score the clustering. Without labels or cells to score, every score is NaN with the reason."""
    if method not in METHODS:
        raise ValueError(str(unknown_key(method, "the clustering methods", METHODS)))
    result = PairedResult("cluster", {"use_rep": setup.use_rep, "method": method})
    cells = labelled_cells(setup, result)
    if cells is None:
        return undefined_against_pca(result, CLUSTER, why_no_labels(setup))
    embeddings = {TESTED: setup.embedding}

    keep = cells.usable & ~cells.label_seen
    keep[setup.cell_sample.n_uniform :] = False  # NMI and ARI cannot weight cells
    if keep.sum() > (cap := setup.preset.clustered_cells):
        keep &= np.cumsum(keep) <= cap
        setup.sizes["clustered cells"] = cap
        result.notes["clustered"] = f"Clustering took a random {cap:,} of the {setup.data.n_obs:,} cells."
    cells.report(result, int(keep.sum()))
    if keep.sum() < _MIN_CELLS or np.count_nonzero(cells.sizes(keep) > 1) < 2:
        too_few = f"Clustering needs at least {_MIN_CELLS} labelled cells of two classes. Pass more cells."
        return undefined_against_pca(result, CLUSTER, LABELS_TRAINED_ON if cells.label_seen.any() else too_few)

    embeddings |= baselines(setup)
    codes = cells.labels.codes[keep]
    clusterings = setup.shared_cache.get_each(
        ("cluster", method, keep.tobytes()),
        [*embeddings.values()],
        lambda embedding: _cluster(embedding.subset(keep), codes, method, setup.rng(Stream.CLUSTERING)),
    )
    record_against_pca(result, CLUSTER, {key: c.scores for key, c in zip(embeddings, clusterings, strict=True)})
    result.tables["per_embedding"] = pd.DataFrame(
        [(c.resolution, c.n_clusters, *(score.value for score in c.scores.values())) for c in clusterings],
        pd.Index([embedding.name for embedding in embeddings.values()], name="embedding"),
        ["resolution", "n_clusters", *MEASURES],
    )
    return result


def _cluster(points: Embedding, codes: np.ndarray, method: str, rng: np.random.Generator) -> Clustering:
    if method == "leiden":
        runs = _leiden(points, codes, rng)
    else:
        runs = [(kmeans(points.values, len(np.unique(codes)), rng), np.nan) for _ in range(_RUNS)]
    partitions, resolutions = zip(*runs, strict=True)
    return Clustering(
        {name: over_runs(measure, codes, partitions) for name, measure in MEASURES.items()},
        float(np.median(resolutions)),
        int(np.median([len(np.unique(partition)) for partition in partitions])),
    )


def _leiden(points: Embedding, codes: np.ndarray, rng: np.random.Generator) -> list[tuple[np.ndarray, float]]:
    """Cluster the distinct points. Equal ones have arbitrary neighbours, and would fall into many small clusters."""
    _, first, inverse = np.unique(points.values, axis=0, return_index=True, return_inverse=True)
    nodes = np.argsort(np.argsort(first))[inverse.ravel()]
    if len(first) <= max(NEIGHBOURS, len(np.unique(codes))):
        return [(nodes, np.nan)] * _RUNS
    distinct = points.subset(np.bincount(first, minlength=len(codes)) > 0)
    return best_leiden(fuzzy_graph(*distinct.neighbors(NEIGHBOURS)), nodes, codes, _RUNS, rng)
