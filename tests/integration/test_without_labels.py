import numpy as np
import pytest

import vae_eval as ve
from vae_eval.protocol import integration
from vae_eval.protocol.judge import Judge


@pytest.fixture(scope="module")
def cells():
    """Two batches, of which only one has the first type, with an integrated and an unintegrated embedding."""
    adata = ve.datasets.simulate_counts(1500, 200, n_types=4, n_batches=2, type_effect=0.8)
    adata = adata[(adata.obs["cell_type"] != "type_0") | (adata.obs["batch"] == "batch_0")].copy()
    rng = np.random.default_rng(0)
    adata.obsm["integrated"] = 8 * np.eye(4)[adata.obs["cell_type"].cat.codes] + rng.normal(size=(adata.n_obs, 4))
    adata.obsm["apart"] = np.column_stack([adata.obsm["integrated"], 8 * adata.obs["batch"].cat.codes])
    return adata


def unlabelled(adata):
    adata = adata.copy()
    del adata.obs["cell_type"]
    return adata


@pytest.mark.parametrize(("rep", "status"), [("integrated", "pass"), ("apart", "fail")])
def test_populations_stand_in_for_labels(cells, rep, status):
    blind, labelled = (ve.tl.mixing(adata, use_rep=rep) for adata in (unlabelled(cells), cells.copy()))
    assert blind.scores["within_label_mixing"] == pytest.approx(labelled.scores["within_label_mixing"], abs=0.1)
    assert integration.checks(Judge(), blind)[0].status == status


@pytest.mark.parametrize("sample_size", ["all", 500])
def test_scib_gives_the_scores_that_need_no_labels(cells, sample_size):
    blind, labelled = (
        ve.tl.scib(adata, use_rep="integrated", sample_size=sample_size) for adata in (unlabelled(cells), cells.copy())
    )
    defined = ["ilisi", "pcr_comparison"]
    assert list(blind.scores.dropna().index) == [*defined, "shuffled_ilisi"]
    np.testing.assert_allclose(
        blind.scores[defined], labelled.scores[defined], atol=1e-6 if sample_size == "all" else 0.1
    )
    assert "label_key" in blind.notes["bras"]


def test_cells_without_a_batch_form_no_populations(cells):
    adata = unlabelled(cells)
    adata.obs["batch"] = adata.obs["batch"].where(np.arange(adata.n_obs) % 4 > 0)
    assert ve.tl.mixing(adata, use_rep="integrated").params["populations"] < 10
