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
