"""Give an unknown module the full checks only if its adapter reproduces the module's own loss, cell by cell.

scvi-tools loads a copy of a few cells and runs the module on them. Its normal noise is replaced by fixed numbers, so
that draws, and losses that are estimated from draws, can be compared exactly.
"""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from anndata import AnnData
from scvi.module.base import BaseModuleClass
from torch import Tensor
from torch.distributions import Distribution, kl_divergence
from torch.overrides import TorchFunctionMode

from vae_eval._on_disk import Data
from vae_eval.data.names import name_hashes
from vae_eval.data.storage.matrix import Matrix
from vae_eval.models.checking import density_problems
from vae_eval.models.inputs import Inputs
from vae_eval.models.interface import Batch
from vae_eval.models.likelihood import likelihood_of
from vae_eval.models.scvi_tools.any_module import AnyModule, posteriors
from vae_eval.models.scvi_tools.base import ScviTools
from vae_eval.models.scvi_tools.latent_only import Unknown, copy_of, isolated, matrix_fields, unknown_limits

_CELLS = 128
_TOLERANCE = 1e-3  # of the mean size of a term, which leaves room for the epsilons that keep a loss finite
_ROUNDING = 1e-5
_SOFTMAX_TOLERANCE = 0.05  # the mean of a logistic-normal latent is estimated from draws on both sides


class _Mismatch(Exception):
    """Why the adapter does not describe the module, as a clause."""


class _Own(NamedTuple):
    """What the module itself gives for the trial cells."""

    posterior: Distribution
    z: Tensor | None
    reconstruction: Tensor
    kl: Tensor
    has_global_kl: bool


def admit(model: Any, data: Data, family: type[AnyModule]) -> ScviTools:
    """Adapt a model as a `family`, with as much of encoder, decoder and prior as passes the trial."""
    if not isinstance(model.module, BaseModuleClass):
        return Unknown(model, "it is no BaseModuleClass, and so has no inference, generative and loss to run")
    if matrix_fields(model) != ["X"] or not isinstance(data, AnnData):
        return Unknown(model, "it does not read just one matrix of an AnnData")
    cells = _trial_cells(AnyModule(model), data)
    try:
        with _as_mismatch("running it on a few cells"):
            adapter, batches, own = _try_encoder(model, cells, family)
    except _Mismatch as mismatch:
        return Unknown(model, str(mismatch))
    try:
        with adapter.evaluating(), _as_mismatch("decoding from z, the library size and the covariates alone"):
            _try_decoder(adapter, batches, own)
    except _Mismatch as mismatch:
        if not hasattr(model, "get_latent_representation"):  # so nothing shows that its encoder was even trained
            return Unknown(model, str(mismatch))
        adapter.limits = unknown_limits(model, str(mismatch))
        adapter.logs_terms = adapter.decodes_lazily = False
    return adapter


def _trial_cells(adapter: AnyModule, data: AnnData) -> AnnData:
    """Copy a few cells with values, and deal out every category that the model knows among them."""
    modality = adapter.modalities[0]
    cells = copy_of(data, np.sort(np.argsort(name_hashes(data.obs_names))[:_CELLS]), [modality])
    if modality.layer is None or modality.layer in cells.layers:
        totals = np.ravel(abs(Matrix.of(cells, modality.layer).source).sum(axis=1))
        cells = cells[totals > 0].copy() if 1 < np.count_nonzero(totals > 0) < len(totals) else cells
    rng, ranks = np.random.default_rng(0), name_hashes(cells.obs_names).argsort().argsort()
    for column in (*adapter.covariates, *adapter.other_columns.values()):
        if column.categories is not None:
            cells.obs[column.key] = column.categories[rng.permutation(len(ranks))[ranks] % len(column.categories)]
    return cells


def _try_encoder(model: Any, cells: AnnData, family: type[AnyModule]) -> tuple[AnyModule, list[Batch], _Own]:
    """Build the adapter with the columns that the module needs, and hold its latent against the model's own."""
    adapter = family(model)
    with adapter.evaluating(), isolated(model) as twin:
        loaded = next(iter(twin._make_data_loader(twin._validate_anndata(cells), batch_size=cells.n_obs)))
        own = _run(adapter, loaded)
        given = twin.get_latent_representation(cells) if hasattr(twin, "get_latent_representation") else None

        def matters(field: str) -> bool:
            other = _run(adapter, {**loaded, field: loaded[field].roll(1, 0)})
            pairs = (own.posterior.mean, other.posterior.mean), *zip(own[2:4], other[2:4], strict=True)
            return not all(torch.allclose(a, b, rtol=_ROUNDING / 10, equal_nan=True) for a, b in pairs)

        reads = [field for field in adapter.other_columns if field in loaded and matters(field)]
    adapter = family(model, reads)
    adapter.may_read_labels = adapter.has_other_fields
    # In two halves, which shows up a module that mixes cells, or that decodes what it last encoded.
    batches = list(Inputs(adapter, cells).batches(np.arange(cells.n_obs), -(-cells.n_obs // 2)))
    with adapter.evaluating(), _FixedNoise():
        encoded = [adapter.encode(batch) for batch in batches]
    means = torch.cat([posterior["z"].mean for posterior in encoded])
    _require("its posterior depends on more than a cell's own values and covariates", [means], own.posterior.mean)
    if given is not None:
        with adapter.evaluating():
            ours = torch.cat([adapter.embed(posterior) for posterior in encoded])
        tolerance = _SOFTMAX_TOLERANCE if getattr(adapter.module, "latent_distribution", None) == "ln" else _TOLERANCE
        theirs = torch.from_numpy(np.array(given, np.float32))
        _require("get_latent_representation does not give the mean of qz", [ours], theirs, tolerance)
    return adapter, batches, own


def _try_decoder(adapter: AnyModule, batches: list[Batch], own: _Own) -> None:
    """Hold the adapter's draw, likelihood and KL against the module's own."""
    if own.has_global_kl:
        raise _Mismatch("its loss has a global KL, of latent variables that all cells share")
    with _FixedNoise():
        encoded = [adapter.encode(batch) for batch in batches]
        draws = [{name: q.sample() for name, q in posterior.items()} for posterior in encoded]
        blind = [replace(batch, values={}) for batch in batches]
        decoded = [adapter.distribution(draw, batch) for draw, batch in zip(draws, blind, strict=True)]
    if not isinstance(px := decoded[0], Distribution) or px.event_shape:
        raise _Mismatch("generative does not give px, a distribution of each feature")
    kind = likelihood_of(px).kind
    adapter.modalities = (replace(adapter.modalities[0], kind=kind),)
    if own.z is not None:
        _require("its z is not a draw from qz", [torch.cat([adapter.transform(draw["z"]) for draw in draws])], own.z)

    nll, kl = [], []
    with _FixedNoise():
        for posterior, draw, batch, covariates in zip(encoded, draws, batches, blind, strict=True):
            nll.append(-adapter.decode(draw, covariates)["X"].log_prob(batch.values["X"])[:, 0])
            prior = adapter.prior(posterior, batch)
            terms = [_kl_estimates(q, prior[name], draw[name]) for name, q in posterior.items()]
            kl.append(torch.stack([torch.stack(choice).sum(dim=0) for choice in itertools.product(*terms)]))
    _require("its reconstruction loss is not -log px", [torch.cat(nll)], own.reconstruction, unit="nats")
    _require("its KL is not that of qz from pz", list(torch.cat(kl, dim=1)), own.kl, unit="nats")

    # The checks go on to average and to draw, which the loss never did.
    if prior["z"].sample().shape != draw["z"].shape or px.sample().shape != px.mean.shape:
        raise _Mismatch("pz or px draws values of the wrong shape")
    if not type(px).__module__.startswith(("torch.", "scvi.")):
        first = next(Inputs(adapter, batches[0].data).batches(np.arange(2), 2))
        px = adapter.distribution({name: values[:2] for name, values in draws[0].items()}, first)
        if problem := next(density_problems("px", px), None):
            raise _Mismatch(problem[0].lower() + problem[1:].removesuffix("."))


def _run(adapter: AnyModule, loaded: Mapping[str, Tensor]) -> _Own:
    """Run the module as its training did, but in evaluation mode."""
    placement = adapter.placement
    tensors = {
        field: values.clone().to(placement["device"], placement["dtype"] if values.is_floating_point() else None)
        for field, values in loaded.items()
    }
    adapter.seed(np.random.default_rng(0))
    with _FixedNoise():
        inferred, _, loss = adapter.module(tensors)
    if (posterior := posteriors(inferred).get("z")) is None:
        raise _Mismatch("inference does not give qz, the posterior of z")
    has_global_kl = any(torch.as_tensor(term).nan_to_num().any() for term in loss.kl_global.values())
    terms = (_plain(sum(terms.values())) for terms in (loss.reconstruction_loss, loss.kl_local))
    return _Own(posterior, inferred.get("z"), next(terms), next(terms), has_global_kl)


def _kl_estimates(q: Distribution, p: Distribution, draw: Tensor) -> list[Tensor]:
    """List what a loss may take for each cell's KL: the estimate from the draw, and the closed form."""

    def by_cell(terms: Tensor) -> Tensor:
        return _plain(terms).reshape(len(draw), -1).sum(dim=1)

    estimates = [by_cell(q.log_prob(draw)) - by_cell(p.log_prob(draw))]
    with contextlib.suppress(NotImplementedError):
        estimates.append(by_cell(kl_divergence(q, p)))
    return estimates


def _require(
    problem: str, options: list[Tensor], theirs: Tensor, tolerance: float = _TOLERANCE, unit: str = ""
) -> None:
    """Raise unless one of our `options` equals theirs. A diverged model agrees, and is left for the verdict to name."""
    theirs = _plain(theirs)
    if options[0].shape != theirs.shape:
        raise _Mismatch(f"{problem}, having shape {tuple(theirs.shape)} for {len(options[0])} cells")
    gap = min(
        float((ours - theirs).abs().where(ours.isfinite() | theirs.isfinite(), 0).nan_to_num(np.inf, np.inf).mean())
        for ours in map(_plain, options)
    )
    if gap > tolerance * float(theirs.nan_to_num(0, 0, 0).abs().mean()) + _ROUNDING:
        raise _Mismatch(f"{problem} (they differ by {gap:.3g} {unit} per cell)" if unit else problem)


def _plain(values: Any) -> Tensor:
    return torch.as_tensor(values).cpu().double()


@contextlib.contextmanager
def _as_mismatch(doing: str) -> Iterator[None]:
    """The module is someone else's code, which may fail in any way."""
    try:
        yield
    except _Mismatch:
        raise
    except Exception as error:
        raise _Mismatch(f"{doing} failed ({type(error).__name__}: {str(error)[:200]})") from error


class _FixedNoise(TorchFunctionMode):
    """Replace standard normal noise by numbers that depend on the place along the last axis alone."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        drawn = function(*args, **kwargs)
        if function in (torch.randn, torch.randn_like):
            given = {}
        elif function in (torch.normal, Tensor.normal_):
            given = dict(zip(("mean", "std"), args[function is Tensor.normal_ :], strict=False)) | kwargs
        else:
            return drawn
        noise = torch.linspace(-1.3, 0.9, drawn.shape[-1] if drawn.ndim else 1).to(drawn)
        return drawn.copy_((given.get("mean", 0) + given.get("std", 1) * noise).expand_as(drawn))
