"""Hand-written models, histories and data as users bring them."""

import numpy as np
import pytest
import torch
from torch.distributions import AffineTransform, Distribution, Normal, TransformedDistribution

import vae_eval as ve


def null(adata, model):
    return ve.tl.intrinsic(adata, model, n_importance_samples=1).scores["nll_null"]


@pytest.mark.parametrize("n_levels", [60, 600])
def test_a_covariate_of_many_levels_does_not_weaken_the_null(adata, trained, n_levels):
    adata.obs["day"] = np.arange(adata.n_obs) % n_levels
    assert null(adata, trained.wrap(covariates=["day"])) == pytest.approx(null(adata, trained.wrap()))


def test_the_null_finds_the_batch_among_the_covariates(adata, trained):
    adata.obs["sex"] = np.arange(adata.n_obs) % 2
    by_type = null(adata, trained.wrap(covariates=["cell_type"]))
    assert by_type < null(adata, trained.wrap()) - 5
    assert null(adata, trained.wrap(covariates=["sex", "cell_type"])) == pytest.approx(by_type)


def test_an_unknown_split_is_not_blamed_on_absent_cells(adata, trained):
    del adata.obs["split"]
    assert "not known" in ve.tl.intrinsic(adata, trained.wrap(train_cells=None)).notes["nll_train"]


def test_listing_the_training_cells_vouches_for_the_others(adata, model):
    assert ve.tl.intrinsic(adata, model, n_importance_samples=1).params["held_out"] == "vouched"


@pytest.mark.parametrize(
    "history",
    [
        [3.0, 2.0],
        np.array([3, 2]),
        [{"epoch": 0, "loss": torch.tensor(3.0), "phase": "warm"}, {"epoch": 1, "loss": torch.tensor(2.0)}],
        {"loss": torch.tensor([3.0, 2.0], requires_grad=True), "val_loss": [None, 2]},
    ],
)
def test_a_history_may_take_any_common_form(trained, history):
    assert trained.wrap(history=history).training.history["loss"].tolist() == [3, 2]


def test_a_history_that_ends_in_nan_has_not_levelled_off(adata, trained):
    model = trained.wrap(history={"loss": [300, 250, 240, 239, 239, 239] + [np.nan] * 20})
    check = ve.tl.gates(adata, model, preset="smoke").checks.set_index("check").loc["loss_settled"]
    assert check["status"] == "skipped"
    assert "diverged" in check["reason"]


def test_an_incomplete_distribution_is_named(adata, trained):
    def flow(x, covariates):
        return TransformedDistribution(trained.net.encode(x, covariates), [AffineTransform(0.0, 1.0)])

    def bare(z, *_):
        return Distribution(torch.Size([len(z), adata.n_vars]), validate_args=False)

    for model in (trained.wrap(encode=flow), trained.wrap(decode=bare)):
        with pytest.raises(TypeError, match="lacks a `mean`"):
            ve.tl.intrinsic(adata, model)


def test_numbered_cell_types_are_pointed_out(adata, model):
    adata.obs["cell_type"] = adata.obs["cell_type"].cat.codes
    assert "label_key='cell_type'" in ve.tl.gates(adata, model, preset="smoke").notes["label_key"]
    with pytest.raises(ValueError, match="label_key='cell_type'"):
        ve.tl.probe(adata, model)


def test_labels_that_the_encoder_is_told_earn_no_pass(adata, trained):
    def told(x, covariates):
        q = trained.net.encode(x, covariates)
        return Normal(q.mean + 0.1 * torch.eye(6)[covariates["cell_type"]], q.stddev)

    assert ve.tl.gates(adata, trained.wrap(covariates=["cell_type"])).status == "pass"
    verdict = ve.tl.gates(adata, trained.wrap(encode=told, covariates=["cell_type"]))
    assert verdict.status == "inconclusive"
    assert "given these labels" in verdict.summary
