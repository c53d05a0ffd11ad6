import anndata as ad
import numpy as np
import pytest

import vae_eval as ve


def counts(adata, model, **options):
    scores = ve.tl.intrinsic(adata, model, n_importance_samples=1, **options).scores
    return scores[["n_train", "n_test", "n_leaked"]].tolist()


def test_the_record_decides_without_a_split(adata, model):
    del adata.obs["split"]
    assert counts(adata, model) == [840, 360, 0]


def test_a_split_made_after_training_is_a_leak(adata, model):
    truly_new = adata.obs["split"] == "test"
    ve.pp.split(adata, test_size=0.5, rng=1)
    clean = (truly_new & (adata.obs["split"] == "test")).sum()
    assert counts(adata, model, split_key="split") == [840, clean, 600 - clean]
    verdict = ve.tl.gates(adata, model, split_key="split")
    assert (verdict.status, verdict.flags["flag"][0]) == ("fail", "leakage")


def test_a_copy_under_a_new_name_is_not_new(adata, model):
    copies = adata[adata.obs["split"] == "train"][:100].copy()
    copies.obs_names = [f"fresh{i}" for i in range(100)]
    assert counts(ad.concat([adata, copies]), model) == [940, 360, 0]


def test_renamed_cells_are_not_taken_for_new_ones(adata, model):
    del adata.obs["split"]
    adata.obs_names = [f"fresh{i}" for i in range(adata.n_obs)]
    assert counts(adata, model)[1] == 0


def test_a_suffix_does_not_make_a_cell_new(adata, model):
    del adata.obs["split"]
    adata.obs_names = [f"{name}-1" if i < 600 else name for i, name in enumerate(adata.obs_names)]
    assert counts(adata, model)[1] == 360


def test_held_out_cells_alone_are_scored(adata, model):
    result = ve.tl.intrinsic(adata[adata.obs["split"] == "test"], model)
    assert result.scores["n_test"] == 360
    assert result.scores["gain_test"] > 0
    assert "training cells" in result.notes["nll_train"]


def test_ood_cells_are_never_used(adata, model):
    roles = adata.obs["split"].astype(str).to_numpy()
    roles[np.flatnonzero(roles == "test")[:60]] = "ood"
    adata.obs["split"] = roles
    assert counts(adata, model) == counts(adata, model, split_key="split") == [840, 300, 0]


def test_a_split_may_be_spelled_freely_but_not_ambiguously(adata, trained):
    model = trained.wrap(train_cells=None)
    adata.obs["fold"] = adata.obs["split"].map({"train": " Training", "test": "Held-out"})
    assert counts(adata, model, split_key="fold") == [840, 360, 0]
    adata.obs["fold"] = adata.obs["split"] == "test"
    with pytest.raises(ValueError, match="'train' and 'test'"):
        counts(adata, model, split_key="fold")


def test_the_codes_of_a_covariate_never_depend_on_earlier_calls(adata, trained):
    codes = set()

    def encode(x, covariates):
        codes.update(covariates["site"].tolist())
        return trained.net.encode(x, covariates)

    adata.obs["site"] = np.where(np.arange(adata.n_obs) % 2, "a", "b")
    part, model = adata[adata.obs["site"] == "b"].copy(), trained.wrap(encode=encode, covariates=["site"])
    for _ in range(2):
        with pytest.raises(ValueError, match=r"covariates=\{'site': \['b', ...\]\}"):
            counts(part, model)
        counts(adata, model)
    assert codes == {0, 1}
    codes.clear()
    counts(part, trained.wrap(encode=encode, covariates={"site": ["a", "b"]}))
    assert codes == {1}


def test_cells_that_share_a_barcode_with_a_training_cell_are_on_neither_side(adata, model):
    train, test = (np.flatnonzero(adata.obs["split"] == role)[:30] for role in ("train", "test"))
    names = adata.obs_names.to_numpy().copy()
    names[test] = names[train]
    adata.obs_names = names
    assert counts(adata, model, split_key="split") == [810, 330, 0]


@pytest.mark.parametrize("kept", [0.97, 0.8])
def test_a_thinned_copy_of_a_training_cell_is_not_held_out(adata, model, kept):
    copies = adata[adata.obs["split"] == "train"][:100].copy()
    copies.X.data = np.random.default_rng(0).binomial(copies.X.data.astype(int), kept).astype(np.float32)
    copies.obs_names, copies.obs["split"] = [f"fresh{i}" for i in range(100)], "test"
    both = ad.concat([adata, copies])
    assert counts(both, model)[1:] == [360, 0]
    assert counts(both, model, split_key="split")[1:] == [360, 100]
