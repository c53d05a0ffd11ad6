"""Store a result with the record that is needed to get the same numbers again."""

import functools
import platform
import sys
from importlib import metadata
from typing import Any

import numpy as np
import pandas as pd

from vae_eval.data.names import name_hashes
from vae_eval.evaluate.setup.setup import Setup
from vae_eval.results import Result, store

_PACKAGES = {
    "vae_eval": "vae-eval", "anndata": "anndata", "mudata": "mudata", "numpy": "numpy", "scipy": "scipy",
    "pandas": "pandas", "numba": "numba", "sklearn": "scikit-learn", "igraph": "igraph", "torch": "torch",
    "scvi": "scvi-tools",
}  # fmt: skip


def store_result[R: Result](setup: Setup, result: R) -> R:
    """Add the provenance to a finished result and its parts, and write it to the data."""
    record = describe(setup)
    results: list[Result] = [result, *result.parts.values()]
    for part in results:
        part.provenance = record | part.provenance
    if setup.cache.layer is not None:
        result.params["layer"] = setup.cache.layer
    result.notes = {**setup.notes, **result.notes}
    return store.write(setup.data, result, setup.key_added)


def describe(setup: Setup) -> dict[str, Any]:
    """Describe the seed, samples, model, data and packages of a call. Digests ignore the order of cells."""
    data, model, names = setup.data, setup.model, setup.cache.name_hashes
    values = None
    if model is not None:
        values = _digest(setup.inputs.fingerprints ^ names)
    elif setup.use_rep is not None:
        coordinates = np.ascontiguousarray(setup.embedding.values, np.float32).view(np.uint32)
        weights = pd.util.hash_array(np.arange(1, coordinates.shape[1] + 1))
        values = _digest(np.einsum("ij,j->i", coordinates, weights) ^ names[setup.cells])
    columns = {"labels": setup.label_key, "batches": setup.batch_key}
    digests = {role: column_digest(setup, key) for role, key in columns.items() if key is not None}
    return {
        "seed": setup.seed,
        "preset": setup.preset.name,
        "sizes": dict(sorted(setup.sizes.items())),
        "model": model and {"class": model.name, "config": dict(model.config), "fingerprint": model.fingerprint()},
        "data": {
            "n_cells": data.n_obs,
            "n_features": data.n_vars,
            "cells": _digest(names),
            "fingerprint": values,
            **digests,
        },
        "versions": {
            "python": platform.python_version(),
            **{package: _version(package) for module, package in _PACKAGES.items() if module in sys.modules},
        },
    }


def column_digest(setup: Setup, key: str) -> str:
    """Digest which cell has which value in an `obs` column."""
    labels = setup.cache.labels(key)
    return _digest(name_hashes(pd.Index([*labels.names, ""]))[labels.codes] + 3 * setup.cache.name_hashes)


_version = functools.cache(metadata.version)


def _digest(hashes: np.ndarray) -> str:
    return f"{int(pd.util.hash_array(hashes).sum()):016x}"
