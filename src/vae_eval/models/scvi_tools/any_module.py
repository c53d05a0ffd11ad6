"""Any module that follows scvi-tools' protocol: `inference` gives `qz`, and `generative` gives `px` and `pz`."""

import contextlib
import inspect
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from scvi.distributions import NegativeBinomial, ZeroInflatedNegativeBinomial
from torch import Tensor
from torch.distributions import Distribution, Independent, Normal

from vae_eval.models.interface import Batch
from vae_eval.models.likelihood import Likelihood, likelihood_of
from vae_eval.models.scvi_tools.base import ScviTools, restoring
from vae_eval.models.scvi_tools.decoding import Fixed

_LETTERS = {"z": "z", "library": "l"}  # as in qz and pl


class AnyModule(ScviTools):
    """A module of one matrix, run by its own methods. `admission` tests whether this describes an unknown one.

    The decoder gets z, the library size and the covariates, and so no other trace of the cell that it is scored on.
    """

    def __init__(self, model: Any, reads: Collection[str] = ()) -> None:
        super().__init__(model, reads)
        self.modalities = (self.modality("X", "X", self.declared_kind("X")),)
        # A minified module would otherwise look for stored posteriors.
        can_minify = "full_forward_pass" in _argument_names(self.module._get_inference_input)
        self._input_options = {"full_forward_pass": True} if can_minify else {}

    def encode(self, batch: Batch) -> dict[str, Distribution]:
        """Return the posterior of z, and the library size: its posterior, or the value that the module computes."""
        outputs = self.infer(batch)
        posterior = posteriors(outputs)
        library = outputs.get("library")
        if "library" not in posterior and isinstance(library, Tensor) and library.numel() == len(batch):
            posterior["library"] = Fixed(library)
        return posterior

    def prior(self, posterior: Mapping[str, Distribution], batch: Batch) -> dict[str, Distribution]:
        """Return the priors that `generative` reports, and else the usual ones."""
        priors = self.usual_prior(posterior, batch)
        if "prior" not in self.limits:
            outputs = self.generate({name: q.mean for name, q in posterior.items()}, batch)
            for name, q in posterior.items():
                if isinstance(prior := _plain(outputs.get(f"p{_LETTERS[name]}")), Distribution):
                    shape = q.mean.shape[: q.mean.ndim - len(prior.event_shape)]
                    priors[name] = prior if prior.batch_shape == shape else prior.expand(shape)
        return priors

    def usual_prior(self, posterior: Mapping[str, Distribution], batch: Batch) -> dict[str, Distribution]:
        """Return a standard normal for z, and the batch's prior for a latent library size."""
        priors, module = super().prior(posterior, batch), self.module
        if isinstance(posterior.get("library"), Fixed):
            priors["library"] = posterior["library"]
        elif "library" in posterior and hasattr(module, "library_log_vars"):
            codes = self.tensors(batch)["batch"]
            priors["library"] = Normal(module.library_log_means[0][codes], module.library_log_vars[0][codes].sqrt())
        return priors

    def decode(self, latents: Mapping[str, Tensor], batch: Batch) -> dict[str, Likelihood]:
        """Return the likelihood of the values."""
        if "likelihood" in self.limits:
            raise ValueError(self.limits["likelihood"])
        return {"X": likelihood_of(self.distribution(latents, batch))}

    def distribution(self, latents: Mapping[str, Tensor], batch: Batch) -> Any:
        """Return `px`, or the negative binomial of a module that gives only its parameters, or else `None`."""
        outputs = self.generate(latents, batch)
        if "px" in outputs or "px_rate" not in outputs:
            return _plain(outputs.get("px"))
        parameters = {"mu": outputs["px_rate"], "theta": outputs.get("px_r", outputs.get("theta"))}
        if outputs.get("px_dropout") is None or getattr(self.module, "gene_likelihood", None) == "nb":
            return NegativeBinomial(**parameters)
        return ZeroInflatedNegativeBinomial(**parameters, zi_logits=outputs["px_dropout"])

    def infer(self, batch: Batch) -> Mapping[str, Any]:
        """Run `inference`, on a copy of the values in case it changes them."""
        values = batch.values["X"] if self._is_core else batch.values["X"].clone()
        tensors = {**self.tensors(batch), "X": values}
        return self.module.inference(**self.module._get_inference_input(tensors, **self._input_options))

    def generate(self, latents: Mapping[str, Tensor], batch: Batch) -> Mapping[str, Any]:
        """Run `generative`. Some modules sum the values for their library size, so it gets even ones with that sum."""
        n_features = len(self.modalities[0].features)
        tensors = {**self.tensors(batch), "X": (batch.library["X"] / n_features).expand(-1, n_features)}
        inferred = {**latents, "z": self.transform(latents["z"])}
        return self.module.generative(**self.module._get_generative_input(tensors, inferred))

    def transform(self, z: Tensor) -> Tensor:
        """Turn a draw from the posterior into the decoder's input, as by the softmax of a logistic-normal latent."""
        transformation = getattr(getattr(self.module, "z_encoder", None), "z_transformation", None)
        return z if transformation is None else transformation(z)

    @property
    def _is_core(self) -> bool:
        return type(self.module).__module__.startswith("scvi.module.")

    @contextlib.contextmanager
    def _evaluating(self) -> Iterator[None]:
        with super()._evaluating(), contextlib.nullcontext() if self._is_core else restoring(self.module):
            yield


def posteriors(outputs: Mapping[str, Any]) -> dict[str, Distribution]:
    """Find the posteriors among the outputs of `inference`, as distributions or as means and variances."""
    found = {}
    for name, letter in _LETTERS.items():
        mean, variance = (outputs.get(f"q{letter}_{part}", outputs.get(f"q{letter}{part}")) for part in "mv")
        if isinstance(q := _plain(outputs.get(f"q{letter}")), Distribution):
            found[name] = q
        elif torch.is_tensor(mean) and torch.is_tensor(variance):
            found[name] = Normal(mean, variance.sqrt())
    return found


def _argument_names(method: Any) -> tuple[str, ...]:
    """Unlike `inspect.signature`, leave annotations alone: they may name what is imported only for type checkers."""
    code = getattr(inspect.unwrap(method), "__code__", None)
    return () if code is None else code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]


def _plain(distribution: Any) -> Any:
    return distribution.base_dist if isinstance(distribution, Independent) else distribution
