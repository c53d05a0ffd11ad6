"""One rule for every side: a perfect prediction passes in any form, and noise earns nothing."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest

import vae_eval as ve

KANG = {"perturbation_key": "condition", "groupby": "cell_type"}


def cells_of(rows, like):
    """Make predicted cells from an array, or a single row, for each label."""
    labels = np.repeat(list(rows), [len(np.atleast_2d(values)) for values in rows.values()])
    obs = pd.DataFrame({"perturbation": labels}, np.arange(len(labels)).astype(str))
    return ad.AnnData(np.vstack(list(rows.values())).astype(np.float32), obs, like.var)


def by_label(adata):
    return {label: rows.to_numpy() for label, rows in adata.to_df().groupby(adata.obs["perturbation"].astype(str))}


def baseline_of(verdict):
    return verdict.per_gene.dropna(subset="baseline").pivot_table("baseline", "perturbation", "gene", fill_value=0.0)


@pytest.fixture(scope="module")
def sparse_halves(simulate):
    """Shallow cells, whose two halves together have more sampling noise than the baseline has error."""
    both = simulate(n_cells=100, n_controls=400, library=150, n_genes=200, interaction=0.8)
    ve.pp.hold_out_perturbations(both, perturbation_key="perturbation", scheme="doubles")
    return both[::2].copy(), both[1::2].copy()


@pytest.mark.parametrize("values", ["counts", "log"])
@pytest.mark.parametrize("with_controls", [False, True])
def test_independent_cells_pass_and_their_mean_never_fails(sparse_halves, judge, logged, values, with_controls):
    real, predicted = (logged(half) if values == "log" else half for half in sparse_halves)
    predicted = predicted[with_controls | (predicted.obs["perturbation"] != "control")]
    verdict = judge(real, predicted, values=values)
    deciding = verdict.per_perturbation.query("decides")
    assert verdict.status == "pass" and verdict.scores["skill"] > 0.7
    assert 2 * deciding["noise"].sum() > deciding["baseline_error"].sum()
    rows = cells_of({label: cells.mean(axis=0) for label, cells in by_label(predicted).items()}, real)
    verdict = judge(real, rows, values=values)
    assert verdict.status == "inconclusive" and "pass those cells" in verdict.next_step


def test_the_mean_of_log_values_is_judged_as_such(halves, judge, logged):
    real, predicted = map(logged, halves)
    means = {label: cells.mean(axis=0) for label, cells in by_label(predicted).items() if label != "control"}
    verdict = judge(real, cells_of(means, real), values="log")
    profiles = real.to_df().groupby(real.obs["perturbation"].astype(str)).mean()
    genes = verdict.per_gene.query("perturbation == 'G3'").set_index("gene")
    np.testing.assert_allclose(genes["true"], (profiles.loc["G3"] - profiles.loc["control"])[genes.index], atol=1e-5)
    assert verdict.status == "pass"
    tiled = judge(real, cells_of({label: np.tile(row, (30, 1)) for label, row in means.items()}, real), values="log")
    assert tiled.scores["skill"] == pytest.approx(verdict.scores["skill"], abs=1e-4)
    against_counts = judge(halves[0], cells_of(means, real), prediction_values="log")
    assert against_counts.scores["skill"] == pytest.approx(verdict.scores["skill"], abs=1e-3)


def test_counts_are_scaled_to_the_total_of_the_predicted_logs(halves, judge, logged):
    real, predicted = halves
    expected = judge(logged(real, 100), logged(predicted, 100), values="log").scores["r2"]
    assert judge(real, logged(predicted, 100), prediction_values="log").scores["r2"] == pytest.approx(
        expected, abs=1e-3
    )
    rows = cells_of({label: cells.mean(axis=0) for label, cells in by_label(logged(predicted, 100)).items()}, real)
    with pytest.raises(ValueError, match="target_sum="):
        judge(real, rows, prediction_values="log")
    assert judge(real, rows, prediction_values="log", target_sum=100).status == "pass"


def test_the_base_of_the_logarithm_changes_nothing(halves, judge, logged):
    real, predicted = map(logged, halves)
    expected = judge(real, predicted, values="log").scores
    for adata in (real, predicted):
        adata.X = adata.X / np.float32(np.log(2))
    real.uns["log1p"] = {"base": 2}
    pd.testing.assert_series_equal(judge(real, predicted, values="log").scores, expected, atol=2e-3)
    predicted.X, predicted.uns["log1p"] = predicted.X / np.float32(np.log2(10)), {"base": 10}
    pd.testing.assert_series_equal(judge(real, predicted, values="log").scores, expected, atol=2e-3)


def test_a_decoder_s_bias_cancels_and_may_be_negative(sparse_halves, judge, logged):
    real, predicted = map(logged, sparse_halves)
    predicted.X = predicted.X + np.random.default_rng(0).normal(-0.3, 1, predicted.n_vars).astype(np.float32)
    verdict = judge(real, predicted, values="log")
    assert (predicted.X < 0).mean() > 0.3 and "predicted control cells" in verdict.notes["controls"]
    assert verdict.status != "fail" and verdict.scores["skill"] > 0.3
    assert judge(real, predicted[predicted.obs["perturbation"] != "control"], values="log").status == "fail"


def test_a_table_is_not_charged_for_the_noise_of_few_controls(simulate, judge):
    adata = simulate(n_controls=25)
    ve.pp.hold_out_perturbations(adata, perturbation_key="perturbation", scheme="doubles")
    truth = adata.varm["shifts"].T
    verdict = judge(adata, truth)
    assert verdict.status == "pass" and verdict.scores["skill"] > 0.85


def test_knowing_the_noise_of_the_controls_earns_nothing(simulate, judge):
    for seed in range(3):
        adata = simulate(n_controls=15, n_doubles=24, interaction=0, rng=seed)
        truth = adata.varm["shifts"].T
        profiles = ve.metrics.profiles(adata.X, adata.obs["perturbation"]).set_axis(adata.var_names, axis=1)
        control_noise = (profiles - profiles.loc["control"] - truth).iloc[:14].mean()
        sums = pd.DataFrame({pair: truth.loc[pair.split("+")].sum() for pair in truth.index[-16:]}).T
        assert judge(adata, sums + control_noise).status != "pass"


@pytest.mark.parametrize("form", ["sampled", "cancelling", "inflated", "paired"])
def test_noise_around_a_baseline_earns_nothing(sparse_halves, judge, logged, form):
    real, predicted = map(logged, sparse_halves)
    baseline = baseline_of(judge(real, predicted, values="log"))[real.var_names]
    controls = by_label(real)["control"]
    sample = by_label(predicted)["control"][:15]
    residuals = sample - (controls if form == "sampled" else sample).mean(axis=0)
    origin = controls.mean(axis=0) + (1 if form == "paired" else 0)
    rows = {
        label: origin + shift.to_numpy() + residuals * (1.5 if form == "inflated" else 1)
        for label, shift in baseline.iterrows()
    }
    if form == "paired":
        rows["control"] = origin + residuals
    verdict = judge(real, cells_of(rows, real), values="log")
    assert verdict.status != "pass" and verdict.scores["skill"] < 0.1


def test_no_change_has_no_correlation_through_the_controls(cell_types, judge):
    adata, _ = cell_types
    rank = adata.obs.groupby(["cell_type", "perturbation"], observed=True).cumcount()
    is_control = adata.obs["perturbation"] == "control"
    real, predicted = adata[~is_control | (rank < 12)].copy(), adata[is_control & (rank >= 12)].copy()
    predicted.obs["perturbation"] = "stimulated"
    verdict = judge(real, predicted, groupby="cell_type")
    raw = verdict.per_gene.groupby("group")[["true", "predicted"]].apply(
        lambda genes: genes["true"].corr(genes["predicted"])
    )
    assert verdict.status == "fail" and abs(verdict.scores["pearson"]) < 0.12 < 0.2 < raw.mean()


def test_mixtures_are_ranked_in_order(sparse_halves, judge, logged):
    real, predicted = map(logged, sparse_halves)
    cells = by_label(predicted)
    control = cells.pop("control").mean(axis=0)
    skills = [
        judge(
            real, cells_of({k: share * x + (1 - share) * control for k, x in cells.items()}, real), values="log"
        ).scores["skill"]
        for share in (0, 0.3, 0.6, 1)
    ]
    assert (np.diff(skills) > 0).all()


def test_the_sentence_the_tables_and_the_plot_agree(sparse_halves, judge):
    real, predicted = sparse_halves
    for predictions in (predicted, real.varm["shifts"].T / 2):
        verdict = judge(real, predictions)
        table = verdict.per_perturbation.query("decides")
        errors = table[["error", "baseline_error"]]
        assert verdict.scores["skill"] == pytest.approx(
            min(1, 1 - errors.sum().iloc[0] / errors.sum().iloc[1]), abs=1e-4
        )
        by_gene = verdict.per_gene.groupby("perturbation")[list(errors)].sum().loc[table.index]
        pd.testing.assert_frame_equal(by_gene, errors, atol=1e-2, check_dtype=False)
        assert ((table["r2"] > table["baseline_r2"]) == (table["error"] < table["baseline_error"])).all()
        assert f"is {errors['baseline_error'].sum():.0f}" in verdict.checks.set_index("check")["reason"]["skill"]
        drawn = ve.pl.perturbations(real, score="error").collections[-1].get_offsets()[:, 0]
        np.testing.assert_allclose(np.sort(drawn), np.sort(table["error"]))


def test_a_strong_response_in_one_gene_is_an_effect(judge):
    rng = np.random.default_rng(0)
    labels = np.repeat(["control", "one gene", "nothing"], 40)
    rates = np.full((120, 3000), 0.1)
    rates[40:80, 0] = 6
    adata = ad.AnnData(
        rng.poisson(rates).astype(np.float32), pd.DataFrame({"perturbation": labels}, map(str, range(120)))
    )
    table = judge(adata, pd.DataFrame(0.0, ["one gene"], adata.var_names), sep="+").per_perturbation
    assert table["detectable"].to_dict() == {"nothing": False, "one gene": True}


def test_the_scores_always_have_the_same_keys(screen, truth, halves, cell_types, cvae, judge):
    shifts = ad.AnnData(truth, pd.DataFrame({"perturbation": truth.index}, truth.index))
    verdicts = [
        judge(screen, truth),
        judge(screen, truth, held_out=["G1"]),
        judge(screen, model=cvae),
        judge(*halves),
        judge(*cell_types, groupby="cell_type"),
        judge(shifts, truth[:3] / 2 + 0.1, values="shifts"),
    ]
    for verdict in verdicts:
        assert list(verdict.scores.index) == list(verdicts[0].scores.index)
        assert all(verdict.notes[name] for name in verdict.scores.index[verdict.scores.isna()])


def test_the_scores_of_papers_lie_between_baseline_and_ceiling(halves, judge, logged):
    real, predicted = map(logged, halves)
    verdict = judge(real, predicted, values="log")
    scores = verdict.scores
    for name in ("weighted_mse", "weighted_r2", "energy_distance", "centred_pearson"):
        assert abs(scores[name] - scores[f"ceiling_{name}"]) < 0.5 * abs(
            scores[f"baseline_{name}"] - scores[f"ceiling_{name}"]
        )
    label = verdict.per_perturbation.query("decides").index[0]
    genes = ~real.var_names.isin(label.split("+"))
    true, guessed, control = (
        by_label(data)[key].mean(axis=0)[genes] for data, key in [(real, label), (predicted, label), (real, "control")]
    )
    row = verdict.per_perturbation.loc[label]
    assert row["expression_r2"] == pytest.approx(np.corrcoef(true, guessed)[0, 1] ** 2, abs=1e-4)
    assert row["control_expression_r2"] == pytest.approx(np.corrcoef(true, control)[0, 1] ** 2, abs=1e-4)
    flat = cells_of({label: np.tile(cells.mean(axis=0), (20, 1)) for label, cells in by_label(predicted).items()}, real)
    assert (
        judge(real, flat, values="log").scores["energy_distance"]
        > scores["baseline_energy_distance"]
        > scores["energy_distance"]
    )


def test_the_mean_response_has_no_centred_correlation(simulate, judge):
    adata = simulate(n_singles=30, n_doubles=0, n_null=0)
    truth = adata.varm["shifts"].T
    shifts = ad.AnnData(truth + 1, pd.DataFrame({"perturbation": truth.index}, truth.index))
    guessed = (truth + 1 + np.random.default_rng(0).normal(0, 0.2, truth.shape))[:12]
    mean = shifts.to_df()[12:].mean()
    row = judge(shifts, guessed, values="shifts").per_perturbation.loc["G2"]
    expected = (truth.loc["G2"] + 1 - mean).drop("G2").corr((guessed.loc["G2"] - mean).drop("G2"))
    assert row["centred_pearson"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("name", ["norman2019_pseudobulk_lfc", "carpool2023_pseudobulk"])
def test_smoothed_sums_of_real_singles_do_not_pass(real, judge, name):
    adata = real(name)
    shifts = adata.to_df().set_axis(adata.obs["perturbation"].astype(str))
    pairs = [label for label in shifts.index if "+" in label and set(label.split("+")) <= set(shifts.index)][1::3]
    components = np.linalg.svd(shifts.drop(pairs).to_numpy(), full_matrices=False)[2]
    sums = pd.DataFrame([shifts.loc[pair.split("+")].sum() for pair in pairs], pairs)
    for rank, scale in [(8, 0.8), (30, 0.8), (20, 0.6)]:
        smooth = scale * sums @ components[:rank].T @ components[:rank]
        verdict = judge(adata, smooth.set_axis(sums.columns, axis=1), values="shifts")
        assert verdict.status != "pass" and verdict.checks.set_index("check")["status"]["interactions"] != "pass"


def test_half_of_kang_s_cells_predict_the_other_half(real):
    adata = real("kang2018_ifnb")
    adata = adata[:, ve.pp.variable_genes(adata)].copy()
    statuses = {}
    for name in ("CD14 Mono", "CD4 Naive T", "B", "CD8 T"):
        inside = (adata.obs["cell_type"] == name).to_numpy()
        taken = inside & (adata.obs["condition"] == "stimulated").to_numpy() & (np.arange(adata.n_obs) % 2 == 1)
        options = {"held_out": [("stimulated", name)], **KANG}
        statuses[name] = ve.tl.perturb_response(adata[~taken].copy(), predictions=adata[taken].copy(), **options).status
        controls = adata[inside & (adata.obs["condition"] == "control")].copy()
        controls.obs["condition"] = "stimulated"
        assert ve.tl.perturb_response(adata, predictions=controls, **options).status == "fail"
    assert statuses["CD14 Mono"] == statuses["CD4 Naive T"] == "pass" and "fail" not in statuses.values()


def test_a_perfect_prediction_of_too_few_cells_raises_no_red_flag(judge):
    rng = np.random.default_rng(0)
    shifts = pd.DataFrame(rng.normal(0, 0.5, 80) + rng.normal(0, 0.08, (4, 80)), list("ABCD")).add_prefix("G")
    screens = [ve.datasets.simulate_screen(shifts=shifts, n_cells=20, n_controls=200, rng=seed) for seed in range(6)]
    verdicts = [judge(adata, adata.varm["shifts"].T.loc[["A"]]) for adata in screens]
    unsure = [verdict for verdict in verdicts if verdict.estimates["skill"].low <= 0 and verdict.scores["skill"] > 0.3]
    assert unsure and all(verdict.status == "inconclusive" and verdict.flags.empty for verdict in unsure)
