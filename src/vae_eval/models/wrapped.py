"""Any torch VAE, given as an encoder and a decoder function."""

import contextlib
import random
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.distributions import Distribution, Independent

from vae_eval.data.names import listing
from vae_eval.models.history import tidy_history
from vae_eval.models.interface import Adapter, Batch, Covariate, Modality, Training
from vae_eval.models.likelihood import Likelihood, likelihood_of

Covariates = Mapping[str, Tensor]
Encoder = Callable[[Tensor, Covariates], Distribution]
Decoder = Callable[[Tensor, Covariates, Tensor], Distribution]
Prior = Distribution | Callable[[Covariates], Distribution]


def wrap(
    encode: Encoder,
    decode: Decoder,
    *,
    var_names: Iterable[str],
    train_cells: Iterable[str] | None = None,
    module: torch.nn.Module | None = None,
    covariates: Sequence[str] | Mapping[str, Sequence[Any] | None] = (),
    layer: str | None = None,
    prior: Prior | None = None,
    history: pd.DataFrame | Mapping[str, Sequence[float]] | None = None,
) -> Adapter:
    """Make any torch VAE acceptable to the tools.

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
        Names of the cells that it was trained on. Without them, held-out cells come from the split column.
    module
        The torch module, for the device and dtype of the inputs and a fingerprint of the weights.
    covariates
        The `obs` columns that the functions get, as tensors with one value per row. Numbers stay numbers and
        categories become integer codes. Map each column to its categories, in the order of their codes, to have
        them matched by name; in a plain list, the codes are those of `obs[column].astype("category")`.
    layer
        The layer that the model reads in place of `X`.
    prior
        The prior on z, or a function of the covariates that returns it. By default a standard normal.
    history
        Curves by epoch, with any of the columns `loss`, `reconstruction`, `kl`, `kl_weight`, and the first three
        with the prefix `validation_`. Common spellings, such as `train_loss` or `val_loss`, are understood.

    Examples
    --------
    >>> model = ve.models.wrap(net.encode, net.decode, var_names=adata.var_names, train_cells=train.obs_names)
    >>> ve.tl.gates(adata, model)
    """
    if not callable(encode) or not callable(decode):
        raise TypeError("encode and decode must be functions that return torch distributions.")
    genes = _names(var_names, "var_names")
    if genes.has_duplicates:
        raise ValueError(f"var_names repeats {listing(genes[genes.duplicated()].unique())}. Make the names unique.")
    if isinstance(covariates, Mapping):
        columns = [
            _Column(key) if known is None else Covariate(key, pd.Index(known)) for key, known in covariates.items()
        ]
    else:
        columns = [_Column(key) for key in ([covariates] if isinstance(covariates, str) else covariates or ())]
    training = Training(
        cells=None if train_cells is None else _names(train_cells, "train_cells"),
        history=None if history is None else tidy_history(history),
    )
    return Wrapped(encode, decode, Modality("X", genes, layer=layer), tuple(columns), module, prior, training)


class _Column(Covariate):
    """A covariate whose categories, if it has any, are the data's own."""

    def values(self, column: pd.Series) -> np.ndarray:
        known = None if pd.api.types.is_numeric_dtype(column) else column.astype("category").cat.categories
        return Covariate(self.key, known).values(column)


class Wrapped(Adapter):
    """The adapter that `wrap` returns."""

    def __init__(
        self,
        encode: Encoder,
        decode: Decoder,
        modality: Modality,
        covariates: tuple[Covariate, ...],
        module: torch.nn.Module | None,
        prior: Prior | None,
        training: Training,
    ) -> None:
        self._encode, self._decode, self._prior = encode, decode, prior
        self.modalities, self.covariates, self.training = (modality,), covariates, training
        self.module = module
        self.name = "wrapped model" if module is None else f"wrapped {type(module).__name__}"
        self.config = {"covariates": [covariate.key for covariate in covariates], "layer": modality.layer}

    def encode(self, batch: Batch) -> dict[str, Distribution]:
        """Call the user's encoder."""
        # A copy, since the function may normalise its input in place.
        posterior = _unwrapped(self._encode(batch.values["X"].clone(), batch.covariates), "encode")
        shape = posterior.batch_shape + posterior.event_shape
        if len(shape) != 2 or shape[0] != len(batch):
            raise ValueError(
                f"encode must describe cells × dimensions, but gave shape {tuple(shape)} for {len(batch)} cells."
            )
        return {"z": posterior}

    def decode(self, latents: Mapping[str, Tensor], batch: Batch) -> dict[str, Likelihood]:
        """Call the user's decoder."""
        found = _unwrapped(self._decode(latents["z"], batch.covariates, batch.library["X"]), "decode")
        shape, wanted = tuple(found.batch_shape + found.event_shape), (len(batch), len(self.modalities[0].features))
        if shape != wanted:
            raise ValueError(
                f"decode must describe rows × genes, here {wanted}, but gave shape {shape}. Check var_names."
            )
        return {"X": likelihood_of(found)}

    def prior(self, posterior: Mapping[str, Distribution], batch: Batch) -> dict[str, Distribution]:
        """Return the user's prior, spread over the cells."""
        if self._prior is None:
            return super().prior(posterior, batch)
        prior = _unwrapped(
            self._prior if isinstance(self._prior, Distribution) else self._prior(batch.covariates), "prior"
        )
        shape = posterior["z"].mean.shape
        return {"z": prior.expand(shape[: len(shape) - len(prior.event_shape)])}

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Also protect modules that the functions call but `module` does not hold, and the other random states."""
        caught: set[torch.nn.Module] = set()
        thread, states = threading.get_ident(), (np.random.get_state(), random.getstate())

        def catch(part: torch.nn.Module, _: Any) -> None:
            if part.training and threading.get_ident() == thread:
                caught.add(part)
                part.training = False

        try:
            with super().evaluating(), torch.nn.modules.module.register_module_forward_pre_hook(catch):
                yield
        finally:
            for part in caught:
                part.training = True
            np.random.set_state(states[0])
            random.setstate(states[1])


def _unwrapped(found: Any, source: str) -> Distribution:
    if not isinstance(found, Distribution):
        raise TypeError(
            f"{source} must give a torch.distributions.Distribution, such as Normal(mean, sd), not {type(found).__name__}."
        )
    return found.base_dist if isinstance(found, Independent) else found


def _names(names: Iterable[str], argument: str) -> pd.Index:
    index = pd.Index([names] if isinstance(names, str) else list(names))
    if isinstance(names, str) or index.empty or index.inferred_type != "string":
        raise TypeError(
            f"{argument} must be a list of names, not positions or a mask: pass, say, adata.obs_names[mask]."
        )
    return index
