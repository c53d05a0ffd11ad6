import anndata as ad
import dask.array
import numpy as np
import pytest

import vae_eval as ve

pytestmark = pytest.mark.filterwarnings("ignore")


def opened(adata, how, folder):
    if how == "dask":
        adata.X = dask.array.from_array(adata.X, chunks=(250, -1), asarray=False)
        return adata
    if how == "lazy zarr":
        adata.write_zarr(folder / "data.zarr")
        return ad.experimental.read_lazy(folder / "data.zarr")
    adata.X = {"backed csr": adata.X, "backed csc": adata.X.tocsc(), "backed dense": adata.X.toarray()}[how]
    adata.write_h5ad(folder / "data.h5ad")
    return ad.read_h5ad(folder / "data.h5ad", backed="r")


@pytest.mark.parametrize("how", ["backed csr", "backed csc", "backed dense", "dask", "lazy zarr"])
def test_data_on_disk_give_the_results_of_data_in_memory(adata, model, how, tmp_path):
    adata.obs["batch"] = np.arange(adata.n_obs) % 2
    expected = ve.tl.gates(adata.copy(), model, preset="smoke", stop_early=False)
    found = ve.tl.gates(opened(adata, how, tmp_path), model, preset="smoke", stop_early=False)
    np.testing.assert_allclose(found.scores, expected.scores, rtol=1e-3, atol=1e-4)
