"""Draw decoded expression for the cells of each group."""

import functools
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from vae_eval.evaluate.differential.cells import Division
from vae_eval.evaluate.setup.setup import Setup
from vae_eval.evaluate.setup.streams import Stream
from vae_eval.metrics.differential.fold_changes import BLOCKS, Pseudobulks
from vae_eval.models import passes
from vae_eval.models.interface import Adapter, Batch
from vae_eval.models.likelihood import Counts
from vae_eval.models.runtime.tensors import array
from vae_eval.models.scheduling import each_batch

_MOST_VALUES = 2**25
_FEWEST_DRAWS = 3 * BLOCKS
_MOST_REPEATS = 3
_BATCH_DRAWS = 512


@dataclass(frozen=True)
class Decoded:
    """Posterior `draws` of expression (shares of a cell's counts, or log values), each with its group and block."""

    draws: np.ndarray
    groups: np.ndarray
    blocks: np.ndarray
    sums: Pseudobulks


def decode(setup: Setup, name: str, division: Division, *, logged: bool) -> Decoded:
    """Decode the given cells with their own covariates. Groups share half of the draws equally, and half by size."""
    inputs, sizes = setup.inputs, division.sizes
    budget = min(setup.preset.differential_draws, _MOST_VALUES // inputs.matrices[name].shape[1])
    repeats = max(1, min(budget // sum(map(len, division.given)), _MOST_REPEATS))
    wanted = np.maximum(budget * (1 / len(sizes) + sizes / sizes.sum()) / 2, _FEWEST_DRAWS).astype(int) // repeats
    places = [
        np.tile(np.arange(min(n, len(cells))), max(1, n // len(cells)))
        for n, cells in zip(wanted, division.given, strict=True)
    ]
    rows = np.concatenate([cells[some] for cells, some in zip(division.given, places, strict=True)])
    groups = np.repeat(np.arange(len(sizes)), [len(some) * repeats for some in places])
    blocks = np.repeat(np.concatenate(places) % BLOCKS, repeats)
    setup.sizes["draws of decoded expression"] = len(groups)

    inputs.prefetch(rows)
    features = inputs.without_gaps[name][1]
    work = functools.partial(_expression, name=name, features=features, repeats=repeats, logged=logged)
    size = min(_BATCH_DRAWS, passes.batch_size(inputs)) // repeats
    parts = each_batch(work, inputs, rows, size, setup.rng(Stream.DIFFERENTIAL_DECODING), "Decoding cells")
    draws, weights = map(np.concatenate, zip(*parts, strict=True))
    members = sparse.csr_array(
        (weights, (blocks * len(sizes) + groups, np.arange(len(draws)))), (BLOCKS * len(sizes), len(draws))
    )
    values = (members @ draws).astype(np.float64).reshape(BLOCKS, len(sizes), -1)
    return Decoded(draws, groups, blocks, Pseudobulks(values, members.sum(axis=1, dtype=float).reshape(BLOCKS, -1)))


def _expression(
    model: Adapter, batch: Batch, name: str, features: np.ndarray | slice, repeats: int, logged: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return `repeats` consecutive draws for each cell, and each draw's weight in its group's sum."""
    latents = {latent: q.sample((repeats,)).transpose(0, 1).flatten(0, 1) for latent, q in model.encode(batch).items()}
    batch = batch.repeated(repeats)
    likelihood = passes.decode_sample(model, latents, batch)[name]
    if isinstance(likelihood, Counts):  # scvi-tools' normalised expression ignores zero inflation
        likelihood = replace(likelihood, zero_inputs=None, zero_head=None)
    values = np.ascontiguousarray(array(likelihood.mean)[:, features])
    if logged:
        return values, np.ones(len(values), np.float32)
    shares = np.maximum(values, 0)
    with np.errstate(invalid="ignore"):
        shares /= shares.sum(axis=1, keepdims=True)
    return shares, array(batch.library[name]).ravel()
