"""Find a model's training cells in the data, by their names and their values."""

import numpy as np
import pandas as pd

from vae_eval.evaluate.setup.cache import Cache

# Different cells can have equal values by chance when they have fewer non-zero ones than this.
_DISTINCTIVE = 20


def trained_on(cache: Cache) -> tuple[np.ndarray, np.ndarray] | None:
    """Mark the cells that the model is known to have been trained on, and those known to be new to it.

    Returns `None` without a model, or if it has no record.
    """
    if cache.model is None or cache.model.training.cells is None:
        return None
    trained, absent = cache.get("trained on", lambda: _trained_on(cache))
    return trained, absent & ~possibly_trained(cache)


def _trained_on(cache: Cache) -> tuple[np.ndarray, np.ndarray]:
    inputs, names = cache.inputs, cache.data.obs_names
    training, held = inputs.model.training, cache.training_inputs
    assert training.cells is not None
    distinctive = sum(stats.detected for stats in inputs.stats.values()) >= _DISTINCTIVE

    def with_values_of(fingerprints: np.ndarray) -> np.ndarray:
        return pd.Index(inputs.fingerprints).isin(fingerprints)

    if held is inputs:
        trained = np.zeros(len(names), bool)
        trained[training.rows] = True
        trained |= with_values_of(inputs.fingerprints[trained]) & distinctive
        return trained, ~trained
    named = names.isin(training.cells)
    if held is not None:
        same = with_values_of(held.fingerprints[training.rows])
        # Under a training cell's name but with other values, a cell may be either an edit of it or a namesake.
        return same & (named | distinctive), ~named & ~same
    trained = named | (with_values_of(inputs.fingerprints[named]) & distinctive)
    if training.data is not None:
        return trained, ~trained & names.isin(training.data.obs_names)
    # Without their values, training cells that are not here by name could be here under another.
    absent = training.cells[~training.cells.isin(names)]
    if not named.any() and len(names) >= len(absent):
        return trained, trained
    return trained, ~trained & ~_contains_any(names, absent)


def possibly_trained(cache: Cache, *, outsiders: bool = True) -> np.ndarray:
    """Mark the cells that training may have seen, although the model's record does not list them."""
    training, names = cache.inputs.model.training, cache.data.obs_names
    if training.complete and training.doubtful.empty:
        return np.zeros(len(names), bool)
    own = pd.Index([]) if training.data is None else training.data.obs_names
    doubtful, among_own = names.isin(training.doubtful), names.isin(own)
    if (held := cache.training_inputs) is not None:
        fingerprints = pd.Index(cache.inputs.fingerprints)
        doubtful |= fingerprints.isin(held.fingerprints[own.isin(training.doubtful)])
        among_own = fingerprints.isin(held.fingerprints)
    return doubtful | ~among_own if outsiders and not training.complete else doubtful


def _contains_any(names: pd.Index, originals: pd.Index) -> np.ndarray:
    """Mark names that are one of `originals` with a prefix or suffix, as concatenation leaves them."""
    found = np.zeros(len(names), bool)
    if len(originals):
        for affix in (r"^[^-_:]*[-_:]", r"[-_:][^-_:]*$"):
            found |= names.str.replace(affix, "", regex=True).isin(originals)
    return found
