"""Estimate which calls are false from the counts of other cells, without taking weak evidence for refutation.

A test of each call would fail every true call on a gene with few counts. Instead, the true fold changes of a group's
calls are given a distribution, which is fitted to all of them together. A call with little evidence of its own then
counts as false as often as the others do.
"""

import math
from collections.abc import Callable

import numpy as np

from vae_eval.metrics.differential.calls import DELTA
from vae_eval.metrics.differential.mixture import mixture_weights

# What a true log2 fold change may be: a fixed value in the direction called, or a multiple of the model's.
_FIXED = np.array([-3, -1.5, -0.75, -0.3, 0, 0.15, 0.35, 0.6, 1, 1.5, 2.2, 3.5, 6])
_MULTIPLES = np.array([0, 1, 0.33, 0.66, 1.5])
_PLAIN = 2  # the first multiples: the gene is unchanged, or the model is right
_FEWEST_APART = 20
_LARGEST_CLAIM = 20.0
_LEAST_LOG_LIKELIHOOD = -40.0

Evidence = Callable[[np.ndarray], np.ndarray]


def from_counts(levels: np.ndarray, exposures: np.ndarray) -> Evidence:
    """Return the log-likelihood of log2 fold changes: that of how a gene's counts divide between the two sides.

    Both arguments are two sides × calls. Their product is the counts, discounted for overdispersion.
    """
    first, second = levels * exposures
    odds = exposures[0] / exposures[1]
    return lambda changes: first * math.log(2) * changes - (first + second) * np.log1p(odds * np.exp2(changes))


def from_means(differences: np.ndarray, variances: np.ndarray) -> Evidence:
    """Return the log-likelihood of log2 fold changes, given normal differences of mean natural logs."""
    return lambda changes: -0.5 * (changes * math.log(2) - differences) ** 2 / variances


def false_chances(signs: np.ndarray, claims: np.ndarray, evidence: Evidence, unchanged: float = 0.0) -> np.ndarray:
    """Return each call's chance that the gene changes by less than `DELTA` in the direction of its sign.

    `claims` are the model's log2 fold changes. `unchanged` is that of a typical gene, whose share of the counts moves
    when others change. Claims under twofold are fitted apart, so that the large ones do not vouch for them.
    """
    claimed = np.clip(claims, -_LARGEST_CLAIM, _LARGEST_CLAIM)
    changes = np.vstack([unchanged + _MULTIPLES[:, None] * (claimed - unchanged), _FIXED[:, None] * signs])
    logs, false, small = evidence(changes), signs * changes < DELTA, signs * claimed < 1
    likelihoods = np.exp(np.maximum(logs - logs.max(axis=0), _LEAST_LOG_LIKELIHOOD), dtype=np.float32)
    if not _FEWEST_APART <= small.sum() <= len(small) - _FEWEST_APART:
        return _posterior(likelihoods, false)
    chances = np.empty(len(signs))
    for calls in (small, ~small):
        chances[calls] = _posterior(likelihoods.compress(calls, axis=1), false[:, calls])
    return chances


def _posterior(likelihoods: np.ndarray, false: np.ndarray) -> np.ndarray:
    """Fit the weights of the fold changes (rows), and return each call's share of those marked `false`.

    Weak evidence cannot tell no change from a mix of small ones on both sides of `DELTA`, which would excuse false
    calls. So all but the two plain explanations bear a penalty, which fades as the calls grow in number.
    """
    likelihoods[_PLAIN:] *= math.exp(-1 / math.sqrt(likelihoods.shape[1]))
    weights = mixture_weights(likelihoods).astype(np.float32)
    return np.minimum(weights @ (likelihoods * false) / (weights @ likelihoods), 1, dtype=np.float64)
