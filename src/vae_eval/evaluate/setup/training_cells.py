"""Find a model's training cells in the data, by their names and their values."""

import numpy as np
import pandas as pd

from vae_eval.evaluate.setup.cache import Cache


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
    training, stored = inputs.model.training, cache.training_inputs
    assert training.cells is not None
    distinctive = inputs.distinctive

    def with_values_of(fingerprints: np.ndarray) -> np.ndarray:
        return pd.Index(inputs.fingerprints).isin(fingerprints)

    if stored is inputs:
        trained = np.zeros(len(names), bool)
        trained[training.rows] = True
        trained |= with_values_of(inputs.fingerprints[trained]) & distinctive
        return trained, ~trained
    named = names.isin(training.cells)
    if stored is not None:
        same = with_values_of(stored.fingerprints[training.rows])
        # Under a training cell's name but with other values, a cell may be either an edit of it or a namesake.
        return same & (named | distinctive), ~named & ~same
    # Where more cells bear a name than were trained on under it, nothing says which were.
    namesakes = np.zeros(len(names), bool)
    if not names.is_unique:
        different = pd.Series(inputs.fingerprints, names).groupby(level=0).nunique()
        namesakes = named & names.isin(
            different.index[different > training.cells.value_counts().reindex(different.index)]
        )
    named &= ~namesakes
    trained = named | (with_values_of(inputs.fingerprints[named]) & distinctive)
    if training.data is not None:
        return trained, ~trained & ~namesakes & names.isin(training.data.obs_names)
    # Without their values, training cells that are not here by name could be here under another.
    absent = training.cells[~training.cells.isin(names)]
    if not named.any() and len(names) >= len(absent):
        return trained, trained
    return trained, ~trained & ~namesakes & ~_contains_any(names, absent)


def possibly_trained(cache: Cache) -> np.ndarray:
    """Mark the cells that training may have seen, although the model's record does not list them."""
    training, names = cache.inputs.model.training, cache.data.obs_names
    if training.complete and training.doubtful.empty:
        return np.zeros(len(names), bool)
    doubtful = names.isin(training.doubtful)
    if (stored := cache.training_inputs) is not None:
        fingerprints = pd.Index(cache.inputs.fingerprints)
        doubtful |= fingerprints.isin(stored.fingerprints[stored.data.obs_names.isin(training.doubtful)])
    return doubtful if training.complete else doubtful | ~in_model_data(cache)


def in_model_data(cache: Cache) -> np.ndarray:
    """Mark the cells of the data that the model holds."""
    data, stored = cache.inputs.model.training.data, cache.training_inputs
    if stored is cache.inputs or data is None:
        return np.full(cache.data.n_obs, data is not None)
    if stored is None:
        return cache.data.obs_names.isin(data.obs_names)
    return pd.Index(cache.inputs.fingerprints).isin(stored.fingerprints)


def _contains_any(names: pd.Index, originals: pd.Index) -> np.ndarray:
    """Mark names that are one of `originals` with a prefix or suffix, as concatenation leaves them."""
    matches = np.zeros(len(names), bool)
    if len(originals):
        for affix in (r"^[^-_:]*[-_:]", r"[-_:][^-_:]*$"):
            matches |= names.str.replace(affix, "", regex=True).isin(originals)
    return matches
