"""Run cells through a model: latent means, likelihoods, and denoised and generated cells.

Cells go in batches whose size depends on the model alone, and each batch has a separate stream of random
numbers. Results therefore do not depend on threads or storage.
"""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.distributions import Distribution, kl_divergence

from vae_eval.kernels.threads import spans
from vae_eval.models.inputs import Inputs
from vae_eval.models.interface import Adapter, Batch
from vae_eval.models.likelihood import Likelihood
from vae_eval.models.runtime.tensors import array
from vae_eval.models.scheduling import each_batch

_BATCH_VALUES = 2**21
_LAZY_DECODER_ROWS = 2**14
_KL_SAMPLES = 32
_CACHED_VALUES = 2**18


@dataclass(frozen=True)
class CellScores:
    """Per cell, in nats.

    `nll` is by modality, and NaN where a cell lacks it. `kl` covers every latent variable.
    `squared_error` is that of the decoder's mean, summed over features, for the modalities of continuous values.
    """

    nll: dict[str, np.ndarray]
    kl: np.ndarray
    iwae: np.ndarray
    squared_error: dict[str, np.ndarray]


class LatentUse(NamedTuple):
    """Per cell, the posterior mean of z and its KL, also by dimension where that has a closed form.

    `surprise` is the prior's log density at a prior sample minus that at a posterior sample.
    """

    means: np.ndarray
    surprise: np.ndarray
    kl: np.ndarray
    kl_by_dimension: np.ndarray | None


class Draw(NamedTuple):
    """Cells × features of one modality: the real values, and the decoder's distribution with its random generator."""

    real: np.ndarray
    likelihood: Likelihood
    rng: np.random.Generator


def batch_size(inputs: Inputs) -> int:
    """Choose how many cells to hold as dense tensors at once."""
    n_features = sum(matrix.shape[1] for matrix in inputs.matrices.values())
    return min(2048, max(32, _BATCH_VALUES // n_features))


def latent_means(inputs: Inputs, rows: np.ndarray) -> np.ndarray:
    """Return the latent representation of these cells."""
    order = np.argsort(rows)
    means = each_batch(_embed_batch, inputs, rows[order], batch_size(inputs), description="Encoding cells")
    return np.concatenate(means)[np.argsort(order)]


def encoder_reads(inputs: Inputs, rows: np.ndarray, key: str) -> bool:
    """Test whether the encoder uses a covariate, by permuting it in the first batch of these cells."""
    model = inputs.model
    size = batch_size(inputs)
    batch = next(inputs.batches(rows[:size], size))
    swapped = replace(batch, covariates={**batch.covariates, key: batch.covariates[key].roll(1, 0)})
    with model.evaluating():
        before, after = (model.embed(model.encode(cells)) for cells in (batch, swapped))
    return not torch.allclose(before, after, atol=1e-5)


def latent_use(inputs: Inputs, rows: np.ndarray, rng: np.random.Generator) -> LatentUse:
    """Compute the posterior means of z and its KL from the prior."""
    parts = each_batch(_latent_use_batch, inputs, rows, batch_size(inputs), rng)
    means, surprises, kl = map(np.concatenate, zip(*parts, strict=True))
    total, by_dimension = (kl.sum(axis=1), kl) if kl.ndim == 2 else (kl, None)
    return LatentUse(means, surprises, total, by_dimension)


def cell_scores(inputs: Inputs, rows: np.ndarray, n_samples: int, rng: np.random.Generator) -> CellScores:
    """Estimate reconstruction NLL, KL and the importance-weighted bound from `n_samples` latent draws a cell."""
    size = min(batch_size(inputs), max(1, _LAZY_DECODER_ROWS // n_samples))
    work = functools.partial(_score_batch, n_samples=n_samples, dense_rows=batch_size(inputs))
    parts = each_batch(work, inputs, rows, size, rng, "Scoring likelihoods")
    return CellScores(
        {name: np.concatenate([part.nll[name] for part in parts]) for name in parts[0].nll},
        np.concatenate([part.kl for part in parts]),
        np.concatenate([part.iwae for part in parts]),
        {name: np.concatenate([part.squared_error[name] for part in parts]) for name in parts[0].squared_error},
    )


def generate(
    inputs: Inputs,
    name: str,
    rows: np.ndarray,
    rng: np.random.Generator,
    consume: Callable[[Draw], None],
    *,
    from_prior: bool,
) -> None:
    """Draw a cell for each of these, with its library size and covariates, and z from the prior or its posterior.

    The modality `name` of each batch is handed to `consume`, in order, so that the cells are never all in memory.
    """
    model = inputs.model
    for batch in inputs.batches(rows, batch_size(inputs), "Generating cells"):
        with model.evaluating():
            stream = rng.spawn(1)[0]
            model.seed(stream)
            posterior = model.encode(batch)
            # Only z is drawn from the prior: a latent library size stays that of the real cell.
            sources = posterior | {"z": model.prior(posterior, batch)["z"]} if from_prior else posterior
            decoded = decode_sample(model, {latent: source.sample() for latent, source in sources.items()}, batch)
            consume(Draw(array(batch.values[name]), decoded[name], stream))


def denoise(
    inputs: Inputs,
    name: str,
    rows: np.ndarray,
    kept: sparse.csr_array,
    withheld: sparse.csr_array,
    n_draws: int,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Encode these cells with `kept` in place of one modality.

    Returns their latent means, and the decoder's shares of the genes at the stored entries of `withheld`, averaged over
    latent draws. A model without a usable decoder has NaN there.
    """
    model, size = inputs.model, min(batch_size(inputs), max(64, _CACHED_VALUES // kept.shape[1]))
    parts = spans(len(rows), size)
    seeds = [int(rng.integers(2**63)) for _ in parts]

    def work(number: int, whole: Batch) -> tuple[np.ndarray, np.ndarray]:
        values = torch.from_numpy(kept[parts[number]].toarray()).to(whole.values[name])
        library = values.sum(dim=1, keepdim=True)
        batch = replace(whole, values={**whole.values, name: values}, library={**whole.library, name: library})
        entries = withheld[parts[number]].tocoo()
        cells, genes = (torch.from_numpy(index).long().to(values.device) for index in (entries.row, entries.col))
        with model.evaluating():
            model.seed(seeds[number])
            posterior = model.encode(batch)
            means = array(model.embed(posterior))
            if "likelihood" in model.limits:
                return means, np.full(entries.nnz, np.nan, np.float32)
            total, places = torch.zeros(entries.nnz, device=values.device), cells * kept.shape[1] + genes
            for _ in range(n_draws):
                mean = decode_sample(model, {key: q.sample() for key, q in posterior.items()}, batch)[name].mean
                total += mean.take(places) / mean.sum(dim=1)[cells]
            return means, array(total / n_draws)

    means, shares = zip(*inputs.map_batches(work, rows, size, "Denoising cells"), strict=True)
    return np.concatenate(means), np.concatenate(shares)


def decode_sample(model: Adapter, latents: Mapping[str, Tensor], batch: Batch) -> dict[str, Likelihood]:
    """Decode latents, first drawing any variables that depend on them."""
    dependent = {name: q.sample() for name, (q, _) in model.dependent_latents(latents, batch).items()}
    return model.decode({**latents, **dependent}, batch)


def _embed_batch(model: Adapter, batch: Batch) -> np.ndarray:
    return array(model.embed(model.encode(batch)))


def _latent_use_batch(model: Adapter, batch: Batch) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    posterior = model.encode(batch)
    q, p = posterior["z"], model.prior(posterior, batch)["z"]
    kl = _exact_kl(q, p)
    if kl is None:
        draws = q.sample((_KL_SAMPLES,))
        kl = (_log_density(q, draws, 2) - _log_density(p, draws, 2)).mean(dim=0)
    surprise = _log_density(p, p.sample(), 1) - _log_density(p, q.sample(), 1)
    return array(q.mean), surprise.numpy(), kl.numpy()


def _score_batch(model: Adapter, batch: Batch, n_samples: int, dense_rows: int) -> CellScores:
    posterior = model.encode(batch)
    prior = model.prior(posterior, batch)
    draws = {name: q.sample((n_samples,)) for name, q in posterior.items()}
    log_ratio = torch.zeros(len(batch), n_samples, dtype=torch.float64)
    kl = torch.zeros(len(batch), dtype=torch.float64)
    for name, q in posterior.items():
        ratio = (_log_density(prior[name], draws[name], 2) - _log_density(q, draws[name], 2)).T
        exact = _exact_kl(q, prior[name])
        log_ratio += ratio
        kl += -ratio.mean(dim=1) if exact is None else exact.reshape(len(batch), -1).sum(dim=1)

    squared_error: dict[str, np.ndarray] = {}
    log_probs: dict[str, list[Tensor]] = {name: [] for name in batch.values}
    for samples in spans(n_samples, n_samples if model.decodes_lazily else max(1, dense_rows // len(batch))):
        latents = {name: draw[samples].transpose(0, 1).flatten(0, 1) for name, draw in draws.items()}
        repeated = batch.repeated(samples.stop - samples.start)
        for name, (q, p) in model.dependent_latents(latents, repeated).items():
            latents[name] = q.sample()
            ratio = (_log_density(p, latents[name], 1) - _log_density(q, latents[name], 1)).view(len(batch), -1)
            log_ratio[:, samples] += ratio
            kl -= ratio.sum(dim=1) / n_samples
        for name, likelihood in model.decode(latents, repeated).items():
            log_probs[name].append(likelihood.log_prob(batch.values[name]))
            if likelihood.kind == "continuous":
                errors = likelihood.mean.unflatten(0, (len(batch), -1)) - batch.values[name][:, None]
                squared_error[name] = squared_error.get(name, 0) + array(errors.square().sum(dim=(1, 2))) / n_samples

    nll = {}
    for name, parts in log_probs.items():
        log_prob = torch.cat(parts, dim=1)
        absent = (~batch.values[name].any(dim=1).cpu()) & (len(log_probs) > 1)
        log_ratio += log_prob.masked_fill(absent[:, None], 0)
        nll[name] = (-log_prob.mean(dim=1)).masked_fill(absent, math.nan).numpy()
        if name in squared_error:
            squared_error[name][absent.numpy()] = math.nan
    iwae = log_ratio.logsumexp(dim=1) - math.log(n_samples)
    return CellScores(nll, kl.numpy(), iwae.numpy(), squared_error)


def _log_density(distribution: Distribution, value: Tensor, n_leading: int) -> Tensor:
    """Sum a log density over all but the leading axes."""
    return distribution.log_prob(value).reshape(*value.shape[:n_leading], -1).sum(dim=-1).cpu().double()


def _exact_kl(q: Distribution, p: Distribution) -> Tensor | None:
    try:
        return kl_divergence(q, p).cpu().double()
    except NotImplementedError:
        return None
