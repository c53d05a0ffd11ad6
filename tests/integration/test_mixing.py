import anndata as ad
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse, stats
from scipy.spatial.distance import cdist

import vae_eval as ve
from benchmarks import adult
from vae_eval.evaluate.setup.arguments import resolve
from vae_eval.evaluate.setup.streams import Stream


def on_a_line(places, batches):
    return ad.AnnData(np.array(places, float)[:, None], obs=pd.DataFrame({"batch": list(batches)}).rename(index=str))


def by_the_definitions(points, batches, k):
    """Return each cell's kBET p-value and local silhouette, one cell at a time."""
    full, (names, counts) = cdist(points, points), np.unique(batches, return_counts=True)
    np.fill_diagonal(full, np.inf)
    found = []
    for row, own in zip(full, batches, strict=True):
        near = np.argsort(row)[:k]
        same = batches[near] == own
        silhouette = 1 if same.all() else -1
        if 0 < same.sum() < k:
            a, b = row[near][same].mean(), row[near][~same].mean()
            silhouette = (b - a) / max(a, b)
        found.append([*(np.sum(batches[near] == name) for name in names), silhouette])
    found = np.array(found)
    return stats.chisquare(found[:, :-1], k * counts / len(batches), axis=1).pvalue, found[:, -1]


@given(st.integers(0, 999), st.integers(2, 6), st.sampled_from([3, 12, 40]), st.floats(0, 3))
def test_scores_follow_their_definitions(blobs, seed, n_batches, k, shift):
    shares = np.arange(2, 2 + n_batches) / np.arange(2, 2 + n_batches).sum()
    adata = blobs(240, n_labels=2, shares=shares, shift=shift, seed=seed)
    result = ve.tl.mixing(adata, use_rep="latent", k=k, alpha=0.05)
    points, batches, labels = adata.obsm["latent"], adata.obs["batch"].to_numpy(), adata.obs["cell_type"].to_numpy()
    p, silhouette = by_the_definitions(points, batches, k)
    np.testing.assert_allclose(adata.obs["mixing_kbet_pvalue"], p, atol=1e-6)
    np.testing.assert_allclose(adata.obs["mixing_local_silhouette"], silhouette, atol=1e-5)
    np.testing.assert_allclose(result.per_batch["kbet_rejection"], pd.Series(p < 0.05).groupby(batches).mean())
    inside = [by_the_definitions(points[labels == name], batches[labels == name], k) for name in np.unique(labels)]
    expected = {
        "kbet_rejection": np.mean(p < 0.05),
        "local_silhouette": silhouette.mean(),
        "mean_kbet_rejection": np.mean([np.mean(p < 0.05) for p, _ in inside]),
        "mean_local_silhouette": np.mean([values.mean() for _, values in inside]),
    }
    assert result.scores[list(expected)].to_dict() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("k", "expected"), [(3, [4 / 5, 3 / 4, -3 / 8, 5 / 13]), (2, [2 / 3, 1 / 2, -1, 1 / 3])])
def test_local_silhouette_by_hand(k, expected):
    adata = on_a_line([0, 1, 3, 7], "AABB")
    result = ve.tl.mixing(adata, use_rep="X", k=k)
    np.testing.assert_allclose(adata.obs["mixing_local_silhouette"], expected, rtol=1e-6)
    assert result.per_batch.loc["A", "local_silhouette"] == pytest.approx(np.mean(expected[:2]))


def test_kbet_by_hand():
    adata = on_a_line([0, 1, 2, 3, 10, 11, 12, 13], "AAAABBBB")
    assert ve.tl.mixing(adata, use_rep="X", k=3, alpha=0.1).scores["kbet_rejection"] == 1
    np.testing.assert_allclose(adata.obs["mixing_kbet_pvalue"], 0.083265, atol=1e-6)


def test_shares_follow_their_definitions(blobs):
    adata = blobs(300, shift=1.5, separation=1.5)
    points, batches, labels = adata.obsm["latent"], adata.obs["batch"].to_numpy(), adata.obs["cell_type"].to_numpy()
    full, same_label, other_batch = cdist(points, points), labels == labels[:, None], batches != batches[:, None]
    np.fill_diagonal(full, np.inf)
    inside = np.argsort(np.where(same_label, full, np.inf), axis=1)[:, :10]
    share = np.take_along_axis(other_batch, inside, axis=1).mean() / (
        (other_batch & same_label).sum(axis=1).mean() / 99
    )
    purity = np.take_along_axis(same_label, np.argsort(full, axis=1)[:, :10], axis=1).mean()
    scores = ve.tl.mixing(adata, use_rep="latent").scores
    assert scores["within_label_mixing"] == pytest.approx(share)
    assert scores["label_conservation"] == pytest.approx((purity - 99 / 299) / (1 - 99 / 299))


@pytest.mark.parametrize("shares", [(0.5, 0.5), (0.7, 0.2, 0.1)])
def test_references_show_what_mixed_and_unmixed_look_like(blobs, shares):
    scores = ve.tl.mixing(blobs(1500, shares=shares), use_rep="latent").scores
    for name in ("kbet_rejection", "local_silhouette", "ilisi", "mean_kbet_rejection", "within_label_mixing"):
        assert scores[name] == pytest.approx(scores[f"shuffled_{name}"], abs=0.06)
    assert (
        scores["pca_kbet_rejection"] > 0.95 and scores["pca_ilisi"] < 0.05 and scores["pca_within_label_mixing"] < 0.05
    )


def test_intervals_cover_the_mean_over_new_samples(blobs):
    found = [ve.tl.mixing(blobs(900, shift=1.2, seed=seed), use_rep="latent").intervals for seed in range(30)]
    for name in ("kbet_rejection", "local_silhouette", "ilisi", "within_label_mixing", "label_conservation_gain"):
        value, low, high = np.array([table.loc[name] for table in found]).T
        assert np.mean((low <= value.mean()) & (value.mean() <= high)) >= 0.8, name


@pytest.mark.parametrize("tool", [ve.tl.mixing, ve.tl.scib])
def test_order_names_storage_and_threads_change_nothing(blobs, tool, monkeypatch):
    adata = blobs(1300, shares=(0.6, 0.3, 0.1), shift=1, separation=1.5)
    adata.obs.loc[adata.obs_names[:30], "cell_type"] = "rare"
    first = tool(adata, use_rep="latent").scores
    other = adata[np.random.default_rng(1).permutation(adata.n_obs)].copy()
    other.obs["cell_type"] = other.obs["cell_type"].replace({"rare": "z", "type 2": "a"})
    other.obs["batch"] = other.obs["batch"].replace({"batch 0": "z"})
    other.obsm["latent"] = sparse.csr_matrix(other.obsm["latent"])
    monkeypatch.setattr(ve.settings, "n_threads", 1)
    pd.testing.assert_series_equal(tool(other, use_rep="latent").scores, first, atol=1e-6)


def test_array_functions_give_the_tools_scores(blobs):
    adata = blobs(shift=1, separation=1.5)
    scores = pd.concat([tool(adata, use_rep="latent").scores for tool in (ve.tl.mixing, ve.tl.scib)]).to_dict()
    points, batches, labels = pd.DataFrame(adata.obsm["latent"]), list(adata.obs["batch"]), adata.obs["cell_type"]
    for names, columns in (
        ("kbet_rejection local_silhouette ilisi", [batches]),
        ("label_conservation clisi silhouette_label graph_connectivity kmeans_nmi kmeans_ari", [labels]),
        ("mean_kbet_rejection mean_local_silhouette within_label_mixing", [batches, labels]),
        ("isolated_labels bras kbet_per_label", [batches, labels]),
    ):
        for name in names.split():
            seed = {"rng": resolve(adata).rng(Stream.SCIB)} if "kmeans" in name else {}
            assert getattr(ve.metrics, name)(points, *columns, **seed) == pytest.approx(scores[name], abs=1e-6), name
    suite = ve.metrics.scib(points, batches, labels, unintegrated=adata.X, rng=resolve(adata).rng(Stream.SCIB))
    assert suite["total"] == pytest.approx(scores["total"], abs=1e-5)
    assert suite["pcr_comparison"] == ve.metrics.pcr_comparison(points, batches, unintegrated=adata.X)


def test_only_the_documented_fields_are_written_and_they_survive_a_file(blobs, tmp_path):
    adata = blobs()
    before = adata.copy()
    results = {"m": ve.tl.mixing(adata, use_rep="latent", key_added="m"), "scib": ve.tl.scib(adata, use_rep="latent")}
    assert set(adata.obs) - set(before.obs) == {"m_kbet_pvalue", "m_local_silhouette", "m_lisi"}
    assert list(adata.obsm) == ["latent"] and list(adata.uns) == ["vae_eval"] and not adata.varm
    assert np.array_equal(adata.X, before.X) and np.array_equal(adata.obsm["latent"], before.obsm["latent"])
    adata.write_h5ad(tmp_path / "saved.h5ad")
    saved = ad.read_h5ad(tmp_path / "saved.h5ad")
    assert all(ve.get.result(saved, key) == result for key, result in results.items())


@pytest.mark.parametrize(
    ("key", "named"), [("X_umap", "UMAP"), ("tSNE", "t-SNE"), ("copy", "UMAP"), ("flat", "layout")]
)
def test_a_layout_is_named_as_one(blobs, key, named):
    adata = blobs()
    adata.obsm["X_umap"] = adata.obsm["copy"] = adata.obsm["tSNE"] = adata.X[:, :2]
    adata.obsm["flat"] = adata.X[:, 2:4]
    assert named in ve.tl.mixing(adata, use_rep=key).notes["embedding"]
    assert "embedding" not in ve.tl.mixing(adata, use_rep="latent").notes


def test_the_published_row_for_adult_is_reproduced(real):
    row = adult.raw_data_row(real("adult_income"))
    assert ((row["found"] - row["published"]).abs() <= row["tolerance"]).all(), row
