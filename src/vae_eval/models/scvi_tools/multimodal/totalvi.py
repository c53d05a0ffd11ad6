"""totalVI."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, Normal
from torch.nn.functional import one_hot, softplus

from vae_eval.models.interface import Batch
from vae_eval.models.likelihood import Counts, Likelihood
from vae_eval.models.multimodal import Multimodal
from vae_eval.models.scvi_tools.base import ScviTools
from vae_eval.models.scvi_tools.decoding import decoder_inputs
from vae_eval.models.scvi_tools.multimodal.proteins import Proteins, in_panel, with_skip

_LARGEST_LOG_LIBRARY = 15  # the encoder's own cap


class TotalVI(ScviTools, Multimodal):
    """`scvi.model.TOTALVI`, set up from a MuData or from an AnnData with the proteins in `obsm`."""

    joint_only = (
        "TOTALVI has one encoder for RNA and protein together, so it has no latent per modality to align. "
        "Its prediction of protein from RNA is scored instead."
    )
    prediction_remark = (
        "TOTALVI predicts protein by encoding a cell with its protein counts set to zero. "
        "Unless some of its training cells lacked protein, that input is new to it and the prediction may be poor."
    )
    decodes_lazily = True

    def __init__(self, model: Any) -> None:
        super().__init__(model, reads=("panel",))
        self.modalities = (self.modality("X", "rna", "counts"), self.modality("proteins", "protein", "counts"))
        self._rna, self._protein = (modality.name for modality in self.modalities)

    @property
    def directions(self) -> list[tuple[str, str]]:
        """Protein from RNA: the model has no way to take a cell without RNA."""
        return [(self._rna, self._protein)]

    def encode(self, batch: Batch) -> dict[str, Distribution]:
        """Return the posterior of z, and of the log library size where that is latent."""
        module = self.module
        tensors = {**self.tensors(batch), "X": batch.values[self._rna], "proteins": batch.values[self._protein]}
        # On a shallow copy, since inference leaves the batch's background prior behind as an attribute.
        outputs = copy.copy(module)._regular_inference(**module._get_inference_input(tensors, full_forward_pass=True))
        return {"z": outputs["qz"]} if module.use_observed_lib_size else {"z": outputs["qz"], "library": outputs["ql"]}

    def prior(self, posterior: Mapping[str, Distribution], batch: Batch) -> dict[str, Distribution]:
        """Return a standard normal for z, and the batch's prior for a latent library size."""
        priors = super().prior(posterior, batch)
        if "library" in priors:
            codes = self.tensors(batch)["batch"]
            module = self.module
            priors["library"] = Normal(module.library_log_means[0][codes], module.library_log_vars[0][codes].sqrt())
        return priors

    def dependent_latents(
        self, latents: Mapping[str, Tensor], batch: Batch
    ) -> dict[str, tuple[Distribution, Distribution]]:
        """Return posterior and prior of each protein's log background. They are equal where it was not measured."""
        module = self.module
        decoder = self.module.decoder
        tensors = self.tensors(batch)
        z, codes = decoder_inputs(module.encoder.z_transformation(latents["z"]), tensors)
        hidden = with_skip(decoder.py_back_decoder, z, codes)
        mean = decoder.py_back_mean_log_alpha(hidden, *codes)
        scale = decoder.activation_function_bg(decoder.py_back_mean_log_beta(hidden, *codes)) + 1e-8
        panels = tensors[module.panel_key].ravel().long()
        n_proteins = mean.shape[1]
        prior_mean = module.background_pro_alpha.reshape(n_proteins, -1).T[panels]
        prior_scale = module.background_pro_log_beta.reshape(n_proteins, -1).T[panels].exp()
        if (measured := self._measured(tensors)) is not None:
            mean, scale = mean.where(measured, prior_mean), scale.where(measured, prior_scale)
        return {"background": (Normal(mean, scale), Normal(prior_mean, prior_scale))}

    def decode(self, latents: Mapping[str, Tensor], batch: Batch) -> dict[str, Likelihood]:
        """Return the likelihoods of the RNA and protein counts."""
        module = self.module
        decoder = self.module.decoder
        tensors = self.tensors(batch)
        z, codes = decoder_inputs(module.encoder.z_transformation(latents["z"]), tensors)
        mixing_hidden = with_skip(decoder.sigmoid_decoder, z, codes)
        proteins = Proteins.of(
            module,
            (latents["background"] + module.log_per_batch_efficiency.T[codes[0].ravel()]).exp(),
            decoder.py_fore_scale_decoder(with_skip(decoder.py_fore_decoder, z, codes), *codes),
            decoder.py_background_decoder(mixing_hidden, *codes),
            codes[0],
            self._measured(tensors),
        )
        inputs, head = _last_layer(decoder.px_scale_decoder, with_skip(decoder.px_decoder, z, codes), codes)
        library: Tensor | None = batch.library[self._rna]
        if module.use_size_factor_key:
            inputs = (softplus(head(inputs)) * tensors["size_factor"]).log()
            head = None
            library = None
        elif "library" in latents:
            library = latents["library"].clamp(max=_LARGEST_LOG_LIBRARY).exp()
        theta_rows = codes[0] if module.gene_dispersion == "gene-batch" else None
        rna = Counts(inputs, head, library, theta=module.px_r.exp().t(), theta_rows=theta_rows)
        if module.gene_likelihood == "zinb":
            zero_inputs, zero_head = _last_layer(decoder.px_dropout_decoder_gene, mixing_hidden, codes)
            rna = replace(rna, zero_inputs=zero_inputs, zero_head=zero_head)
        return {self._rna: rna, self._protein: proteins}

    def _measured(self, tensors: Mapping[str, Tensor]) -> Tensor | None:
        """Mark the proteins that each row's panel holds, if the panels differ."""
        return in_panel(self.module.protein_batch_mask, tensors[self.module.panel_key], self.module.n_panel)


def _last_layer(layers: Any, hidden: Tensor, codes: Sequence[Tensor]) -> tuple[Tensor, Any]:
    """Split a one-layer `FCLayers` into its input, with the covariates one-hot, and its linear map."""
    columns = [one_hot(code.ravel(), n).to(hidden) for n, code in zip(layers.n_cat_list, codes, strict=True) if n > 1]
    return torch.cat([hidden, *columns], dim=1), layers.fc_layers[0][0]
