import anndata as ad
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import vae_eval as ve


def same(first, second, tolerance=1e-4):
    pd.testing.assert_frame_equal(first.intervals, second.intervals, atol=tolerance)


@pytest.mark.parametrize(("control", "sep"), [("ctrl", "+"), ("non-targeting", "_"), ("NT", "|")])
def test_spelling_and_order_change_nothing(screen, truth, judge, control, sep):
    def respell(label):
        return control if label == "control" else sep.join([*label.split("+"), control][:2][::-1])

    rng = np.random.default_rng(0)
    other = screen[rng.permutation(screen.n_obs), rng.permutation(screen.n_vars)].copy()
    other.obs["perturbation"] = other.obs["perturbation"].astype(str).map(respell)
    same(judge(other, truth.iloc[::-1, ::-1]), judge(screen, truth))


def test_storage_and_threads_change_nothing(screen, truth, judge, tmp_path, monkeypatch):
    expected = judge(screen, truth)
    screen.write_h5ad(tmp_path / "screen.h5ad")
    backed = ad.read_h5ad(tmp_path / "screen.h5ad", backed="r")
    assert ve.get.result(backed) == expected
    same(judge(backed, truth), expected)
    monkeypatch.setattr(ve.settings, "n_threads", 3)
    monkeypatch.setattr("vae_eval.kernels.group_sums._VALUES_PER_TASK", 100)
    for values in (screen.X.toarray(), screen.X.tocsc(), screen.X.astype(np.int64)):
        screen.X = values
        same(judge(screen, truth), expected)


def test_sparse_counts_are_never_dense(halves, judge, monkeypatch):
    toarray = sparse.csr_array.toarray

    def small_only(self, *arguments):
        assert self.shape[0] <= 1000  # a sample, of 4,200 cells
        return toarray(self, *arguments)

    for kind in (sparse.csr_array, sparse.csr_matrix):
        monkeypatch.setattr(kind, "toarray", small_only)
    assert judge(*halves).status == "pass"


def test_predicted_cells(halves, judge, logged):
    real, predicted = halves
    verdict = judge(real, predicted)
    same(judge(real, predicted[:, ::-1]), verdict)
    assert "compared directly" in verdict.notes["controls"]
    assert judge(logged(real), predicted, values="log", prediction_values="counts").scores["r2"] == pytest.approx(
        verdict.scores["r2"], abs=0.02
    )
    assert judge(real, logged(predicted), prediction_values="log").status == "pass"
    assert "100 predicted genes" in judge(real, predicted[:, :100]).notes["genes"]


def test_small_expected_counts_are_not_taken_for_logs(halves, judge, logged):
    real, predicted = halves
    sums = predicted.to_df().groupby(predicted.obs["perturbation"].astype(str)).sum()
    means = ad.AnnData(
        (sums / sums.max(axis=None) * 15).to_numpy(),
        pd.DataFrame({"perturbation": sums.index}, list(sums.index)),
        real.var,
    )
    assert judge(real, means).scores["r2"] == judge(real, means, prediction_values="counts").scores["r2"] > 0.8
    with pytest.raises(ValueError, match="expected counts"):
        judge(logged(real), means, values="log")


def test_copied_controls_do_not_flatter(halves, judge):
    real, predicted = halves
    perturbed = predicted[predicted.obs["perturbation"] != "control"]
    verdict = judge(real, ad.concat([perturbed, real[real.obs["perturbation"] == "control"]]))
    same(verdict, judge(real, perturbed))
    assert "like the real ones" in verdict.notes["controls"]


def test_scales_are_never_mixed(halves, judge, logged):
    real, predicted = halves
    for adata, cells, values in [
        (real, logged(predicted), "counts"),
        (logged(real), predicted, "log"),
        (logged(real), predicted, "counts"),
        (real, predicted, "log"),
    ]:
        with pytest.raises(ValueError, match="log-normalised|values='log'"):
            judge(adata, cells, values=values)


def test_bad_input_is_refused_and_changes_nothing(screen, truth, held_out, judge):
    broken = truth.copy()
    broken.loc[held_out[0], "G50"] = np.nan
    twice = pd.concat([truth, truth.loc[["G1"]].set_axis(["G1+ctrl"]) + 1])
    profiles = ve.metrics.profiles(screen.X, screen.obs["perturbation"]).set_axis(screen.var_names, axis=1)
    for error, message, predictions, options in [
        (ValueError, "NaN", broken, {}),
        (ValueError, "differing rows for 'G1'", twice, {}),
        (ValueError, "Transpose", truth.T, {}),
        (ValueError, "are not the data's", truth.add_prefix("x"), {}),
        (ValueError, "None of the predictions", truth.rename(index="x{}".format), {}),
        (ValueError, "profiles, not shifts", profiles, {}),
        (TypeError, "DataFrame", truth.to_numpy(), {}),
        (ValueError, "either a trained model or predictions", None, {}),
        (KeyError, "'G999' is not in the perturbations", truth, {"held_out": ["G999"]}),
        (ValueError, "the control", truth, {"held_out": ["control"]}),
        (ValueError, "groupby", truth, {"held_out": [("G1", "B")]}),
        (KeyError, "no control cells", truth, {"control": "DMSO"}),
        (ValueError, "one row for each", truth, {"values": "shifts"}),
        (ValueError, "n_top", truth, {"n_top": 0}),
        (ValueError, "target_sum", truth, {"target_sum": -1}),
        (ValueError, "suite must be", truth, {"suite": "VCC25"}),
        (ValueError, "raw counts of real and predicted cells", truth, {"suite": "vcc"}),
        (ValueError, "text in 'note'", truth.assign(note="x"), {}),
        (ValueError, "more than one fold", truth, {"folds": [held_out[:2], held_out[1:]]}),
        (ValueError, "no fold for", truth, {"folds": [held_out[:2]], "held_out": held_out}),
        (KeyError, "'fold' is not in", truth, {"folds": "fold"}),
        (ValueError, "more than one target", truth, {"target_key": "split"}),
    ]:
        with pytest.raises(error, match=message):
            judge(screen, predictions, **options)
    assert "vae_eval" not in screen.uns


def test_predictions_for_unknown_labels_are_noted(screen, truth, judge):
    assert "'Total'" in judge(screen, pd.concat([truth, truth.sum().to_frame("Total").T])).notes["unknown"]


def test_too_few_cells(screen, truth, held_out, judge):
    labels, place = screen.obs["perturbation"], screen.obs.groupby("perturbation", observed=True).cumcount()
    verdict = judge(screen[(labels != held_out[0]) | (place < 3)].copy(), truth)
    assert verdict.per_perturbation["remark"][held_out[0]] == "fewer than 10 cells"
    assert held_out[0] in verdict.notes["left_out"]
    with pytest.raises(ValueError, match="too few control cells"):
        judge(screen[(labels != "control") | (place < 3)].copy(), truth)
    nothing = judge(screen[(labels == "control") | (place < 3)].copy(), truth)
    assert nothing.status == "inconclusive" and "fewer than 10 cells" in nothing.notes["skill"]


@pytest.mark.parametrize("scheme", ["singles", "doubles"])
def test_holding_out(screen, scheme):
    ve.pp.hold_out_perturbations(screen, perturbation_key="perturbation", scheme=scheme)
    roles = screen.obs.groupby("perturbation", observed=True)["split"].agg(frozenset)
    assert set(roles) == {frozenset({"ood"}), frozenset({"train", "test"})} and "ood" not in roles["control"]
    out = {label for label in roles.index if "ood" in roles[label]}
    singles = {label for label in out if "+" not in label}
    if scheme == "singles":
        assert len(singles) == 5 and out == {label for label in roles.index if singles & set(label.split("+"))}
    else:
        assert len(out) == 18 and not singles


def test_holding_out_a_cell_type(cell_types, judge):
    adata, truth = cell_types
    ve.pp.hold_out_perturbations(adata, perturbation_key="perturbation", scheme="cell_type", groupby="cell_type")
    out = adata.obs[adata.obs["split"] == "ood"]
    assert len(out) == 150 and out["cell_type"].nunique() == 1 and set(out["perturbation"]) == {"stimulated"}
    assert judge(adata, truth, groupby="cell_type").params["n_deciding"] == 1
    with pytest.raises(ValueError, match="pass that column as groupby"):
        judge(adata, truth.groupby(level=0).mean())
    with pytest.raises(ValueError, match="none of the conditions"):
        ve.pp.hold_out_perturbations(adata, perturbation_key="perturbation", scheme="doubles")


def test_the_simulator_is_seeded_and_draws_around_its_shifts(simulate, truth):
    assert (simulate(n_doubles=0).X != simulate(n_doubles=0).X).nnz == 0
    assert not truth.loc[["G14", "G15"]].any(axis=None)
    cells = ve.datasets.simulate_screen(shifts=truth[-2:], n_cells=3000, n_controls=3000)
    profiles = ve.metrics.profiles(cells.X, cells.obs["perturbation"])
    found = (profiles.loc[truth.index[-2:]] - profiles.loc["control"]).to_numpy()
    assert ve.metrics.shift_r2(cells.varm["shifts"].T.to_numpy(), found).min() > 0.99
    assert ve.metrics.shift_pearson(truth[-2:].to_numpy(), found).min() > 0.95


@pytest.mark.parametrize("step", [2, 4])
def test_a_table_of_some_genes_is_judged_by_their_noise_alone(screen, truth, judge, step):
    verdict = judge(screen, truth.iloc[:, ::step], thresholds={"genes_predicted": 0})
    assert verdict.status == "pass" and (verdict.tables["baselines"]["error"] > 0).all()
    for score in ("skill", "interaction_skill"):
        assert verdict.scores[score] == pytest.approx(judge(screen, truth).scores[score], abs=0.12)


def test_predictions_indexed_by_a_list_of_pairs(cell_types, judge):
    adata, truth = cell_types
    flat = truth.set_axis(pd.Index(list(truth.index), tupleize_cols=False))
    options = {"groupby": "cell_type", "held_out": [("stimulated", "B")]}
    assert judge(adata, flat, **options).scores.equals(judge(adata, truth, **options).scores)


def test_log_values_on_another_scale_do_not_fail_in_silence(halves, judge, logged):
    real, predicted = logged(halves[0]), halves[1]
    with pytest.raises(ValueError, match="scaled to 1,000 counts.*about 10,000"):
        judge(real, logged(predicted, 1e3), values="log")
    predicted = logged(predicted)
    assert "level" not in judge(real, predicted, values="log").notes
    predicted.X = predicted.X / np.log(2)
    assert "1.4" in judge(real, predicted, values="log").notes["level"]


def test_named_levels_of_an_index_come_in_any_order(cell_types, judge):
    adata, truth = cell_types
    expected = judge(adata, truth, groupby="cell_type").scores
    named = truth.rename_axis(["perturbation", "cell_type"]).swaplevel()
    pd.testing.assert_series_equal(judge(adata, named, groupby="cell_type").scores, expected)
    in_folds = named.assign(fold=[0, 1, 2]).set_index("fold", append=True)
    pd.testing.assert_series_equal(judge(adata, in_folds, groupby="cell_type", folds="fold").scores, expected)


def test_profiles_are_not_taken_for_shifts_after_a_strong_response(halves, judge, logged):
    real, predicted = halves
    counts, logs = (
        cells.to_df().groupby(cells.obs["perturbation"].astype(str)).mean() for cells in (predicted, logged(predicted))
    )
    response = np.random.default_rng(0).normal(0, 0.7 * logs.mean().std(), real.n_vars)
    response[0] = -10  # a regression on log values may go below zero
    for table in (counts * np.exp(response), logs + response):
        with pytest.raises(ValueError, match="profiles, not shifts"):
            judge(real, table)
        assert judge(real, table, prediction_values="shifts").status == "fail"
