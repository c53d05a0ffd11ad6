"""Tables of the query's novel cells: by population, by sample and by label."""

import numpy as np
import pandas as pd

from vae_eval.data.labels import Labels
from vae_eval.evaluate.mapping.cells import Cells
from vae_eval.evaluate.mapping.genes import Genes
from vae_eval.kernels.neighbors import nearest
from vae_eval.metrics.labels.communities import leiden
from vae_eval.metrics.linalg.graph import fuzzy_graph
from vae_eval.metrics.mapping.matching import MATCHED
from vae_eval.metrics.mapping.novelty import Novelty
from vae_eval.metrics.stats.intervals import of_share

FEWEST_CELLS = 10

_CLUSTERED_CELLS = 5_000
_RESOLUTION = 0.1
_MOST_WITH_MARKERS = 10
# Cells that are marked by chance lie just past 1, and are few.
_CLEARLY_NOVEL, _CLEAR_SHARE, _LARGE_SHARE = 1.25, 0.25, 0.01
_COLUMNS = {"n_cells": int, "share": float, "novelty": float} | dict.fromkeys(
    ("label", "nearest_label", "markers", "sample"), str
)


def unexplained(
    found: Novelty, cells: Cells, genes: Genes, own: Labels | None, transferred: Labels | None, rng: np.random.Generator
) -> pd.DataFrame:
    """Cluster the novel cells, and describe the clusters that chance does not explain, the largest first."""
    match = found.expressed or found.embedded
    rows: list[tuple] = []
    for members in _clusters(match.points, np.flatnonzero(found.score > 1), rng):
        share, n_clear = len(members) / len(found.score), (found.score[members] > _CLEARLY_NOVEL).sum()
        is_large = share >= _LARGE_SHARE and len(members) >= 2 * FEWEST_CELLS
        if is_large or n_clear >= max(FEWEST_CELLS, _CLEAR_SHARE * len(members)):
            markers = ""
            if found.expressed is not None and len(rows) < _MOST_WITH_MARKERS:
                matches = cells.reference[match.neighbors.indices[members, :MATCHED].ravel()]
                markers = genes.markers(cells.query[members], matches, cells.query[found.score <= 1])
            described = _commonest(own, members), _commonest(transferred, members), markers
            novelty = float(np.median(found.score[members]))
            rows.append((len(members), share, novelty, *described, _commonest(cells.samples, members)))
    index = pd.RangeIndex(1, len(rows) + 1, name="population")
    return pd.DataFrame(rows, index, list(_COLUMNS)).astype(_COLUMNS)


def by_group(groups: Labels, score: np.ndarray, name: str) -> pd.DataFrame:
    """Tabulate each group's share of novel cells with its interval, and quantiles of its novelty."""
    scores = pd.Series(score, dtype=float)[groups.codes >= 0].groupby(groups.codes[groups.codes >= 0])
    shares = [of_share(float((each > 1).mean()), len(each)) for _, each in scores]
    table = pd.DataFrame(shares, pd.Index(groups.names, name=name), ["novel_share", "low", "high"])
    table.insert(0, "n_cells", groups.sizes)
    quantiles = {f"novelty_{percent}": scores.quantile(percent / 100).to_numpy() for percent in (10, 50, 90)}
    return table.assign(**quantiles)


def _clusters(points: np.ndarray, novel: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
    if len(novel) < FEWEST_CELLS:
        return []
    clustered = points[novel[:_CLUSTERED_CELLS]]
    codes = leiden(fuzzy_graph(*nearest(clustered, FEWEST_CELLS - 1)), _RESOLUTION, rng)
    if len(novel) > len(clustered):
        codes = codes[nearest(clustered, 1, points[novel]).indices[:, 0]]
    return sorted((novel[codes == code] for code in np.unique(codes)), key=len, reverse=True)


def _commonest(groups: Labels | None, members: np.ndarray) -> str:
    """Name the group that holds most of these cells, if one does."""
    if groups is None:
        return ""
    counts = np.bincount(groups.codes[members] + 1, minlength=2)[1:]
    return groups.names[counts.argmax()] if 2 * counts.max() > len(members) else ""
