"""`tl.scib` with a sample of cells scored against all."""

import numpy as np
import pandas as pd
import pytest

import vae_eval as ve
from vae_eval.metrics.stats import sampling

SAMPLED = ["isolated_labels", "silhouette_label", "clisi", "ilisi", "kbet_per_label", "graph_connectivity"]
LINEAR = ["kmeans_nmi", "kmeans_ari", "bras", "pcr_comparison"]
AGGREGATES = ["bio_conservation", "batch_correction", "total"]


def scib(adata, **options):
    return ve.tl.scib(
        adata, use_rep="latent", batch_key="batch", label_key="cell_type", unintegrated_rep="X", **options
    )


@pytest.fixture(scope="module")
def atlas(blobs):
    """Two large labels and a rare one that lies in a single batch, with the exact result."""
    adata = blobs(7000, n_labels=2, shift=0.4, shares=(0.6, 0.39, 0.01))
    adata.obs.iloc[:30] = ["rare", "batch 0"]
    adata.obsm["latent"][:30, 3] += 5
    return adata, scib(adata)


def test_intervals_hold_the_exact_scores_and_the_rest_are_exact(atlas):
    adata, exact = atlas
    result = scib(adata, sample_size=600)
    table = result.intervals.loc[SAMPLED + AGGREGATES].assign(exact=exact.scores)
    assert table.query("not low - 1e-9 <= exact <= high + 1e-9 or high - low > 0.25").empty
    pd.testing.assert_frame_equal(result.intervals.loc[LINEAR], exact.intervals.loc[LINEAR])
    assert exact.intervals["low"].isna().all() and "sample_size" not in exact.notes
    size = result.provenance["sizes"]["cells scored for scIB"]
    assert 600 < size < 1000 and f"{size} cells" in result.notes["sample_size"]
    pd.testing.assert_series_equal(result.per_label.loc["rare"], exact.per_label.loc["rare"])
    np.testing.assert_allclose(result.per_batch["kbet_per_label"], exact.per_batch["kbet_per_label"], atol=0.15)


def test_row_order_label_names_and_threads_have_no_say(atlas, monkeypatch):
    adata, other = atlas[0], atlas[0][::-1].copy()
    other.obs["cell_type"] = other.obs["cell_type"].replace("type 0", "z")
    expected = scib(adata, sample_size=300).intervals
    monkeypatch.setattr(ve.settings, "n_threads", 1)
    pd.testing.assert_frame_equal(scib(other, sample_size=300).intervals, expected)


def test_small_clumps_of_one_batch_are_not_thinned_away(blobs):
    adata, clumps = blobs(6000, n_labels=1), np.arange(6000) % 150
    adata.obsm["latent"] = adata.obsm["latent"][clumps] + adata.X / 30
    adata.obs["batch"] = np.char.mod("batch %d", clumps % 2)
    exact, thinned, sampled = scib(adata).scores, scib(adata[:300].copy()).scores, scib(adata, sample_size=300)
    for name in ("kbet_per_label", "graph_connectivity"):
        assert sampled.estimates[name].low <= exact[name] <= sampled.estimates[name].high < thinned[name]


def test_every_label_is_scored_however_small_the_sample(blobs):
    adata = blobs(3000, n_labels=1)
    adata.obs["cell_type"] = np.char.mod("type %d", np.arange(3000) % 60)
    assert scib(adata, sample_size=100).per_label["silhouette_label"].notna().all()


def test_undefined_scores_keep_their_reasons(blobs):
    adata = blobs(900, shares=(1.0,))
    result = scib(adata, sample_size=100)
    assert "one batch" in result.notes["kbet_per_label"] and result.intervals.loc["total"].isna().all()
    assert result.intervals.loc["bio_conservation"].notna().all()


def test_sampling_starts_beyond_the_stated_size(blobs, monkeypatch):
    monkeypatch.setattr(sampling, "EXACT_BY_DEFAULT", 899)
    monkeypatch.setattr(sampling, "_SCORED", 200)
    assert "sample_size" in scib(blobs(900)).notes
    assert "sample_size" not in {**scib(blobs(899)).notes, **scib(blobs(900), sample_size="all").notes}


def test_exact_work_past_the_limit_is_refused_before_the_cells_are_read(blobs, monkeypatch):
    points = np.broadcast_to(np.float32("nan"), (sampling.EXACT_AT_MOST + 1, 30))
    for score in (ve.metrics.silhouette_label, ve.metrics.ilisi, ve.metrics.kbet_rejection):
        with pytest.raises(ValueError, match="limit for all-pairs work"):
            score(points, None)
    monkeypatch.setattr(sampling, "EXACT_AT_MOST", 500)
    monkeypatch.setattr(sampling, "_SCORED", 200)
    adata = blobs(600)
    assert ve.metrics.bras(adata.obsm["latent"], adata.obs["batch"], adata.obs["cell_type"]) > 0.8
    with pytest.raises(ValueError, match="limit for all-pairs work"):
        ve.tl.scib(adata, use_rep="absent", sample_size="all")
    assert "vae_eval" not in adata.uns
