"""scANVI."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.distributions import Categorical, Distribution, Normal

from vae_eval.models.interface import Batch
from vae_eval.models.scvi_tools.rna import Scvi


class Scanvi(Scvi):
    """`scvi.model.SCANVI`: scVI's encoder and decoder, under a prior that is built from the labels."""

    # Its logged reconstruction error includes the terms of z, and its logged KL leaves them out.
    logs_terms = False

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        if self.module.latent_distribution == "ln":
            self.limits = {"prior": "With a logistic-normal latent, SCANVI's loss defines no valid prior."}
        else:  # the classifier then reads the latent representation alone
            self.classes = pd.Index(self._state("labels")["categorical_mapping"][: self.module.n_labels])

    def classify(self, latent: np.ndarray) -> np.ndarray:
        """Return what `model.predict(soft=True)` does."""
        scores = self.module.classifier(torch.from_numpy(latent).to(**self.placement))
        return (scores.softmax(dim=1) if self.module.classifier.logits else scores).cpu().numpy()

    def prior(self, posterior: Mapping[str, Distribution], batch: Batch) -> dict[str, Distribution]:
        """Return the hierarchical prior of z, and not the standard normal that the module reports."""
        return super().prior(posterior, batch) | {"z": LabelPrior(self.module, posterior["z"].mean.shape)}


class LabelPrior(Distribution):
    """Draw a label and a standard normal `z2`, and then z from the normal that the module makes of the two.

    The density has no closed form. `log_prob` is the logarithm of an unbiased estimate of it, from one draw of the
    label and `z2` from their posteriors. Importance weights therefore stay valid, and the ELBO is scANVI's own.
    """

    def __init__(self, module: Any, shape: torch.Size) -> None:
        super().__init__(shape[:1], shape[1:], validate_args=False)
        self._module = module
        self._labels = Categorical(module.y_prior.ravel())

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Draw z."""
        shape = self._extended_shape(torch.Size(sample_shape))
        labels = self._labels.sample((shape[:-1].numel(),))
        z2 = torch.randn(len(labels), shape[-1], device=labels.device, dtype=self._module.y_prior.dtype)
        return self._conditional(z2, labels).sample().view(shape)

    def log_prob(self, value: Tensor) -> Tensor:
        """Estimate the log density."""
        module = self._module
        z = value.reshape(-1, value.shape[-1])
        scores = module.classifier(z)
        q_label = Categorical(logits=scores) if module.classifier.logits else Categorical(scores)
        labels = q_label.sample()
        q_z2, z2 = module.encoder_z2_z1(z, labels[:, None])
        terms = self._conditional(z2, labels).log_prob(z) + Normal(0, 1).log_prob(z2) - q_z2.log_prob(z2)
        return (terms.sum(dim=1) + self._labels.log_prob(labels) - q_label.log_prob(labels)).view(value.shape[:-1])

    def _conditional(self, z2: Tensor, labels: Tensor) -> Normal:
        mean, variance = self._module.decoder_z1_z2(z2, labels[:, None])
        return Normal(mean, variance.sqrt())
