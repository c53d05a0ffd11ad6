"""Noisy copies of a fused embedding earn nothing, and good alignments are not taken for such copies."""

import anndata as ad
import numpy as np
import pytest
from sklearn.decomposition import PCA

import vae_eval as ve
from vae_eval.protocol import alignment as protocol
from vae_eval.protocol.judge import Judge


def fused(mdata, names):
    """A PCA of these modalities together, each with the same weight."""
    tables = [mdata[name].to_df().to_numpy() for name in names]
    tables = [np.log1p(x / x.sum(axis=1, keepdims=True) * np.median(x.sum(axis=1))) for x in tables]
    return PCA(10, random_state=0).fit_transform(np.hstack([x / np.sqrt(x.var(axis=0).sum()) for x in tables]))


def align_copies(mdata, z, noise, stretch=1.0, **options):
    copies = z + np.random.default_rng(0).normal(0, noise * z.std(), (2, *z.shape))
    mdata["rna"].obsm["X_z"], mdata["protein"].obsm["X_z"] = copies[0], stretch * copies[1]
    return ve.tl.align(mdata, use_rep="X_z", **options)


def assert_named(result):
    assert "one embedding" in result.notes["fused"]
    assert result.scores.filter(regex="foscttm|recall|mixing|transfer").isna().all()
    assert [check.status for check in protocol.checks(Judge(), result)] == ["skipped"]


@pytest.mark.parametrize(("noise", "stretch"), [(0.001, 1), (0.1, 1), (0.02, 1.1)])
def test_noisy_copies_are_named(simulated, noise, stretch):
    assert_named(align_copies(simulated, fused(simulated, simulated.mod), noise, stretch))


def test_without_values_close_copies_are_named(simulated, tmp_path):
    assert_named(align_copies(simulated, simulated.obsm["X_true"], 0.01, baseline=False))
    adata = ad.AnnData(obs=simulated.obs, obsm={name: mod.obsm["X_z"] for name, mod in simulated.mod.items()})
    assert_named(ve.tl.align(adata, use_rep=("rna", "protein")))
    ve.report(adata, tmp_path / "page.html")
    assert "one embedding" in (tmp_path / "page.html").read_text(encoding="utf-8")


def test_other_pairs_are_scored_beside_a_fused_one(paired, blobs):
    a, b, _ = blobs
    mdata = paired(a=a, b=b, c=b + np.random.default_rng(0).normal(0, 0.01, b.shape))
    ve.pp.split(mdata, test_size=0.5)
    result = ve.tl.align(mdata, use_rep="X_z")
    assert list(result.per_pair.index) == [("a", "b"), ("a", "c")] and "'b' and 'c'" in result.notes["fused"]
    assert [check.status for check in protocol.checks(Judge(), result)].count("skipped") == 1


@pytest.mark.parametrize("modalities", [("rna", "protein"), ("rna", "atac")])
@pytest.mark.parametrize(("n_cells", "noise"), [(300, 0.1), (1000, 0.05), (1000, 0.5)])
def test_what_a_perfect_encoder_would_give_is_scored(modalities, n_cells, noise):
    result = ve.tl.align(
        ve.datasets.simulate_multimodal(n_cells, modalities=modalities, noise=noise), use_rep="X_latent"
    )
    assert "fused" not in result.notes and result.scores["foscttm"] < 0.005


def test_precise_values_vouch_for_embeddings_that_almost_coincide(paired):
    rng = np.random.default_rng(0)
    cells, loadings = rng.normal(size=(600, 4)), rng.normal(size=(2, 4, 20))
    values = cells @ loadings + rng.normal(0, 0.01, (2, 600, 20))
    mdata = paired(a=values[0], b=values[1])
    mdata["a"].obsm["X_z"], mdata["b"].obsm["X_z"] = values @ np.linalg.pinv(loadings)
    assert ve.tl.align(mdata, use_rep="X_z").scores["foscttm"] < 1e-4
    assert "fused" in ve.tl.align(mdata, use_rep="X_z", baseline=False).notes


@pytest.mark.parametrize("names", [["rna", "protein"], ["protein"]])
def test_on_real_cells_copies_are_named_and_cca_is_not(real, names):
    from benchmarks.alignment_real import linear_latents

    mdata = linear_latents(real("teaseq_pbmc_rna_protein"))
    assert "fused" not in ve.tl.align(mdata, use_rep="X_cca").notes
    assert_named(align_copies(mdata, fused(mdata, names), 0.05))
