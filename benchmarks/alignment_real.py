"""Alignment on the public paired data, as it is and with the pairs shuffled.

python -m benchmarks.alignment_real --epochs 30
"""

import argparse
import warnings

import mudata
import numpy as np
import pandas as pd

import vae_eval as ve
from benchmarks import real_data
from vae_eval.evaluate.alignment.cca_baseline import principal_components
from vae_eval.evaluate.alignment.modalities import find_modalities
from vae_eval.evaluate.setup.arguments import resolve

SHOWN = [
    "n_pairs", "foscttm", "cca_foscttm", "within_type_foscttm", "recall_at_10", "chance_recall_at_10",
    "label_transfer_accuracy", "worst_direction_macro_f1", "prediction_pearson", "baseline_prediction_pearson",
]  # fmt: skip


def linear_latents(mdata):
    """Split the cells, and store a CCA of the training cells in each modality's `obsm["X_cca"]`."""
    ve.pp.split(mdata, test_size=0.3)
    setup, train = resolve(mdata), (mdata.obs["split"] == "train").to_numpy()
    latents = principal_components(setup, find_modalities(setup, None, None), train, np.arange(mdata.n_obs)).cca(10)
    for adata, z in zip(mdata.mod.values(), latents, strict=True):
        adata.obsm["X_cca"] = z
    return mdata


def shuffled(mdata):
    """Return the held-out cells, each with the second modality of another."""
    kept = mdata[mdata.obs["split"] == "test"]
    (first, a), (second, b) = kept.mod.items()
    b = b[np.random.default_rng(0).permutation(b.n_obs)].copy()
    b.obs_names = a.obs_names
    return mudata.MuData({first: a.copy(), second: b})


def snare(n_regions=3000):
    """Read SNARE-seq with the regions that are open most often."""
    mdata = real_data.read("snare_cortex_rna_atac")
    often = np.argsort(-(mdata["atac"].X > 0).sum(axis=0).A1, kind="stable")[:n_regions]
    return mudata.MuData({"rna": mdata["rna"].copy(), "atac": mdata["atac"][:, np.sort(often)].copy()})


def citeseq():
    """Read CITE-seq with dense proteins, as scvi-tools needs them."""
    mdata = real_data.read("citeseq_pbmc10k_rna_protein")
    mdata["protein"].X = mdata["protein"].X.toarray()
    return mdata


def teaseq():
    """Read TEA-seq with its variable genes and dense proteins."""
    mdata = real_data.read("teaseq_pbmc_rna_protein")
    mdata["protein"].X = mdata["protein"].X.toarray()
    return mudata.MuData({"rna": real_data.variable_genes(mdata["rna"]), "protein": mdata["protein"].copy()})


def train(family, mdata, epochs):
    """Train a small MULTIVI or a TOTALVI on 80% of the cells, and mark the others as `test`."""
    import scvi
    import torch

    torch.set_flush_denormal(True)  # weights that decay towards zero slow the processor down
    scvi.settings.seed = 0
    getattr(scvi.model, family).setup_mudata(mdata, modalities={f"{name}_layer": name for name in mdata.mod})
    if family == "MULTIVI":
        model = scvi.model.MULTIVI(mdata, n_hidden=64, n_latent=10)
        options = {"lr": 2e-3, "n_epochs_kl_warmup": epochs // 2, "adversarial_mixing": False}
    else:
        model, options = scvi.model.TOTALVI(mdata), {"n_steps_kl_warmup": 10 * epochs}
    model.train(epochs, train_size=0.8, enable_progress_bar=False, **options)
    mdata.obs["split"] = np.where(np.isin(np.arange(mdata.n_obs), model.train_indices), "train", "test")
    return model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=30)
    epochs = parser.parse_args().epochs
    warnings.simplefilter("ignore")
    ve.settings.progress = False
    for read, family, times in ((teaseq, "MULTIVI", 2), (citeseq, "TOTALVI", 1), (snare, "MULTIVI", 1)):
        mdata = read()
        model = train(family, mdata, times * epochs)
        versions = {"paired": mdata, "shuffled": shuffled(mdata)}
        scores = {name: ve.tl.align(data, model, label_key="cell_type").scores for name, data in versions.items()}
        print(f"{read.__name__}, {family}", pd.DataFrame(scores).reindex(SHOWN).round(3), sep="\n", flush=True)
