"""Opening saved models of the less usual classes."""

import numpy as np
import pyro
import pytest
import scvi
import torch

import vae_eval as ve
from vae_eval.evaluate.setup.arguments import resolve


def test_a_classifier_is_refused_for_what_it_is(cells, fit, train, tmp_path):
    train(scvi.external.SOLO.from_scvi_model(fit(cells, setup={"batch_key": None}, epochs=1)), 1).save(tmp_path / "m")
    with pytest.raises(TypeError, match="SOLO model, which has no latent"):
        ve.models.load(tmp_path / "m", cells)


@pytest.mark.parametrize(("family", "rounding"), [(scvi.model.AmortizedLDA, 0.06), (scvi.external.Decipher, 1e-5)])
def test_pyros_parameters_are_left_alone(family, rounding, cells, train, tmp_path):
    family.setup_anndata(cells)
    model = train(family(cells), 1)
    model.save(tmp_path / "m")
    with pyro.get_param_store().scope():
        mine = pyro.param("mine", torch.ones(2))
        latent = resolve(cells, ve.models.load(tmp_path / "m", cells)).embedding.values
        assert list(pyro.get_param_store().keys()) == ["mine"] and pyro.param("mine") is mine
    setup = resolve(cells, model)
    np.testing.assert_allclose(latent, np.asarray(model.get_latent_representation())[setup.cells], atol=rounding)


def test_mrvi_opens_under_its_former_name(cells, train, tmp_path):
    scvi.external.MRVI.setup_anndata(cells, sample_key="donor")
    model = train(scvi.external.MRVI(cells), 1)
    model.registry_["model_name"] = "TorchMRVI"
    model.save(tmp_path / "m")
    with pytest.warns(UserWarning, match="PyTorch backend"):
        loaded = ve.models.load(tmp_path / "m", cells)
    np.testing.assert_allclose(loaded.get_latent_representation(), model.get_latent_representation(), atol=1e-5)
