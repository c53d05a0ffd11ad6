"""Time `tl.perturb_response` against cell-eval, and the scores that it shares with cell-eval2 against that.

python -m benchmarks.perturbation [--cells 25000] [--genes 2000] [--perturbations 100] [--peers cell-eval cell-eval2]
"""

import argparse
import logging
import tempfile
import warnings

import numpy as np

import vae_eval as ve
from benchmarks.timing import best_of, report

KEY, CONTROL = "perturbation", "control"
CELL_EVAL2_TOTAL = 50_000


def screens(n_cells, n_genes, n_perturbations):
    """Simulate real cells, and predicted ones as a second draw. A tenth are controls, and half the labels doubles."""
    n_singles = min(n_perturbations // 2, n_genes)
    both = ve.datasets.simulate_screen(
        n_singles=n_singles,
        n_doubles=n_perturbations - n_singles,
        n_null=0,
        n_genes=n_genes,
        n_cells=2 * (9 * n_cells // 10 // n_perturbations),
        n_controls=2 * (n_cells // 10),
        library=n_genes / 2,
    )
    first = (both.obs.groupby(KEY, observed=True).cumcount() % 2 == 0).to_numpy()
    return both[first].copy(), both[~first].copy()


def judge(real, predicted):
    """Judge the predicted cells, with every other double held out."""
    held_out = [label for label in real.obs[KEY].cat.categories if "+" in label][::2]
    return ve.tl.perturb_response(real, predictions=predicted, perturbation_key=KEY, held_out=held_out)


def shared_scores(real, predicted, total):
    """Compute Pearson and cosine discrimination from cells, as cell-eval2 does: against the real controls."""
    true, guessed = (ve.metrics.profiles(adata.X, adata.obs[KEY], total=total) for adata in (real, predicted))
    labels, control = true.index.drop(CONTROL), true.loc[CONTROL].to_numpy()
    true, guessed = (table.loc[labels].to_numpy() - control for table in (true, guessed))
    return labels, ve.metrics.shift_pearson(true, guessed), ve.metrics.discrimination(true, guessed)


def time_cell_eval2(real, predicted):
    """Time the two scores that both compute, with its input checks off, and check that they agree."""
    import cell_eval2

    config = cell_eval2.EvalConfig(
        metrics=["delta_pearson", "pds_cosine"],
        pert_col=KEY,
        control=CONTROL,
        input_type="counts",
        validate_input=False,
        bulk_target_sum=CELL_EVAL2_TOTAL,
        discrimination=cell_eval2.DiscriminationParams(exclude_target_gene=False),
    )
    theirs, table = best_of(lambda: cell_eval2.compute_metrics(predicted, real, config=config), 5)
    labels, *scores = shared_scores(real, predicted, CELL_EVAL2_TOTAL)
    for metric, found in zip(config.metrics, scores, strict=True):
        expected = {row[0]: row[2] for row in table.iter_rows() if row[1] == metric}
        np.testing.assert_allclose(found, [expected[label] for label in labels], atol=1e-4)
    return theirs


def against_cell_eval2(real, predicted, whole):
    """Set the two scores, and then the whole verdict, against cell-eval2."""
    theirs = time_cell_eval2(real, predicted)
    ours, _ = best_of(lambda: shared_scores(real, predicted, CELL_EVAL2_TOTAL), 5)
    report("Pearson and discrimination from cells, against cell-eval2", ours, theirs, 2)
    print(f"For scale, the whole verdict takes {whole / theirs:.1f} times as long as those two scores in cell-eval2.")


def time_cell_eval(real, predicted):
    """Time the `vcc` profile. The cells are log-normalised beforehand, outside the timing."""
    import scanpy as sc
    from cell_eval import MetricsEvaluator, PerturbationAnndataPair
    from cell_eval.metrics import pearson_delta

    real, predicted = real.copy(), predicted.copy()
    for adata in (real, predicted):
        sc.pp.normalize_total(adata, target_sum=1e4)
        sc.pp.log1p(adata)

    def evaluate(real, predicted):
        with tempfile.TemporaryDirectory() as folder:
            evaluator = MetricsEvaluator(predicted, real, control_pert=CONTROL, pert_col=KEY, outdir=f"{folder}/out")
            return evaluator.compute(profile="vcc", write_csv=False)[0]

    few = [CONTROL, *real.obs[KEY].cat.categories[1:3]]
    evaluate(*(adata[adata.obs[KEY].isin(few)].copy() for adata in (real, predicted)))  # compiles its kernels
    theirs, _ = best_of(lambda: evaluate(real, predicted), 1)
    # cell-eval averages logs, so agreement is checked on its own shifts.
    pair = PerturbationAnndataPair(real=real, pred=predicted, pert_col=KEY, control_pert=CONTROL)
    effects = [[bulk.perturbation_effect(side) for bulk in pair.iter_bulk_arrays()] for side in ("real", "pred")]
    np.testing.assert_allclose(ve.metrics.shift_pearson(*effects), list(pearson_delta(pair).values()), atol=1e-4)
    return theirs


def against_cell_eval(real, predicted, whole):
    """Set the whole verdict against cell-eval."""
    theirs = time_cell_eval(real, predicted)
    report("The whole verdict from predicted cells, against cell-eval's vcc profile", whole, theirs, 10)


def main():
    """Run the benchmark."""
    peers = {"cell-eval2": against_cell_eval2, "cell-eval": against_cell_eval}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", type=int, default=25_000)
    parser.add_argument("--genes", type=int, default=2000)
    parser.add_argument("--perturbations", type=int, default=100)
    parser.add_argument("--peers", nargs="*", choices=list(peers), default=list(peers))
    arguments = parser.parse_args()
    ve.settings.progress = False
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)

    real, predicted = screens(arguments.cells, arguments.genes, arguments.perturbations)
    whole, verdict = best_of(lambda: judge(real, predicted))
    assert verdict.per_perturbation["r2"].notna().all() and "interactions" in verdict.tables
    print(
        f"{real.n_obs:,} cells × {real.n_vars:,} genes ({real.X.nnz / np.prod(real.shape):.0%} non-zero): {whole:.3f} s"
    )
    for peer in arguments.peers:
        peers[peer](real, predicted, whole)


if __name__ == "__main__":
    main()
