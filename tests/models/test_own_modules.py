"""A user's module gets every check if the adapter reproduces its loss, and never a likelihood that is not its own."""

import dataclasses
from typing import TYPE_CHECKING

import anndata
import numpy as np
import pandas as pd
import pytest
import scvi
import torch
from scipy.stats import sem
from scvi.data import AnnDataManager, fields
from scvi.model import SCVI
from scvi.model.base import BaseModelClass, UnsupervisedTrainingMixin
from scvi.module import VAE
from scvi.module.base import BaseModuleClass, LossOutput
from torch import distributions as D

import vae_eval as ve
from vae_eval.evaluate.setup.arguments import resolve
from vae_eval.models import passes
from vae_eval.models.resolve import adapter_for

if TYPE_CHECKING:
    from collections.abc import Mapping

TYPES = {"labels_key": "cell_type"}
NEED_LIKELIHOOD = ["nll_train", "nll_test", "kl", "elbo", "iwae", "frechet", "recall"]


def model_of(module):
    return type(f"{module.__name__}Model", (SCVI,), {"_module_cls": module})


class Same(VAE):
    pass


class Annotated(VAE):
    def _get_inference_input(self, tensors: Mapping, full_forward_pass: bool = False) -> Mapping:
        return super()._get_inference_input(tensors, full_forward_pass)


class ExtraTerm(VAE):
    def loss(self, tensors, inferred, generated, kl_weight=1.0):
        loss = super().loss(tensors, inferred, generated, 4 * kl_weight)
        return dataclasses.replace(loss, loss=loss.loss + (inferred["z"] - tensors["labels"]).square().mean())


class WidePrior(VAE):
    def generative(self, z, *args, **kwargs):
        return super().generative(z, *args, **kwargs) | {"pz": D.Normal(torch.tensor(0.5), 3.0)}


class MixturePrior(VAE):
    """A prior by cell type, whose KL is estimated from draws."""

    def generative(self, z, *args, y, **kwargs):
        centres = (y[..., None] * torch.tensor([[-1.0], [2.0]])).expand(-1, -1, z.shape[1])
        prior = D.MixtureSameFamily(D.Categorical(torch.ones(len(z), 2)), D.Independent(D.Normal(centres, 1.0), 1))
        return super().generative(z, *args, y=y, **kwargs) | {"pz": prior}

    def loss(self, tensors, inferred, generated, kl_weight=1.0):
        z = inferred["qz"].rsample((5,))
        kl = (inferred["qz"].log_prob(z).sum(-1) - generated["pz"].log_prob(z)).mean(0)
        nll = -generated["px"].log_prob(tensors["X"]).sum(-1)
        return LossOutput(loss=(nll + kl_weight * kl).mean(), reconstruction_loss=nll, kl_local=kl)


class OwnDecoder(VAE):
    def generative(self, *args, **kwargs):
        outputs = super().generative(*args, **kwargs)
        return outputs | {"px": D.Poisson(0.8 * outputs["px"].mu + 0.3)}


class OwnEncoder(VAE):
    def inference(self, x, *args, **kwargs):
        return super().inference(x.sqrt(), *args, **kwargs) | {"library": (x.sum(1, keepdim=True) + 50).log()}


class Softplus(VAE):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.decoder.px_scale_decoder[1] = torch.nn.Softplus()


class OwnPoisson(D.Poisson):
    pass


class OwnDistribution(VAE):
    family = OwnPoisson

    def generative(self, *args, **kwargs):
        outputs = super().generative(*args, **kwargs)
        return outputs | {"px": self.family(outputs["px"].mu)}


class WithoutConstant(D.Poisson):
    def log_prob(self, value):
        return super().log_prob(value) + (value + 1).lgamma()


class Unnormalised(OwnDistribution):
    family = WithoutConstant


class PriorInTheLoss(VAE):
    def loss(self, tensors, inferred, generated, kl_weight=1.0):
        return super().loss(tensors, inferred, generated | {"pz": D.Normal(0.0, 2.0)}, kl_weight)


class OtherTarget(VAE):
    def loss(self, tensors, inferred, generated, kl_weight=1.0):
        return super().loss(tensors | {"X": tensors["X"].clamp(max=10)}, inferred, generated, kl_weight)


class OneBatchUnscored(VAE):
    def loss(self, tensors, inferred, generated, kl_weight=1.0):
        loss = super().loss(tensors, inferred, generated, kl_weight)
        nll = loss.dict_sum(loss.reconstruction_loss) * (tensors["batch"].ravel() != 2)
        return dataclasses.replace(loss, reconstruction_loss=nll)


class Squashed(VAE):
    def inference(self, *args, **kwargs):
        outputs = super().inference(*args, **kwargs)
        return outputs | {"z": outputs["z"].tanh()}


class Skip(VAE):
    """Its decoder sees the counts that it is scored on."""

    def _get_generative_input(self, tensors, inferred):
        return super()._get_generative_input(tensors, inferred) | {"x": tensors["X"]}

    def generative(self, x, **kwargs):
        outputs = super().generative(**kwargs)
        return outputs | {"px": D.Poisson((outputs["px"].mu + x) / 2)}


class Remembers(Skip):
    def inference(self, x, **kwargs):
        self.last = x
        return super().inference(x, **kwargs)

    def generative(self, x, **kwargs):
        return super().generative(self.last, **kwargs)


class SecondLatent(VAE):
    def inference(self, x, **kwargs):
        return super().inference(x, **kwargs) | {"s": x[:, :1].log1p()}

    def _get_generative_input(self, tensors, inferred):
        return super()._get_generative_input(tensors, inferred | {"z": inferred["z"] + inferred["s"]})


class MixesCells(VAE):
    def inference(self, x, **kwargs):
        return super().inference(x / x.max(), **kwargs)


class FromScratch(BaseModuleClass):
    """Written with tensors in place of distributions, and a covariate of its own."""

    def __init__(self, n_genes):
        super().__init__()
        self.encoder, self.decoder = torch.nn.Linear(n_genes, 8), torch.nn.Linear(5, n_genes)
        self.log_theta = torch.nn.Parameter(torch.zeros(n_genes))

    def _get_inference_input(self, tensors):
        return {"x": tensors["X"]}

    def inference(self, x):
        mean, log_variance = self.encoder(x.log1p() / 4).chunk(2, dim=1)
        z = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        return {"qz_m": mean, "qz_v": log_variance.exp(), "z": z}

    def _get_generative_input(self, tensors, inferred):
        return {"z": torch.cat([inferred["z"], tensors["age"]], dim=1), "library": tensors["X"].sum(1, keepdim=True)}

    def generative(self, z, library):
        return {"px_rate": self.decoder(z).softmax(dim=1) * library, "theta": self.log_theta.exp()}

    def loss(self, tensors, inferred, generated, kl_weight=1.0):
        logits = (generated["px_rate"] + 1e-4).log() - (generated["theta"] + 1e-4).log()
        nll = -D.NegativeBinomial(generated["theta"], logits=logits).log_prob(tensors["X"]).sum(dim=1)
        kl = D.kl_divergence(D.Normal(inferred["qz_m"], inferred["qz_v"].sqrt()), D.Normal(0, 1)).sum(dim=1)
        return LossOutput(loss=(nll + kl).mean(), reconstruction_loss=nll, kl_local=kl, kl_global=0.0)


class ScratchModel(UnsupervisedTrainingMixin, BaseModelClass):
    """It has no get_latent_representation."""

    def __init__(self, adata, **_):
        super().__init__(adata)
        self.module = FromScratch(adata.n_vars)

    @classmethod
    def setup_anndata(cls, adata, batch_key=None, **kwargs):
        arguments = cls._get_setup_method_args(**locals())
        manager = AnnDataManager([fields.LayerField("X", None), fields.NumericalObsField("age", "age")], arguments)
        manager.register_fields(adata, **kwargs)
        cls.register_manager(manager)


SOUND = {
    "same": (model_of(Same), {"categorical_covariate_keys": ["donor"], **TYPES}, {}),
    "latent library": (model_of(Annotated), {}, {"use_observed_lib_size": False}),
    "extra term": (model_of(ExtraTerm), TYPES, {}),
    "wide prior": (model_of(WidePrior), {}, {"use_observed_lib_size": False}),
    "mixture prior": (model_of(MixturePrior), TYPES, {}),
    "own decoder": (model_of(OwnDecoder), {"size_factor_key": "size"}, {"latent_distribution": "ln"}),
    "own encoder": (model_of(OwnEncoder), {}, {}),
    "own last layer": (model_of(Softplus), {}, {}),
    "own distribution": (model_of(OwnDistribution), {}, {}),
    "from scratch": (ScratchModel, {}, {}),
}


@pytest.mark.parametrize("name", SOUND)
def test_sound_module_gets_gate_1_and_molecules(name, cells, fit):
    model = fit(cells, *SOUND[name], epochs=1, train_size=0.5)
    shuffled = cells[:, ::-1].copy()
    verdict = ve.tl.gates(shuffled, model, preset="smoke", stop_early=False)
    assert verdict.parts["intrinsic"].scores[NEED_LIKELIHOOD].notna().all(), verdict.parts["intrinsic"].notes
    assert np.isfinite(ve.tl.molecules(shuffled, model).scores["decoder_gain"])

    inputs, tensors = resolve(shuffled, model).inputs, next(iter(model._make_data_loader(cells, batch_size=200)))
    assert ("cell_type" in inputs.covariates) == (name == "mixture prior")
    ours = [passes.cell_scores(inputs, np.arange(200), 2, np.random.default_rng(seed)) for seed in range(10)]
    with torch.no_grad():
        theirs = [model.module(tensors)[-1] for _ in range(10)]
    for found, expected in [
        ([each.nll["X"].mean() for each in ours], [each.reconstruction_loss_sum / 200 for each in theirs]),
        ([each.kl.mean() for each in ours], [each.kl_local_sum / 200 for each in theirs]),
    ]:
        error = np.hypot(sem(found), sem(expected))
        assert np.mean(found) == pytest.approx(np.mean(expected), abs=5 * error, rel=1e-4)


@pytest.mark.parametrize(
    ("module", "reason"),
    [
        (PriorInTheLoss, "its KL is not"),
        (OtherTarget, "its reconstruction loss is not"),
        (OneBatchUnscored, "its reconstruction loss is not"),
        (Skip, "its reconstruction loss is not"),
        (Remembers, "its reconstruction loss is not"),
        (Squashed, "its z is not a draw"),
        (SecondLatent, "KeyError: 's'"),
        (Unnormalised, "not a normalised density"),
        (MixesCells, "depends on more than a cell's own"),
    ],
)
def test_module_that_is_not_reproduced_gets_its_latent_and_the_reason(module, reason, cells, fit):
    model = fit(cells, model_of(module), epochs=1)
    verdict = ve.tl.gates(cells, model, label_key="cell_type", preset="smoke", stop_early=False)
    assert verdict.parts["intrinsic"].scores[NEED_LIKELIHOOD].isna().all()
    assert verdict.checks["reason"].str.contains(reason, regex=False).any(), verdict.parts["intrinsic"].notes
    assert verdict.status != "pass" and np.isfinite(verdict.scores["probe.macro_f1"])
    with pytest.raises(ValueError, match="could not be verified"):
        adapter_for(model, cells).decode({}, None)


def test_an_unchanged_subclass_gets_the_numbers_of_scvi(cells, fit):
    model = fit(cells, setup=TYPES)
    expected = ve.tl.intrinsic(cells, model).scores
    model.module.__class__ = Same
    pd.testing.assert_series_equal(ve.tl.intrinsic(cells, model).scores, expected)
    del cells.obs["cell_type"]
    assert ve.tl.intrinsic(cells, model).scores["iwae"] == pytest.approx(expected["iwae"], rel=1e-6)


def test_a_diverged_module_fails(cells, fit):
    model = fit(cells, model_of(OwnEncoder), epochs=1)
    model.module.px_r.data[:] = np.nan
    assert ve.tl.gates(cells, model, preset="smoke").status == "fail"


def test_log_values_and_untrained_weights_are_refused(cells, fit):
    model, logged = fit(cells, model_of(OwnEncoder), epochs=1), cells.copy()
    logged.X = logged.X.log1p()
    with pytest.raises(ValueError, match="raw counts"):
        ve.tl.gates(logged, model)
    with pytest.raises(ValueError, match="untrained"):
        ve.tl.gates(cells, type(model)(cells))


def test_a_mask_of_unmeasured_values_is_not_ignored(cells, fit):
    cells.X = cells.X.log1p().toarray()
    cells.layers["_nan_mask"] = np.ones(cells.shape, np.float32)
    cells.layers["_nan_mask"][:2, 0] = 0
    with pytest.warns(UserWarning, match="nan_layer"):
        model = fit(cells, scvi.external.CYTOVI, epochs=1)
    assert "one matrix" in ve.tl.intrinsic(cells, model).notes["nll_test"]


@pytest.mark.parametrize("kind", ["latent_posterior_parameters", "latent_posterior_parameters_with_counts"])
def test_a_minified_model_gets_every_check_on_counts(kind, cells, fit):
    model = fit(cells.copy(), model_of(WidePrior), epochs=1)
    expected, obsm = ve.tl.intrinsic(cells, model).scores, model.adata.obsm
    obsm["X_latent_qzm"], obsm["X_latent_qzv"] = model.get_latent_representation(return_dist=True)
    model.minify_adata(kind)
    assert ve.tl.intrinsic(cells, model).scores["iwae"] == pytest.approx(expected["iwae"], rel=1e-6)
    assert model.module.minified_data_type == kind
    assert np.isfinite(ve.tl.intrinsic(model.adata, model).scores["iwae"]) == kind.endswith("counts")


def test_backed_and_reloaded(cells, fit, reload, tmp_path):
    model = fit(cells, model_of(OwnEncoder), epochs=1)
    expected = ve.tl.intrinsic(cells, model).scores
    cells.write_h5ad(tmp_path / "cells.h5ad")
    backed = anndata.read_h5ad(tmp_path / "cells.h5ad", backed="r")
    pd.testing.assert_series_equal(ve.tl.intrinsic(backed, model).scores, expected)
    without_data = reload(model, None)
    assert not adapter_for(without_data, cells).limits and without_data.adata is None
