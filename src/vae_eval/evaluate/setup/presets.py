"""Every cap on the cells that an evaluation takes, by preset."""

import sys
from dataclasses import dataclass

from vae_eval.data.names import unknown_key
from vae_eval.metrics.stats.sampling import EXACT_BY_DEFAULT

_ALL = sys.maxsize


@dataclass(frozen=True)
class Preset:
    """The most cells that each step takes, and the effort spent on them. The defaults are those of a single tool.

    Attributes
    ----------
    verified_cells
        Training cells whose likelihoods verify a split, against half as many held-out ones.
    embedding_cells, neighbour_cells
        Cells that are embedded and scored; and, for batch mixing, cells among which neighbours are sought.
    label_test_cells, border_cells
        Cells that show whether the embedding has memorised the labels, and whether they are its clusters.
    molecule_cells, smoothed_cells
        Held-out cells whose molecules are split, and the cells among which their neighbours are sought.
    population_cells
        Cells that define the populations which batches share.
    mixing_cells
        Cells whose mixing is scored, once the data have more than `embedding_cells`.
    energy_cells, energy_pca_cells
        Real cells in the energy distances of all held-out conditions together, and those that their PCA is fitted on.
    grouped_cells, counted_cells, criticised_cells
        For differential expression: cells that are clustered where there are no labels, whose counts are summed, and
        whose counts are drawn again.
    differential_groups, differential_draws, differential_pairs
        Groups that are compared, decoded cells of all of them together, and pairs of those in each comparison.
    reference_cells
        Cells of a reference that a query is held against.
    misfit_cells
        Cells that set the scale of misfit and score the genes. In a verdict, all that get a misfit.
    pca_cells, smoother_pca_cells, cca_cells, null_cells, type_mean_cells
        Cells that each baseline is fitted on.
    """

    name: str
    likelihood_cells: int = 2_000
    verified_cells: int = 4_000
    importance_samples: int = 100
    generated_cells: int = 2_000
    dispersion_cells: int = 1_000
    embedding_cells: int = _ALL
    neighbour_cells: int = _ALL
    mixing_cells: int = 10_000
    clustered_cells: int = 50_000
    label_test_cells: int = 5_000
    border_cells: int = 30_000
    molecule_cells: int = 2_000
    smoothed_cells: int = 20_000
    smoother_pca_cells: int = 20_000
    denoising_draws: int = 20
    population_cells: int = 5_000
    predicted_cells: int = 10_000
    decoded_controls: int = 1_024
    energy_cells: int = 1_000
    energy_pca_cells: int = 400
    grouped_cells: int = 5_000
    counted_cells: int = 100_000
    criticised_cells: int = 20_000
    differential_groups: int = 100
    differential_draws: int = 6_000
    differential_pairs: int = 5_000
    pca_cells: int = 20_000
    cca_cells: int = 10_000
    null_cells: int = 10_000
    type_mean_cells: int = 20_000
    reference_cells: int = 30_000
    misfit_cells: int = 10_000
    resamples: int = 2_000


SINGLE_TOOL = Preset("direct")
PRESETS = {
    "smoke": Preset(
        "smoke",
        likelihood_cells=200,
        importance_samples=10,
        generated_cells=200,
        dispersion_cells=200,
        embedding_cells=1_000,
        neighbour_cells=1_000,
        molecule_cells=200,
        smoothed_cells=1_000,
        predicted_cells=1_000,
        cca_cells=1_000,
        differential_draws=500,
        differential_pairs=500,
        misfit_cells=200,
        resamples=200,
    ),
    "default": Preset(
        "default",
        embedding_cells=30_000,
        neighbour_cells=EXACT_BY_DEFAULT,
        clustered_cells=5_000,
        grouped_cells=1_000,
        counted_cells=20_000,
        differential_groups=40,
        differential_draws=1_500,
        differential_pairs=1_000,
        molecule_cells=1_000,
        smoother_pca_cells=10_000,
        denoising_draws=10,
        misfit_cells=600,
    ),
    "full": Preset("full", likelihood_cells=_ALL, importance_samples=1_000, generated_cells=10_000, null_cells=50_000),
}


def preset_named(name: str) -> Preset:
    """Look a preset up."""
    if name not in PRESETS:
        raise ValueError(str(unknown_key(name, "the presets", PRESETS)))
    return PRESETS[name]
