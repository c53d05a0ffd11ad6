"""Divide each group into cells that the model decodes and cells that check it, and sum their counts."""

from dataclasses import dataclass

import numpy as np

from vae_eval.data.storage.matrix import Matrix
from vae_eval.evaluate.setup.setup import Setup
from vae_eval.evaluate.setup.streams import Stream
from vae_eval.kernels.group_sums import PROFILE_TOTAL, GroupSums
from vae_eval.metrics.differential.fold_changes import BLOCKS, Pseudobulks
from vae_eval.metrics.integration.cells import members_of

FEWEST_CELLS = 2 * BLOCKS


@dataclass(frozen=True)
class Division:
    """By group, the rows that check the model and those that it is given, each in random order.

    Attributes
    ----------
    held_out
        Whether all of a group's `checking` cells are held out.
    sizes
        How many cells of the whole data each group stands for.
    """

    checking: list[np.ndarray]
    given: list[np.ndarray]
    held_out: np.ndarray
    sizes: np.ndarray


@dataclass(frozen=True)
class Counted:
    """The sums of a `Division`'s cells. `variances` is the sampling variance of the checking cells' levels."""

    checking: Pseudobulks
    given: Pseudobulks
    variances: np.ndarray

    @property
    def values(self) -> np.ndarray:
        """The sums over all cells, groups × genes."""
        return self.checking.totals[0] + self.given.totals[0]


def divide(setup: Setup, places: np.ndarray) -> Division:
    """Set aside up to half of each group to check the model: its held-out cells, if it has enough of them."""
    n_groups, sample, test = places.max() + 1, setup.cell_sample, setup.holdout.test
    sizes = np.bincount(places[setup.cells] + 1, sample.weights, n_groups + 1)[1:]
    rows = setup.shuffled(setup.cells[places[setup.cells] >= 0], Stream.DIFFERENTIAL_CELLS)
    members = [rows[some] for some in members_of(places[rows], n_groups)]
    cap = _equal_cap(np.array([len(cells) for cells in members]), setup.preset.counted_cells)
    checking, given = [], []
    for cells in members:
        cells = cells[np.argsort(~test[cells], kind="stable")]
        n_held_out, half = int(test[cells].sum()), min(len(cells), cap) // 2
        n_checking = min(n_held_out, half) if n_held_out >= BLOCKS else half
        checking.append(cells[:n_checking])
        given.append(setup.shuffled(cells[n_checking:], Stream.DIFFERENTIAL_CELLS)[: cap - n_checking])
    if (n_read := sum(map(len, checking + given))) < len(rows):
        setup.sizes["cells counted for fold changes"] = n_read
    return Division(checking, given, np.array([test[cells].all() for cells in checking]), sizes)


def count(matrix: Matrix, division: Division, *, logged: bool) -> Counted:
    """Sum the cells' values by group and block, in one pass."""
    n_groups, n_genes = len(division.sizes), matrix.shape[1]
    rows = np.concatenate(division.checking + division.given)
    codes = np.concatenate(
        [
            (side * BLOCKS + np.arange(len(cells)) % BLOCKS) * n_groups + group
            for side, members in enumerate((division.checking, division.given))
            for group, cells in enumerate(members)
        ]
    )
    order = np.argsort(rows)
    sums, noise = GroupSums.zeros(2 * BLOCKS * n_groups, n_genes, noise=False), GroupSums.zeros(n_groups, n_genes)
    for span, block in matrix.blocks(rows[order]):
        some = codes[order[span]]
        sums.add(block, some)
        noise.add(block, np.where(some < BLOCKS * n_groups, some % n_groups, -1))
    exposures = np.bincount(codes, minlength=len(sums.cells)) if logged else sums.cells[:, 1]
    checking, given = map(
        Pseudobulks,
        sums.genes.reshape(2, BLOCKS, n_groups, n_genes),
        exposures.reshape(2, BLOCKS, n_groups),
        strict=True,
    )
    return Counted(checking, given, noise.means()[1] if logged else noise.variances() / PROFILE_TOTAL**2)


def _equal_cap(sizes: np.ndarray, budget: int) -> int:
    """Find the most cells that a group may give, if all together are to give `budget`."""
    ordered = np.sort(sizes)
    left = (budget - np.cumsum(ordered) + ordered) // np.arange(len(sizes), 0, -1)
    return max(FEWEST_CELLS, int(left[ordered > left][0] if (ordered > left).any() else ordered[-1]))
