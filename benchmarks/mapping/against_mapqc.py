"""`tl.mapping` beside mapQC, which needs three reference samples: nine of SNARE-seq's libraries against three.

python -m benchmarks.mapping.against_mapqc [NEIGHBOURHOODS]
"""

import sys
import time
import warnings

import mapqc
import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

import vae_eval as ve
from benchmarks import real_data, timing
from benchmarks.mapping import cases

QUERY = ["09J", "09K", "09L"]
LEFT_OUT = "Astro"


def main(n_neighbourhoods):
    """Print what each marks, with and without astrocytes in the reference, and the times."""
    warnings.simplefilter("ignore")
    pd.set_option("future.infer_string", False)  # mapQC 0.1.1 fails on the strings of pandas 3
    ve.settings.progress = False
    cells = real_data.read("snare_cortex_rna_atac")["rna"]
    cells.obs["role"] = np.where(cells.obs["batch"].isin(QUERY), "query", "reference")
    for left_out in (cases.COMPLETE, LEFT_OUT):
        adata = cells[(cells.obs["role"] == "query") | (cells.obs["cell_type"] != left_out)].copy()
        in_query = (adata.obs["role"] == "query").to_numpy()
        adata.obsm["latent"] = cases.projected(adata, ~in_query)
        ours, _ = timing.best_of(lambda a=adata: ve.tl.mapping(a, query_key="role", query="query", use_rep="latent"), 2)
        np.random.seed(0)
        start = time.perf_counter()
        mapqc.run_mapqc(
            adata, "latent", "role", "query", "reference", "batch", n_neighbourhoods, k_min=500, k_max=2000,
            exclude_same_study=False, verbose=False,
        )  # fmt: skip
        theirs = time.perf_counter() - start
        obs = adata.obs[in_query]
        missing = obs["cell_type"] == left_out
        print(f"{left_out}: mapQC scored {obs['mapqc_score'].notna().mean():.1%} of the query")
        for name, score, cut in (("vae-eval", obs["mapping_novelty"], 1), ("mapQC", obs["mapqc_score"], 2)):
            line = f"  {name} marks {(score[~missing] > cut).mean():.1%} of the known cells"
            if missing.any():
                auroc = roc_auc_score(missing, score.fillna(0))
                line += f" and {(score[missing] > cut).mean():.1%} of the others, AUROC {auroc:.3f}"
            print(line)
        timing.report(f"  {adata.n_obs:,} cells", ours, theirs, 10)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 100)
