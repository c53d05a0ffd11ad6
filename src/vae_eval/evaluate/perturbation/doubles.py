"""Score the part of held-out doubles that their singles do not explain."""

from dataclasses import replace

import numpy as np
import pandas as pd

from vae_eval.evaluate.perturbation.predictions import Predictions
from vae_eval.evaluate.perturbation.skill import Contest, Skills, mean_of
from vae_eval.metrics.perturbation.baselines import LEAST_SIGNAL, Baseline, best_multiple, no_change
from vae_eval.metrics.perturbation.blockwise import by_rows, table_of
from vae_eval.metrics.perturbation.interactions import FIT_COLUMNS, interaction_fit, ranking_auroc
from vae_eval.metrics.perturbation.shifts import squares
from vae_eval.metrics.perturbation.weights import Weights
from vae_eval.results import Result

SYNERGY, SUPPRESSION = 1.15, 0.85

_ROUNDING = 1e-6


def score_doubles(skills: Skills, predictions: Predictions, result: Result) -> None:
    """Add the interaction scores and table, for the doubles of a contest whose singles were both trained on."""
    contest, training, screen = skills.contest, skills.contest.training, skills.contest.screen
    places, held_out = training.conditions.places(), screen.design.conditions[contest.rows]
    members = [
        [places.get(((target,), group), -1) for target in targets]
        for targets, group in zip(held_out.targets, held_out.groups, strict=True)
    ]
    pairs = np.flatnonzero([len(rows) == 2 and min(rows) >= 0 for rows in members])
    if not len(pairs):
        return
    singles, rows, scored = np.array([members[pair] for pair in pairs]).T, contest.rows[pairs], contest.scored[pairs]
    each_single = {row: np.array([row]) for row in np.unique(singles)}
    weights = Weights.of([[each_single[row] for row in pair] for pair in singles.T], len(contest.seen))
    # Gains and fits compare like with like: the prediction with the model's own singles, where it has them.
    has_own = (predictions.skip_reasons[contest.seen[singles]] == "").all()

    def sides(some: slice) -> tuple[np.ndarray, ...]:
        """Return the true and the predicted doubles, and the measured and the model's own singles."""
        measured = training.shifts[singles[:, some]] * scored[some]
        own = predictions.shifts[contest.seen[singles[:, some]]] * scored[some] if has_own else measured
        return screen.true[rows[some]] * scored[some], predictions.shifts[rows[some]] * scored[some], measured, own

    def moments(some: slice) -> np.ndarray:
        true, predicted, measured, own = sides(some)
        summed, own = measured.sum(axis=0), own.sum(axis=0)
        return np.column_stack(
            [_dot(true, summed), _dot(predicted, summed), squares(summed), _dot(predicted, own), squares(own)]
        )

    product, predicted_product, size, own_product, own_size = by_rows(moments, *scored.shape).T
    # The sum's sampling variance, and its covariance with the truth through the controls.
    shared = 2 * training.control_noise[held_out.groups[pairs]]
    noise = weights.noise(training.total_noise) + 2 * shared

    # The multiple is fitted on these very doubles, so that no other multiple of the sum can beat it.
    scale = best_multiple(product.sum(), size.sum(), shared.sum(), noise.sum())
    weights = weights.times(scale)
    rivals = {
        "no_change": no_change(len(pairs), *training.shifts.shape),
        "multiple": Baseline(
            table_of(lambda some: scale * training.shifts[singles[:, some]].sum(axis=0), *scored.shape), weights
        ),
    }
    among_pairs = Contest(screen, contest.seen, training, rows, predictions.shifts[rows], rivals, scored)
    skill = replace(skills, contest=among_pairs, kinds=np.zeros(len(pairs))).over(np.ones(len(pairs), bool))
    result.record("interaction_skill", skill)
    own_scale = best_multiple(predicted_product.sum(), size.sum(), 0, 0)

    def departures(some: slice) -> np.ndarray:
        true, predicted, measured, own = sides(some)
        summed, covariance = measured.sum(axis=0), own_scale * (scale * noise - shared)[some]
        pearson = _departure_pearson(true - scale * summed, predicted, own_scale * summed, covariance)
        return np.column_stack(
            [pearson, interaction_fit(measured[0], measured[1], true), interaction_fit(own[0], own[1], predicted)]
        )

    columns = ["interaction_pearson", *(side + name for side in ("true_", "predicted_") for name in FIT_COLUMNS)]
    fits = pd.DataFrame(by_rows(departures, *scored.shape), columns=columns)
    pearson = fits["interaction_pearson"].to_numpy()
    only_sums = "The predictions are one multiple of the sums of the singles, and so hold no interaction."
    result.record("interaction_pearson", mean_of(skills.setup, pearson), or_else=only_sums)

    known = size - noise > LEAST_SIGNAL * size
    true_gain = (product - shared) / np.where(known, size - noise, np.nan)
    gain = (own_product / np.where(own_size > 0, own_size, 1)).round(3)
    classes = {"synergy": true_gain > SYNERGY, "suppression": true_gain < SUPPRESSION}
    for (name, positive), sign in zip(classes.items(), (1, -1), strict=True):
        reason = f"Recovery of {name} needs held-out doubles both with and without it."
        result.record(f"{name}_auroc", ranking_auroc(sign * gain[known], positive[known]), or_else=reason)

    kind = np.select([~known, *classes.values()], ["unclear", *classes], "additive")
    table = pd.DataFrame({"kind": kind, "true_gain": true_gain, "predicted_gain": gain})
    result.tables["interactions"] = table.join(fits).set_index(screen.design.index[rows]).sort_index()


def _departure_pearson(real: np.ndarray, predicted: np.ndarray, fitted: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """Correlate the `real` departures from a multiple of the sums with the prediction's from its own, `fitted`.

    Both sides subtract the same noisy sums, and `noise` is the covariance that this brings.
    """
    guessed = predicted - fitted
    departs = squares(guessed) > _ROUNDING * squares(predicted)
    real, guessed = (side - side.mean(axis=1, keepdims=True) for side in (real, guessed))
    sizes = squares(real) * squares(guessed)
    return np.clip((_dot(real, guessed) - noise) / np.sqrt(np.where(departs & (sizes > 0), sizes, np.nan)), -1, 1)


def _dot(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", first, second, dtype=np.float64)
