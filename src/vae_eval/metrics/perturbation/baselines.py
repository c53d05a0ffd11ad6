"""Simple predictions of a held-out response, fitted on the training perturbations alone."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from vae_eval.data.perturbations import Targets
from vae_eval.metrics.perturbation import denoising
from vae_eval.metrics.perturbation.blockwise import by_rows, table_of
from vae_eval.metrics.perturbation.shifts import dots, squares
from vae_eval.metrics.perturbation.weights import Weights, indicator

DEFAULT_SHRINKAGE = 0.7
LEAST_SIGNAL = 0.2  # of a sum of squares: with less, a correction for noise is itself mostly noise

_COMPONENTS = 10
_PENALTY = 0.1
_EXACT_SIZE = 500
_MOST_REGRESSORS = 500


@dataclass(frozen=True)
class Conditions:
    """Perturbations, each in one group of cells, and the gene column of every target that is measured."""

    targets: list[Targets]
    groups: np.ndarray
    columns: dict[str, int]

    def __getitem__(self, rows: np.ndarray) -> Conditions:
        return Conditions([self.targets[row] for row in rows], self.groups[rows], self.columns)

    def __len__(self) -> int:
        return len(self.targets)

    @property
    def n_targets(self) -> np.ndarray:
        """The number of targets in each condition."""
        return np.array([len(targets) for targets in self.targets], int)

    def places(self) -> dict[tuple[Targets, int], int]:
        """Map each perturbation and group to its row."""
        return {key: row for row, key in enumerate(zip(self.targets, self.groups.tolist(), strict=True))}

    def scored(self, n_genes: int) -> np.ndarray:
        """Mask, for each condition, the genes that are not its targets."""
        scored = np.ones((len(self), n_genes), bool)
        for row, targets in enumerate(self.targets):
            scored[row, [self.columns[target] for target in targets if target in self.columns]] = False
        return scored


@dataclass(frozen=True)
class TrainingShifts:
    """The training conditions and their shifts, with the sampling variance of each profile where it is known.

    `noise(weights)` gives each condition's variance, summed over genes with these weights. `total_noise` is that sum
    without weights, and `control_noise` the same for each group's controls.
    """

    conditions: Conditions
    shifts: np.ndarray
    noise: Callable[[np.ndarray], np.ndarray]
    total_noise: np.ndarray
    control_noise: np.ndarray

    @classmethod
    def without_noise(cls, conditions: Conditions, shifts: np.ndarray, n_groups: int = 1) -> TrainingShifts:
        """Take shifts whose noise is not known."""
        return cls(conditions, shifts, lambda _: np.zeros(len(shifts)), np.zeros(len(shifts)), np.zeros(n_groups))

    @functools.cached_property
    def components(self) -> denoising.Components | None:
        """The leading components of the shifts, if there are enough of these."""
        enough = len(self.shifts) >= denoising.FEWEST_CONDITIONS and self.shifts.shape[1] > 1
        return denoising.Components.of(self.shifts) if enough else None


@dataclass(frozen=True)
class Baseline:
    """Predicted shifts, and the `weights` of the training shifts in each, from which their noise follows.

    The linear baseline also has a projected part, which is outside the weights and brings `projected_noise`.
    """

    shifts: np.ndarray
    weights: Weights
    projected_noise: np.ndarray

    @classmethod
    def of(cls, weights: Weights, shifts: np.ndarray) -> Baseline:
        """Apply weights to the training shifts."""
        return cls(weights @ shifts, weights, np.zeros(weights.shape[0]))

    def __getitem__(self, rows: np.ndarray) -> Baseline:
        return Baseline(self.shifts[rows], self.weights[rows], self.projected_noise[rows])


def no_change(n_wanted: int, n_training: int, n_genes: int) -> Baseline:
    """Predict that nothing happens."""
    zeros = np.broadcast_to(np.float32(0), (n_wanted, n_genes))
    return Baseline(zeros, Weights.of([()] * n_wanted, n_training), np.zeros(n_wanted))


def fit_baselines(training: TrainingShifts, wanted: Conditions) -> tuple[dict[str, Baseline], float]:
    """Predict the `wanted` conditions by every distinct baseline. Also returns the shrinkage of the sums."""
    known = training.conditions
    baselines = {"no_change": no_change(len(wanted), *training.shifts.shape)}
    if not len(known):
        return baselines, DEFAULT_SHRINKAGE
    averages = _Averages(known)
    weights = {"mean": averages.mean(wanted)}
    if any(targets in averages.rows for targets in wanted.targets):
        weights["other_groups"] = averages.same(wanted)
    shrinkage = DEFAULT_SHRINKAGE
    combined = wanted.n_targets > 1
    examples = np.flatnonzero([len(ts) > 1 and all((t,) in averages.rows for t in ts) for ts in known.targets])
    if (known.n_targets == 1).any():
        weights["additive"] = averages.summed(wanted)
        if combined.any():
            shrinkage = _shrinkage(training, averages, examples)
            weights["shrunk_additive"] = weights["additive"].times(np.where(combined, shrinkage, 1))
    if (components := training.components) is not None:
        of_sums = shrinkage * components.signal_shares
        if len(examples) >= denoising.FEWEST_CONDITIONS:
            of_sums = components.slopes(examples, averages.summed(known[examples]))
        factors = np.where(combined[:, None], of_sums, components.signal_shares)
        weights["low_rank"] = components.smooth(weights.get("additive", weights["mean"]), factors)
    if combined.any() and (regression := _regression(known, wanted, shrinkage)) is not None:
        weights["additive_regression"] = regression
    # Duplicates are found by applying the weights to random numbers.
    probe = np.random.default_rng(0).uniform(1, 2, (len(known), 2))
    outcomes = [np.zeros((len(wanted), 2))]
    for name, table in weights.items():
        outcome = table @ probe
        if all(np.abs(outcome - other).max() > 1e-6 for other in outcomes):
            baselines[name] = Baseline.of(table, training.shifts)
        outcomes.append(outcome)
    if (linear := _linear(training, wanted)) is not None:
        baselines["linear"] = linear
        if components is not None:
            baselines["low_rank_linear"] = Baseline.of(
                components.project(linear.shifts, training.shifts), training.shifts
            )
    return baselines, shrinkage


class _Averages:
    """Weights that average training conditions, preferring those of a given group."""

    def __init__(self, known: Conditions) -> None:
        self.known = known
        self._sets: dict[tuple[Targets | str, int | None], np.ndarray] = {}
        self.rows: dict[Targets | str, list[int]] = {"all": list(range(len(known)))}
        for row, targets in enumerate(known.targets):
            self.rows.setdefault(targets, []).append(row)
        self.rows["singles"] = np.flatnonzero(known.n_targets == 1).tolist()

    def mean(self, wanted: Conditions) -> Weights:
        return self._weights([["all"]] * len(wanted), wanted)

    def same(self, wanted: Conditions) -> Weights:
        """Take the same perturbation in other groups, or else the mean of all."""
        return self._weights([[targets if targets in self.rows else "all"] for targets in wanted.targets], wanted)

    def summed(self, wanted: Conditions) -> Weights:
        """Add the singles. One that was not trained on contributes the mean of those that were."""
        return self._weights([[(t,) if (t,) in self.rows else "singles" for t in ts] for ts in wanted.targets], wanted)

    def _weights(self, keys: list[list[Targets | str]], wanted: Conditions) -> Weights:
        pairs = zip(keys, wanted.groups.tolist(), strict=True)
        return Weights.of([[self._set(key, group) for key in summands] for summands, group in pairs], len(self.known))

    def _set(self, key: Targets | str, group: int) -> np.ndarray:
        if (key, group) not in self._sets:
            rows = np.asarray(self.rows[key])
            inside = rows[self.known.groups[rows] == group]
            self._sets[key, group] = inside if len(inside) else self._sets.setdefault((key, None), rows)
        return self._sets[key, group]


def _regression(known: Conditions, wanted: Conditions, shrinkage: float) -> Weights | None:
    """Estimate each target's effect in each group from all training conditions that hold it, combinations included."""
    pairs = zip(known.targets, known.groups.tolist(), strict=True)
    in_combinations = {(target, group) for targets, group in pairs if len(targets) > 1 for target in targets}
    if not 0 < len(in_combinations) <= _MOST_REGRESSORS:
        return None
    column = {key: place for place, key in enumerate(sorted(in_combinations))}

    def design(conditions: Conditions) -> np.ndarray:
        pairs = zip(conditions.targets, conditions.groups.tolist(), strict=True)
        members = [[column[t, group] for t in targets if (t, group) in column] for targets, group in pairs]
        return indicator(members, len(column)).toarray() * np.where(conditions.n_targets > 1, shrinkage, 1)[:, None]

    return denoising.additive_regression(design(known), design(wanted))


def _shrinkage(training: TrainingShifts, averages: _Averages, rows: np.ndarray) -> float:
    """Regress these training combinations on the sums of their singles, undoing the attenuation by noise."""
    known = training.conditions
    if not len(rows):
        return DEFAULT_SHRINKAGE
    weights = averages.summed(known[rows])
    sums = weights @ training.shifts
    sums *= known[rows].scored(sums.shape[1])
    product = by_rows(lambda some: dots(sums[some], training.shifts[rows[some]]), *sums.shape).sum()
    by_group = weights.by_group(known.groups, len(training.control_noise))
    shared = by_group[np.arange(len(rows)), known.groups[rows]] @ training.control_noise[known.groups[rows]]
    noise = (weights.noise(training.total_noise) + by_group**2 @ training.control_noise).sum()
    return best_multiple(product, squares(sums).sum(), shared, noise)


def best_multiple(product: float, size: float, shared_noise: float, noise: float) -> float:
    """Return the slope `product` / `size` of a regression on sums of singles, with the noise in each taken off."""
    if size - noise > LEAST_SIGNAL * size:
        return float((product - shared_noise) / (size - noise))
    return float(product / size) if size > 0 else DEFAULT_SHRINKAGE


def _linear(training: TrainingShifts, wanted: Conditions) -> Baseline | None:
    """Predict by the bilinear ridge model of Ahlmann-Eltze et al., which embeds a target by its own gene's response."""
    known = training.conditions
    columns = known.columns
    rows = np.flatnonzero([len(targets) == 1 and targets[0] in columns for targets in known.targets])
    if len(rows) < 2 or not any(target in columns for targets in wanted.targets for target in targets):
        return None
    n, n_genes = len(rows), training.shifts.shape[1]
    means = by_rows(lambda some: training.shifts[rows[some]].mean(axis=1, dtype=np.float64), n, n_genes)
    precision = np.float32 if min(n, n_genes) > _EXACT_SIZE else np.float64
    genes = _gene_scores(
        table_of(lambda some: training.shifts[rows[some]] - means[some, None], n, n_genes, dtype=precision)
    )
    ridge = _PENALTY * np.eye(genes.shape[1])
    trained = genes[[columns[known.targets[row][0]] for row in rows]]
    new = np.array([genes[[columns[t] for t in targets if t in columns]].sum(axis=0) for targets in wanted.targets])
    # The control is one more training condition, with no shift and a zero embedding.
    mixture = np.linalg.solve(trained.T @ trained + ridge, trained.T)
    mixture -= mixture.sum(axis=1, keepdims=True) / (n + 1)
    smoother = np.linalg.solve(genes.T @ genes + ridge, genes.T)
    weights = Weights.of([[rows]] * len(wanted), len(known)).times(n / (n + 1))
    mean = (weights.averages @ training.shifts)[0] * (n / (n + 1))
    responses = new @ (mixture @ by_rows(lambda some: training.shifts[rows[some]] @ genes, n, n_genes))
    predicted = table_of(lambda some: responses[some] @ smoother + mean, len(wanted), n_genes)
    noise = training.noise(np.einsum("gk,kg->g", genes, smoother))[rows]
    return Baseline(predicted, weights, np.einsum("ik,ik->i", new @ (mixture * noise @ mixture.T), new))


def _gene_scores(centred: np.ndarray) -> np.ndarray:
    """Return the leading principal component scores of the columns."""
    wide = centred.shape[0] <= centred.shape[1]
    scatter = centred @ centred.T if wide else centred.T @ centred
    if len(scatter) > _EXACT_SIZE and scatter.any():
        from scipy.sparse.linalg import eigsh

        variances, vectors = eigsh(scatter, _COMPONENTS, which="LA", v0=np.ones(len(scatter), scatter.dtype))
    else:
        variances, vectors = (part[..., -_COMPONENTS:] for part in np.linalg.eigh(scatter))
    return (centred.T @ vectors if wide else vectors * np.sqrt(np.maximum(variances, 0))).astype(np.float64)
