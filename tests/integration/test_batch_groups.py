import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import vae_eval as ve
from vae_eval.metrics.integration.batch_groups import Contacts, least_mixed_groups
from vae_eval.metrics.integration.populations import shared_populations
from vae_eval.protocol.integration import checks
from vae_eval.protocol.judge import Judge


def judged(adata):
    result = ve.tl.mixing(adata, use_rep="latent")
    return result, {check.rule.name: check for check in checks(Judge(), result)}


@pytest.mark.parametrize(("n_batches", "n_apart", "decides"), [(8, 4, True), (40, 13, True), (30, 2, False)])
def test_batches_that_mix_only_within_their_group_are_named(blobs, n_batches, n_apart, decides):
    adata = blobs(3000)
    adata.obs["batch"] = np.random.default_rng(0).integers(n_batches, size=3000).astype(str)
    assert judged(adata)[1]["batch_groups"].status == "pass"
    apart = adata.obs["batch"].unique()[:n_apart]
    adata.obsm["latent"][adata.obs["batch"].isin(apart), -1] += 10
    adata.X = adata.obsm["latent"].copy()
    result, found = judged(adata)
    assert set(result.params["least_mixed_group"]) in (set(apart), set(adata.obs["batch"]) - set(apart))
    assert found["batch_mixing"].status == "pass"
    assert (found["batch_groups"].flag, found["batch_groups"].decides) == ("batch_effect", decides)


@pytest.mark.parametrize("n_others", [2, 8])
def test_one_large_batch_apart_from_several_that_mix_fails(blobs, n_others):
    adata, rng = blobs(3000), np.random.default_rng(0)
    adata.obs["batch"] = np.where(rng.random(3000) < 0.4, "alone", rng.integers(n_others, size=3000).astype(str))
    adata.obsm["latent"][adata.obs["batch"] == "alone", -1] += 10
    adata.X = adata.obsm["latent"].copy()
    assert any(check.status == "fail" and check.decides for check in judged(adata)[1].values())


def test_with_two_groups_the_score_is_that_of_two_batches(blobs):
    adata = blobs(3000, shares=(0.25,) * 4)
    group = adata.obs["batch"].isin(adata.obs["batch"].unique()[:2])
    adata.obsm["latent"][group, -1] += 2.5
    expected = ve.metrics.within_label_mixing(adata.obsm["latent"], group, adata.obs["cell_type"])
    assert judged(adata)[0].scores["between_group_mixing"] == pytest.approx(expected, rel=1e-3)


@given(st.integers(0, 2**32 - 1))
def test_a_planted_cut_is_the_one_that_brute_force_finds(seed):
    rng = np.random.default_rng(seed)
    sizes, side = rng.integers(100, 1000, 7), rng.permutation(7) < rng.integers(2, 4)
    expected = 10 * np.outer(sizes, sizes) / sizes.sum()
    noise = rng.uniform(0.7, 1.3, (7, 7))
    counts = Contacts(expected * (noise + noise.T) / 2 * np.where(side == side[:, None], 1, 0.1), expected, sizes)
    cuts = [np.isin(range(7), chosen) for n in (1, 2, 3) for chosen in itertools.combinations(range(7), n)]
    assert counts.between(least_mixed_groups(counts)).value == pytest.approx(min(counts.between(c).value for c in cuts))


def test_populations_join_types_across_batches_and_leave_a_private_type_alone():
    rng = np.random.default_rng(0)
    batches = rng.integers(2, size=3000)
    types = np.where((batches == 1) & (rng.random(3000) < 0.15), 4, rng.integers(4, size=3000))
    points = 6 * np.eye(5, 20)[types] + 15 * np.eye(2, 20, 10)[batches] + rng.normal(size=(3000, 20))
    assert ve.metrics.ari(types, shared_populations(points, batches, 2000, rng)) > 0.95
