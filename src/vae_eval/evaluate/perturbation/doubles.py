"""Score the part of held-out doubles that their singles do not explain."""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.stats import mannwhitneyu

from vae_eval.evaluate.perturbation.held_out import HeldOut
from vae_eval.evaluate.perturbation.skill import mean_of
from vae_eval.evaluate.setup.conditions import Roles
from vae_eval.metrics.perturbation.baselines import LEAST_SIGNAL, Baseline, best_multiple, no_change
from vae_eval.metrics.perturbation.blockwise import by_rows
from vae_eval.metrics.perturbation.interactions import FIT_COLUMNS, interaction_fit
from vae_eval.metrics.perturbation.shifts import dots, squares
from vae_eval.metrics.perturbation.weights import Weights
from vae_eval.results import Result

INTERACTIONS = ("interaction_skill", "interaction_pearson", "synergy_auroc", "suppression_auroc")
SYNERGY, SUPPRESSION = 1.15, 0.85

_DENOISED = ("low_rank", "additive_regression")
_ROUNDING = 1e-6


def score_doubles(held_out: HeldOut, roles: Roles, result: Result) -> None:
    """Add the interaction scores and table, for the held-out doubles whose singles were both trained on."""
    errors = held_out.errors
    screen, predictions = errors.screen, errors.predictions
    conditions = screen.design.conditions
    places = conditions.places()
    trained = {fold: roles.training(fold) & (screen.skip_reasons == "") for fold in set(held_out.folds)}
    members = [[places.get(((t,), conditions.groups[row]), -1) for t in conditions.targets[row]] for row in errors.rows]
    pairs = np.flatnonzero(
        [
            len(m) == 2 and min(m) >= 0 and trained[fold][m].all()
            for m, fold in zip(members, held_out.folds, strict=True)
        ]
    )
    if not len(pairs):
        return result.undefined(
            INTERACTIONS, "No held-out double has both of its singles among the training conditions."
        )
    singles = np.array([members[pair] for pair in pairs]).T
    rows = errors.rows[pairs]
    scored = screen.scored[rows]
    each_single = {row: np.array([row]) for row in np.unique(singles)}
    weights = Weights.of([[each_single[row] for row in pair] for pair in singles.T], len(conditions))
    # Gains and fits compare like with like: the prediction with the model's predicted singles, where it has them.
    has_singles = (predictions.skip_reasons[singles] == "").all() and roles.seen[singles].all()

    def sides(some: slice) -> tuple[np.ndarray, ...]:
        """Return the true and the predicted doubles, and the measured and the model's predicted singles."""
        measured = screen.true[singles[:, some]] * scored[some]
        modelled = predictions.shifts[singles[:, some]] * scored[some] if has_singles else measured
        return screen.true[rows[some]] * scored[some], predictions.shifts[rows[some]] * scored[some], measured, modelled

    def moments(some: slice) -> np.ndarray:
        true, predicted, measured, modelled = sides(some)
        summed, modelled = measured.sum(axis=0), modelled.sum(axis=0)
        return np.column_stack(
            [dots(true, summed), dots(predicted, summed), squares(summed), dots(predicted, modelled), squares(modelled)]
        )

    product, predicted_product, size, modelled_product, modelled_size = by_rows(moments, *scored.shape).T
    # The sum's sampling variance, and its covariance with the truth through the controls.
    shared = 2 * screen.noise[1, rows]
    noise = screen.noise[0, singles].sum(axis=0) + 2 * shared

    # The multiple is fitted on these very doubles, so that no other multiple of the sum can beat it.
    scale = best_multiple(product.sum(), size.sum(), shared.sum(), noise.sum())
    baselines = {name: errors.baselines[name][pairs] for name in _DENOISED if name in errors.baselines}
    baselines = {"no_change": no_change(len(pairs), *screen.true.shape), **baselines}
    baselines["multiple"] = Baseline.of(weights.times(scale), screen.true)
    skills = replace(held_out.skills, errors=errors.subset(pairs, baselines), strata=np.zeros(len(pairs)))
    result.record("interaction_skill", skills.reusing(held_out.skills).over(np.ones(len(pairs), bool)).estimate)
    predicted_scale = best_multiple(predicted_product.sum(), size.sum(), 0, 0)

    def departures(some: slice) -> np.ndarray:
        true, predicted, measured, modelled = sides(some)
        summed = measured.sum(axis=0)
        covariance = (
            predicted_scale * (scale * noise - shared)[some] - errors.noise.shared * ((scale - 0.5) * shared)[some]
        )
        pearson = _departure_pearson(true - scale * summed, predicted, predicted_scale * summed, covariance)
        return np.column_stack(
            [
                pearson,
                interaction_fit(measured[0], measured[1], true),
                interaction_fit(modelled[0], modelled[1], predicted),
            ]
        )

    columns = ["interaction_pearson", *(side + name for side in ("true_", "predicted_") for name in FIT_COLUMNS)]
    fits = pd.DataFrame(by_rows(departures, *scored.shape), columns=columns)
    pearson = fits["interaction_pearson"].to_numpy()
    only_sums = "The predictions are one multiple of the sums of the singles, and so hold no interaction."
    result.record("interaction_pearson", mean_of(skills.setup, pearson), or_else=only_sums)

    known = size - noise > LEAST_SIGNAL * size
    true_gain = (product - shared) / np.where(known, size - noise, np.nan)
    gain = (modelled_product / np.where(modelled_size > 0, modelled_size, 1)).round(3)
    classes = {"synergy": true_gain > SYNERGY, "suppression": true_gain < SUPPRESSION}
    for (name, positive), sign in zip(classes.items(), (1, -1), strict=True):
        reason = f"Recovery of {name} needs held-out doubles both with and without it."
        inside, outside = sign * gain[known & positive], sign * gain[known & ~positive]
        n_pairs = len(inside) * len(outside)
        auroc = mannwhitneyu(inside, outside, method="asymptotic").statistic / n_pairs if n_pairs else np.nan
        result.record(f"{name}_auroc", auroc, or_else=reason)

    kind = np.select([~known, *classes.values()], ["unclear", *classes], "additive")
    table = pd.DataFrame({"kind": kind, "true_gain": true_gain, "predicted_gain": gain})
    result.tables["interactions"] = table.join(fits).set_index(screen.design.index[rows]).sort_index()


def _departure_pearson(real: np.ndarray, predicted: np.ndarray, fitted: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """Correlate the `real` departures from a multiple of the sums with the prediction's from its own, `fitted`.

    Both sides subtract the same noisy sums, and `noise` is the covariance that this brings.
    """
    departure = predicted - fitted
    departs = squares(departure) > _ROUNDING * squares(predicted)
    real, departure = (side - side.mean(axis=1, keepdims=True) for side in (real, departure))
    sizes = squares(real) * squares(departure)
    return np.clip((dots(real, departure) - noise) / np.sqrt(np.where(departs & (sizes > 0), sizes, np.nan)), -1, 1)
