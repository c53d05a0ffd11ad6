"""Encode control cells, and decode them as if they had been perturbed."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from vae_eval._progress import track
from vae_eval.data.names import listing
from vae_eval.data.perturbations import Targets
from vae_eval.models.inputs import Inputs
from vae_eval.models.interface import Adapter, Covariate
from vae_eval.models.passes import batch_size, decode_sample


@dataclass(frozen=True)
class TargetSets(Covariate, ABC):
    """A covariate that the decoder builds from a perturbation's targets, so that it can decode untrained ones."""

    trained: frozenset[Targets] = field(kw_only=True)

    @abstractmethod
    def skip_reason(self, targets: Targets) -> str:
        """Say why a perturbation cannot be decoded, or nothing if it can."""


def conditioning(model: Adapter, key: str) -> Covariate:
    """Return the covariate through which the model reads the perturbation."""
    for covariate in model.covariates:
        if covariate.key == key:
            return covariate
    reads = f"only {listing(c.key for c in model.covariates)}" if model.covariates else "no obs column"
    raise ValueError(
        f"The model is not conditioned on obs[{key!r}] (it reads {reads}), so it cannot decode a perturbation. "
        "Train it with that column as its batch, a categorical covariate or its perturbation_key, or pass predictions=."
    )


def decoded_totals(
    inputs: Inputs, key: str, controls: np.ndarray, examples: np.ndarray, rng: np.random.Generator, logged: bool
) -> np.ndarray:
    """Sum the decoder's means over the `controls`: as they are, then with `obs[key]` of each row in `examples`.

    Every sum uses the same latent draws and library sizes, so the decoder's own bias cancels in a shift.
    Only the first modality is decoded, and `logged` means are first put back by expm1.
    """
    model = inputs.model
    modality = model.modalities[0]
    perturbed = torch.from_numpy(inputs.covariates[key][examples])
    totals = torch.zeros(1 + len(examples), len(modality.features), dtype=torch.float64)
    for batch in inputs.batches(controls, batch_size(inputs)):
        with model.evaluating():
            model.seed(rng)
            latents = {name: q.sample() for name, q in model.encode(batch).items()}
            seed = rng.integers(2**63)
            control = batch.covariates[key]
            conditions = [control, *(value.expand_as(control) for value in perturbed.to(control))]
            for place, condition in enumerate(track(conditions, "Decoding perturbations")):
                model.seed(np.random.default_rng(seed))  # some decoders draw numbers themselves
                changed = replace(batch, values={}, covariates={**batch.covariates, key: condition.contiguous()})
                means = decode_sample(model, latents, changed)[modality.name].mean
                totals[place] += (means.expm1() if logged else means).sum(dim=0).cpu()
    return totals.numpy()
