"""All that the rest of the package knows about a model. A new model family is one subclass of `Adapter`."""

import contextlib
import copy
import hashlib
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.distributions import Distribution, Normal

from vae_eval._on_disk import Data
from vae_eval.data.labels import encode
from vae_eval.data.names import listing
from vae_eval.models.likelihood import Kind, Likelihood
from vae_eval.models.runtime import sharing
from vae_eval.results.recipe import Recipe

Capability = Literal["likelihood", "prior"]


class NotFiniteError(ValueError):
    """The model's output is NaN, or otherwise no valid distribution."""

    def __str__(self) -> str:
        return (
            f"The model gives {self.args[0]}. If the data are those that it was trained on, its training diverged: "
            "train again with a lower learning rate."
        )


@dataclass(frozen=True)
class Modality:
    """One matrix that the model reads.

    It lies in `X`, a `layer` or an `obsm` entry, of the AnnData or of the MuData's modality `mod`.
    Without a `kind`, the decoder's distribution tells it.
    """

    name: str
    features: pd.Index
    kind: Kind | None = None
    layer: str | None = None
    obsm: str | None = None
    mod: str | None = None


@dataclass(frozen=True)
class Covariate:
    """An `obs` column that the model reads: numbers, or one of its `categories`."""

    key: str
    categories: pd.Index | None = None
    mod: str | None = None

    def values(self, column: pd.Series) -> np.ndarray:
        """Turn the column into what the model takes, one row per cell. Categories are matched by name."""
        if self.categories is None:
            if (
                not pd.api.types.is_numeric_dtype(column)
                or not np.isfinite(column.to_numpy(float, na_value=np.nan)).all()
            ):
                raise ValueError(
                    f"The model needs a finite number in obs[{self.key!r}] for every cell. Fill the column."
                )
            return column.to_numpy(np.int64 if pd.api.types.is_integer_dtype(column) else np.float64)
        labels, known = encode(column, f"values of obs[{self.key!r}]"), encode(self.categories)
        code_of = {known.names[code] if code >= 0 else None: place for place, code in enumerate(known.codes)}
        codes = np.array([code_of.get(name, -1) for name in (*labels.names, None)], np.int64)[labels.codes]
        if (codes < 0).any():
            raise ValueError(
                f"obs[{self.key!r}] holds {listing(column[codes < 0].unique())}, but the model knows only "
                f"{listing(self.categories, 12)}. Drop those cells, or map them with the model's query procedure."
            )
        return codes


@dataclass(frozen=True)
class Batch:
    """Some cells as tensors: `values` and total counts (cells × 1) by modality, and covariates by column.

    They are these `rows` of `data`, for an encoder that reads more of a cell than that.
    """

    values: Mapping[str, Tensor]
    library: Mapping[str, Tensor]
    covariates: Mapping[str, Tensor]
    data: Any = None
    rows: np.ndarray | None = None

    def __len__(self) -> int:
        return len(next(iter(self.library.values())))

    def repeated(self, times: int) -> Batch:
        """Repeat each cell, for decoding several latent samples of it. Decoders get no `values`."""
        library, covariates = (
            {name: tensor.repeat_interleave(times, dim=0) for name, tensor in tensors.items()}
            for tensors in (self.library, self.covariates)
        )
        return replace(self, values={}, library=library, covariates=covariates)


@dataclass(frozen=True)
class Training:
    """What a model remembers of its training.

    Attributes
    ----------
    cells
        Names of the training cells, or `None` if unknown.
    data, rows
        The data that the model holds and the training cells' rows in it, so that they are known under any name.
    vouched
        Whether `cells` cover all of the training for certain, as the user's own list is taken to. If not, they are
        verified.
    by_position
        Whether `cells` rest on row positions, which name other cells if the data were reordered since.
    doubtful
        Names of other cells that it may have been trained on, as in an earlier run.
    complete
        Whether all training used cells of `data`. If not, every cell outside them is doubtful too.
    n_cells
        How many cells the latest run trained on, or 0 if unknown.
    repeated
        Whether any training is known to have come before the latest run.
    losses, latest_run
        The training loss by epoch in nats per cell, and the epoch at which the latest run began.
    untrained
        By covariate, the codes of the categories that no training cell had, and whose weights are still random.
    note
        What limits the record of `cells`, or why they are unknown.
    labelled
        By `obs` column, the cells whose labels the model was trained on (`None`: it is not known which).
    labels_complete
        Whether all training on labels used cells of `data`. Pretraining without labels does not count.
    continued
        Whether training began from a trained model.
    history
        By epoch, any of `loss`, `reconstruction`, `kl`, `kl_weight`, `validation_reconstruction`, `validation_kl`
        and `validation_loss`.
    """

    cells: pd.Index | None = None
    data: Data | None = None
    rows: np.ndarray | None = None
    note: str = ""
    labelled: Mapping[str, pd.Index | None] = field(default_factory=dict)
    labels_complete: bool = True
    continued: bool = False
    history: pd.DataFrame | None = None
    doubtful: pd.Index = field(default_factory=lambda: pd.Index([]))
    complete: bool = True
    vouched: bool = True
    by_position: bool = False
    n_cells: int = 0
    repeated: bool = False
    losses: np.ndarray = field(default_factory=lambda: np.empty(0))
    latest_run: int = 0
    untrained: Mapping[str, np.ndarray] = field(default_factory=dict)


class Adapter(ABC):
    """A variational autoencoder, as the evaluations see it.

    Latent variables go by name: `"z"` is the embedding, and others, such as a library size, join it in the
    KL and the importance weights. Call the methods inside `evaluating`.

    Attributes
    ----------
    recipe
        The calls that would train such a model again, for advice that can be pasted.
    limits
        For each capability that the model lacks, the reason. Checks that need it are skipped.
    batch_key, label_key
        The columns that the model was set up with.
    unlabelled
        By `obs` column, the label that the model takes to mean "no label".
    decodes_lazily
        Whether `decode` leaves its last layer to `Counts`, and so can take many rows in little memory.
    may_read_labels
        Whether its training may have used labels that `training.labelled` does not list.
    reads_data
        Whether `encode` needs a batch's `data`, and so cannot run in another process.
    thread_safe
        Whether several threads may encode and decode at once, since these change nothing in the module.
    query_batches
        If the model is a reference that was extended for a query, the batches which that added.
    classes
        The labels that `classify` tells apart, if the model has a classifier.
    """

    name: str
    modalities: tuple[Modality, ...]
    covariates: tuple[Covariate, ...] = ()
    module: torch.nn.Module | None = None
    training: Training = Training()
    recipe: Recipe | None = None
    config: Mapping[str, Any] = {}
    limits: Mapping[Capability, str] = {}
    batch_key: str | None = None
    label_key: str | None = None
    unlabelled: Mapping[str, Any] = {}
    decodes_lazily: bool = False
    may_read_labels: bool = True
    reads_data: bool = False
    thread_safe: bool = False
    query_batches: pd.Index | None = None
    classes: pd.Index | None = None

    @abstractmethod
    def encode(self, batch: Batch) -> dict[str, Distribution]:
        """Return the posterior of each latent variable, over cells × dimensions."""

    @abstractmethod
    def decode(self, latents: Mapping[str, Tensor], batch: Batch) -> dict[str, Likelihood]:
        """Return each modality's likelihood, for one row of latents per row of `batch`."""

    def prior(self, posterior: Mapping[str, Distribution], batch: Batch) -> dict[str, Distribution]:
        """Return the prior of each latent variable, in the shape of its posterior."""
        return {name: Normal(torch.zeros_like(q.mean), 1.0, validate_args=False) for name, q in posterior.items()}

    def dependent_latents(
        self, latents: Mapping[str, Tensor], batch: Batch
    ) -> dict[str, tuple[Distribution, Distribution]]:
        """Return posterior and prior of the latent variables that can be drawn only once the others are."""
        return {}

    def embed(self, posterior: Mapping[str, Distribution]) -> Tensor:
        """Return the latent representation of each cell."""
        return posterior["z"].mean

    def classify(self, latent: np.ndarray) -> np.ndarray:
        """Return the chance of each of `classes`, for rows of the latent representation."""
        raise NotImplementedError

    def without_data(self) -> Adapter:
        """Return a twin that shares the weights, and can encode and decode, but holds no cells and no record."""
        twin = copy.copy(self)
        twin.training = Training()
        return twin

    @property
    def placement(self) -> dict[str, Any]:
        """The `device` and `dtype` that inputs need."""
        held = () if self.module is None else itertools.chain(self.module.parameters(), self.module.buffers())
        weight = next(filter(Tensor.is_floating_point, held), torch.empty(0))
        return {"device": weight.device, "dtype": weight.dtype}

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Switch off training mode and gradients, and afterwards restore modes and torch's random state.

        Unless the model is `thread_safe` and on the CPU, other threads wait meanwhile. So read the cells first, since
        that may need the threads of a Dask worker.
        """
        device = self.placement["device"]
        access = sharing.beside_others() if self.thread_safe and device.type == "cpu" else sharing.alone(device)
        with access, self._evaluating():
            yield

    @contextlib.contextmanager
    def _evaluating(self) -> Iterator[None]:
        try:
            with sharing.evaluation_mode(self.module), torch.no_grad():
                yield
        except ValueError as error:
            # torch's distributions check their own parameters, in a message that prints whole tensors.
            if str(error).startswith("Expected parameter"):
                problem = str(error).split(", but found")[0]
                raise NotFiniteError(f"invalid values ({problem})") from error
            raise

    def seed(self, rng: np.random.Generator | int) -> None:
        """Seed torch's draws on the model's device, inside `evaluating`."""
        sharing.seed(rng if isinstance(rng, int) else int(rng.integers(2**63)), self.placement["device"])

    def fingerprint(self) -> str | None:
        """Return a digest of the weights."""
        if self.module is None:
            return None
        digest = hashlib.sha256()
        for name, tensor in self.module.state_dict().items():
            if isinstance(tensor, Tensor):
                digest.update(name.encode() + tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().tobytes())
        return digest.hexdigest()[:16]
