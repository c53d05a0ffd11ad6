"""Hold `tl.differential` against known fold changes and against scvi-tools.

python -m benchmarks.differential [truth] [peers] [kang]
"""

import sys
import time
import warnings
from dataclasses import dataclass

import anndata as ad
import numpy as np
import pandas as pd
import torch
from scipy import sparse, special, stats

import vae_eval as ve
from benchmarks.timing import best_of, report
from vae_eval._call import one_call
from vae_eval.evaluate.differential.criticism import record_criticism
from vae_eval.evaluate.differential.evaluation import differential
from vae_eval.evaluate.setup.arguments import resolve
from vae_eval.kernels.threads import serial_blas

THETA = 5.0
FAULTS = ("none", "noisy", "exaggerated", "few invented", "many invented", "flipped", "shuffled", "unexpressed")
DESIGNS = {
    "3,000 cells": {},
    "600 cells": {"n_cells": 600},
    "depth 100": {"depth": 100},
    "600 cells, depth 100": {"n_cells": 600, "depth": 100},
    "a rare group": {"shares": (0.6, 0.25, 0.12, 0.03)},
    "two groups": {"shares": (0.5, 0.5)},
    "graded changes": {"graded": True},
}


@dataclass
class Screen:
    """Counts whose log expression is a group's row of `logits` plus states. The last 5% of genes are unexpressed."""

    adata: ad.AnnData
    logits: np.ndarray
    loadings: np.ndarray

    def faulty(self, fault, rng=0):
        """Return the logits of a decoder with this fault."""
        rng, centre = np.random.default_rng(rng), np.median(self.logits, axis=0)
        effects, expressed = self.logits - centre, centre > -20
        invented = rng.choice([-1, 1], effects.shape) * rng.uniform(0.6, 1.4, effects.shape)
        chosen = {"few invented": 0.04, "many invented": 0.2}.get(fault, 0) > rng.random(effects.shape)
        effects = effects + invented * (chosen & expressed)
        if fault == "noisy":
            effects = effects + rng.normal(0, 0.3, effects.shape)
        elif fault == "exaggerated":
            effects = effects * 2.5
        elif fault == "flipped":
            effects[:, ::3] *= -1
        elif fault == "shuffled":
            effects[:, expressed] = rng.permutation(effects[:, expressed], axis=1)
        elif fault == "unexpressed":
            centre, effects = np.where(expressed, centre, -2), np.where(expressed, effects, invented)
        return centre + effects

    def model(self, logits):
        """Wrap a decoder that is told each cell's group, and draws its states from their prior."""
        table, loadings = (torch.tensor(each, dtype=torch.float32) for each in (logits, self.loadings))

        def decode(z, covariates, library):
            log_mean = (table[covariates["code"].ravel().long()] + z @ loadings).log_softmax(dim=1) + library.log()
            return torch.distributions.NegativeBinomial(THETA, logits=log_mean - np.log(THETA), validate_args=False)

        return ve.models.wrap(
            lambda x, _: torch.distributions.Normal(torch.zeros(len(x), len(loadings)), 1.0),
            decode,
            var_names=self.adata.var_names,
            covariates=["code"],
            train_cells=self.adata.obs_names[self.adata.obs["split"] == "train"],
        )

    def true_rate(self, logits, n_pairs=3000):
        """Make the calls by brute force, and return their number and the share that truly change by under 0.25."""
        rng, codes = np.random.default_rng(0), self.adata.obs["code"].to_numpy()
        false = []
        for group in range(1 if len(logits) == 2 else len(logits)):
            sides = [rng.choice(codes[cells], n_pairs) for cells in (codes == group, codes != group)]
            states = [rng.normal(size=(n_pairs, len(self.loadings))) @ self.loadings for _ in sides]
            decoded, true = (
                [
                    special.softmax(table[side] + state, axis=1) + 1e-10
                    for side, state in zip(sides, states, strict=True)
                ]
                for table in (logits, self.logits)
            )
            changes = np.log2(decoded[0] / decoded[1])
            up, down = (changes >= 0.25).mean(axis=0), (changes < -0.25).mean(axis=0)
            order = np.argsort(-np.maximum(up, down))
            calls = order[np.cumsum(1 - np.maximum(up, down)[order]) / np.arange(1, len(up) + 1) <= 0.05]
            truth = np.log2(true[0].mean(axis=0) / true[1].mean(axis=0))
            false.extend((np.sign(up - down) * truth < 0.25)[calls])
        return len(false), np.mean(false) if false else np.nan


def simulate(n_cells=3000, n_genes=1000, depth=1500, shares=(0.25,) * 4, graded=False, rng=0):
    """Change a tenth of the genes in each group by 0.8 to 2.5 in log2, or all genes by `graded` amounts."""
    rng, shape = np.random.default_rng(rng), (len(shares), n_genes)
    changes = rng.choice([-1, 0, 1], shape, p=[0.05, 0.9, 0.05]) * rng.uniform(0.8, 2.5, shape)
    logits = rng.normal(0, 1.2, n_genes) + np.log(2) * (rng.normal(0, 0.5, shape) if graded else changes)
    logits[:, n_genes - n_genes // 20 :] = -40
    loadings = rng.normal(0, 0.08, (3, n_genes))
    codes = rng.choice(len(shares), n_cells, p=shares)
    means = special.softmax(logits[codes] + rng.normal(size=(n_cells, 3)) @ loadings, axis=1)
    counts = rng.poisson(rng.gamma(THETA, means * depth * rng.lognormal(0, 0.3, (n_cells, 1)) / THETA))
    obs = pd.DataFrame({"code": codes, "cell_type": [f"type_{code}" for code in codes]})
    obs["split"] = np.where(rng.random(n_cells) < 0.2, "test", "train")
    var = pd.DataFrame(index=[f"gene_{gene}" for gene in range(n_genes)])
    adata = ad.AnnData(sparse.csr_matrix(counts.astype(np.float32)), obs.rename(index="cell_{}".format), var)
    return Screen(adata, logits, loadings)


def truth(n_seeds=3):
    """Print the estimated against the true false call rate, for each design and fault."""
    rows = []
    for design, options in DESIGNS.items():
        for seed in range(n_seeds):
            screen = simulate(**options, rng=seed)
            for fault in FAULTS:
                logits = screen.faulty(fault, seed + 100)
                with one_call():
                    setup = resolve(screen.adata, screen.model(logits), label_key="cell_type", rng=seed)
                    value, low, high = differential(setup, criticism=False).estimates["false_call_rate"]
                n_calls, rate = screen.true_rate(logits)
                rows.append((design, fault, n_calls, rate, value, abs(value - rate), low <= rate <= high))
    table = pd.DataFrame(rows, columns=["design", "fault", "calls", "true", "estimate", "error", "covered"])
    summary = {"calls": "mean", "true": "mean", "estimate": "mean", "error": "max"}
    print(table.groupby(["design", "fault"], sort=False).agg(summary).round(3).to_string())
    print(f"Within 0.05: {(table['error'] <= 0.05).sum()} of {len(table)}. Mean error {table['error'].mean():.3f}.")
    print(f"The interval covers the true rate in {table['covered'].sum()}.")


def criticism_scores(adata, model, groupby, n_samples=5):
    """Return scvi.criticism's scores under our names, made as for a model card."""
    from scvi.criticism import PosteriorPredictiveCheck

    adata = ad.AnnData(adata.X.astype(np.int32), adata.obs.copy(), adata.var)  # scvi-tools 1.4 fails on sparse floats
    check = PosteriorPredictiveCheck(adata, {"model": model}, n_samples=n_samples)
    scores = {}
    for axis, over in (("cell", "features"), ("gene", "cells")):
        check.coefficient_of_variation(over)
        drawn, real = check.metrics[f"cv_{axis}"][["model", "Raw"]].dropna().to_numpy(float).T
        scores[f"{axis}_cv_pearson"] = stats.pearsonr(drawn, real)[0]
        scores[f"{axis}_cv_spearman"] = stats.spearmanr(drawn, real)[0]
        scores[f"{axis}_cv_mae"] = np.abs(drawn - real).mean()
        scores[f"{axis}_cv_r2"] = 1 - np.mean((drawn - real) ** 2) / drawn.var()
    check.differential_expression(de_groupby=groupby, p_val_thresh=0.2)
    names = {"gene_f1": "f1", "roc_auc": "auroc", "pr_auc": "auprc"}
    summary = check.metrics["diff_exp"]["summary"].drop(columns=["group", "model", "n_cells"])
    return pd.concat([pd.Series(scores), summary.astype(float).mean().rename(names).add_prefix("marker_")])


def zoo_model(dataset):
    """Return a data set of the zoo with its sound model."""
    from benchmarks.zoo import recipes, training

    return training.load(next(each for each in recipes.DATASETS if each.name == dataset), recipes.RECIPES[0])[:2]


def peers(n_seeds=5):
    """Print scvi.criticism's scores beside ours, with their Monte Carlo error, and both times."""
    adata, model = zoo_model("pbmc_zheng2017_facs")
    ours = pd.DataFrame([ve.tl.differential(adata, model, rng=seed).scores for seed in range(n_seeds)])
    seconds, _ = best_of(lambda: ve.tl.differential(adata, model))
    their_seconds, theirs = best_of(lambda: criticism_scores(adata, model, "cell_type"), repeats=2)
    table = pd.DataFrame({"scvi-tools": theirs, "ours": ours.mean(), "sd of one run": ours.std()}).loc[theirs.index]
    print(table.round(4).to_string())
    report(f"The whole tool, on {adata.n_obs:,} cells and {adata.n_vars:,} genes", seconds, their_seconds, target=10)
    report("Its criticism scores alone", best_of(lambda: criticism_alone(adata, model))[0], their_seconds, target=10)


@one_call()
def criticism_alone(adata, model):
    """Compute what scvi.criticism does and no more, from the checks of the input on."""
    setup, result = resolve(adata, model, label_key="cell_type"), ve.results.Result("differential")
    with serial_blas():
        record_criticism(setup, result, "X", setup.inputs.measured, setup.labels)
    return result


def kang():
    """Compare stimulated with control B cells, here and by scvi-tools."""
    adata, model = zoo_model("kang2018_ifnb")
    cells = adata[adata.obs["cell_type"] == "B"].copy()
    result = ve.tl.differential(cells, model, groupby="condition")
    print(result, result.unsupported, sep="\n")
    start = time.perf_counter()
    table = model.differential_expression(cells, "condition", ["stimulated"], "control", mode="change", silent=True)
    calls = table[table["is_de_fdr_0.05"]]
    without = (calls["raw_mean1"] + calls["raw_mean2"] == 0).sum()
    print(f"scvi-tools calls {len(calls)} genes, {without} without counts, in {time.perf_counter() - start:.1f} s.")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    ve.settings.progress = False
    for part in sys.argv[1:] or ("truth", "peers", "kang"):
        {"truth": truth, "peers": peers, "kang": kang}[part]()
