"""The measured shift of each condition, its sampling noise, and tests for an effect."""

import functools
from dataclasses import dataclass
from typing import Literal

import numpy as np

from vae_eval.data.labels import Labels
from vae_eval.data.scale import DESCRIPTIONS, Scale, scale_of
from vae_eval.data.storage.matrix import Block, Matrix, dense
from vae_eval.evaluate.setup.conditions import Design
from vae_eval.evaluate.setup.setup import Setup
from vae_eval.evaluate.setup.streams import Stream
from vae_eval.kernels.group_sums import GroupSums
from vae_eval.metrics.perturbation import detection
from vae_eval.metrics.perturbation.blockwise import by_rows, column_totals, table_of
from vae_eval.metrics.perturbation.shifts import squares
from vae_eval.metrics.perturbation.summing import sum_groups, unlogged

Values = Literal["counts", "log", "shifts"]

FEWEST_CELLS = 10

_SAMPLE_CELLS = 200


class Pseudobulks:
    """Each condition's normalised summed counts (`rates`), and their sampling `variances`.

    The rows are the conditions and then, for each group, the half of the controls that true shifts start from and
    all its controls. The other half is left to predictions, so that noise in the controls cannot make the two
    sides agree. Profiles and their noise are worked out for the rows that are asked for, to save two large tables.
    """

    def __init__(self, setup: Setup, design: Design, matrix: Matrix, logged: bool, replicates: Labels | None) -> None:
        self.design, self.matrix, self.logged = design, matrix, logged
        self.half = len(design.conditions) + 2 * np.arange(design.n_groups)
        self.whole = self.half + 1
        controls = np.flatnonzero(design.control_groups >= 0)
        self.controls = setup.shuffled(controls, Stream.CONTROL_HALVES)
        groups = design.control_groups[self.controls]
        order = np.lexsort((groups * 0 if replicates is None else replicates.codes[self.controls], groups))
        self.codes = design.codes.astype(np.int64)
        self.codes[self.controls[order]] = np.where(
            np.arange(len(order)) % 2, *(r[groups[order]] for r in (self.whole, self.half))
        )
        n_rows, n_genes = self.whole[-1] + 1, matrix.shape[1]
        self.sizes, self.totals = np.empty(n_rows, np.int64), np.empty(n_rows, np.float32)
        self.rates, self.variances = (np.empty((n_rows, n_genes), np.float32) for _ in range(2))
        self.other_half = np.empty((design.n_groups, n_genes), np.float32)
        self.compared = np.ones(n_genes, bool)
        self._samples = [self.controls[groups == group][:_SAMPLE_CELLS] for group in range(design.n_groups)]
        matrix.prefetch(*self._samples)
        sum_groups(matrix, self.codes, n_rows, self._keep, logged=logged, together=2)

    def _keep(self, span: slice, sums: GroupSums) -> None:
        if sums.genes[:, :, 0].min() < 0:
            raise ValueError(f"{self.matrix.where} holds negative values. Pass raw counts.")
        groups = np.flatnonzero((span.start <= self.whole) & (self.whole < span.stop))
        whole = self.whole[groups] - span.start
        self.other_half[groups] = np.log1p(sums[whole].rates())
        for table in (sums.cells, sums.genes):
            table[whole] += table[whole - 1]
        self.sizes[span], self.totals[span] = sums.sizes, sums.cells[:, 1]
        self.rates[span], self.variances[span] = sums.rates(), sums.variances()

    def profiles(self, rows: np.ndarray | slice) -> np.ndarray:
        """Return the profiles of these rows."""
        return np.log1p(self.rates[rows])

    def shifts(self, rows: np.ndarray, controls: np.ndarray) -> np.ndarray:
        """Return the shifts of these conditions from `controls`, which is `half` or `whole`."""
        origins = self.profiles(controls)
        groups = self.design.conditions.groups[rows]
        return table_of(lambda some: self.profiles(rows[some]) - origins[groups[some]], len(rows), len(self.compared))

    def noise(self, rows: np.ndarray | slice) -> np.ndarray:
        """Return the variances of these profiles. Genes that are not `compared` are in no error, so they have none."""
        return log_noise(self.rates[rows], self.variances[rows]) * self.compared

    @functools.cached_property
    def total_noise(self) -> np.ndarray:
        """Every row's noise, summed over genes."""
        return by_rows(lambda rows: self.noise(rows).sum(axis=1), *self.rates.shape)

    @functools.cached_property
    def control_noise(self) -> np.ndarray:
        """The noise of the controls that true shifts start from, by group and gene."""
        return self.noise(self.half)

    def pooled(self, rows: np.ndarray) -> np.ndarray:
        """Return the rates of these rows' cells taken together."""
        shares = (self.totals[rows] / self.totals[rows].sum())[:, None]
        return column_totals(lambda some: self.rates[rows[some]] * shares[some], len(rows), len(self.compared))

    def effect_p_values(self, rows: np.ndarray, scored: np.ndarray) -> np.ndarray:
        """Test these conditions, all of one group, for an effect on the genes that `scored` masks."""
        group = self.design.conditions.groups[rows[0]]
        members = np.append(np.flatnonzero(self.design.conditions.groups == group), self.whole[group])
        control = self.half[group]
        # The slope of log1p at the pooled profile, which does not depend on the labels.
        slopes = (1 / (1 + self.pooled(members))).astype(np.float32)
        block = self.matrix.read(self._samples[group])
        sample = dense(unlogged(block) if self.logged else block)
        moments = detection.NoiseMoments.of(sample[sample.any(axis=1)], slopes)

        def test(some: slice) -> np.ndarray:
            tested = rows[some]
            weights = slopes * scored[tested]
            distances = squares((self.rates[tested] - self.rates[control]) * weights)
            treated, untreated = (self.variances[side] * weights**2 for side in (tested, control))
            return detection.effect_p_values(
                distances, treated, self.sizes[tested], untreated, int(self.sizes[control]), moments
            )

        return by_rows(test, len(rows), len(slopes))

    def significant(self, rows: slice) -> np.ndarray:
        """Mark the differentially expressed genes of these conditions."""
        controls = self.half[self.design.conditions.groups[rows]]
        # A gene with no count in a small group has no variance there, so neither side gets less than the other implies.
        treated, control = self.variances[rows], self.variances[controls]
        ratio = (np.maximum(self.totals[controls], 1e-9) / np.maximum(self.totals[rows], 1e-9))[:, None]
        variances = np.maximum(treated, control * ratio) + np.maximum(control, np.minimum(treated / ratio, treated))
        return detection.significant_genes(self.rates[rows] - self.rates[controls], variances)


@dataclass(frozen=True)
class Screen:
    """The true shift of every condition, the reason why any cannot be measured, and the cells if there are any."""

    design: Design
    true: np.ndarray
    skip_reasons: np.ndarray
    cells: Pseudobulks | None = None


def screen_of_cells(setup: Setup, design: Design, matrix: Matrix, values: Values, replicates: Labels | None) -> Screen:
    """Measure the shifts from counts or log-normalised values."""
    scale = scale_of(sample_of(matrix))
    if scale == "signed" or (scale == "log") != (values == "log"):
        raise ValueError(f"values={values!r}, but {matrix.where} holds {DESCRIPTIONS[scale]}. {_REMEDIES[scale]}")
    cells = Pseudobulks(setup, design, matrix, values == "log", replicates)
    n = len(design.conditions)
    groups = design.conditions.groups
    skip_reasons = np.full(n, "", object)
    skip_reasons[cells.sizes[:n] < FEWEST_CELLS] = f"fewer than {FEWEST_CELLS} cells"
    lacking = (cells.sizes[cells.whole] < FEWEST_CELLS) | (cells.sizes[cells.half] < 2)
    skip_reasons[lacking[groups]] = f"fewer than {FEWEST_CELLS} control cells"
    if lacking[groups].all():
        within = "" if design.groups is None else " in a group with perturbed cells"
        raise ValueError(
            f"There are too few control cells: shifts need {FEWEST_CELLS}{within}, and the most is "
            f"{cells.sizes[cells.whole][groups].max()}. Check control=, or pass values='shifts' if each row is a shift."
        )
    return Screen(design, cells.shifts(np.arange(n), cells.half), skip_reasons, cells)


def screen_of_shifts(design: Design, matrix: Matrix) -> Screen:
    """Take each row as one condition's shift."""
    rows = np.flatnonzero(design.codes >= 0)
    repeated = np.flatnonzero(np.bincount(design.codes[rows]) > 1)
    if len(repeated):
        raise ValueError(
            "values='shifts' needs one row for each perturbation, but there are several for "
            f"{design.listing(repeated)}, perhaps under different spellings. Merge them or, if the rows are cells, "
            "leave values out."
        )
    true = dense(matrix.read(rows[np.argsort(design.codes[rows])]))
    broken = np.flatnonzero(~np.isfinite(true).all(axis=1))
    if len(broken):
        raise ValueError(
            f"{matrix.where} has NaN or infinite shifts for {design.listing(broken)}. Drop those rows or genes."
        )
    return Screen(design, true, np.full(len(true), "", object))


def log_noise(rates: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Turn the variances of rates into those of profiles, by the delta method.

    The slope is taken half a count below the rate, a count being variance / rate. At the rate itself it would
    miss a tenth to a half of the noise where most genes have few counts.
    """
    half_count = np.minimum(variances / np.maximum(rates, 1e-12), rates) / 2
    return variances / (1 + rates - half_count) ** 2


def sample_of(matrix: Matrix) -> Block:
    """Read some evenly spaced rows, which must be finite."""
    n_rows = matrix.shape[0]
    block = matrix.read(np.unique(np.linspace(0, n_rows - 1, _SAMPLE_CELLS).astype(int)))
    if not np.isfinite(block.sum()):
        raise ValueError(f"{matrix.where} has NaN or infinite values. Remove those cells or restore their values.")
    return block


_REMEDIES: dict[Scale, str] = {
    "counts": "Pass values='counts'.",
    "estimates": "Pass values='counts'.",
    "normalised": "Pass values='counts'.",
    "log": "Name a layer of counts with layer=, or pass values='log' if they are log1p of normalised counts.",
    "signed": "Name a layer of counts with layer=, or pass values='shifts' if each row is one perturbation's shift.",
}
