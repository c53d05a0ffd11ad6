import anndata
import numpy as np
import pytest
import scvi
from scvi.model import SCANVI, SCVI

import vae_eval as ve
from vae_eval.models.resolve import adapter_for

TRAINING_FLAGS = {"undertrained", "overfitting", "prior_mismatch", "dispersion_mismatch", "mode_collapse"}


def train(model, epochs):
    plan = {"lr": 1e-2, "n_epochs_kl_warmup": 3}
    model.train(epochs, train_size=0.7, plan_kwargs=plan, accelerator="cpu", enable_progress_bar=False)
    return model


@pytest.fixture(scope="module")
def atlas(_cells):
    """A model of a reference that lacks `type_0`."""
    scvi.settings.seed = 0
    reference = _cells[(_cells.obs["role"] == "atlas") & (_cells.obs["cell_type"] != "type_0")].copy()
    SCVI.setup_anndata(reference, batch_key="batch")
    return train(SCVI(reference, n_hidden=32, n_latent=5, gene_likelihood="nb"), 30)


def mapped(atlas, query):
    scvi.settings.seed = 0
    model = train(type(atlas).load_query_data(query, atlas, accelerator="cpu"), 5)
    return anndata.concat([atlas.adata, query]), model


def test_gates_blame_the_reference_and_name_padded_genes(atlas, complete):
    query = complete[(complete.obs["role"] == "query") & (complete.obs["cell_type"] == "type_0"), 6:].copy()
    SCVI.prepare_query_anndata(query, atlas)
    both, model = mapped(atlas, query)
    for adata, status in ((both, "unfit"), (query, "limited")):
        verdict = ve.tl.gates(adata, model)
        assert verdict.status == "fail" and verdict.uses.loc["mapping", "status"] == status
        assert verdict.flags["flag"][0] == "reference_mismatch" and not TRAINING_FLAGS & set(verdict.flags["flag"])
        assert "epochs" not in verdict.next_step and not verdict.code
        assert set(verdict.parts["mapping"].padded_genes.index) == set(complete.var_names[:6])


def test_a_query_that_fits_is_known_as_one_also_after_saving(atlas, complete, tmp_path):
    query = complete[(complete.obs["role"] == "query") & (complete.obs["cell_type"] != "type_0")].copy()
    both, model = mapped(atlas, query)
    assert ve.tl.gates(both, model, stop_early=False).uses.loc["mapping", "status"] == "fit"
    assert "mapping_novel" not in both.obs and len(ve.pl.mapping(both, "gates").axes) == 3
    expected = ve.tl.mapping(both, model, query_key="role", query="query")
    assert expected.status == "pass"
    model.save(tmp_path, overwrite=True)
    for each in (model, *(SCVI.load(tmp_path, data.copy(), accelerator="cpu") for data in (query, both))):
        assert ve.tl.mapping(both, each).scores.equals(expected.scores)


def test_an_ordinary_model_is_no_query_model(atlas, complete):
    adata = complete[complete.obs["batch"] != "batch_0"].copy()
    adata.obs["batch"] = adata.obs["batch"].cat.set_categories(complete.obs["batch"].cat.categories)
    SCVI.setup_anndata(adata, batch_key="batch")
    for model in (atlas, train(SCVI(adata, n_hidden=32), 3)):
        assert adapter_for(model, model.adata).query_batches is None


def test_scanvi_is_scored_on_labels_that_it_never_saw(atlas, complete):
    reference = atlas.adata.copy()
    reference.obs["given"] = reference.obs["cell_type"].astype(str)
    semi = train(SCANVI.from_scvi_model(atlas, "Unknown", "given", adata=reference), 8)
    query = complete[complete.obs["role"] == "query"].copy()
    seen = np.arange(query.n_obs) % 2 == 0
    seen &= query.obs["cell_type"] != "type_0"
    query.obs["given"] = query.obs["cell_type"].astype(str).where(seen, "Unknown")
    both, model = mapped(semi, query)
    scores = ve.tl.mapping(both, model, label_key="cell_type").scores

    held_out = ~seen.to_numpy() | ~np.isin(np.arange(query.n_obs), model.train_indices)
    chances = model.predict(soft=True)[held_out]
    right = chances.idxmax(axis=1) == query.obs["cell_type"][held_out].astype(str)
    assert scores["classifier_accuracy"] == pytest.approx(right.mean()) and right.mean() < 0.8
    bins = (chances.max(axis=1) * 10).clip(upper=9).astype(int)
    error = (chances.max(axis=1) - right).groupby(bins).sum().abs().sum() / len(right)
    assert scores["classifier_calibration_error"] == pytest.approx(error, abs=1e-3)
