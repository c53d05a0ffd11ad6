"""Data on disk or in chunks give the results of data in memory, from few passes."""

import tracemalloc

import anndata as ad
import dask.array
import h5py
import mudata
import numpy as np
import pandas as pd
import pytest
import scvi
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

import vae_eval as ve
from vae_eval._call import one_call
from vae_eval.cli import main
from vae_eval.data.io.files import read_data
from vae_eval.data.storage.matrix import Matrix, dense
from vae_eval.data.storage.readers import in_memory

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("small_blocks")]

LAYOUTS = {"csr": sparse.csr_matrix, "csc": sparse.csc_matrix, "dense": dense}


def opened(adata, how, folder):
    storage, layout = how.split()
    adata = adata.copy()
    adata.X = LAYOUTS[layout](adata.X)
    if storage in ("rows", "tiles"):
        adata.X = dask.array.from_array(adata.X, chunks=(250, -1 if storage == "rows" else 17), asarray=False)
    elif storage == "subset":  # among other cells and genes, and in another order
        padded = ad.concat([adata[::-1], adata[:90]], keys=["", "other"], index_unique="", merge="same")
        ad.concat([padded[:, :7], padded], axis=1, keys=["other", ""], index_unique="", merge="same").write(
            folder / "data.h5ad"
        )
        return ad.read_h5ad(folder / "data.h5ad", backed="r")[adata.obs_names, adata.var_names]
    elif storage == "zarr":
        adata.write_zarr(folder / "data.zarr")
        return ad.experimental.read_lazy(folder / "data.zarr")
    elif storage != "memory":
        adata.write_h5ad(folder / "data.h5ad", compression="gzip" if storage == "gzip" else None)
        return ad.read_h5ad(folder / "data.h5ad", backed="r")
    return adata


def same(found, expected):
    pd.testing.assert_series_equal(found.scores, expected.scores, rtol=1e-4, atol=1e-5)
    assert found.provenance["data"] == expected.provenance["data"]


@pytest.mark.parametrize(
    "how", [f"{s} {layout}" for s in ("memory", "backed", "gzip", "subset", "zarr", "tiles") for layout in LAYOUTS]
)
def test_any_rows_and_columns_are_read_as_they_are_in_memory(how, tmp_path):
    values = np.random.default_rng(0).poisson(0.5, (300, 40)) * (np.arange(300) % 7 > 0)[:, None]
    adata = opened(ad.AnnData(sparse.csr_matrix(values)), how, tmp_path)
    places = st.lists(st.integers(0, 299), max_size=60) | st.integers(0, 200).map(lambda i: range(i, i + 100))

    @settings(max_examples=6)
    @given(st.lists(places, min_size=2, max_size=2), st.permutations(range(40)), st.integers(1, 40))
    def check(samples, order, n_columns):
        columns, samples = np.array(order[:n_columns]), [np.array(rows, int) for rows in samples]
        with one_call():
            matrix = Matrix.of(adata).select(columns)
            for rows in samples:
                np.testing.assert_array_equal(dense(matrix.read(rows)), values[rows][:, columns])
                matrix.prefetch(rows)
                np.testing.assert_array_equal(dense(matrix.read(rows[::-2])), values[rows[::-2]][:, columns])

    check()


@pytest.mark.parametrize("how", ["backed csc", "backed dense", "subset csr", "zarr csr"])
def test_the_verdict_is_that_of_memory(atlas, how, tmp_path):
    adata = opened(atlas.adata, how, tmp_path)
    same(atlas.judge(adata, atlas.model), atlas.verdict)
    same(ve.get.result(adata), atlas.verdict)


@pytest.mark.parametrize("how", ["subset csc", "zarr dense"])
def test_the_other_tools_give_the_results_of_memory(atlas, how, tmp_path):
    adata = atlas.adata[:400].copy()
    adata.obs["donor"] = pd.array(np.where(np.arange(400) % 50, np.arange(400) % 3, None), "Int64")
    stored = opened(adata, how, tmp_path)
    for data in (adata, stored):
        ve.pp.split(data, stratify="cell_type", rng=1)
    assert list(ve.pp.variable_genes(stored)) == list(ve.pp.variable_genes(adata))
    for tool in (
        lambda data: ve.tl.probe(data, use_rep="given"),
        lambda data: ve.tl.cluster(data, use_rep="X"),
        lambda data: ve.tl.mixing(data, use_rep="given", batch_key="donor"),
        lambda data: ve.tl.scib(data, atlas.model),
        lambda data: ve.tl.compare(data, {"model": atlas.model, "given": "given"}),
    ):
        same(tool(stored), tool(adata))
    np.testing.assert_allclose(np.asarray(stored.obs["mixing_lisi"]), adata.obs["mixing_lisi"])


def test_a_subset_of_a_file_is_not_loaded_and_its_parent_is_not_changed(atlas, tmp_path):
    whole = opened(atlas.adata, "backed csr", tmp_path)
    subset = whole[whole.obs["cell_type"] != whole.obs["cell_type"].iloc[0]]
    ve.pp.split(subset, key_added="new")
    ve.tl.probe(subset, atlas.model, split_key="new")
    assert subset.isbacked and "vae_eval" not in whole.uns and "new" not in whole.obs
    assert "new" in subset.to_memory().obs and ve.get.result(subset.to_memory()).tool == "probe"


def test_a_lazily_read_result_can_be_reported_and_added_to(atlas, tmp_path):
    expected = ve.tl.probe(atlas.adata, atlas.model)
    lazy = opened(atlas.adata, "zarr csr", tmp_path)
    assert ve.get.result(lazy) == expected
    ve.tl.cluster(lazy, use_rep="given")
    assert ve.get.result(lazy, "probe") == expected


@pytest.mark.parametrize("how", ["backed csc", "zarr csr"])
def test_a_screen_and_its_predictions_may_be_on_disk(screen, how, tmp_path):
    predicted = screen[screen.obs["split"] != "train"].copy()
    predicted.X = predicted.X[np.arange(predicted.n_obs) // 2 * 2]
    (tmp_path / "predicted").mkdir()
    found, expected = (
        ve.tl.perturb_response(adata, predictions=cells, perturbation_key="perturbation")
        for adata, cells in (
            (opened(screen, how, tmp_path), opened(predicted, how, tmp_path / "predicted")),
            (screen, predicted),
        )
    )
    same(found, expected)


@pytest.mark.parametrize("chunks", [(100, -1), (-1, 20), (300, 25)])
def test_gates_gathers_its_samples_together(atlas, counted, chunks):
    atlas.adata.X, reads = counted(atlas.adata.X, chunks)
    same(atlas.judge(atlas.adata, atlas.model), atlas.verdict)
    # The survey, the few trial cells of Gate 0, and all other samples.
    assert len(reads) == atlas.adata.X.npartitions and max(reads.values()) <= 3


def test_tall_chunks_are_read_once(atlas, counted, monkeypatch):
    monkeypatch.setattr("vae_eval.data.storage.readers._TALL_VALUES", 1000)
    atlas.adata.X, reads = counted(atlas.adata.X.tocsc(), (-1, 20))
    same(atlas.judge(atlas.adata, atlas.model), atlas.verdict)
    assert list(reads.values()) == [1, 1, 1]


@pytest.mark.parametrize("layout", ["csr", "csc"])
def test_a_pass_never_holds_the_file(layout, tmp_path, monkeypatch):
    monkeypatch.setattr("vae_eval.data.storage.readers._RUN_VALUES", 2**14)
    counts = sparse.csr_matrix(np.random.default_rng(0).integers(2, size=(4000, 500)).astype(np.float32))
    matrix = Matrix.of(opened(ad.AnnData(counts), f"backed {layout}", tmp_path))
    tracemalloc.start()
    total = sum(block.sum() for _, block in matrix.blocks())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert total == counts.sum() and peak < 8 * counts.nnz / 4


def run(*arguments):
    with pytest.raises(SystemExit) as exit:
        main([str(argument) for argument in arguments])
    assert exit.value.code in (0, 1, 3)


@pytest.mark.parametrize(("name", "layout"), [("in.h5ad", "csc"), ("in.zarr", "dense")])
def test_the_command_line_leaves_large_matrices_on_disk(atlas, name, layout, tmp_path):
    adata = atlas.adata
    adata.layers["counts"], adata.raw = adata.X.copy(), adata.copy()
    adata.X = LAYOUTS[layout](adata.X)
    (adata.write_zarr if name.endswith("zarr") else adata.write_h5ad)(tmp_path / name)
    large = read_data(tmp_path / name)
    assert not any(map(in_memory, (large.X, large.layers["counts"], large.raw.X)))
    run("probe", tmp_path / name, "--use-rep", "given", "-o", tmp_path / "out.h5ad")
    written = ad.read_h5ad(tmp_path / "out.h5ad")
    same(ve.get.result(written), ve.tl.probe(adata, use_rep="given"))
    pd.testing.assert_frame_equal(written.obs, adata.obs, check_index_type=False, check_categorical=False)
    for found, expected in zip(*((d.X, d.layers["counts"], d.raw.X) for d in (written, adata)), strict=True):
        assert type(found).__name__[:3] == type(expected).__name__[:3] and found.dtype == expected.dtype
        np.testing.assert_array_equal(dense(found), dense(expected))


def test_training_on_the_command_line_does_not_read_raw(atlas, tmp_path, monkeypatch):
    atlas.adata.raw = atlas.adata.copy()
    atlas.adata.write_h5ad(tmp_path / "in.h5ad")
    read, names = h5py.Dataset.__getitem__, set()

    def noting(dataset, *index, **options):
        names.add(dataset.name)
        return read(dataset, *index, **options)

    monkeypatch.setattr(h5py.Dataset, "__getitem__", noting)
    run("run", tmp_path / "in.h5ad", "--epochs", 1, "--preset", "smoke")
    assert "/X/data" in names and "/raw/X/data" not in names


def test_modalities_may_be_on_disk(tmp_path):
    mdata = ve.datasets.simulate_multimodal(300)
    first, second = mdata.mod
    mdata = mudata.MuData({second: mdata[second][20:].copy(), first: mdata[first]})
    for adata in mdata.mod.values():
        adata.obsm["z"] = np.log1p(dense(adata.X)[:, :5])
    mdata.write(tmp_path / "in.h5mu")
    expected = ve.tl.align(mdata, use_rep="z")
    same(ve.tl.align(mudata.read_h5mu(tmp_path / "in.h5mu", backed=True), use_rep="z"), expected)
    assert not in_memory(read_data(tmp_path / "in.h5mu")[first].X)
    run("align", tmp_path / "in.h5mu", "--use-rep", "z", "-o", tmp_path / "out.h5mu")
    written = mudata.read_h5mu(tmp_path / "out.h5mu")
    same(ve.get.result(written), expected)
    assert list(written.mod) == [second, first] and (dense(written[first].X) == dense(mdata[first].X)).all()


def test_a_saved_scvi_model_reads_its_genes_from_the_file(atlas, tmp_path):
    own = atlas.adata[:, :10:-1].copy()
    scvi.model.SCVI.setup_anndata(own, batch_key="batch")
    trained = scvi.model.SCVI(own, n_hidden=16)
    trained.train(1, accelerator="cpu", enable_progress_bar=False)
    trained.save(tmp_path / "model")
    backed = opened(atlas.adata, "backed csr", tmp_path)
    model = ve.models.load(tmp_path / "model", backed)
    assert not in_memory(model.adata.X)
    np.testing.assert_allclose(model.get_latent_representation(), trained.get_latent_representation(), atol=1e-5)
    same(atlas.judge(backed, model), atlas.judge(atlas.adata, ve.models.load(tmp_path / "model", atlas.adata)))


def test_a_model_of_unknown_class_leaves_the_file_open(atlas, tmp_path):
    adata = atlas.adata[:300].copy()
    scvi.model.AUTOZI.setup_anndata(adata)
    model = scvi.model.AUTOZI(adata, n_hidden=8)
    model.is_trained_ = True  # its first weights will do
    same(ve.tl.cluster(opened(adata, "subset csr", tmp_path), model), ve.tl.cluster(adata, model))
