"""Train the zoo's models, once each, and follow every run on cells that the protocol never sees."""

import functools
import shutil
from pathlib import Path

import anndata as ad
import lightning
import numpy as np
import scvi
import torch

import vae_eval as ve
from benchmarks import real_data
from benchmarks.zoo.recipes import RECIPES, SIMULATED

CACHE = Path(__file__).parents[1] / ".cache" / "zoo"
AUDIT_SHARE = 0.15
AUDITS_PER_RUN = 10


def simulated():
    """Return counts whose cell types a strong batch effect hides from PCA."""
    return ve.datasets.simulate_counts(3000, 300, n_batches=12, type_effect=0.35, batch_effect=0.7)


@functools.cache
def split(dataset):
    """Return the cells that the model and the protocol get, and the audit cells that label the run."""
    data = simulated() if dataset.name == SIMULATED else real_data.read(dataset.name)
    adata = real_data.variable_genes(data if isinstance(data, ad.AnnData) else data["rna"])
    rng = np.random.default_rng(2)
    for name, key in (("half_batch", dataset.batch), ("half_label", dataset.label)):
        if key is not None:
            values = adata.obs[key].to_numpy(str)
            adata.obs[name] = np.where(rng.random(adata.n_obs) < 0.5, rng.permutation(values), values)
    if dataset.label is not None:  # under a name that does not give it away, once the labels are removed
        adata.obs["group"] = adata.obs[dataset.label].to_numpy(str)
    audit = np.random.default_rng(0).random(adata.n_obs) < AUDIT_SHARE
    return adata[~audit].copy(), adata[audit].copy()


class Audit(lightning.Callback):
    """Record the audit cells' ELBO at evenly spaced epochs."""

    def __init__(self, model, cells):
        self.model, self.cells, self.elbo = model, cells, []

    def on_train_epoch_end(self, trainer, module):
        """Score the audit cells without disturbing the run."""
        if (trainer.max_epochs - 1 - trainer.current_epoch) % max(1, trainer.max_epochs // AUDITS_PER_RUN):
            return
        module.eval()
        with torch.random.fork_rng():
            losses = [self.model.module(t)[2] for t in self.model._make_data_loader(self.cells)]
        nll = torch.cat([loss.reconstruction_loss["reconstruction_loss"] for loss in losses])
        kl = torch.cat([sum(loss.kl_local.values()) for loss in losses])
        self.elbo.append(-(nll + kl).detach().cpu().numpy())
        module.train()


def train(dataset, recipe, folder):
    """Train one model and save it, with its audit, in `folder`."""
    adata, audit_cells = (part.copy() for part in split(dataset))
    scvi.settings.seed = recipe.seed
    batch_key = {"batch": dataset.batch, "label": "group", "none": None}.get(recipe.batch, recipe.batch)
    scvi.model.SCVI.setup_anndata(adata, batch_key=batch_key)
    model = scvi.model.SCVI(adata, **recipe.model)
    audit = Audit(model, model._validate_anndata(audit_cells))
    options = {"max_epochs": recipe.epochs}
    if recipe.length is not None:
        rows = np.random.default_rng(1 + recipe.seed).permutation(adata.n_obs)
        trained = rows[: recipe.train_cells or int(0.8 * adata.n_obs)]
        if recipe.omit_type:
            labels = adata.obs[dataset.label]
            of_type = trained[labels.to_numpy()[trained] == most_distinct_type(adata, labels)]
            trained = trained[~np.isin(trained, of_type[: round(recipe.omit_type * len(of_type))])]
        held_out = np.setdiff1d(rows, trained)
        epochs = recipe.epochs or max(2, round(recipe.length * (2000 / len(trained)) ** 0.75))
        options = {
            "max_epochs": epochs,
            "plan_kwargs": {"n_epochs_kl_warmup": max(1, round(0.3 * epochs)), "max_kl_weight": recipe.kl_weight},
            "datasplitter_kwargs": {"external_indexing": [trained, held_out, held_out[:0]]},
        }
    model.train(callbacks=[audit], enable_progress_bar=False, **options)
    unfinished = folder.with_suffix(".partial")
    shutil.rmtree(unfinished, ignore_errors=True)
    model.save(unfinished)
    np.save(unfinished / "audit_elbo.npy", audit.elbo)
    unfinished.rename(folder)


def most_distinct_type(adata, labels):
    """Name the type, among those with 5 to 25% of the cells, whose mean profile is farthest from any other."""
    shares = labels.value_counts(normalize=True)
    types = shares.index[shares >= 0.05]
    sums = np.array([adata.X[(labels == name).to_numpy()].sum(axis=0).A1 for name in types])
    profiles = np.sqrt(sums / sums.sum(axis=1, keepdims=True))
    distances = np.linalg.norm(profiles[:, None] - profiles, axis=2) + np.diag(np.full(len(types), np.inf))
    return types[np.argmax(np.where(shares[types] <= 0.25, distances.min(axis=1), 0))]


def ensure(dataset, recipe):
    """Return the folder of a trained model, training it if the cache lacks it."""
    folder = CACHE / dataset.name / (RECIPES[0] if recipe.leak or recipe.twist else recipe).name
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        train(dataset, recipe, folder)
    return folder


def load(dataset, recipe):
    """Return the data, the model, and the audit cells' ELBO (epochs × cells)."""
    folder = ensure(dataset, recipe)
    adata = split(dataset)[0].copy()
    return adata, scvi.model.SCVI.load(folder, adata), np.load(folder / "audit_elbo.npy")
