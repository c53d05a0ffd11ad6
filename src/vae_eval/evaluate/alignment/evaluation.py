"""Alignment of paired modalities, pair by pair."""

import itertools
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict

import numpy as np
import pandas as pd

from vae_eval._on_disk import column_of
from vae_eval.data.labels import Labels
from vae_eval.data.names import listing, obs_column
from vae_eval.data.storage.matrix import dense
from vae_eval.evaluate.alignment import cross_prediction
from vae_eval.evaluate.alignment.cca_baseline import principal_components
from vae_eval.evaluate.alignment.modalities import FUSED, ModalityData, Reps, find_modalities, with_panels
from vae_eval.evaluate.alignment.pairing import Options, Pairing
from vae_eval.evaluate.setup.holdout.claimed import REMEDY
from vae_eval.evaluate.setup.setup import Setup
from vae_eval.evaluate.setup.streams import Stream
from vae_eval.kernels.threads import serial_blas
from vae_eval.metrics.alignment.fusion import sign_of_fusion
from vae_eval.metrics.alignment.matching import are_one_embedding
from vae_eval.metrics.stats.sampling import Sample, SampleSize, scored_sample, scored_size
from vae_eval.protocol.alignment import LEAST_PAIRS
from vae_eval.results import Estimate, Result
from vae_eval.results.scores import CROSS_PREDICTION, alignment

Parts = dict[tuple[str, str], Result]

_SWITCHED_OFF = "The CCA baseline was switched off."
_MAX_TYPES = 1_000
_WORST_OF_PAIRS = ("worst_direction_macro_f1", "cca_worst_direction_macro_f1", "chance_worst_direction_macro_f1")
_LEAST_SHARE_OF_CAP = 6


def align(
    setup: Setup,
    *,
    use_rep: Reps | None = None,
    modalities: Sequence[str] | None = None,
    predictions: Mapping[str, object] | None = None,
    baseline: bool = True,
    options: Options = Options(),
    sample_size: SampleSize | None = None,
) -> Result:
    """Score the alignment of the model's latents or of `use_rep`, and the model's or the given predictions.

    Without a `sample_size`, as in the gates, the preset says how many cells are scored against all.
    """
    result = Result("align")
    labels = _labels(setup, result)
    views = find_modalities(setup, use_rep, modalities)
    if baseline or predictions is not None or setup.model is not None:
        views = [with_panels(setup, view) for view in views]
        _note_panels(result, views)
    result.params |= {"use_rep": use_rep, "modalities": [view.name for view in views], **asdict(options)}
    result.params |= {"sample_size": sample_size, "label_key": setup.label_key, "batch_key": setup.batch_key}
    scores = alignment(options.recall_ks)
    train, scored = _split(setup, result)
    n_modalities = np.sum([view.present for view in views], axis=0)
    paired = np.flatnonzero(scored & (n_modalities > 1))
    pairs: Parts = {}
    directions: Parts = {}
    if len(paired) < 2:
        skip_reason = f"Fewer than two paired cells are held out. {REMEDY}"
    elif setup.model is None and use_rep is None:
        skip_reason = "There are no embeddings to align. Pass a model or use_rep."
    else:
        skip_reason = getattr(setup.model, "joint_only", "")
    if not skip_reason:
        for a, b in itertools.combinations(views, 2):
            _size(setup, int(np.sum(scored & a.present & b.present)), sample_size)
        pairs, directions = _score_pairs(setup, result, views, paired, train, labels, options, sample_size, baseline)
    _average(result, _large_enough(pairs, result))
    result.undefined(
        [name for name in (*scores, "cca_foscttm") if name not in result.estimates],
        skip_reason or result.notes.get("fused", "No two modalities share two scored cells."),
    )
    _count_cells(result, views, len(paired), n_modalities == 1)
    if options.metric == "cosine":
        result.notes["metric"] = "Cosine distance depends on the origin: the embeddings were not centred."

    predicted = dict(_predictions(setup, views, predictions, train, scored, labels, result))
    _average(result, predicted)
    result.show(scores | CROSS_PREDICTION)
    _errors_by_target(result, predicted)
    for name, parts, axes in (
        ("per_pair", pairs, ["first", "second"]),
        ("per_direction", directions, ["source", "target"]),
        ("per_prediction", predicted, ["source", "target"]),
    ):
        if parts:
            result.tables |= _stack_tables(parts, axes)
            result.tables[name] = _tabulate(parts, axes)
    return result


def _score_pairs(
    setup: Setup,
    result: Result,
    views: list[ModalityData],
    paired: np.ndarray,
    train: np.ndarray,
    labels: Labels | None,
    options: Options,
    sample_size: SampleSize | None,
    baseline: bool,
) -> tuple[Parts, Parts]:
    """Score each pair of modalities on the `paired` rows. Returns the results by pair, and by direction."""
    rows = setup.shuffled(paired, Stream.ALIGNED_CELLS)
    embeddings = _embeddings(setup, views, rows)
    result.provenance["embeddings"] = {
        name: f"{zlib.crc32(np.ascontiguousarray(z).data):08x}" for name, z in embeddings.items()
    }
    pairs: Parts = {}
    directions: Parts = {}
    samples = []
    for a, b in itertools.combinations(views, 2):
        both = a.present[rows] & b.present[rows]
        if both.sum() < 2:
            result.notes[f"{a.name} and {b.name}"] = f"{a.name!r} and {b.name!r} share too few cells to be scored."
            continue
        first, second = (embeddings[view.name][slice(None) if both.all() else both] for view in (a, b))
        if are_one_embedding(first, second):
            raise ValueError(f"{a.name!r} and {b.name!r} have the same embedding, identical in every cell. {FUSED}")
        with serial_blas():
            reduced = principal_components(setup, (a, b), train, rows[both]) if baseline else _SWITCHED_OFF
            cca = reduced if isinstance(reduced, str) else reduced.cca(first.shape[1])
            values = None if isinstance(reduced, str) else reduced.scored
            sign = sign_of_fusion(first, second, values, options.metric)
        if sign:
            result.notes["fused"] = (
                f"{a.name!r} and {b.name!r} hold one embedding, given twice with small differences: {sign}. {FUSED} "
                "If that was done, the model has memorised these pairs: score cells that it was not trained on."
            )
            continue
        types = labels and labels.take(rows[both])
        samples.append(scored_sample(len(first), _size(setup, len(first), sample_size), [types.codes] if types else []))
        pairing = Pairing(
            (a.name, b.name),
            types,
            options,
            samples[-1],
            _panel_codes((a, b), rows[both]),
            generalise=sample_size is None,
        )
        pairing.score(first, second, cca)
        pairing.result.record("n_pairs", both.sum())
        pairing.result.record("n_unpaired", (a.present ^ b.present).sum())
        pairs[a.name, b.name] = pairing.result
        directions[a.name, b.name], directions[b.name, a.name] = pairing.directions
    if partial := [sample for sample in samples if not sample.is_complete]:
        _note_sample(setup, min(partial[::-1], key=lambda sample: sample.n_uniform), sample_size, result)
    return pairs, directions


def _panel_codes(pair: tuple[ModalityData, ModalityData], rows: np.ndarray) -> np.ndarray | None:
    """Number the combinations of panels among these cells, if there are several."""
    codes = [view.panels.codes[rows] for view in pair if view.panels is not None]
    combined = np.unique(codes, axis=1, return_inverse=True)[1].ravel().astype(np.int32) if codes else np.zeros(1)
    return combined if combined.any() else None


def _note_panels(result: Result, views: list[ModalityData]) -> None:
    lacking = [
        f"{listing(view.matrix.features[~view.panels.holds.all(axis=0)])} of {view.name!r}"
        for view in views
        if view.matrix is not None and view.panels is not None
    ]
    if lacking:
        result.notes["panels"] = (
            f"Some batches have no values for {' and '.join(lacking)}, which are taken as not measured there. Those "
            "values count in no prediction or baseline, and a cell's partner is ranked among cells with its panel."
        )


def _errors_by_target(result: Result, predicted: Parts) -> None:
    """Give each target its own squared errors, if there are several, since their scales differ."""
    targets = list(dict.fromkeys(target for _, target in predicted))
    for name in ("prediction_mse", "baseline_prediction_mse") if len(targets) > 1 else ():
        own = [f"{target}.{name}" for target in targets]
        result.undefined([name], f"The modalities are on different scales: see {listing(own)}, or prediction_skill.")
        for target, score in zip(targets, own, strict=True):
            estimates = [part.estimates[name] for (_, to), part in predicted.items() if to == target]
            result.record(score, Estimate(*np.mean(estimates, axis=0)))
    result.show({f"{target}.prediction_mse": CROSS_PREDICTION["prediction_mse"] for target in targets})


def _size(setup: Setup, n_pairs: int, sample_size: SampleSize | None) -> int:
    """Say how many cells are scored against all. Past a preset's cap they are fewer, to keep the work as at the cap."""
    if sample_size is not None:
        return scored_size(n_pairs, sample_size)
    cap = setup.preset.embedding_cells
    return scored_size(n_pairs, "all") if n_pairs <= cap else max(cap**2 // n_pairs, cap // _LEAST_SHARE_OF_CAP)


def _note_sample(setup: Setup, sample: Sample, sample_size: SampleSize | None, result: Result) -> None:
    setup.sizes["aligned cells"] = sample.n_uniform
    setup.sizes["aligned cells added for small groups"] = len(sample) - sample.n_uniform
    result.notes["sample"] = (
        f"A sample of {len(sample):,} cells was scored against all {sample.total:,} pairs, weighted so that "
        "small cell types count no more than their share. "
    ) + (
        "The intervals allow for that. preset='full' scores every cell."
        if sample_size is None
        else "The intervals cover what all cells would give. sample_size='all' scores every cell."
    )


def _labels(setup: Setup, result: Result) -> Labels | None:
    """Encode cell types in the order of `numpy.unique`, by which UniVI settles a tied vote."""
    key, labels = setup.label_key, setup.labels
    if key is None or labels is None:
        return None
    if len(labels.names) > _MAX_TYPES:
        raise ValueError(
            f"obs[{key!r}] has {len(labels.names):,} distinct values, and the limit is {_MAX_TYPES:,}. "
            "Pass a column of cell types as label_key."
        )
    _note_conflicts(setup, key, result)
    if pd.api.types.is_numeric_dtype(pd.Series(obs_column(setup.data, key).dropna().unique().tolist())):
        return labels
    order = np.argsort(labels.names)
    return Labels(np.append(np.argsort(order), -1)[labels.codes].astype(np.int32), labels.names[order])


def _note_conflicts(setup: Setup, key: str, result: Result) -> None:
    """Say so if the labels come from the modalities' own `obs`, and these give a cell different types."""
    by_modality = {
        name: column_of(mod.obs, key) for name, mod in getattr(setup.data, "mod", {}).items() if key in mod.obs
    }
    columns = list(by_modality.values())
    if key in setup.data.obs or all(column.equals(columns[0]) for column in columns[1:]):
        return
    merged = pd.concat([column.dropna().astype(object) for column in columns])
    n_conflicts = merged.index[
        merged.to_numpy() != obs_column(setup.data, key).reindex(merged.index).to_numpy()
    ].nunique()
    if n_conflicts:
        result.notes["labels"] = (
            f"The modalities disagree on obs[{key!r}] for {n_conflicts:,} cells. Each gets the first type "
            f"found in {listing(by_modality)}. Put the labels in mdata.obs to choose."
        )


def _split(setup: Setup, result: Result) -> tuple[np.ndarray, np.ndarray]:
    """Mark the cells that fit the baselines, and those to score."""
    split = setup.holdout
    held_out = bool(split.test.any() or split.leaked.any() or setup.split_key is not None)
    result.params |= {"split_key": split.split_key, "held_out": held_out}
    if not held_out:
        result.notes["split"] = (
            "No cells are known to be held out, so all are scored and the baselines are fitted on them. "
            f"Scores on training cells flatter a model. {REMEDY}"
        )
        return ~setup.ood, ~setup.ood
    result.notes["split"] = split.note
    if split.leaked.any():
        result.notes["leakage"] = f"{split.leaked.sum():,} 'test' cells were trained on, and are not scored."
    return (split.train if split.train.any() else ~split.test & ~setup.ood), split.test


def _embeddings(setup: Setup, views: list[ModalityData], rows: np.ndarray) -> dict[str, np.ndarray]:
    if setup.model is None:
        return {view.name: view.points[rows] for view in views if view.points is not None}
    from vae_eval.models.multimodal import modality_latents  # imports torch

    latents = modality_latents(setup.inputs, rows, [view.name for view in views])
    for view in views:
        if not np.isfinite(latents[view.name][view.present[rows]]).all():
            raise ValueError(f"The model's latent of {view.name!r} holds NaN or infinite values. Train it again.")
    return latents


def _count_cells(result: Result, views: list[ModalityData], n_scored: int, alone: np.ndarray) -> None:
    result.record("n_pairs", n_scored)
    result.record("n_unpaired", alone.sum())
    if alone.any():
        counts = {view.name: np.count_nonzero(alone & view.present) for view in views}
        each = ", ".join(f"{count:,} in {name!r}" for name, count in counts.items() if count)
        result.notes["unpaired"] = f"{alone.sum():,} cells are in one modality only ({each}), and were left out."


def _predictions(
    setup: Setup,
    views: list[ModalityData],
    given: Mapping[str, object] | None,
    train: np.ndarray,
    scored: np.ndarray,
    labels: Labels | None,
    result: Result,
) -> Iterator[tuple[tuple[str, str], Result]]:
    """Score the given predictions, or else the model's, by (source, target)."""

    def choose(usable: np.ndarray) -> np.ndarray:
        size = setup.preset.predicted_cells
        return np.sort(setup.sample(np.flatnonzero(usable & scored), size, Stream.PREDICTED_CELLS, "predicted cells"))

    def score(target: cross_prediction.Target, rows: np.ndarray, blocks: Iterator[np.ndarray]) -> Result:
        return cross_prediction.score_prediction(setup, target, rows, blocks, train, labels)

    if given is not None:
        result.notes["predictions"] = (
            "Given predictions are compared with the modality's values as they are. "
            "On raw counts, knowing a cell's depth is enough to correlate with it."
        )
        for target, matrix, places in cross_prediction.given_predictions(given, views, setup.data):
            rows = choose(places >= 0)
            if len(rows) < 2:
                raise ValueError(f"{matrix.where} covers fewer than two of the scored cells. Predict the 'test' cells.")
            whole = next(view for view in views if view.name == target.view.name)
            result.notes["predictions"] += _coverage(whole, scored, places >= 0, matrix.shape[1])
            blocks = (dense(block) for _, block in matrix.blocks(places[rows]))
            yield ("given", target.view.name), score(target, rows, blocks)
    elif setup.model is not None:
        from vae_eval.models.multimodal import Multimodal, cross_predictions  # imports torch

        assert isinstance(setup.model, Multimodal)
        if setup.model.prediction_remark:
            result.notes["predictions"] = setup.model.prediction_remark
        for source, view in itertools.permutations(views, 2):
            rows = choose(source.present & view.present)
            if (source.name, view.name) in setup.model.directions and len(rows) > 1:
                means = cross_predictions(setup.inputs, rows, source.name, view.name)
                yield (source.name, view.name), score(cross_prediction.model_target(setup, view, rows), rows, means)


def _coverage(view: ModalityData, scored: np.ndarray, predicted: np.ndarray, n_features: int) -> str:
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
    """Average the parts' scores, or take the worst.

    The parts share cells, so the ends of their intervals are averaged too, which errs on the wide side.
    """
    for name in dict.fromkeys(name for part in parts.values() for name in part.estimates):
        estimates = [part.estimates.get(name, Estimate(np.nan)) for part in parts.values()]
        if any(np.isnan(estimate.value) for estimate in estimates):
            reasons = (part.notes[name] for part in parts.values() if name in part.notes)
            result.undefined([name], next(reasons, "It is undefined for some of the modalities: see the tables."))
        else:
            result.record(name, min(estimates) if name in _WORST_OF_PAIRS else Estimate(*np.mean(estimates, axis=0)))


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
