"""`pp.variable_genes`."""

import anndata
import numpy as np
import pandas as pd

from vae_eval._call import one_call
from vae_eval.data.names import obs_column
from vae_eval.data.perturbations import Control, Perturbations, read_perturbations
from vae_eval.data.splits import read_split
from vae_eval.data.storage.matrix import Matrix
from vae_eval.evaluate.perturbation.inputs.screen import FEWEST_CELLS, gene_responses
from vae_eval.evaluate.setup.preprocessing import Normalised, with_variable_genes
from vae_eval.metrics.perturbation.pseudobulks import Cells, Pseudobulks, Scaling

_MOST_RESPONDING, _MOST_CONDITIONS = 2_000, 500


@one_call()
def variable_genes(
    adata: anndata.AnnData,
    *,
    layer: str | None = None,
    split_key: str | None = None,
    perturbation_key: str | None = None,
    control: Control = None,
    sep: str | None = None,
) -> pd.Index:
    """Choose the 2,000 most variable genes to train on, without looking at held-out cells.

    Genes are ranked by their dispersion among genes of similar mean, as for the PCA baseline.
    The data are not modified.

    Parameters
    ----------
    adata
        Raw counts.
    layer
        The layer with the counts, in place of `X`.
    split_key
        The `obs` column whose `train` cells are used. By default `"split"`; without that, all cells are.
    perturbation_key, control, sep
        The `obs` column of perturbations. Their measured targets are kept too, and so are up to 2,000 genes that
        respond in the training cells. Dispersion misses many of these, and a model cannot pass without them.

    Returns
    -------
    The genes' names, in the order of `adata.var_names`. Genes that are constant in those cells are left out.

    Examples
    --------
    >>> subset = adata[:, ve.pp.variable_genes(adata)].copy()
    """
    if not isinstance(adata, anndata.AnnData):
        raise TypeError(f"Genes are chosen in one AnnData, not in a {type(adata).__name__}. Pass the RNA counts.")
    matrix = Matrix.of(adata, layer)
    rows = np.arange(adata.n_obs)
    if (roles := read_split(adata, split_key, strict=True)) is not None:
        rows = rows[roles == "train"]
    if len(rows) < 2:
        raise ValueError(f"Genes cannot be chosen from {len(rows)} training cells. Check the split.")
    chosen = np.zeros(adata.n_vars, bool)
    chosen[with_variable_genes(Normalised(matrix, "counts"), rows).genes] = True
    if perturbation_key is not None:
        column = obs_column(adata, perturbation_key)
        where = f"obs[{perturbation_key!r}]"
        perturbations = read_perturbations(column, adata.var_names, where, control, sep)
        chosen |= adata.var_names.isin(set().union(*perturbations.targets))
        chosen[_responding(matrix, perturbations, rows)] = True
    return adata.var_names[chosen]


def _responding(matrix: Matrix, perturbations: Perturbations, rows: np.ndarray) -> np.ndarray:
    """Find the genes with the largest significant shifts in these cells, over the conditions with the most cells."""
    codes = perturbations.conditions(None)[2][rows]
    sizes = np.bincount(codes[codes >= 0])
    tested = np.argsort(-sizes, kind="stable")[: min(_MOST_CONDITIONS, (sizes >= FEWEST_CELLS).sum())]
    groups = np.full(matrix.shape[0], -1)
    groups[rows] = np.where(perturbations.is_control[rows], len(tested), pd.Index(tested).get_indexer(codes))
    if not len(tested) or (groups == len(tested)).sum() < FEWEST_CELLS:
        return tested[:0]
    bulks = Pseudobulks(Cells(matrix, Scaling(), slice(None)), groups, len(tested) + 1)
    everywhere, controls = np.ones(matrix.shape[1], bool), np.array([len(tested)])
    response = sum(gene_responses(bulks, row, controls, everywhere)[0] for row in np.arange(len(tested))[:, None])
    return np.argsort(-response, kind="stable")[: min(_MOST_RESPONDING, np.count_nonzero(response))]
