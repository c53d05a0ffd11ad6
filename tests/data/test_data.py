import functools

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import vae_eval as ve
from vae_eval.data.labels import encode
from vae_eval.data.scale import log_normalise, scale_of


def cells(n, **columns):
    return ad.AnnData(obs=pd.DataFrame(columns, [f"c{i}" for i in range(n)]))


@given(st.integers(20, 300), st.floats(0.1, 0.6), st.integers(0, 100))
def test_a_split_has_its_size_in_every_stratum_whatever_the_order(n, share, seed):
    rng = np.random.default_rng(seed)
    adata = cells(n, kind=rng.integers(3, size=n))
    shuffled = adata[rng.permutation(n)].copy()
    for data in (adata, shuffled):
        ve.pp.split(data, test_size=share, stratify="kind", rng=seed)
    test = (adata.obs["split"] == "test").groupby(adata.obs["kind"])
    assert ((test.sum() - share * test.size()).abs() <= 1).all()
    assert shuffled.obs["split"][adata.obs_names].equals(adata.obs["split"])


def test_a_split_keeps_groups_whole_and_ood_cells_ood():
    adata = cells(200, donor=np.arange(200) % 10, split=["ood"] * 15 + ["train"] * 185)
    ve.pp.split(adata, group_key="donor")
    assert (adata.obs["split"][:15] == "ood").all()
    by_donor = adata.obs[15:].groupby("donor")["split"].agg(lambda roles: "/".join(set(roles)))
    assert sorted(by_donor) == ["test"] * 2 + ["train"] * 8


@pytest.mark.parametrize(("options", "message"), [({"test_size": 20}, "share"), ({"group_key": "one"}, "two groups")])
def test_an_impossible_split_is_refused(options, message):
    adata = cells(30, one="a")
    with pytest.raises(ValueError, match=message):
        ve.pp.split(adata, **options)
    assert "split" not in adata.obs


def test_labels_as_users_have_them():
    found = encode(
        pd.Categorical(["B ", "B", None, "Unknown", "T10", "T2"], ["x", "B", "B ", "Unknown", "T10", "T2"]),
        cell_types=True,
    )
    assert (list(found.names), list(found.codes)) == (["B", "T2", "T10"], [0, 0, -1, -1, 2, 1])
    assert list(encode([1.0, np.nan, 2.0]).names) == ["1", "2"]
    assert list(encode(["NA", "EU"]).names) == ["EU", "NA"]
    with pytest.raises(ValueError, match="cell names"):
        encode(np.arange(20_000))


def test_scales_are_recognised_after_genes_are_dropped():
    counts = ve.datasets.pbmc().X[:200]
    logged = log_normalise(counts, 1e4)[:, :300]
    assert [scale_of(x) for x in (counts, logged, logged.expm1(), -counts)] == ["counts", "log", "normalised", "signed"]


def test_real_count_estimates_are_not_taken_for_normalised_values(real):
    assert scale_of(real("pancreas_5tech").layers["unrounded"]) == "estimates"


def test_the_bundled_counts_are_whole():
    adata = ve.datasets.pbmc()
    assert (adata.shape, adata.X.sum(), adata.obs["cell_type"].nunique()) == ((700, 765), 486_651, 10)


@pytest.mark.parametrize("held", [["pool A", "pool B"], ["train", "test", "pool"], [1, 2], [True, False]])
def test_a_split_never_replaces_a_column_of_something_else(held):
    adata = cells(60, split=np.resize(held, 60), guide=np.resize(["control", "A", "B", "C"], 60))
    before = adata.obs.copy()
    for make in (ve.pp.split, functools.partial(ve.pp.hold_out_perturbations, perturbation_key="guide")):
        with pytest.raises(ValueError, match="key_added"):
            make(adata)
        assert adata.obs.equals(before)
    ve.pp.split(adata, key_added="roles")
    first = adata.obs["roles"]
    ve.pp.hold_out_perturbations(adata, perturbation_key="guide", key_added="roles")
    ve.pp.split(adata, key_added="roles", rng=1)
    assert not adata.obs["roles"].equals(first) and adata.obs["split"].equals(before["split"])


def test_mixing_replaces_its_own_columns_only():
    adata = ve.datasets.simulate_counts(150, 10, n_batches=2)
    adata.obs["harmony_lisi"] = 1.5
    mix = functools.partial(ve.tl.mixing, adata, use_rep="X", k=10)
    with pytest.raises(ValueError, match="'harmony_lisi'.*key_added"):
        mix(key_added="harmony")
    assert (adata.obs["harmony_lisi"] == 1.5).all() and not adata.uns
    mix()
    del adata.uns["vae_eval"]
    mix()
    del adata.obs["mixing_lisi"]
    mix()
    adata.obs["mixing_lisi"] = "high"
    with pytest.raises(ValueError, match="'mixing_lisi'"):
        mix()
