"""The measured shift of each condition, its sampling noise, and tests for an effect."""

import functools
from dataclasses import dataclass

import numpy as np
from scipy.stats import false_discovery_control

from vae_eval.data.storage.matrix import Matrix, dense
from vae_eval.evaluate.setup.conditions import Design
from vae_eval.evaluate.setup.setup import Setup
from vae_eval.evaluate.setup.streams import Stream
from vae_eval.metrics.perturbation import detection
from vae_eval.metrics.perturbation.blockwise import by_rows, column_totals, each_block, table_of
from vae_eval.metrics.perturbation.pseudobulks import Cells, Pseudobulks
from vae_eval.metrics.perturbation.shifts import squares

FEWEST_CELLS = 10

_SAMPLE_CELLS = 200


@dataclass(frozen=True)
class CellOrder:
    """The `rows` of some cells, group by group and within a group at random, and each one's `rank` in its group."""

    rows: np.ndarray
    codes: np.ndarray
    ranks: np.ndarray

    @classmethod
    def of(cls, shuffled: np.ndarray, codes: np.ndarray) -> CellOrder:
        """Group rows that are in a random order by their `codes`, which cover all cells. Negative ones are dropped."""
        rows = shuffled[codes[shuffled] >= 0]
        rows = rows[np.argsort(codes[rows].astype(np.min_scalar_type(codes.max(initial=0))), kind="stable")]
        sizes = np.bincount(codes[rows])
        return cls(rows, codes[rows], np.arange(len(rows)) - np.repeat(sizes.cumsum() - sizes, sizes))

    def of_group(self, code: int) -> np.ndarray:
        """Return the rows of one group."""
        return self.rows[slice(*np.searchsorted(self.codes, [code, code + 1]))]


@dataclass(frozen=True)
class Screen:
    """The true shift of every condition, and the reason why any cannot be measured.

    With cells, `bulks` has a row for each condition and then for each group's controls, as `Design.bulk_codes`.
    """

    design: Design
    true: np.ndarray
    skip_reasons: np.ndarray
    bulks: Pseudobulks | None = None
    order: CellOrder | None = None

    @functools.cached_property
    def scored(self) -> np.ndarray:
        """Each condition's mask of the genes that count: all but its targets."""
        return self.design.conditions.scored(len(self.design.genes))

    @functools.cached_property
    def control_profiles(self) -> np.ndarray:
        """The profile of each group's controls."""
        assert self.bulks is not None
        return self.bulks.profiles(slice(len(self.true), None))

    @functools.cached_property
    def control_noise(self) -> np.ndarray:
        """The sampling variance of the controls' profiles, by group and gene."""
        if self.bulks is None:
            return np.zeros((self.design.n_groups, self.true.shape[1]), np.float32)
        return self.bulks.noise(slice(len(self.true), None))

    def gene_noise(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return, for the scored genes, the sampling variances of these conditions' profiles and of their controls."""
        controls = self.control_noise[self.design.conditions.groups[rows]] * self.scored[rows]
        return np.zeros_like(controls) if self.bulks is None else self.bulks.noise(rows) * self.scored[rows], controls

    @functools.cached_property
    def noise(self) -> np.ndarray:
        """The two parts of `gene_noise` summed over genes, 2 × conditions."""
        rows = np.arange(len(self.true))
        return by_rows(
            lambda some: np.column_stack([part.sum(axis=1, dtype=np.float64) for part in self.gene_noise(rows[some])]),
            *self.true.shape,
        ).T

    def noise_shares(self, rows: np.ndarray) -> np.ndarray:
        """Return each gene's share of the noise in these shifts. Other noise is taken to be spread in the same way."""
        return np.add(*self.gene_noise(rows)) / np.maximum(self.noise[:, rows].sum(axis=0), 1e-30)[:, None].astype("f4")


@dataclass(frozen=True)
class Effects:
    """By condition: the adjusted p-value of an effect, the significant genes, and the noise's degrees of freedom."""

    q_values: np.ndarray
    significant: np.ndarray
    freedom: np.ndarray


def screen_of_cells(setup: Setup, design: Design, cells: Cells) -> Screen:
    """Measure the shifts from counts or log-normalised values."""
    n = len(design.conditions)
    order = CellOrder.of(setup.shuffled(np.arange(setup.data.n_obs), Stream.SCREEN_CELLS), design.bulk_codes)
    cells.matrix.prefetch(order.rows[(order.codes >= n) & (order.ranks < _SAMPLE_CELLS)])
    bulks = Pseudobulks(cells, design.bulk_codes, n + design.n_groups)
    n_controls = bulks.sizes[design.control_rows]
    if (n_controls < FEWEST_CELLS).all():
        within = "" if design.groups is None else " in a group with perturbed cells"
        raise ValueError(
            f"There are too few control cells: shifts need {FEWEST_CELLS}{within}, and the most is "
            f"{n_controls.max()}. Check control=, or pass values='shifts' if each row is a shift."
        )
    skip_reasons = np.full(n, "", object)
    skip_reasons[bulks.sizes[:n] < FEWEST_CELLS] = f"fewer than {FEWEST_CELLS} cells"
    skip_reasons[n_controls < FEWEST_CELLS] = f"fewer than {FEWEST_CELLS} control cells"
    controls = bulks.profiles(slice(n, None))
    true = table_of(lambda rows: bulks.profiles(rows) - controls[design.conditions.groups[rows]], n, cells.n_genes)
    return Screen(design, true, skip_reasons, bulks, order)


def screen_of_shifts(design: Design, matrix: Matrix) -> Screen:
    """Take each row as one condition's shift. The rows of a target's guides are averaged."""
    rows = np.flatnonzero(design.codes >= 0)
    sizes = np.bincount(design.codes[rows])
    labels = design.perturbations.labels.codes[rows] * design.perturbations.by_guide
    distinct = np.unique(np.column_stack([design.codes[rows], labels]), axis=0)[:, 0]
    if len(repeated := np.flatnonzero(sizes > np.bincount(distinct))):
        raise ValueError(
            "values='shifts' needs one row for each perturbation, but there are several for "
            f"{design.listing(repeated)}, perhaps under different spellings. Merge them or, if the rows are cells, "
            "leave values out."
        )
    true = dense(matrix.read(rows[np.argsort(design.codes[rows], kind="stable")]))
    if sizes.max() > 1:
        true = np.add.reduceat(true, sizes.cumsum() - sizes) / sizes[:, None].astype(np.float32)
    broken = np.flatnonzero(~np.isfinite(true).all(axis=1))
    if len(broken):
        raise ValueError(
            f"{matrix.where} has NaN or infinite shifts for {design.listing(broken)}. Drop those rows or genes."
        )
    return Screen(design, true, np.full(len(true), "", object))


def find_effects(screen: Screen) -> Effects:
    """Test each condition for a response in all its genes together, and for a strong one in any single gene."""
    assert screen.bulks is not None
    groups = screen.design.conditions.groups
    measured = screen.skip_reasons == ""
    q_values, freedom = np.full(len(measured), np.nan), np.ones(len(measured))
    significant = np.zeros(screen.true.shape, bool)
    for group in np.unique(groups[measured]):
        rows = np.flatnonzero(measured & (groups == group))
        q_values[rows], freedom[rows] = _test_group(screen, screen.bulks, rows, significant)
    q_values[measured] = false_discovery_control(q_values[measured])
    return Effects(q_values, significant, freedom)


def gene_statistics(bulks: Pseudobulks, rows: np.ndarray, controls: np.ndarray) -> np.ndarray:
    """Return the absolute t statistic of each gene, for these pseudobulks against their controls."""
    # A gene with no count in a small group has no variance there, so neither side gets less than the other implies.
    treated, control = bulks.variances[rows], bulks.variances[controls]
    ratio = (bulks.depths[controls] / bulks.depths[rows])[:, None]
    variances = np.maximum(treated, control * ratio) + np.maximum(control, np.minimum(treated / ratio, treated))
    return np.abs(bulks.means[rows] - bulks.means[controls]) / np.sqrt(np.maximum(variances, 1e-20))


def gene_responses(bulks: Pseudobulks, rows: np.ndarray, controls: np.ndarray, scored: np.ndarray) -> np.ndarray:
    """Return the squared shift, net of noise, of each `scored` gene that responds significantly, and else zero."""
    sizes = (bulks.profiles(rows) - bulks.profiles(controls)) ** 2 - bulks.noise(rows) - bulks.noise(controls)
    return np.maximum(sizes, 0) * scored * detection.significant_genes(gene_statistics(bulks, rows, controls) * scored)


def _test_group(
    screen: Screen, bulks: Pseudobulks, rows: np.ndarray, significant: np.ndarray
) -> tuple[np.ndarray, float]:
    """Test conditions of one group, marking their `significant` genes. Also return the noise's degrees of freedom."""
    control = screen.design.control_rows[rows[:1]]
    slopes = np.ones(screen.true.shape[1], np.float32)
    if not bulks.scaling.mean_of_logs:  # the slope of log1p at the pooled rate, which does not depend on the labels
        members = np.append(rows, control)
        shares = (bulks.depths[members] / bulks.depths[members].sum())[:, None]
        slopes /= 1 + column_totals(lambda some: bulks.means[members[some]] * shares[some], len(members), len(slopes))
    moments = detection.NoiseMoments.of(_residuals(screen, bulks, control[0]) * slopes)

    def test(some: slice) -> np.ndarray:
        tested = rows[some]
        weights = slopes * screen.scored[tested]
        distances = squares((bulks.means[tested] - bulks.means[control]) * weights)
        treated, untreated = (bulks.variances[side] * weights**2 for side in (tested, control))
        sizes, n_controls = bulks.sizes[tested], int(bulks.sizes[control[0]])
        overall = detection.effect_p_values(distances, treated, sizes, untreated, n_controls, moments)
        statistics = gene_statistics(bulks, tested, control) * screen.scored[tested]
        significant[tested] = detection.significant_genes(statistics)
        strongest = detection.strongest_gene_p_values(statistics, np.minimum(sizes, n_controls))
        return np.minimum(2 * np.minimum(overall, strongest), 1)

    return np.concatenate(each_block(test, len(rows), len(slopes))), 1 / moments.second


def _residuals(screen: Screen, bulks: Pseudobulks, control: int) -> np.ndarray:
    """Return a sample of a group's control cells, less what their mean and their depth explain."""
    assert screen.order is not None
    cells = bulks.cells
    sample = dense(cells.scaling.summand(cells.matrix.read(screen.order.of_group(control)[:_SAMPLE_CELLS])))
    sample = sample[sample.any(axis=1)]
    depths = np.ones(len(sample), np.float32) if cells.scaling.mean_of_logs else sample.sum(axis=1)
    sample = sample[:, cells.columns]
    return (sample - depths[:, None] * (sample.sum(axis=0) / depths.sum())) / depths.mean()
