"""The six scores of the Virtual Cell Challenge 2026 and their total, as cell-eval2 defines them."""

import functools
from dataclasses import dataclass

import numpy as np

from vae_eval.metrics.perturbation.detection import significant_genes
from vae_eval.metrics.perturbation.shifts import permuted_discrimination, squares
from vae_eval.metrics.perturbation.wilcoxon import Tests

NAMES = (
    "pds_cosine",
    "expr_mse_unbiased_capped_norm",
    "de_wilcoxon_direction_fidelity_yield_raw",
    "de_wilcoxon_direction_reach_raw",
    "de_wilcoxon_sig_jaccard",
    "de_wilcoxon_lfc_nmae",
)
PROFILE_TOTAL = 50_000.0
N_SPLITS = 5

_LEAST_CPM = 5.0
_PSEUDOCOUNT = 1e-9
_PURITY = 0.9
_FEWEST_GENES = 10
_UNDERFLOW = 38.5  # from this z on, all p-values are zero in double precision
_DIRECTIONS = np.array([1, -1, 1, 1, 1, -1])
_LOWEST = np.array([-np.inf, 0, -np.inf, -np.inf, -np.inf, -6])
_HIGHEST = np.array([np.inf, 1, np.inf, np.inf, np.inf, np.inf])


@dataclass(frozen=True)
class Side:
    """The tests of one set of cells, by perturbation and gene. `scored` masks all genes but each one's target."""

    tests: Tests
    scored: np.ndarray

    @functools.cached_property
    def tested(self) -> np.ndarray:
        """The genes that the controls express enough."""
        return self.tests.mean_cpm[0] > _LEAST_CPM

    @functools.cached_property
    def fold_changes(self) -> np.ndarray:
        """The log2 fold changes of the mean counts per million, and zero for the genes that are not tested."""
        logs = np.log2(self.tests.mean_cpm.astype(np.float64) + _PSEUDOCOUNT)
        return (logs[1:] - logs[0]) * self.tested

    @functools.cached_property
    def significant(self) -> np.ndarray:
        """The scored genes that are differentially expressed."""
        return significant_genes(self.tests.z[1:] * self.tested, max(1, self.tested.sum())) & self.scored


def by_perturbation(real: Side, predicted: Side, names: np.ndarray, whole: Side | None = None) -> np.ndarray:
    """Return perturbations × the six scores, the error not yet divided, and last what that is divided by.

    `names` ranks the genes by name, which settles ties. Two halves of the `whole` real data use its significant genes
    for the fold changes.
    """
    scored = real.scored
    shifts = [side.tests.profiles[1:] - side.tests.profiles[0] for side in (real, predicted)]
    orders = np.arange(len(scored))[None]
    discrimination = permuted_discrimination(shifts[0], shifts[1], orders, scored=scored.min(axis=0))[0]
    n_scored = scored.sum(axis=1)
    noise = real.tests.noise
    distance = squares(shifts[0].astype(np.float64) * scored) - noise[1:] - noise[0]
    error = squares((predicted.tests.profiles[1:] - real.tests.profiles[1:]).astype(np.float64) * scored)
    error -= noise[1:] + _credit(predicted, noise[1:])

    comparable = real.tested & predicted.tested & (real.fold_changes != 0)
    right = comparable & (np.sign(real.fold_changes) == np.sign(predicted.fold_changes))
    n_real = real.significant.sum(axis=1)
    n_called = np.maximum((predicted.significant & comparable).sum(axis=1), n_real)
    fidelity = _ratio((predicted.significant & right).sum(axis=1), n_called)
    reach = np.zeros(len(scored))
    for row in np.flatnonzero(n_real):
        genes = np.flatnonzero(real.significant[row] & comparable[row])
        confidence = np.minimum(predicted.tests.z[1 + row, genes], _UNDERFLOW)
        genes = genes[np.lexsort((names[genes], -np.abs(predicted.fold_changes[row, genes]), -confidence))]
        lengths = np.arange(1, len(genes) + 1)
        reach[row] = lengths[np.cumsum(right[row, genes]) / lengths >= _PURITY].max(initial=0)
    union = (real.significant | predicted.significant).sum(axis=1)
    jaccard = np.nan_to_num(_ratio((real.significant & predicted.significant).sum(axis=1), union), nan=1)

    gate = (whole or real).significant
    sizes = np.sum(np.abs((whole or real).fold_changes), axis=1, where=gate) * (gate.sum(axis=1) >= _FEWEST_GENES)
    nmae = _ratio(np.sum(np.abs(predicted.fold_changes - real.fold_changes), axis=1, where=gate), sizes)
    columns = [discrimination, error / n_scored, fidelity, _ratio(reach, n_real), jaccard, nmae, distance / n_scored]
    return np.column_stack(columns)


def aggregate(table: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the six scores for each row of `counts`, which says how often each perturbation is taken."""
    sums = counts @ np.nan_to_num(table)
    scores = _ratio(sums, counts @ ~np.isnan(table))[:, :-1]
    scores[:, 1] = _ratio(sums[:, 1], sums[:, -1])
    return scores


def scaled(scores: np.ndarray, baseline: np.ndarray, replicate: np.ndarray) -> np.ndarray:
    """Put scores on the scale from the baseline (0) to the replicate (1). NaN where the replicate is no better."""
    return np.clip(_ratio((scores - baseline) * _DIRECTIONS, (replicate - baseline) * _DIRECTIONS), _LOWEST, _HIGHEST)


def _credit(predicted: Side, cap: np.ndarray) -> np.ndarray:
    """Cap the prediction's sampling variance at the truth's, and in total at its variance between perturbations."""
    weights = predicted.scored / predicted.scored.sum(axis=1, keepdims=True)
    profiles = predicted.tests.profiles[1:].astype(np.float64)
    means = (weights * profiles).sum(axis=0) / np.maximum(weights.sum(axis=0), 1e-30)
    credit = np.clip(predicted.tests.noise[1:], 0, cap)
    claim = credit @ weights.max(axis=1)
    return credit * min(1, (weights * (profiles - means) ** 2).sum() / claim) if claim > 0 else credit


def _ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return part / np.where(whole > 0, whole, np.nan)
