"""What the evaluations of one call share, each piece computed once and only when needed."""

import copy
import dataclasses
import functools
import zlib
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, TypeVar

import anndata
import numpy as np
import pandas as pd

from vae_eval._on_disk import loaded
from vae_eval.data import labels
from vae_eval.data.matrix import Matrix, dense
from vae_eval.data.names import listing, lookup, name_hashes, obs_column, random_order
from vae_eval.data.splits import SPLIT_COLUMN, read_split
from vae_eval.evaluate import provenance
from vae_eval.evaluate.embedding import Embedding
from vae_eval.evaluate.presets import DIRECT, Preset
from vae_eval.metrics.sampling import Sample, everyone, stratified
from vae_eval.results import Result, store

if TYPE_CHECKING:
    from vae_eval.models.inputs import Inputs
    from vae_eval.models.interface import Adapter

T = TypeVar("T")
R = TypeVar("R", bound=Result)
Seed = int | np.random.Generator | None

_MAX_EMBEDDING_VALUES = 2**29


class Context:
    """The data, the model or embedding under test, the seed and the preset of one call.

    Attributes
    ----------
    sizes
        The size of every subsample taken, for the provenance.
    reserved
        Columns that have another role in this call, and so are never chosen as labels or batches.
    strata
        Labels and batches whose small groups a capped sample must hold. Set them before any cell is embedded.
    """

    def __init__(
        self,
        data: Any,
        model: Any = None,
        *,
        use_rep: str | None = None,
        key_added: str | None = None,
        rng: Seed = 0,
        preset: Preset = DIRECT,
    ) -> None:
        if not isinstance(data, anndata.AnnData) and not hasattr(data, "mod"):
            raise TypeError(f"The first argument must be an AnnData or a MuData, not {type(data).__name__}.")
        if data.n_obs == 0:
            raise ValueError("The data hold no cells. Check the filter that made them.")
        if model is not None and use_rep is not None:
            raise ValueError("Pass either a model or use_rep, not both: use_rep replaces the model.")
        store.check_key(key_added)
        store.entries(data)
        self.data, self.use_rep, self.key_added, self.preset = data, use_rep, key_added, preset
        self.seed = int(rng) if isinstance(rng, int | np.integer) else int(np.random.default_rng(rng).integers(2**63))
        if self.seed < 0:
            raise ValueError(f"rng must be a seed of 0 or more, or a Generator, not {rng}.")
        self.model: Adapter | None = None
        if model is not None:
            from vae_eval.models.resolve import adapter_for  # imports torch

            self.model = adapter_for(model, data)
        self.sizes: dict[str, int] = {}
        self.reserved: set[str] = set()
        self.strata: list[labels.Labels] = []
        self.shared: dict[Hashable, Any] = {}
        self._drawn: Sample | None = None

    def once(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Compute something the first time that any evaluation asks for it."""
        if key not in self.shared:
            self.shared[key] = compute()
        return self.shared[key]

    def rng(self, purpose: str) -> np.random.Generator:
        """Return a new generator that depends on the seed and the purpose alone, not on what ran before."""
        return np.random.default_rng([self.seed, zlib.crc32(purpose.encode())])

    @functools.cached_property
    def name_hashes(self) -> np.ndarray:
        """A number per cell that depends on its name alone."""
        return name_hashes(self.data.obs_names)

    def sample(self, rows: np.ndarray, size: int, purpose: str) -> np.ndarray:
        """Draw at most `size` of these rows, in a random order that follows the cells' names and not their places."""
        if size < len(rows):
            self.sizes[purpose] = size
        return rows[random_order(self.name_hashes[rows], self.rng(purpose))[:size]]

    @functools.cached_property
    def inputs(self) -> "Inputs":
        """The data as the model reads them, checked."""
        if self.model is None:
            raise TypeError("Pass a trained model or, where the tool takes one, an embedding as use_rep.")
        from vae_eval.models.inputs import Inputs

        inputs = Inputs(self.model, self.data)
        held = self.model.training.data
        self.shared["training inputs"] = (
            inputs if held is self.data else None if held is None else Inputs(self.model, held)
        )
        inputs.check(self.shared["training inputs"])
        return inputs

    @functools.cached_property
    def cells(self) -> np.ndarray:
        """The rows that embeddings cover, in a random order. Under the preset's cap they are the sample `drawn`."""
        rows = np.arange(self.data.n_obs)
        if self.model is not None:
            rows = rows[self.inputs.readable | ~self.ood]
        rows, cap = self.sample(rows, len(rows), "embedded cells"), self.preset.embedding_cells
        if len(rows) <= cap:
            return rows
        self._drawn = stratified(len(rows), cap, [groups.codes[rows] for groups in self.strata])
        self.sizes["embedded cells"] = cap
        if len(self._drawn) > cap:
            self.sizes["embedded cells added for small groups"] = len(self._drawn) - cap
        return rows[self._drawn.rows]

    @property
    def drawn(self) -> Sample:
        """How many of the data's cells each of `cells` stands for, and which of them are a uniform sample."""
        n_cells = len(self.cells)
        return self._drawn or everyone(n_cells)

    def widened(self) -> "Context":
        """Return a context that embeds as many cells as the preset allows for seeking neighbours among."""
        if self.drawn.whole or self.preset.neighbour_cells == self.preset.embedding_cells:
            return self
        wide = copy.copy(self)
        wide.preset = dataclasses.replace(self.preset, embedding_cells=self.preset.neighbour_cells)
        wide.sizes, wide._drawn = {}, None
        for name in ("cells", "embedding"):
            vars(wide).pop(name, None)
        return wide

    @functools.cached_property
    def default_split(self) -> np.ndarray | None:
        """Each cell's role by the column "split", unless that only shares the name of a split."""
        try:
            return read_split(self.column(SPLIT_COLUMN), SPLIT_COLUMN)
        except (KeyError, ValueError):
            return None

    @functools.cached_property
    def ood(self) -> np.ndarray:
        """Mark the cells of held-out conditions. More may be marked before any cell is embedded."""
        return np.zeros(self.data.n_obs, bool) if self.default_split is None else self.default_split == "ood"

    @functools.cached_property
    def embedding(self) -> Embedding:
        """The embedding under test: the model's latent means, or `use_rep`."""
        if self.use_rep is not None:
            return self.stored_embedding(self.use_rep)
        inputs = self.inputs
        from vae_eval.models.passes import latent_means

        return self._finite("the latent", latent_means(inputs, self.cells))

    def stored_embedding(self, key: str) -> Embedding:
        """Read an `obsm` entry, or `"X"`."""
        if isinstance(key, str) and key == "X" and key not in self.data.obsm:
            matrix = Matrix.of(self.data)
            source = matrix.source
        else:
            matrix, source = None, loaded(lookup(self.data.obsm, key, "adata.obsm"))
        source = source.to_numpy() if isinstance(source, pd.DataFrame) else source
        source = source[:, None] if len(source.shape) == 1 else source
        if len(source.shape) != 2 or source.shape[1] == 0 or np.dtype(source.dtype).kind not in "biuf":
            raise ValueError(f"{key!r} is no embedding: it must be a numeric table of cells × dimensions.")
        matrix = matrix or Matrix(source, pd.RangeIndex(source.shape[1]), key)
        if len(self.cells) * matrix.shape[1] > _MAX_EMBEDDING_VALUES:
            raise ValueError(
                f"{key!r} has {matrix.shape[1]:,} dimensions for {len(self.cells):,} cells, over the limit of "
                f"{_MAX_EMBEDDING_VALUES:,} values. Reduce it first, for instance by PCA."
            )
        if isinstance(source, np.ndarray):  # float64 is kept: it may hold a large offset
            values = np.asarray(source)[self.cells].astype(np.result_type(source.dtype, np.float32), copy=False)
        else:
            values = dense(matrix.read(self.cells))
        return self._finite(key, values)

    def column(self, key: str) -> pd.Series:
        """Return an `obs` column. In a MuData it may lie in a modality's `obs`."""
        return obs_column(self.data, key)

    def labels(self, key: str, *, cell_types: bool = False) -> labels.Labels:
        """Encode an `obs` column over all rows. Take `cells` from it to match an embedding."""
        what = f"values of obs[{key!r}]"

        def encode() -> labels.Labels:
            column = self.column(key)
            if cell_types and self.model is not None and key in self.model.unlabelled:
                column = column.mask(column == self.model.unlabelled[key])
            return labels.encode(column, what, cell_types=cell_types)

        return self.once((what, cell_types), encode)

    def label_key(self, given: str | None, result: Result) -> str | None:
        """Return the given key, else the model's, else the most customary column. A choice is noted in `result`."""
        return self._key("label_key", given, labels.CELL_TYPE_COLUMNS, result)

    def batch_key(self, given: str | None, result: Result) -> str | None:
        """Choose the batch column as `label_key` does the labels."""
        return self._key("batch_key", given, labels.BATCH_COLUMNS, result)

    def store(self, result: R) -> R:
        """Add the provenance to a finished result and its parts, and write it to the data."""
        record = provenance.describe(self)
        results: list[Result] = [result, *result.parts.values()]
        for part in results:
            part.provenance = {**record, **part.provenance}
        return store.write(self.data, result, self.key_added)

    def _key(self, argument: str, given: str | None, customs: tuple[str, ...], result: Result) -> str | None:
        result.params[argument] = given
        if given is not None:
            self.labels(given, cell_types=argument == "label_key")
            return given
        registered: Any = getattr(self.model, argument, None)
        tables = [self.data.obs, *(mod.obs for mod in getattr(self.data, "mod", {}).values())]
        options = [(registered, "the model was set up with it")] if any(registered in obs for obs in tables) else []
        options += [(key, "its name is customary") for obs in tables for key in labels.customary_columns(obs, customs)]
        for key, why in (option for option in options if option[0] not in self.reserved):
            found = self.labels(key, cell_types=argument == "label_key")
            if len(found.names) > 1 and argument == "label_key" and labels.are_numbers(found):
                result.notes[argument] = (
                    f"obs[{key!r}] was not used, since it looks like cluster numbers. "
                    f"If they are cell types, pass label_key={key!r}."
                )
            elif len(found.names) > 1:
                result.params[argument] = key
                result.notes[argument] = f"Used obs[{key!r}] as {argument}, since {why}."
                return key
        return None

    def _finite(self, name: str, values: np.ndarray) -> Embedding:
        broken = ~np.isfinite(values).all(axis=1)
        if broken.any():
            raise ValueError(
                f"There are NaN or infinite values in {name!r} for {broken.sum():,} cells "
                f"({listing(self.data.obs_names[self.cells[broken]])}). Remove those cells, or compute it again."
            )
        return Embedding(name, values)
