"""Cluster an embedding and compare the clusters with the labels, and do the same on PCA."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from vae_eval.data.names import unknown_key
from vae_eval.evaluate.baseline import NAMES, baselines
from vae_eval.evaluate.beside_pca import OWN, record_beside_pca, undefined_beside_pca
from vae_eval.evaluate.context import Context
from vae_eval.evaluate.embedding import Embedding
from vae_eval.evaluate.targets import LABELS_TRAINED_ON, Targets, read_targets, why_no_labels
from vae_eval.metrics.agreement import ari, nmi
from vae_eval.metrics.communities import best_leiden
from vae_eval.metrics.graph import fuzzy_graph
from vae_eval.metrics.jackknife import Jackknifed, over_runs
from vae_eval.metrics.kmeans import kmeans
from vae_eval.results import Result

MEASURES = {"nmi": nmi, "ari": ari}
METHODS = ("leiden", "kmeans")

_NEIGHBOURS = 14  # scanpy's 15 include the cell itself
_RUNS = 3
_MIN_CELLS = 30
_MAX_CELLS, _MAX_CELLS_BY_DEFAULT = 50_000, 5_000


@dataclass(frozen=True)
class Clustering:
    """The scores of one embedding, and the median over its runs of the resolution and the number of clusters."""

    scores: dict[str, Jackknifed]
    resolution: float
    n_clusters: int


def cluster(
    context: Context, *, label_key: str | None = None, method: str = "leiden", ood_key: str | None = None
) -> Result:
    """Score the clustering, without the `ood` cells of `ood_key`. With nothing to score, all is NaN with a reason."""
    if method not in METHODS:
        raise ValueError(str(unknown_key(method, "the clustering methods", METHODS)))
    result = Result("cluster", {"use_rep": context.use_rep, "method": method})
    targets = read_targets(context, label_key, ood_key, result)
    if targets is None:
        return undefined_beside_pca(result, list(MEASURES), why_no_labels(result))
    embedding = context.embedding
    cells = clustered_cells(context, targets, result)
    targets.report(result, int(cells.sum()))
    if obstacle := why_unclusterable(targets, cells):
        return undefined_beside_pca(result, list(MEASURES), obstacle)

    embeddings = {OWN: embedding, **baselines(context, fit_on=~targets.ood)}
    found = {key: cluster_one(context, rival, targets, cells, method) for key, rival in embeddings.items()}
    record_beside_pca(result, list(MEASURES), {key: clustering.scores for key, clustering in found.items()})
    result.tables["per_embedding"] = pd.DataFrame(
        [(c.resolution, c.n_clusters, *(score.value for score in c.scores.values())) for c in found.values()],
        pd.Index([NAMES.get(key, embedding.name) for key in found], name="embedding"),
        ["resolution", "n_clusters", *MEASURES],
    )
    return result


def clustered_cells(context: Context, targets: Targets, result: Result) -> np.ndarray:
    """Mark the cells to cluster: a random sample where there are very many."""
    cells = targets.usable & ~targets.revealed
    cells[context.drawn.core :] = False  # NMI and ARI weigh every cell alike
    most = _MAX_CELLS_BY_DEFAULT if context.preset.name == "default" else _MAX_CELLS
    if cells.sum() > most:
        context.sizes["clustered cells"] = most
        result.notes["clustered"] = f"Clustering took a random {most:,} of the {context.data.n_obs:,} cells."
    return cells & (np.cumsum(cells) <= most)


def why_unclusterable(targets: Targets, cells: np.ndarray) -> str:
    """Give the reason why these cells cannot be scored, if there is one."""
    sizes = targets.sizes(cells)
    if sizes.sum() >= _MIN_CELLS and np.count_nonzero(sizes > 1) > 1:
        return ""
    if targets.revealed.any():
        return LABELS_TRAINED_ON
    return f"Clustering needs at least {_MIN_CELLS} labelled cells of two classes. Pass more cells."


def cluster_one(context: Context, embedding: Embedding, targets: Targets, cells: np.ndarray, method: str) -> Clustering:
    """Cluster these cells of one embedding several times."""
    codes, points, rng = targets.labels.codes[cells], embedding.subset(cells), context.rng("clustering")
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
    if len(first) <= max(_NEIGHBOURS, len(np.unique(codes))):
        return [(nodes, np.nan)] * _RUNS
    distinct = points.subset(np.bincount(first, minlength=len(codes)) > 0)
    return best_leiden(fuzzy_graph(*distinct.neighbors(_NEIGHBOURS)), nodes, codes, _RUNS, rng)
