"""The posterior predictive checks of scvi-tools' model cards."""

from functools import partial

import numpy as np
import pandas as pd

from vae_eval._progress import track
from vae_eval.data.labels import Labels
from vae_eval.evaluate.differential.groups import largest
from vae_eval.evaluate.setup.setup import Setup
from vae_eval.evaluate.setup.streams import Stream
from vae_eval.kernels import threads
from vae_eval.kernels.group_sums import PROFILE_TOTAL, GroupSums
from vae_eval.metrics.differential.criticism import (
    CV_SCORES,
    MARKER_SCORES,
    cv_scores,
    marker_scores,
    moments,
    variation,
)
from vae_eval.models import passes
from vae_eval.models.interface import Batch
from vae_eval.models.runtime.tensors import array
from vae_eval.results import Result

MARKER_COLUMNS = [f"marker_{score}" for score in MARKER_SCORES]
ALL_SCORES = (*MARKER_COLUMNS, *(f"{axis}_cv_{score}" for axis in ("cell", "gene") for score in CV_SCORES))

_DRAWS = 5
_BATCH_CELLS = 512


type _Summary = tuple[np.ndarray, np.ndarray, np.ndarray | None]


class _Tally:
    """What the checks need of one matrix of counts, which arrives in batches. With `places`, also its markers' sums."""

    def __init__(self, n_genes: int, places: np.ndarray | None = None) -> None:
        self.places, self.n_cells = places, 0
        self.cells: list[np.ndarray] = []
        self.genes = np.zeros((2, n_genes))
        self.logs = GroupSums.zeros(0 if places is None else places.max() + 1, n_genes)

    def summarise(self, counts: np.ndarray) -> _Summary:
        by_cell, by_gene = moments(np.ascontiguousarray(counts))
        totals = by_cell[0]
        factors = np.float32(PROFILE_TOTAL / np.where(totals > 0, totals, 1)[:, None])
        logs = None if self.places is None else np.log1p(counts * factors)
        return variation(totals, by_cell[1], counts.shape[1]), by_gene, logs

    def add(self, summary: _Summary) -> None:
        by_cell, by_gene, logs = summary
        self.cells.append(by_cell)
        self.genes += by_gene
        if self.places is not None:
            self.logs.add(logs, self.places[self.n_cells : self.n_cells + len(by_cell)])
        self.n_cells += len(by_cell)

    def variation(self, axis: str) -> np.ndarray:
        return np.concatenate(self.cells) if axis == "cell" else variation(self.genes[0], self.genes[1], self.n_cells)


def record_criticism(setup: Setup, result: Result, name: str, usable: np.ndarray, groups: Labels) -> pd.DataFrame:
    """Record the scores on training and held-out cells alike, as scvi-tools does. Returns the markers' by group."""
    inputs, features = setup.inputs, setup.inputs.without_gaps[name][1]
    cells = setup.cells[: setup.cell_sample.n_uniform]
    rows = setup.sample(cells[usable[cells]], setup.preset.criticised_cells, Stream.CRITICISM, "criticised cells")
    inputs.prefetch(rows)
    chosen, places = largest(Labels(groups.codes[rows], groups.names), 2, setup.preset.differential_groups)
    n_genes = len(inputs.matrices[name].features[features])
    real, drawn = _Tally(n_genes, places), [_Tally(n_genes, None if draw else places) for draw in range(_DRAWS)]
    model, size = inputs.model, min(_BATCH_CELLS, passes.batch_size(inputs))
    streams = setup.rng(Stream.CRITICISM).spawn(-(-len(rows) // size))

    def draw(first: int, number: int, batch: Batch) -> list[_Summary]:
        summaries, rng = [real.summarise(array(batch.values[name])[:, features])], streams[first + number]
        with model.evaluating():
            model.seed(rng)
            posterior = model.encode(batch)
            for tally in drawn:
                decoded = passes.decode_sample(model, {latent: q.sample() for latent, q in posterior.items()}, batch)
                summaries.append(tally.summarise(decoded[name].sample(rng, features)))
        return summaries

    # A few batches for each thread at a time, since their summaries are large.
    for span in track(threads.spans(len(rows), 4 * threads.n_threads() * size), "Drawing counts"):
        for summaries in inputs.map_batches(partial(draw, span.start // size), rows[span], size):
            for tally, summary in zip((real, *drawn), summaries, strict=True):
                tally.add(summary)

    if not all(np.isfinite(tally.genes).all() for tally in drawn):
        result.undefined(ALL_SCORES, "The decoder gives NaN or infinite counts for some cells.")
        return pd.DataFrame(columns=MARKER_COLUMNS, dtype=float)
    for axis in ("cell", "gene"):
        for score, value in cv_scores(real.variation(axis), np.array([t.variation(axis) for t in drawn])).items():
            result.record(f"{axis}_cv_{score}", value, or_else=f"The variation is the same in every {axis}.")
    markers = pd.DataFrame(np.nan, groups.names[chosen], MARKER_COLUMNS)
    if len(chosen) and places.max() > 0:
        markers[:] = marker_scores(real.logs, drawn[0].logs, np.bincount(places + 1)[1:], len(chosen))
    for column, values in markers.items():
        result.record(str(column), values.mean(), or_else="Markers need two groups of cells, and ten genes that vary.")
    return markers
