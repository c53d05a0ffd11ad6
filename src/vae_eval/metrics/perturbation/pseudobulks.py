"""The mean profile of each group of cells, and its sampling variance, on the scale of counts or of log values."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from vae_eval.data.scale import log_normalise
from vae_eval.data.storage.matrix import Block, Matrix
from vae_eval.kernels.group_sums import PROFILE_TOTAL, GroupSums
from vae_eval.metrics.perturbation.blockwise import by_rows
from vae_eval.metrics.perturbation.summing import sum_groups, unlogged


@dataclass(frozen=True)
class Scaling:
    """How stored values become those that are averaged, and their averages profiles.

    Attributes
    ----------
    stored_log, base
        Whether the matrix holds log1p of normalised counts, and to which base.
    mean_of_logs
        Whether a profile is the mean of natural logarithms, or else log1p of the summed counts scaled to 10,000.
    target_sum
        The total that counts are scaled to, where their logarithms are averaged.
    """

    stored_log: bool = False
    mean_of_logs: bool = False
    base: float = math.e
    target_sum: float = PROFILE_TOTAL

    @property
    def transform(self) -> Callable[[Block], Block] | None:
        """What to do to a block of cells before summing, if anything."""
        return None if self.stored_log == self.mean_of_logs and self.base == math.e else self.summand

    def summand(self, block: Block) -> Block:
        """Return cells as they are summed: counts, or natural logarithms."""
        if not self.stored_log:
            return log_normalise(block, self.target_sum) if self.mean_of_logs else block
        natural = block if self.base == math.e else block * np.float32(math.log(self.base))
        return natural if self.mean_of_logs else unlogged(natural)

    def log_cells(self, block: Block) -> Block:
        """Return cells as natural logarithms of normalised counts."""
        return self.summand(block) if self.mean_of_logs else log_normalise(self.summand(block), PROFILE_TOTAL)

    def moments(self, sums: GroupSums) -> tuple[np.ndarray, np.ndarray]:
        """Return each group's means and their sampling variances, before any logarithm."""
        return sums.means() if self.mean_of_logs else (sums.rates(), sums.variances())

    def profiles(self, means: np.ndarray) -> np.ndarray:
        """Turn means into profiles, as a new array."""
        return means.copy() if self.mean_of_logs else np.log1p(means)

    def noise(self, means: np.ndarray, variances: np.ndarray) -> np.ndarray:
        """Return the sampling variances of profiles; for counts, by the delta method.

        The slope is taken half a count below the rate, a count being variance / rate. At the rate itself it would
        miss a tenth to a half of the noise where most genes have few counts.
        """
        if self.mean_of_logs:
            return variances
        half_count = np.minimum(variances / np.maximum(means, 1e-12), means) / 2
        return variances / (1 + means - half_count) ** 2


@dataclass(frozen=True)
class Cells:
    """A matrix of cells with its scaling. They are normalised over all its genes, and scored on `columns`."""

    matrix: Matrix
    scaling: Scaling
    columns: np.ndarray | slice

    @functools.cached_property
    def n_genes(self) -> int:
        """The number of scored genes."""
        return len(self.matrix.features[self.columns])

    def sum_groups(self, codes: np.ndarray, n: int, use: Callable[[slice, GroupSums], None], together: int = 1) -> None:
        """Hand the sums of runs of groups to `use`, as `summing.sum_groups` does."""

        def narrowed(span: slice, sums: GroupSums) -> None:
            use(span, GroupSums(sums.cells, np.ascontiguousarray(sums.genes[:, self.columns])))

        sum_groups(self.matrix, codes, n, narrowed, transform=self.scaling.transform, together=together)

    def read_log(self, rows: np.ndarray) -> Block:
        """Read cells as log-normalised values."""
        block = self.scaling.log_cells(self.matrix.read(rows))
        return block if isinstance(self.columns, slice) else block[:, self.columns]


class Pseudobulks:
    """Groups × genes of `means` and their sampling `variances`. Profiles are derived when needed, to save memory.

    `codes` has each cell's group, or -1. `depths` is what the variance of a mean is inversely proportional to: the
    number of cells for log values, and the total count otherwise.
    """

    def __init__(self, cells: Cells, codes: np.ndarray, n_groups: int) -> None:
        self.cells = cells
        self.codes = codes
        self.scaling = cells.scaling
        self.sizes = np.empty(n_groups, np.int64)
        self.depths = np.empty(n_groups, np.float32)
        self.means, self.variances = (np.empty((n_groups, cells.n_genes), np.float32) for _ in range(2))
        cells.sum_groups(codes, n_groups, self._keep)

    def _keep(self, span: slice, sums: GroupSums) -> None:
        if not self.scaling.mean_of_logs and sums.genes[:, :, 0].min() < 0:
            raise ValueError(f"{self.cells.matrix.where} holds negative values. Pass raw counts.")
        self.sizes[span] = sums.sizes
        self.depths[span] = np.maximum(sums.cells[:, 0 if self.scaling.mean_of_logs else 1], 1e-9)
        self.means[span], self.variances[span] = self.scaling.moments(sums)

    def profiles(self, rows: np.ndarray | slice) -> np.ndarray:
        """Return the profiles of these groups."""
        return self.scaling.profiles(self.means[rows])

    def noise(self, rows: np.ndarray | slice) -> np.ndarray:
        """Return the sampling variances of these profiles, by gene."""
        return self.scaling.noise(self.means[rows], self.variances[rows])

    @functools.cached_property
    def total_noise(self) -> np.ndarray:
        """The sampling variance of each profile, summed over genes."""
        return by_rows(lambda rows: self.noise(rows).sum(axis=1), *self.means.shape).astype(np.float64)
