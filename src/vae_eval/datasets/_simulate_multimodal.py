"""Paired modalities drawn from one known latent."""

from __future__ import annotations  # so that inspect.signature does not need the names that are imported for typing

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING

import anndata
import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import softmax

from vae_eval._docs import shared_params
from vae_eval.data.names import listing
from vae_eval.kernels.threads import spans

if TYPE_CHECKING:
    from mudata import MuData

# Features, and the typical total count of a cell.
_SIZES = {"rna": (300, 1500), "atac": (600, 120), "protein": (30, 2000)}
_INVERSE_DISPERSION = 10.0
_TYPE_SPREAD = 2.0
_BLOCK_CELLS = 10_000


@shared_params
def simulate_multimodal(
    n_cells: int = 2000,
    *,
    modalities: Sequence[str] = ("rna", "protein"),
    n_cell_types: int = 6,
    n_latent: int = 10,
    noise: float = 0.5,
    rng: int | np.random.Generator | None = 0,
) -> MuData:
    """Simulate cells measured in several modalities, with a known shared latent.

    A cell's latent is its type's centre plus standard normal variation. Each modality sees that latent with
    independent `noise`, and turns it into negative binomial counts (`rna`, `protein`) or open regions (`atac`).

    Parameters
    ----------
    n_cells
        The number of cells, each present in every modality.
    modalities
        Two or more of `"rna"`, `"atac"` and `"protein"`.
    n_cell_types
        The number of cell types, of equal expected size.
    n_latent
        The dimensions of the latent.
    noise
        The standard deviation of what each modality adds to the latent, where 1 is the variation within a type.
    {rng}

    Returns
    -------
    A MuData with `obs["cell_type"]` and the shared latent in `obsm["X_true"]`. Each modality holds counts in `X`,
    and its noisy latent in `obsm["X_latent"]`: what a perfect encoder of that modality would recover.

    Examples
    --------
    >>> list(ve.datasets.simulate_multimodal(100, modalities=["rna", "atac"]).mod)
    ['rna', 'atac']
    """
    import mudata

    if len(set(modalities)) < 2 or not set(modalities) <= set(_SIZES):
        raise ValueError(f"modalities must be two or more of {listing(_SIZES)}, not {modalities!r}.")
    if min(n_cells, n_cell_types, n_latent) < 1 or not 0 <= noise < np.inf:
        raise ValueError("n_cells, n_cell_types and n_latent must be at least 1, and noise a number of 0 or more.")
    shared, *streams = np.random.default_rng(rng).spawn(1 + len(_SIZES))
    centres = shared.normal(0, _TYPE_SPREAD, (n_cell_types, n_latent))
    types = shared.integers(n_cell_types, size=n_cells)
    latent = (centres[types] + shared.standard_normal((n_cells, n_latent))).astype(np.float32)
    labels = pd.Categorical.from_codes(types, pd.Index([f"type_{i}" for i in range(n_cell_types)], dtype=object))
    obs = pd.DataFrame({"cell_type": labels}, pd.Index([f"cell_{i}" for i in range(n_cells)], dtype=object))
    generators = dict(zip(_SIZES, streams, strict=True))
    measured = {name: _simulate_modality(name, latent, noise, obs, generators[name]) for name in modalities}
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # mudata 0.3 warns of its own default
        mdata = mudata.MuData(measured)
    mdata.obs["cell_type"] = labels
    mdata.obsm["X_true"] = latent
    return mdata


def _simulate_modality(
    name: str, latent: np.ndarray, noise: float, obs: pd.DataFrame, rng: np.random.Generator
) -> anndata.AnnData:
    n_features, total = _SIZES[name]
    n_cells, n_latent = latent.shape
    noisy_latent = (latent + rng.normal(0, noise, latent.shape)).astype(np.float32)
    loadings = rng.normal(0, 0.5 / np.sqrt(n_latent), (n_latent, n_features))
    abundance = rng.standard_normal(n_features)
    depth = total * rng.lognormal(0, 0.3, (n_cells, 1))
    blocks = []
    for cells in spans(n_cells, _BLOCK_CELLS):
        rate = depth[cells] * softmax(noisy_latent[cells] @ loadings + abundance, axis=1)
        counts = rng.poisson(rng.gamma(_INVERSE_DISPERSION, rate / _INVERSE_DISPERSION))
        blocks.append(sparse.csr_matrix(counts > 0 if name == "atac" else counts, dtype=np.float32))
    values = sparse.vstack(blocks, format="csr")
    var = pd.DataFrame(index=pd.Index([f"{name}_{i}" for i in range(n_features)], dtype=object))
    # scvi-tools takes proteins only as a dense array.
    values = values.toarray() if name == "protein" else values
    return anndata.AnnData(values, obs.copy(), var, obsm={"X_latent": noisy_latent})
