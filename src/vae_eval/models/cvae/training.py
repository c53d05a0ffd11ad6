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

Arguments = Callable[[Batch], tuple[Tensor, Tensor, Tensor | None]]

EPOCH_CELLS = 4096

_BATCH_CELLS = 128
_FEWEST_STEPS = 16
_VALIDATION_CELLS = 512
_LEARNING_RATE = 6e-3
_DISPERSION_PACE = 8
_WEIGHT_DECAY = 0.1
_WARM_UP_SHARE = 0.25
_LARGEST_GRADIENT = 200.0
_PRIOR_STEPS = 30
_PRIOR_PULL = 1.0
_TRIAL_CELLS = range(100, 1000)
_TRIAL_PARTS = 5
_TRIAL_REBOUND = 0.01


def safe_epochs(
    network: Network, arguments: Arguments, inputs: Inputs, train: np.ndarray, epochs: int, rng: np.random.Generator
) -> int:
    """Shorten the training of a few hundred cells if a trial run overfits, judged on a fifth of those same cells.

    The network and the random streams stay as they were, so a trial that finds nothing changes nothing.
    """
    if len(train) not in _TRIAL_CELLS:
        return epochs
    rng = copy.deepcopy(rng)
    watched, fitted = np.split(rng.permutation(train), [len(train) // _TRIAL_PARTS])
    with torch.random.fork_rng([]):
        curves = optimise(copy.deepcopy(network), arguments, inputs, fitted, watched, epochs, rng)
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
    """Maximise the ELBO on the `train` rows and return the curves. The `validation` rows steer nothing."""
    n_cells = min(len(train), EPOCH_CELLS)
    size = min(_BATCH_CELLS, math.ceil(n_cells / _FEWEST_STEPS))
    first, watching = (
        rng.permutation(train)[: n_cells // 4 + 1],
        np.sort(rng.permutation(validation)[:_VALIDATION_CELLS]),
    )
    *by_epoch, for_prior = (rng.choice(train, n_cells, replace=False) for _ in range(epochs + 1))
    inputs.prefetch(first, watching, *by_epoch, for_prior)
    _start_from_means(network, arguments, next(inputs.batches(first, len(first))))
    matrices = [network.encoder_input.weight, network.head.weight]
    # Dispersions have far to go, and few steps to get there on small data.
    special = {id(parameter) for parameter in (*matrices, network.log_theta)}
    groups = [
        {"params": matrices, "weight_decay": _WEIGHT_DECAY, "pace": 1},
        {"params": [network.log_theta], "weight_decay": 0, "pace": _DISPERSION_PACE},
        {"params": [other for other in network.parameters() if id(other) not in special], "weight_decay": 0, "pace": 1},
    ]
    optimiser = torch.optim.AdamW(groups, _LEARNING_RATE, betas=(0.9, 0.99), fused=True)
    watched = list(inputs.batches(watching, _BATCH_CELLS))
    curves = []
    for epoch in track(range(epochs), "Training"):
        kl_weight = min(1.0, (epoch + 1) / math.ceil(_WARM_UP_SHARE * epochs))
        for group in optimiser.param_groups:
            group["lr"] = group["pace"] * _LEARNING_RATE * (1 + math.cos(math.pi * epoch / epochs)) / 2
        network.train()
        totals = torch.zeros(2)
        for batch in inputs.batches(by_epoch[epoch], size):
            reconstruction, kl = network.losses(*arguments(batch))
            optimiser.zero_grad()
            (reconstruction + kl_weight * kl).backward()
            torch.nn.utils.clip_grad_norm_(network.parameters(), _LARGEST_GRADIENT)
            optimiser.step()
            totals += torch.stack([reconstruction, kl]).detach() * len(batch) / n_cells
        network.eval()
        row = {"reconstruction": totals[0].item(), "kl": totals[1].item(), "kl_weight": kl_weight}
        if watched:
            with torch.no_grad():
                losses = [torch.stack(network.losses(*arguments(batch))).tolist() for batch in watched]
            row["validation_reconstruction"], row["validation_kl"] = np.average(losses, 0, list(map(len, watched)))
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
        belongs = (components.log_prob(means[:, None]) - spread + network.prior_shares.log()).softmax(dim=1).T
        # Each component also holds one imagined cell from the standard normal, so that none collapses.
        sizes = belongs.sum(dim=1) + _PRIOR_PULL
        centres = belongs @ means / sizes[:, None]
        offsets = means - centres[:, None]
        scatter = (offsets * belongs[..., None]).transpose(1, 2) @ offsets + (
            belongs @ variances + _PRIOR_PULL
        ).diag_embed()
        network.prior_shares.copy_(sizes)
        network.prior_means.copy_(centres)
        network.prior_scales.copy_(torch.linalg.cholesky(scatter / sizes[:, None, None]))


@torch.no_grad()
def _start_from_means(network: Network, arguments: Arguments, sample: Batch) -> None:
    """Begin as the model with no latent, so that no step is spent on learning each gene's mean."""
    counts, _, targets = arguments(sample)
    effects = network.effects(targets)
    network.depth.copy_(counts.sum(dim=1).median())
    network.centre.copy_(network.features(counts, effects).mean(dim=0))
    basal = (counts if effects is None else counts * (-effects).exp()).sum(dim=0) + 0.5
    network.head.bias.copy_((basal / basal.mean()).log())
    network.head.weight.mul_(0.1)
