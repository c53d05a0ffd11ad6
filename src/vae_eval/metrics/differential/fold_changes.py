"""Fold changes of each group against the rest, and how well two sets of cells agree on them."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from vae_eval.kernels.group_sums import PROFILE_TOTAL
from vae_eval.metrics.differential.shrinkage import shrinkages

BLOCKS = 10

_HALVES = ((0, 1, 2, 3, 4), (0, 2, 4, 6, 8), (0, 1, 5, 6, 9))
_FLAT = 1e-5  # a spread of log2 fold changes that rounding alone can give


@dataclass(frozen=True)
class Pseudobulks:
    """Summed `values` (blocks × groups × genes), and the total counts or cells that each sum is over."""

    values: np.ndarray
    exposures: np.ndarray

    @cached_property
    def totals(self) -> tuple[np.ndarray, np.ndarray]:
        """Values and exposures, summed over the blocks."""
        return self.values.sum(axis=0), self.exposures.sum(axis=0)

    def levels(self, without: int | None = None) -> np.ndarray:
        """Return each group's share of counts, or mean, by gene. One block of cells may be left out."""
        values, exposures = self.totals
        if without is not None:
            values, exposures = values - self.values[without], exposures - self.exposures[without]
        return (values / np.maximum(exposures, 1e-30)[:, None]).astype(np.float32)

    def of_blocks(self, blocks: np.ndarray) -> Pseudobulks:
        """Keep these blocks."""
        return Pseudobulks(self.values[blocks], self.exposures[blocks])


@dataclass(frozen=True)
class Contrasts:
    """Each of the first `n_compared` groups against all others, which count by their `sizes`.

    The values are `logged`, or else shares of counts.
    """

    sizes: np.ndarray
    n_compared: int
    logged: bool

    @cached_property
    def rest(self) -> np.ndarray:
        """For each comparison, every group's weight in the rest."""
        weights = self.sizes * (1 - np.eye(self.n_compared, len(self.sizes)))
        return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)

    def sides(self, levels: np.ndarray) -> np.ndarray:
        """Return the levels in each group and in its rest: two sides × comparisons × genes."""
        return np.stack([levels[: self.n_compared], self.rest @ levels])

    def fold_changes(self, levels: np.ndarray, pseudocount: float = 1 / PROFILE_TOTAL) -> np.ndarray:
        """Return log2 fold changes, comparisons × genes."""
        first, second = levels[: self.n_compared], self.rest @ levels
        return (
            (first - second) / math.log(2) if self.logged else np.log2((first + pseudocount) / (second + pseudocount))
        )


@dataclass(frozen=True)
class Agreement:
    """By comparison, the correlations with the real fold changes: of all cells, then with each block left out.

    Attributes
    ----------
    ceiling
        The correlation that the true fold changes would reach.
    covariances
        Those of the model's fold changes and of the other cells' with the real ones. Their ratio is the model's slope.
    """

    model: np.ndarray
    baseline: np.ndarray
    ceiling: np.ndarray
    covariances: np.ndarray


def agreement(contrasts: Contrasts, real: Pseudobulks, decoded: Pseudobulks, others: Pseudobulks) -> Agreement:
    """Compare the `real` cells' fold changes with those of `others`, as `decoded` and as they were counted.

    The latter are the baseline. They are shrunk where the counts are few, by as much as suits the real cells best.
    """

    def standard(levels: np.ndarray) -> np.ndarray:
        return _standardised(contrasts.fold_changes(levels))

    truth, counted = standard(real.levels()), others.levels()
    shrunk = max(
        shrinkages(counted, others.totals[1], contrasts.sizes),
        key=lambda shrunk: np.nansum(_products(truth, standard(shrunk(counted)))),
    )
    covariances = [_products(truth, contrasts.fold_changes(levels)) for levels in (decoded.levels(), counted)]
    model, baseline = [], []
    for block in (None, *range(BLOCKS)):
        truth = standard(real.levels(block))
        model.append(_products(truth, standard(decoded.levels(block))))
        baseline.append(_products(truth, standard(shrunk(others.levels(block)))))

    masks = [np.isin(np.arange(BLOCKS), half) for half in _HALVES]
    between = [_products(*(standard(real.of_blocks(side).levels()) for side in (mask, ~mask))) for mask in masks]
    halves = np.clip(np.mean(between, axis=0), 0, 1)
    ceiling = np.sqrt(2 * halves / (1 + halves))  # the root of the reliability of both halves together
    return Agreement(*(np.array(each, np.float64) for each in (model, baseline, ceiling, covariances)))


def _products(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", first, second)


def _standardised(changes: np.ndarray) -> np.ndarray:
    """Centre rows and scale them to length 1, so that their products are correlations. Flat rows become NaN."""
    centred = changes - changes.mean(axis=1, keepdims=True)
    lengths = np.sqrt(_products(centred, centred))
    return centred / np.where(lengths > _FLAT * math.sqrt(changes.shape[1]), lengths, np.nan)[:, None]
