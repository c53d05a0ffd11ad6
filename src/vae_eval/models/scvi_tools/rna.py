"""scVI."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, Normal

from vae_eval.models.interface import Batch
from vae_eval.models.likelihood import Counts, Likelihood, likelihood_of
from vae_eval.models.scvi_tools.base import ScviTools


class Scvi(ScviTools):
    """`scvi.model.SCVI`, in any configuration."""

    def __init__(self, model: Any) -> None:
        module = model.module
        super().__init__(model, reads_labels=module.dispersion == "gene-label")
        self.modalities = (self.modality("X", "X", "continuous" if module.gene_likelihood == "normal" else "counts"),)
        self.decodes_lazily = (
            type(module.decoder).__name__ == "DecoderSCVI"
            and module.gene_likelihood in ("zinb", "nb", "poisson")
            and module.dispersion != "gene-cell"
            and module.batch_representation == "one-hot"
            and not module.use_size_factor_key
            and self.placement["device"].type == "cpu"
        )

    def encode(self, batch: Batch) -> dict[str, Distribution]:
        """Return the posterior of z, and of the log library size where that is latent."""
        tensors = {**self.tensors(batch), "X": batch.values["X"]}
        found = self.module._regular_inference(**self.module._get_inference_input(tensors, full_forward_pass=True))
        return {"z": found["qz"]} if found["ql"] is None else {"z": found["qz"], "library": found["ql"]}

    def prior(self, posterior: Mapping[str, Distribution], batch: Batch) -> dict[str, Distribution]:
        """Return a standard normal for z, and the batch's own prior for a latent library size."""
        priors = super().prior(posterior, batch)
        if "library" in priors:
            mean, variance = self.module._compute_local_library_params(self.tensors(batch)["batch"])
            priors["library"] = Normal(mean, variance.sqrt())
        return priors

    def decode(self, latents: Mapping[str, Tensor], batch: Batch) -> dict[str, Likelihood]:
        """Return the likelihood of the counts."""
        z = self.module.z_encoder.z_transformation(latents["z"])
        log_library = latents["library"] if "library" in latents else batch.library["X"].log()
        arguments = self.module._get_generative_input(self.tensors(batch), {"z": z, "library": log_library})
        if self.decodes_lazily:
            return {"X": self._lazy_counts(arguments)}
        return {"X": likelihood_of(self.module.generative(**arguments)["px"])}

    def _lazy_counts(self, arguments: Mapping[str, Any]) -> Counts:
        """Run the decoder up to its last layer."""
        module, decoder = self.module, self.module.decoder
        z, continuous, categorical = arguments["z"], arguments["cont_covs"], arguments["cat_covs"]
        hidden = decoder.px_decoder(
            z if continuous is None else torch.cat([z, continuous], dim=1),
            arguments["batch_index"],
            *(() if categorical is None else categorical.split(1, dim=1)),
            arguments["y"],
        )
        inflated = module.gene_likelihood == "zinb"
        return Counts(
            hidden,
            decoder.px_scale_decoder[0],
            arguments["library"].exp(),
            theta=None if module.gene_likelihood == "poisson" else module.px_r.exp().t(),
            theta_rows={"gene-batch": arguments["batch_index"], "gene-label": arguments["y"]}.get(module.dispersion),
            zero_inputs=hidden if inflated else None,
            zero_head=decoder.px_dropout_decoder if inflated else None,
        )
