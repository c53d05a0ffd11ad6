"""Check a call's arguments and resolve them into its `Setup`, before any costly work."""

from collections.abc import Mapping, Sequence

import anndata
import numpy as np

from vae_eval._on_disk import Data
from vae_eval.data import labels
from vae_eval.data.names import UnknownKeyError, lookup, obs_column
from vae_eval.evaluate.setup.cache import Cache
from vae_eval.evaluate.setup.conditions import ScreenKeys
from vae_eval.evaluate.setup.presets import SINGLE_TOOL, Preset
from vae_eval.evaluate.setup.setup import Setup
from vae_eval.results import store

Seed = int | np.random.Generator | None

_CUSTOMARY = {"label_key": labels.CELL_TYPE_COLUMNS, "batch_key": labels.BATCH_COLUMNS}


def resolve(
    data: Data,
    model: object = None,
    *,
    use_rep: str | None = None,
    layer: str | None = None,
    split_key: str | None = None,
    trust_split: bool = False,
    screen: ScreenKeys | None = None,
    query: tuple[str, object] | None = None,
    preset: Preset = SINGLE_TOOL,
    key_added: str | None = None,
    rng: Seed = 0,
    **keys: str | None,
) -> Setup:
    """Make the setup of a call. `keys` are `label_key` and `batch_key`, if the tool uses them; `None` is chosen."""
    if not isinstance(data, anndata.AnnData) and not hasattr(data, "mod"):
        raise TypeError(f"The first argument must be an AnnData or a MuData, not {type(data).__name__}.")
    if data.n_obs == 0:
        raise ValueError("The data hold no cells. Check the filter that made them.")
    if model is not None and use_rep is not None:
        raise ValueError("Pass either a model or use_rep, not both: use_rep replaces the model.")
    if not isinstance(trust_split, bool | np.bool_):
        raise TypeError(f"trust_split must be True or False, not {trust_split!r}. Name the column with split_key.")
    store.check_key(key_added)
    store.entries(data)
    if layer is not None:
        _check_layer(data, layer)
    seed = int(rng) if isinstance(rng, int | np.integer) else int(np.random.default_rng(rng).integers(2**63))
    if seed < 0:
        raise ValueError(f"rng must be a seed of 0 or more, or a Generator, not {rng}.")

    adapter = None
    if model is not None:
        from vae_eval.models.resolve import adapter_for  # imports torch

        adapter = adapter_for(model, data)
    cache = Cache(data, adapter, layer)
    chosen, notes = choose_keys([cache], keys, reserved=None if screen is None else screen.perturbation_key)
    for key in () if screen is None else filter(None, (screen.perturbation_key, screen.groupby)):
        obs_column(data, key)
    cache.split(split_key)
    return Setup(
        cache,
        seed,
        preset,
        use_rep=use_rep,
        label_key=chosen.get("label_key"),
        batch_key=chosen.get("batch_key"),
        split_key=split_key,
        trust_split=trust_split,
        screen=screen,
        query=query,
        key_added=key_added,
        notes=notes,
    )


def choose_keys(
    caches: Sequence[Cache], keys: Mapping[str, str | None], reserved: str | None = None
) -> tuple[dict[str, str | None], dict[str, str]]:
    """Take each key as given, else from a model's own setup, else by its customary name. Also return notes on that.

    A `reserved` column has another role in the call, and is never chosen.
    """
    chosen, notes = dict(keys), {}
    for argument, given in keys.items():
        cell_types = argument == "label_key"
        if given is not None:
            caches[0].labels(given, cell_types=cell_types)
            continue
        for cache, key, why in _options(caches, argument):
            if key == reserved or len((values := cache.labels(key, cell_types=cell_types)).names) < 2:
                continue
            if not (cell_types and labels.are_numbers(values)):
                chosen[argument], notes[argument] = key, f"Used obs[{key!r}] as {argument}, since {why}."
                break
            notes[argument] = (
                f"obs[{key!r}] was not used, since it looks like cluster numbers. "
                f"If they are cell types, pass label_key={key!r}."
            )
    return chosen, notes


def _check_layer(data: Data, layer: str) -> None:
    tables = list(getattr(data, "mod", {"": data}).values())
    try:
        lookup({name: None for adata in tables for name in adata.layers}, layer, "adata.layers")
    except UnknownKeyError as error:
        if all(adata.raw is None for adata in tables):
            raise
        raise UnknownKeyError(f"{error} If the counts are in adata.raw, pass adata.raw.to_adata().") from None


def _options(caches: Sequence[Cache], argument: str) -> list[tuple[Cache, str, str]]:
    data = caches[0].data
    tables = [data.obs, *(mod.obs for mod in getattr(data, "mod", {}).values())]
    registered = [(cache, getattr(cache.model, argument, None)) for cache in caches]
    customary = [key for obs in tables for key in labels.customary_columns(obs, _CUSTOMARY[argument])]
    return [
        *((c, key, "the model was set up with it") for c, key in registered if key and any(key in t for t in tables)),
        *((caches[0], key, "its name is customary") for key in customary),
    ]
