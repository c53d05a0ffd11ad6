"""Inputs on which a naive implementation gives a wrong or flattering number."""

import numpy as np
import pandas as pd
import pytest

import vae_eval as ve

TOOLS = pytest.mark.parametrize("tool", [ve.tl.mixing, ve.tl.scib])


def run(tool, adata, **options):
    result = tool(adata, use_rep="latent", batch_key="batch", label_key="cell_type", **options)
    assert all(result.notes[name] for name in result.scores.index[result.scores.isna()])
    return result


def assert_same(result, expected, but="shuffled|pca|gain"):
    names = expected.scores.index[~expected.scores.index.str.contains(but)]
    pd.testing.assert_series_equal(result.scores[names], expected.scores[names], atol=1e-4)


@TOOLS
@pytest.mark.parametrize("kind", ["constant", "rounding", "tiny", "most", "a point per label"])
def test_a_collapsed_embedding_has_no_scores(blobs, tool, kind):
    adata = blobs()
    latent = adata.obsm["latent"]
    adata.obsm["latent"] = {
        "constant": np.zeros_like(latent),
        "rounding": 1 + np.float32(1e-7) * np.sign(latent),
        "tiny": latent * 1e-30,
        "most": latent * (np.arange(600) < 200)[:, None],
        "a point per label": pd.get_dummies(adata.obs["cell_type"]).to_numpy(),
    }[kind]
    result = run(tool, adata)
    assert result.scores.isna().all() and "collapsed" in result.notes["ilisi"]


@TOOLS
def test_one_nan_row_is_an_error_and_nothing_is_written(blobs, tool):
    adata = blobs()
    adata.obsm["latent"][5] = np.nan
    with pytest.raises(ValueError, match="NaN"):
        run(tool, adata)
    assert not adata.uns and list(adata.obs) == ["cell_type", "batch"]


@TOOLS
def test_unused_categories_change_nothing(blobs, tool):
    adata = blobs(shift=1)
    expected = run(tool, adata)
    for key in ("batch", "cell_type"):
        adata.obs[key] = pd.Categorical(adata.obs[key], ["absent", *sorted(set(adata.obs[key]))])
    assert_same(run(tool, adata), expected)


def test_unequal_batches_are_read_against_the_shuffle_and_per_batch(blobs):
    mixed, apart = (blobs(3000, shares=(0.95, 0.05), shift=shift) for shift in (0, 30))
    for tool in (ve.tl.mixing, ve.tl.scib):
        scores = run(tool, mixed).scores
        assert scores["ilisi"] < 0.15 and scores["ilisi"] == pytest.approx(scores["shuffled_ilisi"], abs=0.02)
    result = run(ve.tl.mixing, apart)
    assert result.per_batch.loc["batch 1", "kbet_rejection"] == 1 and "batch 1" in result.notes["small_batches"]
    assert result.scores["local_silhouette"] == 1 and result.scores["within_label_mixing"] == 0


@TOOLS
def test_a_constant_dimension_changes_nothing(blobs, tool):
    adata = blobs(shift=1)
    expected = run(tool, adata)
    adata.obsm["latent"] = np.pad(adata.obsm["latent"], [(0, 0), (0, 1)])
    assert_same(run(tool, adata), expected, but="kmeans|bio|total|pca|gain")


@TOOLS
@pytest.mark.parametrize("change", [lambda z: z + 1e4, lambda z: z * 1e-12, lambda z: z * 1e12])
def test_offset_and_scale_change_only_what_depends_on_the_origin(blobs, tool, change):
    adata = blobs(shift=1)
    expected = run(tool, adata)
    adata.obsm["latent"] = change(adata.obsm["latent"].astype(float))
    result = run(tool, adata)
    assert_same(result, expected, but="bras|batch_correction|total")
    assert ("origin" in result.notes) == (tool is ve.tl.scib and adata.obsm["latent"].min() > 0)


@TOOLS
def test_repeated_cells_are_scored_once(blobs, tool):
    adata = blobs(100)
    with pytest.warns(UserWarning, match="unique"):
        repeated = adata[np.tile(np.arange(100), 6)].copy()
    repeated.obs_names_make_unique()
    result = run(tool, repeated)
    assert "duplicates" in result.notes["duplicates"]
    assert_same(result, run(tool, adata))


def test_equal_rows_of_different_batches_are_all_kept_and_their_order_is_no_batch_effect():
    rng = np.random.default_rng(0)
    points, batches = rng.integers(12, size=(3000, 2)), np.repeat(["first", "second"], 1500)
    with pytest.warns(UserWarning, match="all were kept"):
        assert ve.metrics.kbet_rejection(points, batches, k=10) < 0.05


@pytest.mark.parametrize(
    ("tool", "names"), [(ve.tl.scib, ["bras", "kbet_per_label"]), (ve.tl.mixing, ["mean_kbet_rejection"])]
)
def test_labels_in_one_batch_are_listed_and_leave_nothing_if_all_are(blobs, tool, names):
    adata = blobs()
    adata.obs["batch"] = adata.obs["batch"].where(adata.obs["cell_type"] == "type 0", "batch 0")
    assert "'type 1', 'type 2'" in " ".join(run(tool, adata).notes.values())
    adata.obs["batch"] = adata.obs["cell_type"]
    scores = run(tool, adata).scores
    assert scores[names].isna().all() and np.isnan(scores.get("total", np.nan))


def test_few_cells_lower_k_and_say_so(blobs):
    adata = blobs(40, shift=30, n_labels=2, separation=10)
    result = run(ve.tl.mixing, adata)
    assert result.scores["kbet_rejection"] > 0.5 and result.scores["ilisi"] < 0.1 and "lowered" in result.notes["k"]
    result = run(ve.tl.scib, blobs(40, separation=10))
    assert result.scores["clisi"] > 0.9 and "lowered" in result.notes["lisi_neighbours"]


@TOOLS
@pytest.mark.parametrize("n", [1, 2, 3, 5, 9, 12, 21])
def test_a_handful_of_separated_cells_never_looks_mixed(blobs, tool, n):
    adata = blobs(n, n_labels=2, shift=50)
    scores = run(tool, adata).scores
    assert not scores["ilisi"] > 0.5 and not scores.get("kbet_per_label", 0) > 0.5
    assert not scores.get("kbet_rejection", 1) < 0.3


@pytest.mark.parametrize(("tool", "key"), [(ve.tl.mixing, "batch"), (ve.tl.scib, "batch"), (ve.tl.scib, "cell_type")])
def test_cells_without_a_batch_or_label_are_left_out(blobs, tool, key):
    adata = blobs(shift=1)
    expected = run(tool, adata[60:].copy())
    adata.obs.loc[adata.obs_names[:60], key] = np.nan
    result = run(tool, adata)
    assert_same(result, expected, but="pca|gain|shuffled|pcr|batch_correction|total")
    assert "60 cells have no" in " ".join(result.notes.values())


def test_unlabelled_cells_still_count_towards_overall_mixing(blobs):
    adata = blobs(shift=1)
    whole, labelled = run(ve.tl.mixing, adata), run(ve.tl.mixing, adata[60:].copy())
    adata.obs.loc[adata.obs_names[:60], "cell_type"] = None
    result = run(ve.tl.mixing, adata)
    assert_same(result, whole, but="mean|label|least")
    assert "60 cells have no label" in result.notes["missing_label"]
    assert_same(result, labelled, but="^(?!mean|within|label|least)|gain")


def test_lisi_weights_do_not_underflow_in_many_dimensions():
    points, labels = np.random.default_rng(0).normal(size=(600, 2000)), np.arange(600) % 3
    assert 0.15 < ve.metrics.clisi(points, labels) < 0.22


@TOOLS
@pytest.mark.parametrize(("batches", "reason"), [("same", "one batch"), (np.arange(600), "600 batches")])
def test_one_batch_or_one_per_cell_has_no_mixing(blobs, tool, batches, reason):
    adata = blobs()
    adata.obs["batch"] = batches
    result = run(tool, adata)
    assert reason in result.notes["ilisi"] and np.isnan(result.scores.get("total", np.nan))
    assert result.scores["label_conservation" if tool is ve.tl.mixing else "bio_conservation"] > 0.5


@TOOLS
@pytest.mark.parametrize("key", ["batch", "cell_type"])
@pytest.mark.parametrize("value", [None, "same"])
def test_empty_and_constant_columns_give_reasons(blobs, tool, key, value):
    adata = blobs()
    adata.obs[key] = value
    assert run(tool, adata).scores.isna().any()


def test_without_x_only_the_references_are_missing(blobs):
    adata = blobs()
    adata.X = None
    scores = run(ve.tl.mixing, adata).scores
    assert set(scores.index[scores.isna()]) == set(scores.filter(regex="pca|gain").index)
    assert "unintegrated_rep" in run(ve.tl.scib, adata).notes["pcr_comparison"]


def test_bad_arguments_name_their_remedy(blobs):
    adata = blobs()
    for options, error in (({"k": 0}, ValueError), ({"k": 2.5}, TypeError), ({"alpha": 5}, ValueError)):
        with pytest.raises(error, match="must"):
            run(ve.tl.mixing, adata, **options)
    with pytest.raises(KeyError, match="Did you mean 'batch'"):
        ve.tl.mixing(adata, use_rep="latent", batch_key="bach")
    with pytest.raises(ValueError, match="one per cell"):
        ve.metrics.ilisi(adata.X, ["a", "b"])
    with pytest.raises(ValueError, match="NaN"):
        ve.metrics.silhouette_label(np.full((600, 2), np.nan), adata.obs["cell_type"])
    with pytest.warns(UserWarning, match="one batch"):
        assert np.isnan(ve.metrics.ilisi(adata.X, ["a"] * 600))
    del adata.obs["batch"]
    with pytest.raises(ValueError, match="Pass batch_key"):
        ve.tl.mixing(adata, use_rep="latent")


@pytest.mark.parametrize(("n", "share"), [(600, 0.4), (200, 0.2)])
def test_a_batch_collapsed_to_a_point_is_not_dropped_as_duplicates(blobs, n, share):
    adata = blobs(n, shares=(1 - share, share))
    del adata.obs["cell_type"]
    adata.obsm["latent"][adata.obs["batch"] == "batch 1"] = 50
    result = ve.tl.mixing(adata, use_rep="latent")
    assert result.scores["kbet_rejection"] > 0.9 and "collapsed" in result.notes["duplicates"]


@pytest.mark.parametrize("n_labels", [600, 500])
def test_a_label_per_cell_is_neither_pure_nor_connected(blobs, n_labels):
    adata = blobs()
    adata.obs["cell_type"] = np.arange(600) % n_labels
    result = run(ve.tl.scib, adata)
    assert result.scores[["clisi", "graph_connectivity", "kmeans_nmi", "silhouette_label"]].isna().all()
    assert f"{n_labels} labels" in result.notes["clisi"] and result.scores["ilisi"] > 0.8


def test_labels_too_small_to_fail_kbet_are_named_and_leave_nothing_if_all_are(blobs):
    result = run(ve.tl.scib, blobs(40, shift=100))
    assert np.isnan(result.scores["kbet_per_label"]) and "under 22 cells" in result.notes["kbet_per_label"]
    adata = blobs()
    adata.obs.loc[adata.obs_names[:14], "cell_type"] = "rare"
    assert "'rare'" in run(ve.tl.scib, adata).notes["kbet_per_label_small"]


def test_every_kbet_names_a_small_batch_that_it_hides(blobs):
    adata = blobs(3000, shares=(0.99, 0.01), shift=100)
    points, batches, labels = adata.obsm["latent"], adata.obs["batch"], adata.obs["cell_type"]
    for function, columns in (
        (ve.metrics.kbet_rejection, [batches]),
        (ve.metrics.mean_kbet_rejection, [batches, labels]),
        (ve.metrics.kbet_per_label, [batches, labels]),
    ):
        with pytest.warns(UserWarning) as caught:
            function(points, *columns)
        assert any("cells of batch 'batch 1' are rejected" in str(warning.message) for warning in caught)
    assert run(ve.tl.scib, adata).per_batch.loc["batch 1", "kbet_per_label"] < 0.1
    assert "small_batches" not in run(ve.tl.scib, blobs(3000, shares=(0.99, 0.01))).notes


def test_with_hundreds_of_batches_the_silhouette_is_read_against_the_shuffle(blobs):
    adata = blobs(1200)
    assert "silhouette_reference" not in run(ve.tl.mixing, adata).notes
    adata.obs["batch"] = np.arange(1200) // 6
    result = run(ve.tl.mixing, adata)
    assert result.scores["local_silhouette"] < -0.5 and "shuffled" in result.notes["silhouette_reference"]
