"""What the advice knows of how a model was trained."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from vae_eval.results import Result
from vae_eval.results.recipe import Recipe

_SOUND_STEPS = 1200
_SOUND_EPOCHS = 100
_FEWEST_EPOCHS = 20
_MOST_EPOCHS = 400
_CELLS_SEEN = 8_000_000  # at which scvi-tools stops by default


@dataclass(frozen=True)
class Run:
    """A model's settings, history and cells.

    Attributes
    ----------
    training
        Gate 0's result.
    n_train, n_cells, n_test
        The cells that were trained on (0 if unknown), that could have been, and that are held out.
    batch_key, batch_is_stated, has_batch
        The batch that the verdict judges, whether the user named it, and whether the model is given it.
    predicts_labels
        For each categorical covariate of the model, how well it predicts the cell types, from 0 to 1.
    suspects
        The covariates that hold most of the differences between cells, which needs no labels.
    scarce_types
        The types that training had none or far too few of.
    pretrained
        Whether the history misses earlier training, as that of scANVI misses scVI's.
    lacks_training_cells
        Whether most of them are missing from the data that are judged, as from a test set.
    data
        The customary name of the data to train on, or an empty string if they are not at hand.
    split_key, train_values, has_other_genes, on_disk
        Their split column and its spellings of "train", whether they hold genes that the model lacks, and whether they
        are backed or lazy.
    """

    training: Result
    recipe: Recipe | None = None
    n_train: int = 0
    n_cells: int = 0
    n_test: int = 0
    poisson: bool = False
    label_key: str | None = None
    batch_key: str | None = None
    batch_is_stated: bool = False
    has_batch: bool = False
    predicts_labels: Mapping[str, float] = field(default_factory=dict)
    suspects: Sequence[str] = ()
    scarce_types: Sequence[str] = ()
    pretrained: bool = False
    lacks_training_cells: bool = False
    data: str = "adata"
    split_key: str | None = None
    train_values: Sequence[str] = ("train",)
    has_other_genes: bool = False
    on_disk: bool = False

    @property
    def epochs(self) -> int:
        """The epochs that were run, or 0 if unknown."""
        return self.training.params.get("epochs", 0)

    @property
    def kl_weight(self) -> float:
        """The weight of the KL term at the end, or NaN if unknown."""
        return self.training.params.get("kl_weight", math.nan)

    @property
    def n_latent(self) -> int:
        """The size of the latent, or 0 if the model does not run."""
        return self.training.params.get("n_latent", 0)

    def sound_epochs(self, n_train: int = 0) -> int:
        """Return a length of training that suffices on so many cells, or 0 for a model of unknown make."""
        if self.recipe is None or self.recipe.usual_epochs:
            return self.recipe.usual_epochs if self.recipe else 0
        n_train = n_train or self.n_train or self.n_cells
        steps = math.ceil(n_train / (self.recipe.value("batch_size") or 128))
        epochs = min(max(_SOUND_EPOCHS, _SOUND_STEPS / steps), _MOST_EPOCHS, _CELLS_SEEN / n_train)
        return max(_FEWEST_EPOCHS, 10 * round(epochs / 10))
