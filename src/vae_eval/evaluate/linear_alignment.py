"""The alignment that a model has to beat: CCA between the modalities' principal components."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import sparse

from vae_eval.data.matrix import dense
from vae_eval.data.scale import log_normalise, scale_of
from vae_eval.evaluate.context import Context
from vae_eval.evaluate.views import View
from vae_eval.metrics.cca import fit_cca
from vae_eval.metrics.pca import fit_pca

_FITTED_CELLS = 10_000
_FITTED_VALUES = 2**24  # that are not zero: the PCA's time grows with them
_FIRST_LOOK = 200
_MAX_COMPONENTS = 50
_CELLS_PER_COMPONENT = 20  # with fewer, CCA finds correlations in noise


def cca_embeddings(
    context: Context, pair: tuple[View, View], train: np.ndarray, scored: np.ndarray, n_dims: int
) -> list[np.ndarray] | str:
    """Fit CCA on the paired cells of the mask `train`, and embed the rows `scored`; or say why that cannot be done."""
    if any(view.matrix is None for view in pair):
        return "There is no CCA to compare with, since that needs a MuData with each modality's values in its X."
    rows = np.flatnonzero(train & pair[0].present & pair[1].present)
    rows = context.sample(rows, min(_FITTED_CELLS, context.preset.embedding_cells), "cells that fit the CCA")
    n_components = min(_MAX_COMPONENTS, len(rows) // _CELLS_PER_COMPONENT)
    if n_components < 2:
        return f"There is no CCA to compare with, since only {len(rows)} paired training cells are there to fit it."
    fitted, embedded = [], []
    for view in pair:
        found = _components(view, rows, np.concatenate([rows, scored]), n_components)
        if found is None:
            return f"There is no CCA to compare with, since the values of {view.name!r} are constant or not finite."
        fitted.append(found[: len(rows)])
        embedded.append(found[len(rows) :])
    return fit_cca(fitted[0], fitted[1], n_dims).project(*embedded)


def _components(view: View, fitted: np.ndarray, wanted: np.ndarray, n: int) -> np.ndarray | None:
    """Fit a PCA on as many of the `fitted` rows as is affordable, and project the `wanted` ones.

    Every feature is kept and scaled to unit variance. Open regions carry their signal thinly across all of them,
    so a choice of variable features, as made for RNA, would leave a baseline that is too easy to beat.
    """
    first_look = dense(view.read(fitted[:_FIRST_LOOK]))
    if not np.isfinite(first_look).all():
        return None
    scale, total = scale_of(first_look), float(first_look.sum(axis=1).mean())
    per_cell = max(1, int(np.count_nonzero(first_look)) // len(first_look))

    def blocks(rows: np.ndarray) -> Iterator[Any]:
        """Read cells in a layout that follows from their scale, so that storage leaves no trace in the rounding."""
        assert view.matrix is not None
        for span in view.matrix.spans(len(rows)):
            block = view.read(rows[span])
            block = dense(block) if scale == "signed" else sparse.csr_array(block)
            yield block if scale in ("log", "signed") else log_normalise(block, total)

    affordable = fitted[: max(_FITTED_VALUES // per_cell, _CELLS_PER_COMPONENT * n)]
    ordered, back = np.unique(affordable, return_inverse=True)
    parts = list(blocks(ordered))
    sample = (np.vstack(parts) if scale == "signed" else sparse.vstack(parts, "csr"))[back]
    if not np.isfinite(sample.sum()):
        return None
    pca, (ordered, back) = fit_pca(sample, n, scale=True), np.unique(wanted, return_inverse=True)
    found = np.concatenate([pca.project(block) for block in blocks(ordered)])[back]
    return found if found.size and np.isfinite(found).all() else None
