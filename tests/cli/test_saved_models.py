import os
import shutil
import sys

import anndata
import numpy as np
import pandas as pd
import pytest
import torch

import vae_eval as ve
from vae_eval.evaluate.setup.arguments import resolve

scvi = pytest.importorskip("scvi")


def trained(family, data, **options):
    model = family(data, n_latent=3, **options)
    model.train(max_epochs=2, accelerator="cpu", enable_progress_bar=False, check_val_every_n_epoch=1)
    return model


def cells():
    adata = ve.datasets.simulate_counts(200, 50, n_types=3, n_batches=2)
    adata.layers["counts"], adata.obs["age"] = adata.X.copy(), np.linspace(0, 1, adata.n_obs)
    adata.obs["site"] = np.resize(["a", "b", "c"], adata.n_obs)
    return adata


def assert_same_scores(data, model, other):
    first, second = (ve.tl.intrinsic(data.copy(), each, n_importance_samples=2).scores for each in (model, other))
    assert np.isfinite(first.filter(like="nll_test")).all()
    np.testing.assert_allclose(first, second, rtol=1e-4, atol=1e-6)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    adata = cells()[:, 10:].copy()
    covariates = {"categorical_covariate_keys": ["site"], "continuous_covariate_keys": ["age"]}
    scvi.model.SCVI.setup_anndata(adata, layer="counts", batch_key="batch", **covariates)
    model, folder = trained(scvi.model.SCVI, adata), tmp_path_factory.mktemp("saved") / "scvi"
    model.save(folder)
    return model, folder


def test_a_model_loads_onto_more_genes_in_another_order_and_changes_nothing(saved):
    model, folder = saved
    for adata in (cells()[:, ::-1].copy(), cells()[:, 10:].copy()):
        columns, numpy_state, torch_state = list(adata.obs), np.random.get_state()[1].copy(), torch.get_rng_state()
        loaded = ve.models.load(folder, adata)
        assert list(adata.obs) == columns and not adata.uns
        assert (np.random.get_state()[1] == numpy_state).all() and torch.equal(torch.get_rng_state(), torch_state)
        assert_same_scores(adata, model, loaded)


def test_data_saved_with_a_model_keep_its_split_true_for_shuffled_cells(saved, tmp_path):
    model, _ = saved
    model.save(tmp_path / "m", prefix="run1_", save_anndata=True)
    with pytest.raises(ValueError, match="run1_model.pt"):
        ve.models.load(tmp_path / "m")
    shuffled = cells()[::-1].copy()
    assert_same_scores(shuffled, model, ve.models.load(tmp_path / "m" / "run1_model.pt", shuffled))


def test_cells_of_a_category_that_the_model_lacks_do_not_stop_the_load(saved):
    new = cells()[:20].copy()
    new.obs_names, new.obs["batch"] = "new " + new.obs_names, "held out"
    assert ve.models.load(saved[1], anndata.concat([new, cells()])).adata.n_obs == 200


def scanvi():
    adata = cells()
    scvi.model.SCANVI.setup_anndata(adata, labels_key="cell_type", unlabeled_category="unknown")
    return cells(), trained(scvi.model.SCANVI, adata)


def totalvi():
    mdata = ve.datasets.simulate_multimodal(150)
    adata = mdata["rna"].copy()
    adata.obsm["proteins"] = mdata["protein"].to_df()
    plain = adata.copy()
    scvi.model.TOTALVI.setup_anndata(adata, protein_expression_obsm_key="proteins")
    return plain, trained(scvi.model.TOTALVI, adata)


def multivi():
    mdata, plain = (ve.datasets.simulate_multimodal(150, modalities=("rna", "atac")) for _ in range(2))
    scvi.model.MULTIVI.setup_mudata(mdata, modalities={"rna_layer": "rna", "atac_layer": "atac"})
    return plain, trained(scvi.model.MULTIVI, mdata)


@pytest.mark.parametrize("make", [scanvi, totalvi, multivi])
def test_other_families_load_without_trust(make, tmp_path):
    data, model = make()
    model.save(tmp_path / "m")
    columns = list(data.obs)
    assert_same_scores(data, model, ve.models.load(tmp_path / "m", data))
    assert list(data.obs) == columns


def test_a_history_saved_without_pyarrow_loads(tmp_path):
    with pd.option_context("mode.string_storage", "python"):
        adata = cells()
        scvi.model.SCVI.setup_anndata(adata)
        model = trained(scvi.model.SCVI, adata)
        model.save(tmp_path / "m")
    assert ve.models.load(tmp_path / "m", cells()).history["elbo_train"].equals(model.history["elbo_train"])


def test_a_save_with_activations_tables_and_pyro_parameters_needs_no_trust(saved, tmp_path):
    content = torch.load(saved[1] / "model.pt", weights_only=False)
    content["attr_dict"]["init_params_"]["kwargs"]["kwargs"]["var_activation"] = torch.nn.Softplus(beta=2)
    constraints = {"scale": torch.distributions.constraints.positive}
    content["model_state_dict"]["pyro_param_store"] = {"params": {"scale": torch.ones(1)}, "constraints": constraints}
    table = pd.DataFrame({"kind": pd.Categorical(["a"]), "n": pd.array([None], "Int64"), "day": pd.Timestamp(0)})
    functions = [torch.exp, torch.nn.functional.softplus, torch.nn.GELU]
    content["attr_dict"]["extras_"] = [table, np.matrix([[1, 2]]), np.float32, functions]
    torch.save(content, tmp_path / "model.pt")
    model = ve.models.load(tmp_path, cells())
    assert model.module.z_encoder.var_activation.beta == 2
    assert model.extras_[0].equals(table) and model.extras_[1].tolist() == [[1, 2]] and model.extras_[3] == functions


@pytest.mark.parametrize("other", [torch.from_file, np.memmap, pd.read_pickle, pd.HDFStore, torch.nn.functional.linear])
def test_the_rest_of_those_libraries_is_not_admitted(other, tmp_path):
    torch.save({"extra": other}, tmp_path / "model.pt")
    with pytest.raises(ValueError, match="trust=True"):
        ve.models.load(tmp_path)


def test_a_save_that_needs_pyarrow_asks_for_it(tmp_path, monkeypatch):
    torch.save(pd.array(["a"], "string[pyarrow]"), tmp_path / "model.pt")
    for module in ("pyarrow", "pyarrow.lib"):
        monkeypatch.setitem(sys.modules, module, None)
    for trust in (False, True):
        with pytest.raises(ModuleNotFoundError, match="Install pyarrow"):
            ve.models.load(tmp_path, trust=trust)


@pytest.mark.parametrize("make", [totalvi, multivi])
def test_a_minified_multimodal_folder_is_judged_by_its_latent(make, tmp_path):
    _, model = make()
    held, mean_and_variance = model.adata, model.get_latent_representation(return_dist=True)
    held.obsm["X_latent_qzm"], held.obsm["X_latent_qzv"] = mean, variance = mean_and_variance
    (model.minify_mudata if hasattr(held, "mod") else model.minify_adata)()
    with anndata.settings.override(allow_write_nullable_strings=True):
        model.save(tmp_path / "m", save_anndata=True)
    loaded = ve.models.load(tmp_path / "m")
    setup = resolve(model.adata, loaded)
    np.testing.assert_allclose(setup.embedding.values, mean[setup.cells])
    result = ve.tl.intrinsic(model.adata, loaded)
    kl = (mean**2 + variance - 1 - np.log(variance)).sum(axis=1) / 2
    assert kl.min() < result.scores["kl_z"] < kl.max() and "minified" in result.notes["nll_test"]
    with pytest.raises(ValueError, match="minified"):
        ve.tl.align(model.adata, loaded)


def test_data_that_do_not_fit_are_named(saved):
    without_layer, without_batch = cells(), cells()
    del without_layer.layers["counts"], without_batch.obs["batch"]
    for adata, words in ((cells()[:, :45], "5 of the 40 genes"), (without_layer, "counts"), (without_batch, "batch")):
        with pytest.raises(ValueError, match=words):
            ve.models.load(saved[1], adata)
    with pytest.raises(TypeError, match="AnnData"):
        ve.models.load(saved[1])


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.makedirs, (str(self.path), 0o777, True)


def test_code_in_a_model_file_runs_only_with_trust(saved, command, tmp_path):
    shutil.copytree(saved[1], "model")
    content = torch.load("model/model.pt", weights_only=False)
    torch.save({**content, "extra": MakesAFolder(tmp_path / "ran")}, "model/model.pt")
    cells().write_h5ad("cells.h5ad")
    code, _, err = command("probe", "cells.h5ad", "--model", "model")
    assert code == 2 and "os.makedirs" in err and "--trust" in err and not (tmp_path / "ran").exists()
    assert command("probe", "cells.h5ad", "--model", "model", "--trust").code == 0 and (tmp_path / "ran").exists()


def test_files_that_are_no_scvi_model_are_refused(saved, tmp_path):
    file = tmp_path / "model.pt"
    file.write_bytes((saved[1] / "model.pt").read_bytes()[:2000])
    with pytest.raises(ValueError, match="cannot be read"):
        ve.models.load(tmp_path, cells())
    torch.save({"extra": MakesAFolder(tmp_path / "ran")}, file, _use_new_zipfile_serialization=False)
    with pytest.raises(ValueError, match="cannot be read"):
        ve.models.load(tmp_path, cells())
    assert not (tmp_path / "ran").exists()
    torch.save(torch.nn.Linear(2, 2).state_dict(), file)
    with pytest.raises(ValueError, match="ve.models.wrap"):
        ve.models.load(tmp_path, cells())
