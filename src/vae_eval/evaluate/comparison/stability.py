"""How far the replicates of a candidate agree on each cell's neighbours and on the clusters."""

import itertools

import numpy as np
import pandas as pd

from vae_eval.evaluate.comparison.runs import Live, by_name
from vae_eval.evaluate.setup.setup import Setup
from vae_eval.evaluate.setup.streams import Stream
from vae_eval.kernels.neighbors import nearest
from vae_eval.metrics.integration.cells import why_collapsed
from vae_eval.metrics.labels.agreement import ari
from vae_eval.metrics.labels.communities import leiden
from vae_eval.metrics.linalg.graph import NEIGHBOURS, fuzzy_graph

COLUMNS = ("neighbour_stability", "cluster_stability", "ceiling_cluster_stability")

_CELLS = 5_000


def stability(live: Live) -> pd.DataFrame:
    """Tabulate the mean agreement of two runs, for each candidate that has several.

    The ceiling is the agreement of two clusterings of one run, which differ only in Leiden's own seed.
    """
    rows = {}
    for name, runs in by_name(live).items():
        # A run that is entered twice would agree with itself.
        distinct = {live[run].embedding.values[:_CELLS].tobytes(): live[run] for run in runs}
        if len(distinct) > 1:
            rows[name] = (len(distinct), *_agreement(list(distinct.values())))
    return pd.DataFrame(list(rows.values()), pd.Index(list(rows), name="name"), ["n_runs", *COLUMNS])


def _agreement(setups: list[Setup]) -> np.ndarray:
    embeddings = [setup.embedding.values[:_CELLS] for setup in setups]
    if len(embeddings[0]) <= 2 * NEIGHBOURS or any(map(why_collapsed, embeddings)):
        return np.full(len(COLUMNS), np.nan)
    searches = [nearest(points, NEIGHBOURS) for points in embeddings]
    graphs = [fuzzy_graph(*search) for search in searches]
    rng = setups[0].rng(Stream.CLUSTERING)
    clusters = [leiden(graph, 1.0, rng) for graph in graphs]
    shared = [
        (a.indices[:, :, None] == b.indices[:, None]).any(2).mean() for a, b in itertools.combinations(searches, 2)
    ]
    alike = [ari(*pair) for pair in itertools.combinations(clusters, 2)]
    ceiling = [ari(first, leiden(graph, 1.0, rng)) for first, graph in zip(clusters, graphs, strict=True)]
    return np.array([np.mean(shared), np.mean(alike), np.mean(ceiling)])
