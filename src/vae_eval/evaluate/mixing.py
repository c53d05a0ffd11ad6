"""Batch mixing of an embedding, beside PCA's and beside shuffled batches."""

import math

import numpy as np
import pandas as pd

from vae_eval.evaluate.baseline import NO_BASELINE, baselines
from vae_eval.evaluate.batched import batched
from vae_eval.evaluate.context import Context
from vae_eval.kernels.distances import single_precision
from vae_eval.kernels.neighbors import compact_order
from vae_eval.metrics.cells import Cells, Undefined
from vae_eval.metrics.mixing_suite import Mixing, Score, check_settings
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
_REGIONS = 16
_OFF_CENTRE = 0.1


def mixing(
    context: Context,
    *,
    batch_key: str | None = None,
    label_key: str | None = None,
    k: int = 100,
    alpha: float = 0.01,
    per_cell: bool = False,
) -> Result:
    """Score the mixing of batches. With `per_cell`, a table of that name has a row for every cell of the data."""
    check_settings(k, alpha)
    result = Result("mixing", {"k": int(k), "alpha": float(alpha)})
    chosen = batched(context, batch_key, label_key, result, need_labels=False)
    cells = chosen.cells(context.embedding)
    shuffles = min(_MAX_SHUFFLES, math.ceil(_SHUFFLED_CELLS / max(1, len(cells))))
    own = Mixing(cells, k, alpha, context.rng("shuffled batches").random((shuffles, len(cells))), result.notes)
    pca = None if cells.flaw else baselines(context).get("pca")
    rival = None if pca is None else Mixing(chosen.cells(pca), k, alpha, own.lots[:0])

    regions = compact_regions(cells)
    per_batch = {"n_cells": cells.batches.sizes}
    per_label = {"n_cells": cells.labels.sizes}
    for name, better in (_OVERALL | (_BY_LABEL if result.params["label_key"] is not None else {})).items():
        score = attempt(own, name)
        baseline = score if isinstance(score, str) else attempt(rival, name)
        for prefix, found in (("", score), ("pca_", baseline)):
            if isinstance(found, str):
                result.undefined([prefix + name], found)
                continue
            result.record(prefix + name, found.overall.estimate(regions, -1 if name in _SIGNED else 0))
            for table, column in ((per_batch, found.per_batch), (per_label, found.per_label)):
                if column is not None:
                    table[prefix + (name.removeprefix("mean_") if table is per_label else name)] = column
        result.better[name] = better
        if name != "label_conservation":
            _record_shuffled(result, name, score, per_label)
        if name in _COMPARED:
            if isinstance(score, str) or isinstance(baseline, str):
                result.undefined([f"{name}_gain"], str(baseline))
            else:
                result.record(f"{name}_gain", (score.overall - baseline.overall).estimate(regions, -1))

    result.tables["per_batch"] = pd.DataFrame(per_batch, pd.Index(cells.batches.names, name="batch"))
    _record_balanced(result)
    if "within_label_mixing" in per_batch:
        result.params["least_mixed_batch"], share = own.least_mixed_batch()
        result.record("least_mixed_batch", share)
    if result.params["label_key"] is not None:
        per_label["kbet_k"] = np.array([own.kbet_k(size) for size in cells.labels.sizes], int)
        result.tables["per_label"] = pd.DataFrame(per_label, pd.Index(cells.labels.names, name="label"))
    if per_cell:
        values = pd.DataFrame(own.per_cell(), context.cells[chosen.keep], dtype=np.float32)
        result.tables["per_cell"] = values.reindex(range(context.data.n_obs))
    return result


def attempt(measures: Mixing | None, name: str) -> Score | str:
    """Return a score, or the reason why there is none."""
    try:
        return NO_BASELINE if measures is None else getattr(measures, name)()
    except Undefined as reason:
        return str(reason)


def compact_regions(cells: Cells) -> np.ndarray | None:
    """Cut the embedding into compact regions: the units of the intervals, since nearby cells share neighbours."""
    if cells.flaw:
        return None
    regions = np.empty(len(cells), np.intp)
    regions[compact_order(*single_precision(cells.points))] = np.arange(len(cells)) * _REGIONS // len(cells)
    return regions


def _record_shuffled(result: Result, name: str, score: Score | str, per_label: dict[str, np.ndarray]) -> None:
    if isinstance(score, str):
        result.undefined([f"shuffled_{name}"], score)
        return
    result.record(f"shuffled_{name}", score.shuffled)
    if name.endswith("local_silhouette") and abs(score.shuffled) > _OFF_CENTRE:
        result.notes["silhouette_reference"] = (
            "Some batches are too rare to appear among a cell's neighbours, so perfect mixing does not give a "
            "local silhouette of 0 here. Read it against the shuffled value, or raise k."
        )
    if score.shuffled_per_label is not None:
        per_label[f"shuffled_{name.removeprefix('mean_')}"] = score.shuffled_per_label


def _record_balanced(result: Result) -> None:
    """Weigh the batches equally, so that a small one that lies apart is not lost among the others' cells."""
    table = result.per_batch
    for name in ("kbet_rejection", "local_silhouette"):
        if name in table:
            result.record(f"balanced_{name}", table[name].mean())
