"""Models and labels that once earned a pass, or a failure, that they did not deserve."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
import torch
from sklearn.cluster import KMeans
from torch.distributions import NegativeBinomial, Normal

import vae_eval as ve
from vae_eval.evaluate.labels.circularity import are_its_clusters
from vae_eval.evaluate.setup.arguments import resolve


def checks(verdict):
    return verdict.checks.set_index("check")["status"]


def with_extra_dimensions(trained, extra, **options):
    """Wrap the sound model with more latent dimensions, which its decoder ignores."""

    def encode(x, covariates):
        honest, added = trained.net.encode(x, covariates), extra(x, covariates)
        return Normal(torch.cat([honest.mean, added], 1), torch.cat([honest.stddev, torch.ones_like(added)], 1))

    return trained.wrap(encode, lambda z, *rest: trained.net.decode(z[:, :6], *rest), **options)


def test_labels_that_a_wrapped_model_memorised_are_scored_on_held_out_cells_only(adata, trained):
    adata.obs["random"] = pd.Categorical(np.random.default_rng(0).choice(list("abc"), adata.n_obs))
    train = adata[adata.obs["split"] == "train"]
    memory = dict(
        zip(map(bytes, train.X.toarray()), 3 * torch.eye(3)[train.obs["random"].cat.codes.tolist()], strict=True)
    )
    model = with_extra_dimensions(
        trained, lambda x, _: torch.stack([memory.get(bytes(row), torch.zeros(3)) for row in x.numpy()])
    )
    probed, clustered = (tool(adata, model, label_key="random") for tool in (ve.tl.probe, ve.tl.cluster))
    assert probed.params["n_scored"] == clustered.params["n_scored"] == 360
    assert probed.scores["macro_f1"] < 0.42 and clustered.scores["nmi"] < 0.1
    assert ve.tl.probe(adata, trained.wrap(), label_key="random").params["n_scored"] == adata.n_obs


@pytest.mark.parametrize("numeric", [False, True])
def test_labels_given_to_the_encoder_under_another_name_are_no_evidence(adata, trained, numeric):
    codes = adata.obs["cell_type"].cat.codes.to_numpy()
    adata.obs["sort"] = codes + np.random.default_rng(0).uniform(0, 0.5, len(codes)) if numeric else codes.astype(str)
    model = with_extra_dimensions(
        trained, lambda _, given: 0.3 * torch.eye(4)[given["sort"].long()], covariates=["sort"]
    )
    verdict = ve.tl.gates(adata, model, stop_early=False)
    assert checks(verdict)["probe"] == "inconclusive" and "'sort'" in verdict.notes["probe.covariate"]


@pytest.fixture
def continuum():
    """Two overlapping types, in an embedding that is all there is to the cells."""
    rng = np.random.default_rng(0)
    types = rng.integers(2, size=2500)
    latent = (rng.normal(size=(2500, 6)) + 2 * np.eye(2, 6)[types]).astype(np.float32)
    return ad.AnnData(
        latent, pd.DataFrame({"true": types.astype(str)}, [f"c{i}" for i in range(2500)]), obsm={"z": latent}
    )


def test_clusters_of_the_embedding_are_recognised_under_any_name(continuum):
    clustered = continuum.copy()
    sc.pp.neighbors(clustered, use_rep="z", transformer="sklearn")
    sc.tl.leiden(clustered, flavor="igraph", n_iterations=2)
    continuum.obs["renamed"] = "type " + clustered.obs["leiden"].astype(str)
    continuum.obs["merged"] = [f"type {code // 2}" for code in clustered.obs["leiden"].cat.codes]
    continuum.obs["k-means"] = KMeans(5, random_state=0).fit_predict(continuum.obsm["z"]).astype(str)
    for key in ("true", "renamed", "merged", "k-means"):
        assert ve.tl.probe(continuum, use_rep="z", label_key=key).params["labels_are_clusters"] == (key != "true")


@pytest.mark.parametrize("separation", [3, 4, 5, 6])
@pytest.mark.parametrize("n_dims", [6, 30])
def test_true_types_are_not_taken_for_clusters_however_far_apart(separation, n_dims):
    rng = np.random.default_rng(0)
    types = rng.integers(6, size=4000)
    latent = rng.normal(size=(4000, n_dims)) + separation / 2**0.5 * np.eye(6, n_dims)[types]
    adata = ad.AnnData(
        obs=pd.DataFrame({"true": types.astype(str)}, [f"c{i}" for i in range(4000)]), obsm={"z": latent}
    )
    assert not are_its_clusters(resolve(adata, use_rep="z", label_key="true"))


def test_clusters_that_follow_the_batch_do_not_hide_it(adata, trained):
    adata.obs["batch"] = np.where(np.arange(adata.n_obs) % 2, "a", "b")
    adata.X = adata.X.toarray()
    adata.X[:, 0] = 60 * (adata.obs["batch"] == "a").to_numpy()
    model = with_extra_dimensions(trained, lambda x, _: x[:, :1] / 10)
    adata.obs["cluster"] = (2 * adata.obs["cell_type"].cat.codes + np.arange(adata.n_obs) % 2).astype(str)
    for key in ("cell_type", "cluster"):
        assert checks(ve.tl.gates(adata, model, label_key=key, stop_early=False))["batch_mixing"] == "fail"


def test_a_stored_embedding_that_may_have_been_trained_on_the_labels_is_named(continuum):
    continuum.obsm["X_scANVI"] = continuum.obsm["z"]
    continuum.obsm["told"] = continuum.obsm["z"] + 9 * np.eye(2, 6)[continuum.obs["true"].astype(int)]
    for key in ("z", "X_scANVI", "told"):
        assert ("labels_seen" in ve.tl.probe(continuum, use_rep=key, label_key="true").notes) == (key != "z")


def test_a_latent_too_small_for_the_types_fails_although_it_beats_a_pca_as_small(trained):
    adata = ve.datasets.simulate_counts(1200, 120, n_types=12, type_effect=0.7, depth=400)
    ve.pp.split(adata)
    logs = np.log1p(adata.X.toarray())
    axes = torch.tensor(sc.pp.pca(logs, 12, return_info=True)[1].T.copy())
    for n_dims, status in ((1, "fail"), (12, "pass")):
        model = ve.models.wrap(
            lambda x, _, n=n_dims: Normal(x.log1p() @ axes[:, :n], 1.0),
            lambda z, _, library: torch.distributions.Poisson((library / 120).expand(-1, 120)),
            var_names=adata.var_names,
        )
        verdict = ve.tl.gates(adata, model, stop_early=False)
        assert checks(verdict)["usual_pca"] == status
        assert verdict.flags["action"].str.contains("more latent dimensions").any() == (status == "fail")


class Halved(NegativeBinomial):
    def log_prob(self, values):
        return super().log_prob(values) / 2


@pytest.mark.parametrize("tool", [ve.tl.gates, ve.tl.probe, lambda adata, model: ve.tl.compare(adata, {"m": model})])
def test_every_tool_refuses_a_likelihood_that_is_not_normalised(adata, trained, tool):
    def decode(*arguments):
        honest = trained.net.decode(*arguments)
        return Halved(honest.total_count, logits=honest.logits, validate_args=False)

    with pytest.raises(ValueError, match="not a normalised density"):
        tool(adata, trained.wrap(decode=decode))
    assert "vae_eval" not in adata.uns


class WithoutConstant(torch.distributions.Poisson):
    def log_prob(self, values):
        return values * self.rate.log() - self.rate


def test_a_poisson_loss_without_its_constant_is_refused_in_any_order(adata, trained):
    model = trained.wrap(decode=lambda *arguments: WithoutConstant(trained.net.decode(*arguments).mean))
    depth = np.asarray(adata.X.sum(axis=1)).ravel()
    for order in (np.argsort(depth), np.argsort(-depth)):
        with pytest.raises(ValueError, match="not a normalised density"):
            ve.tl.intrinsic(adata[order].copy(), model)


class ZeroInflatedNormal(Normal):
    mean = property(lambda self: 0.4 * self.loc)

    def sample(self, shape=()):
        values = super().sample(shape)
        return values * (torch.rand_like(values) < 0.4)

    def log_prob(self, values):
        return torch.where(values == 0, np.log(0.6), np.log(0.4) + super().log_prob(values))


def test_a_density_with_a_mass_at_zero_is_accepted(adata):
    sc.pp.log1p(adata)
    model = ve.models.wrap(
        lambda x, _: Normal(x[:, :2], 1.0),
        lambda z, *_: ZeroInflatedNormal(3 + z[:, :1].sigmoid().expand(-1, adata.n_vars), 1.0),
        var_names=adata.var_names,
    )
    assert np.isfinite(ve.tl.intrinsic(adata, model, n_importance_samples=1).scores["nll_test"])


def test_a_decoder_that_copies_the_cells_last_encoded_is_refused(adata, trained):
    seen = {}

    def encode(x, covariates):
        seen["x"] = x
        return trained.net.encode(x, covariates)

    def decode(z, *_):
        return torch.distributions.Poisson(seen["x"][torch.arange(len(z)) * len(seen["x"]) // len(z)] + 0.01)

    with pytest.raises(ValueError, match="last encoded"):
        ve.tl.intrinsic(adata, trained.wrap(encode, decode))


@pytest.fixture
def logged(adata):
    """Log values, and a probabilistic PCA of them whose decoder gives only means."""
    sc.pp.normalize_total(adata)
    sc.pp.log1p(adata)
    train = adata[adata.obs["split"] == "train"]
    x = torch.tensor(train.X.toarray())
    _, singular, axes = torch.linalg.svd(x - x.mean(0), full_matrices=False)
    scales, axes = singular[:4] / len(x) ** 0.5, axes[:4]

    def wrap(noise=None, strength=1, history=None):
        def decode(z, *_):
            mean = x.mean(0) + strength * (z * scales) @ axes
            return mean if noise is None else Normal(mean, noise)

        def encode(values, _):
            return Normal((values - x.mean(0)) @ axes.T / scales, 0.2)

        options = {"var_names": adata.var_names, "train_cells": train.obs_names, "decodes_means": noise is None}
        return ve.models.wrap(encode, decode, history=history, **options)

    return adata, wrap, ((x - x.mean(0)) - (x - x.mean(0)) @ axes.T @ axes)


def test_the_noise_of_a_decoder_of_means_is_estimated_by_gene(logged):
    adata, wrap, residuals = logged
    setup = resolve(adata, wrap())
    np.testing.assert_allclose(setup.inputs.model.noise["X"], residuals.std(0), rtol=0.15)
    with pytest.raises(TypeError, match="decodes_means=True"):
        ve.tl.gates(adata, ve.models.wrap(lambda x, _: Normal(x, 1), lambda z, *_: z, var_names=adata.var_names))


def test_a_squared_error_model_passes_gate_1_and_is_advised_in_its_own_terms(logged):
    adata, wrap, residuals = logged
    for model in (wrap(), wrap(residuals.std().item())):
        assert ve.tl.gates(adata, model).gates.set_index("gate")["status"][1] == "pass"
    verdict = ve.tl.gates(adata, wrap(0.1))
    assert verdict.status == "fail" and "decodes_means=True" in verdict.next_step and "binomial" not in str(verdict)


def test_noise_in_the_wrong_genes_is_not_taken_for_undertraining(logged):
    adata, wrap, residuals = logged
    lopsided = torch.zeros(adata.n_vars).index_fill(0, torch.tensor([0]), residuals.var(0).sum().item()).sqrt() + 0.05
    verdict = ve.tl.gates(adata, wrap(lopsided))
    assert checks(verdict)["generated_cells"] == "fail"
    assert list(verdict.flags["flag"]) == ["dispersion_mismatch"]


def test_restored_weights_are_recognised_from_a_squared_error_in_any_units(logged):
    adata, wrap, _ = logged
    loss = np.r_[9, 6, 5, np.linspace(4.5, 2, 17)]
    validation = np.r_[9, 6, 5.1, np.linspace(5.3, 8, 17)]
    for unit in (1, 30):
        verdict = ve.tl.gates(adata, wrap(history={"loss": unit * loss, "validation_loss": unit * validation}))
        assert (
            verdict.parts["training"].params["restored_epoch"] == 2 and checks(verdict)["validation_tracks"] == "pass"
        )
    rising = {"loss": np.r_[9, 3, np.linspace(3, 8, 18)], "validation_loss": np.r_[9, 5, np.linspace(5.2, 8.1, 18)]}
    assert "restored_epoch" not in ve.tl.gates(adata, wrap(history=rising)).parts["training"].params


def test_equal_rows_of_a_narrow_table_are_not_leakage():
    rng = np.random.default_rng(0)
    values = rng.random((1500, 24)) < np.where(np.arange(1500)[:, None] % 2, 0.02, 0.05)
    adata = ad.AnnData(sc.pp.scale(values.astype(np.float32)))
    ve.pp.split(adata)
    model = ve.models.wrap(
        lambda x, _: Normal(x[:, :4], 1.0),
        lambda z, *_: torch.nn.functional.pad(z, (0, 20)),
        var_names=adata.var_names,
        train_cells=adata.obs_names[adata.obs["split"] == "train"],
        decodes_means=True,
    )
    scores = ve.tl.intrinsic(adata, model, split_key="split", n_importance_samples=1).scores
    assert (scores["n_leaked"], scores["n_test"]) == (0, (adata.obs["split"] == "test").sum())


def test_well_chosen_variances_earn_no_gain_without_a_latent(logged):
    adata, wrap, _ = logged
    assert abs(ve.tl.intrinsic(adata, wrap(strength=0)).scores["gain_test"]) < 1e-3


@pytest.mark.parametrize("column", ["batch", "unnamed"])
def test_one_batch_on_another_scale_is_refused(adata, model, column):
    other = np.arange(adata.n_obs) < 100
    adata.obs[column] = np.where(other, "late", "early")
    counts = adata.X.toarray()
    counts[other] = np.log1p(counts[other] / counts[other].sum(axis=1, keepdims=True) * 1e4)
    adata.X = counts
    with pytest.raises(
        ValueError,
        match="log-normalised values in " + ("'late'" if column == "batch" else "the cells with fractional totals"),
    ):
        ve.tl.gates(adata, model)


def test_small_fractional_counts_are_not_taken_for_logs(adata, model):
    adata.X.data = np.minimum(adata.X.data, 19) * np.random.default_rng(0).uniform(0.8, 1, adata.X.nnz).astype(
        np.float32
    )
    assert "estimates" in ve.tl.gates(adata, model, preset="smoke").checks["reason"][0]
    for base in (np.e, 2):
        logs = adata.copy()
        sc.pp.normalize_total(logs)
        sc.pp.log1p(logs, base=base)
        with pytest.raises(ValueError, match="log-normalised"):
            ve.tl.gates(logs, model)


def test_counts_in_raw_are_pointed_out(adata, model):
    adata.raw = adata.copy()
    sc.pp.log1p(adata)
    with pytest.raises(ValueError, match=r"adata\.raw\.to_adata"):
        ve.tl.gates(adata, model)
