"""What a decoder returns: any torch distribution, or counts that are scored by a fused kernel."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np
import torch
from torch import Tensor, distributions
from torch.distributions import Distribution

from vae_eval.kernels import counts as kernel
from vae_eval.kernels import threads
from vae_eval.kernels.products import GROUP
from vae_eval.models.runtime import on_device
from vae_eval.models.runtime.logits import HiddenLayer, Logits, SampleRows
from vae_eval.models.runtime.tensors import array

Kind = Literal["counts", "binary", "continuous"]
Features = np.ndarray | slice

ALL = slice(None)
_TILE_VALUES = 2**18
_FEWEST_TILE_ROWS = 100
_DEVICE_TILE_VALUES = 2**23


class Likelihood(Protocol):
    """p(x | z) over rows × features. A cell's latent samples are consecutive rows."""

    @property
    def kind(self) -> Kind:
        """The kind of values that it describes."""

    @property
    def mean(self) -> Tensor:
        """The expected values, zero inflation included."""

    def log_prob(self, values: Tensor) -> Tensor:
        """Score cells × features, and return cells × samples in float64 on the CPU, summed over features."""

    def sample(self, rng: np.random.Generator, features: Features = ALL) -> np.ndarray:
        """Draw one float32 value per row and chosen feature."""


@dataclass(frozen=True)
class General:
    """Any torch distribution, scored by its `log_prob`."""

    distribution: Distribution

    @property
    def kind(self) -> Kind:
        """The kind of values that it describes."""
        support = getattr(self.distribution.support, "base_constraint", self.distribution.support)
        if support is distributions.constraints.boolean:
            return "binary"
        return "counts" if getattr(support, "is_discrete", False) else "continuous"

    @property
    def mean(self) -> Tensor:
        """The expected values."""
        return self.distribution.mean

    @property
    def variance(self) -> Tensor:
        """The variances, if the distribution defines them."""
        return self.distribution.variance

    def log_prob(self, values: Tensor) -> Tensor:
        """Score cells × features, and return cells × samples."""
        n_rows = (self.distribution.batch_shape or self.mean.shape)[0]  # scvi-tools leaves some shapes empty
        values = (values > 0).to(values.dtype) if self.kind == "binary" else values
        terms = self.distribution.log_prob(values.repeat_interleave(n_rows // len(values), dim=0))
        return terms.reshape(n_rows, -1).sum(dim=1).cpu().double().view(len(values), -1)

    def sample(self, rng: np.random.Generator, features: Features = ALL) -> np.ndarray:
        """Draw from torch's generator, which the caller has seeded."""
        return array(self.distribution.sample())[:, features]


@dataclass(frozen=True)
class Counts:
    """Poisson, negative binomial or zero-inflated counts. They are scored on their device, and drawn on the CPU.

    Attributes
    ----------
    inputs, head
        The logits are `head(inputs)`, computed a tile at a time, or `inputs` itself without a head.
    library
        With it (rows × 1) the mean is `library` × softmax(logits); without it, exp(logits).
    theta, theta_rows
        Inverse dispersions: one per gene, or a table with the row to use for each row. `None` is Poisson.
    zero_inputs, zero_head
        The zero-inflation logits, computed in the same way.
    hidden_layer
        What both heads read, if it is the decoder's only one. Knowing it saves work with many samples of a cell.
    """

    inputs: Tensor
    head: torch.nn.Linear | None = None
    library: Tensor | None = None
    theta: Tensor | None = None
    theta_rows: Tensor | None = None
    zero_inputs: Tensor | None = None
    zero_head: torch.nn.Linear | None = None
    hidden_layer: HiddenLayer | None = None
    kind: Kind = "counts"

    @property
    def mean(self) -> Tensor:
        """The expected counts, zero inflation included."""
        return self._rate if self._zero_share is None else self._rate * (1 - self._zero_share)

    @property
    def variance(self) -> Tensor:
        """The variances, zero inflation included."""
        spread = 0 if self.theta is None else 1 / torch.atleast_2d(self.theta)
        if isinstance(spread, Tensor) and self.theta_rows is not None:
            spread = spread[self.theta_rows.long().ravel()]
        return self.mean * (1 + self._rate * (spread if self._zero_share is None else spread + self._zero_share))

    def log_prob(self, values: Tensor) -> Tensor:
        """Score cells × features, and return cells × samples."""
        if self.inputs.device.type != "cpu":
            return self.log_prob_in_torch(values)
        return torch.from_numpy(self.by_kernel(kernel.log_likelihood, values)).view(len(values), -1)

    def by_kernel(self, score_tile: Callable[..., np.ndarray], values: Tensor) -> np.ndarray:
        """Run a kernel of `kernels.counts` on the CPU, a tile at a time, and return its output for each row."""
        counts = array(values)
        theta, theta_rows = self._dispersions
        n_samples = len(self.inputs) // len(counts)
        library = np.empty(0, np.float32) if self.library is None else array(self.library).ravel()
        layer = self.hidden_layer
        rows = SampleRows(layer, n_samples) if layer is not None and SampleRows.pay(layer, n_samples) else None
        logits, zero_logits = Logits(self.inputs, self.head, rows), Logits(self.zero_inputs, self.zero_head, rows)
        tile_rows = max(_FEWEST_TILE_ROWS, _TILE_VALUES // counts.shape[1] // GROUP * GROUP)

        def score(cells: slice) -> np.ndarray:
            start, stop = cells.start * n_samples, cells.stop * n_samples
            # Whole cells where they fit a tile, else parts of one cell's samples.
            tiles = [slice(first, min(first + tile_rows, stop)) for first in range(start, stop, tile_rows)]
            parameters = ((logits[t], library[t], theta, theta_rows[t], zero_logits[t]) for t in tiles)
            return np.concatenate([score_tile(counts[cells], *tile) for tile in parameters])

        return np.concatenate(threads.run(score, threads.spans(len(counts), max(1, tile_rows // n_samples))))

    def log_prob_in_torch(self, values: Tensor) -> Tensor:
        """Score as `log_prob` does, by torch operations."""
        n_cells, n_genes = values.shape
        n_samples = len(self.inputs) // len(values)
        tile_rows = max(1, _DEVICE_TILE_VALUES // n_genes)

        def score(cells: slice, samples: slice) -> Tensor:
            def tile(by_row: Tensor) -> Tensor:
                return by_row.reshape(n_cells, n_samples, -1)[cells, samples]

            def project(inputs: Tensor | None, head: torch.nn.Linear | None) -> Any:
                return None if inputs is None else (tile(inputs) if head is None else head(tile(inputs))).float()

            theta = None if self.theta is None else torch.atleast_2d(self.theta).float()
            if theta is not None and self.theta_rows is not None:  # a covariate, which a cell's samples share
                theta = theta[tile(self.theta_rows)[:, :1, 0].long()]
            elif theta is not None:
                theta = theta[None] if len(theta) == 1 else tile(theta)
            logits, zero_logits = project(self.inputs, self.head), project(self.zero_inputs, self.zero_head)
            counts = values[cells, None].float()
            return on_device.log_likelihood(counts, logits, project(self.library, None), theta, zero_logits)

        return torch.cat(
            [
                torch.cat([score(cells, samples) for samples in threads.spans(n_samples, tile_rows)], dim=1)
                for cells in threads.spans(n_cells, max(1, tile_rows // n_samples))
            ]
        )

    def sample(self, rng: np.random.Generator, features: Features = ALL) -> np.ndarray:
        """Draw counts."""
        rate = np.ascontiguousarray(array(self._rate)[:, features])
        theta, theta_rows = self._dispersions
        theta = np.ascontiguousarray(theta[:, features]) if len(theta) else theta
        share = None if self._zero_share is None else array(self._zero_share)[:, features]
        uniforms = rng.random(rate.shape, np.float32)
        counts = np.empty_like(rate)

        def sample_tile(tile: slice) -> np.ndarray:
            if share is not None:  # the lowest draws become the inflated zeros, and the rest are rescaled
                uniforms[tile] = (uniforms[tile] - share[tile]) / np.maximum(1 - share[tile], np.float32(1e-30))
            counts[tile] = kernel.quantiles(uniforms[tile], rate[tile], theta, theta_rows[tile])
            too_large = np.flatnonzero((rate[tile] > kernel.LARGEST_WALKED_MEAN) & (rate[tile] < 1e12))
            return too_large + tile.start * rate.shape[1]

        tiles = threads.spans(len(rate), max(1, _TILE_VALUES // 4 // rate.shape[1]))
        rows, genes = np.divmod(np.concatenate(threads.run(sample_tile, tiles)), rate.shape[1])
        large = rate[rows, genes].astype(np.float64)
        if len(theta):
            shape = theta[theta_rows[rows], genes]
            large = rng.gamma(shape, large / shape)
        counts[rows, genes] = rng.poisson(large) * (uniforms[rows, genes] >= 0)
        return counts

    @functools.cached_property
    def _rate(self) -> Tensor:
        logits = self.inputs if self.head is None else self.head(self.inputs)
        return logits.exp() if self.library is None else logits.softmax(dim=1).mul_(self.library)

    @functools.cached_property
    def _zero_share(self) -> Tensor | None:
        if self.zero_inputs is None:
            return None
        return (self.zero_inputs if self.zero_head is None else self.zero_head(self.zero_inputs)).sigmoid()

    @functools.cached_property
    def _dispersions(self) -> tuple[np.ndarray, np.ndarray]:
        table = np.empty((0, 0), np.float32) if self.theta is None else np.atleast_2d(array(self.theta))
        if self.theta_rows is not None:
            return table, self.theta_rows.cpu().numpy().astype(np.int64).ravel()
        return table, np.arange(len(self.inputs)) if len(table) > 1 else np.zeros(len(self.inputs), np.int64)


def likelihood_of(distribution: Distribution) -> Likelihood:
    """Turn a decoder's distribution into what :meth:`Adapter.decode` returns.

    Parameters
    ----------
    distribution
        Any torch distribution over rows × features. The count families of torch and scvi-tools get a fast kernel.

    Returns
    -------
    The likelihood, with its `kind` of values, its `mean`, `log_prob(values)` and `sample(rng)`.

    Examples
    --------
    >>> import torch
    >>> ve.models.likelihood_of(torch.distributions.Poisson(torch.ones(2, 3))).kind
    'counts'
    """
    base: Any = distribution.base_dist if type(distribution) is distributions.Independent else distribution
    family = type(base).__name__ if type(base).__module__.startswith(("torch.", "scvi.")) else None
    if family == "Poisson":
        return Counts(_log(base.rate))
    if type(base) is distributions.NegativeBinomial:
        return Counts(base.logits + _log(_unbroadcast(base.total_count)), theta=_unbroadcast(base.total_count))
    if family in ("NegativeBinomial", "ZeroInflatedNegativeBinomial", "LogNegativeBinomial"):
        return Counts(_log(base.mu), theta=_unbroadcast(base.theta), zero_inputs=getattr(base, "zi_logits", None))
    return General(base)


def _log(positive: Tensor) -> Tensor:
    return positive.clamp(min=1e-30).log_()


def _unbroadcast(parameter: Tensor) -> Tensor:
    """Undo broadcasting over rows, so that per-gene terms are computed once."""
    return parameter[0] if parameter.ndim == 2 and parameter.stride(0) == 0 else parameter
