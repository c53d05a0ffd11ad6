"""Train the reference CVAE."""

import copy
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from vae_eval._progress import track
from vae_eval.models.cvae.network import N_COMPONENTS, Network
from vae_eval.models.inputs import Inputs
from vae_eval.models.interface import Batch
from vae_eval.models.runtime import sharing

Arguments = Callable[[Batch], tuple[Tensor, Tensor, Tensor | None]]

EPOCH_CELLS = 4096

_BATCH_CELLS = 128
_FEWEST_STEPS = 16
_VALIDATION_CELLS = 512
_LEARNING_RATE = 6e-3
_DISPERSION_LR_FACTOR = 8
_WEIGHT_DECAY = 0.1
_WARM_UP_SHARE = 0.25
_LARGEST_GRADIENT = 200.0
_PRIOR_STEPS = 30
_PRIOR_PSEUDOCOUNT = 1.0
_TRIAL_CELLS = range(100, 1000)
_TRIAL_PARTS = 5
_TRIAL_REBOUND = 0.01


def choose_epochs(
    network: Network, arguments: Arguments, inputs: Inputs, train: np.ndarray, epochs: int, rng: np.random.Generator
) -> int:
    """Shorten the training of a few hundred cells if a trial run overfits, with a fifth of them as validation cells.

    The trial works on copies of the network and the random generators.
    """
    if len(train) not in _TRIAL_CELLS:
        return epochs
    rng = copy.deepcopy(rng)
    trial_validation, trial_train = np.split(rng.permutation(train), [len(train) // _TRIAL_PARTS])
    with sharing.alone(network.centre.device):
        curves = optimise(copy.deepcopy(network), arguments, inputs, trial_train, trial_validation, epochs, rng)
    losses = (curves["validation_reconstruction"] + curves["validation_kl"]).to_numpy()
    return int(losses.argmin()) + 1 if losses[-1] > (1 + _TRIAL_REBOUND) * losses.min() else epochs


def optimise(
    network: Network,
    arguments: Arguments,
    inputs: Inputs,
    train: np.ndarray,
    validation: np.ndarray,
    epochs: int,
    rng: np.random.Generator,
) -> pd.DataFrame:
    """Maximise the ELBO on the `train` rows and return the curves. The `validation` rows are only logged."""
    n_cells = min(len(train), EPOCH_CELLS)
    size = min(_BATCH_CELLS, math.ceil(n_cells / _FEWEST_STEPS))
    initial_rows = rng.permutation(train)[: n_cells // 4 + 1]
    validation_rows = np.sort(rng.permutation(validation)[:_VALIDATION_CELLS])
    *by_epoch, for_prior = (rng.choice(train, n_cells, replace=False) for _ in range(epochs + 1))
    inputs.prefetch(initial_rows, validation_rows, *by_epoch, for_prior)
    _initialise(network, arguments, next(inputs.batches(initial_rows, len(initial_rows))))
    matrices = [network.encoder_input.weight, network.head.weight]
    # Dispersions start far from their optimum and small data give few steps, so they learn faster.
    special = {id(parameter) for parameter in (*matrices, network.log_theta)}
    others = [parameter for parameter in network.parameters() if id(parameter) not in special]
    groups = [
        {"params": matrices, "weight_decay": _WEIGHT_DECAY, "lr_factor": 1},
        {"params": [network.log_theta], "weight_decay": 0, "lr_factor": _DISPERSION_LR_FACTOR},
        {"params": others, "weight_decay": 0, "lr_factor": 1},
    ]
    optimiser = torch.optim.AdamW(groups, _LEARNING_RATE, betas=(0.9, 0.99), fused=True)
    validation_batches = list(inputs.batches(validation_rows, _BATCH_CELLS))
    curves = []
    for epoch in track(range(epochs), "Training"):
        kl_weight = min(1.0, (epoch + 1) / math.ceil(_WARM_UP_SHARE * epochs))
        for group in optimiser.param_groups:
            group["lr"] = group["lr_factor"] * _LEARNING_RATE * (1 + math.cos(math.pi * epoch / epochs)) / 2
        network.train()
        totals = network.centre.new_zeros(2)
        for batch in inputs.batches(by_epoch[epoch], size):
            reconstruction, kl = network.losses(*arguments(batch))
            optimiser.zero_grad()
            (reconstruction + kl_weight * kl).backward()
            torch.nn.utils.clip_grad_norm_(network.parameters(), _LARGEST_GRADIENT)
            optimiser.step()
            totals += torch.stack([reconstruction, kl]).detach() * len(batch) / n_cells
        network.eval()
        row = {"reconstruction": totals[0].item(), "kl": totals[1].item(), "kl_weight": kl_weight}
        if validation_batches:
            with torch.no_grad():
                losses = [torch.stack(network.losses(*arguments(batch))).tolist() for batch in validation_batches]
            sizes = list(map(len, validation_batches))
            row["validation_reconstruction"], row["validation_kl"] = np.average(losses, axis=0, weights=sizes)
        curves.append(row)
    network.zero_grad()
    _fit_prior(network, arguments, inputs.batches(for_prior, size), rng)
    return pd.DataFrame(curves)


@torch.no_grad()
def _fit_prior(network: Network, arguments: Arguments, batches: Iterable[Batch], rng: np.random.Generator) -> None:
    """Fit the prior to the cells' posteriors by expectation-maximisation.

    Cell types leave most of a standard normal empty, and cells drawn from there look like none of them.
    """
    posteriors = [
        network.posterior(x, batch, network.effects(targets)) for x, batch, targets in map(arguments, batches)
    ]
    means, variances = torch.cat([q.mean for q in posteriors]), torch.cat([q.variance for q in posteriors])
    network.prior_means.copy_(means[rng.choice(len(means), N_COMPONENTS, replace=False)])
    for _ in range(_PRIOR_STEPS):
        components: Any = network.prior().component_distribution
        spread = variances @ components.precision_matrix.diagonal(dim1=1, dim2=2).T / 2
        responsibilities = (components.log_prob(means[:, None]) - spread + network.prior_shares.log()).softmax(dim=1).T
        # Each component gets one pseudo-observation from the standard normal, so that none collapses.
        sizes = responsibilities.sum(dim=1) + _PRIOR_PSEUDOCOUNT
        centres = responsibilities @ means / sizes[:, None]
        offsets = means - centres[:, None]
        scatter = (offsets * responsibilities[..., None]).transpose(1, 2) @ offsets
        scatter += (responsibilities @ variances + _PRIOR_PSEUDOCOUNT).diag_embed()
        network.prior_shares.copy_(sizes)
        network.prior_means.copy_(centres)
        network.prior_scales.copy_(torch.linalg.cholesky(scatter / sizes[:, None, None]))


@torch.no_grad()
def _initialise(network: Network, arguments: Arguments, sample: Batch) -> None:
    """Initialise the decoder at the gene means, so that no step is spent on learning them."""
    counts, _, targets = arguments(sample)
    effects = network.effects(targets)
    network.depth.copy_(counts.sum(dim=1).median())
    network.centre.copy_(network.features(counts, effects).mean(dim=0))
    basal = (counts if effects is None else counts * (-effects).exp()).sum(dim=0) + 0.5
    network.head.bias.copy_((basal / basal.mean()).log())
    network.head.weight.mul_(0.1)
