"""Surface proteins as totalVI and MultiVI decode them: a mixture of background and foreground counts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scvi.distributions import NegativeBinomialMixture
from torch import Tensor

from vae_eval.models.likelihood import ALL, Features, Kind
from vae_eval.models.runtime.tensors import array


def with_skip(layers: torch.nn.Module, z: Tensor, codes: Sequence[Tensor]) -> Tensor:
    """Run hidden layers, and append their input as a skip connection."""
    return torch.cat([layers(z, *codes), z], dim=1)


def in_panel(masks: Mapping[str, Any] | None, panels: Tensor, n_panels: int) -> Tensor | None:
    """Mark the proteins that each row's panel holds, given scvi-tools' masks by panel, if the panels differ."""
    if not masks:
        return None
    everything = np.ones_like(next(iter(masks.values())))
    # Sparse proteins leave each mask as a matrix of one row.
    table = np.array([np.ravel(masks.get(str(panel), everything)) for panel in range(n_panels)], bool)
    return torch.from_numpy(table).to(panels.device)[panels.ravel().long()]


@dataclass(frozen=True)
class Proteins:
    """The likelihood of protein counts. Those not `measured` (rows × proteins) are zero, and are not scored."""

    mixture: Any
    measured: Tensor | None = None
    kind: Kind = "counts"

    @classmethod
    def of(
        cls, module: Any, background: Tensor, scale: Tensor, logits: Tensor, batch: Tensor, measured: Tensor | None
    ) -> Proteins:
        """Build it from the background mean, the foreground's scale over it, and the background's mixing logits."""
        theta = module.py_r.exp()
        if theta.ndim == 2:  # neither model is set up with labels, so "protein-label" has one column
            theta = theta.T[batch.ravel() if module.protein_dispersion == "protein-batch" else 0]
        return cls(NegativeBinomialMixture(background, background * (1 + scale), theta, logits), measured)

    @property
    def mean(self) -> Tensor:
        """The expected counts."""
        return self._masked(self.mixture.mean)

    @property
    def variance(self) -> Tensor:
        """The variances: within background and foreground, and between them."""
        mixture = self.mixture
        share, low, high = mixture.mixture_logits.sigmoid(), mixture.mu1, mixture.mu2
        within = mixture.mean + (share * low**2 + (1 - share) * high**2) / mixture.theta1
        return self._masked(within + share * (1 - share) * (high - low) ** 2)

    def log_prob(self, values: Tensor) -> Tensor:
        """Score cells × proteins, and return cells × samples."""
        rows = values.repeat_interleave(len(self.mixture.mu1) // len(values), dim=0)
        terms = self.mixture.log_prob(rows)
        # A cell with counts outside its panel had another panel than the model's data say.
        outside = (self._masked(rows) != rows).any(dim=1)
        return terms.sum(dim=1).where(outside, self._masked(terms).sum(dim=1)).cpu().double().view(len(values), -1)

    def sample(self, rng: np.random.Generator, features: Features = ALL) -> np.ndarray:
        """Draw from torch's generator, which the caller has seeded."""
        return array(self._masked(self.mixture.sample()))[:, features]

    def _masked(self, values: Tensor) -> Tensor:
        # On Apple's GPUs scvi-tools draws on the CPU.
        return values if self.measured is None else values.where(self.measured.to(values.device), 0)
