"""The scIB suite of an embedding."""

import numpy as np

from vae_eval.evaluate.baseline import every_gene_pca
from vae_eval.evaluate.batched import batched
from vae_eval.evaluate.context import Context
from vae_eval.metrics.sampling import SampleSize, scored_size
from vae_eval.metrics.scib_sampled import SampledSuite
from vae_eval.metrics.scib_suite import Suite, allow_for_sampled_axes, scib_scores
from vae_eval.results import Result

_COMPONENTS = 50


def scib(
    context: Context,
    *,
    batch_key: str | None = None,
    label_key: str | None = None,
    unintegrated_rep: str | None = None,
    sample_size: SampleSize = "auto",
) -> Result:
    """Compute the ten scIB metrics and their aggregates."""
    scored_size(context.data.n_obs, sample_size)  # refuses before any work
    result = Result("scib", {"unintegrated_rep": unintegrated_rep, "sample_size": sample_size})
    chosen = batched(context, batch_key, label_key, result, need_labels=True)
    cells = chosen.cells(context.embedding)
    unintegrated: np.ndarray | str
    if unintegrated_rep is not None:
        unintegrated = context.stored_embedding(unintegrated_rep).subset(chosen.keep).values
    elif (pca := every_gene_pca(context, _COMPONENTS)) is None:
        unintegrated = (
            "X is missing, constant or not finite, so there is no PCA to compare with. Pass unintegrated_rep."
        )
    else:
        unintegrated = pca.subset(chosen.keep).values
    sample = chosen.sample(sample_size)
    if sample.whole:
        scib_scores(Suite(cells, context.rng("scib"), unintegrated, result.notes), result)
    else:
        context.sizes["cells scored for scIB"] = len(sample)
        result.notes["sample_size"] = (
            f"{len(sample):,} cells, with small labels and batches represented, were scored against all "
            f"{len(cells):,}. kbet_per_label and graph_connectivity rest on an approximate graph of all cells. The "
            "intervals are for the exact values, which sample_size='all' gives. k-means, BRAS and PCR use every cell."
        )
        scib_scores(SampledSuite(cells, context.rng("scib"), unintegrated, result.notes, sample), result)
    if not isinstance(unintegrated, str) and (fitted := context.sizes.get("cells that fit the PCA")):
        allow_for_sampled_axes(cells, unintegrated, int(chosen.keep[:fitted].sum()), result)
        result.notes["unintegrated_rep"] = (
            f"pcr_comparison is against a PCA of X whose axes were fitted on {fitted:,} random cells. That tends "
            "to raise it a little, and the intervals allow for it. For exact values, pass unintegrated_rep."
        )
    return result
