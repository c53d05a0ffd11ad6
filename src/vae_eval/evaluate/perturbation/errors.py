"""The squared errors of the model and of the baselines, each net of sampling noise."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from vae_eval.evaluate.perturbation.inputs.predictions import Predictions
from vae_eval.evaluate.perturbation.inputs.screen import Screen
from vae_eval.evaluate.perturbation.jackknife import Folds
from vae_eval.evaluate.perturbation.noise import PredictionNoise
from vae_eval.evaluate.setup.conditions import Roles
from vae_eval.metrics.perturbation.baselines import Baseline, TrainingShifts, fit_baselines, no_change
from vae_eval.metrics.perturbation.blockwise import by_rows
from vae_eval.metrics.perturbation.shifts import squares
from vae_eval.metrics.perturbation.weights import Weights

Changes = Callable[[slice], tuple[np.ndarray, np.ndarray]]

_SLACK = 2.0  # on the noise of a row, which is estimated from the calmest half of the components


class Fitted(NamedTuple):
    """The baselines by name, with weights over all conditions, and the mean `shrinkage` of their sums.

    `row_noise` is the noise of one training shift, as far as a low-rank approximation reveals it.
    """

    baselines: dict[str, Baseline]
    shrinkage: float
    row_noise: float


class Terms(NamedTuple):
    """The parts of skill. The last axis runs over conditions or their sums, after one for baselines where it applies.

    Attributes
    ----------
    model, baselines
        Squared errors without the noise of the truth; the baselines' are also without their own, `baseline_noise`.
    credit, possible
        The model's own noise, as `PredictionNoise.total` and `possible`.
    agreement
        The inner product of the model's residuals with each baseline's, without the noise that they share.
    """

    model: np.ndarray
    credit: np.ndarray
    possible: np.ndarray
    truth_noise: np.ndarray
    baselines: np.ndarray
    baseline_noise: np.ndarray
    agreement: np.ndarray


def fit_folds(screen: Screen, roles: Roles, rows: np.ndarray) -> Fitted:
    """Predict these held-out conditions by the baselines, each fitted on the training conditions of its fold."""
    parts, shrinkages, noises = [], [], []
    for fold in np.unique(roles.folds[rows]):
        places = np.flatnonzero(roles.folds[rows] == fold)
        known = np.flatnonzero(roles.training(fold) & (screen.skip_reasons == ""))
        training = _training_shifts(screen, known)
        baselines, shrinkage = fit_baselines(training, screen.design.conditions[rows[places]])
        parts.append((baselines, places, known))
        shrinkages.append(shrinkage)
        noises.append(training.components.row_noise if training.components else 0.0)
    joined = {"no_change": no_change(len(rows), *screen.true.shape)}
    order = np.argsort(np.concatenate([places for _, places, _ in parts]))
    for name in dict.fromkeys(name for baselines, _, _ in parts for name in baselines if name not in joined):
        # A fold that lacks a baseline has it as a duplicate of the mean, or cannot fit it.
        chosen = [baselines.get(name) or baselines.get("mean") or baselines["no_change"] for baselines, _, _ in parts]
        pieces = [(baseline.weights, places, known) for baseline, (_, places, known) in zip(chosen, parts, strict=True)]
        shifts = chosen[0].shifts if len(parts) == 1 else np.concatenate([part.shifts for part in chosen])[order]
        projected = np.concatenate([part.projected_noise for part in chosen])[order]
        joined[name] = Baseline(shifts, Weights.join(pieces, (len(rows), len(screen.true))), projected)
    return Fitted(joined, float(np.mean(shrinkages)), float(np.mean(noises)))


def _training_shifts(screen: Screen, known: np.ndarray) -> TrainingShifts:
    conditions = screen.design.conditions[known]
    if (bulks := screen.bulks) is None:
        return TrainingShifts.without_noise(conditions, screen.true[known], screen.design.n_groups)

    def noise(weights: np.ndarray) -> np.ndarray:
        return by_rows(lambda some: bulks.noise(known[some]) @ weights, len(known), len(weights))

    of_controls = bulks.total_noise[len(screen.true) :]
    return TrainingShifts(conditions, screen.true[known], noise, bulks.total_noise[known], of_controls)


@dataclass(frozen=True)
class BaselineErrors:
    """The model and the `baselines` ("no_change" first) on the held-out conditions `rows`.

    Every side's sampling variance is subtracted from its squared error, and so is that of the truth. A denoised copy
    of a baseline then gains nothing, and a perfect prediction has no error whatever its number of cells. Where the data
    are shifts, noise is not known: `row_noise` is then what one prediction may hold.
    """

    screen: Screen
    predictions: Predictions
    noise: PredictionNoise
    rows: np.ndarray
    baselines: dict[str, Baseline]
    row_noise: float = 0.0

    @functools.cached_property
    def terms(self) -> Terms:
        """The parts of skill, by condition."""
        real, predicted = self.screen.bulks, self.predictions.bulks
        noise = np.zeros(len(self.screen.true) + self.screen.design.n_groups) if real is None else real.total_noise
        terms = self._terms(
            self._products()[None], noise[None], None if predicted is None else predicted.total_noise[None]
        )
        return Terms(*(term[0] for term in terms))

    def subset(self, places: np.ndarray, baselines: dict[str, Baseline]) -> BaselineErrors:
        """Compare some of the conditions with other baselines."""
        return replace(self, rows=self.rows[places], baselines=baselines)

    def without(self, folds: Folds) -> Terms:
        """Return the terms without each fold of cells, along a first axis. The baselines' weights stay as fitted."""
        design = self.screen.design
        real, predicted = folds.real, folds.predicted
        rows, controls = self.rows, design.control_rows[self.rows]
        # How each of a baseline's averages follows the rows that change: its members, less their controls.
        select = sparse.eye_array(len(real.rows) + 1, dtype=np.float32, format="csr")
        to_shifts = select[real.places[: len(self.screen.true)]] - select[real.places[design.control_rows]]
        influences = [baseline.weights.averages @ to_shifts for baseline in self.baselines.values()]
        own = self.predictions.own_controls[rows]
        follows = np.where(self.predictions.has_spread[rows] & ~own, 1, self.noise.shared).astype(np.float32)[:, None]

        def products(change: np.ndarray, predicted_change: np.ndarray | None) -> np.ndarray:
            def changes(some: slice) -> tuple[np.ndarray, np.ndarray]:
                of_controls = change[real.places[controls[some]]]
                of_model = -follows[some] * of_controls
                if predicted is not None and predicted_change is not None and len(predicted.rows):
                    of_model += predicted_change[predicted.places[rows[some]]]
                    of_model -= predicted_change[predicted.places[controls[some]]] * own[some, None]
                return change[real.places[rows[some]]] - of_controls, of_model

            return self._products(changes, [table @ change for table in influences])

        pairs = zip(real, predicted or itertools.repeat((None, None)), strict=False)
        tables, noise, predicted_noise = zip(*((products(a[0], b[0]), a[1], b[1]) for a, b in pairs), strict=True)
        return self._terms(np.array(tables), np.array(noise), None if predicted is None else np.array(predicted_noise))

    def _products(self, changes: Changes | None = None, averages: list[np.ndarray] | None = None) -> np.ndarray:
        """Return the model's squared residuals, each baseline's, and their inner products, after any changes."""

        def block(some: slice) -> np.ndarray:
            rows = self.rows[some]
            true, predicted = self.screen.true[rows], self.predictions.shifts[rows]
            if changes is not None:
                for table, change in zip((true, predicted), changes(some), strict=True):
                    table += change
            scored = self.screen.scored[rows].astype(np.float32)
            of_model = (true - predicted) * scored
            sizes, agreements = [squares(of_model)], []
            for place, baseline in enumerate(self.baselines.values()):
                residuals = true - baseline.shifts[some]
                if averages is not None:
                    residuals -= baseline.weights.combine(averages[place], some)
                sizes.append(squares(np.multiply(residuals, scored, out=residuals)))
                agreements.append(np.einsum("ij,ij->i", residuals, of_model))
            return np.column_stack(sizes + agreements)

        return by_rows(block, len(self.rows), self.screen.true.shape[1]).T

    @functools.cached_property
    def controls_subtracted(self) -> np.ndarray:
        """How many times each baseline subtracts each group's controls: baselines × conditions × groups."""
        design = self.screen.design
        return np.array(
            [b.weights.by_group(design.conditions.groups, design.n_groups) for b in self.baselines.values()]
        )

    def _terms(self, products: np.ndarray, noise: np.ndarray, predicted_noise: np.ndarray | None) -> Terms:
        """Take the noise off. Each argument has a first axis of folds, and the noise is by pseudobulk."""
        screen, rows = self.screen, self.rows
        n, k = len(screen.true), len(self.baselines)
        control_rows = screen.design.control_rows[rows]
        whole = np.zeros(noise.shape[1]) if screen.bulks is None else screen.bulks.total_noise
        # Totals include the targets, which are not scored.
        share = _ratio(screen.noise[:, rows].sum(axis=0), whole[rows] + whole[control_rows])
        truth = screen.noise[0, rows] * _ratio(noise[:, rows], whole[rows])
        control_change = _ratio(noise[:, control_rows], whole[control_rows])
        left = np.eye(screen.design.n_groups)[control_rows - n] - self.controls_subtracted
        of_training = [b.weights.noise(noise[:, :n].T).T + b.projected_noise for b in self.baselines.values()]
        baseline_noise = (np.stack(of_training, axis=1) + np.einsum("kng,fg->fkn", left**2, noise[:, n:])) * share
        in_both = (1 - self.noise.shared) * left[:, np.arange(len(rows)), control_rows - n]
        shared = truth[:, None] + in_both * (screen.noise[1, rows] * control_change)[:, None]
        cell_change = np.ones_like(truth)
        if predicted_noise is not None and self.predictions.bulks is not None:
            cell_change = _ratio(predicted_noise[:, rows], self.predictions.bulks.total_noise[rows])
        credit = self.noise.of_cells[rows] * cell_change + self.noise.of_controls[rows] * control_change
        unsure = (self.noise.possible - self.noise.total)[rows] + (screen.bulks is None) * _SLACK * self.row_noise
        errors = products[:, 1 : 1 + k] - truth[:, None] - baseline_noise
        return Terms(
            products[:, 0] - truth,
            credit,
            credit + unsure,
            truth,
            errors,
            baseline_noise,
            products[:, 1 + k :] - shared,
        )


def _ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return np.where(whole > 0, part / np.where(whole > 0, whole, 1), 1)
