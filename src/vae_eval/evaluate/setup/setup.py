"""One call, resolved: its arguments, its held-out cells and its samples."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from vae_eval._on_disk import Data
from vae_eval.data.labels import Labels
from vae_eval.evaluate.setup.cache import Cache
from vae_eval.evaluate.setup.conditions import ScreenKeys
from vae_eval.evaluate.setup.embedding import Embedding
from vae_eval.evaluate.setup.holdout.claimed import Holdout, claimed_holdout, held_out_conditions
from vae_eval.evaluate.setup.holdout.labels import has_memorised, labels_seen_in_training
from vae_eval.evaluate.setup.holdout.verification import verify
from vae_eval.evaluate.setup.presets import Preset
from vae_eval.evaluate.setup.streams import Stream, Streams
from vae_eval.metrics.integration.mixing import CLOSE
from vae_eval.metrics.stats.sampling import Sample, stratified

if TYPE_CHECKING:
    from vae_eval.models.inputs import Inputs
    from vae_eval.models.interface import Adapter


@dataclass(frozen=True, eq=False)
class Shared:
    """What the candidates of a comparison have in common, so that their scores can be paired.

    Attributes
    ----------
    cells, labels_seen
        Masks of the cells that every candidate can embed, and of those whose labels any saw in training.
    cache, n_components
        The candidate whose inputs the PCA is made from, and the components that the widest candidate needs.
    """

    cells: np.ndarray
    cache: Cache
    labels_seen: np.ndarray | None = None
    n_components: int = 0


@dataclass(frozen=True, eq=False)
class Setup:
    """All that an evaluation may depend on. `resolve` makes it, and every property follows from its fields.

    Attributes
    ----------
    query
        The `obs` column and the values in it that mark a query, if the call names one.
    notes
        How the keys that the user left out were chosen, by argument.
    sizes
        A log of the samples' sizes for the provenance, which evaluations add to and never read.
    """

    cache: Cache
    seed: int
    preset: Preset
    use_rep: str | None = None
    label_key: str | None = None
    batch_key: str | None = None
    split_key: str | None = None
    trust_split: bool = False
    screen: ScreenKeys | None = None
    query: tuple[str, object] | None = None
    key_added: str | None = None
    notes: Mapping[str, str] = field(default_factory=dict)
    shared: Shared | None = None
    sizes: dict[str, int] = field(default_factory=dict)

    @property
    def data(self) -> Data:
        """The user's AnnData or MuData."""
        return self.cache.data

    @property
    def model(self) -> Adapter | None:
        """The model under test, if there is one."""
        return self.cache.model

    @property
    def inputs(self) -> Inputs:
        """The data as the model reads them."""
        return self.cache.inputs

    @property
    def shared_cache(self) -> Cache:
        """Where the PCAs and their scores are kept, for all candidates of a comparison."""
        return self.shared.cache if self.shared else self.cache

    @property
    def labels(self) -> Labels | None:
        """The cell types of all cells."""
        return None if self.label_key is None else self.shared_cache.labels(self.label_key, cell_types=True)

    @property
    def batches(self) -> Labels | None:
        """The batches of all cells."""
        return None if self.batch_key is None else self.cache.labels(self.batch_key)

    @cached_property
    def ood(self) -> np.ndarray:
        """A mask of the cells of held-out conditions, which only the perturbation task scores."""
        return held_out_conditions(self.cache, self.split_key, self.screen)

    @cached_property
    def claimed(self) -> Holdout:
        """Which cells the model's record and the split column call held out."""
        return claimed_holdout(self.cache, self.split_key, self.ood)

    @cached_property
    def holdout(self) -> Holdout:
        """Which cells are held out, once the claim has been verified as far as it can be."""
        return self.cache.get(
            ("holdout", self.split_key, self.trust_split),
            lambda: verify(
                self.cache, self.claimed, self.ood, Streams(self.seed), self.preset, trusted=self.trust_split
            ),
        )

    @cached_property
    def labels_seen(self) -> np.ndarray:
        """A mask over `cells` of those whose labels the model is known to have seen, or may have, in training."""
        if self.shared is not None and self.shared.labels_seen is not None:
            return self.shared.labels_seen
        seen = np.zeros(len(self.cells), bool)
        if self.model is None or self.label_key is None or self.labels is None:
            return seen
        if self.model.training.labelled:
            seen = labels_seen_in_training(self.cache, self.label_key, self.holdout)[self.cells]
        if self.may_read_labels or self.model.training.labelled:
            held_out = self.holdout.test[self.cells]
            codes = np.where(seen | self.ood[self.cells], -1, self.labels.codes[self.cells])
            if has_memorised(self.embedding.values, codes, held_out, self.preset.label_test_cells):
                return seen | ~held_out
        return seen

    @property
    def may_read_labels(self) -> bool:
        """Whether the model's training may have used the labels without its saying so."""
        return self.model is not None and self.model.may_read_labels and not self.model.training.labelled

    @cached_property
    def embeddable(self) -> np.ndarray:
        """A mask of all cells but those of held-out conditions that the model cannot read."""
        if self.shared is not None:
            return self.shared.cells
        return np.ones(self.data.n_obs, bool) if self.model is None else self.inputs.readable | ~self.ood

    @property
    def cells(self) -> np.ndarray:
        """The rows that embeddings cover, in a random order. Past the preset's cap they are a stratified sample."""
        return self._embedded[0]

    @property
    def cell_sample(self) -> Sample:
        """The sampling weights of `cells`, and how many of them are a uniform sample."""
        return self._embedded[1]

    @cached_property
    def _embedded(self) -> tuple[np.ndarray, Sample]:
        rows = self.shuffled(np.flatnonzero(self.embeddable), Stream.EMBEDDED_CELLS)
        cap = self.preset.embedding_cells
        strata = [groups.codes[rows] for groups in (self.labels, self.batches) if groups and len(rows) > cap]
        sample = stratified(len(rows), cap, strata)
        if len(rows) > cap:
            self.sizes["embedded cells"] = cap
        if len(sample) > cap:
            self.sizes["embedded cells added for small groups"] = len(sample) - cap
        return rows[sample.rows], sample

    @cached_property
    def embedding(self) -> Embedding:
        """The embedding under test: the model's latent means, or `use_rep`."""
        return self.cache.embedding(self.use_rep, self.cells)

    def widened(self) -> Setup:
        """Return the setup that embeds as many cells as the preset allows neighbours to be sought among."""
        if self.cell_sample.is_complete or self.preset.neighbour_cells == self.preset.embedding_cells:
            return self
        # Among fewer than one cell in ten, a cell's ten closest neighbours would not be there to count.
        n_cells = max(self.preset.neighbour_cells, -(-self.data.n_obs // CLOSE))
        return replace(self, preset=replace(self.preset, embedding_cells=n_cells), sizes={})

    def rng(self, stream: Stream) -> np.random.Generator:
        """Return a new generator for one stream of the call's seed."""
        return Streams(self.seed).rng(stream)

    def shuffled(self, rows: np.ndarray, stream: Stream, size: int | None = None) -> np.ndarray:
        """Put rows in a random order that follows the cells' names and not their positions, and keep `size`."""
        return Streams(self.seed).shuffled(rows, self.cache.name_hashes, stream, size)

    def sample(self, rows: np.ndarray, size: int, stream: Stream, logged_as: str) -> np.ndarray:
        """Draw at most `size` of these rows, in a random order."""
        if size < len(rows):
            self.sizes[logged_as] = size
        return self.shuffled(rows, stream, size)
