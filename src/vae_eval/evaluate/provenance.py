"""The record needed to get the same numbers again."""

import functools
import platform
import sys
from importlib import metadata
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

if TYPE_CHECKING:
    from vae_eval.evaluate.context import Context

_PACKAGES = {
    "vae_eval": "vae-eval", "anndata": "anndata", "mudata": "mudata", "numpy": "numpy", "scipy": "scipy",
    "pandas": "pandas", "numba": "numba", "sklearn": "scikit-learn", "igraph": "igraph", "torch": "torch",
    "scvi": "scvi-tools",
}  # fmt: skip


def describe(context: "Context") -> dict[str, Any]:
    """Describe the seed, samples, model, data and packages of a call. Digests ignore the order of cells."""
    data, model, names = context.data, context.model, context.name_hashes
    values = None
    if "inputs" in vars(context):
        values = _digest(context.inputs.fingerprints ^ names)
    elif "embedding" in vars(context):
        coordinates = np.ascontiguousarray(context.embedding.values, np.float32).view(np.uint32)
        weights = pd.util.hash_array(np.arange(1, coordinates.shape[1] + 1))
        values = _digest(np.einsum("ij,j->i", coordinates, weights) ^ names[context.cells])
    return {
        "seed": context.seed,
        "preset": context.preset.name,
        "sizes": dict(context.sizes),
        "model": model and {"class": model.name, "config": dict(model.config), "fingerprint": model.fingerprint()},
        "data": {"n_cells": data.n_obs, "n_features": data.n_vars, "cells": _digest(names), "fingerprint": values},
        "versions": {
            "python": platform.python_version(),
            **{package: _version(package) for module, package in _PACKAGES.items() if module in sys.modules},
        },
    }


_version = functools.cache(metadata.version)


def _digest(hashes: np.ndarray) -> str:
    return f"{int(pd.util.hash_array(hashes).sum()):016x}"
