"""Shrink the groups' counted expression where it is noisy, as a baseline for a decoder's."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.spatial import distance

_PRIOR_COUNTS = (1, 4, 16)
_STRENGTHS = (1, 3, 8, 20)
_LEAST_SPREAD = 0.05
_OVERALL_SHARE = 0.1


class Shrinkage(NamedTuple):
    """Pull each group towards its row of `targets`, a mix of groups, and keep this share of the difference by gene."""

    targets: np.ndarray
    kept: np.ndarray | float

    def __call__(self, levels: np.ndarray) -> np.ndarray:
        """Shrink levels, groups × genes."""
        target = self.targets @ levels
        return target + (levels - target) * self.kept


def shrinkages(levels: np.ndarray, exposures: np.ndarray, sizes: np.ndarray) -> Iterator[Shrinkage]:
    """Yield no shrinkage, and then several strengths of it, towards the mean of all cells and towards similar groups.

    A gene keeps more where it has more counts and, in the later ones, where the groups differ beyond Poisson noise.
    """
    everyone = np.tile(sizes / sizes.sum(), (len(sizes), 1)).astype(np.float32)
    yield Shrinkage(everyone, 1.0)

    overall = everyone[0] @ levels
    size = np.abs(overall, dtype=np.float64) + 1e-20
    expected = size * exposures[:, None]
    yield from (Shrinkage(everyone, (expected / (expected + prior)).astype(np.float32)) for prior in _PRIOR_COUNTS)

    excess = (expected * ((levels - overall) / size) ** 2).sum(axis=0) - (len(sizes) - 1)
    signal = expected * (np.maximum(excess, 0) / expected.sum(axis=0) + _LEAST_SPREAD)

    apart = distance.squareform(distance.pdist(np.sign(levels) * np.sqrt(np.abs(levels)), "sqeuclidean")) + 1e-20
    np.fill_diagonal(apart, np.inf)
    similar = sizes * (apart.min(axis=1, keepdims=True) / apart) ** 3
    similar = _OVERALL_SHARE * everyone + (1 - _OVERALL_SHARE) * similar / similar.sum(axis=1, keepdims=True)
    for strength in _STRENGTHS:
        kept = (signal / (signal + strength)).astype(np.float32)
        yield from (Shrinkage(targets, kept) for targets in (everyone, similar.astype(np.float32)))
