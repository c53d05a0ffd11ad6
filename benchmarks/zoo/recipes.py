"""The data sets of the zoo, and the recipes that make each model sound or faulty."""

from dataclasses import dataclass, field, replace

SIMULATED = "simulated"


@dataclass(frozen=True)
class Dataset:
    """A data set with its labels. Thresholds are chosen on `tuning` sets alone."""

    name: str
    label: str | None
    batch: str | None
    tuning: bool


@dataclass(frozen=True)
class Recipe:
    """How one scVI model is made, and the flag that its fault should raise.

    `length` is the number of epochs for 2,000 training cells. Larger sets get fewer epochs and
    smaller ones more, so that every run of a recipe takes a similar number of steps.
    `omit_type` is the share of one type that is left out of training. A "half" batch column is shuffled among half
    of the cells. A `leak` (the share of test cells that were trained on) or a `twist` is applied to the first
    recipe's model after training.
    """

    name: str
    fault: str | None = None
    severe: bool = False
    length: float | None = 100
    epochs: int | None = None
    model: dict = field(default_factory=lambda: {"gene_likelihood": "nb"})
    kl_weight: float = 1.0
    train_cells: int | None = None
    batch: str = "batch"
    omit_type: float = 0.0
    leak: float = 0.0
    twist: float = 0.0
    seed: int = 0


DATASETS = (
    Dataset("pbmc_zheng2017_facs", "cell_type", None, tuning=True),
    Dataset("kang2018_ifnb", "cell_type", "condition", tuning=True),
    Dataset("pbmc3k", "cell_type", None, tuning=True),
    Dataset("kang2018_ifnb_2donors", "cell_type", "condition", tuning=True),
    Dataset("pbmc_3studies", "cell_type", "batch", tuning=True),
    Dataset("cellbench_lung_lines", "cell_line", "batch", tuning=False),
    Dataset("teaseq_pbmc_rna_protein", "cell_type", None, tuning=False),
    Dataset("citeseq_pbmc10k_rna_protein", "cell_type", None, tuning=False),
    Dataset("snare_cortex_rna_atac", "cell_type", None, tuning=False),
    Dataset("papalexi2021_crispr", None, "replicate", tuning=False),
    Dataset(SIMULATED, "cell_type", "batch", tuning=False),
)

RECIPES = (
    Recipe("nb"),
    Recipe("zinb_20d", model={"gene_likelihood": "zinb", "n_latent": 20}),
    Recipe("nb_small_long", length=160, model={"gene_likelihood": "nb", "n_latent": 6, "n_hidden": 64}),
    Recipe("poisson", model={"gene_likelihood": "poisson"}),
    Recipe("collapsed", "posterior_collapse", severe=True, length=40, kl_weight=100),
    Recipe("beta_8", "posterior_collapse", length=60, kl_weight=8),
    Recipe("one_epoch", "undertrained", severe=True, epochs=1),
    Recipe("short", "undertrained", length=6),
    Recipe("few_cells", "overfitting", severe=True, epochs=500, train_cells=150),
    Recipe("no_kl", "prior_mismatch", severe=True, length=60, kl_weight=0),
    Recipe("low_kl", "prior_mismatch", length=60, kl_weight=0.1),
    Recipe("scarce_type", "mode_collapse", length=60, omit_type=0.9),
    Recipe("missing_type", "mode_collapse", severe=True, omit_type=1),
    Recipe("no_batch", "batch_effect", severe=True, batch="none"),
    Recipe("half_batch", "batch_effect", length=60, batch="half_batch"),
    Recipe("half_type_as_batch", "overcorrection", length=60, batch="half_label"),
    Recipe("type_as_batch", "overcorrection", severe=True, batch="label"),
    Recipe("few_leaked", "leakage", leak=0.05),
    Recipe("split_afterwards", "leakage", severe=True, leak=0.8),
    Recipe("twisted_a_little", "uninformative_latent", twist=0.5),
    Recipe("twisted", "uninformative_latent", severe=True, twist=8),
    Recipe("two_dimensions", "uninformative_latent", length=60, model={"gene_likelihood": "nb", "n_latent": 2}),
    Recipe("one_dimension", "uninformative_latent", True, length=60, model={"gene_likelihood": "nb", "n_latent": 1}),
    Recipe("defaults", length=None, model={}),
)
# With scvi-tools' warm-up of 400 epochs, as on data of over 100,000 cells.
STOPPED_EARLY = Recipe("defaults_60", length=None, epochs=60, model={})
# Sound recipes under another seed and split, to see whether the verdict hangs on those.
RETRAINED = tuple(replace(recipe, name=f"{recipe.name}_again", seed=1) for recipe in RECIPES[:3])


def applies(dataset, recipe):
    """Say whether the data set has the columns that the recipe needs. The tuning data are trained on once."""
    if recipe.seed and dataset.tuning:
        return False
    if recipe.batch in ("none", "half_batch"):
        return bool(dataset.batch and dataset.label)
    return bool(dataset.label) or not (recipe.omit_type or recipe.twist or recipe.batch in ("label", "half_label"))
