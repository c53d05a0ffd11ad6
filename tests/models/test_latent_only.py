"""Unknown classes and minified data get the checks that are valid for them, and no others."""

import numpy as np
import pandas as pd
import pytest
import scvi
from scvi.model import AUTOZI, SCANVI, SCVI

import vae_eval as ve
from vae_eval.evaluate.setup.arguments import resolve

NEED_LIKELIHOOD = ["nll_train", "nll_test", "elbo", "iwae", "frechet", "recall"]


class OwnLatent(SCVI):
    _module_cls = type("OwnModule", (scvi.module.VAE,), {})

    def get_latent_representation(self, adata=None):
        return super().get_latent_representation(adata)[:, ::-1]


def assert_latent(adata, model, expected):
    setup = resolve(adata, model)
    np.testing.assert_allclose(setup.embedding.values, np.asarray(expected)[setup.cells], atol=1e-5)


@pytest.mark.parametrize(
    ("family", "setup", "options"),
    [
        (OwnLatent, {"categorical_covariate_keys": ["donor"]}, {}),
        (AUTOZI, {}, {}),
        (scvi.external.SysVI, {}, {}),
    ],
)
def test_unknown_class_is_judged_by_its_latent(cells, fit, family, setup, options):
    if family is scvi.external.SysVI:
        cells.X = cells.X.log1p()
    model = fit(cells, family, setup, **options)
    reversed_genes = cells[:, ::-1].copy()
    assert_latent(reversed_genes, model, model.get_latent_representation())
    verdict = ve.tl.gates(reversed_genes, model, label_key="cell_type", stop_early=False)
    intrinsic = verdict.parts["intrinsic"]
    assert intrinsic.scores[[*NEED_LIKELIHOOD, "kl", "kl_z"]].isna().all()
    assert family.__name__ in intrinsic.notes["nll_test"] and "prior" in intrinsic.notes["kl_z"]
    assert verdict.scores[["intrinsic.active_units", "probe.macro_f1", "training.loss_fall"]].notna().all()
    assert intrinsic.scores["n_test"] == len(model.validation_indices)
    assert verdict.status != "pass"


def test_shares_are_not_mistaken_for_a_collapsed_latent(cells, fit):
    model = fit(
        cells, OwnLatent, model={"latent_distribution": "ln", "n_latent": 10}, epochs=5, plan_kwargs={"lr": 0.01}
    )
    assert model.get_latent_representation().var(axis=0).max() < 0.01
    assert ve.tl.intrinsic(cells, model).scores["active_units"] > 0


def test_unknown_class_still_needs_counts(cells, fit):
    model, logged = fit(cells, OwnLatent), cells.copy()
    logged.X = logged.X.log1p()
    with pytest.raises(ValueError, match="raw counts"):
        ve.tl.gates(logged, model)


def test_unknown_class_without_its_data(cells, fit, reload):
    trained = fit(cells, OwnLatent)
    model = reload(trained, None)
    assert_latent(cells, model, trained.get_latent_representation())
    assert model.adata is None


@pytest.mark.parametrize(
    ("family", "setup"), [(SCVI, {}), (SCANVI, {"labels_key": "given", "unlabeled_category": "hidden"})]
)
@pytest.mark.parametrize("kind", ["latent_posterior_parameters", "latent_posterior_parameters_with_counts"])
def test_minified(cells, fit, family, setup, kind):
    model = fit(cells, family, setup)
    full, probed = ve.tl.intrinsic(cells, model).scores, ve.tl.probe(cells, model, label_key="cell_type").scores
    cells.obsm["X_latent_qzm"], cells.obsm["X_latent_qzv"] = model.get_latent_representation(return_dist=True)
    model.minify_adata(kind)
    pd.testing.assert_series_equal(ve.tl.intrinsic(cells, model).scores, full)

    verdict = ve.tl.gates(model.adata[::-1].copy(), model, label_key="cell_type", stop_early=False)
    found = verdict.parts["intrinsic"]
    assert found.scores["active_units"] == full["active_units"]
    assert found.scores["kl_z"] == pytest.approx(
        full["kl_z"], rel=1e-4 if family is SCVI else 0.2
    )  # scANVI's is sampled
    assert verdict.scores["probe.macro_f1"] == pytest.approx(probed["macro_f1"])
    if kind.endswith("counts"):
        assert found.scores["iwae"] == pytest.approx(full["iwae"])
    else:
        assert found.scores[NEED_LIKELIHOOD].isna().all() and "minified" in found.notes["nll_test"]
        assert np.isnan(verdict.scores["probe.pca_macro_f1"]) and verdict.status != "pass"
