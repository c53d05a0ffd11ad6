"""`wrap` with several modalities, and `check`, on a linear Gaussian model whose exact posterior is known."""

import anndata as ad
import mudata
import numpy as np
import pandas as pd
import pytest
import torch
from torch import distributions as D

import vae_eval as ve
from vae_eval.evaluate.setup.arguments import resolve
from vae_eval.models import passes
from vae_eval.protocol import alignment as protocol
from vae_eval.protocol.judge import Judge

N, DIMS, NOISE = 1000, 3, 0.5
LOADINGS = {
    name: 2 * torch.linalg.qr(torch.randn(n, DIMS, generator=torch.Generator().manual_seed(n)))[0].T
    for name, n in (("a", 8), ("b", 12))
}
PRECISION = 4 / NOISE**2


def encoder(name):
    """The exact posterior given one modality."""
    return lambda x, _: D.Normal(x @ LOADINGS[name].T / NOISE**2 / (1 + PRECISION), (1 + PRECISION) ** -0.5)


def decoder(name):
    return lambda z, _, library: D.Normal(z @ LOADINGS[name], NOISE)


def exact_fusion(posteriors, present):
    precision = 1 + PRECISION * sum(mask[:, None] for mask in present.values())
    evidence = sum(present[name][:, None] * q.mean / q.variance for name, q in posteriors.items())
    return D.Normal(evidence / precision, precision**-0.5)


@pytest.fixture
def mdata():
    rng = np.random.default_rng(0)
    z = rng.normal(size=(N, DIMS))
    mods = {}
    for name, loadings in LOADINGS.items():
        x = (z @ loadings.numpy() + rng.normal(0, NOISE, (N, loadings.shape[1]))).astype(np.float32)
        mods[name] = ad.AnnData(pd.DataFrame(x).rename(index="cell{}".format, columns=f"{name}{{}}".format))
    return mudata.MuData({"a": mods["a"], "b": mods["b"][50:].copy()})


def wrap(mdata, **changes):
    arguments = {
        "encode": {name: encoder(name) for name in "ab"},
        "decode": {name: decoder(name) for name in "ab"},
        "var_names": {name: mdata[name].var_names for name in "ab"},
        "train_cells": mdata.obs_names[:600],
    }
    return ve.models.wrap(**arguments | changes)


@pytest.mark.parametrize(("fuse", "tolerance"), [(exact_fusion, 1e-3), (None, 0.1)])
def test_the_bound_reaches_the_exact_likelihood_also_for_cells_that_lack_a_modality(mdata, fuse, tolerance):
    inputs = resolve(mdata, wrap(mdata, fuse=fuse)).inputs
    found = passes.cell_scores(inputs, np.arange(100), 200, np.random.default_rng(0)).iwae
    for rows, names in ((np.arange(50), "a"), (np.arange(50, 100), "ab")):
        loadings = torch.cat([LOADINGS[name] for name in names], dim=1)
        covariance = loadings.T @ loadings + NOISE**2 * torch.eye(loadings.shape[1])
        x = torch.from_numpy(np.hstack([inputs.read(name, rows) for name in names]))
        exact = D.MultivariateNormal(torch.zeros(len(covariance)), covariance).log_prob(x)
        np.testing.assert_allclose(found[rows], exact, atol=tolerance)


def test_alignment_and_prediction_of_a_wrapped_model(mdata):
    result = ve.tl.align(mdata, wrap(mdata))
    x = {name: torch.from_numpy(mdata[name][mdata.obs_names[600:]].X.copy()) for name in "ab"}
    z = {name: encoder(name)(x[name], {}).mean for name in "ab"}
    assert result.scores["foscttm"] == pytest.approx(ve.metrics.foscttm(z["a"], z["b"]))
    assert (result.scores["n_pairs"], result.scores["n_unpaired"]) == (400, 50)
    error = (z["a"] @ LOADINGS["b"] - x["b"]).square().mean()
    assert result.per_prediction.loc[("a", "b"), "prediction_mse"] == pytest.approx(float(error), rel=1e-4)


def test_a_constant_prediction_does_not_pass(mdata):
    encode = {"a": encoder("a"), "b": lambda x, _: D.Normal(torch.zeros(len(x), DIMS), 1.0)}
    result = ve.tl.align(mdata, wrap(mdata, encode=encode))
    assert result.per_prediction.loc[("b", "a"), "prediction_skill"] > 0
    statuses = {check.subject: check.status for check in protocol.checks(Judge(), result)}
    assert statuses == {"": "fail", "a to b": "pass", "b to a": "inconclusive"}


def test_modalities_without_shared_names_are_refused_with_the_remedy(mdata):
    mdata["b"].obs_names = "other_" + mdata["b"].obs_names
    apart = mudata.MuData(dict(mdata.mod))
    with pytest.raises(ValueError, match=r"no shared cell names.*same name"):
        ve.tl.align(apart, wrap(apart))


def test_cells_that_were_trained_on_are_never_scored_as_held_out(mdata):
    mdata.obs["split"] = np.where(np.arange(N) < 300, "test", "train")
    result = ve.tl.align(mdata, wrap(mdata), split_key="split")
    assert np.isnan(result.scores["foscttm"]) and "300 'test' cells were trained on" in result.notes["leakage"]


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"decode": decoder("a")}, TypeError, "decode must be one too"),
        ({"encode": encoder("a")}, TypeError, "dictionaries"),
        ({"decode": {"a": decoder("a")}}, ValueError, "decode names 'a'"),
        ({"layer": {"c": "counts"}}, ValueError, "layer names"),
    ],
)
def test_arguments_must_name_the_same_modalities(mdata, changes, error, message):
    with pytest.raises(error, match=message):
        wrap(mdata, **changes)


def test_a_model_of_one_modality_has_nothing_to_align(mdata):
    with pytest.raises(ValueError, match="two or more"):
        ve.tl.align(mdata["a"], ve.models.wrap(encoder("a"), decoder("a"), var_names=mdata["a"].var_names))


class SquaredError(D.Normal):
    def log_prob(self, value):
        return -((value - self.loc) ** 2)


class WrongMean(D.Normal):
    mean = property(lambda self: self.loc + 1)


@pytest.mark.parametrize(
    ("argument", "function", "message"),
    [
        ("encode", lambda x, c: encoder("b")(x - x.mean(dim=0), c), r"encode\['b'\] gives a cell depends on the other"),
        ("encode", lambda x, c: encoder("b")(x + torch.randn_like(x), c), "another answer each time"),
        ("encode", lambda x, c: x[:, :DIMS], "must give a torch distribution"),
        ("encode", lambda x, c: D.Normal(x[:, :2], 1.0), "share one latent space"),
        ("decode", lambda z, c, l: SquaredError(z @ LOADINGS["b"], NOISE), "not a normalised density.*1.7"),
        ("decode", lambda z, c, l: WrongMean(z @ LOADINGS["b"], NOISE), "mean that decode.'b'. reports"),
        ("decode", lambda z, c, l: D.Normal(torch.zeros(len(z), 12), 1.0), "ignores z"),
        ("decode", decoder("a"), "rows × genes"),
        ("decode", lambda z, c, l: D.Poisson((z @ LOADINGS["b"]).exp()), "needs raw counts"),
        ("prior", D.Normal(torch.zeros(DIMS + 1), 1.0), "prior has shape .4,."),
        ("prior", D.Uniform(0.0, 1.0, validate_args=False), "no density"),
    ],
)
def test_check_says_what_is_wrong(mdata, argument, function, message):
    given = {"encode": {"a": encoder("a"), "b": function}, "decode": {"a": decoder("a"), "b": function}}
    with pytest.raises(ValueError, match=message):
        ve.models.check(wrap(mdata, **{argument: given.get(argument, function)}), mdata)


def scvi_family(name, *arguments, **options):
    return getattr(pytest.importorskip("scvi").distributions, name)(*arguments, **options)


@pytest.mark.parametrize(
    "family",
    [
        lambda rate: D.Poisson(rate),
        lambda rate: D.NegativeBinomial(0.5, logits=(rate / 0.5).log()),
        lambda rate: D.Independent(D.Bernoulli(rate / (1 + rate)), 1),
        lambda rate: D.Normal(rate, 0.01),
        lambda rate: D.Laplace(rate, 1.0),
        lambda rate: D.StudentT(3.0, rate),
        lambda rate: scvi_family("ZeroInflatedNegativeBinomial", mu=rate, theta=rate * 0 + 2, zi_logits=rate * 0),
        lambda rate: scvi_family("NegativeBinomialMixture", rate, 3 * rate, rate * 0 + 2, rate * 0),
    ],
)
def test_check_passes_sound_models_and_leaves_them_as_they_were(family):
    adata = ve.datasets.simulate_multimodal(60)["rna"][:, :40].copy()
    net = torch.nn.Sequential(torch.nn.Linear(40, DIMS), torch.nn.BatchNorm1d(DIMS), torch.nn.Dropout())
    head = torch.nn.Linear(DIMS, 40)
    mixture = D.MixtureSameFamily(D.Categorical(torch.ones(2)), D.Independent(D.Normal(torch.eye(2, DIMS), 1.0), 1))
    model = ve.models.wrap(
        lambda x, _: D.Normal(net(x.log1p()), 0.3),
        lambda z, _, library: family(library * head(z).softmax(dim=1)),
        var_names=adata.var_names,
        prior=mixture,
    )
    state = torch.get_rng_state()
    ve.models.check(model, adata)
    assert net[1].training and net[1].num_batches_tracked == 0 and torch.equal(state, torch.get_rng_state())


def test_check_passes_several_modalities(mdata):
    ve.models.check(wrap(mdata), mdata)
    with pytest.raises(TypeError, match="ve.models.wrap"):
        ve.models.check(object(), mdata)
