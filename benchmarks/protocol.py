"""The default protocol, and IWAE alone, against the same numbers from scvi-tools, scikit-learn and scanpy.

Run as `python -m benchmarks.protocol iwae` or `python -m benchmarks.protocol gates --cells 3000 30000`.
"""

import argparse
import functools
import logging
import warnings

import numpy as np
import scvi

import vae_eval as ve
from benchmarks import by_hand
from benchmarks.timing import best_of, report

N_GENES = 2000


def trained(n_cells, likelihood, steps=400):
    """Train scVI briefly on simulated counts. The time to evaluate a model does not depend on how good it is."""
    adata = ve.datasets.simulate_counts(n_cells, N_GENES, n_types=10, type_effect=0.25, depth=1500)
    scvi.settings.seed = 0
    scvi.model.SCVI.setup_anndata(adata)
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


def gates(n_cells):
    """Time `tl.gates`, run to the end, against `by_hand.scores`, and check that they agree."""
    adata, model = trained(n_cells, "zinb")
    first, _ = best_of(lambda: ve.tl.gates(adata, model, stop_early=False), 1)
    ours, verdict = best_of(lambda: ve.tl.gates(adata, model, stop_early=False), 2)
    theirs, expected = best_of(lambda: by_hand.scores(adata, model), 2)
    for name, (value, tolerance) in expected.items():
        print(f"  {name}: {verdict.scores[name]:.3f} against {value:.3f}")
        assert abs(verdict.scores[name] - value) <= tolerance, name
    report(f"Default protocol, {n_cells:,} cells (first call {first:.2f} s)", ours, theirs, 5)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["iwae", "gates"])
    parser.add_argument("--cells", type=int, nargs="+", default=[3000, 30_000])
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    scvi.settings.verbosity = logging.ERROR
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    ve.settings.progress = False
    if arguments.task == "iwae":
        iwae()
    else:
        for n_cells in arguments.cells:
            gates(n_cells)
