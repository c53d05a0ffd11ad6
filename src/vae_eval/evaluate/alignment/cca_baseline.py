"""The alignment that a model has to beat: CCA between the modalities' principal components."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from vae_eval.data.panels import Panels
from vae_eval.data.scale import scale_of
from vae_eval.data.storage.matrix import dense
from vae_eval.evaluate.alignment.modalities import ModalityData
from vae_eval.evaluate.setup.preprocessing import Normalised
from vae_eval.evaluate.setup.setup import Setup
from vae_eval.evaluate.setup.streams import Stream
from vae_eval.metrics.linalg.cca import fit_cca
from vae_eval.metrics.linalg.pca import fit_pca

_FITTED_VALUES = 2**24  # that are not zero: the PCA's time grows with them
_FIRST_CELLS = 200
_MAX_COMPONENTS = 50
_CELLS_PER_COMPONENT = 20  # with fewer, CCA finds correlations in noise


class Components(NamedTuple):
    """Each modality's principal components, in the cells that fit the CCA and in those that are scored."""

    fitted: list[np.ndarray]
    scored: list[np.ndarray]

    def cca(self, n_dims: int) -> list[np.ndarray]:
        """Fit the CCA, and embed the scored cells from each modality."""
        return fit_cca(self.fitted[0], self.fitted[1], n_dims).project(*self.scored)


def principal_components(
    setup: Setup, pair: tuple[ModalityData, ModalityData], train: np.ndarray, scored: np.ndarray
) -> Components | str:
    """Reduce the paired cells of the mask `train`, and the rows `scored`; or say why that cannot be done."""
    if any(modality.matrix is None for modality in pair):
        return "There is no CCA to compare with, since that needs a MuData with each modality's values in its X."
    rows = np.flatnonzero(train & pair[0].present & pair[1].present)
    rows = setup.sample(rows, setup.preset.cca_cells, Stream.CCA_CELLS, "cells that fit the CCA")
    n_components = min(_MAX_COMPONENTS, len(rows) // _CELLS_PER_COMPONENT)
    if n_components < 2:
        return f"There is no CCA to compare with, since only {len(rows)} paired training cells are there to fit it."
    fitted, embedded = [], []
    for modality in pair:
        scores = _components(modality, rows, np.concatenate([rows, scored]), n_components)
        if scores is None:
            return f"There is no CCA to compare with, since the values of {modality.name!r} are constant or not finite."
        fitted.append(scores[: len(rows)])
        embedded.append(scores[len(rows) :])
    return Components(fitted, embedded)


def _components(modality: ModalityData, fitted: np.ndarray, wanted: np.ndarray, n: int) -> np.ndarray | None:
    """Fit a PCA on as many of the `fitted` rows as is affordable, and project the `wanted` ones.

    Every feature is kept and scaled to unit variance. Open regions carry their signal thinly across all of them,
    so a choice of variable features, as made for RNA, would leave a baseline that is too easy to beat.
    """
    matrix, panels = modality.matrix, modality.panels
    assert matrix is not None
    first_cells = dense(matrix.read(fitted[:_FIRST_CELLS]))
    if panels is not None:
        first_cells[~panels.measured(fitted[:_FIRST_CELLS])] = 0
    if not np.isfinite(first_cells).all():
        return None
    source = Normalised(matrix, scale_of(first_cells), float(first_cells.sum(axis=1).mean()))
    per_cell = max(1, int(np.count_nonzero(first_cells)) // len(first_cells)) if panels is None else matrix.shape[1]
    fitted = fitted[: max(_FITTED_VALUES // per_cell, _CELLS_PER_COMPONENT * n)]
    read = source.read if panels is None else _filling(source, panels, fitted)
    sample = read(fitted)
    if not np.isfinite(sample.sum()):
        return None
    pca = fit_pca(sample, n, scale=True)
    ordered, back = np.unique(wanted, return_inverse=True)
    scores = np.concatenate([pca.project(read(ordered[span])) for span in matrix.spans(len(ordered))])[back]
    return scores if scores.size and np.isfinite(scores).all() else None


def _filling(source: Normalised, panels: Panels, fitted: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """Return a reader that puts a feature's mean where it was not measured, which adds nothing to a component."""

    def read(rows: np.ndarray) -> np.ndarray:
        values = panels.scaled(source.matrix.read(rows), rows, source.total if source.is_counts else None)
        return np.log1p(values) if source.is_counts else values

    means = np.nansum(read(fitted), axis=0) / np.maximum(panels.measured(fitted).sum(axis=0), 1)
    return lambda rows: np.where(panels.measured(rows), read(rows), means.astype(np.float32))
