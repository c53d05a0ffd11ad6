"""Any torch VAE, given as an encoder and a decoder function, or one of each per modality."""

import contextlib
import copy
import random
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.distributions import Distribution, Independent, Normal

from vae_eval._on_disk import Data
from vae_eval.data.names import listing, obs_column
from vae_eval.models.history import tidy_history
from vae_eval.models.interface import Adapter, Batch, Covariate, Modality, Training
from vae_eval.models.likelihood import Likelihood, likelihood_of
from vae_eval.models.multimodal import Multimodal

Covariates = Mapping[str, Tensor]
Encoder = Callable[[Tensor, Covariates], Distribution]
Decoder = Callable[[Tensor, Covariates, Tensor], Distribution | Tensor]
Prior = Distribution | Callable[[Covariates], Distribution]
Fusion = Callable[[Mapping[str, Distribution], Mapping[str, Tensor]], Distribution]


def wrap(
    encode: Encoder | Mapping[str, Encoder],
    decode: Decoder | Mapping[str, Decoder],
    *,
    var_names: Iterable[str] | Mapping[str, Iterable[str]],
    train_cells: Iterable[str] | None = None,
    module: torch.nn.Module | None = None,
    covariates: Sequence[str] | Mapping[str, Sequence[Any] | None] = (),
    layer: str | Mapping[str, str] | None = None,
    prior: Prior | None = None,
    history: pd.DataFrame | Mapping[str, Sequence[float]] | None = None,
    fuse: Fusion | None = None,
    decodes_means: bool = False,
) -> Adapter:
    """Make any torch VAE acceptable to the tools.

    For a MuData, give `encode`, `decode` and `var_names` (and `layer`, if any) as dictionaries by modality.
    Every tool first checks the functions for the mistakes that would make its scores wrong.

    Parameters
    ----------
    encode
        `encode(x, covariates)` returns the distribution q(z | x), for raw values `x`, cells × genes.
    decode
        `decode(z, covariates, library)` returns the distribution p(x | z), for `z`, rows × dimensions, and
        total counts `library`, rows × 1. Several samples of a cell come as several rows.
    var_names
        The genes that the model reads, in its order. The data are matched to them by name.
    train_cells
        Names of the cells that it was trained on. Without them, held-out cells come from the split column, and
        must be verified or vouched for.
    module
        The torch module, for the device and dtype of the inputs and a fingerprint of the weights.
    covariates
        The `obs` columns that the functions get, as tensors with one value per row. Numbers stay numbers and
        categories become integer codes. Map each column to its categories, in the order of their codes, to have
        them matched by name. In a plain list, the codes are those of `obs[column].astype("category")`, which needs
        all `train_cells` to be in the data.
    layer
        The layer that the model reads in place of `X`.
    prior
        The prior on z, or a function of the covariates that returns it. By default a standard normal.
    history
        Curves by epoch, with any of the columns `loss`, `reconstruction`, `kl`, `kl_weight`, and the first three
        with the prefix `validation_`. Common spellings, such as `train_loss` or `val_loss`, are understood.
    fuse
        With several modalities, `fuse(posteriors, present)` returns the joint q(z | all x), from each modality's
        posterior and its mask of measured cells. By default, normal posteriors are weighted by their precision.
    decodes_means
        Whether `decode` returns a tensor of means, as in a model trained on squared error. Normal noise is then put
        around them, with each gene's standard deviation estimated from the errors on the training cells.

    Returns
    -------
    The model, to pass to any tool.

    Examples
    --------
    >>> from torch.distributions import Normal, Poisson
    >>> encode = lambda x, covariates: Normal(x[:, :2].log1p(), 1.0)
    >>> decode = lambda z, covariates, library: Poisson(library * z.sigmoid().repeat(1, 50) / 100)
    >>> train_cells = adata.obs_names[adata.obs["split"] == "train"]
    >>> model = ve.models.wrap(encode, decode, var_names=adata.var_names, train_cells=train_cells)
    """
    if isinstance(encode, Mapping):
        parts = _parts_by_modality(encode, decode, var_names, layer)
    elif isinstance(var_names, Mapping) or isinstance(layer, Mapping) or fuse is not None:
        raise TypeError("For several modalities, encode and decode must be dictionaries of one function per modality.")
    else:
        parts = [_part(None, encode, decode, var_names, layer)]
    if isinstance(covariates, Mapping):
        columns = [Covariate(key, None if known is None else pd.Index(known)) for key, known in covariates.items()]
    else:
        columns = [Covariate(key) for key in ([covariates] if isinstance(covariates, str) else covariates or ())]
    training = Training(
        cells=None if train_cells is None else _names(train_cells, "train_cells"),
        history=None if history is None else tidy_history(history),
    )
    return Wrapped(parts, fuse or _weigh_by_precision, tuple(columns), module, prior, training, decodes_means)


class _Part(NamedTuple):
    modality: Modality
    encode: Encoder
    decode: Decoder


def _part(mod: str | None, encode: Any, decode: Any, var_names: Any, layer: str | None) -> _Part:
    if not callable(encode) or not callable(decode):
        raise TypeError("encode and decode must be functions that return torch distributions.")
    genes = _names(var_names, "var_names")
    if genes.has_duplicates:
        raise ValueError(f"var_names repeats {listing(genes[genes.duplicated()].unique())}. Make the names unique.")
    return _Part(Modality(mod or "X", genes, layer=layer, mod=mod), encode, decode)


def _parts_by_modality(encode: Mapping[str, Encoder], decode: Any, var_names: Any, layer: Any) -> list[_Part]:
    layers = layer if isinstance(layer, Mapping) else dict.fromkeys(encode, layer)
    for argument, given in (("decode", decode), ("var_names", var_names), ("layer", dict.fromkeys([*encode, *layers]))):
        if not isinstance(given, Mapping):
            raise TypeError(f"encode is a dictionary by modality, so {argument} must be one too.")
        if not given or set(given) != set(encode):
            raise ValueError(
                f"encode names the modalities {listing(encode)}, but {argument} names {listing(given)}. "
                "Give both the same keys of mdata.mod."
            )
    return [_part(mod, encode[mod], decode[mod], var_names[mod], layers.get(mod)) for mod in encode]


class Wrapped(Multimodal):
    """The adapter that `wrap` returns. `noise` has the standard deviations for decoders that return only means."""

    def __init__(
        self,
        parts: Sequence[_Part],
        fuse: Fusion,
        covariates: tuple[Covariate, ...],
        module: torch.nn.Module | None,
        prior: Prior | None,
        training: Training,
        decodes_means: bool,
    ) -> None:
        self._parts = {part.modality.name: part for part in parts}
        self._fuse = fuse
        self._prior = prior
        self.noise = dict.fromkeys(self._parts, torch.ones(())) if decodes_means else {}
        self.modalities = tuple(part.modality for part in parts)
        self.covariates = covariates
        self.training = training
        self.module = module
        self.name = "wrapped model" if module is None else f"wrapped {type(module).__name__}"
        layers = {modality.name: modality.layer for modality in self.modalities}
        self.config = {"covariates": [covariate.key for covariate in covariates], "layers": layers}

    def for_data(self, data: Data) -> Wrapped:
        """Return a twin for one call, whose covariates have these data's categories where the user listed none."""
        twin = copy.copy(self)
        twin.covariates = tuple(_with_categories(covariate, data, self.training.cells) for covariate in self.covariates)
        twin.noise = dict(self.noise)
        return twin

    def encode(self, batch: Batch) -> dict[str, Distribution]:
        """Call the user's encoder, or fuse what each modality's encoder gives."""
        posteriors = {name: self.encode_from(name, batch)["z"] for name in self._parts}
        if len(posteriors) == 1:
            return {"z": posteriors.popitem()[1]}
        sizes = {name: q.mean.shape[1] for name, q in posteriors.items()}
        if len(set(sizes.values())) > 1:
            raise ValueError(f"The encoders must share one latent space, but their dimensions are {sizes}.")
        present = {name: values.any(dim=1) for name, values in batch.values.items()}
        return {"z": _posterior(self._fuse(posteriors, present), "fuse", len(batch))}

    def encode_from(self, name: str, batch: Batch) -> dict[str, Distribution]:
        """Call one modality's encoder."""
        # A copy, since the function may normalise its input in place.
        values = batch.values[name].clone()
        if len(self._parts) > 1:  # a cell that lacks the modality is masked later, and must not divide by zero now
            values[~values.any(dim=1)] = 1
        output = self._parts[name].encode(values, batch.covariates)
        return {"z": _posterior(output, self.function("encode", name), len(batch))}

    def decode(self, latents: Mapping[str, Tensor], batch: Batch) -> dict[str, Likelihood]:
        """Call the user's decoders."""
        return {name: likelihood_of(self.distribution(name, latents["z"], batch)) for name in self._parts}

    def distribution(self, name: str, z: Tensor, batch: Batch) -> Distribution:
        """Return what one modality's decoder gives."""
        part, library, source = self._parts[name], batch.library[name], self.function("decode", name)
        if len(self._parts) > 1:
            library = library.where(library != 0, 1)
        decoded = part.decode(z, batch.covariates, library)
        if isinstance(decoded, Tensor) and name in self.noise:
            decoded = Normal(decoded, self.noise[name].to(decoded))
        output = _unwrapped(decoded, source)
        shape, wanted = _shape(output), (len(batch), len(part.modality.features))
        if shape != wanted:
            raise ValueError(
                f"{source} must describe rows × genes, here {wanted}, but gave shape {shape}. Check var_names."
            )
        return output

    def function(self, argument: str, name: str) -> str:
        """Name one of the user's functions for a message."""
        return argument if len(self._parts) == 1 else f"{argument}[{name!r}]"

    def prior(self, posterior: Mapping[str, Distribution], batch: Batch) -> dict[str, Distribution]:
        """Return the user's prior, spread over the cells."""
        if self._prior is None:
            return super().prior(posterior, batch)
        prior = _unwrapped(
            self._prior if isinstance(self._prior, Distribution) else self._prior(batch.covariates), "prior"
        )
        shape, own = _shape(posterior["z"]), _shape(prior)
        fits = all(size in (1, wanted) for size, wanted in zip(own[::-1], shape[::-1], strict=False))
        if len(own) > 2 or not fits or prior.event_shape not in ((), shape[1:]):
            raise ValueError(
                f"The prior has shape {own}, which does not fit {shape[0]} cells in {shape[1]} latent dimensions. "
                "Give it the size of the latent."
            )
        return {"z": prior.expand(shape[: len(shape) - len(prior.event_shape)])}

    @contextlib.contextmanager
    def _evaluating(self) -> Iterator[None]:
        """Also protect modules that the functions call but `module` does not hold, and the other random states."""
        caught: set[torch.nn.Module] = set()
        thread, states = threading.get_ident(), (np.random.get_state(), random.getstate())

        def catch(part: torch.nn.Module, _: Any) -> None:
            if part.training and threading.get_ident() == thread:
                caught.add(part)
                part.training = False

        try:
            with super()._evaluating(), torch.nn.modules.module.register_module_forward_pre_hook(catch):
                yield
        finally:
            for part in caught:
                part.training = True
            np.random.set_state(states[0])
            random.setstate(states[1])


def _with_categories(covariate: Covariate, data: Data, train_cells: pd.Index | None) -> Covariate:
    """Subsetting drops unused categories and shifts the codes of the rest, so the training cells must all be here."""
    column = obs_column(data, covariate.key, "adata.obs, where the model needs it")
    if covariate.categories is not None or pd.api.types.is_numeric_dtype(column):
        return covariate
    categories = column.astype("category").cat.categories
    if train_cells is None or not train_cells.isin(data.obs_names).all():
        raise ValueError(
            f"The codes of obs[{covariate.key!r}] are unknown, since these data may lack some of the categories that "
            "the model was trained on. List them all in the order of their codes, as in "
            f"wrap(..., covariates={{{covariate.key!r}: [{listing(categories, 3)}, ...]}})."
        )
    return Covariate(covariate.key, categories)


def _weigh_by_precision(posteriors: Mapping[str, Distribution], present: Mapping[str, Tensor]) -> Distribution:
    """Multiply the measured modalities' normal posteriors. A cell without any gets a standard normal."""
    if not all(isinstance(q, Normal) for q in posteriors.values()):
        raise TypeError("Only Normal posteriors are fused by default. Say how to combine yours with fuse=.")
    precisions = torch.stack([present[name][:, None] / q.variance for name, q in posteriors.items()])
    total = precisions.sum(dim=0)
    total = total.where(total > 0, 1)
    return Normal((precisions * torch.stack([q.mean for q in posteriors.values()])).sum(dim=0) / total, total.rsqrt())


def _shape(distribution: Distribution) -> tuple[int, ...]:
    # scvi-tools' protein mixture declares no shape of its own.
    return tuple(distribution.batch_shape + distribution.event_shape or distribution.mean.shape)


def _posterior(output: Any, source: str, n_cells: int) -> Distribution:
    posterior = _unwrapped(output, source)
    shape = _shape(posterior)
    if len(shape) != 2 or shape[0] != n_cells:
        raise ValueError(f"{source} must describe cells × dimensions, but gave shape {shape} for {n_cells} cells.")
    return posterior


def _unwrapped(output: Any, source: str) -> Distribution:
    if not isinstance(output, Distribution):
        raise TypeError(
            f"{source} must give a torch distribution, such as Normal(mean, sd), not {type(output).__name__}. "
            "For a decoder that returns only means, pass decodes_means=True to ve.models.wrap."
        )
    return output.base_dist if isinstance(output, Independent) else output


def _names(names: Iterable[str], argument: str) -> pd.Index:
    index = pd.Index([names] if isinstance(names, str) else list(names))
    if isinstance(names, str) or index.empty or index.inferred_type != "string":
        raise TypeError(
            f"{argument} must be a list of names, not positions or a mask: pass, say, adata.obs_names[mask]."
        )
    return index
