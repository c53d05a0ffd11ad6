"""Encode control cells, and decode them as if they had been perturbed."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from scipy import sparse

from vae_eval._progress import track
from vae_eval.data.names import listing
from vae_eval.data.perturbations import Targets
from vae_eval.models.inputs import Inputs
from vae_eval.models.interface import Adapter, Covariate
from vae_eval.models.likelihood import Likelihood
from vae_eval.models.passes import batch_size, decode_sample
from vae_eval.models.runtime.tensors import array

Use = Callable[[int, Likelihood], None]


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


def counterfactuals(
    inputs: Inputs, key: str, controls: np.ndarray, values: np.ndarray, rng: np.random.Generator, use: Use
) -> None:
    """Decode the `controls` with each of these `values` of the covariate `key`, and call `use(place, likelihood)`.

    All values get the same latent draws and library sizes. Cells go in batches, and only the first modality is decoded.
    """
    model = inputs.model
    for batch in inputs.batches(controls, batch_size(inputs)):
        with model.evaluating():
            model.seed(rng)
            latents = {name: q.sample() for name, q in model.encode(batch).items()}
            seed = rng.integers(2**63)
            like = batch.covariates[key]
            for place, value in enumerate(track(torch.from_numpy(values).to(like.device), "Decoding perturbations")):
                model.seed(np.random.default_rng(seed))  # some decoders draw numbers themselves
                covariates = {**batch.covariates, key: value.to(like).expand(len(like), *value.shape).contiguous()}
                decoded = decode_sample(model, latents, replace(batch, values={}, covariates=covariates))
                use(place, decoded[model.modalities[0].name])


def decoded_means(
    inputs: Inputs, key: str, controls: np.ndarray, values: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Average the decoder's means over the `controls`, for each of these values of the covariate."""
    totals = torch.zeros(len(values), len(inputs.model.modalities[0].features), dtype=torch.float64)

    def add(place: int, likelihood: Likelihood) -> None:
        totals[place] += likelihood.mean.sum(dim=0).cpu()

    counterfactuals(inputs, key, controls, values, rng, add)
    return totals.numpy() / len(controls)


def decoded_cells(
    inputs: Inputs, key: str, controls: np.ndarray, values: np.ndarray, rng: np.random.Generator, *, sample: bool = True
) -> list[sparse.csr_array]:
    """Return, for each value of the covariate, a cell for each of the `controls`: drawn, or else the expected one."""
    parts: list[list[sparse.csr_array]] = [[] for _ in values]

    def draw(place: int, likelihood: Likelihood) -> None:
        stream = rng.spawn(1)[0]
        inputs.model.seed(stream)
        parts[place].append(sparse.csr_array(likelihood.sample(stream) if sample else array(likelihood.mean)))

    counterfactuals(inputs, key, controls, values, rng, draw)
    return [sparse.vstack(blocks, "csr") for blocks in parts]
