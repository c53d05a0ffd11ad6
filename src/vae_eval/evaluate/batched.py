"""The cells that the integration scores are taken on."""

import re
from dataclasses import dataclass

import numpy as np

from vae_eval.data.labels import Labels
from vae_eval.evaluate.context import Context
from vae_eval.evaluate.embedding import Embedding
from vae_eval.evaluate.targets import revealed_cells
from vae_eval.metrics.cells import Cells, collapse, screen, unlabelled
from vae_eval.metrics.sampling import Sample, SampleSize, scored_sample, scored_size
from vae_eval.results import Result

_LAYOUT = re.compile(r"umap|t[-_]?sne", re.IGNORECASE)


@dataclass(frozen=True)
class Batched:
    """A mask of the scored ones among `context.cells`, with their batches and labels."""

    keep: np.ndarray
    batches: Labels
    labels: Labels

    def cells(self, embedding: Embedding) -> Cells:
        """Place the cells in an embedding, whose graph they share with other evaluations."""
        kept = embedding.subset(self.keep)
        return Cells(kept.values, self.batches, self.labels, kept.neighbors, collapse(kept.values))

    def take(self, chosen: np.ndarray) -> "Batched":
        """Keep some of the scored cells, by a mask over them."""
        keep = self.keep.copy()
        keep[keep] = chosen
        return Batched(keep, self.batches.take(chosen), self.labels.take(chosen))

    def sample(self, sample_size: SampleSize) -> Sample:
        """Choose which of the cells are scored against all of them."""
        total = len(self.batches.codes)
        return scored_sample(total, scored_size(total, sample_size), [self.labels.codes, self.batches.codes])


def batched(
    context: Context, batch_key: str | None, label_key: str | None, result: Result, *, need_labels: bool
) -> Batched:
    """Resolve the keys and screen the cells, noting in `result` whatever a reader of the scores should know."""
    batch_key, label_key = context.batch_key(batch_key, result), context.label_key(label_key, result)
    if batch_key is None:
        raise ValueError("No batch column was found. Pass batch_key: the obs column whose groups should mix.")
    if label_key is None and need_labels:
        raise ValueError("No cell type column was found. Pass label_key: the obs column that holds the labels.")
    batches = context.labels(batch_key).take(context.cells)
    labels = unlabelled(len(context.cells))
    if label_key is not None:
        labels = context.labels(label_key, cell_types=True).take(context.cells)
        if revealed := int(revealed_cells(context, label_key).sum()):
            result.notes["revealed"] = (
                f"The model trained on the labels of {revealed:,} of these cells, so scores of label conservation "
                "flatter it. ve.tl.probe scores only the other cells."
            )
    keep, notes = screen(context.embedding.values, batches, labels, need_labels)
    result.params |= {"use_rep": context.use_rep, "n_cells": int(keep.sum())}
    result.notes |= notes | _layout_note(context)
    return Batched(keep, batches.take(keep), labels.take(keep))


def _layout_note(context: Context) -> dict[str, str]:
    """Recognise a UMAP or t-SNE by its name, or as a copy of an `obsm` entry with such a name."""
    values = context.embedding.values
    if context.use_rep is None:
        return {}
    twins = [
        key
        for key, entry in context.data.obsm.items()
        if _LAYOUT.search(key) and entry.shape[1:] == values.shape[1:] and isinstance(entry, np.ndarray)
        if np.array_equal(entry[context.cells], values)
    ]
    caution = "A layout distorts distances and can mix or part batches by itself: score the full latent instead."
    for key in (context.use_rep, *twins):
        if found := _LAYOUT.search(key):
            kind = "UMAP" if found[0].lower() == "umap" else "t-SNE"
            return {"embedding": f"{context.use_rep!r} is a {kind} layout. {caution}"}
    if values.shape[1] == 2:
        return {"embedding": f"{context.use_rep!r} has two dimensions, so it may be a layout for plotting. {caution}"}
    return {}
