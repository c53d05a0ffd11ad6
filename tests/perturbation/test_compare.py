import anndata as ad
import numpy as np
import pandas as pd
import pytest

import vae_eval as ve

KEY = {"perturbation_key": "perturbation"}


def test_models_and_files_stand_between_the_baselines_and_the_ceiling(screen, truth, cvae, judge, tmp_path):
    (truth / 3).to_csv(tmp_path / "small.csv.gz")
    result = ve.tl.compare(screen, {"CVAE": cvae, "true": truth, "small": str(tmp_path / "small.csv.gz")}, **KEY)
    table, verdict = result.table, judge(screen, model=cvae)
    assert list(table["standing"][["true", "CVAE", "small", "ceiling"]]) == ["best", "worse", "worse", "ceiling"]
    assert list(table["verdict"][:3]) == ["pass", "pass", "fail"]
    assert list(table.loc["CVAE", ["skill", "r2", "energy_distance"]]) == list(
        verdict.scores[["skill", "r2", "energy_distance"]]
    )
    baselines = table[table.index.str.startswith("baseline")]
    np.testing.assert_allclose(
        baselines["skill"], 1 - verdict.baselines["error"] / verdict.baselines["error"].min(), atol=1e-4
    )
    assert table["r2"]["ceiling"] == verdict.scores["ceiling_r2"] and result.pairs["paired"].all()
    screen.write_h5ad(tmp_path / "screen.h5ad")
    assert ve.get.result(ad.read_h5ad(tmp_path / "screen.h5ad"), "compare") == result
    assert [label.get_text() for label in ve.pl.compare(screen).axes[0].get_yticklabels()] == list(table.index)


def test_pairing_tells_apart_what_single_intervals_cannot(screen, truth):
    result = ve.tl.compare(screen, {"a": 0.7 * truth, "b": 0.68 * truth, "same": 0.7 * truth}, **KEY)
    assert result.estimates["b.skill"].high > result.estimates["a.skill"].value
    assert result.table["gap_high"]["b"] < 0 <= result.table["gap_high"]["same"]


def test_cells_are_not_clearly_better_than_their_own_mean(halves):
    real, cells = halves
    cells = cells[cells.obs["split"] == "ood"]
    means = cells.to_df().groupby(cells.obs["perturbation"].astype(str)).mean()
    result = ve.tl.compare(real, {"cells": cells.copy(), "means": means}, prediction_values="counts", **KEY)
    assert result.table["gap"]["means"] < -0.05
    assert result.table["standing"]["means"] == "cannot be told apart from the best"


def test_runs_that_scatter_are_not_told_apart(screen, truth):
    steady, scattered = [0.88 * truth, 0.9 * truth, 0.92 * truth], [0.5 * truth, 0.8 * truth, truth]
    table = ve.tl.compare(screen, {"steady": steady, "scattered": scattered, "one run": 0.72 * truth}, **KEY).table
    assert table["skill"]["scattered"] == pytest.approx(table["skill"]["one run"], abs=0.1)
    assert list(table["standing"][1:3]) == ["cannot be told apart from the best", "worse"]


def test_leaks_and_partial_predictions_are_shown_but_not_ranked(screen, truth, held_out):
    calm = truth.loc[held_out].pow(2).sum().nsmallest(10).index
    candidates = {
        "copy": screen[screen.obs["split"] == "ood"].copy(),
        "three genes": truth.iloc[:, 20:23],
        "easy ones": truth.drop(held_out[:5]),
        "honest": 0.8 * truth,
        "most genes": 0.7 * truth.drop(columns=calm),
    }
    result = ve.tl.compare(screen, candidates, **KEY)
    assert list(result.table["standing"][:5]) == ["not comparable"] * 3 + ["best", "worse"]
    assert "held-out cells" in result.notes["copy.not_ranked"] and "110 predicted genes" in result.notes["genes"]


def test_what_one_candidate_holds_out_is_held_out_for_all(screen, truth, held_out):
    del screen.obs["split"]
    table = ve.tl.compare(screen, {"some": truth.loc[held_out[:12]], "all": 0.8 * truth.loc[held_out]}, **KEY).table
    assert list(table["standing"][:2]) == ["not comparable", "best"]


def test_cell_types_scales_and_stored_results(cell_types, judge, logged):
    adata, truth = cell_types
    real, predicted = adata[::2].copy(), adata[1::2].copy()
    options = {"groupby": "cell_type", "folds": "cell_type"}
    candidates = {
        "counts": predicted,
        "logs": logged(predicted),
        "stored": judge(real, truth / 2, **options),
        "other": judge(real, truth, groupby="cell_type", held_out=[("stimulated", "B")]),
    }
    result = ve.tl.compare(real, candidates, prediction_values={"logs": "log"}, **options, **KEY)
    standing = result.per_score["standing"]
    assert "worse" not in set(standing["skill"][["counts", "logs"]]) and standing["r2", "logs"] == "not comparable"
    assert list(standing["skill"][["stored", "other"]]) == ["worse", "not comparable"]


def test_bad_candidates_are_named(screen, truth):
    with pytest.raises(TypeError, match="perturbation_key"):
        ve.tl.compare(screen, {"cells": screen})
    with pytest.raises(ValueError, match="(?s)are not the data's.*'renamed'"):
        ve.tl.compare(screen, {"true": truth, "renamed": truth.add_prefix("x")}, **KEY)
    with pytest.raises(ValueError, match="No candidate has a response"):
        ve.tl.compare(screen, {"singles": truth[:5], "leaked": pd.DataFrame(truth[:3])}, held_out=["G1"], **KEY)
    assert "vae_eval" not in screen.uns
