"""The default protocol, and IWAE alone, against the same numbers from scvi-tools, scikit-learn and scanpy.

python -m benchmarks.protocol gates --cells 3000 30000 [--unlabelled]
python -m benchmarks.protocol iwae | genes | first
"""

import argparse
import functools
import logging
import multiprocessing
import os
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import scvi

import vae_eval as ve
from benchmarks import by_hand
from benchmarks.timing import best_of, report

N_GENES = 2000


def trained(n_cells, likelihood, steps=400, *, n_genes=N_GENES, labelled=True):
    """Train scVI briefly on simulated counts. The time to evaluate a model does not depend on how good it is."""
    adata = ve.datasets.simulate_counts(
        n_cells, n_genes, n_types=10, n_batches=1 if labelled else 4, type_effect=0.25, depth=1500
    )
    if not labelled:
        del adata.obs["cell_type"]
    scvi.settings.seed = 0
    scvi.model.SCVI.setup_anndata(adata, batch_key=None if labelled else "batch")
    model = scvi.model.SCVI(adata, gene_likelihood=likelihood)
    epochs = max(2, round(steps * 128 / n_cells))
    model.train(max_epochs=epochs, plan_kwargs={"n_epochs_kl_warmup": 1, "lr": 0.01}, enable_progress_bar=False)
    return adata, model


def iwae(n_samples=200):
    """Time the whole of `tl.intrinsic` against `get_marginal_ll` alone, at the best of its batch settings."""
    for likelihood in ("nb", "zinb", "poisson"):
        adata, model = trained(5120, likelihood, steps=80)
        rows = model.validation_indices
        ours, whole, value = ours_iwae(adata, model, rows, n_samples)

        def peer(cells, size, per_pass, model=model):
            return model.get_marginal_ll(
                indices=cells,
                n_mc_samples=n_samples,
                batch_size=size,
                n_mc_samples_per_pass=per_pass,
                return_mean=False,
            )

        settings = [(128, 1), (64, 4), (16, 10), (16, 50), (4, 50), (2, 200)]
        best = min((best_of(functools.partial(peer, rows[:128], *setting), 1)[0], setting) for setting in settings)[1]
        theirs, values = best_of(functools.partial(peer, rows, *best), 2)
        assert abs(value - float(values.mean())) < 0.5, (value, values.mean())
        report(f"IWAE, {likelihood}, {len(rows)} cells, K = {n_samples}, peer at {best}", ours, theirs, 5)
        print(f"  all of tl.intrinsic at that K: {whole:.2f} s")


def ours_iwae(adata, model, rows, n_samples):
    """Return the time for IWAE alone, the time for all of `tl.intrinsic`, and the value."""
    from vae_eval.evaluate.setup.arguments import resolve
    from vae_eval.models.passes import cell_scores

    alone, _ = best_of(lambda: cell_scores(resolve(adata, model).inputs, rows, n_samples, np.random.default_rng(0)))
    whole, result = best_of(lambda: ve.tl.intrinsic(adata, model, n_importance_samples=n_samples), 2)
    return alone, whole, result.scores["iwae"]


def gates(n_cells, *, labelled):
    """Time all of `tl.gates` against `by_hand.scores`, and check that they agree. Without labels there are batches."""
    adata, model = trained(n_cells, "zinb", labelled=labelled)
    first, _ = best_of(lambda: ve.tl.gates(adata, model, stop_early=False), 1)
    ours, verdict = best_of(lambda: ve.tl.gates(adata, model, stop_early=False), 2)
    theirs, expected = best_of(lambda: by_hand.scores(adata, model), 2)
    for name, (value, tolerance) in expected.items():
        print(f"  {name}: {verdict.scores[name]:.3f} against {value:.3f}")
        assert abs(verdict.scores[name] - value) <= tolerance, name
    kind = "with labels" if labelled else "in batches, without labels"
    report(f"Default protocol, {n_cells:,} cells {kind} (first call {first:.2f} s)", ours, theirs, 8)


def genes():
    """Time the verdict of a model of 13,000 genes against that of one of 1,200."""
    seconds = []
    for n_genes in (13_000, 1_200):
        adata, model = trained(3000, "nb", steps=120, n_genes=n_genes)
        seconds.append(best_of(functools.partial(ve.tl.gates, adata, model, stop_early=False))[0])
    print(f"13,000 genes against 1,200: {seconds[0]:.2f} s against {seconds[1]:.2f} s, {seconds[0] / seconds[1]:.1f}x")


def first():
    """Time the first verdict after installing, in a new process that has an empty cache of compiled kernels."""
    with tempfile.TemporaryDirectory() as folder:
        trained(3000, "zinb", steps=120)[1].save(f"{folder}/model", save_anndata=True)
        os.environ["NUMBA_CACHE_DIR"] = folder
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            cold, warm = fresh.submit(two_verdicts, f"{folder}/model").result()
    print(f"First verdict after installing: {cold:.1f} s, {cold - warm:.1f} s more than a warm one")


def two_verdicts(folder):
    """Return the times of this process's first and second verdict."""
    model, ve.settings.progress = scvi.model.SCVI.load(folder), False
    return [best_of(lambda: ve.tl.gates(model.adata, model, stop_early=False), 1)[0] for _ in range(2)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["gates", "iwae", "genes", "first"])
    parser.add_argument("--cells", type=int, nargs="+", default=[3000, 30_000])
    parser.add_argument("--unlabelled", action="store_true", help="four batches, and no cell types")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    scvi.settings.verbosity = logging.ERROR
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    ve.settings.progress = False
    if arguments.task == "gates":
        for n_cells in arguments.cells:
            gates(n_cells, labelled=not arguments.unlabelled)
    else:
        {"iwae": iwae, "genes": genes, "first": first}[arguments.task]()
