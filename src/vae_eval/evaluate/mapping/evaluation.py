"""Hold a query against its reference: what is novel, which labels carry over, and how far to trust them."""

from typing import NamedTuple

import numpy as np

from vae_eval.data.labels import Labels
from vae_eval.data.names import listing
from vae_eval.evaluate.mapping import labels, populations
from vae_eval.evaluate.mapping.cells import Cells, choose_cells
from vae_eval.evaluate.mapping.genes import Genes
from vae_eval.evaluate.setup.setup import Setup
from vae_eval.evaluate.setup.streams import Stream
from vae_eval.kernels.neighbors import nearest
from vae_eval.metrics.mapping.matching import FEWEST_REFERENCE_CELLS
from vae_eval.metrics.mapping.novelty import DOUBT, novelty
from vae_eval.metrics.mapping.transfer import CONFIDENT, transfer
from vae_eval.metrics.stats.intervals import of_share
from vae_eval.results import Result
from vae_eval.results.scores import MAPPING

_NO_VALUES = (
    "There are no counts of both reference and query, so only the embedding was judged, which misses more. "
    "Put them in X, or name their layer with layer=."
)
_NO_LABELS = f"Fewer than {FEWEST_REFERENCE_CELLS} reference cells have a label. Name their column with label_key."
_MATCHED_CELLS = 1_000


class Mapped(NamedTuple):
    """A result, and what it says of each query cell."""

    result: Result
    novelty: np.ndarray
    labels: Labels | None = None
    confidence: np.ndarray | None = None


def mapping(setup: Setup) -> Result:
    """Evaluate a mapping as far as the cells allow. Without the reference's, only padded genes can be found."""
    cells = choose_cells(setup)
    if not cells.shortage:
        return map_cells(setup, cells).result
    result = _started(setup, cells, Genes(setup, cells, None))
    result.undefined(["novel_share", "misplaced_share", "confident_accuracy"], cells.shortage)
    return result


def map_cells(setup: Setup, cells: Cells) -> Mapped:
    """Score each query cell, and summarise."""
    latent = setup.cache.embedding(setup.use_rep, cells.rows).values
    reference, query = cells.sides(latent)
    genes = Genes(setup, cells, cells.reference[nearest(reference, 1, query[:_MATCHED_CELLS]).indices[:, 0]])
    expression = genes.pca()
    found = novelty((reference, query), expression, cells.samples.codes)
    result, known = _started(setup, cells, genes), found.score <= 1
    result.params["expression"] = found.expressed is not None
    result.record("novel_share", of_share(1 - known.mean(), len(known)))
    result.record("borderline_share", float((found.score[known] > 1 - DOUBT).sum() / len(known)))
    if found.misplaced is None or not known.any():
        result.undefined(["misplaced_share"], _NO_VALUES if known.any() else "Every query cell is novel.")
    else:
        result.record("misplaced_share", of_share(found.misplaced[known].mean(), int(known.sum())))

    own = transferred = confidence = None
    if (
        setup.labels is not None
        and (voters := setup.labels.take(cells.reference)).sizes.sum() >= FEWEST_REFERENCE_CELLS
    ):
        labelled, voting = voters.codes >= 0, found
        if not labelled.all():  # a type that the reference has, but without labels, must not get another's
            in_expression = expression and (expression[0][labelled], expression[1])
            voting = novelty((reference[labelled], query), in_expression, cells.samples.codes)
            voting = voting._replace(score=np.maximum(voting.score, found.score))
        codes, confidence = transfer(voting, voters.codes[labelled], cells.weights[labelled])
        own, transferred = setup.labels.take(cells.query), Labels(codes, voters.names).take(np.arange(len(codes)))
        result.record("confident_share", of_share((confidence >= CONFIDENT).mean(), len(codes)))
        labels.record_transfer(setup, result, cells, transferred, confidence, known=voters.names)
        by_own = 2 * own.sizes.sum() > len(codes)
        result.params["grouped_by"] = "own" if by_own else "transferred"
        result.tables["per_label"] = populations.by_group(own if by_own else transferred, found.score, "label")
    else:
        result.undefined(["confident_share", *labels.SCORES], _NO_LABELS)
    labels.record_classifier(setup, result, cells, latent)

    table = populations.unexplained(found, cells, genes, own, transferred, setup.rng(Stream.NOVEL_POPULATIONS))
    result.record("n_populations", len(table))
    per_sample = populations.by_group(cells.samples, found.score, "sample")
    result.tables = {
        "populations": table,
        "per_sample": per_sample.assign(shift=np.nan if found.shifts is None else found.shifts),
        **result.tables,
    }
    result.show(MAPPING)
    return Mapped(result, found.score, transferred, confidence)


def _started(setup: Setup, cells: Cells, genes: Genes) -> Result:
    key, value = setup.query or (None, None)
    params = {"query_key": key, "query": value, "label_key": setup.label_key, "batch_key": setup.batch_key}
    sizes = {"n_reference": len(cells.reference), "n_query": len(cells.query), "n_genes": genes.n_features}
    result = Result("mapping", {**params, "use_rep": setup.use_rep, **sizes}, tables={"padded_genes": genes.padded})
    result.record("n_padded_genes", genes.n_padded)
    if len(genes.padded):
        result.notes["padded_genes"] = f"Zero in the whole query, as if padded: {listing(genes.padded.index, 30)}."
    return result
