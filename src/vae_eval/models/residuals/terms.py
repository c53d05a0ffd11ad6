"""Each value's squared Pearson residual, damped, beside what the decoder expects of it."""

import contextlib

import torch
from torch import Tensor

from vae_eval.kernels.counts import RESIDUAL_KNEE, VARIANCE_FLOOR
from vae_eval.models.likelihood import Kind, Likelihood


def moments(likelihood: Likelihood) -> tuple[Tensor, Tensor]:
    """Return mean and variance. Without a variance, counts are taken as geometric, and other values get 1."""
    mean = likelihood.mean.float()
    if likelihood.kind == "binary":
        return mean, mean * (1 - mean)
    with contextlib.suppress(AttributeError, NotImplementedError):
        variance = likelihood.variance.float().expand_as(mean)  # type: ignore[attr-defined]
        if variance.sum().isfinite():
            return mean, variance
    return mean, mean * (1 + mean) if likelihood.kind == "counts" else torch.ones_like(mean)


def as_modelled(values: Tensor, kind: Kind) -> Tensor:
    """Return the values that a likelihood of this kind describes."""
    return (values > 0 if kind == "binary" else values).float()


def terms(values: Tensor, mean: Tensor, variance: Tensor, kind: Kind) -> tuple[Tensor, Tensor]:
    """Return log(1 + r² / 10) for each Pearson residual r, and about its expectation under the decoder.

    A small variance of counts comes from rare residuals of 1, and any other from residuals of a standard deviation.
    """
    continuous = kind == "continuous"
    floor = VARIANCE_FLOOR * (variance.mean(dim=1, keepdim=True).clamp(min=1e-30) if continuous else 1)
    weight = (variance + floor).mul_(RESIDUAL_KNEE).reciprocal_()
    observed = (values - mean).square_().mul_(weight).log1p_()
    return observed, weight.mul_(variance).log1p_() if continuous else weight.log1p_().mul_(variance)
