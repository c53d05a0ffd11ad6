"""Model families are independent of each other, and a new one needs only public names."""

import importlib
import sys

import numpy as np
import pytest
import scvi
import torch
from torch.distributions import Normal, Poisson

import vae_eval as ve

PACKAGE = "vae_eval.models.scvi_tools"


@pytest.mark.parametrize(("family", "file"), [("SCVI", "rna"), ("PEAKVI", "peakvi"), ("TOTALVI", "multimodal.totalvi")])
def test_a_family_works_when_no_other_can_be_imported(cells, fit, monkeypatch, family, file):
    cells.obsm["proteins"] = np.random.default_rng(0).poisson(20, (cells.n_obs, 5))
    setup = {"protein_expression_obsm_key": "proteins"} if family == "TOTALVI" else {}
    options = {"empirical_protein_background_prior": False} if family == "TOTALVI" else {}
    model = fit(cells, getattr(scvi.model, family), setup, options, epochs=1)
    for name in ("families", file):
        importlib.import_module(f"{PACKAGE}.{name}")
        monkeypatch.delitem(sys.modules, f"{PACKAGE}.{name}")
    for other in {"rna", "scanvi", "peakvi", "multimodal.multivi", "multimodal.totalvi"} - {file}:
        monkeypatch.setitem(sys.modules, f"{PACKAGE}.{other}", None)
    monkeypatch.setitem(sys.modules, "scvi.module._multivae", None)
    assert np.isfinite(ve.tl.intrinsic(cells, model, n_importance_samples=2).scores["nll_train"])


def test_an_adapter_written_from_public_names_gets_its_exact_likelihood(cells):
    counts = torch.tensor(cells.X.toarray())
    shares = counts.sum(dim=0).add(1) / counts.sum(dim=0).add(1).sum()

    class MeanProfile(ve.models.Adapter):
        name = "MeanProfile"
        modalities = (ve.models.Modality("X", cells.var_names, "counts"),)
        covariates = (ve.models.Covariate("batch", cells.obs["batch"].cat.categories),)
        training = ve.models.Training(cells.obs_names[:100])

        def encode(self, batch: ve.models.Batch):
            return {"z": Normal(batch.values["X"][:, :2].log1p(), 1.0)}

        def decode(self, latents, batch):
            return {"X": ve.models.likelihood_of(Poisson(batch.library["X"] * shares))}

    held_out = counts[100:]
    expected = -Poisson(held_out.sum(dim=1, keepdim=True) * shares).log_prob(held_out).sum(dim=1).mean()
    assert ve.tl.intrinsic(cells, MeanProfile()).scores["nll_test"] == pytest.approx(expected.item(), rel=1e-4)
