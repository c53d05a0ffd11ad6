import random
from dataclasses import replace

import anndata as ad
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import vae_eval as ve

TOOLS = pytest.mark.parametrize("tool", [ve.tl.probe, ve.tl.cluster])


def peer():
    return make_pipeline(StandardScaler(), LogisticRegression(tol=1e-9, max_iter=5000))


def test_a_split_gives_scikit_learns_numbers(adata):
    ve.pp.split(adata)
    train, z, labels = (adata.obs["split"] == "train").to_numpy(), adata.obsm["fair"], adata.obs["cell_type"]
    predicted = peer().fit(z[train], labels[train]).predict(z[~train])
    result = ve.tl.probe(adata, use_rep="fair", split_key="split")
    np.testing.assert_array_equal(result.confusion, metrics.confusion_matrix(labels[~train], predicted))
    assert result.scores["macro_f1"] == pytest.approx(metrics.f1_score(labels[~train], predicted, average="macro"))


def test_few_groups_are_left_out_one_by_one(adata):
    z, labels = adata.obsm["fair"], adata.obs["cell_type"]
    predicted = cross_val_predict(peer(), z, labels, groups=adata.obs["donor"], cv=LeaveOneGroupOut())
    result = ve.tl.probe(adata, use_rep="fair", group_key="donor")
    np.testing.assert_array_equal(result.confusion, metrics.confusion_matrix(labels, predicted))


@pytest.mark.parametrize("split_key", [None, "split"])
def test_groups_keep_the_probe_from_recognising_the_donor(bare, split_key):
    rng = np.random.default_rng(0)
    donor = np.arange(900) % 30
    data = bare(rng.normal(size=(30, 40))[donor] + rng.normal(0, 0.1, (900, 40)), donor % 2, donor=donor)
    ve.pp.split(data)
    options = {"use_rep": "z", "label_key": "cell_type", "split_key": split_key}
    assert ve.tl.probe(data, **options).scores["accuracy"] == 1
    accuracy = ve.tl.probe(data, group_key="donor", **options).estimates["accuracy"]
    assert accuracy.low < 0.5 and accuracy.high - accuracy.low > 0.25


def test_many_dimensions_of_noise_score_as_chance(bare):
    data = bare(np.random.default_rng(0).normal(size=(300, 400)), np.arange(300) % 3)
    result = ve.tl.probe(data, use_rep="z", label_key="cell_type")
    assert result.estimates["accuracy"].low < result.scores["chance_accuracy"] < result.estimates["accuracy"].high


@TOOLS
def test_the_reference_is_the_stronger_pca(adata, tool):
    result = tool(adata, use_rep="fair")
    name, scores = next(iter(result.better)), result.scores
    assert scores[f"plain_pca_{name}"] != scores[f"scaled_pca_{name}"]
    assert scores[f"pca_{name}"] == max(scores[f"plain_pca_{name}"], scores[f"scaled_pca_{name}"])
    assert scores[f"{name}_gain"] == pytest.approx(scores[name] - scores[f"pca_{name}"])


@TOOLS
def test_row_order_label_names_and_threads_play_no_part(adata, tool, monkeypatch):
    expected = tool(adata, use_rep="fair").intervals
    other = adata[::-1].copy()
    other.obs["cell_type"] = 7 - other.obs["cell_type"].cat.codes
    monkeypatch.setattr(ve.settings, "n_threads", 1)
    pd.testing.assert_frame_equal(tool(other, use_rep="fair", label_key="cell_type").intervals, expected)


@TOOLS
def test_a_new_seed_stays_within_the_interval(adata, tool):
    first, second = (tool(adata, use_rep="fair", rng=seed).intervals for seed in (0, 1))
    assert not first.equals(second)
    assert not ((second["value"] < first["low"]) | (second["value"] > first["high"])).any()


@TOOLS
def test_ood_cells_are_never_used(adata, tool):
    adata.obs["split"] = np.where(adata.obs["donor"] == "a", "ood", "train")
    without = adata[adata.obs["split"] != "ood"].copy()
    pd.testing.assert_frame_equal(tool(adata, use_rep="fair").intervals, tool(without, use_rep="fair").intervals)


@TOOLS
def test_unlabelled_cells_and_small_classes_are_left_out_and_counted(adata, tool):
    labels = adata.obs["cell_type"].cat.add_categories(["rare", "unused", "Unknown"])
    labels.iloc[:3], labels.iloc[3:10], labels.iloc[10:14] = "rare", np.nan, "Unknown"
    adata.obs["cell_type"] = labels
    result = tool(adata, use_rep="perfect")
    assert result.scores.iloc[0] == 1 and result.params["n_scored"] == 886
    assert "11 unlabelled" in result.notes["left_out"]
    assert "3 in classes of fewer than 5 cells ('rare')" in result.notes["left_out"]


def test_a_class_that_one_group_holds_alone_is_left_out(adata):
    first = adata.obs["cell_type"] == adata.obs["cell_type"].iloc[0]
    adata.obs.loc[first, "donor"] = "a"
    result = ve.tl.probe(adata, use_rep="perfect", group_key="donor")
    assert len(result.per_class) == 3 and list(result.params["left_out"].values()) == [first.sum()]


@TOOLS
@pytest.mark.parametrize("column", ["cell_type", "copy"])
def test_cells_whose_labels_the_model_trained_on_are_not_scored(adata, linear_model, tool, column):
    adata.obs["copy"] = adata.obs["cell_type"]
    model = linear_model(adata, adata.obs_names[:700])
    for labelled, n_scored in ((adata.obs_names[:300], 600), (None, 200), (adata.obs_names, 0)):
        model.training = replace(model.training, labelled={column: labelled})
        result = tool(adata, model, label_key="cell_type")
        assert result.params["n_scored"] == n_scored
    assert result.scores.isna().all() and "trained on the labels" in result.notes[result.scores.index[0]]
    assert tool(adata, model, label_key="donor").params["n_scored"] == 900


@TOOLS
@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"label_key": "celltype"}, KeyError, "Did you mean 'cell_type'"),
        ({"use_rep": "fare"}, KeyError, "Did you mean 'fair'"),
        ({"use_rep": "broken"}, ValueError, "NaN"),
        ({"use_rep": None}, TypeError, "use_rep"),
        ({"label_key": "same"}, ValueError, "only one class"),
        ({"label_key": "barcode"}, ValueError, "larger classes"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_written(adata, tool, options, error, words):
    adata.obs["same"], adata.obs["barcode"] = "T", adata.obs_names
    adata.obsm["broken"] = np.where(adata.obsm["fair"] > 4, np.nan, 0)
    with pytest.raises(error, match=words):
        tool(adata, **{"use_rep": "fair", **options})
    assert "vae_eval" not in adata.uns


@pytest.mark.parametrize(("argument", "words"), [("split_key", "no 'test' cells"), ("group_key", "two groups")])
def test_a_split_or_grouping_with_one_side_is_refused(adata, argument, words):
    adata.obs["all"] = "train"
    with pytest.raises(ValueError, match=words):
        ve.tl.probe(adata, use_rep="fair", **{argument: "all"})


@TOOLS
def test_cluster_numbers_are_never_taken_for_labels(adata, tool):
    adata.obs["cell_type"] = adata.obs["cell_type"].cat.codes
    with pytest.raises(ValueError, match="Pass label_key"):
        tool(adata, use_rep="fair")


@TOOLS
def test_results_survive_a_file_and_random_states_are_untouched(adata, tool, tmp_path):
    before = random.getstate(), np.random.get_state()[1].tolist()
    result = tool(adata, use_rep="fair")
    assert before == (random.getstate(), np.random.get_state()[1].tolist())
    adata.write_h5ad(tmp_path / "cells.h5ad")
    assert ve.get.result(ad.read_h5ad(tmp_path / "cells.h5ad"), result.tool) == result


def test_census_labels_are_read_as_well_as_published(real):
    scores = ve.tl.probe(real("adult_income"), use_rep="X", label_key="income", split_key="split").scores
    assert scores["accuracy"] == pytest.approx(0.852, abs=0.002)


@pytest.mark.parametrize("n_classes", [3, 45])
def test_the_plot_shows_each_labels_f1(bare, n_classes):
    rng, codes = np.random.default_rng(0), np.arange(450) % n_classes
    data = bare(rng.normal(size=(n_classes, 5))[codes] + rng.normal(size=(450, 5)), [f"${c}^$ γδ" for c in codes])
    lowest = ve.tl.probe(data, use_rep="z").per_class["f1"].nsmallest(40)
    ve.pl.probe(data).canvas.draw()
    ax = plt.subplots()[1]
    assert ve.pl.probe(data, ax=ax) is ax
    assert sorted(ax.lines[0].get_xdata()) == sorted(lowest)
