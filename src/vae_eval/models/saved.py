"""Load a saved model without running code from its file."""

import importlib.util
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import anndata
import h5py
import numpy as np
import pandas as pd
import torch
from anndata.abc import CSRDataset

from vae_eval._compiling import import_compiling
from vae_eval._on_disk import Data, column_of, is_dask
from vae_eval.data.io.files import SCVI_FILE, data_beside, read_data
from vae_eval.data.io.pickled import read_pickled
from vae_eval.data.names import listing, positions
from vae_eval.data.storage.matrix import Matrix, dense
from vae_eval.data.storage.readers import in_memory
from vae_eval.data.storage.subset import Subset, rebuilt
from vae_eval.models.cvae.model import CVAE, DESCRIPTION_FILE

MINIFIED = "_scvi_adata_minify_type"  # the key of `uns` by which scvi-tools marks minified data

_SETUP_METHODS = ("setup_anndata", "setup_mudata")
_RENAMED = {"TorchMRVI": "MRVI"}  # since scvi-tools 1.4


def load(folder: str | os.PathLike[str], adata: Data | None = None, *, trust: bool = False) -> Any:
    """Load a saved scvi-tools model or :class:`CVAE` on the CPU, for evaluation. The data are not modified.

    A scvi-tools file is a pickle, which can hold code. It is read with torch's restricted loader, which admits only
    tensors, arrays, tables and activation functions.

    Parameters
    ----------
    folder
        What `model.save` wrote. For a scvi-tools model saved with a prefix, the file `<prefix>model.pt` in it.
    adata
        The data that a scvi-tools model was trained on, with the cells in their training order. Genes are matched
        by name, and further ones are ignored. Data that were saved with the model take precedence.
    trust
        Load a file that needs more than the ordinary types. Any code in it then runs.

    Returns
    -------
    The model, of the class that saved it.

    Examples
    --------
    >>> model.save("my_model")
    >>> model = ve.models.load("my_model", adata)
    """
    path = Path(folder).expanduser()
    if (path / DESCRIPTION_FILE).exists():
        return CVAE.load(path)
    file = path / SCVI_FILE if path.is_dir() else path
    if not file.is_file() or not file.name.endswith(SCVI_FILE):
        others = f", or one of its files {listing(files)}" if (files := sorted(path.glob(f"*{SCVI_FILE}"))) else ""
        raise ValueError(f"{str(path)!r} holds no saved model. Pass the folder that model.save() wrote{others}.")
    import_scvi()
    saved = read_pickled(file, trust=trust)
    try:
        registry = saved["attr_dict"]["registry_"]
        genes = saved["var_names"]
        name = registry["model_name"]
        setup = registry.get("setup_method_name", _SETUP_METHODS[0])
    except (KeyError, TypeError, IndexError) as error:
        raise ValueError(
            f"{str(file)!r} is not a scvi-tools model of one data set. Pass any other VAE to ve.models.wrap."
        ) from error
    family = _family(name, setup)
    for saved_data in data_beside(file):
        adata = read_data(saved_data)
    wanted = "MuData" if setup == "setup_mudata" else "AnnData"
    if type(adata).__name__ != wanted:
        raise TypeError(f"This {name} model was trained on a {wanted}, and was saved without it. Pass that {wanted}.")
    return _load_with_scvi(family, saved, _model_data(adata, genes, registry))


def import_scvi() -> ModuleType:
    """Import scvi-tools, or say how to get it."""
    if importlib.util.find_spec("scvi") is None:
        raise ModuleNotFoundError(
            "This needs scvi-tools, which comes with the extra vae-eval[scvi]. "
            "In a clone of vae-eval, run: pip install '.[scvi]'",
            name="scvi",
        )
    return import_compiling("scvi")


def _family(name: str, setup: str) -> Any:
    scvi = import_scvi()
    name = _RENAMED.get(str(name), str(name))
    family = vars(scvi.model).get(name) or vars(scvi.external).get(name)
    if not isinstance(family, type) or not issubclass(family, scvi.model.base.BaseModelClass):
        raise ValueError(f"scvi-tools has no model {name!r}. Load it with its class, and pass that to the tool.")
    if not hasattr(family, "get_latent_representation"):
        raise TypeError(
            f"This is a {name} model, which has no latent representation of cells to evaluate. "
            "If it was built from another model, such as SCVI, pass that one."
        )
    if setup not in _SETUP_METHODS:
        raise ValueError(f"This model was set up by {setup!r}. Load it with {name}.load, and pass that to the tool.")
    return family


def _model_data(data: Data, genes: Any, registry: Mapping[str, Any]) -> Data:
    """Return data for scvi-tools to write to: the model's genes, in the cells whose categories it knows."""
    known = np.ones(data.n_obs, bool)
    fields = registry["field_registries"]
    covariates = fields.get("extra_categorical_covs", {}).get("state_registry", {})
    batches = fields.get("batch", {}).get("state_registry", {})
    levels = {batches.get("original_key"): batches.get("categorical_mapping"), **covariates.get("mappings", {})}
    for key in filter(data.obs.__contains__, levels):
        known &= column_of(data.obs, key).isin(levels[key]).to_numpy()
    cells = data.obs_names[known] if known.any() and not known.all() else None
    if isinstance(data, anndata.AnnData):
        return _subset(data, genes, cells, "adata")
    mods = genes if isinstance(genes, Mapping) else {name: mod.var_names for name, mod in data.mod.items()}
    positions(pd.Index(list(mods)), pd.Index(list(data.mod)), "modalities", "mdata.mod")
    proteins = fields.get("proteins", {}).get("data_registry", {}).get("mod_key")
    # scvi-tools fits the proteins' background to a table in memory.
    mdata = type(data)(
        {name: _subset(data[name], mods[name], cells, f"mdata[{name!r}]", load=name == proteins) for name in mods}
    )
    mdata.obs = data.obs.loc[mdata.obs_names]
    if MINIFIED in data.uns:
        mdata.uns[MINIFIED] = data.uns[MINIFIED]
        rows = positions(mdata.obs_names, data.obs_names, "cells", "mdata.obs")
        for key in data.obsm.keys() & {field["data_registry"].get("attr_key") for field in fields.values()}:
            mdata.obsm[key] = np.asarray(data.obsm[key])[rows]
    return mdata


def _subset(
    adata: anndata.AnnData, genes: Any, cells: pd.Index | None, owner: str, *, load: bool = False
) -> anndata.AnnData:
    """Share the matrices where all of them are wanted. Otherwise copy the wanted part, unless it is on disk."""
    uns = {name: value for name, value in adata.uns.items() if name == MINIFIED}
    rows = None if cells is None else np.flatnonzero(adata.obs_names.isin(cells))
    columns = np.arange(adata.n_vars)
    if not np.array_equal(genes, adata.var_names):
        columns = positions(pd.Index(genes), adata.var_names, "genes", f"{owner}.var_names")

    def values(matrix: Matrix) -> Any:
        source = matrix.source
        chosen = matrix.select(columns)
        if in_memory(source):
            source = source if rows is None else source[rows]
            return source if chosen is matrix else source[:, columns]
        if load:
            return dense(chosen.read(np.arange(adata.n_obs) if rows is None else rows))
        is_whole = rows is None and chosen.rows is None and chosen.columns is None
        # scvi-tools reads these kinds a few rows at a time.
        readable = isinstance(source, CSRDataset | h5py.Dataset) or is_dask(source)
        return source if is_whole and readable else Subset(matrix, rows, columns)

    return rebuilt(adata, rows, columns, values, uns)


def _load_with_scvi(family: Any, saved: Mapping[str, Any], data: Data) -> Any:
    """Save the checked content again and load that, since scvi-tools' loader is unrestricted."""
    import pyro

    state = np.random.get_state()
    try:
        # Loading a model in Pyro clears the global parameters. Its latent needs only the module's own.
        with tempfile.TemporaryDirectory() as folder, torch.random.fork_rng([]), pyro.get_param_store().scope():
            torch.save(saved, Path(folder) / SCVI_FILE)
            return family.load(folder, data, accelerator="cpu")
    except (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(
            f"The saved {family.__name__} model does not fit these data: {error} "
            "Pass data with the layer and the obs columns that it was set up with."
        ) from error
    finally:
        np.random.set_state(state)
