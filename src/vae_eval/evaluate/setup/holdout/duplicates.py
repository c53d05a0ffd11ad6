"""Find held-out cells that are near-copies of training cells, as after oversampling or a second quantification."""

import numpy as np
from scipy import sparse

from vae_eval.data.storage.matrix import Block
from vae_eval.kernels import threads
from vae_eval.kernels.neighbors import nearest
from vae_eval.kernels.products import times_dense
from vae_eval.metrics.intrinsic.duplicates import poisson_distance
from vae_eval.models.inputs import Inputs, Rows

_SKETCH_DIMS = 64
_NEIGHBOURS = 20
_CANDIDATES = 2
# For values without Poisson noise to go by: the squared distance to a copy, over that to the last of the neighbours.
_COPY = 0.15
_LIKELY_COPY = 0.45
_BELOW_NOISE = 0.6
_FAR_BELOW_NOISE = 0.25
_FALSE_MATCH = 1e-3
_WIDESPREAD = 0.05
_BLOCK_CELLS = 2_048


def near_duplicates(test: Rows, train: Rows, rng: np.random.Generator) -> np.ndarray:
    """Mark the `test` cells that have a near-copy among the `train` cells, in the modality with the most features."""
    inputs = test.inputs
    name = max(inputs.matrices, key=lambda name: inputs.matrices[name].shape[1])
    if len(train.rows) <= _NEIGHBOURS or not len(test.rows):
        return np.zeros(len(test.rows), bool)
    counts = inputs.scale(name) in ("counts", "estimates")
    projection = rng.standard_normal((inputs.matrices[name].shape[1], _SKETCH_DIMS), np.float32)
    reference, queries = (_sketch(*cells, name, projection, counts) for cells in (train, test))
    indices, distances = nearest(reference, _NEIGHBOURS, queries=queries)
    stats = inputs.stats[name]
    distinctive = inputs.distinctive[test.rows]
    if not counts or np.array_equal(stats.totals, stats.detected):  # the second: all values are 0 or 1
        copies, likely = (distances[:, 0] ** 2 < share * distances[:, -1] ** 2 for share in (_COPY, _LIKELY_COPY))
        return _with_likely(distinctive & copies, likely, distinctive)

    held_out = sparse.csr_array(inputs.read(name, test.rows))
    candidates = (sparse.csr_array(train.inputs.read(name, train.rows[column])) for column in indices.T[:_CANDIDATES])
    noise, chance = np.min(threads.run(lambda block: poisson_distance(held_out, block), list(candidates)), axis=0)
    copies = distinctive & (noise < _BELOW_NOISE) & (chance < _FALSE_MATCH / len(train.rows))
    return _with_likely(copies, noise < _FAR_BELOW_NOISE, distinctive)


def _with_likely(copies: np.ndarray, likely: np.ndarray, distinctive: np.ndarray) -> np.ndarray:
    """Where certain copies are widespread, a close match is enough, also for a cell with few values."""
    return copies | (likely & (copies.sum() > _WIDESPREAD * distinctive.sum()))


def _sketch(inputs: Inputs, rows: np.ndarray, name: str, projection: np.ndarray, counts: bool) -> np.ndarray:
    """Project cells at random, which keeps their distances. Counts go by the square roots of their shares."""
    order = np.argsort(rows)

    def project(span: slice) -> np.ndarray:
        chosen = rows[order[span]]
        block: Block = inputs.read(name, chosen)
        if not counts:
            return block @ projection
        depth = np.sqrt(np.maximum(inputs.stats[name].totals[chosen], 1e-12, dtype=np.float32))
        return times_dense(sparse.csr_array(block).sqrt(), projection) / depth[:, None]

    return np.concatenate(threads.run(project, threads.spans(len(rows), _BLOCK_CELLS)))[np.argsort(order)]
