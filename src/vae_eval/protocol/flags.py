"""The red flags: what each means and what to do about it."""

from typing import NamedTuple


class Flag(NamedTuple):
    """A diagnosis. It `explains` the flags that are mere consequences of it, which are then not raised."""

    cause: str
    action: str
    explains: tuple[str, ...] = ()


# Root causes come before their symptoms, and a verdict lists its flags in this order.
FLAGS = {
    "leakage": Flag(
        "Cells or labels that are called held out were trained on, so scores on them would flatter the model.",
        "Split before training (ve.pp.split or ve.pp.hold_out_perturbations) and train on the 'train' cells only.",
    ),
    "posterior_collapse": Flag(
        "The model ignores its latent space: the encoder gives nearly the same answer for every cell.",
        "Lower the KL weight (beta), warm it up slowly, or use free bits, and train again.",
        ("undertrained", "overfitting", "dispersion_mismatch", "prior_mismatch", "mode_collapse"),
    ),
    "reference_mismatch": Flag(
        "The reference does not describe these query cells: it lacks their type, their state or their technology.",
        "Take no labels from this reference for the cells that ve.tl.mapping marks as novel. Annotate them by "
        "themselves, or use a reference that has them.",
    ),
    "padded_genes": Flag(
        "The query lacks genes that the model reads, and their zeros move its cells in the latent space.",
        "Map the query's counts of all genes, named as in the reference, or build the reference on shared genes.",
    ),
    "undertrained": Flag(
        "Training stopped before the model had learned the data.",
        "Train for more epochs, until the loss levels off.",
        ("overfitting", "dispersion_mismatch", "prior_mismatch", "mode_collapse"),
    ),
    "dispersion_mismatch": Flag(
        "The decoder's noise does not match the scatter of the data.",
        "Use a negative binomial decoder (in scVI, gene_likelihood='nb').",
        ("overfitting", "prior_mismatch", "mode_collapse"),
    ),
    "overfitting": Flag(
        "The model has memorised its training cells, and does much worse on cells that it has not seen.",
        "Train for fewer epochs (in scVI, train(early_stopping=True)) or on more cells, or use a smaller network "
        "or more dropout.",
    ),
    "prior_mismatch": Flag(
        "Real cells occupy only part of the prior, so cells drawn from it do not look real.",
        "Let the KL warm-up finish (in scVI, set plan_kwargs={'n_epochs_kl_warmup': ...} below max_epochs), "
        "keep the KL weight near 1, or use a richer prior.",
    ),
    "mode_collapse": Flag(
        "The averages are right but the variety is missing: some kinds of cell or response are never produced.",
        "Check that every cell type and condition is among the training cells, and that the decoder uses "
        "its conditioning. If prior_mismatch is flagged too, fix that first.",
    ),
    "overcorrection": Flag(
        "Batches mix, but real differences between cell types were removed with them.",
        "Weaken the correction, and check that the batch key does not encode the cell type.",
        ("batch_effect",),
    ),
    "batch_effect": Flag(
        "Cells of the same type still separate by batch in the latent space.",
        "Give the model the batch (in scVI, setup_anndata(batch_key=...)) and train again.",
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
        "The latent space holds less of the differences between cells than PCA does.",
        "Check the active units, the latent size, and that no covariate of the model encodes the cell types. "
        "If all is in order, PCA will do for this task.",
    ),
}
