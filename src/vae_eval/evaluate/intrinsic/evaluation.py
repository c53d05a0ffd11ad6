"""Gate 1's measurements: likelihood, use of the latent, and generated cells."""

import numbers

import numpy as np
import pandas as pd

from vae_eval.evaluate.intrinsic import dispersion, generation
from vae_eval.evaluate.intrinsic.likelihood import (
    BOUND_SCORES,
    FEWEST_CELLS,
    TEST_SCORES,
    TRAIN_SCORES,
    Rows,
    record_likelihoods,
    require_finite,
)
from vae_eval.evaluate.intrinsic.null_model import fit_null_model
from vae_eval.evaluate.setup.holdout import REMEDY
from vae_eval.evaluate.setup.setup import Setup
from vae_eval.evaluate.setup.streams import Stream
from vae_eval.metrics.stats import intervals
from vae_eval.models import passes
from vae_eval.results import Estimate, Result
from vae_eval.results.scores import GENERATED, INTRINSIC

ACTIVE_VARIANCE = 0.01
MOST_SAMPLES = 100_000

_DECODER_SCORES = (*TEST_SCORES, *TRAIN_SCORES, "gain_kept", *dispersion.ALL_SCORES, *generation.ALL_SCORES)


def intrinsic(setup: Setup, *, n_samples: int | None = None) -> Result:
    """Measure a model on its own terms. With several modalities, each also gets a part of its own."""
    n_samples = setup.preset.importance_samples if n_samples is None else n_samples
    if not isinstance(n_samples, numbers.Integral) or not 1 <= n_samples <= MOST_SAMPLES:
        raise ValueError(f"n_importance_samples must be a whole number from 1 to {MOST_SAMPLES:,}, not {n_samples!r}.")
    inputs = setup.inputs
    result = Result("intrinsic", {"label_key": setup.label_key, "n_importance_samples": n_samples})
    result.parts = {name: Result("intrinsic") for name in inputs.matrices if len(inputs.matrices) > 1}
    usable = inputs.measured & ~setup.holdout.ood
    _record_split(setup, result, usable)

    cap = setup.preset.likelihood_cells
    any_cells = Rows(inputs, setup.sample(np.flatnonzero(usable), cap, Stream.ENCODED_CELLS, "encoded cells"))
    if (n_cells := len(any_cells.rows)) < FEWEST_CELLS:
        raise ValueError(f"Only {n_cells} cells have counts and are not 'ood'. Pass at least {FEWEST_CELLS}.")
    train = _training_cells(setup, usable)
    test = _held_out_cells(setup, usable)
    encoded = any_cells if isinstance(test, str) else test
    inputs.prefetch(encoded.rows)

    if limit := inputs.model.limits.get("likelihood"):
        _record_latent_use(setup, result, encoded)
        for part in (result, *result.parts.values()):
            part.undefined(_DECODER_SCORES, limit)
        result.undefined(BOUND_SCORES, limit)
    else:
        # All samples are drawn and prefetched before any is read, so that data on disk are passed over once.
        fitted = any_cells if isinstance(train, str) else train
        fitted.inputs.prefetch(fitted.rows)
        no_test = test if isinstance(test, str) else _too_few_held_out(setup, 0)
        present = {name: usable & inputs.present(name) for name in inputs.matrices}
        scattered = {name: dispersion.sample_cells(setup, cells) for name, cells in present.items()}
        compared = {name: generation.sample_cells(setup, cells, no_test) for name, cells in present.items()}

        _record_latent_use(setup, result, encoded)
        if isinstance(train, str):
            result.notes["nll_null"] = "Without training cells, the null model was fitted to the cells at hand."
        null_model = fit_null_model(fitted.inputs, fitted.rows[: setup.preset.null_cells])
        record_likelihoods(setup, result, null_model, train, test, n_samples)
        for name in present:
            dispersion.record_dispersion(setup, result.parts.get(name, result), name, scattered[name], no_test)
            generation.compare_cells(setup, result.parts.get(name, result), name, compared[name])
    if isinstance(test, str):
        result.undefined(BOUND_SCORES, test)
    _gather(result)
    return result


def _record_split(setup: Setup, result: Result, usable: np.ndarray) -> None:
    split, training = setup.holdout, setup.inputs.model.training
    result.params |= {"split_key": split.split_key, "has_record": training.cells is not None}
    if n_empty := (~setup.inputs.measured).sum():
        result.notes["empty_cells"] = f"Left out {n_empty:,} cells without any counts in the model's genes."
    if split.note:
        result.notes["held_out"] = split.note
    result.record("n_train", (split.train & usable).sum())
    result.record("n_test", (split.test & usable).sum())
    result.record("n_leaked", split.leaked.sum())
    if (labels := setup.labels) is not None and (labels.codes[split.train] >= 0).any():
        trained, tested = (
            np.bincount(labels.codes[cells] + 1, minlength=len(labels.names) + 1)[1:]
            for cells in (split.train, split.test)
        )
        untrained = (trained == 0) & (tested >= generation.FEWEST_OF_A_LABEL)
        result.params["untrained_labels"] = list(labels.names[untrained])
    if training.history is not None:
        result.tables["history"] = training.history


def _held_out_cells(setup: Setup, usable: np.ndarray) -> Rows | str:
    rows = np.flatnonzero(setup.holdout.test & usable)
    if len(rows) < FEWEST_CELLS:
        return _too_few_held_out(setup, len(rows))
    return Rows(
        setup.inputs, setup.sample(rows, setup.preset.likelihood_cells, Stream.HELD_OUT_CELLS, "held-out cells")
    )


def _too_few_held_out(setup: Setup, n_cells: int) -> str:
    # Where the model has lost its record, its note says how to restore it, which beats training again.
    training = setup.inputs.model.training
    restore = f"{training.remark} Otherwise: " if training.cells is None and training.remark else ""
    return f"{f'Only {n_cells}' if n_cells else 'No'} cells are known to be held out from training. {restore}{REMEDY}"


def _training_cells(setup: Setup, usable: np.ndarray) -> Rows | str:
    """Take training cells from the data or, where those have too few, from the data that the model holds."""
    size = max(setup.preset.null_cells, setup.preset.likelihood_cells)
    if len(rows := np.flatnonzero(setup.holdout.train & usable)) >= FEWEST_CELLS:
        return Rows(setup.inputs, setup.sample(rows, size, Stream.TRAINING_CELLS, "training cells"))
    stored, training = setup.cache.training_inputs, setup.inputs.model.training
    if stored is not None and training.rows is not None and len(training.rows) >= FEWEST_CELLS:
        rows = training.rows[stored.measured[training.rows]]
        return Rows(stored, setup.rng(Stream.TRAINING_CELLS).permutation(rows)[:size])
    if training.cells is None:
        return f"It is not known which cells the model was trained on. {REMEDY}"
    return "None of the model's training cells is in the data. Pass them together with the held-out cells."


def _record_latent_use(setup: Setup, result: Result, cells: Rows) -> None:
    latent = passes.latent_use(*cells, setup.rng(Stream.LATENT_USE))
    require_finite(latent.means, "latent values")
    table = pd.DataFrame({"variance": latent.means.var(axis=0, ddof=1, dtype=np.float64)}).rename_axis("dimension")
    table["active"] = table["variance"] > ACTIVE_VARIANCE
    if latent.kl_by_dimension is not None:
        table["kl"] = latent.kl_by_dimension.mean(axis=0)
    result.tables["per_dimension"] = table
    result.record("active_units", table["active"].sum())
    if limit := setup.inputs.model.limits.get("prior"):
        result.undefined(["kl_z", "prior_misfit", *BOUND_SCORES], limit)
    else:
        result.record("kl_z", intervals.of_mean(latent.kl))
        result.record("prior_misfit", abs(latent.surprise.mean()) / len(table))


def _gather(result: Result) -> None:
    """List each modality's scores under its name; without a name, a score of generated cells is the worst of them."""
    result.show(INTRINSIC)
    for name, part in result.parts.items():
        part.show(INTRINSIC)
        for score, estimate in part.estimates.items():
            result.record(f"{name}.{score}", estimate, or_else=part.notes.get(score, ""))
        result.show({f"{name}.{score}": record for score, record in INTRINSIC.items()})
    parts = list(result.parts.values())
    for score, record in GENERATED.items() if parts else ():
        defined = [part.estimates[score] for part in parts if np.isfinite(part.estimates[score].value)]
        worst = (max if record.better == "lower" else min)(defined, default=Estimate(np.nan))
        result.record(score, worst, or_else=parts[0].notes.get(score, ""))
