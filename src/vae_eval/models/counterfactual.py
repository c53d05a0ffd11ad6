"""Encode control cells, and decode them as if they had been perturbed."""

import copy
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
import torch

from vae_eval._progress import track
from vae_eval.data.names import listing
from vae_eval.data.perturbations import Targets
from vae_eval.kernels.group_sums import PROFILE_TOTAL
from vae_eval.models.inputs import Inputs
from vae_eval.models.interface import Adapter, Covariate
from vae_eval.models.passes import batch_size, decode_sample


@dataclass(frozen=True)
class TargetSets(Covariate, ABC):
    """A covariate that the decoder builds from a perturbation's targets, so that it can decode untrained ones."""

    trained: frozenset[Targets] = field(kw_only=True)

    @abstractmethod
    def obstacle(self, targets: Targets) -> str:
        """Say why a perturbation cannot be decoded, or nothing if it can."""


def conditioning(model: Adapter, key: str) -> Covariate:
    """Return the covariate through which the model reads the perturbation."""
    for covariate in model.covariates:
        if covariate.key == key:
            return covariate
    reads = f"only {listing(c.key for c in model.covariates)}" if model.covariates else "no obs column"
    raise ValueError(
        f"The model is not conditioned on obs[{key!r}] (it reads {reads}), so it cannot decode a perturbation. Train it "
        "with that column as its batch, a categorical covariate or its perturbation_key, or pass predictions=."
    )


def shifts(
    inputs: Inputs,
    covariate: Covariate,
    column: pd.Series,
    controls: np.ndarray,
    like: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Predict the shift of the `controls` under the perturbation of each row in `like`, in the first modality.

    The shift is taken from the same cells decoded as controls, with the same latent draws and library sizes,
    so that the decoder's own bias cancels.
    """
    model = inputs.model
    # Other cells may carry labels that the model does not know, so only these are translated.
    column = column if pd.api.types.is_numeric_dtype(column) else column.astype("category")
    values = covariate.values(column.iloc[np.concatenate([controls, like])])
    own = np.zeros((len(column), *values.shape[1:]), values.dtype)
    own[controls] = values[: len(controls)]
    inputs = copy.copy(inputs)
    others = {c.key: c.values(inputs._column(c)) for c in model.covariates if c is not covariate}
    inputs.covariates = {**others, covariate.key: own}

    totals = torch.zeros(1 + len(like), len(model.modalities[0].features), dtype=torch.float64)
    with model.evaluating():
        for batch in inputs.batches(controls, batch_size(inputs)):
            stream = rng.spawn(1)[0]
            model.seed(stream)
            latents = {name: q.sample() for name, q in model.encode(batch).items()}
            seed = int(stream.integers(2**63))
            as_they_are = batch.covariates[covariate.key]
            conditions = [as_they_are]
            conditions += [
                value.expand_as(as_they_are) for value in torch.tensor(values[len(controls) :]).to(as_they_are)
            ]
            for place, condition in enumerate(track(conditions, "Decoding perturbations")):
                model.seed(np.random.default_rng(seed))  # some decoders draw numbers of their own
                changed = replace(
                    batch, values={}, covariates={**batch.covariates, covariate.key: condition.contiguous()}
                )
                totals[place] += decode_sample(model, latents, changed)[model.modalities[0].name].mean.sum(dim=0).cpu()
    profiles = (PROFILE_TOTAL * totals / totals.sum(dim=1, keepdim=True)).log1p().numpy()
    return (profiles[1:] - profiles[0]).astype(np.float32)
