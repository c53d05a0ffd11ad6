"""The log-likelihood of counts in torch, for a model that is not on the CPU. `kernels.counts` is the CPU version."""

import torch
from torch import Tensor
from torch.nn.functional import softplus

_LARGEST_EXPONENT = 80.0
_LARGEST_THETA = 1e9  # beyond it the gamma functions lose more digits than the dispersion is worth


def log_likelihood(
    counts: Tensor, logits: Tensor, library: Tensor | None, theta: Tensor | None, zero_logits: Tensor | None
) -> Tensor:
    """Score cells × 1 × genes under cells × samples × genes of parameters, as `Counts` describes them.

    `theta` may have length one along the first two axes. Returns cells × samples, in float64 on the CPU.
    """
    log_mean = logits if library is None else logits.log_softmax(dim=2) + library.clamp(min=1e-30).log()
    mean = log_mean.clamp(max=_LARGEST_EXPONENT).exp()
    log_zero = -mean if theta is None else -theta * (mean / theta).log1p()
    terms = counts * (log_mean if theta is None else log_mean + log_zero / theta)
    if zero_logits is None:
        terms += log_zero
    else:
        inflated = torch.logaddexp(log_zero - softplus(zero_logits), -softplus(-zero_logits))
        terms += inflated.where(counts == 0, log_zero - softplus(zero_logits))
    return terms.sum(dim=2).cpu().double() + _constant(counts, theta)


def _constant(counts: Tensor, theta: Tensor | None) -> Tensor:
    """Sum the terms that do not depend on the mean. They nearly cancel, so they need double precision."""
    x = _double(counts)
    terms = -(x + 1).lgamma()
    if theta is not None:
        theta = _double(theta).clamp(max=_LARGEST_THETA)
        terms = terms + ((x + theta).lgamma() - theta.lgamma() - x * theta.log())
    return terms.sum(dim=2).cpu()


def _double(tensor: Tensor) -> Tensor:
    return (tensor.cpu() if tensor.device.type == "mps" else tensor).double()  # Apple's GPUs have no float64
