"""scVI, whose last layers are left to the fused kernel, and CondSCVI, whose prior only its loss knows."""

import copy
import functools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from scvi.nn import DecoderSCVI, Encoder, FCLayers
from torch import Tensor
from torch.distributions import Categorical, Distribution, Independent, MixtureSameFamily, Normal

from vae_eval.kernels.products import compressed, times_dense
from vae_eval.models.interface import Batch
from vae_eval.models.likelihood import Counts, Likelihood
from vae_eval.models.runtime.logits import HiddenLayer
from vae_eval.models.runtime.tensors import array
from vae_eval.models.scvi_tools.any_module import AnyModule, posteriors

_CPU_FLOATS = {"device": torch.device("cpu"), "dtype": torch.float32}
_RECTIFIED = [torch.nn.Linear, torch.nn.ReLU], [torch.nn.Linear, torch.nn.BatchNorm1d, torch.nn.ReLU]


class Scvi(AnyModule):
    """A module that encodes and decodes as `scvi.module.VAE` does, in any configuration."""

    def __init__(self, model: Any, reads: Collection[str] = ()) -> None:
        module = model.module
        super().__init__(model, [*reads, "labels"] if module.dispersion == "gene-label" else reads)
        self.modalities = (self.modality("X", "X", "continuous" if module.gene_likelihood == "normal" else "counts"),)
        self.thread_safe = all(type(part).__module__.startswith(("scvi.", "torch.")) for part in module.modules())
        self.decodes_lazily = (
            type(module.decoder) is DecoderSCVI
            and module.gene_likelihood in ("zinb", "nb", "poisson")
            and module.dispersion != "gene-cell"
            and [type(layer) for layer in module.decoder.px_scale_decoder] == [torch.nn.Linear, torch.nn.Softmax]
        )

    def encode(self, batch: Batch) -> dict[str, Distribution]:
        """Return the posterior of z, and of the log library size where that is latent."""
        if torch.is_grad_enabled() or self._past_the_genes is None:
            return posteriors(self.infer(batch))
        module, weights = self._past_the_genes
        logs = compressed(array(batch.values["X"]))
        np.log(logs.data + 1, out=logs.data)  # vectorised, as log1p is not
        tensors = {**self.tensors(batch), "X": torch.from_numpy(np.ascontiguousarray(times_dense(logs, weights)))}
        return posteriors(module.inference(**module._get_inference_input(tensors, **self._input_options)))

    @functools.cached_property
    def _past_the_genes(self) -> tuple[Any, np.ndarray] | None:
        """Split off the encoder's weights on the genes, whose product can skip the zeros of the counts.

        Returns them with a twin of the module that takes this product in place of the counts, and shares all else.
        """
        module, n_genes = self.module, len(self.modalities[0].features)
        plain = self._is_core and self.thread_safe and module.log_variational and module.use_observed_lib_size
        if not plain or type(module.z_encoder) is not Encoder or module.gene_likelihood == "normal":
            return None
        path = [module, module.z_encoder, module.z_encoder.encoder]
        path += [path[-1].fc_layers, path[-1].fc_layers[0], first := path[-1].fc_layers[0][0]]
        if _hooked(path) or type(first) is not torch.nn.Linear or self.placement != _CPU_FLOATS:
            return None
        twin: Any = copy.copy(first)
        weight = torch.cat([torch.eye(first.out_features), first.weight[:, n_genes:]], dim=1)
        twin._parameters = {**first._parameters, "weight": weight}
        twin = _replacing(path, twin)
        twin.log_variational = False
        return twin, array(first.weight[:, :n_genes].T)

    @functools.cached_property
    def _before_the_relu(self) -> tuple[Any, Tensor] | None:
        """Return a twin of the decoder's only hidden layer that lacks the ReLU, and its weights on the inputs."""
        layers = self.module.decoder.px_decoder
        if type(layers) is not FCLayers or len(layers.fc_layers) > 1 or self.placement != _CPU_FLOATS:
            return None
        parts = [part for part in layers.fc_layers[0] if part is not None]
        if [type(part) for part in parts] not in _RECTIFIED or _hooked(layers.modules()):
            return None
        linear, *norm, relu = parts
        if any(part.running_var is None or part.weight is None for part in norm):
            return None
        scale = math.prod(part.weight / (part.running_var + part.eps).sqrt() for part in norm)
        return _replacing([layers, layers.fc_layers, layers.fc_layers[0], relu], None), (linear.weight.T * scale).T

    def prior(self, posterior: Mapping[str, Distribution], batch: Batch) -> dict[str, Distribution]:
        """Return the usual prior, without running the decoder for it."""
        return self.usual_prior(posterior, batch)

    def distribution(self, latents: Mapping[str, Tensor], batch: Batch) -> Any:
        """Return `px`. A library size that is not latent is the cell's total."""
        return super().distribution({"library": batch.library["X"].log(), **latents}, batch)

    def decode(self, latents: Mapping[str, Tensor], batch: Batch) -> dict[str, Likelihood]:
        """Return the likelihood of the counts."""
        if not self.decodes_lazily:
            return super().decode(latents, batch)
        module, decoder = self.module, self.module.decoder
        z = self.transform(latents["z"])
        log_library = latents["library"] if "library" in latents else batch.library["X"].log()
        arguments = module._get_generative_input(self.tensors(batch), {"z": z, "library": log_library})
        batches = arguments["batch_index"]
        categorical = arguments["cat_covs"]
        inputs = [z] if arguments["cont_covs"] is None else [z, arguments["cont_covs"]]
        codes = [] if categorical is None else list(categorical.split(1, dim=1))
        if module.batch_representation == "embedding":
            inputs.append(module.compute_embedding("batch", batches))
        else:
            codes.insert(0, batches)
        if torch.is_grad_enabled() or self._before_the_relu is None:
            hidden, layer = decoder.px_decoder(torch.cat(inputs, dim=1), *codes), None
        else:
            affine, weights = self._before_the_relu
            layer = HiddenLayer(affine(torch.cat(inputs, dim=1), *codes), z, weights[:, : z.shape[1]])
            hidden = layer.values.relu()
        theta = None if module.gene_likelihood == "poisson" else module.px_r.exp().t()
        theta_rows = {"gene-batch": batches, "gene-label": arguments["y"]}.get(module.dispersion)
        inflated = module.gene_likelihood == "zinb"
        zero_inputs, zero_head = (hidden, decoder.px_dropout_decoder) if inflated else (None, None)
        head, library = decoder.px_scale_decoder[0], log_library.exp()
        return {"X": Counts(hidden, head, library, theta, theta_rows, zero_inputs, zero_head, layer)}


class CondScvi(AnyModule):
    """`scvi.model.CondSCVI`. Its latent describes a cell within its type, which encoder and decoder are both given."""

    def __init__(self, model: Any) -> None:
        super().__init__(model, ["labels"])
        self.modalities = (self.modality("X", "X", "counts"),)
        self.label_key = self._setup.get("fine_labels_key") or self.label_key

    def prior(self, posterior: Mapping[str, Distribution], batch: Batch) -> dict[str, Distribution]:
        """Return a standard normal, or the mixture that was learned for the cell's type."""
        module, priors = self.module, self.usual_prior(posterior, batch)
        if module.prior == "mog":
            types = self.tensors(batch)["labels"].ravel()
            components = Normal(module.prior_means[types], module.prior_log_std[types].exp() + 1e-4)
            priors["z"] = MixtureSameFamily(Categorical(logits=module.prior_logits[types]), Independent(components, 1))
        return priors


def _hooked(parts: Iterable[torch.nn.Module]) -> bool:
    return any(part._forward_hooks or part._forward_pre_hooks for part in parts)


def _replacing(path: Sequence[Any], twin: Any) -> Any:
    """Copy a chain of nested modules, with `twin` in place of the last. They share everything else."""
    for parent, child in zip(path[-2::-1], path[::-1], strict=False):
        children = {name: twin if part is child else part for name, part in parent._modules.items()}
        twin = copy.copy(parent)
        twin._modules = children
    return twin
