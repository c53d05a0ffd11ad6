"""The probe and the clustering of a sound and a collapsed scVI model on each tuning data set of the zoo.

python -m benchmarks.probe_real
"""

import vae_eval as ve
from benchmarks.zoo import recipes, training


def main():
    """Print a Markdown table, training any model that the cache lacks."""
    ve.settings.progress = False
    rows = [
        "| Data | Model | Macro-F1 | Plain PCA | Scaled PCA | Gain (95% interval) | NMI | PCA's NMI |",
        "|---" * 8 + "|",
    ]
    for dataset in (dataset for dataset in recipes.DATASETS if dataset.tuning):
        for recipe in (recipe for recipe in recipes.RECIPES if recipe.name in ("nb", "collapsed")):
            adata, model = training.load(dataset, recipe)[:2]
            probe, cluster = ve.tl.probe(adata, model), ve.tl.cluster(adata, model)
            f1 = [f"{probe.scores[f'{prefix}macro_f1']:.3f}" for prefix in ("", "plain_pca_", "scaled_pca_")]
            gain = "{:+.3f} ({:+.3f} to {:+.3f})".format(*probe.estimates["macro_f1_gain"])
            nmi = [f"{cluster.scores[name]:.2f}" for name in ("nmi", "pca_nmi")]
            rows.append(f"| {' | '.join([f'`{dataset.name}`', recipe.name, *f1, gain, *nmi])} |")
    print("\n".join(rows))


if __name__ == "__main__":
    main()
