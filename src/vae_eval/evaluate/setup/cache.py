"""What follows from the data and the model alone, computed once and only when needed."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from vae_eval._on_disk import Data
from vae_eval._team import Memo
from vae_eval.data.labels import Labels, encode
from vae_eval.data.names import name_hashes, obs_column
from vae_eval.data.splits import read_split
from vae_eval.evaluate.setup.embedding import Embedding, finite_embedding, read_embedding
from vae_eval.kernels import threads

if TYPE_CHECKING:
    from vae_eval.models.inputs import Inputs
    from vae_eval.models.interface import Adapter


@dataclass(frozen=True, eq=False)
class Cache:
    """Values are stored under everything that they depend on, so the order of the requests plays no part.

    With a `layer`, the PCA baseline is made from that, and not from the model's input or `X`.
    """

    data: Data
    model: Adapter | None
    layer: str | None = None
    _values: Memo = field(default_factory=Memo, repr=False)

    def get[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        """Return the value under `key`, computing it the first time. Threads that ask meanwhile wait for it."""
        return self._values.get(key, compute)

    def get_each[T](self, key: Hashable, embeddings: list[Embedding], compute: Callable[[Embedding], T]) -> list[T]:
        """Return a value for each embedding, computing those that are missing side by side."""
        return threads.run(lambda embedding: self.get((key, embedding), lambda: compute(embedding)), embeddings)

    def __contains__(self, key: Hashable) -> bool:
        return key in self._values

    @property
    def name_hashes(self) -> np.ndarray:
        """A number per cell that depends on its name alone."""
        return self.get("name hashes", lambda: name_hashes(self.data.obs_names))

    @property
    def inputs(self) -> Inputs:
        """The data as the model reads them, checked."""
        return self._inputs[0]

    @property
    def training_inputs(self) -> Inputs | None:
        """The data that the model holds, if their values are still those that it was trained on."""
        inputs, stored = self._inputs
        if stored is None or not all(stats.detected.any() for stats in stored.stats.values()):
            return None
        counts = [name for name, kind in inputs.kinds.items() if kind != "continuous"]
        return stored if all(stored.scale(name) in ("counts", "estimates") for name in counts) else None

    @property
    def _inputs(self) -> tuple[Inputs, Inputs | None]:
        return self.get("inputs", self._checked_inputs)

    def _checked_inputs(self) -> tuple[Inputs, Inputs | None]:
        if self.model is None:
            raise TypeError("Pass a trained model or, where the tool takes one, an embedding as use_rep.")
        from vae_eval.models.checking import prepare  # imports torch
        from vae_eval.models.inputs import Inputs

        inputs = Inputs(self.model, self.data)
        data = self.model.training.data
        stored = inputs if data is self.data else None if data is None else Inputs(self.model, data)
        inputs.side_by_side(lambda: inputs.stats, lambda: self.name_hashes)  # hashing keeps one thread to itself
        inputs.check(stored)
        prepare(inputs)
        return inputs, stored

    def labels(self, key: str, *, cell_types: bool = False) -> Labels:
        """Encode an `obs` column over all cells."""
        what = f"values of obs[{key!r}]"

        def compute() -> Labels:
            column = obs_column(self.data, key)
            if cell_types and self.model is not None and key in self.model.unlabelled:
                column = column.mask(column == self.model.unlabelled[key])
            return encode(column, what, cell_types=cell_types)

        return self.get((what, cell_types), compute)

    def split(self, key: str | None) -> np.ndarray | None:
        """Return each cell's role in `obs[key]`, or else in `obs["split"]` if that is a split."""
        return self.get(("split", repr(key)), lambda: read_split(self.data, key))

    def embedding(self, use_rep: str | None, rows: np.ndarray) -> Embedding:
        """Return these rows of `use_rep`, or else of the model's latent means."""

        def compute() -> Embedding:
            if use_rep is not None:
                return read_embedding(self.data, use_rep, rows)
            inputs = self.inputs
            from vae_eval.models.passes import latent_means  # imports torch

            return finite_embedding("the latent", latent_means(inputs, rows), self.data, rows)

        return self.get(("embedding", repr(use_rep), rows.tobytes()), compute)
