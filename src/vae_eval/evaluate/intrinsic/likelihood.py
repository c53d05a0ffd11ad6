"""Score training and held-out cells under the model, and under the null model with no latent."""

from collections.abc import Mapping

import numpy as np

from vae_eval.evaluate.setup.null_model import NullModel, fit_null_model
from vae_eval.evaluate.setup.setup import Setup
from vae_eval.evaluate.setup.streams import Stream
from vae_eval.metrics.stats import intervals
from vae_eval.models import passes
from vae_eval.models.inputs import Rows
from vae_eval.models.interface import NotFiniteError
from vae_eval.results import Result

FEWEST_CELLS = 10
TEST_SCORES = ("nll_test", "nll_null", "gain_test")
TRAIN_SCORES = ("nll_train", "nll_null_train", "gain_train")
BOUND_SCORES = ("kl", "elbo", "iwae")

_TRAINING_SAMPLES = 4


def held_out_likelihood(
    setup: Setup, rows: np.ndarray, n_samples: int
) -> tuple[passes.CellScores, dict[str, np.ndarray]]:
    """Return the scores by modality, and per cell the `nll_test`, `kl`, `elbo` and `iwae` of all together."""
    scores = passes.cell_scores(setup.inputs, rows, n_samples, setup.rng(Stream.HELD_OUT_LIKELIHOOD))
    nll = _total(Rows(setup.inputs, rows), scores.nll)
    return scores, {"nll_test": nll, "kl": scores.kl, "elbo": -nll - scores.kl, "iwae": scores.iwae}


def record_likelihoods(
    setup: Setup, result: Result, fitted: Rows, train: Rows | str, test: Rows | str, n_samples: int
) -> None:
    """Record the likelihoods in `result` and, by modality, in its parts. A string says why there are no cells.

    The null model is fitted to the `fitted` cells.
    """
    if not isinstance(train, str):
        train = Rows(train.inputs, train.rows[: setup.preset.likelihood_cells])
    few, rng = min(n_samples, _TRAINING_SAMPLES), setup.rng(Stream.TRAINING_LIKELIHOOD)
    null_model, on_train, on_test = setup.inputs.side_by_side(
        lambda: fit_null_model(fitted.inputs, fitted.rows[: setup.preset.null_cells]),
        lambda: None if isinstance(train, str) else passes.cell_scores(*train, few, rng),
        lambda: None if isinstance(test, str) else held_out_likelihood(setup, test.rows, n_samples),
    )
    train_gains = test_gains = {}
    if isinstance(train, str):
        _undefined(result, TRAIN_SCORES, train)
    else:
        train_gains = _record_nll(result, TRAIN_SCORES, train, on_train, null_model)
    if isinstance(test, str):
        _undefined(result, TEST_SCORES, test)
    else:
        scores, totals = on_test
        test_gains = _record_nll(result, TEST_SCORES, test, scores, null_model)
        if "prior" not in setup.inputs.model.limits:
            result.record("kl", intervals.of_mean(totals["kl"]))
            for name in ("elbo", "iwae"):
                result.record(name, intervals.of_mean(totals[name]))
                result.record(f"{name}_se", intervals.standard_error(totals[name]))
    for name in filter(test_gains.__contains__, train_gains):
        part = result.parts.get(name, result)
        if setup.holdout.evidence == "unknown":
            part.undefined(["gain_kept"], setup.holdout.note)
        else:
            _record_gain_kept(part, train_gains[name], test_gains[name])


def require_finite(values: np.ndarray, what: str) -> None:
    """Refuse a model that gives NaN or infinite values for some cells."""
    broken = ~np.isfinite(values.reshape(len(values), -1)).all(axis=1)
    if broken.any():
        raise NotFiniteError(f"NaN or infinite {what} for {broken.sum():,} of {len(values):,} cells")


def _total(cells: Rows, nll: Mapping[str, np.ndarray]) -> np.ndarray:
    return np.sum([np.where(cells.inputs.present(name)[cells.rows], nll[name], 0) for name in nll], axis=0)


def _undefined(result: Result, names: tuple[str, ...], reason: str) -> None:
    for part in (result, *result.parts.values()):
        part.undefined([*names, "gain_kept"], reason)


def _record_nll(
    result: Result, names: tuple[str, ...], cells: Rows, scores: passes.CellScores, null_model: NullModel
) -> dict[str, np.ndarray]:
    """Record the model's NLL, the null's and the gain. Returns the gain per cell, by modality and under "" for all."""
    null_nll, gain = null_model.compare(*cells, scores)
    columns = scores.nll, null_nll, gain
    rows = {"": np.array([_total(cells, column) for column in columns])}
    require_finite(rows[""][0], "likelihoods")
    for name in result.parts:
        rows[name] = np.array([column[name] for column in columns])[:, cells.inputs.present(name)[cells.rows]]
    gains = {}
    for name, values in rows.items():
        part = result.parts.get(name, result)
        if values.shape[1] < FEWEST_CELLS:
            part.undefined([*names, "gain_kept"], f"Too few of the cells have {name} values.")
            continue
        gains[name] = values[-1]
        for score, per_cell in zip(names, values, strict=True):
            part.record(score, intervals.of_mean(per_cell))
    return gains


def _record_gain_kept(result: Result, train: np.ndarray, test: np.ndarray) -> None:
    """Record the held-out gain as a share of the training gain, by the delta method."""
    if not intervals.of_mean(train).low > 0:
        reason = "The model is not clearly better than the null model on its training cells, so it has not overfitted."
        return result.undefined(["gain_kept"], reason)
    kept = test.mean() / train.mean()
    error = np.hypot(intervals.standard_error(test), kept * intervals.standard_error(train)) / train.mean()
    result.record("gain_kept", intervals.around(kept, error, min(len(train), len(test)) - 1))
