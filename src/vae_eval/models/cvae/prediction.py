"""The counterfactual cells of `CVAE.predict`."""

from collections.abc import Sequence

import anndata
import numpy as np
import pandas as pd
from scipy import sparse

from vae_eval._on_disk import loaded
from vae_eval.data.labels import encode
from vae_eval.data.names import name_hashes, obs_column, random_order
from vae_eval.data.perturbations import MOST_CONDITIONS, text_of
from vae_eval.data.splits import SPLIT_COLUMN
from vae_eval.models.counterfactual import decoded_cells
from vae_eval.models.cvae.conditions import Vocabulary
from vae_eval.models.inputs import Inputs
from vae_eval.models.interface import Adapter


def counterfactual_cells(
    model: Adapter,
    vocabulary: Vocabulary,
    adata: anndata.AnnData,
    perturbations: str | Sequence[str] | None,
    n_cells: int | None,
    sample: bool,
    rng: np.random.Generator,
) -> anndata.AnnData:
    """Decode a sample of the control cells under each perturbation."""
    if not isinstance(adata, anndata.AnnData):
        raise TypeError(f"The CVAE predicts from one AnnData, not from a {type(adata).__name__}. Pass the RNA counts.")
    if n_cells is not None and (not isinstance(n_cells, int | np.integer) or n_cells < 1):
        raise ValueError(f"n_cells must be a whole number of 1 or more, or None for all controls, not {n_cells!r}.")
    key, naming = vocabulary.key, vocabulary.naming
    labels = encode(obs_column(adata, key), f"values of obs[{key!r}]", most=MOST_CONDITIONS)
    if perturbations is None:
        wanted = [name for name in labels.names if not vocabulary.skip_reason(naming.targets(name))]
    else:
        wanted = list(dict.fromkeys(map(text_of, np.atleast_1d(np.asarray(perturbations, object)))))
    for name in wanted:
        if reason := vocabulary.skip_reason(naming.targets(name)):
            raise ValueError(f"{name!r} cannot be predicted: {reason}. Leave it out, or train with embeddings for it.")
    inputs = Inputs(model, adata)
    inputs.check(None)
    is_control = np.array([not naming.targets(name) for name in labels.names] + [False])[labels.codes]
    controls = np.flatnonzero(is_control & inputs.present("X"))
    if not len(controls) or not wanted:
        raise ValueError(f"Predicting needs a perturbation, and control cells with counts in obs[{key!r}]. Pass both.")
    inputs.require_readable(controls)
    controls = controls[random_order(name_hashes(adata.obs_names[controls]), rng)[:n_cells]]
    values = vocabulary.rows([naming.targets(name) for name in wanted])
    counts = sparse.vstack(decoded_cells(inputs, key, controls, values, rng, sample=sample), "csr")

    obs = loaded(adata.obs).iloc[np.tile(controls, len(wanted))].drop(columns=SPLIT_COLUMN, errors="ignore")
    obs = obs.assign(**{key: pd.Categorical(np.repeat(wanted, len(controls)), wanted), "control_cell": obs.index})
    obs.index = pd.Index([f"{cell}:{name}" for cell, name in zip(obs.index, obs[key], strict=True)])
    return anndata.AnnData(sparse.csr_matrix(counts), obs, pd.DataFrame(index=model.modalities[0].features))
