"""Held-out cells are verified from what a model has memorised, whatever happened to its record."""

import numpy as np
import pytest
import scvi
from scvi.model import SCANVI, SCVI

import vae_eval as ve

QUIET = {"accelerator": "cpu", "enable_progress_bar": False}
PLAN = {"lr": 1e-2, "n_epochs_kl_warmup": 10}


def fitted(adata, epochs, n_hidden=128, **options):
    scvi.settings.seed = 0
    SCVI.setup_anndata(adata)
    model = SCVI(adata, n_hidden=n_hidden, dropout_rate=0, gene_likelihood="nb")
    model.train(epochs, **{"train_size": 0.7, "plan_kwargs": PLAN} | QUIET | options)
    return model


@pytest.fixture(scope="module")
def overfitted(tmp_path_factory):
    """Cells, and a way to load a model that has memorised 280 of them."""
    adata, folder = ve.datasets.simulate_counts(400, 150, n_types=3, depth=400), tmp_path_factory.mktemp("model")
    fitted(adata.copy(), 200).save(folder, overwrite=True)
    return adata, lambda cells: SCVI.load(str(folder), cells.copy(), accelerator="cpu")


def intrinsic(adata, model, **options):
    return ve.tl.intrinsic(adata.copy(), model, n_importance_samples=4, **options)


def test_the_usual_load_is_verified_and_shows_the_overfitting(overfitted):
    adata, load = overfitted
    verdict = ve.tl.gates(adata.copy(), load(adata))
    assert verdict.parts["intrinsic"].params["held_out"] == "verified"
    assert (verdict.status, verdict.flags["flag"][0]) == ("fail", "overfitting")


@pytest.mark.parametrize("n_kept", [0, 200], ids=["shuffled", "half shuffled"])
def test_a_load_in_another_order_earns_no_pass(overfitted, n_kept):
    adata, load = overfitted
    moved = adata[np.r_[:n_kept, n_kept + np.random.default_rng(0).permutation(400 - n_kept)]].copy()
    verdict = ve.tl.gates(moved, load(moved), stop_early=False)
    assert verdict.checks.set_index("check").loc["held_out_cells", "status"] == "inconclusive"
    assert np.isnan(verdict.scores["intrinsic.gain_kept"]) and "trust_split=True" in verdict.notes["intrinsic.held_out"]


def test_a_split_column_is_verified_where_the_record_is_lost_or_wrong(overfitted):
    adata, load = overfitted
    true = adata.copy()
    true.obs["split"] = np.where(np.isin(np.arange(400), load(adata).train_indices), "train", "test")
    for cells in (true[5:], true[::-1]):
        result = intrinsic(cells, load(cells), split_key="split")
        assert result.params["held_out"] == "verified" and result.scores["n_leaked"] == 0
        assert result.scores["gain_kept"] < 0.25
    late = true[5:].copy()
    ve.pp.split(late, test_size=0.3)
    assert intrinsic(late, load(late)).params["held_out"] == "unknown"
    assert intrinsic(late, load(late), trust_split=True).params["held_out"] == "vouched"


def test_a_late_split_by_cell_type_is_not_taken_for_a_gap(overfitted):
    adata, load = overfitted
    for name in adata.obs["cell_type"].unique():
        late = adata[5:].copy()
        late.obs["split"] = np.where(late.obs["cell_type"] == name, "test", "train")
        assert intrinsic(late, load(late)).params["held_out"] == "unknown"


@pytest.mark.parametrize("n_added", [60, 120])
def test_a_held_out_set_that_was_enlarged_after_training_is_not_verified(overfitted, n_added):
    adata, load = overfitted
    enlarged, trained = adata.copy(), load(adata).train_indices
    enlarged.obs["split"] = np.where(np.isin(np.arange(400), trained[n_added:]), "train", "test")
    assert intrinsic(enlarged[5:], load(enlarged[5:])).params["held_out"] == "unknown"


def test_vouching_does_not_overrule_a_verified_record(overfitted):
    adata, load = overfitted
    late = adata.copy()
    ve.pp.split(late, test_size=0.3, rng=1)
    assert ve.tl.gates(late, load(adata), split_key="split", trust_split=True).flags["flag"][0] == "leakage"


@pytest.mark.parametrize(("epochs", "checkpoints"), [(5, False), (20, False), (5, True)])
def test_a_second_run_on_a_new_split_holds_nothing_out(overfitted, tmp_path, epochs, checkpoints, monkeypatch):
    adata, load = overfitted
    model = load(adata)
    monkeypatch.setattr(scvi.settings, "logging_dir", tmp_path)
    scvi.settings.seed = 1
    model.train(epochs, train_size=0.7, enable_checkpointing=checkpoints, **QUIET)
    result = intrinsic(adata, model)
    assert result.scores["n_test"] == 0 and "trust_split=True" in result.notes["nll_test"]


def test_scanvi_on_part_of_what_scvi_saw_holds_nothing_out(overfitted):
    adata, load = overfitted
    late = adata.copy()
    ve.pp.split(late, test_size=0.3, rng=1)
    model = SCANVI.from_scvi_model(load(adata), "none", "cell_type", adata=late[late.obs["split"] == "train"].copy())
    model.train(5, **QUIET)
    assert intrinsic(late, model).scores["n_test"] == 0


def test_a_label_derived_from_one_that_scanvi_trained_on_counts_as_seen():
    adata = ve.datasets.simulate_counts(600, 60, n_types=3)
    adata.obs["clone"] = np.random.default_rng(0).integers(12, size=600).astype(str)
    adata.obs["expanded"] = np.where(adata.obs["clone"] == "0", "yes", "no")
    SCANVI.setup_anndata(adata, labels_key="clone", unlabeled_category="none")
    model = SCANVI(adata)
    model.train(1, train_size=0.6, **QUIET)
    scored = {key: ve.tl.probe(adata, model, label_key=key).params["n_scored"] for key in ("expanded", "cell_type")}
    assert scored == {"expanded": 240, "cell_type": 600}


def test_a_model_with_no_room_to_memorise_needs_no_gap(reload):
    adata = ve.datasets.simulate_counts(12_000, 60, n_types=4, type_effect=1, depth=300)
    model = reload(fitted(adata, 3, n_hidden=16, batch_size=256), adata)
    assert "too little room" in intrinsic(adata, model).notes["held_out"]


def test_a_restored_checkpoint_is_judged_by_its_own_epochs(tmp_path):
    adata = ve.datasets.simulate_counts(400, 150, n_types=3, depth=400)
    best = scvi.train.SaveCheckpoint(str(tmp_path), monitor="elbo_validation", load_best_on_end=True)
    verdicts = [
        ve.tl.gates(adata, fitted(adata, 200, train_size=0.4, check_val_every_n_epoch=5, callbacks=callbacks))
        for callbacks in ([best], [])
    ]
    restored, last = (verdict.checks.set_index("check")["status"] for verdict in verdicts)
    assert (restored["validation_tracks"], last["validation_tracks"]) == ("pass", "fail")
    assert verdicts[0].parts["training"].params["restored_epoch"] < 100
