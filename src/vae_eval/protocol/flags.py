"""The red flags: what each means and what to do about it."""

from typing import NamedTuple


class Flag(NamedTuple):
    """A diagnosis, with its general `action`, and what to do `otherwise`, where the model has followed that already.

    It `explains` the flags that are mere consequences of it, which are then not raised.
    """

    cause: str
    action: str
    otherwise: str = ""
    explains: tuple[str, ...] = ()


# Root causes come before their symptoms, and a verdict lists its flags in this order.
FLAGS = {
    "leakage": Flag(
        "Cells or labels that are called held out were trained on.",
        "Split before training (ve.pp.split or ve.pp.hold_out_perturbations) and train on the 'train' cells only.",
    ),
    "posterior_collapse": Flag(
        "The latent has collapsed, and holds next to nothing about the cells.",
        "Lower the KL weight (beta), warm it up slowly, or use free bits, and train again.",
        "The KL weight is low already, so no setting is likely to help. Check that PCA finds structure in these cells.",
        ("undertrained", "overfitting", "dispersion_mismatch", "prior_mismatch", "mode_collapse"),
    ),
    "reference_mismatch": Flag(
        "The reference does not describe the query's cell types, states or technology.",
        "Take no labels from this reference for the cells that ve.tl.mapping marks as novel. Annotate them by "
        "themselves, or use a reference that has them.",
    ),
    "padded_genes": Flag(
        "The query lacks genes that the model reads, and their zeros move its cells in the latent space.",
        "Map the query's counts of all genes, named as in the reference, or build the reference on shared genes.",
    ),
    "undertrained": Flag(
        "It has not learned the data.",
        "Train for more epochs.",
        "Training was long, so more epochs are unlikely to help. Check that these are the model's data, and "
        "that PCA finds structure in them.",
        ("overfitting", "dispersion_mismatch", "prior_mismatch", "mode_collapse"),
    ),
    "dispersion_mismatch": Flag(
        "The decoder's noise does not match the scatter of the data.",
        "Use a negative binomial decoder, with a learned dispersion for each gene.",
        "The decoder is not Poisson, so a change of likelihood is unlikely to help. Check that it learns a dispersion "
        "for each gene, and look for doublets.",
        ("overfitting", "prior_mismatch", "mode_collapse"),
    ),
    "overfitting": Flag(
        "It has memorised its training cells, and does much worse on others.",
        "Train for fewer epochs or on more cells, or use a smaller network or more dropout.",
    ),
    "prior_mismatch": Flag(
        "Real cells fill only a part of the prior, so cells drawn from it do not look real.",
        "Let the KL warm-up finish, keep the KL weight near 1, or use a richer prior.",
        "The KL weight reached its full value, so no setting of training is likely to help. Generate from the latents "
        "of real cells, or use a model with a richer prior.",
    ),
    "mode_collapse": Flag(
        "Some kinds of cell or response are hardly ever produced.",
        "Check that every cell type and condition is among the training cells, and that the decoder uses "
        "its conditioning.",
        "The training cells and the KL weight are in order, so no setting is likely to help. Generate that kind of "
        "cell from the latents of real ones.",
    ),
    "overcorrection": Flag(
        "Real differences between cell types were removed with the batches.",
        "Weaken the correction, and check that the batch key does not encode the cell type.",
        "No setting is likely to help. Integrate only batches that share their cell types.",
        ("batch_effect",),
    ),
    "batch_effect": Flag(
        "Cells of the same type still separate by batch.",
        "Give the model the batch and train again.",
        "The model is given this batch already, and no setting is likely to help. If the batches differ in their "
        "biology, compare cells within a batch. If not, use a method that corrects more strongly, such as Harmony.",
    ),
    "no_better_than_baseline": Flag(
        "A simple baseline does this task as well as the model.",
        "Use the baseline, or rethink how the model is conditioned.",
    ),
    "misses_de_genes": Flag(
        "The predicted response is right overall, but not in the genes that respond most.",
        "Inspect the genes one by one (ve.pl.shift), and check how the top genes were ranked.",
    ),
    "uninformative_latent": Flag(
        "The latent holds too little of the differences between cells.",
        "Use PCA for the embedding. To keep the model, check its KL weight, and that no covariate encodes the types.",
        "The latent's size, the covariates and the training are in order, so no setting is likely to help. Use PCA "
        "for the embedding.",
    ),
}
