"""Compare `tl.scib` with scib-metrics on real latents, and show what the batch checks make of the zoo's models.

    python -m benchmarks.scib_agreement

The peer gets exact neighbours. Labels are renamed so that they sort from the largest to the smallest: only then
does its kBET use the documented number of diffusion components for each.
"""

import warnings

import pandas as pd
import scanpy as sc
from sklearn.neighbors import NearestNeighbors

import vae_eval as ve
from benchmarks import real_data
from benchmarks.scib import AGREEMENT, ours, theirs
from benchmarks.zoo import recipes

DATASETS = (
    recipes.Dataset("pancreas_5tech", "cell_type", "batch", tuning=False),
    *(d for d in recipes.DATASETS if d.name in ("pbmc_3studies", "kang2018_ifnb", "cellbench_lung_lines")),
)


def exact_neighbours(points, k):
    """Search in double precision, with each cell first among its own neighbours."""
    return NearestNeighbors(n_neighbors=k, algorithm="kd_tree").fit(points).kneighbors(points)[::-1]


def prepared(adata, latent, batch_key, label_key):
    """Lay out a data set of counts as `ours` and `theirs` read it. Without a `latent`, ten components serve."""
    adata = adata.copy()
    sc.pp.normalize_total(adata)
    sc.pp.log1p(adata)
    adata.obsm["before"] = sc.pp.pca(adata.X, 50).copy()
    adata.obsm["latent"] = adata.obsm["before"][:, :10].copy() if latent is None else latent
    by_size = {name: f"type {place:02}" for place, name in enumerate(adata.obs[label_key].value_counts().index)}
    adata.obs["label"], adata.obs["batch"] = adata.obs[label_key].astype(str).map(by_size), adata.obs[batch_key]
    return adata


def differences(adata):
    """Return our scores less the peer's."""
    own, peer = ours(adata), theirs(adata, exact_neighbours)
    return pd.Series({name: own[name] - value for name, value in peer.items()})


def main():
    """Print both tables, training the scVI models that the cache lacks."""
    from benchmarks.zoo import training

    warnings.simplefilter("ignore")
    by_name, gaps, shares = {recipe.name: recipe for recipe in recipes.RECIPES}, {}, {}
    for dataset in DATASETS:
        keys = {"batch_key": dataset.batch, "label_key": dataset.label}
        adata, latent = real_data.read(dataset.name), None
        for recipe in ("no_batch", "nb") if dataset in recipes.DATASETS else ():
            adata, model, _ = training.load(dataset, by_name[recipe])
            latent = model.get_latent_representation()
            scores = ve.tl.mixing(adata, model, **keys).scores
            shares[dataset.name, recipe] = scores.filter(regex="^(pca_)?(within_label_mixing|label_conservation)$")
        gaps[dataset.name] = differences(prepared(adata, latent, **keys))
    table = pd.DataFrame(gaps).abs().assign(tolerance=pd.Series({name: limit for name, _, limit in AGREEMENT}))
    print(table.to_string(float_format="{:.1e}".format), pd.DataFrame(shares).T.round(2).to_string(), sep="\n\n")
    missed = table.drop(index="total", columns="tolerance").le(table["tolerance"].dropna(), axis=0).eq(False)
    assert not missed.any(axis=None), f"Beyond the tolerance: {list(missed.index[missed.any(axis=1)])}"


if __name__ == "__main__":
    main()
