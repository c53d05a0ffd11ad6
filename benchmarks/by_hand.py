"""The default protocol's main numbers as a user gathers them with scvi-tools, scikit-learn and scanpy.

The sample sizes are those of the default preset. Intervals, the model with no latent, dispersion and the
checks are left out, and Leiden runs at five resolutions, so this is less work than `tl.gates` does.
"""

import numpy as np
import scanpy as sc
import torch
from anndata import AnnData
from scipy import linalg
from sklearn import metrics
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.neighbors import NearestNeighbors
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

CELLS, SAMPLES, CLUSTERED = 2000, 100, 5000


def warm_up(adata):
    """Compile scanpy's kernels, so that the peer is timed warm."""
    small = adata[:CLUSTERED].copy()
    clusters(pcas(small)[0], small.obs["cell_type"])


def scores(adata, model):
    """Return, under the verdict's names, each score with the difference that sampling and seeds allow."""
    rng = np.random.default_rng(0)
    train, test = (rng.permutation(rows)[:CELLS] for rows in (model.train_indices, model.validation_indices))
    nll_train, nll_test = (
        float(model.get_reconstruction_error(indices=rows)["reconstruction_loss"]) for rows in (train, test)
    )
    iwae = model.get_marginal_ll(
        indices=test, n_mc_samples=SAMPLES, batch_size=16, n_mc_samples_per_pass=10, return_mean=False
    )
    latent, labels = model.get_latent_representation(), adata.obs["cell_type"].cat.codes.to_numpy()
    embeddings = [latent, *pcas(adata, latent.shape[1])]
    f1, nmi = ([measure(values, labels) for values in embeddings] for measure in (probe, clusters))
    distances = generated(adata, model, train, test)
    sampling = 0.015 * nll_test  # the two sides draw different cells where there are more than the cap
    return {
        "intrinsic.nll_train": (nll_train, sampling),
        "intrinsic.nll_test": (nll_test, sampling),
        "intrinsic.elbo": (float(model.get_elbo(indices=test)), sampling),
        "intrinsic.iwae": (float(iwae.mean()), sampling),
        "intrinsic.active_units": ((latent[test].var(axis=0) > 0.01).sum(), 0),
        "intrinsic.frechet": (distances["generated"]["frechet"], 0.3 * distances["shuffled"]["frechet"]),
        "intrinsic.recall": (distances["generated"]["recall"], 0.15),
        "probe.macro_f1": (f1[0], 0.01),
        "probe.pca_macro_f1": (max(f1[1:]), 0.01),
        "cluster.nmi": (nmi[0], 0.05),
        "cluster.pca_nmi": (max(nmi[1:]), 0.05),
    }


def pcas(adata, n_dims=10):
    """Return PCA of the log-normalised counts, plain and with scaled genes."""
    data = AnnData(adata.X.copy())
    sc.pp.normalize_total(data)
    sc.pp.log1p(data)
    return [sc.pp.pca(data.X, n_dims), sc.pp.pca(sc.pp.scale(data.X, max_value=10), n_dims)]


def probe(values, labels):
    """Return the cross-validated macro-F1 of a logistic regression."""
    folds = StratifiedKFold(10 if len(labels) <= 10_000 else 5, shuffle=True, random_state=0)
    classifier = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
    return metrics.f1_score(labels, cross_val_predict(classifier, values, labels, cv=folds), average="macro")


def clusters(values, labels):
    """Return the best NMI of Leiden clusters."""
    data, found = AnnData(values[:CLUSTERED]), []
    sc.pp.neighbors(data, use_rep="X")
    for resolution in (0.1, 0.25, 0.5, 1, 2):
        sc.tl.leiden(data, resolution=resolution, flavor="igraph", n_iterations=2)
        found.append(metrics.normalized_mutual_info_score(labels[:CLUSTERED], data.obs["leiden"]))
    return max(found)


def generated(adata, model, train, test):
    """Compare generated, reconstructed, other real and shuffled cells with the held-out ones."""

    def logged(counts):
        return np.log1p(counts / counts.sum(axis=1, keepdims=True) * 1e4)

    real, others = adata.X[test].toarray(), adata.X[model.train_indices[-len(test) :]].toarray()
    with torch.no_grad():
        library, prior = torch.tensor(real).sum(1, keepdim=True).log(), torch.randn(len(test), model.module.n_latent)
        batch = torch.tensor(model.get_from_registry(adata, "batch")[test], dtype=torch.long)
        drawn = model.module.generative(prior, library, batch)["px"].sample().numpy()
    samples = {
        "generated": logged(drawn),
        "reconstructed": logged(model.posterior_predictive_sample(indices=test).todense()),
        "floor": logged(others),
        "shuffled": np.random.default_rng(0).permuted(logged(others), axis=0),
    }
    pca = PCA(30, random_state=0).fit(logged(adata.X[train].toarray()))
    return {name: compare(pca.transform(logged(real)), pca.transform(cells)) for name, cells in samples.items()}


def compare(real, other):
    """Return Fréchet distance, MMD, precision and recall."""
    first, second = np.cov(real.T), np.cov(other.T)
    shift = np.sum((real.mean(axis=0) - other.mean(axis=0)) ** 2)
    gamma = 0.5 / np.median(metrics.pairwise_distances(real)) ** 2
    kernels = [
        metrics.pairwise.rbf_kernel(*pair, gamma).mean() for pair in ((real, real), (other, other), (real, other))
    ]
    reach = [NearestNeighbors(n_neighbors=5).fit(points).kneighbors()[0][:, -1] for points in (real, other)]
    across = metrics.pairwise_distances(real, other)
    return {
        "frechet": shift + np.trace(first + second - 2 * linalg.sqrtm(first @ second).real),
        "mmd": kernels[0] + kernels[1] - 2 * kernels[2],
        "precision": (across <= reach[0][:, None]).any(axis=0).mean(),
        "recall": (across <= reach[1]).any(axis=1).mean(),
    }
