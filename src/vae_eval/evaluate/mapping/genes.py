"""The genes of a mapping: those that the query lacks, the PCA of the others, and what sets a population apart."""

import numpy as np
import pandas as pd
from scipy import sparse

from vae_eval.data.storage.matrix import Matrix
from vae_eval.evaluate.mapping.cells import Cells
from vae_eval.evaluate.setup.baseline import USUAL_COMPONENTS, expression_matrices, pca_of
from vae_eval.evaluate.setup.preprocessing import fit_normalisation
from vae_eval.evaluate.setup.setup import Setup
from vae_eval.evaluate.setup.streams import Stream

_SAMPLE = 1_000
_EXPECTED_CELLS = 10
_SIGN_OF_PADDING = 3
_MOST_OWN_GENES = 0.05
_MARKER_CELLS = 200
_MARKERS = 3
_LEAST_LEAD = 0.25


class Genes:
    """The values that the model reads, or else `X`, without the features with which one side was padded.

    Attributes
    ----------
    n_padded
        How many features are zero in the whole query, although at least ten of its cells should show them.
    padded
        Those features, with their `expected_cells`. Where a model's input was evidently padded, the rarer ones too.
    """

    def __init__(self, setup: Setup, cells: Cells, matches: np.ndarray | None) -> None:
        """`matches` are the rows of a reference cell for each query cell. Without them, the decoder stands in."""
        self._setup, self._cells = setup, cells
        self._matrices: list[Matrix] = []
        self.n_features = 0
        silent_genes = [pd.Series(dtype=float, index=pd.Index([], dtype=str))]
        for place, matrix in enumerate(expression_matrices(setup.cache)):
            silent = _never_seen(matrix, cells.query)
            if silent.all():  # a modality that the query lacks
                continue
            self.n_features += len(silent)
            dropped = _not_in_reference(matrix, cells)
            if silent.any():
                shares = self._decoded_shares(place) if matches is None else _shares(matrix, matches[:_SAMPLE])
                silent_genes.append(pd.Series(shares * len(cells.query), matrix.features.astype(str))[silent])
                if silent_genes[-1].max() >= _EXPECTED_CELLS:
                    dropped |= silent
            if dropped.any():
                matrix = matrix.select(np.flatnonzero(~dropped))
            self._matrices.append(matrix)
        expected = pd.concat(silent_genes).sort_index().sort_values(ascending=False, kind="stable")
        self.n_padded = int((expected >= _EXPECTED_CELLS).sum())
        if setup.model is None or self.n_padded < _SIGN_OF_PADDING:
            expected = expected.head(self.n_padded)
        self.padded = expected.to_frame("expected_cells").rename_axis("gene")

    def pca(self) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the reference and the query in one PCA that is fitted to both, or `None` if there are no values."""
        cells, half = self._cells, self._setup.preset.pca_cells // 2
        fitted = np.concatenate([side[:half] for side in cells.sides(np.arange(len(cells.rows)))])
        found = pca_of(self._setup.cache, self._matrices, cells.rows, fitted, USUAL_COMPONENTS)
        if found is None:
            return None
        reference, query = cells.sides(found.values)
        # An atlas that is shipped without its counts has only zeros here.
        return (reference, query) if all(np.ptp(side, axis=0).any() for side in (reference, query)) else None

    def markers(self, population: np.ndarray, *others: np.ndarray) -> str:
        """Name the genes that are high in the rows of a population, and low in each of the other groups of rows."""
        groups = [rows[:_MARKER_CELLS] for rows in (population, *others) if len(rows)]
        rows, matrix = np.unique(np.concatenate(groups)), self._matrices[0]
        values = fit_normalisation(matrix, rows, choose_genes=False, expect_counts=False)[1]
        own, *theirs = (values[np.searchsorted(rows, group)].mean(axis=0) for group in groups)
        lead = own - np.max(theirs, axis=0)
        # By its lead alone, a gene that every cell has plenty of would come before a specific one.
        merit = pd.Series(lead**3 / (own**2 + _LEAST_LEAD), matrix.features.astype(str))[lead > _LEAST_LEAD]
        return ", ".join(merit.sort_index().round(5).nlargest(_MARKERS).index)

    def _decoded_shares(self, place: int) -> np.ndarray:
        from vae_eval.models.passes import Draw, generate
        from vae_eval.models.runtime.tensors import array  # imports torch

        inputs, rows = self._setup.inputs, self._cells.query[:_SAMPLE]
        name = list(inputs.matrices)[place]
        shares = np.zeros(inputs.matrices[name].shape[1])

        def add(draw: Draw) -> None:
            shares[:] += -np.expm1(-np.abs(array(draw.likelihood.mean))).sum(axis=0) / len(rows)

        if "likelihood" not in inputs.model.limits:
            generate(inputs, name, rows, self._setup.rng(Stream.PADDED_GENES), add, from_prior=False)
        return shares


def _not_in_reference(matrix: Matrix, cells: Cells) -> np.ndarray:
    """Mark the features that are zero in the whole reference, if an outer join has evidently padded it.

    A missing type also has genes of its own, but they are few, or only its cells show them.
    """
    silent = _never_seen(matrix, cells.reference)
    if silent.all() or silent.mean() <= _MOST_OWN_GENES:
        return np.zeros_like(silent)
    seen = _seen(matrix.select(np.flatnonzero(silent)), np.sort(cells.query[:_SAMPLE]))
    n_common = (seen.sum(axis=0) >= _EXPECTED_CELLS).sum()
    return silent & (n_common > _MOST_OWN_GENES * len(silent)) & ((seen.sum(axis=1) > 0).mean() > 0.5)


def _seen(matrix: Matrix, rows: np.ndarray) -> np.ndarray | sparse.csr_array:
    return abs(matrix.read(rows)) > 0  # a dense outer join pads with NaN


def _never_seen(matrix: Matrix, rows: np.ndarray) -> np.ndarray:
    """Mark the features that are zero in all of these rows. Reading stops once each has been seen."""
    silent, rows = np.ones(matrix.shape[1], bool), np.sort(rows)
    for span in matrix.spans(len(rows)):
        silent &= np.asarray(_seen(matrix, rows[span]).sum(axis=0)).ravel() == 0
        if not silent.any():
            break
    return silent


def _shares(matrix: Matrix, rows: np.ndarray) -> np.ndarray:
    """Return the share of these rows, which may repeat, in which each feature is seen."""
    distinct, counts = np.unique(rows, return_counts=True)
    return counts / len(rows) @ _seen(matrix, distinct)
