import numpy as np
import pytest
import scanpy as sc
from scipy import sparse
from sklearn.metrics import normalized_mutual_info_score

import vae_eval as ve
from vae_eval.kernels.neighbors import nearest
from vae_eval.metrics.linalg.graph import fuzzy_graph

METHODS = pytest.mark.parametrize("method", ["leiden", "kmeans"])


@METHODS
@pytest.mark.parametrize("n_classes", [2, 30])
@pytest.mark.parametrize("spread", [0, 1])
def test_separate_classes_are_found_however_many(bare, method, n_classes, spread):
    codes = np.arange(900) % n_classes
    data = bare(20 * np.eye(30)[codes] + np.random.default_rng(0).normal(0, spread, (900, 30)), codes)
    result = ve.tl.cluster(data, use_rep="z", label_key="cell_type", method=method)
    assert result.scores[["ari", "nmi"]].tolist() == pytest.approx([1, 1])
    assert result.per_embedding["n_clusters"].item() == n_classes


@METHODS
@pytest.mark.parametrize("spread", [0, 1])
def test_an_embedding_without_structure_scores_near_zero(adata, method, spread):
    ordered = adata[np.argsort(adata.obs["cell_type"].to_numpy())].copy()
    ordered.obsm["noise"] *= spread
    assert ve.tl.cluster(ordered, use_rep="noise", method=method).scores[["ari", "nmi"]].abs().max() < 0.1


def test_leiden_is_as_good_as_a_full_search_with_scanpy(adata):
    result = ve.tl.cluster(adata, use_rep="fair")
    graph = sparse.csr_matrix(fuzzy_graph(*nearest(adata.obsm["fair"], 14)))
    found = []
    for resolution in (0.1, 0.25, 0.5, 1, 2):
        sc.tl.leiden(adata, resolution=resolution, adjacency=graph, flavor="igraph", n_iterations=2)
        found.append(normalized_mutual_info_score(adata.obs["cell_type"], adata.obs["leiden"]))
    assert result.scores["nmi"] == pytest.approx(max(found), abs=0.03)


def test_a_subsample_is_named(adata, caps):
    caps(clustered_cells=200)
    result = ve.tl.cluster(adata, use_rep="fair")
    assert result.params["n_scored"] == result.provenance["sizes"]["clustered cells"] == 200
    assert "200 of the 900" in result.notes["clustered"]


def test_too_few_cells_are_undefined(bare):
    result = ve.tl.cluster(bare(np.eye(12), ["B", "T"] * 6), use_rep="z")
    assert result.scores.isna().all() and "at least 30" in result.notes["ari"]


def test_an_unknown_method_is_refused(adata):
    with pytest.raises(ValueError, match="Did you mean 'kmeans'"):
        ve.tl.cluster(adata, use_rep="fair", method="k-means")
