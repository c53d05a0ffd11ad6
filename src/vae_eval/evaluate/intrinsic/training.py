"""Gate 0's measurements: whether the model runs on the data, and the shape of its training curves."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from vae_eval.evaluate.setup.setup import Setup
from vae_eval.evaluate.setup.streams import Stream
from vae_eval.metrics.intrinsic import curves
from vae_eval.models import passes
from vae_eval.models.interface import NotFiniteError
from vae_eval.models.wrapped import Wrapped
from vae_eval.results import Result
from vae_eval.results.scores import TRAINING

_SAMPLE = 64
_FLAT = 0.02
_MATCH = 0.03
_ROUGHLY = 3  # times that, for a ratio that the KL and dropout also move

_NO_VALIDATION = (
    "No validation curve was recorded. To get one in scvi-tools, train with check_val_every_n_epoch=1; "
    "for a wrapped model, add 'validation_loss' to its history."
)
# Score: the curves that it can use in order of preference, its measure, and the fewest epochs that it needs.
_MEASURES = {
    "loss_fall": (("loss",), curves.fall, 2),
    "reconstruction_fall": (("reconstruction",), curves.fall, 2),
    "late_slope": (("loss", "reconstruction"), curves.late_slope, 5),
    "kl_of_peak": (("kl",), curves.share_of_peak, 2),
    "kl_change": (("kl",), curves.late_change, 5),
    "validation_rebound": (("validation_loss", "validation_reconstruction"), curves.rebound, 3),
}


def training(setup: Setup) -> Result:
    """Check the data against the model, run a few cells through it, and measure its history."""
    inputs = setup.inputs
    result = Result("training")
    result.params["matched"] = [
        {"where": matrix.where, "features": matrix.shape[1], "kind": inputs.kinds[name], "scale": inputs.scale(name)}
        for name, matrix in inputs.matrices.items()
    ]
    rows = setup.sample(np.flatnonzero(inputs.measured & ~setup.ood), _SAMPLE, Stream.TRIAL_CELLS, "trial cells")
    inputs.prefetch(rows)
    result.params["trial_cells"] = len(rows)
    try:
        latent = passes.latent_use(inputs, rows, setup.rng(Stream.TRIAL))
        finite = np.isfinite(latent.means).all(axis=1)
        result.params["n_latent"] = latent.means.shape[1]
        if finite.all() and "likelihood" not in inputs.model.limits:
            finite = np.isfinite(passes.cell_scores(inputs, rows, 1, setup.rng(Stream.TRIAL)).iwae)
        if "prior" not in inputs.model.limits:
            result.record("kl", latent.kl.mean(), or_else="The model's KL is not finite.")
    except NotFiniteError:
        finite = np.zeros(len(rows), bool)
    result.record("finite_share", finite.mean())

    _record_history(setup, result, runs=bool(finite.all()))
    result.show(TRAINING)
    return result


def _record_history(setup: Setup, result: Result, *, runs: bool) -> None:
    training = setup.inputs.model.training
    history = training.history
    if history is None:
        result.undefined(
            _MEASURES, "The model has no training history. For a wrapped model, pass history= to ve.models.wrap."
        )
        return
    result.tables["history"] = history
    result.params |= _schedule(history)
    logged = np.isfinite(history.drop(columns="kl_weight", errors="ignore").to_numpy())
    if logged.size and not logged[-1].any():
        result.undefined(
            _MEASURES,
            "The history ends in NaN or infinite values, so its shape cannot be judged. "
            "If training diverged, train again with a lower learning rate.",
        )
        return
    restored = _restored_epoch(setup, history) if runs else None
    if restored is not None:
        history = history.loc[:restored]
        result.params["restored_epoch"] = int(restored)
        result.params.pop("best_epochs", None)
        result.notes["restored"] = f"The weights are those of epoch {restored}, so later epochs are not judged."
    for score, (sources, measure, fewest) in _MEASURES.items():
        source = next((name for name in sources if name in history), None)
        curve = (
            np.empty(0) if source is None else history[source].replace([np.inf, -np.inf], np.nan).dropna().to_numpy()
        )
        if source is None:
            missing = _NO_VALIDATION if measure is curves.rebound else f"The history has no {sources[0]!r} curve."
            result.undefined([score], missing)
        elif len(curve) < fewest:
            result.undefined(
                [score], f"The history is too short to judge its shape: {len(curve)} epoch{'s' * (len(curve) != 1)}."
            )
        elif measure is curves.late_slope and restored is not None:
            result.undefined([score], "The weights are those of the best epoch, so more training did not help.")
        elif measure is curves.fall and (
            training.continued or (runs and measure(curve) < _FLAT and setup.holdout.began_trained)
        ):
            result.undefined([score], "Training went on from a trained model, so its curves need not fall.")
        else:
            result.record(score, measure(curve))


def _schedule(history: pd.DataFrame) -> dict[str, float]:
    """Read the length of the run, its best length by validation, and where the KL warm-up had got to."""
    epochs = history.drop(columns="kl_weight", errors="ignore").dropna(how="all").index
    facts: dict[str, float] = {"epochs": len(epochs)}
    validation = history.get("validation_loss", pd.Series(dtype=float)).dropna()
    if len(validation) >= 3 and curves.rebound(validation.to_numpy()) >= _FLAT:
        facts["best_epochs"] = int((epochs <= validation.idxmin()).sum())
    if len(weight := history.get("kl_weight", pd.Series(dtype=float)).dropna()):
        facts["kl_weight"] = float(weight.iloc[-1])
        facts["kl_weight_rising"] = bool(len(weight) > 1 and weight.iloc[-1] > weight.iloc[-2])
    return facts


def _restored_epoch(setup: Setup, history: pd.DataFrame) -> int | None:
    """Return the best epoch, if the validation loss rose after it and the weights in hand still have its loss."""
    name = next((name for name in ("validation_reconstruction", "validation_loss") if name in history), None)
    curve = pd.Series(dtype=float) if name is None else history[name].replace([np.inf, -np.inf], np.nan).dropna()
    if len(curve) < 3 or curves.rebound(curve.to_numpy()) < _FLAT or "likelihood" in setup.inputs.model.limits:
        return None
    inputs, stored, rows = setup.inputs, setup.cache.training_inputs, setup.inputs.model.training.rows
    if stored is not None and rows is not None:  # the very cells that the curve was logged on
        inputs, rows = stored, np.setdiff1d(np.flatnonzero(stored.measured), rows)
    else:
        rows = setup.shuffled(np.flatnonzero(setup.claimed.test & inputs.measured), Stream.HELD_OUT_CELLS)
    if not len(rows := rows[: setup.preset.likelihood_cells]):
        return None
    # Either curve may have been the monitored one.
    monitored = history.loc[curve.index].filter(["validation_loss", "validation_reconstruction"]).dropna(axis=1)
    candidates = curve.loc[[curve.index[-1], *monitored.idxmin()]]
    scores = passes.cell_scores(inputs, rows, 1, setup.rng(Stream.TRIAL))
    if isinstance(inputs.model, Wrapped) and inputs.model.noise:
        # A squared error comes in any units, but its ratio between held-out and training cells does not.
        train = setup.shuffled(np.flatnonzero(setup.claimed.train), Stream.TRAINING_CELLS)[: len(rows)]
        if not len(train) or (training_curve := str(name).removeprefix("validation_")) not in history:
            return None
        fitted = passes.cell_scores(inputs, train, 1, setup.rng(Stream.TRIAL))
        ratio = _per_cell(scores.squared_error) / _per_cell(fitted.squared_error)
        errors = (candidates / history.loc[candidates.index, training_curve] / ratio - 1).abs() / _ROUGHLY
    else:
        loss = _per_cell(scores.nll) + (scores.kl.mean() if name == "validation_loss" else 0)
        n_features = sum(matrix.shape[1] for matrix in inputs.matrices.values())  # a history may be per value
        errors = pd.concat([(candidates * scale / loss - 1).abs() for scale in (1, n_features)])
    return errors.idxmin() if errors.min() < _MATCH and errors.idxmin() != curve.index[-1] else None


def _per_cell(losses: Mapping[str, np.ndarray]) -> float:
    return float(np.nansum(list(losses.values()), axis=0).mean())
