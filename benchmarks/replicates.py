"""How often `tl.compare` calls seeds of one setting different, and whether it tells Poisson from negative binomial.

    python -m benchmarks.replicates [--small]
    python -m benchmarks.replicates --settings  # the manual's choice of latent size and likelihood

The seeds differ in their weights and in their held-out cells. Each run is scored once, and the runs are then grouped
in every way into two candidates. The allowances for single runs are about the largest differences on Kang.
"""

import argparse
import functools
import itertools
import logging
import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
import scvi

import vae_eval as ve
from benchmarks import real_data
from benchmarks.zoo import training
from benchmarks.zoo.recipes import DATASETS, RECIPES, Recipe
from vae_eval._call import one_call
from vae_eval.evaluate.comparison.candidates import Candidate
from vae_eval.evaluate.comparison.choice import Choice, check_structure
from vae_eval.evaluate.comparison.compare import compare
from vae_eval.evaluate.comparison.ranking import Ranking
from vae_eval.evaluate.comparison.runs import resolve_runs
from vae_eval.evaluate.perturbation.inputs.reading import Options
from vae_eval.evaluate.setup.arguments import resolve

SEEDS = {
    "kang2018_ifnb": {"nb": 8, "poisson": 3},
    "teaseq_pbmc_rna_protein": {"nb": 6},
    "cellbench_lung_lines": {"nb": 6},
}
SIZES = ((1, 1), (2, 1), (2, 2), (3, 2), (3, 3))


def small_model(dataset, recipe):
    """Return 1,200 cells by 500 genes and a model of them, which is trained in seconds and then kept."""
    adata, folder = small_data(dataset).copy(), training.CACHE.with_name("replicates") / dataset.name / recipe.name
    if not folder.exists():
        scvi.settings.seed = recipe.seed
        scvi.model.SCVI.setup_anndata(adata, batch_key=dataset.batch)
        model = scvi.model.SCVI(adata, **recipe.model)
        plan = {"n_epochs_kl_warmup": 20, "lr": 0.003}
        model.train(max_epochs=60, train_size=0.8, plan_kwargs=plan, enable_progress_bar=False)
        model.save(folder)
    return adata, scvi.model.SCVI.load(folder, adata)


@functools.cache
def small_data(dataset):
    """Draw the cells and choose the genes of the small models."""
    adata = training.split(dataset)[0]
    return real_data.variable_genes(adata[np.random.default_rng(0).permutation(adata.n_obs)[:1200]], 500)


def scored_runs(name, load):
    """Return the runs of each recipe with their scores, and the names of those."""
    dataset, models = next(d for d in DATASETS if d.name == name), {}
    for recipe in (recipe for recipe in RECIPES if recipe.name in SEEDS[name]):
        for seed in range(SEEDS[name][recipe.name]):
            seeded = replace(recipe, name=f"{recipe.name}_seed{seed}", seed=seed)
            adata, models[seeded.name] = load(dataset, seeded)[:2]
    with one_call():
        base, runs = resolve_runs(resolve(adata), models, label_key=dataset.label, batch_key=dataset.batch)
        options = Options("counts", None, None, None, 20, None, None)
        result = compare(base, runs, group_key=None, options=options, prediction_values=None)
    runs = [replace(run, setup=None) for run in runs]
    by_recipe = {recipe: [run for run in runs if run.name.startswith(recipe)] for recipe in SEEDS[name]}
    return by_recipe, list(result.per_score.index.unique("score"))


def outcome(first, second, scores):
    """Say whether any score parts two lists of runs, and whether the second is called worse."""
    pair = [Candidate(list(first)), Candidate(list(second))]
    lost, ranking = check_structure(pair), Ranking(pair, scores)
    differ = bool(lost) or any(ranking.leads(*order, score) for order in (pair, pair[::-1]) for score in scores)
    return differ, Choice(ranking, lost).standings[pair[1]] == "worse"


def rates(runs, scores):
    """Tabulate the outcomes by the sizes of the two lists."""
    rows = []
    for n, m in SIZES:
        for first in itertools.combinations(runs["nb"], n):
            for recipe, pool in runs.items():
                for second in itertools.combinations([run for run in pool if run not in first], m):
                    if recipe != "nb" or n != m or first[0].name < second[0].name:
                        rows.append((f"nb against {recipe}", f"{n} and {m}", *outcome(first, second, scores)))
    table = pd.DataFrame(rows, columns=["comparison", "runs", "different", "worse"]).groupby(["comparison", "runs"])
    return table.mean().round(3).assign(n=table.size())


def settings():
    """Print the comparison of four settings on Kang, with three small models of each."""
    dataset, candidates = next(d for d in DATASETS if d.name == "kang2018_ifnb"), {}
    for n_latent, likelihood in ((2, "nb"), (10, "nb"), (30, "nb"), (10, "poisson")):
        name, model = (
            f"{likelihood}{n_latent}".removesuffix("10"),
            {"n_latent": n_latent, "gene_likelihood": likelihood},
        )
        recipes = [Recipe(f"{name}_seed{seed}", model=model, seed=seed) for seed in range(3)]
        candidates[f"{likelihood}, {n_latent}"] = [small_model(dataset, recipe)[1] for recipe in recipes]
    print(ve.tl.compare(small_data(dataset), candidates, label_key=dataset.label, batch_key=dataset.batch))


def main(small):
    """Print the rates, and the standard deviation of each score between the seeds."""
    for name in SEEDS:
        runs, scores = scored_runs(name, small_model if small else training.load)
        spread = pd.DataFrame([run.result.scores[scores] for run in runs["nb"]]).agg(["mean", "std"]).T
        print(name, rates(runs, scores).to_string(), spread.round(3).to_string(), sep="\n\n", end="\n\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--small", action="store_true", help="train small models, in place of the zoo's")
    parser.add_argument("--settings", action="store_true", help="compare settings of small models instead")
    arguments = parser.parse_args()
    ve.settings.progress = False
    warnings.simplefilter("ignore")
    logging.getLogger("scvi").setLevel(logging.ERROR)
    settings() if arguments.settings else main(arguments.small)
