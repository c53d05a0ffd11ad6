"""The default protocol's main numbers as a user gathers them with scvi-tools, scikit-learn and scanpy.

The sample sizes are those of the default preset. Left out are the intervals, misfit, the verification of held-out
cells, the false call rate, shuffled batches and the checks, and Leiden runs once at five resolutions. So this is still
less work than `tl.gates` does.
"""

import numpy as np
import scanpy as sc
import torch
from anndata import AnnData
from scipy import linalg, sparse, stats
from sklearn import metrics
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.neighbors import KNeighborsClassifier, NearestNeighbors
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, normalize

CELLS, SAMPLES, CLUSTERED = 2000, 100, 5000
THINNED, SMOOTHED, DRAWS = 1000, 20_000, 10
USUAL, NULL_CELLS = 30, 10_000
DECODED, PAIRS = 1500, 1000
BATCH_SIZE = 1024
RANKS = np.arange(100)
WEIGHTINGS = [*(RANKS < k for k in (10, 30, 100)), 1 / (1 + RANKS / 5)]


def warm_up(adata):
    """Compile scanpy's kernels, so that the peer is timed warm."""
    small = adata[:CLUSTERED].copy()
    clusters(pcas(small, 10)[0], small.obs["cell_type"])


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
    latent = model.get_latent_representation(batch_size=BATCH_SIZE)
    batches = model.get_from_registry(adata, "batch").ravel().astype(int)
    labelled = "cell_type" in adata.obs
    components = components_of(log_normalised(adata.X), SMOOTHED, max(latent.shape[1], USUAL), scaled=labelled)
    groups = adata.obs["cell_type"].cat.codes.to_numpy() if labelled else populations(components[0], batches)
    found = with_labels(latent, components, groups) if labelled else {}
    if batches.any():
        found |= mixing(latent, components[0], batches, groups)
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
        "intrinsic.nll_null": (null_model(adata, batches, test, model.train_indices[:NULL_CELLS]), sampling),
        "intrinsic.dispersion": (dispersion(adata, model, test[:THINNED]), 0.1),
        **found,
        **molecules(adata, model, latent, batches, test[:THINNED]),
        **differential(adata, model, groups),
    }


def null_model(adata, batches, test, train):
    """Return the held-out NLL of independent negative binomial genes, fitted per batch by their moments."""
    total = 0
    for batch in np.unique(batches[test]):
        fitted, scored = (adata.X[rows[batches[rows] == batch]].toarray() for rows in (train, test))
        shares = (fitted.sum(axis=0) + 0.5) / fitted.sum()
        expected, means = (counts.sum(axis=1, keepdims=True) * shares for counts in (fitted, scored))
        theta = 1 / (((fitted - expected) ** 2 - expected).sum(axis=0) / (expected**2).sum(axis=0)).clip(1e-3)
        total -= stats.nbinom.logpmf(scored, theta, theta / (theta + means)).sum()
    return total / len(test)


def dispersion(adata, model, rows):
    """Compare real and drawn counts' squared errors around the decoder's mean, in the 100 most expressed genes."""
    real = adata.X[rows].toarray()
    genes, covariates = np.argsort(-real.sum(axis=0))[:100], model.get_from_registry(adata, "batch")[rows]
    with torch.no_grad():
        batch = torch.tensor(covariates, dtype=torch.long)
        encoded = model.module.inference(torch.tensor(real), batch)
        decoded = model.module.generative(encoded["z"], encoded["library"], batch)["px"]
        drawn, mean = decoded.sample().numpy(), decoded.mean.numpy()
    errors = [np.square(np.sqrt(counts[:, genes]) - np.sqrt(mean[:, genes])).sum(axis=0) for counts in (real, drawn)]
    return np.median(errors[0] / errors[1])


def with_labels(latent, components, labels):
    """Score the probe and Leiden clusters, in the latent and in as many principal components."""
    embeddings = [latent, *(values[:, : latent.shape[1]] for values in components)]
    f1, nmi = ([measure(values, labels) for values in embeddings] for measure in (probe, clusters))
    usual = f1[1:] if latent.shape[1] == USUAL else [probe(values[:, :USUAL], labels) for values in components]
    return {
        "probe.macro_f1": (f1[0], 0.01),
        "probe.pca_macro_f1": (max(f1[1:]), 0.01),
        "probe.pca30_macro_f1": (max(usual), 0.01),
        "cluster.nmi": (nmi[0], 0.05),
        "cluster.pca_nmi": (max(nmi[1:]), 0.05),
    }


def log_normalised(counts, total=None):
    """Scale each cell to the median total, or to `total`, and take logs."""
    data = AnnData(counts.copy())
    sc.pp.normalize_total(data, target_sum=total)
    sc.pp.log1p(data)
    return data.X


def components_of(values, n_fitted, n_dims, *, scaled=True):
    """Return principal components of log values, plain and with scaled genes, fitted on the first cells."""
    tables = [values]
    if scaled:
        dense = values.toarray()
        tables.append(StandardScaler(copy=False).fit(dense[:n_fitted]).transform(dense).clip(max=10, out=dense))
    pca = PCA(
        n_dims, svd_solver="covariance_eigh" if min(n_fitted, values.shape[0]) > 3 * values.shape[1] else "arpack"
    )
    if pca.svd_solver != "arpack":  # each is the faster solver there, and this one is fastest on dense values
        tables[0] = values.toarray()
    return [pca.fit(table[:n_fitted]).transform(table) for table in tables]


def pcas(adata, n_dims):
    """Return the principal components of all cells, which come in random order."""
    return components_of(log_normalised(adata.X), SMOOTHED, n_dims)


def molecules(adata, model, latent, batches, rows):
    """Predict a fifth of the molecules from the rest: by the decoder, and from neighbours in PCAs and the latent."""
    thinned, reference = adata[rows].copy(), np.setdiff1d(np.arange(adata.n_obs), rows)[:SMOOTHED]
    thinned.X.data = np.random.default_rng(0).binomial(thinned.X.data.astype(int), 0.8).astype(np.float32)
    withheld, counts = (adata.X[rows] - thinned.X).tocoo(), adata.X[reference]
    own, others, dense = batches[rows], batches[reference], counts.toarray()
    profiles = np.array([dense[others == batch].sum(axis=0) + 1 for batch in range(batches.max() + 1)])
    profile = (profiles / profiles.sum(axis=1, keepdims=True))[own[withheld.row], withheld.col]
    weights = withheld.data / np.bincount(withheld.row, withheld.data)[withheld.row] / len(rows)

    def gain(predicted, prior=0):
        shares = (predicted[withheld.coords] + prior * profile) / (predicted.sum(axis=1)[withheld.row] + prior)
        return weights @ np.log(shares / profile)

    def smoothed(queries, points, weightings):
        found = np.empty((len(rows), min(len(RANKS), np.bincount(others).min())), int)
        for batch in np.unique(own):
            search = NearestNeighbors(n_neighbors=found.shape[1], algorithm="brute").fit(points[others == batch])
            found[own == batch] = np.flatnonzero(others == batch)[search.kneighbors(queries[own == batch])[1]]
        gains = []
        for by_rank in weightings:
            used = np.count_nonzero(by_rank[: found.shape[1]])
            entries = np.tile(by_rank[:used], len(rows)), found[:, :used].ravel(), np.arange(len(rows) + 1) * used
            pooled = sparse.csr_array(entries, (len(rows), len(reference)), np.float32) @ dense
            gains.append(max(gain(pooled, prior) for prior in (100, 400, 1600)))
        return gains

    decoded = model.get_likelihood_parameters(thinned, n_samples=DRAWS, batch_size=BATCH_SIZE)
    means = decoded["mean"].reshape(DRAWS, len(rows), -1)
    if "dropout" in decoded:
        means = means / (1 + np.exp(decoded["dropout"].reshape(means.shape)))
    logs = log_normalised(sparse.vstack([counts, thinned.X], "csr"), np.median(dense.sum(axis=1)))
    sizes = dict.fromkeys((latent.shape[1], 10, USUAL))
    grid = np.array(
        [
            smoothed(values[len(reference) :, :size], values[: len(reference), :size], WEIGHTINGS)
            for values in components_of(logs, min(len(reference), SMOOTHED // 2), max(latent.shape[1], USUAL))
            for size in sizes
        ]
    )
    (close,) = smoothed(model.get_latent_representation(thinned), latent[reference], WEIGHTINGS[1:2])
    return {
        "molecules.decoder_gain": (gain((means / means.sum(axis=2, keepdims=True)).mean(axis=0)), 0.01),
        "molecules.pca_gain": (grid.max(), 0.01),
        "molecules.latent_advantage": (close / grid[:: len(sizes), 1].max() - 1, 0.15),
    }


def differential(adata, model, groups):
    """Call genes in each group against the rest, and hold decoded fold changes against held-out cells' counts."""
    data, rng = adata.copy(), np.random.default_rng(0)
    data.obs["group"] = groups.astype(str)
    options = {"mode": "change", "all_stats": False, "silent": True, "batch_size": BATCH_SIZE}
    calls = model.differential_expression(data, "group", n_samples_overall=PAIRS, **options)["is_de_fdr_0.05"]
    given, checking = rng.permutation(model.train_indices)[:DECODED], model.validation_indices

    def fold_changes(values, rows):
        sums = sparse.csr_array((np.ones(len(rows)), (groups[rows], np.arange(len(rows))))) @ values
        sides = [side / side.sum(axis=1, keepdims=True) + 1e-4 for side in (sums, sums.sum(axis=0) - sums)]
        return np.log2(sides[0] / sides[1])

    decoded = fold_changes(model.get_normalized_expression(indices=given, return_numpy=True), given)
    real = fold_changes(adata.X[checking].toarray(), checking)
    return {
        "differential.lfc_pearson": (stats.pearsonr(decoded, real, axis=1).statistic.mean(), 0.05),
        "differential.n_calls": (calls.sum(), 10 + 0.2 * calls.sum()),
    }


def populations(components, batches):
    """Cluster cells on neighbours within batches and mutual neighbours across them, and spread that to the rest."""
    means = np.array([components[batches == batch].mean(axis=0) for batch in range(batches.max() + 1)])
    points = normalize((components - means[batches])[:, :USUAL])
    fitted, codes = points[:CLUSTERED], batches[:CLUSTERED]
    within, across = np.zeros((2, len(fitted), len(fitted)), np.int8)
    for batch in np.unique(codes):
        rows, others = np.flatnonzero(codes == batch), np.flatnonzero(codes != batch)
        search = NearestNeighbors(n_neighbors=10).fit(fitted[rows])
        within[rows[:, None], rows[search.kneighbors()[1]]] = 1
        across[others[:, None], rows[search.kneighbors(fitted[others], 30 // codes.max())[1]]] = 1
    within, across, data = sparse.csr_matrix(within), sparse.csr_matrix(across), AnnData(fitted)
    graph = (within + within.T) / 2 + 2 * across.minimum(across.T)
    sc.tl.leiden(data, resolution=0.5, adjacency=graph, flavor="igraph", n_iterations=2)
    return KNeighborsClassifier(1).fit(fitted, data.obs["leiden"].cat.codes).predict(points).astype(int)


def mixing(latent, components, batches, groups):
    """Score kBET, the local silhouette and mixing within the groups, in the latent and in PCA."""
    found, shares = {}, np.bincount(batches) / len(batches)
    for prefix, points in (("mixing.", latent), ("mixing.pca_", components[:, : latent.shape[1]])):
        distances, indices = NearestNeighbors(n_neighbors=100).fit(points).kneighbors()
        counts = np.column_stack([(batches[indices] == batch).sum(axis=1) for batch in range(len(shares))])
        same = batches[indices] == batches[:, None]
        near, far = ((distances * side).sum(axis=1) / np.maximum(side.sum(axis=1), 1) for side in (same, ~same))
        silhouettes = np.where(far == 0, 1, np.where(near == 0, -1, (far - near) / np.maximum(near, far)))
        observed = expected = 0
        for group in np.unique(groups):
            codes = batches[groups == group]
            close = NearestNeighbors(n_neighbors=10).fit(points[groups == group]).kneighbors()[1]
            observed += (codes[close] != codes[:, None]).sum()
            expected += 10 * ((len(codes) - np.bincount(codes)[codes]) / (len(codes) - 1)).sum()
        found[f"{prefix}kbet_rejection"] = (stats.chisquare(counts, 100 * shares, axis=1).pvalue < 0.01).mean(), 0.02
        found[f"{prefix}local_silhouette"] = silhouettes.mean(), 0.02
        found[f"{prefix}within_label_mixing"] = observed / expected, 0.03
    return found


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
