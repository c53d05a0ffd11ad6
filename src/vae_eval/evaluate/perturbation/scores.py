"""Score predicted against true shifts, condition by condition."""

import functools
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import sparse

from vae_eval.evaluate.perturbation.inputs.screen import Effects, Screen
from vae_eval.evaluate.perturbation.skill import FEWEST_CONDITIONS
from vae_eval.evaluate.setup.setup import Setup
from vae_eval.evaluate.setup.streams import Stream
from vae_eval.metrics.perturbation import shifts as metrics
from vae_eval.metrics.perturbation.baselines import LEAST_SIGNAL
from vae_eval.metrics.perturbation.blockwise import by_rows, column_totals, each_block, table_of
from vae_eval.metrics.perturbation.pseudobulks import Pseudobulks

MEANS = ("r2", "pearson", "top_de_overlap", "top_de_jaccard", "discrimination")
FURTHER = ("centred_pearson", "weighted_mse", "weighted_r2", "expression_r2", "top_expression_r2")

_SHUFFLES = 999
_FEWEST_GENES = 10
_TOP_EXPRESSED = 100
_STORED_VALUES = 2**19
_FEWEST_STORED = 60


@dataclass(frozen=True)
class Side:
    """The `shifts` that the model, or a baseline, predicts for the conditions `rows`.

    Attributes
    ----------
    noise
        The sampling variance that is taken off each squared error, beside the truth's.
    shared
        How many times each shift subtracts the controls that the true shift subtracts once.
    origins
        By group, the profile that the shifts start from, if it is not that of the real controls.
    """

    rows: np.ndarray
    shifts: np.ndarray
    noise: np.ndarray
    shared: np.ndarray
    origins: np.ndarray | None = None

    def __getitem__(self, places: np.ndarray) -> Side:
        return Side(self.rows[places], self.shifts[places], self.noise[places], self.shared[places], self.origins)


@dataclass(frozen=True)
class Scorer:
    """The scores that every scored condition gets. `effects` has its significant genes, if there are cells."""

    setup: Setup
    screen: Screen
    effects: Effects | None
    n_top: int

    def fits(self, side: Side) -> np.ndarray:
        """Return conditions × (R², Pearson)."""

        def block(some: slice) -> np.ndarray:
            rows = side.rows[some]
            scored = self.screen.scored[rows]
            true, predicted = self.screen.true[rows] * scored, side.shifts[some] * scored
            residual = np.maximum(metrics.squares(true - predicted) - side.noise[some], 0)
            pearson = _pearson(true, predicted, scored, side.shared[some] * self.screen.noise[1, rows])
            return np.column_stack([1 - residual / self._variation[0, rows], pearson])

        return by_rows(block, *side.shifts.shape)

    def by_condition(self, side: Side) -> tuple[pd.DataFrame, np.ndarray]:
        """Return the scores that concern one condition at a time, and the mask of the true top genes."""
        tops = np.empty(side.shifts.shape, bool)

        def block(some: slice) -> np.ndarray:
            rows = side.rows[some]
            significant = None if self.effects is None else self.effects.significant[rows]
            pair = self.screen.true[rows], side.shifts[some]
            *overlaps, tops[some] = metrics.top_de(
                *pair, n_top=self.n_top, significant=significant, scored=self.screen.scored[rows]
            )
            return np.column_stack(overlaps)

        overlaps = by_rows(block, *side.shifts.shape)
        return pd.DataFrame(np.hstack([self.fits(side), overlaps]), side.rows, MEANS[:4]), tops

    def ceilings(self, rows: np.ndarray) -> pd.DataFrame:
        """Return the R², Pearson and net error that a perfect prediction can expect, and the truth's `noise`."""
        truth, controls = self.screen.noise[:, rows] * (np.nan if self.screen.bulks is None else 1)
        net, whole = self._variation[:, rows]
        pearson = np.sqrt(np.maximum(1 - (truth + controls) / whole, 0))
        columns = {
            "ceiling_r2": 1 - truth / net,
            "ceiling_pearson": pearson,
            "ceiling_error": 0 * truth,
            "noise": truth,
        }
        return pd.DataFrame(columns, rows)

    @functools.cached_property
    def _variation(self) -> np.ndarray:
        """The total sum of squares of each true shift, without and with the controls' noise."""
        true, scored = self.screen.true, self.screen.scored

        def block(rows: slice) -> np.ndarray:
            return metrics.centred_squares(
                true[rows].astype(float) * scored[rows], np.maximum(scored[rows].sum(axis=1), 1)
            )

        whole = by_rows(block, *true.shape)
        truth, controls = self.screen.noise
        return np.array([np.maximum(whole - controls, np.minimum(truth, whole)), whole])

    def common(self, rows: np.ndarray) -> np.ndarray:
        """Mask the genes on which conditions are compared with each other: those that none of them targets."""
        common = self.screen.scored[rows].all(axis=0)
        return common if common.sum() >= _FEWEST_GENES else self.screen.scored[rows]

    def discrimination(self, side: Side, test: bool = False) -> tuple[np.ndarray, float]:
        """Return each prediction's discrimination and, if asked and given enough conditions, a permutation p-value."""
        rows = side.rows
        n_shuffles = _SHUFFLES * (test and len(rows) >= FEWEST_CONDITIONS)
        orders = metrics.permutations(len(rows), n_shuffles, self.setup.rng(Stream.PERMUTATION_TEST))
        groups = self.screen.design.conditions.groups[rows]
        # Within one group the controls' noise favours no condition.
        covariances = np.minimum(side.shared * self.screen.noise[1, rows], metrics.squares(side.shifts))
        shared_noise = (groups, covariances) if len(set(groups)) > 1 else None
        scores = metrics.permuted_discrimination(
            self.screen.true, side.shifts, orders, scored=self.common(rows), rows=rows, shared_noise=shared_noise
        )
        return scores[0].copy(), metrics.permutation_p_value(scores) if n_shuffles else np.nan

    def variety(self, side: Side, cell_noise: np.ndarray) -> float:
        """Return how much predictions differ between conditions, as a share of how much the truths do, noise aside."""
        rows = side.rows
        mask = np.broadcast_to(self.common(rows), side.shifts.shape)
        kept = 1 - 1 / len(rows)  # the share of independent noise that remains after centring

        def scatter(table: np.ndarray, places: np.ndarray) -> float:
            mean = column_totals(lambda some: table[places[some]] * mask[some], *mask.shape) / len(rows)
            return by_rows(lambda some: metrics.squares(table[places[some]] * mask[some] - mean), *mask.shape).sum()

        def noises(some: slice) -> np.ndarray:
            return np.column_stack([metrics.dots(part, mask[some]) for part in self.screen.gene_noise(rows[some])])

        of_treated, of_controls = by_rows(noises, *mask.shape).T
        groups = self.screen.design.conditions.groups[rows]
        # Controls add to the differences between groups, and cancel within one.
        noise = kept * of_treated.sum() + (1 - np.bincount(groups)[groups] / len(rows)) @ of_controls
        # Predicted cells have about the same share of their noise in these genes as real ones.
        predicted_noise = kept * cell_noise.sum() * of_treated.sum() / max(self.screen.noise[0, rows].sum(), 1e-30)
        true = scatter(self.screen.true, rows)
        if not kept or true - noise <= LEAST_SIGNAL * true:
            return np.nan
        return max(scatter(side.shifts, np.arange(len(rows))) - predicted_noise, 0) / (true - noise)

    def per_gene(self, model: Side, top: np.ndarray, baseline: Side | None) -> pd.DataFrame:
        """Tabulate the shifts and their net errors. A large screen keeps the largest and an even sample of the rest."""
        true = self.screen.true
        rows, n_genes = model.rows, true.shape[1]
        allowed = max(_FEWEST_STORED, _STORED_VALUES // len(rows))
        ranks = np.r_[: allowed // 2, np.linspace(allowed // 2, n_genes - 1, allowed // 2).astype(int)]
        in_baseline = np.full(len(rows), -1) if baseline is None else pd.Index(baseline.rows).get_indexer(rows)

        def block(some: slice) -> list[np.ndarray]:
            real, predicted = true[rows[some]], model.shifts[some]
            kept = top[some] | (allowed >= n_genes)
            if allowed < n_genes:
                order = np.argsort(-np.maximum(abs(real), abs(predicted)), axis=1)
                np.put_along_axis(kept, order[:, ranks], True, axis=1)
            kept &= self.screen.scored[rows[some]]
            truth = self.screen.gene_noise(rows[some])[0]
            shares = self.screen.noise_shares(rows[some])
            errors = (real - predicted) ** 2 - truth - shares * model.noise[some, None].astype(np.float32)
            beside, its_errors = np.full((2, *real.shape), np.nan, np.float32)
            if baseline is not None and (has := in_baseline[some] >= 0).any():
                places = in_baseline[some][has]
                beside[has] = baseline.shifts[places]
                its_errors[has] = (real - beside)[has] ** 2 - truth[has] - shares[has] * baseline.noise[places, None]
            tables = (real, predicted, beside, top[some], errors, its_errors)
            return [np.flatnonzero(kept) + some.start * n_genes, *(table[kept] for table in tables)]

        positions, *values = map(np.concatenate, zip(*each_block(block, len(rows), n_genes), strict=True))
        places, genes = np.divmod(positions, n_genes)
        index = self.screen.design.index[rows]
        columns = {name: pd.Categorical(index.get_level_values(name))[places] for name in index.names}
        columns["gene"] = pd.Categorical(self.screen.design.genes.astype(object))[genes]
        names = ("true", "predicted", "baseline", "top_de", "error", "baseline_error")
        return pd.DataFrame(columns | dict(zip(names, values, strict=True)), copy=False)


@dataclass(frozen=True)
class FurtherScorer:
    """The scores that papers report, for the held-out conditions of `mean`: the side of the mean training shift."""

    screen: Screen
    effects: Effects | None
    mean: Side

    def by_condition(self, side: Side | None) -> pd.DataFrame:
        """Score a side or, for `None`, say what a perfect prediction can expect."""
        rows = self.mean.rows

        def block(some: slice) -> np.ndarray:
            columns = [self._centred_pearson(side, some)]
            if self.screen.bulks is not None:
                columns += [*self._weighted(side, some), *self._expression(side, some)]
            return np.column_stack(columns)

        values = by_rows(block, *self.mean.shifts.shape)
        return pd.DataFrame(values, rows, FURTHER[: values.shape[1]]).reindex(columns=FURTHER)

    def _centred_pearson(self, side: Side | None, some: slice) -> np.ndarray:
        """Correlate the shifts from the mean training shift, without the noise that this mean gives to both."""
        rows, mean = self.mean.rows[some], self.mean.shifts[some]
        scored = self.screen.scored[rows]
        true = (self.screen.true[rows] - mean) * scored
        truth, controls = self.screen.noise[:, rows]
        if side is None:
            sizes = metrics.centred_squares(true, scored.sum(axis=1)) * (np.nan if self.screen.bulks is None else 1)
            return np.sqrt(np.maximum(1 - (truth + self.mean.noise[some]) / sizes, 0))
        shared = self.mean.noise[some] - (1 - self.mean.shared[some]) * (1 - side.shared[some]) * controls
        predicted = (side.shifts[some] - mean) * scored
        differs = metrics.squares(predicted) > 1e-8 * metrics.squares(mean)
        return np.where(differs, _pearson(true, predicted, scored, np.maximum(shared, 0)), np.nan)

    def _weighted(self, side: Side | None, some: slice) -> tuple[np.ndarray, np.ndarray]:
        """Return the weighted MSE and R². Each half of the cells is scored with the weights from the other."""
        rows = self.mean.rows[some]
        truth, controls = self.screen.gene_noise(rows)
        shares = self.screen.noise_shares(rows)
        errors, variations = np.zeros((2, len(rows)))
        for shifts, weights, noise in self._halves:
            true, weights = shifts[some], weights[some]
            # The noise of all the cells stands in for that of the half, as in the other scores.
            excess = metrics.dots(weights, noise[some] - truth)
            if side is None:
                errors += metrics.dots(weights, truth)
            else:
                residuals = metrics.dots(weights, (true - side.shifts[some]) ** 2)
                errors += residuals - excess - side.noise[some] * metrics.dots(weights, shares)
            deltas = true - self._references[some]
            variations += metrics.dots(weights, deltas**2) - metrics.dots(weights, deltas) ** 2 - excess
        errors = np.maximum(errors, 0)
        return errors / 2, 1 - errors / np.where(variations > 0, variations, np.nan)

    @functools.cached_property
    def _references(self) -> np.ndarray:
        """The shift of all other perturbed cells in each condition's group; without any, that of the controls."""
        screen = self.screen
        assert screen.bulks is not None
        groups = screen.design.conditions.groups
        sizes = (screen.bulks.sizes[: len(groups)] * (screen.skip_reasons == "")).astype(np.float32)
        totals = sparse.csr_array((sizes, (groups, np.arange(len(groups))))) @ screen.true

        def block(some: slice) -> np.ndarray:
            rows = self.mean.rows[some]
            others = (np.bincount(groups, sizes)[groups[rows]] - sizes[rows])[:, None]
            return (totals[groups[rows]] - sizes[rows, None] * screen.true[rows]) * (others > 0) / np.maximum(others, 1)

        return table_of(block, *self.mean.shifts.shape)

    @functools.cached_property
    def _halves(self) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """For each half of the held-out cells: its shifts, the genes' weights from the other half, and its noise."""
        screen, rows = self.screen, self.mean.rows
        bulks, order = screen.bulks, screen.order
        assert bulks is not None and order is not None
        place = np.full(len(bulks.sizes), -1)
        place[rows] = np.arange(len(rows))
        codes = np.full(len(bulks.codes), -1)
        codes[order.rows] = np.where(place[order.codes] >= 0, place[order.codes] + len(rows) * (order.ranks % 2), -1)
        halves = Pseudobulks(bulks.cells, codes, 2 * len(rows))
        groups, control_rows = screen.design.conditions.groups[rows], screen.design.control_rows[rows]
        sides = []
        for half in (slice(len(rows)), slice(len(rows), None)):
            shifts, noise = halves.profiles(half) - screen.control_profiles[groups], halves.noise(half)
            # A gene with no count in a half has no variance there, so it gets at least what the controls imply.
            least = (
                screen.control_noise[groups] * np.maximum(bulks.depths[control_rows] / halves.depths[half], 1)[:, None]
            )
            variances = np.maximum(noise, least) * screen.scored[rows]
            statistics = (shifts - self._references) / np.sqrt(np.where(variances > 0, variances, np.nan))
            sides.append((shifts, metrics.gene_weights(statistics), noise))
        return [(shifts, other[1], noise) for (shifts, _, noise), other in zip(sides, sides[::-1], strict=True)]

    def _expression(self, side: Side | None, some: slice) -> list[np.ndarray]:
        """Return the squared correlation of the profiles themselves, over all genes and over the top ones."""
        rows = self.mean.rows[some]
        groups = self.screen.design.conditions.groups[rows]
        true = self.screen.control_profiles[groups] + self.screen.true[rows]
        scores = []
        for genes in (self.screen.scored[rows], self._top[some]):
            enough = np.where(genes.sum(axis=1) > 2, genes.sum(axis=1), np.nan)
            if side is None:
                noise = metrics.dots(self.screen.gene_noise(rows)[0], genes)
                scores.append(np.maximum(1 - noise / metrics.centred_squares(true * genes, enough), 0))
            else:
                origins = self.screen.control_profiles if side.origins is None else side.origins
                pearson = _pearson(true * genes, (origins[groups] + side.shifts[some]) * genes, genes, 0 * enough)
                scores.append(pearson**2)
        return scores

    @functools.cached_property
    def _top(self) -> np.ndarray:
        assert self.effects is not None
        rows, significant = self.mean.rows, self.effects.significant

        def block(some: slice) -> np.ndarray:
            sizes = np.abs(self.screen.true[rows[some]]) * significant[rows[some]]
            return metrics.largest(sizes, np.full(len(sizes), _TOP_EXPRESSED))

        return table_of(block, *self.mean.shifts.shape, dtype=bool)


def _pearson(true: np.ndarray, predicted: np.ndarray, genes: np.ndarray, shared_noise: np.ndarray) -> np.ndarray:
    """Correlate masked rows, less the covariance that noise in both brings. That cannot exceed a row's variance."""
    n_genes = np.maximum(genes.sum(axis=1), 1)
    true, predicted = true.astype(np.float64), predicted.astype(np.float64)
    covariance = metrics.dots(true, predicted) - true.sum(axis=1) * predicted.sum(axis=1) / n_genes
    of_true, of_predicted = (metrics.centred_squares(side, n_genes) for side in (true, predicted))
    return np.clip((covariance - np.minimum(shared_noise, of_predicted)) / np.sqrt(of_true * of_predicted), -1, 1)
