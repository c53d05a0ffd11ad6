"""Score the part of held-out doubles that their singles do not explain."""

import numpy as np
import pandas as pd

from vae_eval.evaluate.context import Context
from vae_eval.evaluate.perturbation.predictions import Predictions
from vae_eval.evaluate.perturbation.skill import FEWEST_CONDITIONS, Contest, mean_of, resampled
from vae_eval.metrics import intervals
from vae_eval.metrics.interactions import interaction_fit, ranking_auroc
from vae_eval.metrics.response_baselines import Baseline
from vae_eval.metrics.shifts import squares
from vae_eval.results import Estimate, Result

SYNERGY, SUPPRESSION = 1.15, 0.85

_ROUNDING = 1e-6
_LEAST_SIGNAL = 0.2  # of a sum's squares: with less, noise would decide the gain


def score_doubles(context: Context, contest: Contest, predictions: Predictions, result: Result) -> None:
    """Add the interaction scores and table, for the doubles of the contest whose singles were both trained on."""
    screen, places = contest.screen, contest.training.conditions.places()
    held_out = screen.design.conditions[contest.rows]
    members = [
        [places.get(((t,), group), -1) for t in ts] for ts, group in zip(held_out.targets, held_out.groups, strict=True)
    ]
    pairs = np.flatnonzero([len(rows) == 2 and min(rows) >= 0 for rows in members])
    if not len(pairs):
        return
    singles, rows, scored = np.array([members[pair] for pair in pairs]).T, contest.rows[pairs], contest.scored[pairs]
    weights = np.zeros((len(members), len(contest.seen)), np.float32)
    weights[pairs, singles] = 1
    noise = contest.own_noise(Baseline(np.empty(0), weights))[pairs]
    # Gains and fits compare like with like: the prediction with the model's own singles, where it has them.
    measured = contest.training.shifts[singles] * scored
    has_own = (predictions.obstacles[contest.seen[singles]] == "").all()
    own = predictions.shifts[contest.seen[singles]] * scored if has_own else measured
    true, predicted, summed = (
        (x * scored).astype(np.float64) for x in (screen.true[rows], predictions.shifts[rows], measured.sum(axis=0))
    )

    # Errors of a × the noise-free sum are quadratic in a, with these coefficients.
    terms = np.column_stack([squares(true), _dot(true, summed), squares(summed) - noise, squares(true - predicted)])
    shared = _shared_control_noise(contest, pairs)
    terms[:, 1:3] -= np.column_stack([2 * shared, 4 * shared])
    _record_skill(context, terms, shared, result)

    with np.errstate(divide="ignore", invalid="ignore"):
        true_gain = np.where(terms[:, 2] > _LEAST_SIGNAL * squares(summed), terms[:, 1] / terms[:, 2], np.nan)
        own_sum = own.sum(axis=0, dtype=np.float64)
        gain = np.where(squares(own_sum) > 0, _dot(predicted, own_sum) / squares(own_sum), 0).round(3)
    pearson = _departure_pearson(true, predicted, summed, noise + 4 * shared, 2 * shared)
    found = mean_of(context, pearson)
    result.record(
        "interaction_pearson", found, "higher", or_else="The predictions are multiples of the sums of the singles."
    )
    known = ~np.isnan(true_gain)
    classes = {"synergy": true_gain > SYNERGY, "suppression": true_gain < SUPPRESSION}
    for (name, positive), sign in zip(classes.items(), (1, -1), strict=True):
        reason = f"Recovery of {name} needs held-out doubles both with and without it."
        result.record(f"{name}_auroc", ranking_auroc(sign * gain[known], positive[known]), "higher", or_else=reason)

    columns = {"true_gain": true_gain, "predicted_gain": gain, "interaction_pearson": pearson}
    table = pd.DataFrame(columns).assign(kind=np.select([~known, *classes.values()], ["unclear", *classes], "additive"))
    fits = [
        interaction_fit(*measured, true).add_prefix("true_"),
        interaction_fit(*own, predicted).add_prefix("predicted_"),
    ]
    result.tables["interactions"] = pd.concat([table, *fits], axis=1).set_index(screen.design.index[rows]).sort_index()


def _record_skill(context: Context, terms: np.ndarray, shared: np.ndarray, result: Result) -> None:
    """Compare the model with the best multiple of the sum, fitted on these very doubles so that no multiple wins."""

    def skill(counts: np.ndarray) -> np.ndarray:
        size, product, signal, error = (counts @ terms).T
        with np.errstate(divide="ignore", invalid="ignore"):
            scale = np.where(signal > 0, product / signal, 0)
        # What a multiple would gain from sharing controls with the truth is left to it.
        best = size - scale * product + np.minimum(4 * scale * (scale - 1), 0) * (counts @ shared)
        return 1 - (error + _ROUNDING * size) / (np.maximum(best, 0) + _ROUNDING * size)

    found = Estimate(skill(np.ones((1, len(terms))))[0])
    if len(terms) >= FEWEST_CONDITIONS:
        found = intervals.of_draws(found.value, skill(resampled(context, len(terms))))
    result.record("interaction_skill", found, "higher")


def _shared_control_noise(contest: Contest, pairs: np.ndarray) -> np.ndarray:
    return contest.training.control_noise[contest.screen.design.conditions.groups[contest.rows[pairs]]]


def _departure_pearson(
    true: np.ndarray, predicted: np.ndarray, summed: np.ndarray, noise: np.ndarray, shared: np.ndarray
) -> np.ndarray:
    """Correlate each side's departure from its own best multiple of the sums, less what their common noise adds."""
    size = squares(summed).sum()
    if not size > 0:
        return np.full(len(true), np.nan)
    true_scale, predicted_scale = (_dot(side, summed).sum() / size for side in (true, predicted))
    if (signal := size - noise.sum()) > _LEAST_SIGNAL * size:
        true_scale = (true_scale * size - shared.sum()) / signal
    real, guessed = true - true_scale * summed, predicted - predicted_scale * summed
    departs = squares(guessed) > _ROUNDING * squares(predicted)
    real, guessed = (side - side.mean(axis=1, keepdims=True) for side in (real, guessed))
    covariance = _dot(real, guessed) - predicted_scale * (true_scale * noise - shared)
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(departs, np.clip(covariance / np.sqrt(squares(real) * squares(guessed)), -1, 1), np.nan)


def _dot(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", first, second)
