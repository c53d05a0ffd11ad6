import subprocess
import sys

HEAVY = "{'torch', 'scvi', 'scanpy', 'mudata', 'matplotlib'}"


def run(code):
    subprocess.run([sys.executable, "-c", code], check=True)


def test_importing_loads_nothing_heavy_and_changes_nothing():
    run(
        "import logging, os, sys, warnings\n"
        "state = lambda: (dict(os.environ), list(warnings.filters), list(logging.root.handlers))\n"
        "before = state()\n"
        "import vae_eval\n"
        f"assert state() == before and not ({HEAVY} | {{'numba', 'anndata', 'dask'}}) & set(sys.modules)"
    )


def test_embedding_tools_need_no_torch():
    run(
        "import sys, vae_eval as ve\n"
        "adata = ve.datasets.simulate_counts(300, 30, n_types=2, n_batches=2)\n"
        "ve.tl.probe(adata, use_rep='X'), ve.tl.cluster(adata, use_rep='X'), ve.tl.mixing(adata, use_rep='X')\n"
        "assert not {'torch', 'scvi', 'scanpy', 'mudata'} & set(sys.modules)"
    )


def test_kernels_and_scanpy_work_where_numba_can_cache_nothing():
    run(
        "import tempfile\n"
        "from numba import config\n"
        "def only_in_the_chosen_folder(dir, create=tempfile.TemporaryFile):\n"
        "    if not config.CACHE_DIR or not dir.startswith(config.CACHE_DIR):\n"
        "        raise PermissionError(dir)\n"
        "    return create(dir=dir)\n"
        "config.CACHE_DIR, tempfile.TemporaryFile = '', only_in_the_chosen_folder\n"
        "import vae_eval as ve\n"
        "import vae_eval.metrics.perturbation.wilcoxon\n"
        "assert ve.tl.scib and ve.tl.align and ve.datasets.pbmc().n_obs == 700\n"
        "assert config.CACHE_DIR"
    )
