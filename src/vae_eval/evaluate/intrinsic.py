"""Gate 1's measurements: likelihood, use of the latent, and generated cells."""

import numbers
from typing import NamedTuple

import numpy as np
import pandas as pd

from vae_eval.data.labels import Labels
from vae_eval.evaluate import generation
from vae_eval.evaluate.context import Context
from vae_eval.evaluate.dispersion import dispersion, scattered_cells
from vae_eval.evaluate.holdout import REMEDY, Holdout, holdout, training_inputs
from vae_eval.evaluate.no_latent import fit_no_latent
from vae_eval.metrics import intervals
from vae_eval.models import passes
from vae_eval.models.inputs import Inputs
from vae_eval.models.interface import NotFiniteError
from vae_eval.results import Estimate, Result

ACTIVE_VARIANCE = 0.01
MOST_SAMPLES = 100_000

_FEWEST_CELLS = 10
_TRAINING_SAMPLES = 4
_NULL_CELLS = 10_000
_TEST_SCORES = ("nll_test", "nll_null", "gain_test")
_TRAIN_SCORES = ("nll_train", "nll_null_train", "gain_train")
_BOUND_SCORES = ("kl", "elbo", "iwae")


class _Cells(NamedTuple):
    inputs: Inputs
    rows: np.ndarray


class _Decoded(NamedTuple):
    """One modality's cells for each dispersion score, and those to compare or the reason why there are none."""

    scattered: dict[str, np.ndarray]
    compared: tuple[np.ndarray, np.ndarray] | str


def intrinsic(context: Context, *, split_key: str | None, label_key: str | None, n_samples: int | None) -> Result:
    """Measure a model on its own terms. With several modalities, each also gets a part of its own."""
    n_samples = context.preset.importance_samples if n_samples is None else n_samples
    if not isinstance(n_samples, numbers.Integral) or not 1 <= n_samples <= MOST_SAMPLES:
        raise ValueError(f"n_importance_samples must be a whole number from 1 to {MOST_SAMPLES:,}, not {n_samples!r}.")
    result = Result("intrinsic")
    label_key = context.label_key(label_key, result)
    split, inputs = holdout(context, split_key), context.inputs
    model = inputs.model
    result.params |= {"split_key": split.split_key, "n_importance_samples": n_samples}
    result.params["has_record"] = model.training.cells is not None
    labels = None if label_key is None else context.labels(label_key, cell_types=True)
    measured = inputs.measured
    if not measured.all():
        result.notes["empty_cells"] = f"Left out {(~measured).sum():,} cells without any counts in the model's genes."
    if split.remark:
        result.notes["held_out"] = split.remark
    usable = measured & ~split.ood
    result.record("n_train", (split.train & usable).sum())
    result.record("n_test", (split.test & usable).sum())
    result.record("n_leaked", split.leaked.sum())
    if labels is not None and (labels.codes[split.train] >= 0).any():
        trained, tested = (
            np.bincount(labels.codes[cells] + 1, minlength=len(labels.names) + 1)[1:]
            for cells in (split.train, split.test)
        )
        result.params["untrained_labels"] = list(
            labels.names[(trained == 0) & (tested >= generation.FEWEST_OF_A_LABEL)]
        )
    if model.training.history is not None:
        result.tables["history"] = model.training.history

    test = _Cells(
        inputs, context.sample(np.flatnonzero(split.test & usable), context.preset.likelihood_cells, "held-out cells")
    )
    train = _training_cells(context, split.train & usable)
    anyone = _Cells(inputs, context.sample(np.flatnonzero(usable), context.preset.likelihood_cells, "encoded cells"))
    if len(anyone.rows) < _FEWEST_CELLS:
        raise ValueError(f"Only {len(anyone.rows)} cells have counts and are not 'ood'. Pass at least {_FEWEST_CELLS}.")
    few = f"Only {len(test.rows)}" if len(test.rows) else "No"
    # Where the model has lost its record, the remark says how to restore it, which beats training again.
    lost = f"{model.training.remark} Otherwise: " if model.training.cells is None and model.training.remark else ""
    none_held_out = f"{few} cells are known to be held out from training. {lost}{REMEDY}"
    has_test = len(test.rows) >= _FEWEST_CELLS
    # All samples are drawn before any is read, so that data on disk are passed over once for them.
    decodes = "likelihood" not in model.limits
    encoded = test if has_test else anyone
    for cells in (encoded, *([train or anyone] if decodes else [])):
        cells.inputs.expect(cells.rows)
    decoded = {
        name: _decoded_cells(context, np.flatnonzero(usable & inputs.present(name)), split, none_held_out)
        for name in (inputs.matrices if decodes else ())
    }
    _record_latent_use(context, result, encoded)
    parts = {name: Result("intrinsic") for name in inputs.matrices} if len(inputs.matrices) > 1 else {}
    if not decodes:
        for part in (result, *parts.values()):
            scores = [
                *_TEST_SCORES,
                *_TRAIN_SCORES,
                "gain_kept",
                "dispersion",
                "dispersion_train",
                "explained",
                "explained_train",
                *generation.ALL_SCORES,
            ]
            part.undefined(scores, model.limits["likelihood"])
        result.undefined(_BOUND_SCORES, model.limits["likelihood"])
    else:
        _record_likelihoods(context, result, parts, train, test if has_test else None, anyone, n_samples, none_held_out)
        for name, chosen in decoded.items():
            _record_cells(context, parts.get(name, result), name, chosen, labels, none_held_out)
    if not has_test:
        result.undefined(_BOUND_SCORES, none_held_out)
    _gather(result, parts)
    return result


def _training_cells(context: Context, train: np.ndarray) -> _Cells | None:
    """Take training cells from the data or, where those have too few, from the data that the model holds."""
    if train.sum() >= _FEWEST_CELLS:
        size = max(_NULL_CELLS, context.preset.likelihood_cells)
        return _Cells(context.inputs, context.sample(np.flatnonzero(train), size, "training cells"))
    held, rows = training_inputs(context), context.inputs.model.training.rows
    if held is None or rows is None or len(rows) < _FEWEST_CELLS:
        return None
    rows = rows[held.measured[rows]]
    return _Cells(held, context.rng("training cells").permutation(rows)[:_NULL_CELLS])


def _record_latent_use(context: Context, result: Result, cells: _Cells) -> None:
    found = passes.latent_use(*cells, context.rng("latent use"))
    _require_finite(found.means, "latent values")
    table = pd.DataFrame({"variance": found.means.var(axis=0, ddof=1, dtype=np.float64)}).rename_axis("dimension")
    table["active"] = table["variance"] > ACTIVE_VARIANCE
    if found.kl_by_dimension is not None:
        table["kl"] = found.kl_by_dimension.mean(axis=0)
    result.tables["per_dimension"] = table
    result.record("active_units", table["active"].sum(), "higher")
    limit = context.inputs.model.limits.get("prior")
    if limit is None:
        result.record("kl_z", intervals.of_mean(found.kl))
        result.record("prior_misfit", abs(found.surprise.mean()) / len(table))
    else:
        result.undefined(["kl_z", "prior_misfit", *_BOUND_SCORES], limit)


def _record_likelihoods(
    context: Context,
    result: Result,
    parts: dict[str, Result],
    train: _Cells | None,
    test: _Cells | None,
    anyone: _Cells,
    n_samples: int,
    none_held_out: str,
) -> None:
    """Score training and held-out cells under the model, and under the model with no latent."""
    no_latent = fit_no_latent(*(train or anyone))
    if train is None:
        result.notes["nll_null"] = "Without training cells, the model with no latent was fitted to the cells at hand."
    gains: dict[str, list[np.ndarray]] = {name: [] for name in ("", *parts)}
    no_training = "None of the model's training cells is in the data. Pass them together with the held-out cells."
    if not result.params["has_record"]:
        no_training = f"It is not known which cells the model was trained on. {REMEDY}"
    for cells, names, draws, reason in (
        (train, _TRAIN_SCORES, min(n_samples, _TRAINING_SAMPLES), no_training),
        (test, _TEST_SCORES, n_samples, none_held_out),
    ):
        if cells is None:
            for part in (result, *parts.values()):
                part.undefined([*names, "gain_kept"], reason)
            continue
        rows = cells.rows[: context.preset.likelihood_cells]
        scores, null = (
            passes.cell_scores(cells.inputs, rows, draws, context.rng(names[0])),
            no_latent.nll(cells.inputs, rows),
        )
        present = {name: cells.inputs.present(name)[rows] for name in null}
        own = {name: np.array([scores.nll[name], null[name]])[:, present[name]] for name in parts}
        total = np.sum([np.where(present[name], [scores.nll[name], null[name]], 0) for name in null], axis=0)
        _require_finite(total[0], "likelihoods")
        for name, (nll, null_nll) in {"": total, **own}.items():
            part = parts.get(name, result)
            if len(nll) < _FEWEST_CELLS:
                part.undefined([*names, "gain_kept"], f"Too few of the cells have {name} values.")
                continue
            gains[name].append(null_nll - nll)
            for score, values, better in zip(
                names, (nll, null_nll, null_nll - nll), ("lower", "", "higher"), strict=True
            ):
                part.record(score, intervals.of_mean(values), None if score == "nll_null_train" else better)  # type: ignore[arg-type]
        if cells is test and "kl" not in result.estimates:
            result.record("kl", intervals.of_mean(scores.kl), "")
            for name, values in (("elbo", -total[0] - scores.kl), ("iwae", scores.iwae)):
                result.record(name, intervals.of_mean(values), "higher")
                result.record(f"{name}_se", intervals.standard_error(values))
    for name, found in gains.items():
        if len(found) == 2:
            _record_gain_kept(parts.get(name, result), *found)


def _record_gain_kept(result: Result, train: np.ndarray, test: np.ndarray) -> None:
    """Record the share of the gain on training cells that survives on held-out ones, by the delta method."""
    if not intervals.of_mean(train).low > 0:
        return result.undefined(
            ["gain_kept"], "The model gains nothing on its training cells, so it cannot have overfitted them."
        )
    kept = test.mean() / train.mean()
    error = np.hypot(intervals.standard_error(test), kept * intervals.standard_error(train)) / train.mean()
    result.record("gain_kept", intervals.around(kept, error, min(len(train), len(test)) - 1), "higher")


def _decoded_cells(context: Context, usable: np.ndarray, split: Holdout, none_held_out: str) -> _Decoded:
    """Draw and announce the cells that one modality's decoder is held against."""
    test, train = usable[split.test[usable]], usable[split.train[usable]]
    scattered = {
        score: scattered_cells(context, rows, score)
        for score, rows in (("dispersion", test), ("dispersion_train", train))
    }
    compared = generation.compared_cells(context, test, usable) if len(test) >= _FEWEST_CELLS else none_held_out
    context.inputs.expect(*scattered.values(), *(() if isinstance(compared, str) else compared))
    return _Decoded(scattered, compared)


def _record_cells(
    context: Context, result: Result, name: str, chosen: _Decoded, labels: Labels | None, none_held_out: str
) -> None:
    """Compare one modality's real cells with those that the decoder draws."""
    for score, reason in (("dispersion", none_held_out), ("dispersion_train", "No training cells are here.")):
        rows = chosen.scattered[score]
        estimate, explained = dispersion(context, name, rows) if len(rows) >= _FEWEST_CELLS else (np.nan, np.nan)
        result.record(score.replace("dispersion", "explained"), explained, or_else=reason)
        result.record(score, estimate, "nearer 1" if score == "dispersion" else None, or_else=reason)
    if isinstance(chosen.compared, str):
        return result.undefined(generation.ALL_SCORES, chosen.compared)
    generation.compare_cells(context, result, name, *chosen.compared, labels)


def _gather(result: Result, parts: dict[str, Result]) -> None:
    """List each modality's scores under its name; without a name, a score of generated cells is the worst of them."""
    if not parts:
        return
    for name, part in parts.items():
        for score, estimate in part.estimates.items():
            result.record(f"{name}.{score}", estimate, part.better.get(score), or_else=part.notes.get(score, ""))
    for score, better in generation.SCORES.items():
        found = [part.estimates[score] for part in parts.values() if np.isfinite(part.estimates[score].value)]
        worst = (max if better == "lower" else min)(found, default=Estimate(np.nan))
        result.record(score, worst, or_else=next(iter(parts.values())).notes.get(score, ""))
    result.parts = parts


def _require_finite(values: np.ndarray, what: str) -> None:
    broken = ~np.isfinite(values.reshape(len(values), -1)).all(axis=1)
    if broken.any():
        raise NotFiniteError(f"NaN or infinite {what} for {broken.sum():,} of {len(values):,} cells")
