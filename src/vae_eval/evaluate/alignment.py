"""Alignment of paired modalities, pair by pair."""

import itertools
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd

from vae_eval._on_disk import column_of
from vae_eval.data.labels import Labels
from vae_eval.data.matrix import dense
from vae_eval.data.names import listing
from vae_eval.evaluate import cross_prediction
from vae_eval.evaluate.context import Context
from vae_eval.evaluate.holdout import REMEDY, holdout
from vae_eval.evaluate.linear_alignment import cca_embeddings
from vae_eval.evaluate.pairing import Options, Pairing
from vae_eval.evaluate.views import FUSED, Reps, View, find_views
from vae_eval.kernels.threads import serial_blas
from vae_eval.metrics.alignment import are_one_embedding
from vae_eval.metrics.sampling import Sample, SampleSize, scored_sample, scored_size
from vae_eval.protocol.alignment import LEAST_PAIRS
from vae_eval.results import Estimate, Result

Parts = dict[tuple[str, str], Result]

_MAX_TYPES = 1_000
_PREDICTED_CELLS = 10_000
_LEAST_SHARE_OF_CAP = 6


def align(
    context: Context,
    *,
    label_key: str | None = None,
    split_key: str | None = None,
    use_rep: Reps | None = None,
    modalities: Sequence[str] | None = None,
    predictions: Mapping[str, Any] | None = None,
    baseline: bool = True,
    options: Options = Options(),
    sample_size: SampleSize | None = None,
) -> Result:
    """Score the alignment of the model's latents or of `use_rep`, and the model's or the given predictions.

    Without a `sample_size`, as in the gates, the preset says how many cells are scored against all.
    """
    result = Result("align")
    if label_key is not None:
        _cell_types(context, label_key)  # refuses barcodes before any value is read
    views = find_views(context, use_rep, modalities)
    result.params |= {"use_rep": use_rep, "modalities": [view.name for view in views], **asdict(options)}
    result.params["sample_size"] = sample_size
    labels = _labels(context, context.label_key(label_key, result), result)
    train, scored = _split(context, split_key, result)
    n_modalities = np.sum([view.present for view in views], axis=0)
    paired = np.flatnonzero(scored & (n_modalities > 1))
    pairs: Parts = {}
    directions: Parts = {}
    if len(paired) < 2:
        obstacle = f"Fewer than two paired cells are held out. {REMEDY}"
    elif context.model is None and use_rep is None:
        obstacle = "There are no embeddings to align. Pass a model or use_rep."
    else:
        obstacle = getattr(context.model, "joint_only", "")
    if not obstacle:
        for a, b in itertools.combinations(views, 2):
            _size(context, int(np.sum(scored & a.present & b.present)), sample_size)
        rows = context.sample(paired, len(paired), "aligned cells")
        embeddings = _embeddings(context, views, rows)
        result.provenance["embeddings"] = {
            name: f"{zlib.crc32(np.ascontiguousarray(z).data):08x}" for name, z in embeddings.items()
        }
        for a, b in itertools.combinations(views, 2):
            both = a.present[rows] & b.present[rows]
            if both.sum() < 2:
                result.notes[f"{a.name} and {b.name}"] = f"{a.name!r} and {b.name!r} share too few cells to be scored."
                continue
            first, second = (embeddings[view.name][slice(None) if both.all() else both] for view in (a, b))
            if are_one_embedding(first, second):
                raise ValueError(f"{a.name!r} and {b.name!r} have the same embedding, identical in every cell. {FUSED}")
            linear: list[np.ndarray] | str = "The CCA baseline was switched off."
            if baseline:
                with serial_blas():
                    linear = cca_embeddings(context, (a, b), train, rows[both], first.shape[1])
            types = labels and labels.take(rows[both])
            size = _size(context, len(first), sample_size)
            sample = scored_sample(len(first), size, [types.codes] if types else [])
            _remark_on_sample(context, sample, sample_size, result)
            pairing = Pairing((a.name, b.name), types, options, sample, generalise=sample_size is None)
            pairing.score(first, second, linear)
            pairing.result.record("n_pairs", both.sum())
            pairing.result.record("n_unpaired", (a.present ^ b.present).sum())
            if "fused" in pairing.result.notes:
                result.notes["fused"] = pairing.result.notes["fused"]
            pairs[a.name, b.name] = pairing.result
            directions[a.name, b.name], directions[b.name, a.name] = pairing.directions
    _average(result, _large_enough(pairs, result))
    result.undefined(
        [name for name in (*options.scores, "cca_foscttm") if name not in result.estimates],
        obstacle or "No two modalities share two scored cells.",
    )
    result.better |= options.scores
    _count_cells(result, views, len(paired), n_modalities == 1)
    if options.metric == "cosine":
        result.notes["metric"] = "Cosine distance depends on the origin: the embeddings were not centred."

    predicted = dict(_predictions(context, views, predictions, train, scored, labels, result))
    _average(result, predicted)
    if predicted:
        result.better |= cross_prediction.SCORES
    for name, parts, axes in (
        ("per_pair", pairs, ["first", "second"]),
        ("per_direction", directions, ["source", "target"]),
        ("per_prediction", predicted, ["source", "target"]),
    ):
        if parts:
            result.tables |= _stack_tables(parts, axes)
            result.tables[name] = _tabulate(parts, axes)
    return result


def _size(context: Context, n_pairs: int, sample_size: SampleSize | None) -> int:
    """Say how many cells are scored against all. Past a preset's cap they are fewer, to keep the work as at the cap."""
    if sample_size is not None:
        return scored_size(n_pairs, sample_size)
    cap = context.preset.embedding_cells
    return scored_size(n_pairs, "all") if n_pairs <= cap else max(cap**2 // n_pairs, cap // _LEAST_SHARE_OF_CAP)


def _remark_on_sample(context: Context, sample: Sample, sample_size: SampleSize | None, result: Result) -> None:
    """Record the size of a sample: among several pairs of modalities, that of the smallest."""
    if sample.whole or sample.core > context.sizes.get("aligned cells", sample.core):
        return
    context.sizes["aligned cells"] = sample.core
    context.sizes["aligned cells added for small groups"] = len(sample) - sample.core
    result.notes["sample"] = (
        f"A sample of {len(sample):,} cells was scored against all {sample.total:,} pairs, weighted so that "
        "small cell types count no more than their share. "
    ) + (
        "The intervals allow for that. preset='full' scores every cell."
        if sample_size is None
        else "The intervals cover what all cells would give. sample_size='all' scores every cell."
    )


def _cell_types(context: Context, key: str) -> Labels:
    labels = context.labels(key, cell_types=True)
    if len(labels.names) > _MAX_TYPES:
        raise ValueError(
            f"obs[{key!r}] has {len(labels.names):,} distinct values, and the limit is {_MAX_TYPES:,}. "
            "Pass a column of cell types as label_key."
        )
    return labels


def _labels(context: Context, key: str | None, result: Result) -> Labels | None:
    """Encode cell types in the order of `numpy.unique`, by which UniVI settles a tied vote."""
    if key is None:
        return None
    labels = _cell_types(context, key)
    _remark_on_conflicts(context, key, result)
    if pd.api.types.is_numeric_dtype(pd.Series(context.column(key).dropna().unique().tolist())):
        return labels
    order = np.argsort(labels.names)
    return Labels(np.append(np.argsort(order), -1)[labels.codes].astype(np.int32), labels.names[order])


def _remark_on_conflicts(context: Context, key: str, result: Result) -> None:
    """Say so if the labels come from the modalities' own `obs`, and these give a cell different types."""
    own = {name: column_of(mod.obs, key) for name, mod in getattr(context.data, "mod", {}).items() if key in mod.obs}
    columns = list(own.values())
    if key in context.data.obs or all(column.equals(columns[0]) for column in columns[1:]):
        return
    merged = pd.concat([column.dropna().astype(object) for column in columns])
    n_conflicts = merged.index[merged.to_numpy() != context.column(key).reindex(merged.index).to_numpy()].nunique()
    if n_conflicts:
        result.notes["labels"] = (
            f"The modalities disagree on obs[{key!r}] for {n_conflicts:,} cells. Each gets the first type "
            f"found in {listing(own)}. Put the labels in mdata.obs to choose."
        )


def _split(context: Context, split_key: str | None, result: Result) -> tuple[np.ndarray, np.ndarray]:
    """Mark the cells that fit the baselines, and those to score."""
    split = holdout(context, split_key)
    held_out = bool(split.test.any() or split.leaked.any() or split_key is not None)
    result.params |= {"split_key": split.split_key, "held_out": held_out}
    if not held_out:
        result.notes["split"] = (
            "No cells are known to be held out, so all are scored and the baselines are fitted on them. "
            f"Scores on training cells flatter a model. {REMEDY}"
        )
        return ~split.ood, ~split.ood
    result.notes["split"] = split.remark
    if split.leaked.any():
        result.notes["leakage"] = f"{split.leaked.sum():,} 'test' cells were trained on, and are not scored."
    return (split.train if split.train.any() else ~split.test & ~split.ood), split.test


def _embeddings(context: Context, views: list[View], rows: np.ndarray) -> dict[str, np.ndarray]:
    if context.model is None:
        return {view.name: view.points[rows] for view in views if view.points is not None}
    from vae_eval.models.multimodal import modality_latents  # imports torch

    latents = modality_latents(context.inputs, rows, [view.name for view in views])
    for view in views:
        if not np.isfinite(latents[view.name][view.present[rows]]).all():
            raise ValueError(f"The model's latent of {view.name!r} holds NaN or infinite values. Train it again.")
    return latents


def _count_cells(result: Result, views: list[View], n_scored: int, alone: np.ndarray) -> None:
    result.record("n_pairs", n_scored)
    result.record("n_unpaired", alone.sum())
    if alone.any():
        counts = {view.name: np.count_nonzero(alone & view.present) for view in views}
        each = ", ".join(f"{count:,} in {name!r}" for name, count in counts.items() if count)
        result.notes["unpaired"] = f"{alone.sum():,} cells are in one modality only ({each}), and were left out."


def _predictions(
    context: Context,
    views: list[View],
    given: Mapping[str, Any] | None,
    train: np.ndarray,
    scored: np.ndarray,
    labels: Labels | None,
    result: Result,
) -> Iterator[tuple[tuple[str, str], Result]]:
    """Score the given predictions, or else the model's, by (source, target)."""

    def choose(usable: np.ndarray) -> np.ndarray:
        size = min(_PREDICTED_CELLS, context.preset.embedding_cells)
        return np.sort(context.sample(np.flatnonzero(usable & scored), size, "predicted cells"))

    def score(target: cross_prediction.Target, rows: np.ndarray, blocks: Iterator[np.ndarray]) -> Result:
        return cross_prediction.score_prediction(context, target, rows, blocks, train, labels)

    if given is not None:
        result.notes["predictions"] = (
            "Given predictions are compared with the modality's values as they are. "
            "On raw counts, knowing a cell's depth is enough to correlate with it."
        )
        for target, matrix, own in cross_prediction.given_predictions(given, views, context.data):
            rows = choose(own >= 0)
            if len(rows) < 2:
                raise ValueError(f"{matrix.where} covers fewer than two of the scored cells. Predict the 'test' cells.")
            whole = next(view for view in views if view.name == target.view.name)
            result.notes["predictions"] += _coverage(whole, scored, own >= 0, matrix.shape[1])
            blocks = (dense(block) for _, block in matrix.blocks(own[rows]))
            yield ("given", target.view.name), score(target, rows, blocks)
    elif context.model is not None:
        from vae_eval.models.multimodal import Multimodal, cross_predictions  # imports torch

        assert isinstance(context.model, Multimodal)
        if context.model.prediction_remark:
            result.notes["predictions"] = context.model.prediction_remark
        for source, view in itertools.permutations(views, 2):
            rows = choose(source.present & view.present)
            if (source.name, view.name) in context.model.directions and len(rows) > 1:
                means = cross_predictions(context.inputs, rows, source.name, view.name)
                yield (source.name, view.name), score(cross_prediction.model_target(context, view, rows), rows, means)


def _coverage(view: View, scored: np.ndarray, predicted: np.ndarray, n_features: int) -> str:
    """Say how much of a modality was predicted, unless all of it was."""
    assert view.matrix is not None
    cells = predicted[scored & view.present]
    if cells.all() and n_features == view.matrix.shape[1]:
        return ""
    return (
        f" Those of {view.name!r} cover {cells.sum():,} of {len(cells):,} scored cells "
        f"and {n_features:,} of {view.matrix.shape[1]:,} features."
    )


def _large_enough(pairs: Parts, result: Result) -> Parts:
    """Leave out pairs of modalities with a handful of cells, whose recall is high by chance, if others have more."""
    large = {names: part for names, part in pairs.items() if part.scores["n_pairs"] >= LEAST_PAIRS}
    if 0 < len(large) < len(pairs):
        small = "; ".join(f"{a!r} and {b!r}" for a, b in pairs if (a, b) not in large)
        result.notes["pairs"] = (
            f"Pairs with fewer than {LEAST_PAIRS} cells are in the tables, but not the means: {small}."
        )
    return large or pairs


def _average(result: Result, parts: Parts) -> None:
    """Average the parts' scores, or take the worst where the name says so.

    The parts share cells, so the ends of their intervals are averaged too, which errs on the wide side.
    """
    for name in dict.fromkeys(name for part in parts.values() for name in part.estimates):
        found = [part.estimates.get(name, Estimate(np.nan)) for part in parts.values()]
        if any(np.isnan(estimate.value) for estimate in found):
            reasons = (part.notes[name] for part in parts.values() if name in part.notes)
            result.undefined([name], next(reasons, "It is undefined for some of the modalities: see the tables."))
        else:
            result.record(name, min(found) if "worst" in name else Estimate(*np.mean(found, axis=0)))


def _stack_tables(parts: Parts, axes: list[str]) -> dict[str, pd.DataFrame]:
    stacked = {}
    for name in dict.fromkeys(name for part in parts.values() for name in part.tables):
        tables = {key: part.tables[name] for key, part in parts.items() if name in part.tables}
        if name == "confusion":  # indexed by direction already
            stacked[name] = pd.concat(tables.values()).fillna(0).astype(np.int64)
        else:
            stacked[name] = pd.concat(tables, names=axes)
    return stacked


def _tabulate(parts: Parts, axes: list[str]) -> pd.DataFrame:
    """Give each part a row, with the ends of each interval as `<score>_low` and `<score>_high`."""
    rows = [
        {
            name + suffix: end
            for name, estimate in part.estimates.items()
            for suffix, end in zip(("", "_low", "_high"), estimate, strict=True)
            if not suffix or not np.isnan(end)
        }
        for part in parts.values()
    ]
    return pd.DataFrame(rows, pd.MultiIndex.from_tuples(parts, names=axes))
