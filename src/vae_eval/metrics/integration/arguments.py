"""What the public functions of arrays share: the checks of their arguments, and their descriptions."""

import functools
import math
import warnings
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from vae_eval._docs import doc_params
from vae_eval.data.labels import Labels, encode
from vae_eval.data.storage.matrix import Block
from vae_eval.kernels.distances import standard_order
from vae_eval.kernels.neighbors import nearest
from vae_eval.metrics.integration.cells import EmbeddedCells, Undefined, filter_cells, unlabelled, why_collapsed
from vae_eval.metrics.stats.sampling import scored_size

documented = doc_params(
    points="points\n    The embedding: cells × dimensions.",
    batches="batches\n    One batch per cell. Cells without one are left out.",
    labels='labels\n    One cell type per cell. Cells with none, or a placeholder such as "unknown", are left out.',
    unintegrated="unintegrated\n    The same cells before integration, such as their principal components.",
    k="k\n    The number of neighbours.",
    alpha="alpha\n    The significance level of each cell's test.",
    rng="rng\n    The seed or generator for k-means.",
    undefined="NaN if it is undefined, with a warning that says why.",
    kbet="""
        Büttner et al. (2019). A test metric for assessing single-cell RNA-seq batch correction. Nature Methods 16,
        43–49.
    """,
    comp="""
        Foster et al. (2022). Contrastive mixture of posteriors for counterfactual inference, data integration and
        fairness. ICML. arXiv:2106.08161.
    """,
    lisi="""
        Korsunsky et al. (2019). Fast, sensitive and accurate integration of single-cell data with Harmony. Nature
        Methods 16, 1289–1296.
    """,
    scib="""
        Luecken et al. (2022). Benchmarking atlas-level data integration in single-cell genomics. Nature Methods 19,
        41–50.
    """,
    example="""
        Two cell types that lie apart, in two batches that differ a little:

        >>> labels, batches = np.repeat([0, 1], 200), np.tile([0, 1], 200)
        >>> points = np.random.default_rng(0).normal(size=(400, 5)) + (3 * labels + 0.5 * batches)[:, None]
    """,
)


class Input:
    """Checked arrays, as filtered cells in an order that does not depend on the given one.

    Unless the work on them is `linear`, too many cells are refused before any is read.
    """

    def __init__(self, points: ArrayLike, *, linear: bool = False, **given: ArrayLike) -> None:
        if not linear and (shape := np.shape(points)):
            scored_size(shape[0], "all")
        points = _table(points, "points")
        n = len(points)
        order = np.random.default_rng(0).permutation(n)
        order = order[standard_order(points[order])]
        batches = _column(given["batches"], "batches", n) if "batches" in given else encode(np.zeros(n, int))
        labels = _column(given["labels"], "labels", n) if "labels" in given else unlabelled(n)
        keep, self.notes = filter_cells(points[order], batches.take(order), labels.take(order), "labels" in given)
        rows = order[keep]
        points = points[rows]
        search = functools.partial(nearest, points)
        self.cells = EmbeddedCells(points, batches.take(rows), labels.take(rows), search, why_collapsed(points))
        self.unintegrated: np.ndarray | str = ""
        if "unintegrated" in given:
            self.unintegrated = _table(given["unintegrated"], "unintegrated points", n)[rows]

    def score(self, compute: Callable[[], float]) -> float:
        """Compute one score, and issue its notes as warnings at the public function's call site."""
        try:
            value = float(compute())
        except Undefined as reason:
            value = math.nan
            self.notes["undefined"] = str(reason)
        for note in self.notes.values():
            warnings.warn(note, stacklevel=5)
        return value


def _table(values: Block, what: str, n_cells: int | None = None) -> np.ndarray:
    values = values.toarray() if sparse.issparse(values) else np.asarray(values)
    values = values[:, None] if values.ndim == 1 else values
    if values.ndim != 2 or not values.size or values.dtype.kind not in "biuf":
        raise ValueError(f"The {what} must be numbers, cells × dimensions, not {values.dtype} of shape {values.shape}.")
    if n_cells not in (None, len(values)):
        raise ValueError(f"There are {len(values):,} {what} for {n_cells:,} cells. Pass the same cells in both.")
    if n_invalid := int(np.sum(~np.isfinite(values).all(axis=1))):
        raise ValueError(f"There are NaN or infinite values in {n_invalid:,} of the {what}. Remove those cells.")
    return values.astype(np.result_type(values.dtype, np.float32), copy=False)


def _column(values: ArrayLike, what: str, n_cells: int) -> Labels:
    column = encode(values, what, cell_types=what == "labels")
    if len(column.codes) != n_cells:
        raise ValueError(f"There are {len(column.codes):,} {what} for {n_cells:,} cells. Pass one per cell.")
    return column
