import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Normal, Poisson

import vae_eval as ve
from vae_eval.evaluate.setup import presets
from vae_eval.protocol.flags import FLAGS
from vae_eval.protocol.judge import Judge
from vae_eval.results import Estimate

EPOCHS = np.arange(40)
SOUND = {"loss": 200 + 100 * 0.8**EPOCHS, "reconstruction": 190 + 100 * 0.8**EPOCHS, "kl": 10 - 8 * 0.8**EPOCHS}


def outcome(verdict):
    return verdict.status, next(iter(verdict.flags["flag"]), None)


def test_a_sound_model_passes(judged):
    verdict = judged.verdict
    assert outcome(verdict) == ("pass", None)
    assert list(verdict.checks.columns[:8]) == "gate check status decides value reference threshold reason".split()
    assert verdict.scores["probe.macro_f1"] == verdict.parts["probe"].scores["macro_f1"]
    assert verdict.params["label_key"] == "cell_type"
    assert "cell_type" in verdict.notes["label_key"]
    assert all(name in verdict.notes for name in verdict.scores.index[verdict.scores.isna()])


def test_collapse_is_found_without_a_history(adata, trained):
    model = trained.wrap(encode=lambda x, _: Normal(torch.zeros(len(x), 6), 1.0))
    verdict = ve.tl.gates(adata, model)
    assert (verdict.status, list(verdict.flags["flag"])) == ("fail", ["posterior_collapse"])
    later = verdict.checks.query("gate == 2")
    assert set(later["status"]) == {"skipped"}
    assert later["reason"].str.contains("Gate 1 failed").all()
    assert "probe" in ve.tl.gates(adata, model, stop_early=False).parts


def test_a_poisson_decoder_on_overdispersed_counts(adata, trained):
    model = trained.wrap(decode=lambda *args: Poisson(trained.net.decode(*args).mean))
    assert outcome(ve.tl.gates(adata, model)) == ("fail", "dispersion_mismatch")


def test_a_poisson_decoder_is_blamed_even_where_it_loses_to_the_null(adata, trained):
    rng = np.random.default_rng(0)
    adata.X = rng.poisson(rng.gamma(1, adata.X.toarray() + 1e-9)).astype(np.float32)
    verdict = ve.tl.gates(adata, trained.wrap(decode=lambda *args: Poisson(trained.net.decode(*args).mean)))
    assert verdict.scores["intrinsic.gain_train"] < 0
    assert (verdict.status, list(verdict.flags["flag"])) == ("fail", ["dispersion_mismatch"])


def test_a_prior_that_real_cells_do_not_fill(adata, trained):
    assert outcome(ve.tl.gates(adata, trained.wrap(prior=Normal(3.0, 1.0)))) == ("fail", "prior_mismatch")


def test_a_type_without_training_cells_is_flagged(adata, model):
    verdict = ve.tl.gates(adata[(adata.obs["split"] == "test") | (adata.obs["cell_type"] != "type_1")].copy(), model)
    assert "'type_1'" in verdict.flags.set_index("flag").loc["mode_collapse", "evidence"]


def test_a_model_that_gives_nan_fails_gate_0(adata, trained):
    model = trained.wrap(encode=lambda x, _: Normal(x[:, :6] * np.nan, 1.0))
    verdict = ve.tl.gates(adata, model, stop_early=False)
    assert verdict.gates["status"].tolist() == ["fail", "skipped", "skipped"]
    with pytest.raises(ValueError, match="diverged"):
        ve.tl.intrinsic(adata, model)


@pytest.mark.parametrize(
    ("curves", "check", "flag"),
    [
        ({"loss": 200 + EPOCHS}, "loss_fell", "undertrained"),
        ({"reconstruction": np.full(40, 190.0)}, "reconstruction_improved", "undertrained"),
        ({"loss": 400 - 4.0 * EPOCHS}, "loss_settled", "undertrained"),
        ({"val_loss": 200 + 100 * 0.8**EPOCHS + 1.5 * EPOCHS}, "validation_tracks", "overfitting"),
    ],
)
@pytest.mark.parametrize("unit", [1, 1e-3])
def test_histories_are_judged_by_their_shape(adata, trained, curves, check, flag, unit):
    history = {name: curve * unit for name, curve in (SOUND | curves).items()}
    verdict = ve.tl.gates(adata, trained.wrap(history=history))
    assert outcome(verdict) == ("fail", flag)
    assert verdict.checks.query("status == 'fail'")["check"].tolist() == [check]


def test_an_early_spike_in_the_kl_is_no_collapse(adata, trained):
    verdict = ve.tl.gates(adata, trained.wrap(history=SOUND | {"kl": 10 + 5000 * 0.3**EPOCHS}), preset="smoke")
    assert verdict.gates["status"][0] == "pass"


def test_smoke_cannot_pass(adata, model):
    verdict = ve.tl.gates(adata, model, preset="smoke")
    assert verdict.status == "inconclusive"
    assert np.isfinite(verdict.scores[["intrinsic.iwae", "intrinsic.frechet", "probe.macro_f1", "cluster.nmi"]]).all()


def test_cluster_numbers_are_no_labels(adata, model):
    adata.obs["cell_type"] = adata.obs["leiden"] = adata.obs["cell_type"].cat.codes.astype(str)
    verdict = ve.tl.gates(adata, model)
    probe = verdict.checks.set_index("check").loc["probe"]
    assert (verdict.status, probe["status"]) == ("tie", "skipped")
    assert "label_key" in probe["reason"]


def test_without_held_out_cells_the_remedy_is_a_split(adata, trained):
    del adata.obs["split"]
    verdict = ve.tl.gates(adata, trained.wrap(train_cells=None))
    assert verdict.status == "inconclusive"
    assert "ve.pp.split" in verdict.next_step


def test_thresholds_can_be_overridden_and_are_recorded(adata, model):
    verdict = ve.tl.gates(adata, model, thresholds={"latent_used": 1000})
    assert outcome(verdict) == ("fail", "posterior_collapse")
    assert verdict.provenance["thresholds"]["latent_used"] == 1000
    assert ve.protocol.thresholds().loc["latent_used", "threshold"] == 0.5


def test_the_table_of_thresholds_is_the_whole_truth(judged):
    table, checks = ve.protocol.thresholds(), judged.verdict.checks
    assert table["question"].is_unique and table["why"].is_unique
    applied = table.set_index("question").loc[checks["question"]]
    np.testing.assert_array_equal(applied["threshold"], checks["threshold"])
    assert list(applied["passes"]) == list(checks["passes"])
    assert set(table["flag"].dropna()) == set(FLAGS)


@given(st.lists(st.floats(-1, 2), min_size=3, max_size=3), st.sampled_from(["latent_used", "dispersion"]))
def test_only_a_whole_interval_decides(points, name):
    low, value, high = sorted(points)
    judge = Judge()
    ends = {judge.side(name, Estimate(end)) for end in (low, high)}
    assert judge.side(name, Estimate(value, low, high)) == (ends.pop() if len(ends) == 1 else "inconclusive")


def test_plots_are_drawn_from_the_stored_result_alone(judged):
    bare = judged.adata[:0, :0].copy()
    ax = ve.pl.gates(bare)
    assert "PASS" in ax.get_title("left")
    assert len(ax.lines) > len(judged.verdict.checks)
    assert [len(panel.lines) for panel in ve.pl.training(bare).axes] == [2, 1]
    figure = ve.pl.mean_variance(bare)
    assert len(figure.axes[0].collections[0].get_offsets()) == judged.adata.n_vars
    for drawn in (ax.figure, figure):
        drawn.canvas.draw()


def test_under_the_caps_the_verdict_keeps_a_rare_type_and_records_its_samples(adata, model, monkeypatch):
    small = dataclasses.replace(presets.PRESETS["default"], embedding_cells=300, neighbour_cells=600)
    monkeypatch.setitem(presets.PRESETS, "default", small)
    adata.obs["cell_type"] = np.where(np.arange(adata.n_obs) < 8, "rare", adata.obs["cell_type"])
    adata.obs["batch"] = np.where(np.arange(adata.n_obs) % 40 == 0, "small", "large")
    verdict = ve.tl.gates(adata, model, stop_early=False)
    assert verdict.parts["probe"].per_class.loc["rare", "n_cells"] == 8
    assert verdict.parts["probe"].confusion.to_numpy().sum() == pytest.approx(adata.n_obs, rel=0.1)
    assert verdict.parts["mixing"].per_batch.loc["small", "n_cells"] == 30
    sizes = verdict.provenance["sizes"]
    assert sizes["embedded cells"] == 300 < 600 < sizes["cells searched for neighbours"] < adata.n_obs
    assert sizes["embedded cells added for small groups"] > 20
    assert verdict.scores[["mixing.kbet_rejection", "mixing.ilisi", "mixing.mean_kbet_rejection"]].isna().all()
    assert "look better mixed" in verdict.notes["mixing.kbet_rejection"]
    ve.pl.mixing(adata).canvas.draw()
