"""Find out whether recovering the labels from an embedding would prove anything."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from vae_eval._on_disk import loaded
from vae_eval.evaluate.setup.embedding import Embedding
from vae_eval.evaluate.setup.setup import Setup
from vae_eval.evaluate.setup.streams import Stream
from vae_eval.metrics.labels import circularity
from vae_eval.metrics.labels.discriminant import Discriminant
from vae_eval.metrics.labels.predictability import predictability
from vae_eval.metrics.linalg.graph import NEIGHBOURS, fuzzy_graph
from vae_eval.metrics.stats.groups import BINS, CELLS_PER_LEVEL, levels_of

_SUPERVISED = re.compile(r"scanvi|scpoli|scgen|supervised(?<!unsupervised)", re.IGNORECASE)
# The agreement on borders is up to about 0.7 for published labels of real cells, and over 0.85 for Leiden clusters.
_SOFT_BORDERS = 0.72
_SHARP_BORDERS = 0.85
_CLEAR_MARGIN = 0.08
_FEWEST_ON_BORDERS = 20
_DRAWS = 4
_CLEAR = 2.5  # standard errors
_TOUCHING = 50  # cells on borders
_K_MEANS = 0.05  # cells nearer another label's mean, per cell on a border. Overlapping types have a third or more.
_ASSOCIATED = 0.5


class EncoderInputs(NamedTuple):
    """Covariates that the encoder reads and that go with the labels: their keys, and one-hot columns over the cells.

    `predictability` is the share of errors in guessing a label that they remove by themselves.
    """

    keys: list[str]
    columns: np.ndarray
    predictability: float


def are_its_clusters(setup: Setup) -> bool:
    """Say whether the labels are clusters of the embedding under test, also renamed or merged ones."""
    if setup.labels is None:
        return False

    codes = setup.labels.codes[setup.cells]
    keep = (codes >= 0) & (np.cumsum(codes >= 0) <= setup.preset.border_cells)

    def compute() -> bool:
        rng = setup.rng(Stream.OVERLAPPING_LABELS)
        return _clustered_by_scanpy(setup) or _have_sharp_borders(setup.embedding.subset(keep), codes[keep], rng)

    return setup.cache.get(("clusters of", setup.embedding, setup.label_key), compute)


def _have_sharp_borders(points: Embedding, codes: np.ndarray, rng: np.random.Generator) -> bool:
    if len(codes) <= NEIGHBOURS:
        return False
    graph = fuzzy_graph(*points.neighbors(NEIGHBOURS))
    agrees = circularity.border_agreement(graph, codes)
    if len(agrees) < _FEWEST_ON_BORDERS:
        return False
    misplaced = 1 - circularity.nearest_centroid_agreement(points.values, codes)
    if len(agrees) >= _TOUCHING and misplaced < _K_MEANS * len(agrees) / len(codes):
        return True
    if agrees.mean() < _SOFT_BORDERS:
        return False
    # Types that lie far apart have sharp borders too, and so do labels that are drawn to overlap as those would.
    types = Discriminant(points.values, codes)
    drawn = np.concatenate([circularity.border_agreement(graph, types.draw(points.values, rng)) for _ in range(_DRAWS)])
    expected = (drawn.sum() + 1) / (len(drawn) + 2)
    error = np.sqrt(expected * (1 - expected) * (1 / len(agrees) + 1 / (len(drawn) + 2)))
    margin = 0 if agrees.mean() > _SHARP_BORDERS else _CLEAR_MARGIN  # a sample of the cells blurs the borders
    return bool(agrees.mean() > expected + max(_CLEAR * error, margin + error))


def is_named_supervised(setup: Setup) -> bool:
    """Say whether a stored embedding bears the name of a method that trains on labels."""
    return setup.use_rep is not None and _SUPERVISED.search(setup.use_rep) is not None


def encoder_inputs(setup: Setup, codes: np.ndarray) -> EncoderInputs:
    """Find the covariates that tell the encoder about these labels of `setup.cells`, under whatever name."""
    keys, levels, known = [], [], codes >= 0
    for key, values in setup.inputs.covariates.items() if setup.model is not None and known.any() else ():
        level = levels_of(values[setup.cells])
        tells_one = circularity.strongest_association(codes[known], level[known]) > _ASSOCIATED
        if tells_one or predictability(codes, level) > _ASSOCIATED**2:
            from vae_eval.models.passes import encoder_reads  # imports torch

            if encoder_reads(setup.inputs, setup.cells, key):
                keys.append(key)
                levels.append(level)
    if not keys:
        return EncoderInputs([], np.empty((len(codes), 0), np.float32), 0.0)
    joint = levels_of(np.column_stack(levels))
    groupings = [*levels, *([joint] if joint.max() * CELLS_PER_LEVEL < len(codes) else [])]
    # The most frequent levels, so that a covariate with thousands of them does not swamp the probe.
    columns = [level[:, None] == np.argsort(-np.bincount(level), kind="stable")[: 10 * BINS] for level in levels]
    return EncoderInputs(keys, np.hstack(columns).astype(np.float32), max(predictability(codes, g) for g in groupings))


def _clustered_by_scanpy(setup: Setup) -> bool:
    """Follow scanpy's record of a clustering back to the embedding. Clusters that lie far apart show no borders."""
    uns = setup.data.uns
    clustering, graph = uns.get(setup.label_key), uns.get("neighbors")
    if not (isinstance(clustering, Mapping) and isinstance(graph, Mapping) and "params" in clustering):
        return False
    source = loaded(graph.get("params", {})).get("use_rep")
    stored = setup.data.obsm.get(source) if isinstance(source, str) else None
    values = setup.embedding.values
    if not isinstance(stored, np.ndarray) or stored.shape[1:] != values.shape[1:]:
        return False
    return np.allclose(stored[setup.cells], values, atol=1e-2 * values.std())
