"""Check `suite="vcc"` against cell-eval2, and time both.

python -m benchmarks.perturbation_vcc [--cells 25000] [--genes 2000] [--perturbations 100] [--total]

Our time is that of the whole call: the verdict, the six scores, the baseline, five split halves and the intervals.
cell-eval2's is that of the six scores alone. `--total` also runs its baseline and halves, to check the total.
"""

import argparse
import contextlib
import io
import logging
import tempfile
import warnings
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd

import vae_eval as ve
from benchmarks.timing import best_of, report

KEY, CONTROL = "target", "non-targeting"
TOLERANCE = 0.005


def challenge_files(n_cells, n_genes, n_perturbations, **options):
    """Simulate real cells of single perturbations, and predicted ones around shifts that are partly right."""
    sizes = {"n_cells": 9 * n_cells // 10 // n_perturbations, "n_controls": n_cells // 10, "library": n_genes / 2}
    planted = ve.datasets.simulate_screen(n_singles=n_perturbations, n_doubles=0, n_null=0, n_genes=n_genes, n_cells=1)
    true = planted.varm["shifts"].T
    guessed = 0.5 * true + 0.6 * np.roll(true.to_numpy(), 1, axis=0)
    shifts = pd.concat([true, guessed.rename(index="predicted {}".format)])
    both = ve.datasets.simulate_screen(shifts=shifts, **sizes | options)
    labels = both.obs.pop("perturbation").astype(str)
    both.obs[KEY] = pd.Categorical(labels.str.removeprefix("predicted ").replace("control", CONTROL))
    is_predicted = labels.str.startswith("predicted").to_numpy()
    return tuple(
        ad.AnnData(both.X[rows], both.obs[rows], both.var)
        for rows in (~is_predicted, is_predicted | (labels == "control").to_numpy())
    )


def ours(real, predicted):
    """Return the challenge's scores by cell-eval2's names."""
    scores = ve.tl.perturb_response(real, predictions=predicted, perturbation_key=KEY, suite="vcc").scores
    return scores[scores.index.str.startswith("vcc.")].rename(lambda name: name.removeprefix("vcc."))


def theirs(real, predicted, total=False):
    """Return cell-eval2's six scores and, if asked, its total."""
    import cell_eval2
    from cell_eval2 import baseline, competition, real_bundle, run

    config = cell_eval2.EvalConfig.from_preset("vcc2026")
    with contextlib.redirect_stderr(io.StringIO()), tempfile.TemporaryDirectory() as folder:
        table = cell_eval2.compute_metrics(predicted, real, config=config)
        summary = cell_eval2.aggregate_metrics_wide(table, metrics=run.metric_output_names(config))
        means = next(row for row in summary.to_dicts() if row["statistic"] == "mean")
        scores = pd.Series({name: means[name] for name in competition.competition_members()})
        if total:
            profile = baseline.generic_response_profile(real, pert_col=KEY, control=CONTROL)
            generic = baseline.build_baseline_prediction(profile, real, pert_col=KEY, control=CONTROL)
            bundle = str(Path(folder) / "bundle")
            real_bundle.build_real_bundle(real, generic, config=config, outdir=bundle, bundle_id="benchmark")
            meta = baseline.build_run_meta(config, real, predicted)
            scaled = cell_eval2.score_metrics(summary, real_bundle=bundle, user_meta=meta).to_dicts()
            scores["total"] = next(row["from_replicate"] for row in scaled if row["metric"] == "avg_score")
    return scores


def main():
    """Run the benchmark."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", type=int, default=25_000)
    parser.add_argument("--genes", type=int, default=2000)
    parser.add_argument("--perturbations", type=int, default=100)
    parser.add_argument("--total", action="store_true")
    arguments = parser.parse_args()
    ve.settings.progress = False
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)

    small = challenge_files(1000, 200, 5)
    ours(*small), theirs(*small)  # both compile kernels
    real, predicted = challenge_files(arguments.cells, arguments.genes, arguments.perturbations)
    print(f"{real.n_obs:,} cells × {real.n_vars:,} genes, {real.X.nnz / 1e6:.0f} million non-zero values a side")
    our_time, our_scores = best_of(lambda: ours(real, predicted), 1)
    their_time, their_scores = best_of(lambda: theirs(real, predicted, arguments.total), 1)
    table = pd.DataFrame({"vae-eval": our_scores, "cell-eval2": their_scores}).dropna()
    print(table.assign(difference=table["vae-eval"] - table["cell-eval2"]).round(6))
    np.testing.assert_allclose(table["vae-eval"], table["cell-eval2"], atol=TOLERANCE, rtol=0)
    report("The challenge's suite, against cell-eval2" + " with its total" * arguments.total, our_time, their_time, 10)


if __name__ == "__main__":
    main()
