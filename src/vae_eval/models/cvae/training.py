"""Train the reference CVAE."""

import math
from collections.abc import Callable

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from vae_eval._progress import track
from vae_eval.models.cvae.network import Network
from vae_eval.models.inputs import Inputs
from vae_eval.models.interface import Batch

Arguments = Callable[[Batch], tuple[Tensor, Tensor, Tensor | None]]

EPOCH_CELLS = 4096

_BATCH_CELLS = 128
_FEWEST_STEPS = 8
_VALIDATION_CELLS = 512
_LEARNING_RATE = 6e-3
_WEIGHT_DECAY = 0.1
_WARM_UP_SHARE = 0.25
_LARGEST_GRADIENT = 200.0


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
    _start_from_means(network, arguments, next(inputs.batches(rng.permutation(train)[:n_cells], n_cells // 4 + 1)))
    matrices = [network.encoder_input.weight, network.head.weight]
    others = [parameter for parameter in network.parameters() if not any(parameter is m for m in matrices)]
    groups = [{"params": matrices, "weight_decay": _WEIGHT_DECAY}, {"params": others, "weight_decay": 0}]
    optimiser = torch.optim.AdamW(groups, _LEARNING_RATE, betas=(0.9, 0.99), fused=True)
    watched = list(inputs.batches(np.sort(rng.permutation(validation)[:_VALIDATION_CELLS]), _BATCH_CELLS))
    curves = []
    for epoch in track(range(epochs), "Training"):
        kl_weight = min(1.0, (epoch + 1) / math.ceil(_WARM_UP_SHARE * epochs))
        for group in optimiser.param_groups:
            group["lr"] = _LEARNING_RATE * (1 + math.cos(math.pi * epoch / epochs)) / 2
        network.train()
        totals = torch.zeros(2)
        for batch in inputs.batches(rng.choice(train, n_cells, replace=False), size):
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
    return pd.DataFrame(curves)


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
