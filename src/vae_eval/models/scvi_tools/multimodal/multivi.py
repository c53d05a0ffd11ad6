"""MultiVI."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from scvi.module._multivae import mix_modalities
from torch import Tensor
from torch.distributions import Distribution, Normal

from vae_eval.models.interface import Batch
from vae_eval.models.likelihood import Counts, Kind, Likelihood
from vae_eval.models.multimodal import Multimodal
from vae_eval.models.scvi_tools.base import ScviTools
from vae_eval.models.scvi_tools.decoding import Fixed, Regions, decoder_inputs
from vae_eval.models.scvi_tools.multimodal.proteins import Proteins, in_panel, with_skip

# By registry field: the kind of values, and the suffix of the encoder's outputs.
_FIELDS: dict[str, tuple[Kind, str]] = {
    "X": ("counts", "expr"),
    "atac": ("binary", "acc"),
    "proteins": ("counts", "pro"),
}


class MultiVI(ScviTools, Multimodal):
    """`scvi.model.MULTIVI`, with any of RNA, accessibility and protein."""

    decodes_lazily = True

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        by_field = {
            field: self.modality(field, field, kind)
            for field, (kind, _) in _FIELDS.items()
            if self._fields.get(field, {}).get("data_registry")
        }
        self.modalities = tuple(by_field.values())
        self._names = {field: modality.name for field, modality in by_field.items()}
        # Its own loss ignores these masks. A batch without any protein is no panel: the model imputes its proteins.
        masks = self._state("proteins").get("protein_batch_mask", {})
        self._panels = {batch: mask for batch, mask in masks.items() if np.any(mask)}
        if self.module.modality_weights == "cell":
            remark = "Its per-cell modality weights exist for training cells only, so all cells get equal weights."
            self.training = replace(self.training, note=f"{self.training.note} {remark}".strip())

    def encode(self, batch: Batch) -> dict[str, Distribution]:
        """Return the joint posterior of z, and the depths, which the model computes instead of drawing them."""
        tensors = self.tensors(batch)
        tensors |= {field: batch.values[name] for field, name in self._names.items()}
        tensors["ind_x"] = torch.zeros_like(tensors["batch"])
        outputs = self.module.inference(**self.module._get_inference_input(tensors))
        mean, variance = outputs["qz_m"], outputs["qz_v"]
        present = [tensors[field].any(dim=1) for field in self._names]
        if self.module.modality_weights == "cell":
            suffixes = [_FIELDS[field][1] for field in self._names]
            equal = mean.new_ones(len(mean), len(present))
            mean = mix_modalities([outputs[f"qzm_{suffix}"] for suffix in suffixes], present, equal)
            variance = mix_modalities([outputs[f"qzv_{suffix}"] for suffix in suffixes], present, equal, torch.sqrt)
        measured = torch.stack(present).any(dim=0)[:, None]
        return {
            "z": Normal(mean.where(measured, 0), variance.where(measured, 1).sqrt()),
            "depths": Fixed(torch.cat([outputs["libsize_expr"].exp(), outputs["libsize_acc"]], dim=1)),
        }

    def prior(self, posterior: Mapping[str, Distribution], batch: Batch) -> dict[str, Distribution]:
        """Return a standard normal for z. The depths are given, as an observed library size is."""
        return super().prior(posterior, batch) | {name: q for name, q in posterior.items() if name == "depths"}

    def dependent_latents(
        self, latents: Mapping[str, Tensor], batch: Batch
    ) -> dict[str, tuple[Distribution, Distribution]]:
        """Return each protein's log background. The decoder draws it, so its posterior is its prior."""
        if "proteins" not in self._names:
            return {}
        decoder = self.module.z_decoder_pro
        z, codes = self._decoder_inputs(latents, batch)
        hidden = with_skip(decoder.py_back_decoder, z, codes)
        scale = decoder.py_back_mean_log_beta(hidden, *codes).exp()
        background = Normal(decoder.py_back_mean_log_alpha(hidden, *codes), scale)
        return {"background": (background, background)}

    def decode(self, latents: Mapping[str, Tensor], batch: Batch) -> dict[str, Likelihood]:
        """Return the likelihood of each modality."""
        z, codes = self._decoder_inputs(latents, batch)
        parts = {"X": self._expression, "atac": self._accessibility, "proteins": self._proteins}
        return {name: parts[field](z, codes, latents) for field, name in self._names.items()}

    def _decoder_inputs(self, latents: Mapping[str, Tensor], batch: Batch) -> tuple[Tensor, list[Tensor]]:
        return decoder_inputs(self.module.z_encoder_accessibility.z_transformation(latents["z"]), self.tensors(batch))

    def _expression(self, z: Tensor, codes: list[Tensor], latents: Mapping[str, Tensor]) -> Likelihood:
        module = self.module
        decoder = self.module.z_decoder_expression
        depth = latents["depths"][:, :1]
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
        decoder = self.module.z_decoder_accessibility
        depth = latents["depths"][:, 1:]
        return Regions(decoder.px_decoder(z, *codes), decoder.output[0], depth, self.module.region_factors)

    def _proteins(self, z: Tensor, codes: list[Tensor], latents: Mapping[str, Tensor]) -> Likelihood:
        decoder = self.module.z_decoder_pro
        foreground_scale = decoder.py_fore_scale_decoder(with_skip(decoder.py_fore_decoder, z, codes), *codes)
        logits = decoder.py_background_decoder(with_skip(decoder.sigmoid_decoder, z, codes), *codes)
        measured = in_panel(self._panels, codes[0], self.module.n_batch)
        return Proteins.of(self.module, latents["background"].exp(), foreground_scale, logits, codes[0], measured)
