"""Score the zoo's models on withheld molecules. Run as `python -m benchmarks.molecules_real`."""

import logging
import warnings

import pandas as pd
import scvi

import vae_eval as ve
from benchmarks.zoo import training
from benchmarks.zoo.recipes import DATASETS, RECIPES, SIMULATED

SCORES = {"Decoder": "decoder_advantage", "Latent": "latent_advantage", "Against 30": "pca30_latent_advantage"}


def row(dataset, recipe):
    """Give one model's leads, each with half the width of its interval."""
    adata, model, _ = training.load(dataset, recipe)
    leads = ve.tl.molecules(adata, model, batch_key=dataset.batch).intervals.loc[list(SCORES.values())] * 100
    texts = [f"{lead.value:+.1f}% ± {lead.high - lead.value:.1f}" for lead in leads.itertuples()]
    return {"Data": f"`{dataset.name}`", "Model": recipe.name, **dict(zip(SCORES, texts, strict=True))}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    scvi.settings.verbosity, ve.settings.progress = logging.ERROR, False
    recipes = {recipe.name: recipe for recipe in RECIPES}
    rows = [row(dataset, recipes["nb"]) for dataset in DATASETS if dataset.name != SIMULATED]
    rows += [row(dataset, recipes["type_as_batch"]) for dataset in DATASETS if dataset.tuning and dataset.batch]
    print(pd.DataFrame(rows).to_markdown(index=False))
