"""Batch mixing of an embedding, beside PCA's and beside shuffled batches."""

import functools
import math

import numpy as np
import pandas as pd

from vae_eval.evaluate.baseline import NO_BASELINE, baselines
from vae_eval.evaluate.batched import Batched, batched
from vae_eval.evaluate.context import Context
from vae_eval.kernels.distances import single_precision
from vae_eval.kernels.neighbors import compact_order
from vae_eval.metrics.cells import Cells, Undefined
from vae_eval.metrics.mixing_suite import CLOSE, Mixing, Score, check_settings
from vae_eval.metrics.sampling import SampleSize, scored_size
from vae_eval.results import Result
from vae_eval.results.objects import Direction

_OVERALL: dict[str, Direction] = {"kbet_rejection": "lower", "local_silhouette": "nearer 0", "ilisi": "higher"}
_BY_LABEL: dict[str, Direction] = {
    "mean_kbet_rejection": "lower",
    "mean_local_silhouette": "nearer 0",
    "within_label_mixing": "higher",
    "label_conservation": "higher",
}
_COMPARED = ("within_label_mixing", "label_conservation")
_SIGNED = ("local_silhouette", "mean_local_silhouette", "label_conservation")

_SHUFFLED_CELLS, _MAX_SHUFFLES = 10_000, 10
_CAPPED = 10_000
_REGIONS = 16
_OFF_CENTRE = 0.1


def mixing(
    context: Context,
    *,
    batch_key: str | None = None,
    label_key: str | None = None,
    k: int = 100,
    alpha: float = 0.01,
    sample_size: SampleSize = "all",
    per_cell: bool = False,
) -> Result:
    """Score the mixing of batches. With `per_cell`, a table of that name has a row for every cell of the data."""
    check_settings(k, alpha)
    scored_size(min(context.data.n_obs, context.preset.embedding_cells), sample_size)
    result = Result("mixing", {"k": int(k), "alpha": float(alpha), "sample_size": sample_size})
    chosen = batched(context, batch_key, label_key, result, need_labels=False)
    views = _Views(context, chosen, result)
    own, labelled = views.whole.own, result.params["label_key"] is not None
    for name in _OVERALL | (_BY_LABEL if labelled else {}):
        _record(result, views, name)
    views.gather_notes(result)
    _record_balanced(result)
    if "within_label_mixing" in result.per_batch:
        result.params["least_mixed_batch"], share = own.least_mixed_batch()
        result.record("least_mixed_batch", share)
    if labelled:
        view = views.of("mean_kbet_rejection")
        sizes = view.by_label(view.own.cells.labels.sizes)
        result.per_label["kbet_k"] = sizes.map(own.kbet_k).reindex(result.per_label.index, fill_value=0)
    if per_cell:
        values = pd.DataFrame(own.per_cell(), context.cells[chosen.keep][own.rows], dtype=np.float32)
        result.tables["per_cell"] = values.reindex(range(context.data.n_obs))
    return result


def capped_mixing(context: Context, *, batch_key: str | None, label_key: str | None) -> Result:
    """Score mixing under the preset's caps. Thinned cells look better mixed, so few are scored, but against many."""
    wide = context.widened()
    result = mixing(wide, batch_key=batch_key, label_key=label_key, sample_size="all" if wide is context else _CAPPED)
    if wide is not context:
        context.sizes["cells searched for neighbours"] = len(wide.cells)
        context.sizes["cells scored for mixing"] = wide.sizes.get("cells scored for mixing", len(wide.cells))
    return result


class _View:
    """The measures of some cells, in the embedding and in PCA. Only the whole sample's has a `thinning`."""

    def __init__(self, context: Context, chosen: Batched, result: Result, thinning: np.ndarray | None) -> None:
        notes = {} if thinning is None else result.notes
        cells, scored = chosen.cells(context.embedding), chosen.sample(result.params["sample_size"])
        shuffles = min(_MAX_SHUFFLES, math.ceil(_SHUFFLED_CELLS / max(1, len(scored))))
        lots = context.rng("shuffled batches").random((shuffles, len(cells)))
        settings = result.params["k"], result.params["alpha"]
        self.own = Mixing(cells, *settings, lots, notes, scored, thinning)
        pca = None if cells.flaw else baselines(context, scaled=False).get("pca")
        self.rival = None if pca is None else Mixing(chosen.cells(pca), *settings, lots[:0], None, scored, thinning)
        self.regions = compact_regions(cells, scored.rows)
        self.scores = functools.cache(self._scores)

    def by_batch(self, values: np.ndarray | None) -> pd.Series:
        return pd.Series(values, self.own.cells.batches.names)

    def by_label(self, values: np.ndarray) -> pd.Series:
        return pd.Series(values, self.own.cells.labels.names)

    def _scores(self, name: str) -> dict[str, Score | str]:
        score = attempt(self.own, name)
        return {"": score, "pca_": score if isinstance(score, str) else attempt(self.rival, name)}


class _Views:
    """The cells that each score is taken on. They differ only where a preset's sample added cells of small groups.

    Added cells change their neighbours' kBET, silhouette and LISI in ways that no weight can undo. So over all cells
    those take the uniform sample alone, and within labels one that is uniform within each label. The `whole` sample
    serves the scores that count neighbours, and the rows of the small batches.
    """

    def __init__(self, context: Context, chosen: Batched, result: Result) -> None:
        drawn = context.drawn.take(chosen.keep)
        even = drawn.even_within(chosen.labels.codes)[0]
        made: dict[bytes, _View] = {}

        def view(cells: np.ndarray) -> _View:
            if (key := np.packbits(cells).tobytes()) not in made:
                made[key] = _View(context, chosen.take(cells), result, drawn.weights if cells.all() else None)
            return made[key]

        self._uniform, self._even = view(np.arange(len(drawn)) < drawn.core), view(even)
        self.whole = view(np.ones(len(drawn), bool))
        favoured = drawn.even_within(chosen.batches.codes)[1] < drawn.weights.max(initial=1)
        self.small_batches = chosen.batches.names[np.unique(chosen.batches.codes[favoured])]
        result.tables["per_batch"] = pd.DataFrame(
            {"n_cells": chosen.batches.sizes}, pd.Index(chosen.batches.names, name="batch")
        )
        if result.params["label_key"] is not None:
            result.tables["per_label"] = pd.DataFrame(
                {"n_cells": chosen.labels.sizes}, pd.Index(chosen.labels.names, name="label")
            )
        if (n_scored := len(self.whole.own.rows)) < len(drawn):
            context.sizes["cells scored for mixing"] = n_scored
            result.notes["sampled"] = (
                f"A weighted sample of {n_scored:,} cells was scored against {len(drawn):,}, and the intervals allow "
                "for that. ve.tl.mixing with sample_size='all' scores every cell."
            )
        if not drawn.whole:
            extent = " only in part" if drawn.weights.max(initial=1) > CLOSE else ""
            result.notes["thinned"] = (
                f"Neighbours were sought among {len(drawn):,} of the {drawn.total:,} cells. within_label_mixing and "
                f"label_conservation allow for that{extent}. kBET, iLISI and the local silhouette describe that many "
                "cells, and may miss finer batch effects: ve.tl.mixing seeks among all."
            )

    def of(self, name: str) -> _View:
        """Return the view for a score. Where a thinner one has lost the batches that it needs, that is the whole."""
        view = self.whole if name in _COMPARED else self._uniform if name in _OVERALL else self._even
        return view if isinstance(view.scores(name)[""], Score) else self.whole

    def gather_notes(self, result: Result) -> None:
        """Add what the thinner views noted. They can skip labels that the whole sample scores."""
        for key, note in (self._uniform.own.notes | self._even.own.notes).items():
            if key != "skipped_labels":
                result.notes.setdefault(key, note)
            elif note != result.notes.get(key):
                result.notes["skipped_labels_kbet"] = f"For kBET and the local silhouette: {note}"


def _record(result: Result, views: _Views, name: str) -> None:
    """Record one score with its references, and its rows in the tables."""
    view = views.of(name)
    scores, column = view.scores(name), name.removeprefix("mean_")
    for prefix, found in scores.items():
        if isinstance(found, str):
            result.undefined([prefix + name], found)
            continue
        result.record(prefix + name, found.overall.estimate(view.regions, -1 if name in _SIGNED else 0))
        if found.per_label is not None:
            result.per_label[prefix + column] = view.by_label(found.per_label)
        if found.per_batch is not None:
            result.per_batch[prefix + name] = view.by_batch(found.per_batch)
            if len(small := views.small_batches) and isinstance(closer := views.whole.scores(name)[prefix], Score):
                result.per_batch.loc[small, prefix + name] = views.whole.by_batch(closer.per_batch)[small]
    result.better[name] = (_OVERALL | _BY_LABEL)[name]
    score, baseline = scores.values()
    if name != "label_conservation":
        _record_shuffled(result, name, score)
        if isinstance(score, Score) and score.shuffled_per_label is not None:
            result.per_label[f"shuffled_{column}"] = view.by_label(score.shuffled_per_label)
    if name in _COMPARED:
        if isinstance(score, str) or isinstance(baseline, str):
            result.undefined([f"{name}_gain"], str(baseline))
        else:
            result.record(f"{name}_gain", (score.overall - baseline.overall).estimate(view.regions, -1))


def attempt(measures: Mixing | None, name: str) -> Score | str:
    """Return a score, or the reason why there is none."""
    try:
        return NO_BASELINE if measures is None else getattr(measures, name)()
    except Undefined as reason:
        return str(reason)


def compact_regions(cells: Cells, rows: np.ndarray | slice = slice(None)) -> np.ndarray | None:
    """Cut cells into compact regions: the units of the intervals, since nearby cells share neighbours."""
    if cells.flaw:
        return None
    order = compact_order(*single_precision(cells.points[rows]))
    regions = np.empty(len(order), np.intp)
    regions[order] = np.arange(len(order)) * _REGIONS // len(order)
    return regions


def _record_shuffled(result: Result, name: str, score: Score | str) -> None:
    if isinstance(score, str):
        result.undefined([f"shuffled_{name}"], score)
        return
    result.record(f"shuffled_{name}", score.shuffled)
    if name.endswith("local_silhouette") and abs(score.shuffled) > _OFF_CENTRE:
        result.notes["silhouette_reference"] = (
            "Some batches are too rare to appear among a cell's neighbours, so perfect mixing does not give a "
            "local silhouette of 0 here. Read it against the shuffled value, or raise k."
        )


def _record_balanced(result: Result) -> None:
    """Weigh the batches equally, so that a small one that lies apart is not lost among the others' cells."""
    table = result.per_batch
    for name in ("kbet_rejection", "local_silhouette"):
        if name in table:
            result.record(f"balanced_{name}", table[name].mean())
