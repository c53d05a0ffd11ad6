"""Where the counts and the embedding may lie."""

import anndata as ad
import mudata
import numpy as np
import pandas as pd
import pytest

import vae_eval as ve


@pytest.fixture
def cells():
    adata = ve.datasets.simulate_counts(200, 40, n_types=3, n_batches=2)
    adata.obsm["X_z"] = np.random.default_rng(0).integers(-50, 50, (200, 4)).astype(float)
    return adata


def compare(adata, use_rep, **options):
    return ve.tl.compare(adata, {"z": use_rep}, **options)


@pytest.mark.parametrize("tool", [ve.tl.probe, ve.tl.cluster, ve.tl.mixing, ve.tl.scib, compare])
def test_the_baseline_comes_from_the_layer(cells, tool):
    moved = ad.AnnData(None, cells.obs.copy(), cells.var, obsm=dict(cells.obsm), layers={"counts": cells.X})
    result = tool(moved, use_rep="X_z", layer="counts")
    assert result.scores.equals(tool(cells, use_rep="X_z").scores) and result.params["layer"] == "counts"
    assert result.scores.isna().sum() < tool(moved, use_rep="X_z").scores.isna().sum()


def test_a_modality_without_the_layer_gives_its_x(cells):
    mdata = mudata.MuData({"a": cells[:, :20].copy(), "b": cells[:, 20:].copy()})
    mdata.obsm["X_z"] = cells.obsm["X_z"]
    expected = ve.tl.probe(mdata, use_rep="X_z").scores
    mdata["a"].layers["counts"], mdata["a"].X = mdata["a"].X, mdata["a"].X[::-1]
    assert ve.tl.probe(mdata, use_rep="X_z", layer="counts").scores.equals(expected)


def test_counts_in_raw_are_pointed_to(cells):
    expected = ve.tl.probe(cells, use_rep="X_z").scores
    cells.raw, cells.X = cells.copy(), None
    assert "adata.raw.to_adata()" in ve.tl.probe(cells, use_rep="X_z").notes["pca_macro_f1"]
    with pytest.raises(KeyError, match="'raw' is not in adata.layers.*raw.to_adata"):
        ve.tl.probe(cells, use_rep="X_z", layer="raw")
    assert ve.tl.probe(cells.raw.to_adata(), use_rep="X_z").scores.equals(expected)


@pytest.mark.parametrize("dtype", ["Float64", "Int32", "double[pyarrow]", "object"])
def test_any_table_of_numbers_is_an_embedding(cells, dtype):
    expected = ve.tl.probe(cells, use_rep="X_z").scores
    table = cells.obsm["table"] = pd.DataFrame(cells.obsm["X_z"], cells.obs_names).astype(dtype)
    assert ve.tl.probe(cells, use_rep="table").scores.equals(expected)
    table.iloc[7, 0] = None
    with pytest.raises(ValueError, match=f"NaN.*{cells.obs_names[7]}"):
        ve.tl.probe(cells, use_rep="table")
    table["name"] = "1"
    with pytest.raises(ValueError, match="no embedding"):
        ve.tl.probe(cells, use_rep="table")
