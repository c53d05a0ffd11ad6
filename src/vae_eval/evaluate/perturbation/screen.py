"""The measured side: each condition's shift, its sampling noise, and whether it stands out from that noise."""

import functools
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd

from vae_eval.data.labels import Labels
from vae_eval.data.matrix import Matrix, dense
from vae_eval.data.names import listing
from vae_eval.data.perturbations import Perturbations, name_of
from vae_eval.data.scale import DESCRIPTIONS, Scale, scale_of
from vae_eval.evaluate.context import Context
from vae_eval.kernels.group_sums import GroupSums
from vae_eval.metrics import detection
from vae_eval.metrics.response_baselines import Conditions
from vae_eval.metrics.shifts import group_sums, squares, unlogged

Values = Literal["counts", "log", "shifts"]

FEWEST_CELLS = 10

_SAMPLE_CELLS = 200


@dataclass(frozen=True)
class Design:
    """The conditions of a screen, and each cell's place among them (-1 for controls and unlabelled cells)."""

    perturbations: Perturbations
    groups: Labels | None
    conditions: Conditions
    codes: np.ndarray
    genes: pd.Index

    @classmethod
    def of(cls, perturbations: Perturbations, groups: Labels | None, genes: pd.Index) -> "Design":
        """Find the conditions. Where a gene's name is repeated, the first counts as the target."""
        targets, in_group, codes = perturbations.conditions(groups)
        if not targets:
            raise ValueError("No perturbed cell has a group. Fill the groupby column, or leave groupby out.")
        targeted = np.flatnonzero(genes.isin(set().union(*targets)) & ~genes.duplicated())
        columns = dict(zip(genes[targeted], targeted.tolist(), strict=True))
        return cls(perturbations, groups, Conditions(targets, in_group, columns), codes, genes)

    @property
    def n_groups(self) -> int:
        """The number of groups; without `groupby` all cells form one."""
        return 1 if self.groups is None else len(self.groups.names)

    @functools.cached_property
    def control_groups(self) -> np.ndarray:
        """Each control cell's group, and -1 for all other cells."""
        return np.where(self.perturbations.is_control, 0 if self.groups is None else self.groups.codes, -1)

    @functools.cached_property
    def index(self) -> pd.Index:
        """The conditions by perturbation and, with `groupby`, by group."""
        names = pd.Index([name_of(targets) for targets in self.conditions.targets], object, name="perturbation")
        if self.groups is None:
            return names
        return pd.MultiIndex.from_arrays(
            [names, self.groups.names[self.conditions.groups]], names=[names.name, "group"]
        )

    def listing(self, rows: np.ndarray) -> str:
        """Name the first few of these conditions."""
        return listing(key if self.groups is None else " in ".join(key) for key in self.index[rows])

    def any_cell(self, cells: np.ndarray) -> np.ndarray:
        """Mark the conditions that hold one of the masked cells."""
        return np.bincount(self.codes[cells] + 1, minlength=len(self.conditions) + 1)[1:] > 0


class Cells:
    """The sums of a screen's cells.

    Their rows are the conditions, then for each group the half of the controls that true shifts start from,
    then for each group all controls. The other half is left to predictions, so that noise in the controls
    cannot make the two sides agree.
    """

    def __init__(
        self, context: Context, design: Design, matrix: Matrix, logged: bool, replicates: Labels | None
    ) -> None:
        self.design, self.matrix, self.logged = design, matrix, logged
        self.half = len(design.conditions) + np.arange(design.n_groups)
        self.whole = self.half + design.n_groups
        controls = np.flatnonzero(design.control_groups >= 0)
        self.controls = context.sample(controls, len(controls), "halves of the controls")
        groups = design.control_groups[self.controls]
        order = np.lexsort((groups * 0 if replicates is None else replicates.codes[self.controls], groups))
        self.codes = design.codes.astype(np.int64)
        self.codes[self.controls[order]] = np.where(
            np.arange(len(order)) % 2, *(r[groups[order]] for r in (self.whole, self.half))
        )
        self.sums = self.summed(self.codes, np.arange(self.whole[-1] + 1))
        if self.sums.genes[:, :, 0].min() < 0:
            raise ValueError(f"{matrix.where} holds negative values. Pass raw counts.")
        self.rates, self.variances = self.sums.rates(), self.sums.variances()
        self.profiles, self.noise = on_log_scale(self.rates, self.variances)
        self.compared = np.ones(matrix.shape[1], bool)

    def compare_only(self, genes: np.ndarray) -> None:
        """Drop the noise of the genes outside this mask: it is in no error, so it must be taken off none."""
        self.compared = genes
        self.noise[:, ~genes] = 0

    def summed(self, codes: np.ndarray, rows: np.ndarray) -> GroupSums:
        """Sum the cells whose code is not negative, into these sorted `rows`, which end with all those of controls."""
        sums = group_sums(self.matrix, np.where(codes < 0, -1, rows.searchsorted(codes)), len(rows), logged=self.logged)
        n_groups = len(self.half)
        for table in (sums.cells, sums.genes):
            table[-n_groups:] += table[-2 * n_groups : -n_groups]
        return sums

    @property
    def other_half(self) -> np.ndarray:
        """The profile of each group's controls that true shifts do not use."""
        return np.log1p((self.sums[self.whole] - self.sums[self.half]).rates())

    def effect_p_values(self, rows: np.ndarray, scored: np.ndarray) -> np.ndarray:
        """Test each of these conditions for an effect on its scored genes."""
        p_values, groups, sizes = np.ones(len(rows)), self.design.conditions.groups, self.sums.sizes
        for group in np.unique(groups[rows]):
            inside, control = groups[rows] == group, self.half[group]
            members = np.append(np.flatnonzero(groups == group), self.whole[group])
            totals = self.sums.cells[members, 1].astype(np.float32)
            # The slope of log1p at the pooled profile, which does not depend on the labels.
            slopes = 1 / (1 + totals @ self.rates[members] / totals.sum())
            block = self.matrix.read(self.controls[self.design.control_groups[self.controls] == group][:_SAMPLE_CELLS])
            sample = dense(unlogged(block) if self.logged else block)
            shape = detection.NoiseShape.of(sample[sample.any(axis=1)], slopes)
            own, weights = rows[inside], slopes * scored[inside]
            p_values[inside] = detection.effect_p_values(
                squares((self.rates[own] - self.rates[control]) * weights),
                self.variances[own] * weights**2,
                sizes[own],
                self.variances[control] * weights**2,
                int(sizes[control]),
                shape,
            )
        return p_values

    def significant(self, rows: np.ndarray) -> np.ndarray:
        """Mark the genes that respond in each of these conditions."""
        controls, totals = self.half[self.design.conditions.groups[rows]], self.sums.cells[:, 1:2].astype(np.float32)
        # A gene with no count in a small group has no variance there, so neither side gets less than the other implies.
        own, other, ratio = self.variances[rows], self.variances[controls], totals[controls] / totals[rows]
        variances = np.maximum(own, other * ratio) + np.maximum(other, np.minimum(own / ratio, own))
        return detection.significant_genes(self.rates[rows] - self.rates[controls], variances)


@dataclass(frozen=True)
class Screen:
    """The true shift of every condition, the reason why any cannot be measured, and the cells if there are any."""

    design: Design
    true: np.ndarray
    obstacles: np.ndarray
    cells: Cells | None = None


def screen_of_cells(
    context: Context, design: Design, matrix: Matrix, values: Values, replicates: Labels | None
) -> Screen:
    """Measure the shifts from counts or log-normalised values."""
    found = scale_of(sample_of(matrix))
    if found == "signed" or (found == "log") != (values == "log"):
        raise ValueError(f"values={values!r}, but {matrix.where} holds {DESCRIPTIONS[found]}. {_REMEDIES[found]}")
    cells = Cells(context, design, matrix, values == "log", replicates)
    n, groups, sizes = len(design.conditions), design.conditions.groups, cells.sums.sizes
    obstacles = np.full(n, "", object)
    obstacles[sizes[:n] < FEWEST_CELLS] = f"fewer than {FEWEST_CELLS} cells"
    lacking = (sizes[cells.whole] < FEWEST_CELLS) | (sizes[cells.half] < 2)
    obstacles[lacking[groups]] = f"fewer than {FEWEST_CELLS} control cells"
    if lacking[groups].all():
        within = "" if design.groups is None else " in a group with perturbed cells"
        raise ValueError(
            f"There are too few control cells: shifts need {FEWEST_CELLS}{within}, and the most is "
            f"{sizes[cells.whole][groups].max()}. Check control=, or pass values='shifts' if each row is a shift."
        )
    return Screen(design, cells.profiles[:n] - cells.profiles[cells.half[groups]], obstacles, cells)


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


def on_log_scale(rates: np.ndarray, variances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Turn rates into profiles, and their variances with them by the delta method.

    The slope is taken half a count below the rate, a count being variance / rate. At the rate itself it would
    miss a tenth to a half of the noise where most genes have few counts.
    """
    half_count = np.minimum(variances / np.maximum(rates, 1e-12), rates) / 2
    return np.log1p(rates), variances / (1 + rates - half_count) ** 2


def sample_of(matrix: Matrix) -> Any:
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
