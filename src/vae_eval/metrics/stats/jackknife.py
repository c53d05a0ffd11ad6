"""Jackknife estimates. The difference of two on the same cells has a paired interval."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from vae_eval.metrics.labels import classification
from vae_eval.metrics.stats.intervals import around
from vae_eval.results import Estimate

_BLOCKS = 20


@dataclass(frozen=True)
class Jackknifed:
    """A score, the `changes` in it as each cell or block of cells is left out, and variance from `other` causes."""

    value: float
    changes: np.ndarray
    other: float = 0.0

    def __sub__(self, baseline: Jackknifed) -> Jackknifed:
        return Jackknifed(self.value - baseline.value, self.changes - baseline.changes, self.other + baseline.other)

    def estimate(self, groups: np.ndarray | None = None, lowest: float = -math.inf, highest: float = 1.0) -> Estimate:
        """Return the score with its 95% interval, which ends at `lowest` and at `highest`.

        With `groups`, a code per cell, whole groups are the units if that gives the wider interval.
        """
        units = [self.changes]
        if groups is not None and np.count_nonzero(sizes := np.bincount(groups)) > 1:
            sums = np.bincount(groups, self.changes - self.changes.mean())
            units.append((sums / (1 - sizes / len(groups)))[sizes > 0])
        options = [
            around(self.value, math.sqrt(np.var(changes) * (len(changes) - 1) + self.other), max(1, len(changes) - 1))
            for changes in units
        ]
        _, low, high = max(options, key=lambda option: option.high)
        return Estimate(self.value, max(low, min(lowest, self.value)), min(high, max(highest, self.value)))


def classification_scores(
    truth: np.ndarray, predicted: np.ndarray, n_classes: int, weights: np.ndarray | None = None
) -> dict[str, Jackknifed]:
    """Return `accuracy` and `macro_f1`, where each cell may stand for `weights` cells.

    Each is given the variance of one more error (per class for macro-F1): a few cells without an error prove little.
    """
    weights = np.ones(len(truth)) if weights is None else weights
    counts = classification.confusion(truth, predicted, n_classes, weights)
    accuracy = classification.accuracy(counts)
    f1 = np.nan_to_num(classification.f1_scores(counts))
    correct = truth == predicted
    scored = counts.sum(axis=1) > 0
    sizes = counts.sum(axis=0) + counts.sum(axis=1)
    without_hit = 2 * (f1[truth] - 1) / np.maximum(sizes[truth] / weights - 2, 1)
    without_miss = sum(f1[side] / np.maximum(sizes[side] / weights - 1, 1) for side in (truth, predicted))
    changes = np.where(correct, without_hit, without_miss) / scored.sum()
    accuracy_changes = (accuracy - correct) / np.maximum(weights.sum() / weights - 1, 1)
    one_error = 1 / (scored.sum() * (sizes[scored] / weights.max() + 1))
    return {
        "accuracy": Jackknifed(accuracy, accuracy_changes, (weights.max() / weights.sum()) ** 2),
        "macro_f1": Jackknifed(classification.macro_f1(counts), changes, float(np.sum(one_error**2))),
    }


def over_runs(
    measure: Callable[[np.ndarray, np.ndarray], float], truth: np.ndarray, partitions: Sequence[np.ndarray]
) -> Jackknifed:
    """Average the agreement of several clusterings with the truth, for cells in random order.

    The variance between the runs is kept whole, not divided by their number: it stands for how much the clusters
    would move on other cells, which leaving cells out of fixed clusters cannot show.
    """
    values = np.array([measure(truth, partition) for partition in partitions])
    typical = np.argsort(values)[len(values) // 2]
    blocks = np.arange(len(truth)) % _BLOCKS
    left_out = [measure(truth[blocks != block], partitions[typical][blocks != block]) for block in range(_BLOCKS)]
    return Jackknifed(float(values.mean()), np.nan_to_num(left_out) - values[typical], float(values.var(ddof=1)))
