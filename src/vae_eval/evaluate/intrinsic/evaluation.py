"""Gate 1's measurements: likelihood, use of the latent, and generated cells."""

import numbers
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from vae_eval.evaluate.intrinsic import dispersion, generation
from vae_eval.evaluate.intrinsic.likelihood import (
    BOUND_SCORES,
    FEWEST_CELLS,
    TEST_SCORES,
    TRAIN_SCORES,
    record_likelihoods,
    require_finite,
)
from vae_eval.evaluate.setup.holdout.claimed import REMEDY, Holdout
from vae_eval.evaluate.setup.holdout.evidence import Evidence
from vae_eval.evaluate.setup.setup import Setup
from vae_eval.evaluate.setup.streams import Stream, Streams
from vae_eval.metrics.stats import intervals
from vae_eval.models import passes
from vae_eval.models.inputs import Rows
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
    usable = inputs.measured & ~setup.ood
    if (n_cells := usable.sum()) < FEWEST_CELLS:
        raise ValueError(f"Only {n_cells} cells have counts and are not 'ood'. Pass at least {FEWEST_CELLS}.")
    # Verifying the split reads some of the same cells, so sampling first lets one pass over data on disk serve both.
    samples = _sample(setup, setup.claimed, usable)
    if not np.array_equal((setup.holdout.train, setup.holdout.test), (setup.claimed.train, setup.claimed.test)):
        samples = _sample(setup, setup.holdout, usable)
    train, test = samples.train or _why_no_training_cells(setup), samples.test or _why_too_few_held_out(setup, usable)

    _record_split(setup, result, usable)
    steps = [lambda draft: _record_latent_use(setup, draft, samples.test or samples.any_cells)]
    if not (limit := inputs.model.limits.get("likelihood")):
        if samples.train is None:
            result.notes["nll_null"] = "Without training cells, the null model was fitted to the cells at hand."
        fitted, no_test = samples.train or samples.any_cells, _why_too_few_held_out(setup, usable)
        steps.append(lambda draft: record_likelihoods(setup, draft, fitted, train, test, n_samples))
        for name in inputs.matrices:
            steps.append(partial(_record_dispersion, setup, name, samples.scattered[name], no_test))
            steps.append(partial(_record_generated, setup, name, samples.compared[name] or no_test))
    _record_side_by_side(setup, result, steps)
    if limit:
        for part in (result, *result.parts.values()):
            part.undefined(_DECODER_SCORES, limit)
        result.undefined(BOUND_SCORES, limit)
    if isinstance(test, str):
        result.undefined(BOUND_SCORES, test)
    _gather(result)
    return result


def _record_side_by_side(setup: Setup, result: Result, steps: list[Callable[[Result], None]]) -> None:
    """Let each step fill a result of its own, and merge those in order, so that the threads decide nothing."""
    drafts = [Result("intrinsic", parts={name: Result("intrinsic") for name in result.parts}) for _ in steps]
    setup.inputs.side_by_side(*(partial(step, draft) for step, draft in zip(steps, drafts, strict=True)))
    for draft in drafts:
        for part, filled in zip((result, *result.parts.values()), (draft, *draft.parts.values()), strict=True):
            for kind in ("estimates", "notes", "params", "tables"):
                getattr(part, kind).update(getattr(filled, kind))


def _record_dispersion(setup: Setup, name: str, samples: tuple[np.ndarray, ...], no_test: str, result: Result) -> None:
    dispersion.record_dispersion(setup, result.parts.get(name, result), name, samples, no_test)


def _record_generated(setup: Setup, name: str, samples: tuple[np.ndarray, np.ndarray] | str, result: Result) -> None:
    generation.compare_cells(setup, result.parts.get(name, result), name, samples)


class _Samples(NamedTuple):
    any_cells: Rows
    train: Rows | None
    test: Rows | None
    scattered: dict[str, tuple[np.ndarray, np.ndarray]]
    compared: dict[str, tuple[np.ndarray, np.ndarray] | str]


def _sample(setup: Setup, holdout: Holdout, usable: np.ndarray) -> _Samples:
    """Draw and prefetch every sample that the gate reads."""
    inputs, cap = setup.inputs, setup.preset.likelihood_cells
    any_cells = Rows(inputs, setup.sample(np.flatnonzero(usable), cap, Stream.ENCODED_CELLS, "encoded cells"))
    train = Evidence(setup.cache, Streams(setup.seed), setup.preset).training_cells(holdout)
    if train is not None and len(train.rows) < (holdout.train & usable).sum():
        setup.sizes["training cells"] = len(train.rows)
    rows = setup.sample(np.flatnonzero(holdout.test & usable), cap, Stream.HELD_OUT_CELLS, "held-out cells")
    test = Rows(inputs, rows) if len(rows) >= FEWEST_CELLS else None
    for cells in (train or any_cells, test or any_cells):
        cells.inputs.prefetch(cells.rows)
    present = {
        name: usable & inputs.without_gaps[name][0]
        for name in inputs.matrices
        if "likelihood" not in inputs.model.limits
    }
    scattered = {name: dispersion.sample_cells(setup, holdout, cells) for name, cells in present.items()}
    compared = {name: generation.sample_cells(setup, holdout, cells) for name, cells in present.items()}
    return _Samples(any_cells, train, test, scattered, compared)


def _record_split(setup: Setup, result: Result, usable: np.ndarray) -> None:
    split, training = setup.holdout, setup.inputs.model.training
    result.params |= {"split_key": split.split_key, "has_record": split.recorded, "held_out": split.evidence}
    for name, kind in setup.inputs.kinds.items():
        result.parts.get(name, result).params["kind"] = kind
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


def _why_too_few_held_out(setup: Setup, usable: np.ndarray) -> str:
    n_cells = (setup.holdout.test & usable).sum()
    # The note says how to restore or vouch for a split, which beats training again.
    note = f"{setup.holdout.note} Otherwise: " if setup.holdout.note and setup.holdout.evidence == "unknown" else ""
    return f"{f'Only {n_cells}' if n_cells else 'No'} cells are known to be held out from training. {note}{REMEDY}"


def _why_no_training_cells(setup: Setup) -> str:
    if setup.inputs.model.training.cells is None:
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
