"""Places where scvi-tools' own methods give a wrong or surprising answer without a warning."""

import numpy as np
import pandas as pd
import pytest
import torch
from scvi.model import PEAKVI, SCANVI, SCVI

import vae_eval as ve
from vae_eval.evaluate.setup.arguments import resolve
from vae_eval.models import passes


def scores(adata, model, **options):
    return ve.tl.intrinsic(adata, model, **options).scores


def history(adata, model):
    return resolve(adata, model).model.training.history


def test_train_mode_changes_neither_scores_nor_batch_norm(cells, fit):
    model = fit(cells)
    expected, statistics = scores(cells, model), [buffer.clone() for buffer in model.module.buffers()]
    model.module.train()
    pd.testing.assert_series_equal(scores(cells, model), expected)
    assert all(map(torch.equal, model.module.buffers(), statistics, strict=True))
    assert model.module.training


def test_cached_codes_are_ignored(cells, fit):
    model = fit(cells, setup={"categorical_covariate_keys": ["donor"]})
    expected = scores(cells, model)
    SCVI.setup_anndata(cells, batch_key="donor", categorical_covariate_keys=["cell_type"])
    cells.obs["batch"] = cells.obs["batch"].cat.reorder_categories(["batch_2", "batch_0", "batch_1"])
    pd.testing.assert_series_equal(scores(cells, model), expected)
    cells.obs["batch"] = "batch_1"
    assert scores(cells, model)["nll_train"] != expected["nll_train"]


def test_genes_go_by_name(cells, fit):
    model = fit(cells)
    pd.testing.assert_series_equal(scores(cells[:, ::-1], model), scores(cells, model))
    renamed = cells.copy()
    renamed.var_names = [f"other_{i}" for i in range(cells.n_vars)]
    with pytest.raises(ValueError, match="missing"):
        scores(renamed, model)


def test_registered_sources_are_required(cells, fit):
    cells.layers["counts"] = cells.X.copy()
    model = fit(cells, setup={"layer": "counts"})
    strange, bare, logged = cells.copy(), cells.copy(), cells.copy()
    strange.obs["batch"] = "elsewhere"
    del bare.layers["counts"]
    logged.layers["counts"] = logged.X.log1p()
    for adata, error, text in [
        (strange, ValueError, "elsewhere"),
        (bare, KeyError, "counts"),
        (logged, ValueError, "raw counts"),
    ]:
        with pytest.raises(error, match=text):
            scores(adata, model)


def test_scanvi_needs_no_labels_to_encode(cells, fit):
    model = fit(cells, SCANVI, {"labels_key": "given", "unlabeled_category": "hidden"})
    bare = cells.copy()
    del bare.obs["given"]
    assert scores(bare, model)["iwae"] == scores(cells, model)["iwae"]


def test_cell_without_counts_is_left_out(cells, fit):
    model, emptied = fit(cells), cells.copy()
    emptied.X = emptied.X.toarray()
    emptied.X[model.validation_indices[0]] = 0
    result = ve.tl.intrinsic(emptied, model)
    assert result.scores["n_test"] == 19 and np.isfinite(result.scores["iwae"])


@pytest.mark.parametrize(("family", "options"), [(SCVI, {}), (SCVI, {"gene_likelihood": "normal"}), (PEAKVI, {})])
def test_drawn_cells_average_to_the_mean(cells, fit, family, options):
    inputs, draws = resolve(cells, fit(cells, family, model=options)).inputs, []
    rng = np.random.default_rng(0)

    def keep(draw):
        for features in (slice(None), np.arange(draw.real.shape[1])[::-2].copy()):
            draws.append([draw.likelihood.sample(rng, features).sum(), draw.likelihood.mean[:, features].sum()])

    passes.generate(inputs, *inputs.matrices, np.tile(np.arange(200), 10), rng, keep, from_prior=True)
    drawn, expected = np.reshape(draws, (-1, 2, 2)).sum(axis=0).T
    assert drawn == pytest.approx(expected, rel=0.03)


def test_every_cell_weighs_the_same(cells, fit):
    """In a mean over minibatches, the last cell of 129 would count for half."""
    model = fit(cells, model={"gene_likelihood": "nb"}, held_out=np.arange(200) < 129)
    each = model.get_marginal_ll(indices=np.arange(129), n_mc_samples=100, n_mc_samples_per_pass=100, return_mean=False)
    assert scores(cells, model)["iwae"] == pytest.approx(float(each.mean()), abs=0.3)


def test_history_is_the_loss_at_full_kl_weight(cells, fit):
    model = fit(cells, epochs=10, check_val_every_n_epoch=2)
    found = history(cells, model)
    assert (found.dtypes == "float64").all()
    np.testing.assert_allclose(found["loss"], model.history["elbo_train"].astype(float).iloc[:, 0], rtol=1e-5)
    assert list(found["validation_loss"].dropna().index) == [1, 3, 5, 7, 9]
    assert found["kl_weight"].dropna().to_dict() == pytest.approx({4: 4 / 400, 9: 9 / 400})


def test_missing_validation_curve_is_skipped_with_the_remedy(cells, fit):
    checks = ve.tl.gates(cells, fit(cells), preset="smoke").checks.set_index("check")
    assert checks.loc["validation_tracks", "status"] == "skipped"
    assert "check_val_every_n_epoch" in checks.loc["validation_tracks", "reason"]


def test_second_run_drops_curves_whose_epochs_are_wrong(cells, fit, train):
    found = history(cells, train(fit(cells, epochs=10, check_val_every_n_epoch=2), 10, check_val_every_n_epoch=2))
    assert list(found.index) == list(range(20))
    assert set(found) == {"reconstruction", "kl", "loss"}


def test_scanvi_history_keeps_only_the_sum_of_its_terms(cells, fit):
    model = fit(cells, SCANVI, {"labels_key": "given", "unlabeled_category": "hidden"}, check_val_every_n_epoch=1)
    assert set(history(cells, model)) == {"loss", "validation_loss", "kl_weight"}


def test_peakvi_hardly_weighs_its_kl_so_its_loss_leaves_that_out(cells, fit):
    model = fit(cells, PEAKVI, n_epochs_kl_warmup=None)
    found, logged = history(cells, model), {name: float(curve.iloc[-1, 0]) for name, curve in model.history.items()}
    per_cell = logged["validation_loss"] / len(model.validation_indices) ** 2
    assert per_cell == pytest.approx(
        logged["reconstruction_loss_validation"] + logged["kl_local_validation"] / 20, rel=1e-4
    )
    assert found["validation_loss"].iloc[-1] == logged["reconstruction_loss_validation"]
