"""The scIB suite of an embedding."""

import numpy as np

from vae_eval.evaluate.baseline import every_gene_pca
from vae_eval.evaluate.batched import batched
from vae_eval.evaluate.context import Context
from vae_eval.metrics.scib_suite import allow_for_sampled_axes, scib_scores
from vae_eval.results import Result

_COMPONENTS = 50


def scib(
    context: Context, *, batch_key: str | None = None, label_key: str | None = None, unintegrated_rep: str | None = None
) -> Result:
    """Compute the ten scIB metrics and their aggregates."""
    result = Result("scib", {"unintegrated_rep": unintegrated_rep})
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
    scib_scores(cells, unintegrated, context.rng("scib"), result)
    if not isinstance(unintegrated, str) and (fitted := context.sizes.get("cells that fit the PCA")):
        allow_for_sampled_axes(cells, unintegrated, int(chosen.keep[:fitted].sum()), result)
        result.notes["unintegrated_rep"] = (
            f"pcr_comparison is against a PCA of X whose axes were fitted on {fitted:,} random cells. That tends "
            "to raise it a little, and the intervals allow for it. For exact values, pass unintegrated_rep."
        )
    return result
