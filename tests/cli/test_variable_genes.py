import numpy as np
import pytest
import scanpy as sc

import vae_eval as ve


def test_the_genes_are_scanpys_on_the_training_cells_plus_the_targets():
    adata = ve.datasets.simulate_counts(300, 2600, depth=5000)
    ve.pp.split(adata)
    train = adata[adata.obs["split"] == "train"].copy()
    sc.pp.normalize_total(train)
    sc.pp.log1p(train)
    sc.pp.highly_variable_genes(train, n_top_genes=2000, subset=True)
    genes = ve.pp.variable_genes(adata)
    assert len(genes) == 2000 and genes.isin(train.var_names).mean() > 0.995

    target = adata.var_names.difference(genes)[0]
    adata.obs["guide"] = np.resize(["control", target, f"{target}+unmeasured"], adata.n_obs)
    assert list(ve.pp.variable_genes(adata, perturbation_key="guide").difference(genes)) == [target]


def test_data_without_training_cells_are_refused():
    adata = ve.datasets.simulate_counts(30, 10)
    adata.obs["split"] = "test"
    with pytest.raises(ValueError, match="split"):
        ve.pp.variable_genes(adata)
