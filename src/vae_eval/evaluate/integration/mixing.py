"""Batch mixing of an embedding, beside PCA's and beside shuffled batches."""

import functools
import math

import numpy as np
import pandas as pd

from vae_eval.evaluate.integration.cells import BatchedCells, batched_cells
from vae_eval.evaluate.setup.baseline import NO_BASELINE, baselines
from vae_eval.evaluate.setup.paired import Paired, PairedResult
from vae_eval.evaluate.setup.setup import Setup
from vae_eval.evaluate.setup.streams import Stream
from vae_eval.kernels.distances import single_precision
from vae_eval.kernels.neighbors import compact_order
from vae_eval.metrics.integration.cells import Undefined
from vae_eval.metrics.integration.mixing import CLOSE, Mixing, MixingScore, check_settings
from vae_eval.metrics.stats.jackknife import Jackknifed
from vae_eval.metrics.stats.sampling import SampleSize, scored_size
from vae_eval.results import Result
from vae_eval.results.scores import MIXING, MIXING_BY_LABEL, Score

_NEIGHBOUR_COUNTS = ("within_label_mixing", "label_conservation")
_PER_LABEL_COLUMN = {"mean_kbet_rejection": "kbet_rejection", "mean_local_silhouette": "local_silhouette"}
_SHUFFLED_CELLS, _MAX_SHUFFLES = 10_000, 10
_REGIONS = 16
_OFF_CENTRE = 0.1


def mixing(
    setup: Setup, *, k: int = 100, alpha: float = 0.01, sample_size: SampleSize = "all", per_cell: bool = False
) -> PairedResult:
    """Score the mixing of batches. With `per_cell`, a table of that name has a row for every cell of the data.

    The candidates of a comparison are each other's references, so they get no PCA and no shuffles.
    """
    check_settings(k, alpha)
    scored_size(min(setup.data.n_obs, setup.preset.embedding_cells), sample_size)
    result = PairedResult("mixing", {"k": int(k), "alpha": float(alpha), "sample_size": sample_size})
    chosen = batched_cells(setup, result, need_labels=False)
    samples = _Samples(setup, chosen, result)
    scores = MIXING if setup.labels is None else MIXING | MIXING_BY_LABEL
    for score in scores.values():
        _record(result, samples, score)
    result.show(scores)
    samples.gather_notes(result)
    # With batches weighted equally, a small one that lies apart is not lost among the others' cells.
    for name in result.per_batch.columns.intersection(["kbet_rejection", "local_silhouette"]):
        result.record(f"balanced_{name}", result.per_batch[name].mean())

    measures = samples.complete.measures
    if "within_label_mixing" in result.per_batch:
        result.params["least_mixed_batch"], share = measures.least_mixed_batch()
        result.record("least_mixed_batch", share)
    if setup.labels is not None:
        sample = samples.of("mean_kbet_rejection")
        sizes = sample.by_label(sample.chosen.labels.sizes)
        result.per_label["kbet_k"] = sizes.map(measures.kbet_k).reindex(result.per_label.index, fill_value=0)
    if per_cell:
        values = pd.DataFrame(measures.per_cell(), setup.cells[chosen.keep][measures.rows], dtype=np.float32)
        result.tables["per_cell"] = values.reindex(range(setup.data.n_obs))
    return result


def capped_mixing(setup: Setup) -> Result:
    """Score mixing under the preset's caps. A subsample looks better mixed, so few cells are scored against many."""
    wide = setup.widened()
    result = mixing(wide, sample_size="all" if wide is setup else setup.preset.mixing_cells)
    if wide is not setup:
        setup.sizes["cells searched for neighbours"] = len(wide.cells)
        setup.sizes["cells scored for mixing"] = wide.sizes.get("cells scored for mixing", len(wide.cells))
    return result


class _Sample:
    """The measures of some cells, in the embedding and in PCA. Only the complete sample has `sampling_weights`."""

    def __init__(self, setup: Setup, chosen: BatchedCells, result: Result, sampling_weights: np.ndarray | None) -> None:
        self.chosen = chosen
        cells = chosen.embedded(setup.embedding)
        scored = chosen.sample(result.params["sample_size"])
        n_shuffles = 0 if setup.shared else min(_MAX_SHUFFLES, math.ceil(_SHUFFLED_CELLS / max(1, len(scored))))
        keys = setup.rng(Stream.SHUFFLED_BATCHES).random((n_shuffles, len(cells)))
        measure = functools.partial(
            Mixing, k=result.params["k"], alpha=result.params["alpha"], scored=scored, sampling_weights=sampling_weights
        )
        self.measures = measure(cells, permutation_keys=keys, notes={} if sampling_weights is None else result.notes)
        pca = None if cells.skip_reason or setup.shared else baselines(setup, with_ood=True, scaled=False).get("pca")
        self.baseline = None if pca is None else measure(chosen.embedded(pca), permutation_keys=keys[:0])
        self.regions = None if cells.skip_reason else _compact_regions(cells.points[scored.rows])
        self.scores = functools.cache(self._scores)

    def by_batch(self, values: np.ndarray | None) -> pd.Series:
        return pd.Series(values, self.chosen.batches.names)

    def by_label(self, values: np.ndarray) -> pd.Series:
        return pd.Series(values, self.chosen.labels.names)

    def paired(self, score: Jackknifed) -> Paired:
        """Spread a jackknife over all embedded cells, since each candidate drops its own duplicates."""
        assert self.regions is not None
        changes, groups = np.zeros(len(self.chosen.keep)), np.zeros(len(self.chosen.keep), np.intp)
        groups[self.chosen.keep] = np.arange(self.chosen.keep.sum()) % _REGIONS  # for the cells that were not scored
        rows = np.flatnonzero(self.chosen.keep)[self.measures.rows]
        changes[rows], groups[rows] = score.changes, self.regions
        return Paired(Jackknifed(score.value, changes, score.other), groups)

    def _scores(self, name: str) -> dict[str, MixingScore | str]:
        """Return a score and PCA's by their prefixes, or the reasons why they are undefined."""
        score = _attempt(self.measures, name)
        return {"": score, "pca_": score if isinstance(score, str) else _attempt(self.baseline, name)}


class _Samples:
    """The cells that each score is taken on. They differ only where a preset's sample added cells of small groups.

    Added cells change their neighbours' kBET, silhouette and LISI in ways that no weight can undo. So over all cells
    those take the uniform sample alone, and within labels one that is uniform within each label. The `complete`
    sample serves the scores that count neighbours, and the rows of the small batches.
    """

    def __init__(self, setup: Setup, chosen: BatchedCells, result: Result) -> None:
        drawn = setup.cell_sample.take(chosen.keep)
        made: dict[bytes, _Sample] = {}

        def sample(cells: np.ndarray) -> _Sample:
            if (key := np.packbits(cells).tobytes()) not in made:
                made[key] = _Sample(setup, chosen.take(cells), result, drawn.weights if cells.all() else None)
            return made[key]

        self._uniform = sample(np.arange(len(drawn)) < drawn.n_uniform)
        self._uniform_by_label = sample(drawn.uniform_within(chosen.labels.codes)[0])
        self.complete = sample(np.ones(len(drawn), bool))
        oversampled = drawn.uniform_within(chosen.batches.codes)[1] < drawn.weights.max(initial=1)
        self.small_batches = chosen.batches.names[np.unique(chosen.batches.codes[oversampled])]
        for axis, groups in (("batch", chosen.batches), ("label", chosen.labels))[: 1 + (setup.labels is not None)]:
            result.tables[f"per_{axis}"] = pd.DataFrame({"n_cells": groups.sizes}, pd.Index(groups.names, name=axis))
        if (n_scored := len(self.complete.measures.rows)) < len(drawn):
            setup.sizes["cells scored for mixing"] = n_scored
            result.notes["sampled"] = (
                f"A weighted sample of {n_scored:,} cells was scored against {len(drawn):,}, and the intervals allow "
                "for that. ve.tl.mixing with sample_size='all' scores every cell."
            )
        if not drawn.is_complete:
            extent = " only in part" if drawn.weights.max(initial=1) > CLOSE else ""
            result.notes["thinned"] = (
                f"Neighbours were sought among {len(drawn):,} of the {drawn.total:,} cells. within_label_mixing and "
                f"label_conservation allow for that{extent}. kBET, iLISI and the local silhouette describe that many "
                "cells, and may miss finer batch effects: ve.tl.mixing seeks among all."
            )

    def of(self, name: str) -> _Sample:
        """Return the sample for a score: the complete one, if a smaller one has lost the batches that it needs."""
        if name in _NEIGHBOUR_COUNTS:
            return self.complete
        sample = self._uniform if name in MIXING else self._uniform_by_label
        return sample if isinstance(sample.scores(name)[""], MixingScore) else self.complete

    def gather_notes(self, result: Result) -> None:
        """Add the notes of the smaller samples, which can skip labels that the complete one scores."""
        for key, note in (self._uniform.measures.notes | self._uniform_by_label.measures.notes).items():
            if key != "skipped_labels":
                result.notes.setdefault(key, note)
            elif note != result.notes.get(key):
                result.notes["skipped_labels_kbet"] = f"For kBET and the local silhouette: {note}"


def _record(result: PairedResult, samples: _Samples, record: Score) -> None:
    """Record one score with its references, and its rows in the tables."""
    name, column = record.name, _PER_LABEL_COLUMN.get(record.name, record.name)
    sample = samples.of(name)
    for prefix, score in sample.scores(name).items():
        if isinstance(score, str):
            result.undefined([prefix + name], score)
            continue
        result.record(prefix + name, score.overall.estimate(sample.regions, record.low))
        if score.per_label is not None:
            result.per_label[prefix + column] = sample.by_label(score.per_label)
        if score.per_batch is not None:
            result.per_batch[prefix + name] = sample.by_batch(score.per_batch)
            small = samples.small_batches
            if len(small) and isinstance(complete := samples.complete.scores(name)[prefix], MixingScore):
                result.per_batch.loc[small, prefix + name] = samples.complete.by_batch(complete.per_batch)[small]

    score, baseline = sample.scores(name).values()
    if isinstance(score, MixingScore):
        result.paired[name] = sample.paired(score.overall)
    if name != "label_conservation":  # shuffling the batches leaves it as it is
        _record_shuffled(result, sample, record, score)
    if name in _NEIGHBOUR_COUNTS:
        gain = record.gain()
        if isinstance(score, str) or isinstance(baseline, str):
            result.undefined([gain.name], str(baseline))
        else:
            result.record(gain.name, (score.overall - baseline.overall).estimate(sample.regions, gain.low))


def _record_shuffled(result: Result, sample: _Sample, record: Score, score: MixingScore | str) -> None:
    if isinstance(score, str):
        return result.undefined([f"shuffled_{record.name}"], score)
    result.record(f"shuffled_{record.name}", score.shuffled)
    if score.shuffled_per_label is not None:
        column = _PER_LABEL_COLUMN.get(record.name, record.name)
        result.per_label[f"shuffled_{column}"] = sample.by_label(score.shuffled_per_label)
    if record.better == "nearer 0" and abs(score.shuffled) > _OFF_CENTRE:
        result.notes["silhouette_reference"] = (
            "Some batches are too rare to appear among a cell's neighbours, so perfect mixing does not give a "
            "local silhouette of 0 here. Read it against the shuffled value, or raise k."
        )


def _attempt(measures: Mixing | None, name: str) -> MixingScore | str:
    try:
        return NO_BASELINE if measures is None else getattr(measures, name)()
    except Undefined as reason:
        return str(reason)


def _compact_regions(points: np.ndarray) -> np.ndarray:
    """Cut cells into compact regions: the units of the intervals, since nearby cells share neighbours."""
    order = compact_order(*single_precision(points))
    regions = np.empty(len(order), np.intp)
    regions[order] = np.arange(len(order)) * _REGIONS // len(order)
    return regions
