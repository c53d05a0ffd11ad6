"""The modalities of a data set as alignment sees them: matched by cell name, each with its embedding and values."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from vae_eval._on_disk import has_x
from vae_eval.data.matrix import Matrix
from vae_eval.data.names import listing, lookup, positions, unknown_key
from vae_eval.evaluate.context import Context

Reps = str | Sequence[str] | Mapping[str, str]

FUSED = (
    "A fused embedding puts every cell on its own partner, so it would score perfectly whatever the model. "
    "Encode each modality by itself, and store the result in that modality's obsm."
)


@dataclass(eq=False)
class View:
    """One modality. `present` and all row numbers refer to the rows of the whole data set.

    `matrix` and `read` give its measured values, where there are any. `points` is its embedding, in the rows
    that were asked for.
    """

    name: str
    present: np.ndarray
    matrix: Matrix | None = None
    read: Callable[[np.ndarray], Any] = field(default=np.asarray, repr=False)
    points: np.ndarray | None = None


def find_views(context: Context, use_rep: Reps | None, modalities: Sequence[str] | None) -> list[View]:
    """List the modalities to compare, with their embeddings if `use_rep` names them."""
    data = context.data
    if isinstance(modalities, str):
        raise TypeError(f"modalities must list two or more names, not the one string {modalities!r}.")
    keys = (
        use_rep.values()
        if isinstance(use_rep, Mapping)
        else use_rep
        if isinstance(use_rep, list | tuple)
        else [use_rep]
    )
    if use_rep is not None and (others := [key for key in keys if not isinstance(key, str)]):
        raise TypeError(
            f"use_rep takes obsm keys, not {type(others[0]).__name__}. Store the values in obsm, and name them."
        )
    if context.model is not None:
        views = _model_views(context, modalities)
    elif hasattr(data, "mod") and not _are_shared_keys(data, use_rep):
        views = _modality_views(data, use_rep, modalities)
    else:
        views = _column_views(context, use_rep, modalities)
    if not any((a.present & b.present).any() for a, b in itertools.combinations(views, 2)):
        raise ValueError(
            f"No cell was measured in two of {listing(view.name for view in views)}: they have no shared cell names "
            "with values in both. Pass paired data, with the same name for a cell in every modality."
        )
    widths = {view.name: view.points.shape[1] for view in views if view.points is not None}
    if len(set(widths.values())) > 1:
        sizes = ", ".join(f"{name!r} has {width}" for name, width in widths.items())
        raise ValueError(
            f"The embeddings differ in their number of dimensions ({sizes}), so they do not share a space. "
            "Pass the latents of one model, not a separate reduction of each modality."
        )
    return views


def _chosen(wanted: Sequence[str] | None, known: Sequence[str], where: str) -> list[str]:
    names = list(known if wanted is None else wanted)
    for name in names:
        if name not in known:
            raise unknown_key(name, where, known)
    if len(names) < 2 or len(set(names)) < len(names):
        raise ValueError(f"Alignment needs two or more different modalities, but got {listing(names) or 'none'}.")
    return names


def _model_views(context: Context, modalities: Sequence[str] | None) -> list[View]:
    inputs = context.inputs
    return [
        View(name, inputs.present(name), inputs.matrices[name], functools.partial(inputs.read, name))
        for name in _chosen(modalities, list(inputs.matrices), "the model's modalities")
    ]


def _are_shared_keys(mdata: Any, use_rep: Reps | None) -> bool:
    # Under each modality's name, mdata.obsm holds only a mask of its cells.
    return isinstance(use_rep, list | tuple) and all(key in mdata.obsm and key not in mdata.mod for key in use_rep)


def _column_views(context: Context, use_rep: Reps | None, modalities: Sequence[str] | None) -> list[View]:
    """Take several keys of one `obsm`, whose rows are paired already."""
    if use_rep is None or isinstance(use_rep, str):
        raise ValueError(
            "On a plain AnnData, use_rep must be a pair of obsm keys, one per modality, such as ('X_rna', 'X_atac')."
        )
    keys = list(use_rep.values() if isinstance(use_rep, Mapping) else use_rep)
    if len(keys) > 1 and keys.count(keys[0]) == len(keys):
        raise ValueError(f"use_rep gives the same embedding, {keys[0]!r}, for each modality. {FUSED}")
    key_of = _keys_by_name(use_rep, list(modalities or (use_rep if isinstance(use_rep, Mapping) else keys)))
    everyone = np.ones(context.data.n_obs, bool)
    return [
        View(name, everyone, points=_embedding(context.data, key_of[name])) for name in _chosen(None, [*key_of], "")
    ]


def _modality_views(mdata: Any, use_rep: Reps | None, modalities: Sequence[str] | None) -> list[View]:
    wanted = list(use_rep) if modalities is None and isinstance(use_rep, Mapping) else modalities
    names = _chosen(wanted, list(mdata.mod), "mdata.mod")
    if isinstance(use_rep, str) and use_rep in mdata.obsm and not any(use_rep in mdata[name].obsm for name in names):
        raise ValueError(f"{use_rep!r} is in mdata.obsm, so it is one embedding for all modalities. {FUSED}")
    cells = {name: mdata[name].obs_names for name in names}
    for name, own in cells.items():
        if not own.is_unique:
            raise ValueError(
                f"mdata[{name!r}] has duplicated cell names ({listing(own[own.duplicated()].unique())}), so its cells "
                "cannot be paired by name. Make the names unique, in the same way in every modality."
            )
    if not any((len(a) and a.equals(b)) or a.isin(b).any() for a, b in itertools.combinations(cells.values(), 2)):
        examples = "; ".join(f"{name!r} has {listing(own[:2])}" for name, own in cells.items())
        raise ValueError(
            f"The modalities have no shared cell names, and cells pair by name ({examples}). "
            "Give each cell the same name in every modality."
        )
    key_of = {} if use_rep is None else _keys_by_name(use_rep, names)
    return [_modality_view(mdata, name, key_of.get(name)) for name in names]


def _modality_view(mdata: Any, name: str, key: str | None) -> View:
    adata, owner = mdata[name], f"mdata[{name!r}]"
    own, in_order = np.arange(mdata.n_obs), adata.obs_names.equals(mdata.obs_names)
    if not in_order:
        rows = positions(adata.obs_names, mdata.obs_names, "cells", "mdata.obs (is a call of mdata.update() due?)")
        own[:], own[rows] = -1, np.arange(adata.n_obs)
    view = View(name, own >= 0)
    if has_x(adata):
        matrix = view.matrix = Matrix.of(adata, owner=owner)
        view.read = lambda rows: matrix.read(own[rows])
    if key is not None:
        if key != "X":
            lookup(adata.obsm, key, f"{owner}.obsm")
        try:
            view.points = _embedding(adata, key)[slice(None) if in_order else own]
        except ValueError as error:
            raise ValueError(f"In {owner}: {error}") from None
    return view


def _keys_by_name(use_rep: Reps, names: list[str]) -> dict[str, str]:
    if isinstance(use_rep, Mapping):
        return {name: lookup(use_rep, name, "use_rep") for name in names}
    keys = [use_rep] * len(names) if isinstance(use_rep, str) else list(use_rep)
    if len(keys) != len(names):
        raise ValueError(f"use_rep has {len(keys)} keys for the modalities {listing(names)}. Give one for each.")
    return dict(zip(names, keys, strict=True))


def _embedding(adata: Any, key: str) -> np.ndarray:
    """Read and check an embedding, in the order of its own rows."""
    own = Context(adata)
    own.cells = np.arange(adata.n_obs)
    return own.stored_embedding(key).values
