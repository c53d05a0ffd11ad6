"""A cell that a model was, or may have been, trained on is never held out."""

import anndata
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
import scvi
from lightning.pytorch.loggers import CSVLogger
from scvi.model import SCANVI, SCVI, CondSCVI

import vae_eval as ve
from vae_eval.evaluate.setup.arguments import resolve

SOME_LABELS = {"labels_key": "given", "unlabeled_category": "hidden"}
NO_BATCH_NORM = {"use_batch_norm": "none", "use_layer_norm": "both", "encode_covariates": True}
ORDER = np.random.default_rng(0).permutation(200)

saved_or_not = pytest.mark.parametrize("saved", [False, True], ids=["live", "saved"])


def held_out(adata, model, split_key=None, **options):
    return set(adata.obs_names[resolve(adata, model, split_key=split_key, **options).holdout.test])


def validation(model):
    return set(model.adata.obs_names[model.validation_indices])


def remark(adata, model):
    return resolve(adata, model).holdout.note


def declare(adata, names):
    adata.obs["mine"] = np.where(adata.obs_names.isin(names), "test", "train")
    return "mine"


def revealed(adata, model, key):
    setup = resolve(adata, model, label_key=key)
    return set(adata.obs_names[setup.cells[setup.labels_seen]])


@saved_or_not
@pytest.mark.parametrize(
    "options", [{}, {"batch_size": 32, "train_size": 0.6, "validation_size": 0.2}], ids=["default", "three parts"]
)
def test_one_run_holds_out_what_it_recorded(cells, fit, reload, saved, options):
    model = fit(cells, epochs=6, check_val_every_n_epoch=1, **options)
    expected = set(cells.obs_names) - set(cells.obs_names[model.train_indices])
    model = reload(model, cells.copy()) if saved else model
    assert held_out(cells[ORDER], model) == expected
    assert ("no training saw them" in remark(cells, model)) != saved


def test_condscvi_trains_on_every_cell_by_default(cells, fit):
    result = ve.tl.intrinsic(cells, fit(cells, CondSCVI, {"labels_key": "cell_type"}))
    assert np.isnan(result.scores["nll_test"]) and "pp.split" in result.notes["nll_test"]


@saved_or_not
def test_second_run_holds_out_nothing_of_its_data(cells, fit, train, reload, saved):
    model = train(fit(cells[:160].copy(), epochs=10), epochs=10)
    model = reload(model, model.adata.copy()) if saved else model
    assert held_out(cells, model) == set(cells.obs_names[160:])
    assert "more than once" in remark(cells, model)
    assert held_out(cells, model, declare(cells, validation(model))) == set()
    renamed = model.adata.copy()
    renamed.obs_names = [f"new{i}" for i in range(160)]
    assert held_out(renamed, model) == set()


def test_second_run_without_a_warm_up_curve_shows_in_the_loss(cells, fit, reload):
    model = reload(fit(cells, SCANVI, SOME_LABELS, epochs=30), cells)
    assert "more than once" not in remark(cells, model)
    model.history["elbo_train"].iloc[20:] += 15
    assert "more than once" in remark(cells, model)


def test_restored_checkpoint_is_no_second_run(cells, fit, reload, tmp_path):
    checkpoint = scvi.train.SaveCheckpoint(str(tmp_path / "best"), monitor="kl_local_validation", load_best_on_end=True)
    model = reload(fit(cells, epochs=5, callbacks=[checkpoint], plan_kwargs={"lr": 0.02}), cells)
    assert model.history["kl_local_validation"].to_numpy().argmin() < 4
    assert held_out(cells, model) == validation(model)


def test_training_on_from_other_cells_does_not_make_the_first_ones_new(cells, fit, train, reload):
    model = train(reload(fit(cells[:120].copy()), cells[120:].copy()))
    assert held_out(cells, model) == set()


def test_training_a_loaded_model_is_a_second_run(cells, fit, train, reload):
    assert held_out(cells, train(reload(fit(cells), cells))) == set()


@saved_or_not
@pytest.mark.parametrize("seeded", [False, True])
def test_user_can_vouch_for_a_split_that_both_runs_kept(cells, fit, train, reload, saved, seeded):
    scvi.settings.seed = 3 if seeded else None
    options = {"epochs": 10, "held_out": None if seeded else ORDER < 40}
    model = fit(cells, **options)
    first = validation(model)
    model = reload(train(model, **options), cells) if saved else train(model, **options)
    assert held_out(cells, model) == set()
    assert held_out(cells, model, declare(cells, first)) == set()
    assert held_out(cells, model, declare(cells, first), trust_split=True) == first


def test_interrupted_first_run_counts(cells, train):
    class Interrupt(scvi.train._callbacks.Callback):
        def on_train_epoch_end(self, trainer, module):
            raise RuntimeError

    SCVI.setup_anndata(cells)
    model = SCVI(cells)
    with pytest.raises(RuntimeError):
        train(model, callbacks=[Interrupt()])
    with pytest.raises(ValueError, match="untrained"):
        ve.tl.gates(cells, model)
    assert held_out(cells, train(model)) == set()


@pytest.mark.parametrize("normalised", [False, True])
@pytest.mark.parametrize("rows", [ORDER, ORDER[:150]], ids=["reordered", "filtered"])
def test_cells_are_found_after_a_change_in_place(cells, fit, rows, normalised):
    original, model = cells.copy(), fit(cells)
    expected = validation(model) & set(cells.obs_names[rows])
    cells._inplace_subset_obs(rows)
    if normalised:
        sc.pp.log1p(cells)
    assert held_out(original, model) == expected


def test_normalising_in_place_is_refused_but_a_copy_of_the_counts_works(cells, fit):
    original, model = cells.copy(), fit(cells)
    sc.pp.normalize_total(cells)
    sc.pp.log1p(cells)
    with pytest.raises(ValueError, match="needs raw counts"):
        ve.tl.gates(cells, model)
    assert held_out(original, model) == validation(model)


def test_genes_dropped_from_the_models_data(cells, fit):
    original, model = cells.copy(), fit(cells)
    cells._inplace_subset_var(np.arange(30))
    assert held_out(original, model) == validation(model)
    assert np.isfinite(ve.tl.intrinsic(original, model).scores["nll_test"])


def test_scanvi_loaded_with_reordered_cells_shows_it_in_its_labels(cells, fit, reload):
    model = fit(cells, SCANVI, SOME_LABELS, held_out=ORDER < 30)
    assert held_out(cells, reload(model, cells.copy())) == validation(model)
    shuffled = reload(model, cells[ORDER].copy())
    assert held_out(cells, shuffled) == set() and "labels" in remark(cells, shuffled)
    assert np.isnan(ve.tl.intrinsic(cells, shuffled).scores["nll_test"])
    assert held_out(cells, shuffled, declare(cells, validation(model))) == validation(model)


@pytest.mark.parametrize("n_cells", [None, 120])
def test_loading_with_other_or_no_data(cells, fit, reload, n_cells):
    trained = fit(cells)
    model = reload(trained, None if n_cells is None else cells[:n_cells].copy())
    assert held_out(cells, model) == set()
    assert "Load it with the data" in remark(cells, model)
    scores = ve.tl.intrinsic(cells, model, split_key=declare(cells, validation(trained))).scores
    assert scores["nll_test"] == ve.tl.intrinsic(cells, trained).scores["nll_test"]
    assert (model.adata is None) == (n_cells is None)


@saved_or_not
def test_scanvi_is_probed_only_on_labels_that_it_did_not_train_on(cells, fit, reload, saved):
    model = fit(cells, SCANVI, SOME_LABELS)
    expected = set(cells.obs_names[cells.obs["given"] != "hidden"]) - validation(model)
    model = reload(model, cells.copy()) if saved else model
    assert held_out(cells, model) == validation(model)
    assert revealed(cells, model, "cell_type") == expected
    assert ve.tl.probe(cells, model, label_key="cell_type").params["n_scored"] == 200 - len(expected)
    assert list(resolve(cells, model).cache.labels("given", cell_types=True).names) == ["type_0", "type_1", "type_2"]


def test_labels_put_back_after_training_are_still_unseen(cells, fit):
    model = fit(cells, SCANVI, SOME_LABELS)
    expected = revealed(cells, model, "given")
    cells.obs["given"] = cells.obs["cell_type"]
    assert revealed(cells, model, "given") == expected


def test_second_scanvi_run_may_have_seen_every_label(cells, fit, train):
    model = train(fit(cells, SCANVI, SOME_LABELS))
    assert revealed(cells, model, "cell_type") == set(cells.obs_names[cells.obs["given"] != "hidden"])


@saved_or_not
@pytest.mark.parametrize("options", [{}, NO_BATCH_NORM], ids=["batch norm", "layer norm"])
def test_scanvi_from_scvi_leaks_its_validation_cells(cells, fit, train, reload, saved, options):
    scvi.settings.seed = 0
    model = train(SCANVI.from_scvi_model(fit(cells, model=options), "hidden", "given"))
    model = reload(model, cells.copy()) if saved else model
    assert held_out(cells, model) == held_out(cells, model, declare(cells, validation(model))) == set()
    assert "began as an scVI model" in remark(cells, model)
    assert "need not fall" in ve.tl.gates(cells, model, preset="smoke").notes["training.loss_fall"]


@saved_or_not
def test_scanvi_from_scvi_with_one_split_for_both(cells, fit, train, reload, saved):
    test = (cells.obs["given"] == "hidden").to_numpy()
    model = train(SCANVI.from_scvi_model(fit(cells, held_out=test), "hidden", "given"), held_out=test)
    model = reload(model, cells.copy()) if saved else model
    key = declare(cells, cells.obs_names[test])
    assert held_out(cells, model, key, trust_split=True) == set(cells.obs_names[test])
    assert ve.tl.probe(cells, model, label_key="cell_type", split_key=key).params["n_scored"] == test.sum()


@saved_or_not
@pytest.mark.parametrize("options", [{}, NO_BATCH_NORM], ids=["batch norm", "layer norm"])
def test_query_holds_out_no_cell_of_the_reference(cells, fit, train, reload, saved, options):
    new = (cells.obs["batch"] == "batch_2").to_numpy()
    reference, query = fit(cells[~new].copy(), model=options, epochs=10), cells[new].copy()
    model = train(SCVI.load_query_data(query, reference, accelerator="cpu"), epochs=3, train_size=0.7)
    model = reload(model, query) if saved else model
    assert held_out(cells, model) == validation(model)
    setup = resolve(cells, model)
    expected = model.get_latent_representation(cells.copy())[setup.cells]
    np.testing.assert_allclose(setup.embedding.values, expected, atol=1e-5)
    kl = ve.tl.intrinsic(cells, model).scores["kl"]
    mean, variance = model.get_latent_representation(indices=model.validation_indices, return_dist=True)
    assert kl == pytest.approx((mean**2 + variance - np.log(variance) - 1).sum(axis=1).mean() / 2, rel=1e-4)


def test_query_that_contains_the_reference(cells, fit, train):
    new = (cells.obs["batch"] == "batch_2").to_numpy()
    model = train(SCVI.load_query_data(cells, fit(cells[~new].copy(), epochs=5), accelerator="cpu"), epochs=3)
    assert held_out(cells, model) == validation(model) & set(cells.obs_names[new])


def test_query_marked_as_trained_has_only_the_references_positions(cells, fit):
    model = SCVI.load_query_data(cells[ORDER].copy(), fit(cells), accelerator="cpu")
    model.is_trained = True
    assert held_out(cells, model) == set()


def test_scanvi_query_may_have_seen_the_references_labels(cells, fit, train):
    new = (cells.obs["batch"] == "batch_2").to_numpy()
    cells.obs["given"] = np.where(new, "hidden", cells.obs["cell_type"].astype(str))
    reference = fit(cells[~new].copy(), SCANVI, SOME_LABELS)
    model = train(SCANVI.load_query_data(cells[new].copy(), reference, accelerator="cpu"))
    assert revealed(cells, model, "cell_type") == set(cells.obs_names[~new])


@saved_or_not
def test_registered_category_without_training_cells_is_not_scored(cells, fit, reload, saved):
    absent = (cells.obs["batch"] == "batch_0").to_numpy()
    own = cells[~absent].copy()
    own.obs["batch"] = pd.Categorical(own.obs["batch"], cells.obs["batch"].cat.categories)
    model = reload(fit(own), own) if saved else fit(own)
    assert held_out(cells, model) == validation(model)
    assert "No training cell had 'batch_0'" in remark(cells, model)
    assert "trained before" not in remark(cells, model)


def test_copies_of_training_cells_are_not_new(cells, fit):
    model = fit(cells)
    twice = anndata.concat([cells, cells], index_unique="-")
    assert held_out(twice, model) == {f"{name}-{i}" for name in validation(model) for i in "01"}


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 77},
        {"batch_size": 16, "max_steps": 29},
        {"limit_train_batches": 1},
        {"plan_kwargs": {"on_step": True}},
    ],
    ids=str,
)
def test_an_unusual_saved_run_is_one_run(cells, fit, reload, options):
    model = reload(fit(cells, epochs=3, **options), cells)
    assert held_out(cells, model) == validation(model)
    assert {"reconstruction", "kl"} <= set(resolve(cells, model).model.training.history)


def test_the_loss_of_an_old_save_is_not_the_warm_up_weighted_one(cells, fit, reload):
    model = reload(fit(cells, epochs=3), cells)
    model.history_["train_loss_epoch"] = model.history_.pop("train_loss")
    model.history_["train_loss_step"] = model.history_["train_loss_epoch"]
    history = resolve(cells, model).model.training.history
    np.testing.assert_allclose(history["loss"], history["reconstruction"] + history["kl"])


@pytest.mark.parametrize(
    ("first", "second", "epochs"), [(True, True, 1), (True, True, 3), (True, False, 2), (False, True, 2)]
)
def test_second_run_under_another_logger(cells, fit, train, tmp_path, first, second, epochs):
    def options(elsewhere):
        return {"logger": CSVLogger(tmp_path)} if elsewhere else {}

    model = fit(cells, **options(first))
    assert held_out(cells, model) == validation(model)
    assert held_out(cells, train(model, epochs, **options(second))) == set()


def test_batch_filtered_out_after_training_makes_no_query(cells, fit):
    model, kept = fit(cells, epochs=10, plan_kwargs={"lr": 0.02}), (cells.obs["batch"] != "batch_2").to_numpy()
    expected = validation(model) & set(cells.obs_names[kept])
    cells._inplace_subset_obs(kept)
    assert held_out(cells, model) == expected != set()


def test_scanvis_label_weights_are_not_taken_for_those_of_an_absent_batch(cells, fit, reload):
    own = cells[cells.obs["batch"] != "batch_2"].copy()
    own.obs["batch"] = pd.Categorical(own.obs["batch"], cells.obs["batch"].cat.categories)
    model = reload(fit(own, SCANVI, SOME_LABELS, epochs=10, plan_kwargs={"lr": 0.02}), own)
    assert model.module.n_labels == model.module.n_batch
    assert held_out(own, model) == validation(model)
