"""Find the mistakes in a wrapped model that would make its scores wrong without raising an error."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.distributions import ContinuousBernoulli, Distribution

from vae_eval._call import one_call
from vae_eval.data.names import name_hashes, random_order
from vae_eval.models.inputs import Inputs
from vae_eval.models.interface import Batch, NotFiniteError
from vae_eval.models.passes import Draw, generate
from vae_eval.models.runtime.tensors import array
from vae_eval.models.wrapped import Wrapped

_NOT_FINITE = "gives a mean that is NaN or infinite. It gets raw values: normalise them inside it."
_NOISE_CELLS = 2_000
_LEAST_VARIANCE = 0.01  # of the median, for features that are nearly constant in those cells
_CELLS = 32
_DENSITY_CELLS = 4
_DRAWS = 256
_LEAST_GRID_END = 64
_LARGEST_COUNT = 1024
_GRID_STEPS, _GRID_REACH = 1024, 8.0
_MASS_TOLERANCE = 0.02
_POINT_MASS = 5  # equal draws
_GRID_VALUES = 2**22


@one_call()
def check(model: Any, adata: Any) -> None:
    """Try a wrapped model on a few cells, and raise an error that lists whatever is wrong with it.

    It checks that the data match the model; that the encoder, decoder and prior have the right shapes and finite
    densities; that they give the same answer twice, and whatever other cells come along; that the decoder uses z;
    and that its probabilities add up to 1 and agree with its mean. It says nothing of how good the model is.
    Every tool makes those of the checks that guard its scores; this one also lists mistakes that they would trip over.

    Parameters
    ----------
    model
        A model from :func:`vae_eval.models.wrap`.
    adata
        The AnnData or MuData that it is to be evaluated on. Neither is changed.

    Raises
    ------
    ValueError
        With each problem found and its remedy.

    Examples
    --------
    >>> from torch.distributions import Normal, Poisson
    >>> encode = lambda x, covariates: Normal(x[:, :2].log1p(), 1.0)
    >>> decode = lambda z, covariates, library: Poisson(library * z.sigmoid().repeat(1, 50) / 100)
    >>> ve.models.check(ve.models.wrap(encode, decode, var_names=adata.var_names), adata)
    """
    if not isinstance(model, Wrapped):
        raise TypeError(f"check takes a model from ve.models.wrap, not {type(model).__name__}.")
    if not hasattr(adata, "obs_names"):
        raise TypeError(f"The second argument must be an AnnData or a MuData, not {type(adata).__name__}.")
    model = model.for_data(adata)
    inputs = Inputs(model, adata)
    problems: list[str] = []
    with _reporting(problems, "Running the model"):
        inputs.check(None)
    if not problems:
        batch = _trial_batch(inputs)
        with model.evaluating():
            model.seed(np.random.default_rng(0))
            _examine(model, batch, problems)
    _refuse(problems)


def prepare(inputs: Inputs) -> None:
    """Refuse a wrapped model whose scores would be wrong, and estimate its noise if it decodes means.

    One that is merely bad, with NaN outputs or a decoder that ignores z, is left for the verdict to name.
    """
    model = inputs.model
    if not isinstance(model, Wrapped):
        return
    batch = _trial_batch(inputs)
    problems: list[str] = []
    with contextlib.suppress(NotFiniteError):
        with model.evaluating():
            model.seed(np.random.default_rng(0))
            if (z := model.encode(batch)["z"].mean).isfinite().all():
                for name in inputs.matrices:
                    problems += _encoder(model, name, batch)
                    problems += _misleading_decoder(model, name, z, batch, density_cells=1)
        _refuse(problems)
        model.noise.update({name: _residual_sd(inputs, name) for name in model.noise})


def _trial_batch(inputs: Inputs) -> Batch:
    """Choose a few cells with every modality, whatever the order of the data, and put the deepest first."""
    n_measured = np.sum([inputs.present(name) & inputs.readable for name in inputs.matrices], axis=0)
    rows = np.flatnonzero(n_measured == n_measured.max())
    rows = rows[pd.Series(inputs.fingerprints[rows]).nlargest(_CELLS).index]
    depths = sum(stats.totals[rows] for stats in inputs.stats.values())
    return next(inputs.batches(rows[np.argsort(-np.asarray(depths), kind="stable")], _CELLS))


def _residual_sd(inputs: Inputs, name: str) -> Tensor:
    """Estimate each feature's noise from the reconstruction errors of training cells, or else of any."""
    names, trained = inputs.data.obs_names, inputs.model.training.cells
    usable = inputs.present(name) & inputs.readable
    if trained is not None and (usable & names.isin(trained)).any():
        usable &= names.isin(trained)
    rows, rng = np.flatnonzero(usable), np.random.default_rng(0)
    rows = rows[random_order(name_hashes(names[rows]), rng)[:_NOISE_CELLS]]
    inputs.prefetch(rows)
    sums = []

    def add(draw: Draw) -> None:
        sums.append(np.square(draw.real - array(draw.likelihood.mean)).sum(axis=0))

    generate(inputs, name, rows, rng, add, from_prior=False)
    variances = np.nan_to_num(np.sum(sums, axis=0) / len(rows), nan=1.0, posinf=1.0)
    return torch.from_numpy(np.sqrt(np.maximum(variances, _LEAST_VARIANCE * np.median(variances) + 1e-12)))


def _refuse(problems: list[str]) -> None:
    if problems:
        count = f"{len(problems)} problem{'s' * (len(problems) > 1)}"
        raise ValueError("\n- ".join([f"The wrapped model has {count}:", *problems]))


def _examine(model: Wrapped, batch: Batch, problems: list[str]) -> None:
    names = [modality.name for modality in model.modalities]
    for name in names:
        with _reporting(problems, source := model.function("encode", name)):
            if not model.encode_from(name, batch)["z"].mean.isfinite().all():
                problems.append(f"{source} {_NOT_FINITE}")
            problems += _encoder(model, name, batch)
    z = None
    with _reporting(problems, "Drawing from the posterior"):
        posterior = model.encode(batch)
        z = posterior["z"].sample()
        if not (z.isfinite().all() and posterior["z"].log_prob(z).isfinite().all()):
            z = None
            problems.append("The posterior gives draws or densities that are not finite. Keep its scale above 0.")
    if z is None:
        return
    with _reporting(problems, "The prior"):
        prior = model.prior(posterior, batch)["z"]
        if not (prior.log_prob(z).isfinite().all() and prior.sample().isfinite().all()):
            problems.append("The prior gives no density to some of the posterior's draws. Give both the same support.")
    for name in names:
        with _reporting(problems, source := model.function("decode", name)):
            problems += _decoder(model, name, source, z, batch)


def _encoder(model: Wrapped, name: str, batch: Batch) -> Iterator[str]:
    return _repeatable(model.function("encode", name), lambda rows: model.encode_from(name, _take(batch, rows))["z"])


def _misleading_decoder(model: Wrapped, name: str, z: Tensor, batch: Batch, *, density_cells: int) -> Iterator[str]:
    """List what would make a decoder's likelihoods wrong."""
    source = model.function("decode", name)

    def decode(rows: slice) -> Distribution:
        return model.distribution(name, z[rows], replace(_take(batch, rows), values={}))

    model.encode(batch)
    whole = decode(slice(None))
    if not whole.mean.isfinite().all():
        return
    if _same(whole, decode(slice(None))):
        model.encode(replace(batch, values={key: values.flip(0) for key, values in batch.values.items()}))
        if not _same(whole, decode(slice(None))):
            yield f"{source} ignores z. It must compute its answer from z, not from the cells that were last encoded."
            return
    yield from _repeatable(source, decode)
    if not whole.event_shape:
        yield from density_problems(source, decode(slice(density_cells)))


def _decoder(model: Wrapped, name: str, source: str, z: Tensor, batch: Batch) -> Iterator[str]:
    yield from (misleading := list(_misleading_decoder(model, name, z, batch, density_cells=_DENSITY_CELLS)))
    whole = model.distribution(name, z, replace(batch, values={}))
    if not whole.mean.isfinite().all():
        yield f"{source} {_NOT_FINITE}"
    elif not misleading and _same(whole, model.distribution(name, z + torch.randn_like(z), replace(batch, values={}))):
        yield f"{source} ignores z. It must compute its answer from z."
    if not model.decode({"z": z}, batch)[name].log_prob(batch.values[name]).isfinite().all():
        yield (
            f"{source} gives some of the data's values no probability. "
            "Use a distribution that allows them, or name the layer that the model reads."
        )
    if whole.sample().shape != batch.values[name].shape:
        yield f"{source} draws samples of another shape than rows × genes."


def _repeatable(source: str, run: Callable[[slice], Distribution]) -> Iterator[str]:
    """Check that a function gives a cell the same answer twice, and the same alone as among others."""
    whole = run(slice(None))
    if not whole.mean.isfinite().all():
        return
    if not _same(whole, run(slice(None))):
        yield (
            f"{source} gives another answer each time. Return the distribution itself, without drawing noise, "
            "and let dropout follow the module's training flag."
        )
    elif not all(_same(whole, run(rows), rows) for rows in (slice(2), slice(-2, None))):
        yield (
            f"What {source} gives a cell depends on the other cells in the batch. Normalise each cell by itself, "
            "and let batch normalisation use its running statistics."
        )


def density_problems(source: str, decoded: Distribution) -> Iterator[str]:
    """Sum or integrate each feature's density on a grid, and compare with the distribution's own draws and mean."""
    draws, mean = decoded.sample((_DRAWS,)), decoded.mean
    low, high = draws.amin(dim=0), draws.amax(dim=0)
    if _is_whole(draws):
        largest = 1 if decoded.has_enumerate_support and high.max() <= 1 else _grid_end(high)
        grid, step = torch.arange(largest + 1).to(mean).view(-1, 1, 1), torch.ones_like(mean)
        covered = (high <= max(1, largest // 8)) & (low >= 0)
    else:
        first, centre, third = draws.quantile(torch.tensor([0.25, 0.5, 0.75]).to(draws), dim=0)
        step = (third - first) * 2 * _GRID_REACH / _GRID_STEPS
        grid = centre + step * (torch.arange(_GRID_STEPS).to(mean).view(-1, 1, 1) - _GRID_STEPS // 2)
        # Heavy tails reach beyond the grid, and a density that is cut off at a bound may peak between its points.
        covered = (low > grid[0]) & (high < grid[-1]) & _allows(decoded, grid[0]) & _allows(decoded, grid[-1])
        covered &= step > 1e-5 * centre.abs()
        # A value that is drawn again and again, as zero is under zero inflation, has a mass that no grid can find.
        covered &= (draws.sort(dim=0).values.diff(dim=0) == 0).sum(dim=0) < _POINT_MASS
        grid = grid.where(covered, centre)
    if not covered.any():
        return
    mass, expected = torch.zeros_like(mean), torch.zeros_like(mean)
    for values in grid.split(max(1, _GRID_VALUES // mean.numel())):
        weights = decoded.log_prob(values.expand(-1, *mean.shape)).exp() * step
        mass, expected = mass + weights.sum(dim=0), expected + (weights * values).sum(dim=0)
    # Sparse features add up to nearly 1 whatever their constants, and a grid can only lose mass, so any excess counts.
    typical, highest = (
        float(mass[covered].nan_to_num(math.inf).quantile(q, interpolation="lower")) for q in (0.5, 0.99)
    )
    typical = highest if highest > 1 + _MASS_TOLERANCE else typical
    if not math.isfinite(typical) or abs(typical - 1) > _MASS_TOLERANCE:
        yield (
            f"{source} is not a normalised density: a feature's probabilities add up to {typical:.3g}, not 1. "
            "log_prob must be the full log density, with its constants and without any weight from the loss."
        )
    elif ((expected - mean).abs() > 0.1 * draws.std(dim=0) + 1e-3)[covered].float().mean() > 0.5:
        yield f"The mean that {source} reports is not that of its log_prob. Include any zero inflation in it."


def _grid_end(highest_draws: Tensor) -> int:
    """Reach eight times as far as the draws of most features do."""
    return int((8 * highest_draws.float().quantile(0.75)).clamp(_LEAST_GRID_END, _LARGEST_COUNT))


def _allows(decoded: Distribution, values: Tensor) -> Tensor:
    return torch.ones_like(values, dtype=torch.bool) if decoded.support is None else decoded.support.check(values)


def _is_whole(values: Tensor) -> bool:
    return bool((values == values.round()).all())


def _same(whole: Distribution, part: Distribution, rows: slice = slice(None)) -> bool:
    """Compare means, and variances where the distribution has them, up to rounding."""
    pairs = [(whole.mean, part.mean)]
    with contextlib.suppress(NotImplementedError):
        pairs.append((whole.variance, part.variance))
    if isinstance(whole, ContinuousBernoulli):  # whose moments magnify rounding errors near one half
        pairs = [(whole.probs, part.probs)]  # type: ignore[attr-defined]
    return all(
        torch.allclose(a[rows], b, 1e-3, 1e-4 * float(a.nan_to_num(0, 0, 0).abs().mean()), True) for a, b in pairs
    )


def _take(batch: Batch, rows: slice) -> Batch:
    groups = (batch.values, batch.library, batch.covariates)
    values, library, covariates = ({name: tensor[rows] for name, tensor in tensors.items()} for tensors in groups)
    return Batch(values, library, covariates)


@contextlib.contextmanager
def _reporting(problems: list[str], doing: str) -> Iterator[None]:
    """Note an error of the user's code as one more problem."""
    try:
        yield
    except (ValueError, TypeError, RuntimeError, KeyError, IndexError, AttributeError) as error:
        lacking = (
            "its distribution needs mean, sample and log_prob" if isinstance(error, NotImplementedError) else error
        )
        problems.append(f"{doing} failed ({type(error).__name__}): {lacking}")
