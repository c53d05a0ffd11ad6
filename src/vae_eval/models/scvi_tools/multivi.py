"""MultiVI."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from scvi.module._multivae import mix_modalities
from torch import Tensor
from torch.distributions import Distribution, Normal

from vae_eval.kernels.threads import spans
from vae_eval.models.interface import Batch
from vae_eval.models.likelihood import ALL, Counts, Features, Kind, Likelihood, array
from vae_eval.models.multimodal import Multimodal
from vae_eval.models.scvi_tools.base import ScviTools
from vae_eval.models.scvi_tools.proteins import Proteins, decoder_inputs, features

# By registry field: the kind of values, and the suffix of the encoder's outputs.
_FIELDS: dict[str, tuple[Kind, str]] = {
    "X": ("counts", "expr"),
    "atac": ("binary", "acc"),
    "proteins": ("counts", "pro"),
}
_TILE_VALUES = 2**20
_LEAST_LOG = -100.0  # where torch's binary cross-entropy, which the model is trained with, cuts off


class MultiVI(ScviTools, Multimodal):
    """`scvi.model.MULTIVI`, with any of RNA, accessibility and protein."""

    decodes_lazily = True

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        found = {
            field: self.modality(field, field, kind)
            for field, (kind, _) in _FIELDS.items()
            if self._fields.get(field, {}).get("data_registry")
        }
        self.modalities, self._names = tuple(found.values()), {field: found[field].name for field in found}
        if self.module.modality_weights == "cell":
            remark = "Its per-cell modality weights exist for training cells only, so all cells get equal weights."
            self.training = replace(self.training, remark=f"{self.training.remark} {remark}")

    def encode(self, batch: Batch) -> dict[str, Distribution]:
        """Return the joint posterior of z, and the depths, which the model computes instead of drawing them."""
        tensors = self.tensors(batch)
        tensors |= {field: batch.values[name] for field, name in self._names.items()}
        tensors["ind_x"] = torch.zeros_like(tensors["batch"])
        found = self.module.inference(**self.module._get_inference_input(tensors))
        mean, variance = found["qz_m"], found["qz_v"]
        present = [tensors[field].any(dim=1) for field in self._names]
        if self.module.modality_weights == "cell":
            suffixes, equal = [_FIELDS[field][1] for field in self._names], mean.new_ones(len(mean), len(present))
            mean = mix_modalities([found[f"qzm_{suffix}"] for suffix in suffixes], present, equal)
            variance = mix_modalities([found[f"qzv_{suffix}"] for suffix in suffixes], present, equal, torch.sqrt)
        seen = torch.stack(present).any(dim=0)[:, None]
        return {
            "z": Normal(mean.where(seen, 0), variance.where(seen, 1).sqrt()),
            "depths": Fixed(torch.cat([found["libsize_expr"].exp(), found["libsize_acc"]], dim=1)),
        }

    def prior(self, posterior: Mapping[str, Distribution], batch: Batch) -> dict[str, Distribution]:
        """Return a standard normal for z. The depths are given, as an observed library size is."""
        return super().prior(posterior, batch) | {"depths": posterior["depths"]}

    def dependent_latents(
        self, latents: Mapping[str, Tensor], batch: Batch
    ) -> dict[str, tuple[Distribution, Distribution]]:
        """Return each protein's log background. The decoder draws it, so its posterior is its prior."""
        if "proteins" not in self._names:
            return {}
        decoder, (z, codes) = self.module.z_decoder_pro, self._decoder_inputs(latents, batch)
        hidden = features(decoder.py_back_decoder, z, codes)
        spread = decoder.py_back_mean_log_beta(hidden, *codes).exp()
        background = Normal(decoder.py_back_mean_log_alpha(hidden, *codes), spread)
        return {"background": (background, background)}

    def decode(self, latents: Mapping[str, Tensor], batch: Batch) -> dict[str, Likelihood]:
        """Return the likelihood of each modality."""
        z, codes = self._decoder_inputs(latents, batch)
        parts = {"X": self._expression, "atac": self._accessibility, "proteins": self._proteins}
        return {name: parts[field](z, codes, latents) for field, name in self._names.items()}

    def _decoder_inputs(self, latents: Mapping[str, Tensor], batch: Batch) -> tuple[Tensor, list[Tensor]]:
        return decoder_inputs(self.module.z_encoder_accessibility.z_transformation(latents["z"]), self.tensors(batch))

    def _expression(self, z: Tensor, codes: list[Tensor], latents: Mapping[str, Tensor]) -> Likelihood:
        module, decoder, depth = self.module, self.module.z_decoder_expression, latents["depths"][:, :1]
        hidden = decoder.px_decoder(z, *codes)
        counts = Counts(
            hidden,
            decoder.px_scale_decoder[0],
            depth,
            theta=None if module.gene_likelihood == "poisson" else module.px_r.exp().t(),
            theta_rows=codes[0] if module.gene_dispersion == "gene-batch" else None,
        )
        if module.gene_likelihood == "zinb":
            counts = replace(counts, zero_inputs=hidden, zero_head=decoder.px_dropout_decoder)
        if module.use_size_factor_key:
            return replace(counts, inputs=(decoder.px_scale_decoder(hidden) * depth).log(), head=None, library=None)
        return counts

    def _accessibility(self, z: Tensor, codes: list[Tensor], latents: Mapping[str, Tensor]) -> Likelihood:
        decoder, factors = self.module.z_decoder_accessibility, self.module.region_factors
        regions = z.new_ones(self.module.n_input_regions) if factors is None else factors.sigmoid()
        return Regions(decoder.px_decoder(z, *codes), decoder.output[0], latents["depths"][:, 1:], regions)

    def _proteins(self, z: Tensor, codes: list[Tensor], latents: Mapping[str, Tensor]) -> Likelihood:
        decoder = self.module.z_decoder_pro
        lift = decoder.py_fore_scale_decoder(features(decoder.py_fore_decoder, z, codes), *codes)
        logits = decoder.py_background_decoder(features(decoder.sigmoid_decoder, z, codes), *codes)
        return Proteins.of(self.module, latents["background"].exp(), lift, logits, codes[0], None)


class Fixed(Distribution):
    """A value that passes from encoder to decoder as it is, adding nothing to the KL or the importance weights."""

    def __init__(self, value: Tensor) -> None:
        super().__init__(value.shape, validate_args=False)
        self._value = value

    @property
    def mean(self) -> Tensor:
        """The value."""
        return self._value

    def sample(self, sample_shape: Any = ()) -> Tensor:
        """Repeat the value."""
        return self._value.expand(*sample_shape, *self._value.shape)

    def log_prob(self, value: Tensor) -> Tensor:
        """Return zeros."""
        return torch.zeros_like(value)


@dataclass(frozen=True)
class Regions:
    """Whether each region is seen open, with probability sigmoid(head(hidden)) × cell's depth × region's factor."""

    hidden: Tensor
    head: torch.nn.Linear
    depth: Tensor
    factors: Tensor
    kind: Kind = "binary"

    @functools.cached_property
    def mean(self) -> Tensor:
        """The probabilities."""
        return self._probabilities(slice(None))

    def log_prob(self, values: Tensor) -> Tensor:
        """Score cells × regions a few cells at a time, and return cells × samples."""
        n_samples, n_regions = len(self.hidden) // len(values), values.shape[1]
        parts = []
        for cells in spans(len(values), max(1, _TILE_VALUES // (n_samples * n_regions))):
            chance = self._probabilities(slice(cells.start * n_samples, cells.stop * n_samples))
            chance = chance.view(-1, n_samples, n_regions)
            cell, region = values[cells].nonzero(as_tuple=True)
            seen = chance[cell, :, region]
            # Few regions are open, so all are taken as closed and those few are then put right.
            chance.neg_().add_(1)[cell, :, region] = seen
            parts.append(chance.log_().clamp_(min=_LEAST_LOG).sum(dim=2))
        return torch.cat(parts).cpu().double()

    def sample(self, rng: np.random.Generator, features: Features = ALL) -> np.ndarray:
        """Draw zeros and ones."""
        chance = array(self.mean)[:, features]
        return (rng.random(chance.shape, np.float32) < chance).astype(np.float32)

    def _probabilities(self, rows: slice) -> Tensor:
        return self.head(self.hidden[rows]).sigmoid_().mul_(self.factors).mul_(self.depth[rows])
