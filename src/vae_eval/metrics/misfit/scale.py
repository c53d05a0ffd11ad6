"""Turn cells' residuals into robust standard deviations above comparable cells of the same depth."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from vae_eval.kernels.neighbors import nearest_others
from vae_eval.metrics.intrinsic.gap import are_exchangeable

FEWEST_CELLS = 30

_MOST_BINS = 5
_TRAINING_BIN = 60
_HELD_OUT_BIN = 150
_MAD_TO_SD = 1.4826
_NEIGHBOURS = 15
_REACH = 4.0


@dataclass(frozen=True)
class Trend:
    """Median and spread by depth: a line, and what is left of it in a few bins. The line ends at `limits`."""

    slope: float
    knots: np.ndarray
    centres: np.ndarray
    spreads: np.ndarray
    limits: tuple[float, float]

    @classmethod
    def fit(cls, values: np.ndarray, depths: np.ndarray, n_bins: int, least_spread: float) -> Trend:
        """Use bins of equally many cells. They are few and wide, so that a minority of odd cells cannot move one."""
        edges = np.quantile(depths, np.linspace(0, 1, min(n_bins, _MOST_BINS) + 1)[1:-1])
        places = np.searchsorted(edges, depths)
        bins = [places == place for place in np.unique(places)]
        knots, medians = np.array([(np.median(depths[b]), np.median(values[b])) for b in bins]).T
        slope = np.median(np.diff(medians) / np.diff(knots)) if len(bins) > 1 else 0.0
        centres = medians - slope * knots
        deviations = np.abs(values - slope * depths - np.interp(depths, knots, centres))
        spreads = np.array([max(np.median(deviations[b]), np.median(deviations) / 2) for b in bins])
        low, high = np.quantile(depths, [0.01, 0.99])
        return cls(float(slope), knots, centres, np.maximum(_MAD_TO_SD * spreads, least_spread), (low, high))

    def __call__(self, values: np.ndarray, depths: np.ndarray) -> np.ndarray:
        """Standardise values at these depths."""
        centres = self.slope * depths.clip(*self.limits) + np.interp(depths, self.knots, self.centres)
        return (values - centres) / np.interp(depths, self.knots, self.spreads)


@dataclass(frozen=True)
class Scale:
    """The trend of the `typical` cells, and the `allowance` for not having been trained on, whose median is `gap`."""

    typical: Trend
    allowance: Trend | None
    gap: float

    @classmethod
    def fit(
        cls, values: np.ndarray, depths: np.ndarray, typical: np.ndarray, held_out: np.ndarray, *, extend: bool = False
    ) -> Scale:
        """Fit to the cells of two masks. With `extend`, the trend goes on to depths that no typical cell has."""
        trend = Trend.fit(values[typical], depths[typical], max(2, typical.sum() // _TRAINING_BIN), 1e-3)
        trend = replace(trend, limits=(-np.inf, np.inf)) if extend else trend
        if held_out.sum() < FEWEST_CELLS:
            return cls(trend, None, np.nan)
        unseen, depths = trend(values[held_out], depths[held_out]), depths[held_out]
        # Odd cells lie on one side only, so the best-fitted quarter shows how far ordinary ones reach.
        lowest, quartile = np.quantile(unseen, [0.05, 0.25])
        ordinary = unseen <= quartile + _REACH * max(1, quartile - lowest)
        allowance = Trend.fit(unseen[ordinary], depths[ordinary], max(1, ordinary.sum() // _HELD_OUT_BIN), 1.0)
        return cls(trend, allowance, float(np.median(unseen[ordinary])))

    def __call__(self, values: np.ndarray, depths: np.ndarray, trained: np.ndarray) -> np.ndarray:
        """Standardise cells, of which a mask marks those that were `trained` on."""
        scaled = self.typical(values, depths)
        return scaled if self.allowance is None else np.where(trained, scaled, self.allowance(scaled, depths))


def among_training_cells(latent: np.ndarray, trained: np.ndarray, groupings: Sequence[np.ndarray] = ()) -> np.ndarray:
    """Mark the other cells whose neighbours, and groups, hold at least half the usual share of `trained` cells.

    The rest are of a kind that training lacked, and their misfit must not pass for the cost of being unseen.
    """
    kept, least = ~trained, trained.mean() / 2
    # Memorised cells lie apart from all others, so neighbours are asked only if the split follows the latent.
    if kept.any() and not are_exchangeable(kept, latent):
        neighbours = nearest_others(latent, _NEIGHBOURS, np.flatnonzero(kept)).indices
        kept[~trained] = trained[neighbours].mean(axis=1) >= least
    for codes in groupings:
        kept &= (np.bincount(codes + 1, trained) >= least * np.bincount(codes + 1))[codes + 1]
    return kept
