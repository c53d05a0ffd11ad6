import numpy as np
import pytest

import vae_eval as ve
from benchmarks import scib_agreement
from benchmarks.scib import AGREEMENT, latent
from vae_eval.kernels.neighbors import nearest
from vae_eval.metrics.linalg.graph import fuzzy_graph

peer = pytest.importorskip("scib_metrics")


@pytest.fixture(autouse=True)
def exact_diffusion_neighbours(monkeypatch):
    """Replace the approximate search inside the peer's kBET, which also takes a minute to compile."""

    def search(points, n_neighbors):
        return peer.nearest_neighbors.NeighborsResults(*scib_agreement.exact_neighbours(points, n_neighbors))

    monkeypatch.setattr(peer.nearest_neighbors, "pynndescent", search)


def assert_agrees(adata):
    gaps = scib_agreement.differences(adata)
    assert not {name: gaps[name] for name, _, tolerance in AGREEMENT if not abs(gaps[name]) <= tolerance}
    assert abs(gaps["total"]) < 0.03


def test_generated_latent_with_awkward_labels():
    adata = latent(1500, n_dims=8, n_labels=4, n_batches=3, separation=2)
    labels, batches = adata.obs["label"], adata.obs["batch"]
    adata.obsm["latent"][(labels == "type 00") & (np.arange(1500) % 2 == 0)] += 30  # two large parts
    adata.obs.loc[labels == "type 02", "batch"] = "batch 0"  # isolated
    adata.obs.loc[(labels == "type 03") & (batches == "batch 1"), "batch"] = "batch 2"
    adata.obs.loc[labels.index[labels == "type 03"][0], "batch"] = "batch 1"  # alone in its batch
    assert_agrees(adata)


@pytest.mark.slow
def test_real_latent(real):
    assert_agrees(scib_agreement.prepared(real("pancreas_5tech"), None, "batch", "cell_type"))


def test_the_graph_is_umaps(blobs):
    points = blobs().obsm["latent"]
    expected = peer.nearest_neighbors.NeighborsResults(*scib_agreement.exact_neighbours(points, 15))
    found = fuzzy_graph(*nearest(points, 14))
    np.testing.assert_allclose(found.toarray(), expected.knn_graph_connectivities.toarray(), atol=1e-4)


def test_the_default_unintegrated_embedding_is_the_benchmarkers(real):
    counts = real("pancreas_5tech")
    adata = scib_agreement.prepared(counts, None, "batch", "cell_type")
    counts.obsm["latent"] = adata.obsm["latent"] = adata.obsm["before"][:, 4:].copy()
    expected = ve.tl.scib(adata, use_rep="latent", unintegrated_rep="before").scores["pcr_comparison"]
    assert 0 < expected < 1
    for data in (adata, counts):
        assert ve.tl.scib(data, use_rep="latent").scores["pcr_comparison"] == pytest.approx(expected, abs=1e-4)


def test_aggregates_are_unscaled_means(blobs):
    scores = ve.tl.scib(blobs(shift=1), use_rep="latent").scores
    bio, batch = scores.iloc[:5].mean(), scores.iloc[5:10].mean()
    expected = [bio, batch, 0.6 * bio + 0.4 * batch]
    assert list(scores[["bio_conservation", "batch_correction", "total"]]) == pytest.approx(expected)
