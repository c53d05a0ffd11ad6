"""`datasets.pbmc`."""

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from vae_eval._compiling import import_compiling


def pbmc() -> AnnData:
    """Return raw counts of 700 real blood cells in 765 genes, without a download.

    They are recovered from the normalised copy of 10x Genomics' 68k PBMC data (Zheng et al. 2017) in scanpy.

    Returns
    -------
    Sparse counts. `obs["cell_type"]` holds that study's labels, from matching each cell to sorted populations.

    Examples
    --------
    >>> ve.datasets.pbmc().shape
    (700, 765)
    """
    source = import_compiling("scanpy").datasets.pbmc68k_reduced()
    shares = np.expm1(sparse.csr_matrix(source.raw.X).toarray()) / 1e4
    counts = np.rint(shares * source.obs["n_counts"].to_numpy()[:, None]).astype(np.float32)
    obs = pd.DataFrame({"cell_type": source.obs["bulk_labels"]}).rename_axis(None)
    return AnnData(sparse.csr_matrix(counts), obs, pd.DataFrame(index=source.raw.var_names.rename(None)))
