"""scVI, and its variants with a linear decoder and with a decoder that is conditioned on the cell type."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from scvi.nn import DecoderSCVI, LinearDecoderSCVI
from torch import Tensor
from torch.distributions import Categorical, Distribution, Independent, MixtureSameFamily, Normal
from torch.nn import Linear
from torch.nn.functional import one_hot

from vae_eval.models.interface import Batch
from vae_eval.models.likelihood import Counts, Likelihood, likelihood_of
from vae_eval.models.scvi_tools.base import ScviTools

Head = tuple[Tensor, Linear]


class Scvi(ScviTools):
    """`scvi.model.SCVI`, in any configuration."""

    _lazy_decoder: type = DecoderSCVI

    def __init__(self, model: Any) -> None:
        module = model.module
        super().__init__(model, reads_labels=module.dispersion == "gene-label")
        self.modalities = (self.modality("X", "X", "continuous" if module.gene_likelihood == "normal" else "counts"),)
        self.decodes_lazily = (
            type(module.decoder) is self._lazy_decoder
            and module.gene_likelihood in ("zinb", "nb", "poisson")
            and module.dispersion != "gene-cell"
            and not module.use_size_factor_key
        )

    def encode(self, batch: Batch) -> dict[str, Distribution]:
        """Return the posterior of z, and of the log library size where that is latent."""
        tensors = {**self.tensors(batch), "X": batch.values["X"]}
        outputs = self.module._regular_inference(**self.module._get_inference_input(tensors, full_forward_pass=True))
        return {"z": outputs["qz"]} if outputs["ql"] is None else {"z": outputs["qz"], "library": outputs["ql"]}

    def prior(self, posterior: Mapping[str, Distribution], batch: Batch) -> dict[str, Distribution]:
        """Return a standard normal for z, and the batch's prior for a latent library size."""
        priors = super().prior(posterior, batch)
        if "library" in priors:
            mean, variance = self.module._compute_local_library_params(self.tensors(batch)["batch"])
            priors["library"] = Normal(mean, variance.sqrt())
        return priors

    def decode(self, latents: Mapping[str, Tensor], batch: Batch) -> dict[str, Likelihood]:
        """Return the likelihood of the counts."""
        module = self.module
        z = module.z_encoder.z_transformation(latents["z"])
        log_library = latents["library"] if "library" in latents else batch.library["X"].log()
        arguments = module._get_generative_input(self.tensors(batch), {"z": z, "library": log_library})
        if not self.decodes_lazily:
            return {"X": likelihood_of(module.generative(**arguments)["px"])}
        batches = arguments["batch_index"]
        categorical = arguments["cat_covs"]
        inputs = [z] if arguments["cont_covs"] is None else [z, arguments["cont_covs"]]
        codes = [] if categorical is None else list(categorical.split(1, dim=1))
        if module.batch_representation == "embedding":
            inputs.append(module.compute_embedding("batch", batches))
        else:
            codes.insert(0, batches)
        rates, zeros = self._heads(torch.cat(inputs, dim=1), codes)
        theta = None if module.gene_likelihood == "poisson" else module.px_r.exp().t()
        theta_rows = {"gene-batch": batches, "gene-label": arguments["y"]}.get(module.dispersion)
        inflation = zeros if module.gene_likelihood == "zinb" else ()
        return {"X": Counts(*rates, log_library.exp(), theta, theta_rows, *inflation)}

    def _heads(self, inputs: Tensor, codes: Sequence[Tensor]) -> tuple[Head, Head]:
        """Run the decoder up to its last layers: that of the rates, and that of the zero inflation."""
        decoder = self.module.decoder
        hidden = decoder.px_decoder(inputs, *codes)
        return (hidden, decoder.px_scale_decoder[0]), (hidden, decoder.px_dropout_decoder)


class LinearScvi(Scvi):
    """`scvi.model.LinearSCVI`."""

    _lazy_decoder = LinearDecoderSCVI

    def _heads(self, inputs: Tensor, codes: Sequence[Tensor]) -> tuple[Head, Head]:
        decoder = self.module.decoder
        if self.module.n_batch > 1:
            inputs = torch.cat([inputs, one_hot(codes[0].ravel(), self.module.n_batch)], dim=1)
        return (inputs, _folded(decoder.factor_regressor)), (inputs, _folded(decoder.px_dropout_decoder))


class CondScvi(ScviTools):
    """`scvi.model.CondSCVI`. Its latent describes a cell within its type, which encoder and decoder are both given."""

    decodes_lazily = True

    def __init__(self, model: Any) -> None:
        super().__init__(model, reads_labels=True)
        self.modalities = (self.modality("X", "X", "counts"),)
        self.label_key = self._setup.get("fine_labels_key") or self.label_key

    def encode(self, batch: Batch) -> dict[str, Distribution]:
        """Return the posterior of z."""
        tensors = {**self.tensors(batch), "X": batch.values["X"]}
        return {"z": self.module.inference(**self.module._get_inference_input(tensors))["qz"]}

    def prior(self, posterior: Mapping[str, Distribution], batch: Batch) -> dict[str, Distribution]:
        """Return a standard normal, or the mixture that was learned for the cell's type."""
        module = self.module
        if module.prior != "mog":
            return super().prior(posterior, batch)
        types = self.tensors(batch)["labels"].ravel()
        components = Normal(module.prior_means[types], module.prior_log_std[types].exp() + 1e-4)
        return {"z": MixtureSameFamily(Categorical(logits=module.prior_logits[types]), Independent(components, 1))}

    def decode(self, latents: Mapping[str, Tensor], batch: Batch) -> dict[str, Likelihood]:
        """Return the likelihood of the counts."""
        module = self.module
        tensors = self.tensors(batch)
        library = batch.library["X"]
        types, batches = tensors["labels"], tensors["batch"]
        hidden = module.decoder(torch.cat([latents["z"], module.compute_embedding("batch", batches)], dim=1), types)
        head = _linear(torch.cat([module.px_decoder.weight, module.per_ct_bias.T], dim=1), module.px_decoder.bias)
        inputs = torch.cat([hidden, one_hot(types.ravel(), module.n_labels)], dim=1)
        return {"X": Counts(inputs, head, library, module.px_r.exp())}


def _folded(layers: Any) -> Linear:
    """Merge a linear layer with the batch normalisation that follows it."""
    linear, norm = layers.fc_layers[0][0], layers.fc_layers[0][1]
    bias = linear.weight.new_zeros(len(linear.weight)) if linear.bias is None else linear.bias
    if norm is None:
        return _linear(linear.weight, bias)
    gain = norm.weight * (norm.running_var + norm.eps).rsqrt()
    return _linear(linear.weight * gain[:, None], (bias - norm.running_mean) * gain + norm.bias)


def _linear(weight: Tensor, bias: Tensor) -> Linear:
    layer = Linear(1, 1, device="meta")  # which draws no random numbers
    layer.weight, layer.bias = torch.nn.Parameter(weight), torch.nn.Parameter(bias)
    return layer
