"""No pass without cover: leaks, copies, guides, missing genes, and the baselines of each fold."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest

import vae_eval as ve

KEY = {"perturbation_key": "perturbation"}


def measured(adata):
    profiles = ve.metrics.profiles(adata.X, adata.obs["perturbation"]).set_axis(adata.var_names, axis=1)
    return profiles.drop("control") - profiles.loc["control"]


def is_leak(verdict):
    return verdict.status == "fail" and verdict.flags["flag"].iloc[0] == "leakage"


def test_copies_of_the_held_out_cells_are_leaks(halves, judge, logged):
    real, predicted = halves
    held_out = real[real.obs["split"] == "ood"].copy()
    held_out.obs_names = "renamed " + held_out.obs_names
    blurred = logged(held_out)
    blurred.X = blurred.X + np.random.default_rng(0).normal(0, 0.02, blurred.shape).astype(np.float32)
    assert is_leak(judge(real, held_out)) and is_leak(judge(real, held_out[::3]))
    assert is_leak(judge(real, blurred, prediction_values="log"))
    assert is_leak(judge(real, ad.concat([predicted, held_out[::10]])))
    assert not is_leak(judge(real, predicted))


def test_copies_of_the_measured_shifts_are_leaks(screen, truth, held_out, judge):
    copy = measured(screen)
    for table in (copy, 0.8 * copy, copy.round(2), measured(screen[np.arange(screen.n_obs) % 3 > 0])):
        assert is_leak(judge(screen, table))
    one = judge(screen, pd.concat([truth.drop(held_out[0]), copy.loc[held_out[:1]]]))
    assert is_leak(one) and one.params["copied"] == repr(held_out[0])
    rows = ad.AnnData(copy, pd.DataFrame({"perturbation": copy.index}, copy.index))
    assert is_leak(judge(rows, copy.loc[held_out].round(4), values="shifts"))
    assert judge(rows, truth.loc[held_out], values="shifts").status == "pass"


@pytest.mark.parametrize("values", ["counts", "log"])
def test_a_mean_of_some_held_out_cells_is_a_leak(halves, judge, logged, values):
    real, other = halves if values == "counts" else map(logged, halves)

    def rows(cells):
        means = cells.to_df().groupby(cells.obs["perturbation"].astype(str)).mean()
        return judge(real, means, values=values, prediction_values=values)

    for step in (2, 4):
        assert is_leak(rows(real[real.obs["split"] == "ood"][::step]))
    assert rows(other).params["n_copied"] == 0


def test_a_copy_is_found_under_noise_that_hides_it_in_the_calm_genes(judge):
    rng = np.random.default_rng(0)
    labels, spreads = np.repeat(["control", "A"], 100), np.repeat([0.01, 0.5], [1000, 200])
    values = 2 + (labels == "A")[:, None] * spreads + rng.normal(0, spreads, (200, 1200)).clip(-2, 2)
    adata = ad.AnnData(values, pd.DataFrame({"perturbation": labels}).rename(index=str))
    copy = pd.DataFrame([values[100:].mean(axis=0) - values[:100].mean(axis=0)], ["A"], adata.var_names)
    assert is_leak(judge(adata, copy + rng.normal(0, 0.008, 1200), values="log"))
    assert not is_leak(judge(adata, 0 * copy + spreads, values="log"))


def test_a_copy_of_the_largest_shifts_alone_is_a_leak(screen, truth, judge):
    def largest(table):
        return table.where(table.abs().rank(axis=1, ascending=False) <= 15, 0)

    assert is_leak(judge(screen, largest(measured(screen))))
    assert not is_leak(judge(screen, largest(truth)))


def test_conditions_that_the_split_trains_on_are_leaks(screen, truth, held_out, judge):
    verdict = judge(screen, truth, held_out=[*held_out, "G1"])
    assert is_leak(verdict) and "'G1'. The split marks them as 'train'" in verdict.summary
    screen.obs["split"] = np.where(np.arange(screen.n_obs) % 5, "train", "test")
    assert is_leak(judge(screen, truth, held_out=held_out))
    assert judge(screen, truth.loc[held_out]).status == "inconclusive"


@pytest.fixture
def guides(simulate):
    adata = simulate(n_singles=40, n_doubles=0, n_null=0, n_cells=45)
    adata.obs["target"] = adata.obs["perturbation"].astype(str)
    adata.obs["guide"] = (
        adata.obs["target"].replace("control", "NT") + "g" + (1 + np.arange(adata.n_obs) % 3).astype(str)
    )
    return adata


def test_the_guides_of_a_target_are_held_out_together(guides, judge):
    truth, keys = guides.varm["shifts"].T, {"perturbation_key": "guide", "target_key": "target"}
    with pytest.raises(ValueError, match="look like guides.*target_key="):
        ve.pp.hold_out_perturbations(guides, perturbation_key="guide", control=["NTg1", "NTg2", "NTg3"])
    assert "split" not in guides.obs
    ve.pp.hold_out_perturbations(guides, **keys)
    assert set((guides.obs["split"] == "ood").groupby(guides.obs["target"]).mean()) == {0, 1}
    expected = judge(guides, truth, perturbation_key="target")
    by_guide = pd.concat([truth.add_suffix("g1", axis=0) + 0.1, truth.add_suffix("g2", axis=0) - 0.1])
    for predictions in (truth, by_guide):
        assert judge(guides, predictions, **keys).scores["skill"] == pytest.approx(expected.scores["skill"], abs=1e-4)
    assert expected.status == "pass"


@pytest.mark.parametrize("style", ["{} {}", "{}:{}", "{} ({})", "sh{}-{}", "sg{1}-{0}", "{}_pDS00{}", "{}__{}"])
def test_guides_in_any_style_are_not_split(guides, style):
    labels = [style.format(target, 1 + i % 3) for i, target in enumerate(guides.obs["target"])]
    guides.obs["guide"] = np.where(guides.obs["target"] == "control", "control", labels)
    with pytest.raises(ValueError, match="look like guides"):
        ve.pp.hold_out_perturbations(guides, perturbation_key="guide")


def test_a_sibling_guide_in_training_is_a_leak(guides, judge):
    first = guides.varm["shifts"].T[:12].add_suffix("g1", axis=0)
    keys = {"perturbation_key": "guide", "control": ["NTg1", "NTg2", "NTg3"]}
    for options in ({}, {"target_key": "target"}, {"target_key": "target", "held_out": list(first.index)}):
        assert is_leak(judge(guides, first, **keys, **options))
    assert "target_key=" in judge(guides, first, **keys).summary
    assert not is_leak(judge(guides, first, **keys, target_key="guide"))
    guides.obs["split"] = np.where(guides.obs["guide"].isin(first.index), "ood", "train")
    assert is_leak(judge(guides, first, **keys)) and is_leak(judge(guides, first, **keys, target_key="target"))


def test_a_prediction_must_cover_the_genes_that_respond(screen, truth, held_out, halves, judge):
    by_response = truth.loc[held_out].pow(2).sum().sort_values().index
    for genes in (by_response[-3:], by_response[:-15], by_response[::2]):
        verdict = judge(screen, truth[genes])
        assert verdict.status != "pass" and verdict.scores["gene_coverage"] < 0.8
    assert by_response[-1] in judge(screen, truth[by_response[:-15]]).summary
    assert judge(screen, truth[by_response[30:]]).status == "pass"
    real, predicted = halves
    assert judge(real, predicted[:, ::3]).status == "inconclusive"
    assert judge(real[:, ::3].copy(), predicted[:, ::3]).status == "pass"


def test_a_response_spread_over_weak_genes_must_be_covered_too(judge):
    rng, genes = np.random.default_rng(0), [f"G{i}" for i in range(1000)]
    shifts = pd.DataFrame(rng.choice([-0.2, 0.2], (4, 1000)), list("ABCD"), genes)
    shifts.iloc[:, :5] = 1.5
    adata = ve.datasets.simulate_screen(shifts=shifts, n_cells=30, n_controls=60)
    truth = adata.varm["shifts"].T.loc[["A", "B"]]
    share = (truth.iloc[:, :5] ** 2).sum().sum() / (truth**2).sum().sum()
    assert judge(adata, truth.iloc[:, :5]).scores["gene_coverage"] == pytest.approx(share, abs=0.15)


def test_variable_genes_keep_those_that_respond_in_training():
    rng = np.random.default_rng(0)
    labels = np.repeat(["control", "A", "B"], 60)
    rates = rng.gamma(1, 1, (len(labels), 8000))
    rates[:, :20] = 2
    rates[labels == "A", :10] = rates[labels == "B", 10:20] = 5
    obs = pd.DataFrame({"perturbation": labels, "split": np.where(labels == "B", "ood", "train")}).rename(index=str)
    adata = ad.AnnData(rng.poisson(rates).astype(np.float32), obs)
    added = ve.pp.variable_genes(adata, **KEY).difference(ve.pp.variable_genes(adata))
    assert set(added) == set(adata.var_names[:10].difference(ve.pp.variable_genes(adata))) != set()


def test_names_that_r_has_mangled_still_match(screen, truth, judge):
    expected = judge(screen, truth).scores
    screen.var_names = [*screen.var_names[:100], "7SK", "A-1", "A.1", *(f"MT-CO{i}" for i in range(17))]
    truth.columns = [*truth.columns[:100], "X7SK", "A-1", "A.1", *(f"MT.CO{i}" for i in range(17))]
    pd.testing.assert_series_equal(judge(screen, truth).scores, expected)


def test_each_cell_type_in_turn_meets_its_own_baselines(cell_types, judge):
    adata, truth = cell_types
    pairs, options = list(truth.index), {"groupby": "cell_type"}
    alone = pd.concat([judge(adata, truth, held_out=[pair], **options).per_perturbation.loc[[pair]] for pair in pairs])
    columns = ["baseline", "baseline_r2", "baseline_error"]
    for folds in (None, "cell_type", [[pair] for pair in pairs]):
        verdict = judge(adata, truth, folds=folds, **options)
        pd.testing.assert_frame_equal(verdict.per_perturbation[columns], alone[columns], atol=1e-4)
        assert verdict.status == "pass" and "in 3 folds" in verdict.checks.set_index("check")["reason"]["skill"]
    together = judge(adata, truth, folds=[pairs[:2]], **options)
    assert together.params["n_folds"] == 1 and together.scores["baseline_r2"] < alone["baseline_r2"][:2].mean()


def test_k_folds_pool_into_one_verdict(screen, truth, judge):
    doubles = truth[truth.index.str.contains("+", regex=False)]
    folds = np.arange(len(doubles)) % 3
    pooled = judge(screen, doubles.assign(fold=folds), folds="fold")
    del screen.obs["split"]
    apart = [judge(screen, doubles[folds == fold]) for fold in range(3)]
    errors = pd.concat([verdict.per_perturbation.query("decides") for verdict in apart])["baseline_error"]
    pd.testing.assert_series_equal(pooled.per_perturbation["baseline_error"][errors.index], errors, atol=1e-3)
    assert pooled.status == "pass" and len(pooled.interactions) == len(errors)
    sums = pd.DataFrame({pair: truth.loc[pair.split("+")].sum() for pair in doubles.index}).T
    verdict = judge(screen, sums, folds={fold: sums.index[folds == fold] for fold in range(3)})
    width = np.ptp(verdict.intervals.loc["skill", ["low", "high"]])
    assert verdict.status != "pass" and width < np.ptp(
        judge(screen, sums[folds == 0]).intervals.loc["skill", ["low", "high"]]
    )
