"""PeakVI."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from vae_eval.models.interface import Batch, Training
from vae_eval.models.likelihood import Likelihood
from vae_eval.models.scvi_tools.base import ScviTools
from vae_eval.models.scvi_tools.decoding import Fixed, Regions, decoder_inputs


class PeakVI(ScviTools):
    """`scvi.model.PEAKVI`."""

    decodes_lazily = True

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.modalities = (self.modality("X", "X", "binary"),)

    @functools.cached_property
    def training(self) -> Training:  # type: ignore[override]
        """The training record, with the reconstruction error as the loss.

        Its objective weighs the KL by one over the minibatch size, so the ELBO can worsen as training improves.
        """
        training = super().training
        if training.history is None:
            return training
        losses = {"reconstruction": "loss", "validation_reconstruction": "validation_loss"}
        curves = {loss: training.history[name] for name, loss in losses.items() if name in training.history}
        return replace(training, history=training.history.assign(**curves))

    def encode(self, batch: Batch) -> dict[str, Distribution]:
        """Return the posterior of z, and the cell's depth factor, which the model computes instead of drawing it."""
        tensors = {**self.tensors(batch), "X": batch.values["X"]}
        outputs = self.module.inference(**self.module._get_inference_input(tensors))
        return {"z": outputs["qz"], "depth": Fixed(outputs["d"] * torch.ones_like(batch.library["X"]))}

    def prior(self, posterior: Mapping[str, Distribution], batch: Batch) -> dict[str, Distribution]:
        """Return a standard normal for z. The depth is given, as an observed library size is."""
        return super().prior(posterior, batch) | {"depth": posterior["depth"]}

    def decode(self, latents: Mapping[str, Tensor], batch: Batch) -> dict[str, Likelihood]:
        """Return the probability that each region is open, with the depth and region factors of the loss."""
        decoder = self.module.z_decoder
        z, codes = decoder_inputs(self.module.z_encoder.z_transformation(latents["z"]), self.tensors(batch))
        hidden = decoder.px_decoder(z, *codes)
        return {"X": Regions(hidden, decoder.output[0], latents["depth"], self.module.region_factors)}
