"""The modalities of a data set as alignment sees them: matched by cell name, each with its embedding and values."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from vae_eval._on_disk import Data, has_x
from vae_eval.data.names import listing, lookup, modality_rows, positions, unknown_key
from vae_eval.data.panels import Panels, find_panels
from vae_eval.data.storage.matrix import Matrix
from vae_eval.evaluate.setup.embedding import read_embedding
from vae_eval.evaluate.setup.setup import Setup
from vae_eval.evaluate.setup.streams import Stream

Reps = str | Sequence[str] | Mapping[str, str]

FUSED = (
    "A fused embedding puts every cell on its own partner, so it would score perfectly whatever the model. "
    "Encode each modality by itself, and store the result in that modality's obsm."
)


@dataclass(frozen=True, eq=False)
class ModalityData:
    """One modality. `present` and all row numbers refer to the rows of the whole data set.

    `matrix` holds its measured values and `points` its embedding, where there are any. It has `panels` if some
    cells lack some features.
    """

    name: str
    present: np.ndarray
    matrix: Matrix | None = None
    points: np.ndarray | None = None
    panels: Panels | None = None


def find_modalities(setup: Setup, use_rep: Reps | None, modalities: Sequence[str] | None) -> list[ModalityData]:
    """List the modalities to compare, with their embeddings if `use_rep` names them."""
    data = setup.data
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
    if setup.model is not None:
        views = _of_model(setup, modalities)
    elif hasattr(data, "mod") and not _are_shared_keys(data, use_rep):
        views = _of_mudata(data, use_rep, modalities)
    else:
        views = _of_obsm(setup, use_rep, modalities)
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


def with_panels(setup: Setup, view: ModalityData) -> ModalityData:
    """Look for features that some batches did not measure. Any category that the model reads may be the panel."""
    batchings = [] if setup.batches is None else [setup.batches.codes]
    for covariate in () if setup.model is None else setup.model.covariates:
        if covariate.categories is not None and covariate.key != setup.batch_key:
            batchings.append(setup.inputs.covariates[covariate.key])
    if view.matrix is None or not batchings:
        return view
    rows = setup.shuffled(np.flatnonzero(view.present), Stream.PANEL_CELLS)
    return replace(view, panels=find_panels(view.matrix, rows, batchings))


def _chosen(wanted: Sequence[str] | None, known: Sequence[str], where: str) -> list[str]:
    names = list(known if wanted is None else wanted)
    for name in names:
        if name not in known:
            raise unknown_key(name, where, known)
    if len(names) < 2 or len(set(names)) < len(names):
        raise ValueError(f"Alignment needs two or more different modalities, but got {listing(names) or 'none'}.")
    return names


def _of_model(setup: Setup, modalities: Sequence[str] | None) -> list[ModalityData]:
    inputs = setup.inputs
    if len(inputs.matrices) < 2 and (limit := inputs.model.limits.get("likelihood")):
        raise ValueError(f"Alignment needs the model's encoder and decoder of each modality. {limit}")
    return [
        ModalityData(name, inputs.present(name), inputs.matrices[name])
        for name in _chosen(modalities, list(inputs.matrices), "the model's modalities")
    ]


def _are_shared_keys(mdata: Data, use_rep: Reps | None) -> bool:
    # Under each modality's name, mdata.obsm holds only a mask of its cells.
    return isinstance(use_rep, list | tuple) and all(key in mdata.obsm and key not in mdata.mod for key in use_rep)


def _of_obsm(setup: Setup, use_rep: Reps | None, modalities: Sequence[str] | None) -> list[ModalityData]:
    """Take several keys of one `obsm`, whose rows are paired already."""
    if use_rep is None or isinstance(use_rep, str):
        raise ValueError(
            "On a plain AnnData, use_rep must be a pair of obsm keys, one per modality, such as ('X_rna', 'X_atac')."
        )
    keys = list(use_rep.values() if isinstance(use_rep, Mapping) else use_rep)
    if len(keys) > 1 and keys.count(keys[0]) == len(keys):
        raise ValueError(f"use_rep gives the same embedding, {keys[0]!r}, for each modality. {FUSED}")
    key_of = _keys_by_name(use_rep, list(modalities or (use_rep if isinstance(use_rep, Mapping) else keys)))
    all_cells = np.ones(setup.data.n_obs, bool)
    return [
        ModalityData(name, all_cells, points=_embedding(setup.data, key_of[name]))
        for name in _chosen(None, [*key_of], "")
    ]


def _of_mudata(mdata: Data, use_rep: Reps | None, modalities: Sequence[str] | None) -> list[ModalityData]:
    wanted = list(use_rep) if modalities is None and isinstance(use_rep, Mapping) else modalities
    names = _chosen(wanted, list(mdata.mod), "mdata.mod")
    if isinstance(use_rep, str) and use_rep in mdata.obsm and not any(use_rep in mdata[name].obsm for name in names):
        raise ValueError(f"{use_rep!r} is in mdata.obsm, so it is one embedding for all modalities. {FUSED}")
    cells = {name: mdata[name].obs_names for name in names}
    for name, barcodes in cells.items():
        if not barcodes.is_unique:
            repeated = barcodes[barcodes.duplicated()].unique()
            raise ValueError(
                f"mdata[{name!r}] has duplicated cell names ({listing(repeated)}), so its cells "
                "cannot be paired by name. Make the names unique, in the same way in every modality."
            )
    if not any((len(a) and a.equals(b)) or a.isin(b).any() for a, b in itertools.combinations(cells.values(), 2)):
        examples = "; ".join(f"{name!r} has {listing(barcodes[:2])}" for name, barcodes in cells.items())
        raise ValueError(
            f"The modalities have no shared cell names, and cells pair by name ({examples}). "
            "Give each cell the same name in every modality."
        )
    key_of = {} if use_rep is None else _keys_by_name(use_rep, names)
    return [_one_of_mudata(mdata, name, key_of.get(name)) for name in names]


def _one_of_mudata(mdata: Data, name: str, key: str | None) -> ModalityData:
    adata, owner = mdata[name], f"mdata[{name!r}]"
    rows = modality_rows(mdata, name)
    if np.count_nonzero(rows >= 0) < adata.n_obs:
        positions(adata.obs_names, mdata.obs_names, "cells", "mdata.obs (is a call of mdata.update() due?)")
    matrix = Matrix.of(adata, owner=owner).take(rows) if has_x(adata) else None
    if key is None:
        return ModalityData(name, rows >= 0, matrix)
    if key != "X":
        lookup(adata.obsm, key, f"{owner}.obsm")
    try:
        return ModalityData(name, rows >= 0, matrix, _embedding(adata, key)[rows])
    except ValueError as error:
        raise ValueError(f"In {owner}: {error}") from None


def _keys_by_name(use_rep: Reps, names: list[str]) -> dict[str, str]:
    if isinstance(use_rep, Mapping):
        return {name: lookup(use_rep, name, "use_rep") for name in names}
    keys = [use_rep] * len(names) if isinstance(use_rep, str) else list(use_rep)
    if len(keys) != len(names):
        raise ValueError(f"use_rep has {len(keys)} keys for the modalities {listing(names)}. Give one for each.")
    return dict(zip(names, keys, strict=True))


def _embedding(adata: Data, key: str) -> np.ndarray:
    return read_embedding(adata, key, np.arange(adata.n_obs)).values
