"""Sum residuals over the genes of each cell, and over the cells of each group."""

from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from vae_eval.kernels.counts import residual_sums
from vae_eval.models import passes
from vae_eval.models.inputs import Inputs
from vae_eval.models.interface import Adapter, Batch
from vae_eval.models.likelihood import Counts, Likelihood
from vae_eval.models.residuals.terms import as_modelled, moments, terms
from vae_eval.models.runtime.tensors import array
from vae_eval.models.scheduling import each_batch

_REACH = 5.0  # standard deviations, and as many counts, beyond which one cell's residual adds no more to a gene's


class CellResiduals(NamedTuple):
    """Each cell's latent and, by modality, the sums of its observed and expected `terms` (cells × 2).

    For the modalities of continuous values, `least` has each cell's smallest positive value, or infinity.
    """

    latent: np.ndarray
    sums: dict[str, np.ndarray]
    least: dict[str, np.ndarray]


def by_cell(inputs: Inputs, rows: np.ndarray) -> CellResiduals:
    """Decode each cell once, from its posterior mean. A model without a likelihood gives only the latent."""
    order = np.argsort(rows)
    parts = each_batch(_cell_batch, inputs, rows[order], passes.batch_size(inputs), description="Scoring cells")
    back = np.argsort(order)
    sums = {name: np.concatenate([part.sums[name] for part in parts])[back] for name in parts[0].sums}
    least = {name: np.concatenate([part.least[name] for part in parts])[back] for name in parts[0].least}
    return CellResiduals(np.concatenate([part.latent for part in parts])[back], sums, least)


def by_gene(
    inputs: Inputs, name: str, rows: np.ndarray, members: sparse.csc_array, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Sum one modality over the `members` (groups × these cells) of each group.

    Returns the sums of values, means, variances and clipped residuals (4 × groups × genes), and of both `terms` over
    all cells. The latent is drawn, since a decoder is trained to be right on average over draws, and not at their mean.
    """
    kind, n_genes = inputs.kinds[name], inputs.matrices[name].shape[1]
    by_group, damped = np.zeros((4, members.shape[0], n_genes), np.float32), np.zeros((2, n_genes))
    start = 0

    def add(draw: passes.Draw) -> None:
        nonlocal start
        mean, variance = moments(draw.likelihood)
        values = as_modelled(torch.from_numpy(draw.real).to(mean.device), kind)
        here, start = members[:, start : start + len(values)].tocsr(), start + len(values)
        groups = np.flatnonzero(np.diff(here.indptr))
        reach = variance.sqrt().mul_(_REACH).add_(0 if kind == "continuous" else _REACH)
        for total, summand in zip(
            by_group, (values, mean, variance, (values - mean).clamp_(-reach, reach)), strict=True
        ):
            total[groups] += here[groups] @ array(summand)
        damped[:] += [array(term.sum(dim=0)) for term in terms(values, mean, variance, kind)]

    passes.generate(inputs, name, rows, rng, add, from_prior=False)
    return by_group, damped


def _cell_batch(model: Adapter, batch: Batch) -> CellResiduals:
    posterior = model.encode(batch)
    latent = array(model.embed(posterior))
    if "likelihood" in model.limits:
        return CellResiduals(latent, {}, {})
    means = {name: q.mean for name, q in posterior.items()}
    means |= {name: q.mean for name, (q, _) in model.dependent_latents(means, batch).items()}
    sums, least = {}, {}
    for name, likelihood in model.decode(means, batch).items():
        values = batch.values[name]
        sums[name] = _sums(likelihood, values)
        if likelihood.kind == "continuous":
            least[name] = array(values.where(values > 0, torch.inf).amin(dim=1))
    return CellResiduals(latent, sums, least)


def _sums(likelihood: Likelihood, values: Tensor) -> np.ndarray:
    if isinstance(likelihood, Counts) and values.device.type == "cpu":
        return likelihood.by_kernel(residual_sums, values)
    both = terms(as_modelled(values, likelihood.kind), *moments(likelihood), likelihood.kind)
    return array(torch.stack([term.sum(dim=1) for term in both], dim=1))
