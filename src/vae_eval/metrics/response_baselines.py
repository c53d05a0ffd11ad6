"""Simple predictions of a held-out response, fitted on the training perturbations alone."""

from dataclasses import dataclass

import numpy as np

from vae_eval.data.perturbations import Targets
from vae_eval.metrics.shifts import squares

DEFAULT_SHRINKAGE = 0.7
LEAST_SIGNAL = 0.2  # of a sum of squares: with less, a correction for noise is itself mostly noise

_COMPONENTS = 10
_PENALTY = 0.1
_EXACT_SIZE = 500


@dataclass(frozen=True)
class Conditions:
    """Perturbations, each in one group of cells, and the gene column of every target that is measured."""

    targets: list[Targets]
    groups: np.ndarray
    columns: dict[str, int]

    def __getitem__(self, rows: np.ndarray) -> "Conditions":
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

    `noise` is by condition and gene, and `control_noise` by group, summed over genes. Both cover only the
    `compared` genes, a mask.
    """

    conditions: Conditions
    shifts: np.ndarray
    noise: np.ndarray
    control_noise: np.ndarray
    compared: np.ndarray | bool = True


@dataclass(frozen=True)
class Baseline:
    """Predicted shifts, and the `weights` of the training shifts in each, from which their noise follows.

    The linear baseline also has a projected part, which is outside the weights and brings `further_noise`.
    """

    shifts: np.ndarray
    weights: np.ndarray
    further_noise: np.ndarray | float = 0.0


def fit_baselines(training: TrainingShifts, wanted: Conditions) -> tuple[dict[str, Baseline], float]:
    """Predict the `wanted` conditions by every distinct baseline. Also returns the shrinkage of the sums."""
    known = training.conditions
    nothing = np.zeros((len(wanted), len(known)), np.float32)
    baselines = {"no_change": Baseline(np.zeros((len(wanted), training.shifts.shape[1]), np.float32), nothing)}
    if not len(known):
        return baselines, DEFAULT_SHRINKAGE
    averages = _Averages(known)
    weights = {"mean": np.array([averages.over(np.ones(len(known), bool), group) for group in wanted.groups])}
    if any(targets in averages.rows for targets in wanted.targets):
        weights["other_groups"] = averages.same(wanted, weights["mean"])
    shrinkage = DEFAULT_SHRINKAGE
    if averages.singles.any():
        additive = averages.summed(wanted)
        weights["additive"] = additive
        if (wanted.n_targets > 1).any():
            shrinkage = _shrinkage(training, averages)
            weights["shrunk_additive"] = additive * np.where(wanted.n_targets > 1, shrinkage, 1)[:, None]
    for name, table in weights.items():
        table = table.astype(np.float32)
        if not any(np.array_equal(table, other.weights) for other in baselines.values()):
            baselines[name] = Baseline(table @ training.shifts, table)
    linear = _linear(training, wanted)
    return baselines if linear is None else {**baselines, "linear": linear}, shrinkage


class _Averages:
    """Weights that average training conditions, preferring those of a given group."""

    def __init__(self, known: Conditions) -> None:
        self.known, self.singles = known, known.n_targets == 1
        self.rows: dict[Targets, list[int]] = {}
        for row, targets in enumerate(known.targets):
            self.rows.setdefault(targets, []).append(row)

    def over(self, chosen: np.ndarray, group: int) -> np.ndarray:
        inside = chosen & (self.known.groups == group)
        chosen = inside if inside.any() else chosen
        return chosen / np.float32(chosen.sum())

    def of(self, targets: Targets, group: int) -> np.ndarray:
        chosen = np.zeros(len(self.known), bool)
        chosen[self.rows[targets]] = True
        return self.over(chosen, group)

    def same(self, wanted: Conditions, otherwise: np.ndarray) -> np.ndarray:
        return np.array(
            [
                self.of(targets, group) if targets in self.rows else fallback
                for targets, group, fallback in zip(wanted.targets, wanted.groups, otherwise, strict=True)
            ]
        )

    def summed(self, wanted: Conditions) -> np.ndarray:
        """Add the singles. One that was not trained on contributes the mean of those that were."""
        return np.array(
            [
                sum(self.of((t,), group) if (t,) in self.rows else self.over(self.singles, group) for t in targets)
                for targets, group in zip(wanted.targets, wanted.groups, strict=True)
            ]
        )


def _shrinkage(training: TrainingShifts, averages: _Averages) -> float:
    """Regress the training combinations on the sums of their singles, undoing the attenuation by noise."""
    known = training.conditions
    rows = np.flatnonzero([len(ts) > 1 and all((t,) in averages.rows for t in ts) for ts in known.targets])
    if not len(rows):
        return DEFAULT_SHRINKAGE
    weights = averages.summed(known[rows]).astype(np.float32)
    sums = weights @ training.shifts * (known[rows].scored(training.shifts.shape[1]) & training.compared)
    product, size = np.einsum("ij,ij->", sums, training.shifts[rows], dtype=np.float64), squares(sums).sum()
    by_group = weights @ np.eye(len(training.control_noise))[known.groups]
    own = by_group[np.arange(len(rows)), known.groups[rows]] @ training.control_noise[known.groups[rows]]
    noise = (weights**2 @ training.noise.sum(axis=1) + by_group**2 @ training.control_noise).sum()
    return best_multiple(product, size, own, noise)


def best_multiple(product: float, size: float, shared_noise: float, noise: float) -> float:
    """Return the slope `product` / `size` of a regression on sums of singles, with the noise in each taken off."""
    if size - noise > LEAST_SIGNAL * size:
        return float((product - shared_noise) / (size - noise))
    return float(product / size) if size > 0 else DEFAULT_SHRINKAGE


def _linear(training: TrainingShifts, wanted: Conditions) -> Baseline | None:
    """Predict by the bilinear ridge model of Ahlmann-Eltze et al., which embeds a target by its own gene's response."""
    known, columns = training.conditions, training.conditions.columns
    rows = np.flatnonzero([len(targets) == 1 and targets[0] in columns for targets in known.targets])
    if len(rows) < 2 or not any(target in columns for targets in wanted.targets for target in targets):
        return None
    shifts = training.shifts[rows].astype(np.float64)
    genes = _gene_scores(shifts - shifts.mean(axis=1, keepdims=True))
    ridge = _PENALTY * np.eye(genes.shape[1])
    trained = genes[[columns[known.targets[row][0]] for row in rows]]
    new = np.array([genes[[columns[t] for t in targets if t in columns]].sum(axis=0) for targets in wanted.targets])
    # The control is one more training condition, with no shift and a zero embedding.
    mixture = new @ np.linalg.solve(trained.T @ trained + ridge, trained.T)
    mixture -= mixture.sum(axis=1, keepdims=True) / (len(rows) + 1)
    smoother = np.linalg.solve(genes.T @ genes + ridge, genes.T)
    weights = np.zeros((len(wanted), len(known)), np.float32)
    weights[:, rows] = 1 / (len(rows) + 1)
    predicted = mixture @ (shifts @ genes) @ smoother + shifts.sum(axis=0) / (len(rows) + 1)
    leverage = np.einsum("gk,kg->g", genes, smoother)
    return Baseline(predicted.astype(np.float32), weights, mixture**2 @ (training.noise[rows] @ leverage))


def _gene_scores(centred: np.ndarray) -> np.ndarray:
    """Return the leading principal component scores of the columns."""
    if min(centred.shape) > _EXACT_SIZE:
        from scipy.sparse.linalg import svds

        _, strengths, right = svds(centred, _COMPONENTS, v0=np.ones(min(centred.shape)))
        return right.T * strengths
    if centred.shape[0] <= centred.shape[1]:
        return centred.T @ np.linalg.eigh(centred @ centred.T)[1][:, -_COMPONENTS:]
    variances, vectors = np.linalg.eigh(centred.T @ centred)
    return (vectors * np.sqrt(np.maximum(variances, 0)))[:, -_COMPONENTS:]
