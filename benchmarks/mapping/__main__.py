"""Leave each well-separated type out of a reference in turn, and count what `tl.mapping` and scArches mark.

    python -m benchmarks.mapping [ATLAS ...] [--methods scvi pca scanvi] [--cached] [--values model|all|none] [--few 50]

An embedding by scVI takes 900 steps of training, once. `--cached` leaves out those that are missing.
"""

import argparse

import anndata as ad
import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import NearestNeighbors

import vae_eval as ve
from benchmarks.mapping import cases

UNKNOWN_ABOVE = 0.2


def scarches(adata, in_query):
    """Return the labels and uncertainties of scArches' `weighted_knn_transfer`, with its 50 neighbours."""
    latent, labels = adata.obsm["latent"], adata.obs["cell_type"].to_numpy(str)
    distances, neighbors = NearestNeighbors(n_neighbors=50).fit(latent[~in_query]).kneighbors(latent[in_query])
    weights = np.exp(-distances / (2 / distances.std(axis=1, keepdims=True)) ** 2)
    names, codes = np.unique(labels[~in_query], return_inverse=True)
    votes = np.einsum("ij,ijk->ik", weights / weights.sum(axis=1, keepdims=True), np.eye(len(names))[codes[neighbors]])
    return names[votes.argmax(axis=1)], 1 - votes.max(axis=1)


def measure(adata, role, left_out):
    """Map the query of one role. Shares are of the left-out type's cells or, with a complete reference, of all."""
    adata = adata[adata.obs["role"].isin(["reference", role])].copy()
    in_query = (adata.obs["role"] == role).to_numpy()
    verdict = ve.tl.mapping(adata, query_key="role", query=role, use_rep="latent")
    obs, (their_labels, uncertainty) = adata.obs[in_query], scarches(adata, in_query)
    truth = obs["cell_type"].to_numpy(str)
    complete = left_out == cases.COMPLETE
    counted = (truth == left_out) | complete
    confident, certain = (obs["mapping_confidence"] >= 0.9).to_numpy(), uncertainty <= 0.1
    return {
        "marked": obs["mapping_novel"][counted].mean(),
        "arches_marked": (uncertainty > UNKNOWN_ABOVE)[counted].mean(),
        "auroc": np.nan if complete else roc_auc_score(counted, obs["mapping_novelty"]),
        "arches_auroc": np.nan if complete else roc_auc_score(counted, uncertainty),
        "confident": confident.mean(),
        "right": (obs["mapping_label"].to_numpy(str) == truth)[confident].mean() if confident.any() else np.nan,
        "arches_right": (their_labels == truth)[certain].mean() if certain.any() else np.nan,
        "fails": verdict.status == "fail",
        "passes": verdict.status == "pass",
    }


def rows(atlas, method, values, train):
    """Yield the key and the measurements of each reference and query."""
    for left_out in (cases.COMPLETE, *cases.well_separated(atlas)):
        if (embedded := cases.embedded(atlas, left_out, method, train=train)) is None:
            continue
        if values == "none":
            adata = ad.AnnData(obs=embedded.obs)
        else:
            adata = cases.cells(atlas)[embedded.obs_names].copy() if values == "all" else cases.without(atlas, left_out)
        adata.obsm["latent"] = embedded.X
        for role, labels in adata.obs.groupby("role", observed=True)["cell_type"]:
            n_cells = len(labels) if left_out == cases.COMPLETE else (labels == left_out).sum()
            if role != "reference" and n_cells >= cases.FEWEST_CELLS:
                reference = "complete" if left_out == cases.COMPLETE else "lacks a type"
                key = (reference, role, "tuning" if atlas.tuning else "other data", atlas.name, left_out, method)
                yield key, measure(adata, role, left_out)


def rows_with_few(atlas, n_cells):
    """Yield the same for references that have few cells of a type, of which the query has at least twice as many."""
    sizes = cases.cells(atlas).obs.query("role != 'other'")["cell_type"].value_counts()
    for kept in cases.well_separated(atlas):
        if sizes[kept] >= 3 * n_cells:
            key = ("has few", "same", "tuning" if atlas.tuning else "other data", atlas.name, kept, "pca")
            yield key, measure(cases.with_few(atlas, kept, n_cells), "same", kept)


def main():
    """Print every case, and then the means and the worst cases."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("atlases", nargs="*", choices=list(cases.ATLASES))
    parser.add_argument("--methods", nargs="+", default=["scvi", "pca"], choices=["scvi", "scanvi", "pca"])
    parser.add_argument("--values", default="model", choices=["model", "all", "none"], help="the genes in X")
    parser.add_argument("--cached", action="store_true")
    parser.add_argument("--few", type=int, help="also keep only so many reference cells of each type in turn")
    options = parser.parse_args()
    ve.settings.progress = False
    measured = {
        key: row
        for name in options.atlases or cases.ATLASES
        for method in options.methods
        for key, row in rows(cases.ATLASES[name], method, options.values, not options.cached)
    }
    if options.few:
        for name in options.atlases or cases.ATLASES:
            measured |= dict(rows_with_few(cases.ATLASES[name], options.few))
    table = pd.DataFrame(measured).T.astype(float).sort_index()
    print(table.round(2).to_string(), end="\n\n")
    groups = table.groupby(level=[0, 1, 2])
    extremes = {"least": groups["marked"].min(), "most": groups["marked"].max(), "least_right": groups["right"].min()}
    print(groups.mean().assign(cases=groups.size(), **extremes).round(3).to_string())


if __name__ == "__main__":
    main()
