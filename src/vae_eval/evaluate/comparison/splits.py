"""Put models that held out different cells, as seeds do, on one footing."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse, stats

from vae_eval.evaluate.setup.setup import Setup
from vae_eval.evaluate.setup.streams import Stream
from vae_eval.metrics.integration.cells import Undefined
from vae_eval.metrics.stats.jackknife import Jackknifed

_ENOUGH_IN_COMMON = 100
_CELLS_PER_FEATURE = 5
_NOT_RANDOM = 1e-4  # the p-value, over all tests


@dataclass(frozen=True)
class Splits:
    """The `rows` that scores stand for, and for each model a mask of those that it is `scored` on.

    `features` describe the cells without any model. They are needed only where the masks differ.
    """

    rows: np.ndarray
    scored: list[np.ndarray]
    features: np.ndarray | None = None

    @property
    def description(self) -> str:
        """The cells, in words."""
        if self.features is None:
            return f"{len(self.rows):,} cells that every scored model held out"
        return (
            f"each model's own held-out cells, adjusted to stand for all {len(self.rows):,} of them. "
            "One split for all models (ve.pp.split) would show smaller differences"
        )

    def mean(self, values: np.ndarray, scored: np.ndarray) -> Jackknifed:
        """Estimate the mean over all rows from the values of the `scored` ones, by the regression estimator.

        Most of a cell's likelihood follows from its depth and the like, so few cells go a long way.
        """
        if self.features is None or scored.all():
            return Jackknifed(values.mean(), (values.mean() - values) / (len(values) - 1))
        inverse = np.linalg.pinv(self.features[scored], rcond=1e-8)
        predicted = self.features @ (inverse @ values)
        leverage = np.einsum("ij,ji->i", self.features[scored], inverse)
        changes = (predicted.mean() - predicted) / (len(predicted) - 1)
        residuals = (values - predicted[scored]) / np.maximum(1 - leverage, 1e-3)
        changes[scored] -= (self.features.mean(axis=0) @ inverse) * residuals
        return Jackknifed(predicted.mean(), changes)


def align_splits(setups: list[Setup], held_out: list[np.ndarray]) -> Splits:
    """Take the cells that all models held out if they are enough, and else each model's own, if those are random."""
    first, cap = setups[0], setups[0].preset.likelihood_cells

    def draw(cells: np.ndarray) -> np.ndarray:
        return first.sample(np.flatnonzero(cells), cap, Stream.HELD_OUT_CELLS, "held-out cells")

    common, some = np.all(held_out, axis=0), np.any(held_out, axis=0)
    if common.sum() >= min(_ENOUGH_IN_COMMON, int(some.sum())):
        rows = draw(common)
        return Splits(rows, [np.ones(len(rows), bool)] * len(setups))
    own = [draw(cells) for cells in held_out]
    rows = first.shuffled(np.unique(np.concatenate(own)), Stream.HELD_OUT_CELLS)
    scored, features = [np.isin(rows, each) for each in own], _features(first, rows)
    few = f"Only {common.sum()} cells were held out by all the models"
    if min(map(len, own)) < _CELLS_PER_FEATURE * features.shape[1]:
        raise Undefined(f"{few}, and some have too few of their own.")
    groupings = [groups.codes[rows] for groups in (first.labels, first.batches) if groups is not None]
    groupings += [np.searchsorted(np.quantile(f, [0.25, 0.5, 0.75]), f) for f in features.T]
    p_values = [_independence(cells, codes) for cells in scored for codes in groupings]
    if min(p_values) * len(p_values) < _NOT_RANDOM:
        raise Undefined(f"{few}, and their own held-out cells are of different kinds.")
    return Splits(rows, scored, features)


def _features(setup: Setup, rows: np.ndarray) -> np.ndarray:
    """Sum functions of each cell's values, over all genes and weighted by their abundance. The first column is 1."""
    columns = []
    for name in setup.inputs.matrices:
        values = abs(sparse.csr_array(setup.inputs.read(name, rows), dtype=np.float64))
        abundance = np.log(values.mean(axis=0) + 1 / len(rows))
        weights = np.vander(abundance, 3)
        columns += [part @ weights for part in (values.sign(), values.log1p(), values)]
    features = np.hstack(columns)
    features = features[:, features.std(axis=0) > 1e-9 * np.abs(features).max(axis=0)]
    return np.column_stack([np.ones(len(rows)), stats.zscore(features)])


def _independence(cells: np.ndarray, codes: np.ndarray) -> float:
    """Return the p-value of a mask's being independent of the codes."""
    table = stats.contingency.crosstab(cells, codes).count
    return float(stats.chi2_contingency(table, lambda_="log-likelihood").pvalue)
