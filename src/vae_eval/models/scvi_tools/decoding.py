"""Parts of decoding that several families share. Nothing here imports scvi-tools."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from vae_eval.kernels.threads import spans
from vae_eval.models.likelihood import ALL, Features, Kind
from vae_eval.models.runtime.tensors import array

_TILE_VALUES = 2**20
_LEAST_LOG = -100.0  # where torch's binary cross-entropy, which the models are trained with, cuts off


def decoder_inputs(z: Tensor, tensors: Mapping[str, Tensor]) -> tuple[Tensor, list[Tensor]]:
    """Return a decoder's inputs: z with the continuous covariates, and the categorical ones."""
    continuous, categorical = tensors.get("extra_continuous_covs"), tensors.get("extra_categorical_covs")
    codes = [tensors["batch"], *(() if categorical is None else categorical.split(1, dim=1))]
    return z if continuous is None else torch.cat([z, continuous], dim=1), codes


class Fixed(Distribution):
    """A value that passes from encoder to decoder as it is, adding nothing to the KL or the importance weights."""

    def __init__(self, value: Tensor) -> None:
        super().__init__(value.shape, validate_args=False)
        self._value = value

    @property
    def mean(self) -> Tensor:
        """The value."""
        return self._value

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Repeat the value."""
        return self._value.expand(*sample_shape, *self._value.shape)

    def log_prob(self, value: Tensor) -> Tensor:
        """Return zeros."""
        return torch.zeros_like(value)


@dataclass(frozen=True)
class Regions:
    """Bernoulli accessibility, with probability sigmoid(head(hidden)) × cell's depth × sigmoid(region's factor)."""

    hidden: Tensor
    head: torch.nn.Linear
    depth: Tensor
    region_factors: Tensor | None
    kind: Kind = "binary"

    @functools.cached_property
    def mean(self) -> Tensor:
        """The probabilities."""
        return self._probabilities(slice(None))

    def log_prob(self, values: Tensor) -> Tensor:
        """Score cells × regions a few cells at a time, and return cells × samples."""
        n_samples = len(self.hidden) // len(values)
        n_regions = values.shape[1]
        parts = []
        for cells in spans(len(values), max(1, _TILE_VALUES // (n_samples * n_regions))):
            probability = self._probabilities(slice(cells.start * n_samples, cells.stop * n_samples))
            probability = probability.view(-1, n_samples, n_regions)
            cell, region = values[cells].nonzero(as_tuple=True)
            when_open = probability[cell, :, region]
            # Few regions are open, so score all as closed and then overwrite the open ones.
            probability.neg_().add_(1)[cell, :, region] = when_open
            parts.append(probability.log_().clamp_(min=_LEAST_LOG).sum(dim=2))
        return torch.cat(parts).cpu().double()

    def sample(self, rng: np.random.Generator, features: Features = ALL) -> np.ndarray:
        """Draw zeros and ones."""
        probability = array(self.mean)[:, features]
        return (rng.random(probability.shape, np.float32) < probability).astype(np.float32)

    def _probabilities(self, rows: slice) -> Tensor:
        factors = 1 if self.region_factors is None else self.region_factors.sigmoid()
        return self.head(self.hidden[rows]).sigmoid_().mul_(factors).mul_(self.depth[rows])
