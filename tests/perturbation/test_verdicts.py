import anndata as ad
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import vae_eval as ve


def sums(shifts, pairs):
    return pd.DataFrame([shifts.loc[pair.split("+")].sum() for pair in pairs], pairs)


def measured(adata):
    profiles = ve.metrics.profiles(adata.X, adata.obs["perturbation"]).set_axis(adata.var_names, axis=1)
    return profiles.drop("control") - profiles.loc["control"]


def as_rows(shifts):
    return ad.AnnData(shifts, obs=pd.DataFrame({"perturbation": shifts.index}, shifts.index))


def flags(verdict):
    return set(verdict.flags["flag"])


def test_true_effects_pass_and_reach_the_ceiling(screen, truth, judge):
    verdict = judge(screen, truth)
    scores = verdict.scores
    assert (verdict.status, flags(verdict)) == ("pass", set())
    for name in ("skill", "r2", "pearson"):
        assert scores[name] == pytest.approx(scores[f"ceiling_{name}"], abs=0.04)
    assert verdict.intervals["low"]["interaction_skill"] > 0.3
    assert min(scores["synergy_auroc"], scores["suppression_auroc"]) > 0.8
    pairs = verdict.interactions
    assert scores["synergy_auroc"] == pytest.approx(roc_auc_score(pairs["kind"] == "synergy", pairs["predicted_gain"]))
    assert not verdict.per_perturbation["detectable"][["G14", "G15"]].any()
    assert set(verdict.per_perturbation["kind"]) == {"seen", "2/2 seen"}
    assert ve.get.result(screen) == verdict


@pytest.mark.parametrize("scale", [0, 0.5, 0.7, 1])
@pytest.mark.parametrize("clean", [False, True])
def test_sums_of_singles_earn_nothing(screen, truth, held_out, judge, scale, clean):
    verdict = judge(screen, scale * sums(truth if clean else measured(screen), held_out))
    assert verdict.status != "pass" and "no_better_than_baseline" in flags(verdict)
    assert verdict.intervals["low"]["interaction_skill"] <= 0
    assert not verdict.scores["interaction_pearson"] > 0.1


@pytest.mark.parametrize("n_controls", [40, 1000])
def test_a_cleaner_copy_of_the_sum_never_passes(simulate, judge, n_controls):
    for seed in range(4):
        adata = simulate(interaction=0, n_doubles=24, n_controls=n_controls, rng=seed)
        truth = adata.varm["shifts"].T
        verdict = judge(adata, sums(truth, list(truth.index[-16:])), rng=seed)
        assert verdict.status != "pass" and verdict.scores["pearson"] > verdict.scores["baseline_pearson"]


@pytest.mark.parametrize("name", ["mean", "linear"])
def test_baselines_do_not_pass_on_unseen_singles(simulate, judge, name):
    from vae_eval.metrics.perturbation.baselines import Conditions, TrainingShifts, fit_baselines

    adata = simulate(n_singles=40, n_doubles=0, n_null=0)
    shifts = measured(adata).astype(np.float32)
    conditions = Conditions(
        [(g,) for g in shifts.index], np.zeros(40, int), {g: i for i, g in enumerate(adata.var_names)}
    )
    training = TrainingShifts.without_noise(conditions[np.arange(25)], shifts.to_numpy()[:25])
    predicted = fit_baselines(training, conditions[np.arange(25, 40)])[0][name].shifts
    verdict = judge(adata, pd.DataFrame(predicted, shifts.index[25:], shifts.columns))
    assert verdict.status == "fail" and verdict.scores["skill"] <= 0


def test_one_response_for_all_is_mode_collapse(screen, truth, held_out, judge):
    verdict = judge(screen, pd.DataFrame([truth.loc[held_out].mean()] * len(held_out), held_out))
    assert verdict.status == "fail" and "mode_collapse" in flags(verdict)
    assert verdict.scores["discrimination"] == pytest.approx(0.5)


def test_shuffled_predictions_fail(screen, truth, held_out, judge):
    verdict = judge(screen, truth.loc[held_out].set_axis(np.roll(held_out, 7)))
    assert verdict.status == "fail" and "mode_collapse" not in flags(verdict)


def test_missing_the_top_genes_is_flagged(judge):
    truth = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 500))).rename(index="P{}".format, columns=str)
    blunted = truth.where(truth.abs().rank(axis=1, ascending=False) > 20, 0)
    verdict = judge(as_rows(truth), blunted[:15], values="shifts")
    assert verdict.scores["r2"] > 0.6 and flags(verdict) == {"misses_de_genes"}


def test_nothing_passes_without_effects(simulate, judge):
    """Not even the measured noise itself, which is the best that a prediction could do."""
    detected, statuses = [], []
    for seed in range(20):
        adata = simulate(effect=0, n_doubles=0, n_cells=20, n_controls=100, n_genes=60, rng=seed)
        verdict = judge(adata, measured(adata)[:12], rng=seed)
        detected.append(verdict.per_perturbation["detectable"].mean())
        statuses.append(verdict.status)
    assert statuses.count("pass") <= 1 and np.mean(detected) < 0.02


def test_shifts_as_rows_give_the_textbook_scores(truth, held_out, judge):
    rng = np.random.default_rng(0)
    truth = truth.rename(columns="gene_{}".format)
    predicted = truth.loc[held_out] + rng.normal(0, 0.1, (len(held_out), 120))
    verdict = judge(as_rows(truth), predicted, values="shifts")

    pairs = [label for label in truth.index if "+" in label and label not in held_out]
    scale = (sums(truth, pairs) * truth.loc[pairs]).to_numpy().sum() / (sums(truth, pairs) ** 2).to_numpy().sum()
    errors = [
        ((truth.loc[held_out] - x) ** 2).to_numpy().sum()
        for x in (predicted, *(a * sums(truth, held_out) for a in (1, scale)))
    ]
    assert verdict.scores["skill"] == pytest.approx(1 - errors[0] / min(errors[1:]), abs=1e-4)
    assert verdict.status == "pass" and np.isnan(verdict.scores["ceiling_skill"]) and "ceiling_skill" in verdict.notes
    assert judge(as_rows(truth), predicted[:5], values="shifts").status == "inconclusive"


def test_an_exact_baseline_cannot_be_beaten_by_rounding(truth, held_out, judge):
    additive = sums(truth, list(truth.index))
    assert judge(as_rows(additive), additive.loc[held_out], values="shifts").scores["skill"] == pytest.approx(
        0, abs=0.01
    )


def test_the_target_gene_earns_nothing(screen, truth, judge):
    boosted = truth.copy()
    for label in truth.index:
        boosted.loc[label, label.split("+")] = -50
    pd.testing.assert_series_equal(judge(screen, boosted).scores, judge(screen, truth).scores)


def test_each_kind_is_judged_apart(simulate, judge):
    adata = simulate(n_singles=36, n_doubles=70, n_null=0)
    ve.pp.hold_out_perturbations(adata, perturbation_key="perturbation", scheme="singles")
    truth = adata.varm["shifts"].T
    verdict = judge(adata, truth.mul(truth.index.str.contains("+", regex=False), axis=0))
    checks = verdict.checks.set_index("check")["status"]
    assert (checks["skill"], checks["skill[1/2 seen]"], checks["skill[unseen single]"]) == ("pass", "pass", "fail")
    assert verdict.status == "fail"


def test_a_pass_needs_every_condition_and_a_real_baseline(screen, truth, held_out, judge):
    partial = judge(screen, truth.drop(held_out[0]))
    assert partial.status == "inconclusive" and held_out[0] in partial.summary
    assert judge(screen, truth / 2 + sums(truth, list(truth.index)) / 2, thresholds={"skill": 0.99}).status == "fail"
    del screen.obs["split"]
    assert judge(screen, truth, held_out=list(truth.index)).status == "inconclusive"


@pytest.mark.parametrize(("replicate_key", "unit"), [(None, "cells"), ("donor", "replicates")])
def test_one_held_out_cell_type(cell_types, judge, replicate_key, unit):
    adata, truth = cell_types
    options = {"groupby": "cell_type", "held_out": [("stimulated", "B")], "replicate_key": replicate_key}
    verdict = judge(adata, truth, **options)
    checks = verdict.checks.set_index("check")
    assert (verdict.status, checks["status"]["discrimination"]) == ("pass", "skipped")
    assert f"resampling {unit}" in checks["reason"]["skill"] and "'stimulated in B' only" in checks["reason"]["skill"]
    others = truth.drop("B", level=1).groupby(level=0).mean()
    assert judge(adata, others, **options).status != "pass"


@pytest.mark.parametrize(("name", "expected"), [("norman2019_pseudobulk_lfc", 0.69), ("carpool2023_pseudobulk", 0.82)])
def test_the_additive_baseline_on_real_screens(real, judge, name, expected):
    adata = real(name)
    shifts = adata.to_df().set_axis(adata.obs["perturbation"].astype(str))
    pairs = [label for label in shifts.index if "+" in label and set(label.split("+")) <= set(shifts.index)]
    verdict = judge(adata, sums(shifts, pairs), values="shifts")
    assert verdict.baselines["median_pearson"]["additive"] == pytest.approx(expected, abs=0.01)
    assert verdict.status == "fail"


def test_the_verdict_asks_about_responses(screen, truth, judge):
    assert "Are unseen responses predicted? PASS" in repr(judge(screen, truth).details())


def test_one_response_for_a_few_conditions_does_not_pass(simulate, judge):
    adata, held_out = simulate(n_doubles=0, n_singles=5), ["G0", "G1"]
    adata.var_names = "gene" + adata.var_names
    truth = adata.varm["shifts"].T.loc[held_out]
    assert judge(adata, truth, held_out=held_out).status == "pass"
    verdict = judge(adata, 0 * truth + truth.mean(), held_out=held_out)
    assert verdict.intervals["low"]["skill"] > 0.05
    assert verdict.status == "inconclusive" and "mode_collapse" in set(verdict.flags["flag"])


def test_one_response_is_right_where_the_groups_respond_alike(simulate, judge):
    adata = simulate(n_doubles=0, n_singles=5, n_cells=200, n_genes=400)
    adata.obs["site"] = np.resize(["a", "b"], adata.n_obs)
    for label in ("G0", "G1", "G2"):
        verdict = judge(adata, adata.varm["shifts"].T, held_out=[label], groupby="site")
        assert verdict.status == "pass" and verdict.flags.empty
