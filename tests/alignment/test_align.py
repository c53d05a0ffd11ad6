import anndata as ad
import mudata
import numpy as np
import pandas as pd
import pytest
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.spatial.distance import cdist

import vae_eval as ve
from vae_eval.metrics.alignment.matching import foscttm
from vae_eval.protocol import alignment as protocol
from vae_eval.protocol.judge import Judge


def align(mdata, **options):
    return ve.tl.align(mdata, **{"use_rep": "X_z", **options})


@pytest.mark.parametrize(("metric", "numbers"), [("euclidean", False), ("cosine", False), ("euclidean", True)])
def test_equals_univi(paired, blobs, metric, numbers):
    from univi.evaluation import evaluate_alignment

    a, b, labels = blobs
    labels = np.array([int(label[4:]) for label in labels]) if numbers else labels
    result = align(paired(labels, a=a, b=b), label_key="cell_type", metric=metric)
    accuracies = []
    for direction, (z1, z2) in {("a", "b"): (a, b), ("b", "a"): (b, a)}.items():
        peer = evaluate_alignment(
            Z1=z1, Z2=z2, metric=metric, recall_ks=(1, 10, 50), labels_source=labels, labels_target=labels
        )
        row = result.per_direction.loc[direction]
        assert row["foscttm"] == pytest.approx(peer["foscttm_mean"], abs=1e-5)
        for k in (1, 10, 50):
            assert row[f"recall_at_{k}"] == pytest.approx(peer["recall_at_k"][str(k)]["mean"])
        assert row["macro_f1"] == pytest.approx(peer["label_transfer_macro_f1"])
        confusion = result.confusion.xs(direction, level=["source", "target"])
        np.testing.assert_array_equal(confusion, peer["label_transfer_cm"])
        accuracies.append(peer["label_transfer_acc"])
    assert result.scores["label_transfer_accuracy"] == pytest.approx(np.mean(accuracies))
    assert result.scores["modality_mixing"] == pytest.approx(peer["modality_mixing_mean"])
    assert result.scores["modality_entropy"] == pytest.approx(peer["modality_entropy_mean"])
    assert result.scores["worst_direction_macro_f1"] == pytest.approx(peer["worst_direction_macro_f1"])


def test_matching_only_the_types_is_chance_within_them(paired):
    rng = np.random.default_rng(0)
    types = rng.integers(10, size=1000)
    a, b = 20 * rng.normal(size=(10, 5))[types] + rng.normal(size=(2, 1000, 5))
    result = align(paired(types.astype(str), a=a, b=b), label_key="cell_type")
    assert result.scores["foscttm"] < 0.06 and result.scores["label_transfer_accuracy"] == 1
    assert result.scores["within_type_foscttm"] == pytest.approx(0.5, abs=0.03)
    assert result.scores["chance_within_type_recall_at_10"] == pytest.approx(0.1)
    assert result.per_label["within_type_foscttm"].iloc[3] == pytest.approx(foscttm(a[types == 3], b[types == 3]))


def test_cells_pair_by_name_whatever_their_order_or_the_threads(paired, blobs, monkeypatch):
    mdata = paired(blobs[2], a=blobs[0], b=blobs[1])
    expected = align(mdata)
    orders = np.random.default_rng(0).permuted(np.tile(np.arange(400), (2, 1)), axis=1)
    shuffled = mudata.MuData({name: mdata[name][order].copy() for name, order in zip("ab", orders, strict=True)})
    monkeypatch.setattr(ve.settings, "n_threads", 1)
    pd.testing.assert_frame_equal(align(shuffled).intervals, expected.intervals, atol=1e-6)


def test_unpaired_cells_are_counted_and_left_out(paired, blobs):
    whole = paired(blobs[2], a=blobs[0], b=blobs[1])
    result = align(mudata.MuData({"a": whole["a"][:350].copy(), "b": whole["b"][20:].copy()}))
    assert (result.scores["n_pairs"], result.scores["n_unpaired"]) == (330, 70)
    assert "20 in 'a', 50 in 'b'" in result.notes["unpaired"]
    expected = align(whole[20:350].copy()).scores
    pd.testing.assert_series_equal(result.scores.drop("n_unpaired"), expected.drop("n_unpaired"), atol=1e-6)


def test_unlabelled_cells_are_no_type(paired, blobs):
    a, b, labels = blobs
    result = align(paired(pd.Categorical(np.where(np.arange(400) < 40, None, labels)), a=a, b=b))
    labelled = align(paired(labels[40:], a=a[40:], b=b[40:]))
    for score in ("label_transfer_accuracy", "worst_direction_macro_f1", "within_type_foscttm"):
        assert result.scores[score] == pytest.approx(labelled.scores[score])
    assert result.scores["foscttm"] == pytest.approx(foscttm(a, b))


def test_three_modalities_are_scored_pair_by_pair():
    mdata = ve.datasets.simulate_multimodal(300, modalities=("rna", "atac", "protein"), noise=1.5)
    result = align(mdata, use_rep="X_latent")
    one = align(mdata, use_rep="X_latent", modalities=["atac", "protein"], key_added="one")
    assert len(result.per_pair) == 3 and len(result.per_direction) == 6
    assert result.per_pair.loc[("atac", "protein"), "foscttm"] == one.scores["foscttm"]
    assert result.scores["foscttm"] == pytest.approx(result.per_pair["foscttm"].mean())
    assert result.scores["worst_direction_macro_f1"] == result.per_direction["macro_f1"].min()
    assert len(protocol.checks(Judge(), align(mdata, use_rep="X_latent"))) == 1  # nothing is held out
    assert isinstance(ve.pl.align(mdata, modalities=("protein", "atac")), Figure)


def test_every_way_to_name_the_embeddings(paired, blobs):
    a, b, _ = blobs
    adata, mdata = ad.AnnData(obsm={"X_a": a, "X_b": b}, shape=(400, 0)), paired(a=a, b=b)
    mdata.obsm["X_a"], mdata.obsm["X_b"], mdata["b"].obsm["other"] = a, b, pd.DataFrame(b, mdata.obs_names)
    for data, use_rep in (
        (adata, ("X_a", "X_b")),
        (mdata, ["X_a", "X_b"]),
        (mdata, {"a": "X_z", "b": "other"}),
        (mdata, ("X_z", "other")),
        (mdata, "X"),
    ):
        result = align(data, use_rep=use_rep)
        assert result.scores["foscttm"] == pytest.approx(foscttm(a, b))
        assert set(result.scores.index[result.scores.isna()]) <= set(result.notes)


def test_only_held_out_cells_are_scored_and_only_the_others_fit_cca(simulated):
    test = (simulated.obs["split"] == "test").to_numpy()
    result = align(simulated, use_rep="X_latent", split_key="split")
    assert result.scores["foscttm"] == pytest.approx(
        foscttm(*(m.obsm["X_latent"][test] for m in simulated.mod.values()))
    )
    assert result.scores["cca_foscttm"] < 0.05
    counts = simulated["protein"].X
    counts[~test] = np.random.default_rng(0).permutation(counts[~test])
    assert align(simulated, use_rep="X_latent").scores["cca_foscttm"] > 0.25


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("both", [False, True])
def test_a_collapsed_embedding_scores_at_chance(paired, blobs, both, metric):
    flat = np.zeros_like(blobs[0])
    result = align(paired(blobs[2], a=flat if both else blobs[0], b=flat), metric=metric)
    assert result.scores["foscttm"] == pytest.approx(0.5)
    assert result.scores["recall_at_10"] == pytest.approx(10 / 400)
    assert result.scores["label_transfer_accuracy"] <= result.scores["chance_label_transfer_accuracy"]
    assert np.isnan(result.scores["modality_mixing"]) and "collapsed" in result.notes["modality_entropy"]


def test_too_few_cells_for_k_is_undefined(paired, blobs):
    result = align(paired(blobs[2][:8], a=blobs[0][:8], b=blobs[1][:8] + 100))
    undefined = result.scores.index[result.scores.isna()]
    assert {"recall_at_10", "modality_mixing", "modality_entropy", "label_transfer_accuracy"} <= set(undefined)
    assert set(undefined) <= set(result.notes) and "recall_at_1" not in undefined


def test_intervals_cover_the_truth(paired):
    rng = np.random.default_rng(0)

    def draw(n):
        cells = rng.normal(size=(n, 3))
        return cells + rng.normal(0, 0.7, (2, n, 3))

    truth, covered = foscttm(*draw(8000)), 0
    for _ in range(40):
        adata = ad.AnnData(obsm=dict(zip("ab", draw(150), strict=True)), shape=(150, 0))
        _, low, high = align(adata, use_rep=("a", "b")).estimates["foscttm"]
        covered += low <= truth <= high
        assert high - low < 0.08
    assert covered >= 35


def test_given_predictions_beside_the_type_means(simulated):
    protein, test = simulated["protein"].to_df(), simulated.obs["split"] == "test"
    predicted = (protein + np.random.default_rng(0).normal(0, 5, protein.shape)).iloc[::-1, ::-2]
    result = ve.tl.align(simulated, predictions={"protein": predicted})
    observed, types = protein.loc[test, predicted.columns], simulated.obs["cell_type"]
    means = protein[~test].groupby(types, observed=True).mean().loc[types[test], predicted.columns]
    for prefix, values in {"": predicted.loc[observed.index], "baseline_": means.set_axis(observed.index)}.items():
        np.testing.assert_allclose(result.per_feature[f"{prefix}mse"], ((observed - values) ** 2).mean(), rtol=1e-4)
        np.testing.assert_allclose(result.per_feature[f"{prefix}pearson"], observed.corrwith(values), rtol=1e-4)
    assert result.scores["type_mean_r"] > 0.99 and result.scores["prediction_skill"] > 0.9
    assert np.isnan(result.scores["foscttm"])
    assert ve.tl.align(simulated, predictions={"protein": ad.AnnData(predicted)}).scores.equals(result.scores)


def with_nan(z):
    return np.where(np.arange(len(z))[:, None] == 7, np.nan, z)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("change", "options", "error", "message"),
    [
        (lambda a, b: {"b": a.astype(float)}, {}, ValueError, "same embedding.*fused"),
        (lambda a, b: {"b": b[:, :3]}, {}, ValueError, "dimensions .'a' has 6, 'b' has 3"),
        (lambda a, b: {"b": with_nan(b)}, {}, ValueError, r"mdata\['b'\].*NaN.*cell7"),
        (lambda a, b: {"names": {"b": [f"x{i}" for i in range(400)]}}, {}, ValueError, "no shared cell names"),
        (lambda a, b: {"names": {"b": [f"cell{i // 2}" for i in range(400)]}}, {}, ValueError, "duplicated"),
        (None, {"use_rep": "X_joint"}, ValueError, "fused"),
        (None, {"use_rep": ("X_joint", "X_joint")}, ValueError, "fused"),
        (None, {"use_rep": "X_y"}, KeyError, "Did you mean 'X_z'"),
        (None, {"use_rep": None}, TypeError, "Pass a trained model"),
        (None, {"use_rep": np.eye(2)}, TypeError, "obsm"),
        (None, {"modalities": ["a"]}, ValueError, "two or more"),
        (None, {"modalities": ["a", "rna"]}, KeyError, "mdata.mod"),
        (None, {"label_key": "types"}, KeyError, "types"),
        (None, {"recall_ks": (0, 5)}, ValueError, "recall_ks"),
        (None, {"metric": "l1"}, ValueError, "metric"),
        (None, {"predictions": {"a": np.eye(2)}}, TypeError, "DataFrame"),
        (None, {"predictions": {"a": pd.DataFrame({"a0": [1.0]})}}, ValueError, "no cell names"),
    ],
)
def test_bad_input_stores_nothing(paired, blobs, change, options, error, message):
    a, b, _ = blobs
    mdata = paired(**{"a": a, "b": b, **(change(a, b) if change else {})})
    mdata.obsm["X_joint"] = np.random.default_rng(0).normal(size=(mdata.n_obs, 2))
    with pytest.raises(error, match=message):
        align(mdata, **options)
    assert "vae_eval" not in mdata.uns


def test_results_and_plots_survive_h5mu(simulated, tmp_path):
    simulated.obs["cell_type"] = simulated.obs["cell_type"].cat.rename_categories({"type_0": "CD4/CD8 $x^$ " * 5})
    result = align(simulated, use_rep="X_latent", predictions={"protein": simulated["protein"].to_df() + 1})
    simulated.write(tmp_path / "data.h5mu")
    for loaded in (mudata.read_h5mu(tmp_path / "data.h5mu"), mudata.read_h5mu(tmp_path / "data.h5mu", backed=True)):
        assert ve.get.result(loaded, "align") == result
        assert align(loaded, use_rep="X_latent").scores["cca_foscttm"] == result.scores["cca_foscttm"]
    figure = ve.pl.align(simulated)
    figure.savefig(tmp_path / "align.png", dpi=40)
    assert len(figure.axes) == 5  # with the colour bar
    ax = ve.pl.align(simulated, kind="recall")
    assert isinstance(ax, Axes) and ax.lines[0].get_ydata()[0] == result.scores["recall_at_1"]
    assert ve.pl.align(simulated, ax=ax) is ax


def test_a_panel_without_data_says_why(paired, blobs):
    mdata = paired(a=blobs[0], b=blobs[1])
    align(mdata)
    with pytest.raises(ValueError, match="label_key"):
        ve.pl.align(mdata, kind="confusion")


@pytest.mark.parametrize(
    ("noise", "data_noise", "status", "flag"),
    [
        (0.7, 1.5, "pass", None),
        (0.05, 0.05, "pass", None),
        (1.2, 1.2, "tie", None),
        (2.0, 0.5, "fail", "no_better_than_baseline"),
        (50, 50, "fail", None),
    ],
)
def test_the_verdict_follows_the_gap_to_cca(paired, noise, data_noise, status, flag):
    rng = np.random.default_rng(0)
    cells, errors = rng.normal(size=(2000, 5)), rng.normal(size=(2, 2000, 5))
    mdata = paired(**dict(zip("ab", cells + data_noise * errors, strict=True)))
    mdata["a"].obsm["X_z"], mdata["b"].obsm["X_z"] = cells + noise * errors
    ve.pp.split(mdata, test_size=0.25)
    (check,) = protocol.checks(Judge(), align(mdata))
    assert (check.status, check.flag) == (status, flag)


def test_the_simulator_is_seeded_and_its_counts_follow_the_latent():
    first, again, other = (ve.datasets.simulate_multimodal(200, noise=0, rng=seed) for seed in (1, 1, 2))
    assert np.array_equal(first["protein"].X, again["protein"].X)
    assert not np.array_equal(first["protein"].X, other["protein"].X)
    np.testing.assert_array_equal(first["rna"].obsm["X_latent"], first.obsm["X_true"])
    logs = np.log1p(1e3 * first["rna"].X.toarray() / np.asarray(first["rna"].X.sum(axis=1)))
    assert np.corrcoef(cdist(logs, logs).ravel(), cdist(first.obsm["X_true"], first.obsm["X_true"]).ravel())[0, 1] > 0.8


@pytest.mark.parametrize("name", ["teaseq_pbmc_rna_protein", "citeseq_pbmc10k_rna_protein"])
def test_shuffling_real_pairs_gives_chance(real, name):
    from benchmarks.alignment_real import linear_latents, shuffled

    mdata = linear_latents(real(name))
    assert align(mdata, use_rep="X_cca", baseline=False).scores["foscttm"] < 0.15
    _, low, high = align(shuffled(mdata), use_rep="X_cca", baseline=False).estimates["foscttm"]
    assert low < 0.5 < high
