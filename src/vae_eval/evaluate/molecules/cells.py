"""Choose the cells whose molecules are split, and the cells that smooth them."""

import numpy as np
from scipy import sparse

from vae_eval.evaluate.setup.holdout.claimed import Holdout
from vae_eval.evaluate.setup.setup import Setup
from vae_eval.evaluate.setup.streams import Stream
from vae_eval.metrics.integration.cells import members_of
from vae_eval.metrics.molecules.thinning import are_molecules

_CELLS_PER_BATCH = 1_000
_TESTED_CELLS = 500
_HALVED_BATCH = 50
_FAIR_SHARE = 0.75


def count_modality(setup: Setup) -> str | None:
    """Name the first modality that the model reads as counts."""
    return next((name for name, kind in setup.inputs.kinds.items() if kind == "counts"), None)


def sample_cells(setup: Setup, holdout: Holdout) -> tuple[np.ndarray, np.ndarray]:
    """Draw held-out cells to score, and the reference cells from all others, both in random order.

    On large data they come from a few batches, since a smoother with few cells of each batch would be too easy to beat.
    A batch that was held out whole keeps half of its cells as the neighbours of the others.
    """
    name, preset = count_modality(setup), setup.preset
    if name is None:
        return np.empty(0, int), np.empty(0, int)
    usable = setup.inputs.present(name) & setup.inputs.readable & ~setup.ood
    rows = setup.cache.get(
        ("smoothed cells", setup.seed, np.packbits(usable).tobytes()),
        lambda: setup.shuffled(np.flatnonzero(usable), Stream.SMOOTHED_CELLS),
    )
    if setup.batches is not None and len(rows) > preset.smoothed_cells:
        codes = setup.batches.codes[rows] + 1
        # In the order of their first held-out cell, so that a batch's chance follows its share of those.
        held_out = codes[holdout.test[rows]]
        order = held_out[np.sort(np.unique(held_out, return_index=True)[1])]
        sizes = np.minimum(np.bincount(codes)[order], _CELLS_PER_BATCH)
        rows = rows[np.isin(codes, order[np.cumsum(sizes) - sizes < preset.smoothed_cells])]
    eligible, codes = holdout.test[rows], batch_codes(setup, rows)
    for members in members_of(codes, codes.max(initial=0) + 1):
        if len(members) >= _HALVED_BATCH:
            eligible[members[eligible[members]][len(members) // 2 :]] = False
    scored = np.flatnonzero(eligible)[: min(preset.molecule_cells, len(rows) // 2)]
    return rows[scored], np.delete(rows, scored)[: preset.smoothed_cells]


def why_unfair(setup: Setup, name: str, n_scored: int) -> str:
    """Say why PCA is too easy to beat, if the data leave it far fewer cells than the model learnt from."""
    training, train, most = setup.inputs.model.training, setup.holdout.train, setup.preset.smoothed_cells
    present = setup.inputs.present(name) & ~setup.ood
    n_trained = max(0 if training.cells is None else len(training.cells), training.n_cells, int(train.sum()))
    n_needed = _FAIR_SHARE * min(n_trained - int((train & ~present).sum()) or most, most)
    if (n_left := int(present.sum()) - n_scored) >= n_needed:
        return ""
    return (
        f"PCA would have only {n_left:,} cells to predict withheld molecules from, which flatters a model that learnt "
        f"from more. Pass the training cells too, or {most:,} of them."
    )


def batch_codes(setup: Setup, rows: np.ndarray) -> np.ndarray:
    """Code the batches of these cells from 0. Cells without one form a batch of their own."""
    return np.zeros(len(rows), int) if setup.batches is None else setup.batches.codes[rows] + 1


def holds_molecules(counts: sparse.csr_array, batches: np.ndarray) -> np.ndarray:
    """Mark the cells of the batches that hold UMI counts."""
    members = members_of(batches, batches.max() + 1)
    return np.array([are_molecules(counts[rows[:_TESTED_CELLS]]) for rows in members])[batches]
