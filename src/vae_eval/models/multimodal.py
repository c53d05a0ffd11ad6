"""Models of several modalities: the latent that each modality gives alone, and one predicted from another."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch.distributions import Distribution

from vae_eval.models.inputs import Inputs
from vae_eval.models.interface import Adapter, Batch
from vae_eval.models.passes import batch_size
from vae_eval.models.runtime.tensors import array
from vae_eval.models.scheduling import each_batch


class Multimodal(Adapter):
    """A model that can encode a cell from one of its modalities.

    Attributes
    ----------
    joint_only
        Why the model has no latent per modality, if it has none.
    prediction_remark
        A note on its cross-modal predictions.
    """

    joint_only: str = ""
    prediction_remark: str = ""

    @property
    def directions(self) -> list[tuple[str, str]]:
        """The (source, target) modalities that it can predict."""
        return list(itertools.permutations((modality.name for modality in self.modalities), 2))

    def encode_from(self, name: str, batch: Batch) -> dict[str, Distribution]:
        """Return the posterior given one modality. The others are zero, which stands for not measured."""
        values = {other: x if other == name else torch.zeros_like(x) for other, x in batch.values.items()}
        return self.encode(replace(batch, values=values))


def modality_latents(inputs: Inputs, rows: np.ndarray, names: list[str]) -> dict[str, np.ndarray]:
    """Return the latent representation of these cells from each named modality alone."""
    order = np.argsort(rows)
    work = functools.partial(_embed_each, names=names)
    parts = each_batch(work, inputs, rows[order], batch_size(inputs), description="Encoding modalities")
    return {name: np.concatenate([part[name] for part in parts])[np.argsort(order)] for name in names}


def _embed_each(model: Adapter, batch: Batch, names: list[str]) -> dict[str, np.ndarray]:
    assert isinstance(model, Multimodal)
    return {name: array(model.embed(model.encode_from(name, batch))) for name in names}


def cross_predictions(inputs: Inputs, rows: np.ndarray, source: str, target: str) -> Iterator[np.ndarray]:
    """Yield the decoder's means for `target`, given `source` alone, for consecutive runs of these cells.

    All cells are decoded at the target's median total, since a cell's total would leak the target.
    """
    model = inputs.model
    assert isinstance(model, Multimodal)
    total = float(np.median(inputs.stats[target].totals[rows]))
    for batch in inputs.batches(rows, batch_size(inputs), f"Predicting {target}"):
        batch = replace(batch, library={**batch.library, target: torch.full_like(batch.library[target], total)})
        with model.evaluating():
            latents = {name: q.mean for name, q in model.encode_from(source, batch).items()}
            batch = replace(batch, values={})
            latents |= {name: q.mean for name, (q, _) in model.dependent_latents(latents, batch).items()}
            means = array(model.decode(latents, batch)[target].mean)
        yield means
