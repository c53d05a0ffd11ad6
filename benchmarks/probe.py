"""The PCA baseline, the probe and the clustering, against the same from scanpy and scikit-learn.

    python -m benchmarks.probe [cells ...]

The peers get exact neighbours, scikit-learn's default tolerance, and one Leiden run at each of five resolutions
where ours searches fifteen three times. Both sides cluster the cells that the default preset does.
"""

import sys
import warnings

import anndata as ad
import numpy as np
import scanpy as sc
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score, normalized_mutual_info_score
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import vae_eval as ve
from benchmarks.timing import best_of, report
from vae_eval.evaluate.labels.cluster import cluster
from vae_eval.evaluate.labels.probe import probe
from vae_eval.evaluate.setup.arguments import resolve
from vae_eval.evaluate.setup.presets import PRESETS

RESOLUTIONS = (0.1, 0.25, 0.5, 1, 2)


def ours(adata):
    """Return macro-F1 and NMI of the embedding and of the stronger PCA, and the settings used."""
    setup = resolve(adata, use_rep="latent", label_key=None, preset=PRESETS["default"])
    probed, clustered = probe(setup), cluster(setup)
    scores = [*probed.scores[["macro_f1", "pca_macro_f1"]], *clustered.scores[["nmi", "pca_nmi"]]]
    return scores, probed.params["n_folds"], clustered.params["n_scored"]


def embeddings(adata):
    """Return the latent and the two PCAs of as many dimensions."""
    latent, logged = adata.obsm["latent"], ad.AnnData(adata.X.copy())
    sc.pp.normalize_total(logged)
    sc.pp.log1p(logged)
    plain = sc.pp.pca(logged.X, latent.shape[1])
    sc.pp.scale(logged, max_value=10)
    return latent, plain, sc.pp.pca(logged.X, latent.shape[1], svd_solver="covariance_eigh")


def macro_f1(values, labels, n_folds):
    """Cross-validate a logistic regression."""
    model = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
    return f1_score(labels, cross_val_predict(model, values, labels, cv=StratifiedKFold(n_folds)), average="macro")


def best_nmi(values, labels, n_clustered, resolutions=RESOLUTIONS):
    """Cluster the first cells at each resolution."""
    cells, found = ad.AnnData(np.array(values[:n_clustered])), []
    sc.pp.neighbors(cells, use_rep="X", transformer="sklearn")
    for resolution in resolutions:
        sc.tl.leiden(cells, resolution=resolution, flavor="igraph", n_iterations=2)
        found.append(normalized_mutual_info_score(labels[:n_clustered], cells.obs["leiden"]))
    return max(found)


def theirs(adata, n_folds, n_clustered):
    """Gather the same four numbers with the peers."""
    labels, rivals = adata.obs["cell_type"].cat.codes.to_numpy(), embeddings(adata)
    f1 = [macro_f1(values, labels, n_folds) for values in rivals]
    nmi = [best_nmi(values, labels, n_clustered) for values in rivals]
    return [f1[0], max(f1[1:]), nmi[0], max(nmi[1:])]


def measure(n_cells):
    """Time both sides on simulated counts with twelve overlapping types."""
    adata = ve.datasets.simulate_counts(n_cells, 1200, n_types=12, type_effect=0.15)
    rng = np.random.default_rng(0)
    adata.obsm["latent"] = 1.5 * rng.normal(size=(12, 10))[adata.obs["cell_type"].cat.codes]
    adata.obsm["latent"] += rng.normal(size=(n_cells, 10))
    our_time, (scores, *settings) = best_of(lambda: ours(adata))
    their_time, expected = best_of(lambda: theirs(adata, *settings), repeats=2)
    np.testing.assert_allclose(scores[:2], expected[:2], atol=0.02)
    np.testing.assert_allclose(scores[2:], expected[2:], atol=0.05)
    report(f"PCA, probe and clustering, {n_cells:,} cells", our_time, their_time, target=5)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "zero-centering")
    ve.settings.progress = False
    for size in sys.argv[1:] or (3000, 30_000):
        measure(int(size))
