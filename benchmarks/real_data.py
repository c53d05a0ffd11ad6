"""The public data sets that the benchmarks and tests read, where they are present."""

import os
from pathlib import Path

import anndata as ad

FOLDER = Path(os.environ.get("VAE_EVAL_DATA", Path(__file__).parents[2] / "shared" / "data"))


def read(name):
    """Read `name`.h5ad or `name`.h5mu from the data folder."""
    if (FOLDER / f"{name}.h5mu").exists():
        import mudata

        return mudata.read_h5mu(FOLDER / f"{name}.h5mu")
    return ad.read_h5ad(FOLDER / f"{name}.h5ad")


def variable_genes(adata, n_genes=1200):
    """Keep the most variable genes, as one does before training scVI."""
    import scanpy as sc

    adata = adata[:, (adata.X > 0).sum(axis=0).A1 >= 3].copy()
    if adata.n_vars > n_genes:
        sc.pp.highly_variable_genes(adata, n_top_genes=n_genes, flavor="seurat_v3", subset=True)
    return adata[adata.X.sum(axis=1).A1 > 0].copy()
