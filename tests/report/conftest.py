import pytest

import vae_eval as ve


@pytest.fixture(scope="session")
def labels():
    return ["<b>", "$x$", "CD4/CD8", "γδ T", r"$\frac$ & </td><script>alert(1)</script>", "T细胞"]


@pytest.fixture(scope="session")
def judged(labels):
    """Cells with awkward labels, and a verdict on all three gates."""
    adata = ve.datasets.simulate_counts(600, 60, n_types=len(labels), n_batches=2)
    adata.obs["cell_type"] = adata.obs["cell_type"].cat.rename_categories(labels)
    adata.obs["batch"] = adata.obs["batch"].cat.rename_categories(["<i>day 1", "$2 $"])
    adata.var_names = [f"<u>${place}$" for place in range(adata.n_vars)]
    model = ve.models.CVAE.train(adata, batch_key="batch", epochs=2)
    ve.tl.gates(adata, model, stop_early=False, preset="smoke", key_added="<em>run")
    return adata


@pytest.fixture(scope="session")
def page(judged, tmp_path_factory):
    path = tmp_path_factory.mktemp("report") / "verdict.html"
    ve.report(judged, path)
    return path
