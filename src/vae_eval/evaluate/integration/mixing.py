"""Batch mixing of an embedding, beside PCA's and beside shuffled batches."""

import functools
import math
from dataclasses import replace

import numpy as np
import pandas as pd

from vae_eval.data.labels import Labels, are_numbers
from vae_eval.data.names import listing
from vae_eval.evaluate.integration.cells import BatchedCells, batched_cells
from vae_eval.evaluate.labels.circularity import are_its_clusters
from vae_eval.evaluate.setup.baseline import NO_BASELINE, USUAL_COMPONENTS, baselines
from vae_eval.evaluate.setup.paired import Paired, PairedResult
from vae_eval.evaluate.setup.setup import Setup
from vae_eval.evaluate.setup.streams import Stream
from vae_eval.kernels.distances import single_precision
from vae_eval.kernels.neighbors import compact_order
from vae_eval.metrics.integration.batch_groups import least_mixed_groups
from vae_eval.metrics.integration.cells import Undefined
from vae_eval.metrics.integration.mixing import Mixing, MixingScore, check_settings
from vae_eval.metrics.integration.populations import shared_populations
from vae_eval.metrics.labels.predictability import predictability
from vae_eval.metrics.stats.jackknife import Jackknifed
from vae_eval.metrics.stats.sampling import SampleSize, scored_size
from vae_eval.results import Result
from vae_eval.results.scores import MIXING, MIXING_BY_LABEL, Score

NO_LABELS = "There are no labels"

_NEIGHBOUR_COUNTS = ("within_label_mixing", "label_conservation")
_PER_LABEL_COLUMN = {"mean_kbet_rejection": "kbet_rejection", "mean_local_silhouette": "local_silhouette"}
_SHUFFLED_CELLS = 10_000
_MAX_SHUFFLES = 10
_REGIONS = 16
_OFF_CENTRE = 0.1
_GROUPED_BATCHES = range(3, 2_001)
_NESTED = 0.5  # of the errors in guessing a cell's batch, that its label removes
_FEW_LABELLED = 0.1  # of a batch's cells
_UNJUDGED = 0.02  # of all cells, in such batches


def mixing(
    setup: Setup,
    *,
    k: int = 100,
    alpha: float = 0.01,
    sample_size: SampleSize = "all",
    per_cell: bool = False,
    in_populations: str = "",
) -> PairedResult:
    """Score the mixing of batches. With `per_cell`, a table of that name has a row for every cell of the data.

    With a reason in `in_populations`, populations that the batches share take the place of the labels.
    The candidates of a comparison are each other's references, so they get no PCA and no shuffles.
    """
    check_settings(k, alpha)
    scored_size(min(setup.data.n_obs, setup.preset.embedding_cells), sample_size)
    result = PairedResult("mixing", {"k": int(k), "alpha": float(alpha), "sample_size": sample_size})
    key = ("populations", setup.batch_key, setup.cells.tobytes())
    populations = setup.shared_cache.get(key, lambda: _populations(setup)) if in_populations else None
    if populations is not None:
        result.params["populations"] = len(populations.names)
        result.notes["populations"] = (
            f"{in_populations}, so mixing was judged within the populations ({len(populations.names)}) that were "
            "matched across the batches in the PCA."
        )
    chosen = batched_cells(setup, result, need_labels=False, populations=populations)
    labelled = setup.labels is not None or populations is not None
    for axis, groups in (("batch", chosen.batches), ("label", chosen.labels))[: 1 + labelled]:
        result.tables[f"per_{axis}"] = pd.DataFrame({"n_cells": groups.sizes}, pd.Index(groups.names, name=axis))
    measures = _Measures(setup, chosen, result)
    if (n_scored := len(measures.embedding.rows)) < len(chosen.batches.codes):
        setup.sizes["cells scored for mixing"] = n_scored
        result.notes["sampled"] = (
            f"A weighted sample of {n_scored:,} cells was scored against {len(chosen.batches.codes):,}, and the "
            "intervals allow for that. ve.tl.mixing with sample_size='all' scores every cell."
        )

    scores = MIXING | MIXING_BY_LABEL if labelled else MIXING
    if setup.labels is None:
        scores = {name: score for name, score in scores.items() if name not in _PER_LABEL_COLUMN}
    for name, score in scores.items():
        if name not in _NEIGHBOUR_COUNTS and not setup.cell_sample.is_complete:
            reason = f"Among a sample of {len(setup.cells):,} cells batches look better mixed. ve.tl.mixing uses all."
            result.undefined([name, f"pca_{name}", f"shuffled_{name}"], reason)
        elif name == "label_conservation" and populations is not None:
            result.undefined([name, f"pca_{name}", f"{name}_gain"], "There are no independent labels to conserve.")
        elif name == "label_conservation" and (seen := setup.labels_seen[chosen.keep]).any():
            result.notes["revealed"] = f"{name} leaves out {seen.sum():,} cells, whose labels the model may have seen."
            unseen = replace(chosen, labels=Labels(np.where(seen, -1, chosen.labels.codes), chosen.labels.names))
            _Measures(setup, unseen, result).record(score)
        else:
            measures.record(score)
    result.show(scores)
    # With batches weighted equally, a small one that lies apart is not lost among the others' cells.
    for name in result.per_batch.columns.intersection(["kbet_rejection", "local_silhouette"]):
        result.record(f"balanced_{name}", result.per_batch[name].mean())
    if "within_label_mixing" in result.per_batch:
        result.params["least_mixed_batch"], share = measures.embedding.least_mixed_batch()
        result.record("least_mixed_batch", share)
        measures.record_groups()
    if labelled:
        result.per_label["kbet_k"] = result.per_label["n_cells"].map(measures.embedding.kbet_k)
    if per_cell:
        rows = setup.cells[chosen.keep][measures.embedding.rows]
        values = pd.DataFrame(measures.embedding.per_cell(), rows, dtype=np.float32)
        result.tables["per_cell"] = values.reindex(range(setup.data.n_obs))
    return result


def capped_mixing(setup: Setup) -> Result:
    """Score mixing for the verdict. A subsample looks better mixed, so few cells are scored against many."""
    wide = setup.widened()
    result = mixing(
        wide, sample_size="all" if wide is setup else setup.preset.mixing_cells, in_populations=why_not_labels(setup)
    )
    if wide is not setup:
        setup.sizes["cells searched for neighbours"] = len(wide.cells)
        setup.sizes["cells scored for mixing"] = wide.sizes.get("cells scored for mixing", len(wide.cells))
    return result


def why_not_labels(setup: Setup) -> str:
    """Say why mixing within the labels could hide a batch effect, if it could."""
    labels, batches = setup.labels, setup.batches
    if labels is None or batches is None:
        return NO_LABELS
    n_labelled = np.bincount(batches.codes[labels.codes >= 0] + 1, minlength=len(batches.names) + 1)[1:]
    bare = n_labelled < _FEW_LABELLED * batches.sizes
    if batches.sizes[bare].sum() > _UNJUDGED * batches.sizes.sum():
        return f"Few or no cells of {listing(batches.names[bare])} have a label"
    nested = are_numbers(labels) and predictability(batches.codes, labels.codes) > _NESTED
    if nested or are_its_clusters(setup):
        return f"A batch effect would split the clusters in obs[{setup.label_key!r}]"
    return ""


def _populations(setup: Setup) -> Labels | None:
    if setup.batches is None or not 1 < len(setup.batches.names) <= len(setup.cells) / 2:
        return None
    if (pca := baselines(setup, USUAL_COMPONENTS, with_ood=True, scaled=False).get("pca")) is None:
        return None
    batches, rng = setup.batches.codes[setup.cells], setup.rng(Stream.POPULATIONS)
    codes, known = np.full(len(batches), -1, np.int32), batches >= 0
    codes[known] = shared_populations(pca.values[known], batches[known], setup.preset.population_cells, rng)
    return Labels(codes, np.array([f"population {i + 1}" for i in range(codes.max() + 1)], object))


class _Measures:
    """The mixing of some cells in the embedding and in PCA, and how it is recorded in `result`."""

    def __init__(self, setup: Setup, chosen: BatchedCells, result: PairedResult) -> None:
        self.chosen = chosen
        self.result = result
        cells = chosen.embedded(setup.embedding)
        scored = chosen.sample(result.params["sample_size"])
        n_shuffles = 0 if setup.shared else min(_MAX_SHUFFLES, math.ceil(_SHUFFLED_CELLS / max(1, len(scored))))
        keys = setup.rng(Stream.SHUFFLED_BATCHES).random((n_shuffles, len(cells)))
        measure = functools.partial(
            Mixing,
            k=result.params["k"],
            alpha=result.params["alpha"],
            scored=scored,
            sampling_weights=setup.cell_sample.weights[chosen.keep],
        )
        self.embedding = measure(cells, permutation_keys=keys, notes=result.notes)
        pca = None if cells.skip_reason or setup.shared else baselines(setup, with_ood=True, scaled=False).get("pca")
        self.baseline = None if pca is None else measure(chosen.embedded(pca), permutation_keys=keys[:0])
        self.regions = None if cells.skip_reason else _compact_regions(cells.points[scored.rows])

    def record(self, record: Score) -> None:
        """Record one score with its references, and its rows in the tables."""
        result, name = self.result, record.name
        score = _attempt(self.embedding, name)
        baseline = score if isinstance(score, str) else _attempt(self.baseline, name)
        for prefix, each in (("", score), ("pca_", baseline)):
            if isinstance(each, str):
                result.undefined([prefix + name], each)
                continue
            result.record(prefix + name, each.overall.estimate(self.regions, record.low))
            if each.per_label is not None:
                result.per_label[prefix + _PER_LABEL_COLUMN.get(name, name)] = each.per_label
            if each.per_batch is not None:
                result.per_batch[prefix + name] = each.per_batch
        if isinstance(score, MixingScore):
            result.paired[name] = self._paired(score.overall)
        if name != "label_conservation":  # shuffling the batches leaves it as it is
            self._record_shuffled(record, score)
        if name in _NEIGHBOUR_COUNTS:
            gain = record.gain()
            if isinstance(score, str) or isinstance(baseline, str):
                result.undefined([gain.name], str(baseline))
            else:
                result.record(gain.name, (score.overall - baseline.overall).estimate(self.regions, gain.low))

    def record_groups(self) -> None:
        """Record the mixing between the two groups of batches that mix least."""
        result, batches = self.result, self.chosen.batches
        if len(batches.names) not in _GROUPED_BATCHES:
            return
        contacts = self.embedding.batch_contacts()
        if (side := least_mixed_groups(contacts)) is None or np.isnan((share := contacts.between(side)).value):
            return
        result.params["least_mixed_group"] = list(batches.names[side])
        result.record("between_group_mixing", share)
        result.record("least_mixed_group_size", batches.sizes[side].sum() / batches.sizes.sum())
        has_baseline = self.baseline is not None and "pca_within_label_mixing" in result.per_batch
        in_pca = self.baseline.batch_contacts().between(side) if self.baseline and has_baseline else np.nan
        result.record("pca_between_group_mixing", in_pca, or_else=NO_BASELINE)

    def _record_shuffled(self, record: Score, score: MixingScore | str) -> None:
        result, name = self.result, record.name
        if isinstance(score, str):
            return result.undefined([f"shuffled_{name}"], score)
        result.record(f"shuffled_{name}", score.shuffled)
        if score.shuffled_per_label is not None:
            result.per_label[f"shuffled_{_PER_LABEL_COLUMN.get(name, name)}"] = score.shuffled_per_label
        if record.better == "nearer 0" and abs(score.shuffled) > _OFF_CENTRE:
            result.notes["silhouette_reference"] = (
                "Some batches are too rare to appear among a cell's neighbours, so perfect mixing does not give a "
                "local silhouette of 0 here. Read it against the shuffled value, or raise k."
            )

    def _paired(self, score: Jackknifed) -> Paired:
        """Spread a jackknife over all embedded cells, since each candidate drops its own duplicates."""
        assert self.regions is not None
        keep = self.chosen.keep
        changes, groups = np.zeros(len(keep)), np.zeros(len(keep), np.intp)
        groups[keep] = np.arange(keep.sum()) % _REGIONS  # for the cells that were not scored
        rows = np.flatnonzero(keep)[self.embedding.rows]
        changes[rows], groups[rows] = score.changes, self.regions
        return Paired(Jackknifed(score.value, changes, score.other), groups)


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
