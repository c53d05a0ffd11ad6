import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from torch.distributions import Normal, kl_divergence

import vae_eval as ve


def test_iwae_and_elbo_equal_the_marginal_under_the_exact_posterior(linear_gaussian):
    scores = ve.tl.intrinsic(linear_gaussian.adata.copy(), linear_gaussian.wrap()).scores
    assert scores["iwae"] == pytest.approx(linear_gaussian.log_p, abs=1e-3)
    assert scores["elbo"] == pytest.approx(linear_gaussian.log_p, abs=0.03)
    assert scores["dispersion"] == pytest.approx(1, abs=0.1)
    assert scores["frechet_position"] == pytest.approx(0, abs=0.05)


def test_iwae_rises_to_the_marginal_under_a_wrong_posterior(linear_gaussian):
    model, adata = linear_gaussian.wrap(widen=4), linear_gaussian.adata.copy()
    few, many = (ve.tl.intrinsic(adata, model, n_importance_samples=k).scores for k in (2, 1000))
    gap = 3 * (4 - 1 - np.log(4)) / 2  # the KL from the wide posterior to the true one
    assert many["elbo"] == pytest.approx(linear_gaussian.log_p - gap, abs=0.03)
    assert many["elbo"] < few["iwae"] < many["iwae"]
    assert many["iwae"] == pytest.approx(linear_gaussian.log_p, abs=0.015)


def test_likelihood_and_kl_equal_a_plain_torch_loop(trained, adata, model):
    result = ve.tl.intrinsic(adata, model)
    x = torch.tensor(adata[adata.obs["split"] == "test"].X.toarray())
    with torch.no_grad():
        q = trained.net.encode(x, {})
        nll = -trained.net.decode(q.sample((40,)).flatten(0, 1), {}, x.sum(1, keepdim=True).repeat(40, 1))\
            .log_prob(x.repeat(40, 1)).sum(1).mean()  # fmt: skip
        kl = kl_divergence(q, Normal(0.0, 1.0))
    assert result.scores["nll_test"] == pytest.approx(nll.item(), abs=0.1)
    np.testing.assert_allclose(result.per_dimension["kl"], kl.mean(0), rtol=1e-4, atol=1e-6)
    assert result.scores["kl"] == pytest.approx(kl.sum(1).mean().item(), rel=1e-5)
    assert result.scores["active_units"] == (q.mean.var(0) > 0.01).sum()
    assert result.scores["floor_frechet"] < result.scores["frechet"] < result.scores["shuffled_frechet"]


@pytest.mark.parametrize("change", ["genes", "cells", "extra genes", "dense", "csc", "integers", "view", "one thread"])
def test_storage_and_order_change_nothing(adata, model, change, monkeypatch):
    expected = ve.tl.gates(adata.copy(), model, preset="smoke", stop_early=False)
    order = np.random.default_rng(0).permutation
    if change == "genes":
        adata = adata[:, order(adata.n_vars)].copy()
    elif change == "cells":
        adata = adata[order(adata.n_obs)].copy()
    elif change == "extra genes":
        adata = adata[:, [*range(5), *range(adata.n_vars)]].copy()
        adata.var_names = [*"abcde", *adata.var_names[5:]]
    elif change == "view":
        adata = adata[:, :]
    elif change == "one thread":
        monkeypatch.setattr(ve.settings, "n_threads", 1)
    else:
        adata.X = {"dense": adata.X.toarray(), "csc": sparse.csc_matrix(adata.X), "integers": adata.X.astype(int)}[
            change
        ]
    found = ve.tl.gates(adata, model, preset="smoke", stop_early=False)
    pd.testing.assert_series_equal(found.scores, expected.scores, rtol=2e-3, atol=2e-4)
    assert found.provenance["data"]["fingerprint"] == expected.provenance["data"]["fingerprint"]


def test_cells_without_counts_are_left_out_and_counted(adata, model):
    adata.X = sparse.diags((np.arange(adata.n_obs) >= 7).astype(np.float32)) @ adata.X
    result = ve.tl.intrinsic(adata, model)
    assert "7 cells" in result.notes["empty_cells"]
    assert result.scores["n_train"] + result.scores["n_test"] == adata.n_obs - 7
    assert np.isfinite(result.scores[["nll_train", "nll_test", "iwae"]]).all()


def test_every_undefined_score_has_a_reason(adata, trained):
    del adata.obs["split"]
    result = ve.tl.intrinsic(adata, trained.wrap(train_cells=adata.obs_names))
    undefined = result.scores.index[result.scores.isna()]
    assert {"nll_test", "nll_null", "kl", "elbo", "iwae", "frechet", "recall"} <= set(undefined)
    assert all("ve.pp.split" in result.notes[name] for name in undefined)
    assert np.isfinite(result.scores[["nll_train", "active_units"]]).all()
