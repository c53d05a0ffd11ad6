"""The scIB suite of an embedding."""

from dataclasses import replace

from vae_eval.evaluate.integration.cells import batched_cells
from vae_eval.evaluate.setup.baseline import NO_BASELINE, every_gene_pca
from vae_eval.evaluate.setup.embedding import Embedding
from vae_eval.evaluate.setup.setup import Setup
from vae_eval.evaluate.setup.streams import Stream
from vae_eval.metrics.integration.scib import Suite, allow_for_sampled_axes, scib_scores
from vae_eval.metrics.integration.scib_sampled import SampledSuite
from vae_eval.metrics.stats.sampling import SampleSize, scored_size
from vae_eval.results import Result

_COMPONENTS = 50
_NO_PCA = f"{NO_BASELINE} Or pass unintegrated_rep."


def unintegrated_embedding(setup: Setup, unintegrated_rep: str | None) -> tuple[Embedding | None, int]:
    """Return the cells before integration, once for all candidates, and on how many cells their axes were fitted."""
    cache = setup.shared_cache
    if unintegrated_rep is not None:
        return cache.embedding(unintegrated_rep, setup.cells), len(setup.cells)
    key = ("unintegrated", setup.cells.tobytes())
    return cache.get(key, lambda: every_gene_pca(replace(setup, cache=cache), _COMPONENTS))


def scib(setup: Setup, *, unintegrated_rep: str | None = None, sample_size: SampleSize = "auto") -> Result:
    """Compute the ten scIB metrics and their aggregates or, without labels, the two that need none."""
    scored_size(setup.data.n_obs, sample_size)  # refuses before any work
    result = Result("scib", {"unintegrated_rep": unintegrated_rep, "sample_size": sample_size})
    chosen = batched_cells(setup, result, need_labels=setup.labels is not None)
    if n_seen := int(setup.labels_seen.sum()):
        result.notes["revealed"] = (
            f"The model trained on the labels of {n_seen:,} of these cells, but scIB is defined on all cells. "
            "ve.tl.probe and ve.tl.mixing score only the others."
        )
    cells = chosen.embedded(setup.embedding)
    before, n_fitted = unintegrated_embedding(setup, unintegrated_rep)
    unintegrated = _NO_PCA if before is None else before.subset(chosen.keep).values
    sample = chosen.sample(sample_size)
    if sample.is_complete:
        scib_scores(Suite(cells, setup.rng(Stream.SCIB), unintegrated, result.notes), result)
    else:
        setup.sizes["cells scored for scIB"] = len(sample)
        result.notes["sample_size"] = (
            f"{len(sample):,} cells, with small labels and batches represented, were scored against all "
            f"{len(cells):,}. kbet_per_label and graph_connectivity rest on an approximate graph of all cells. The "
            "intervals are for the exact values, which sample_size='all' gives. k-means, BRAS and PCR use every cell."
        )
        scib_scores(SampledSuite(cells, setup.rng(Stream.SCIB), unintegrated, result.notes, sample), result)
    if not isinstance(unintegrated, str) and n_fitted < len(setup.cells):
        allow_for_sampled_axes(cells, unintegrated, int(chosen.keep[:n_fitted].sum()), result)
        result.notes["unintegrated_rep"] = (
            f"pcr_comparison is against a PCA of X whose axes were fitted on {n_fitted:,} random cells. That tends "
            "to raise it a little, and the intervals allow for it. For exact values, pass unintegrated_rep."
        )
    return result
