"""The cells that the integration scores are taken on."""

import re
from dataclasses import dataclass

import numpy as np

from vae_eval.data.labels import Labels
from vae_eval.evaluate.setup.embedding import Embedding
from vae_eval.evaluate.setup.setup import Setup
from vae_eval.metrics.integration.cells import EmbeddedCells, filter_cells, unlabelled, why_collapsed
from vae_eval.metrics.stats.sampling import Sample, SampleSize, scored_sample, scored_size
from vae_eval.results import Result

_LAYOUT = re.compile(r"umap|t[-_]?sne", re.IGNORECASE)


@dataclass(frozen=True)
class BatchedCells:
    """A mask of the scored ones among `setup.cells`, with their batches and labels."""

    keep: np.ndarray
    batches: Labels
    labels: Labels

    def embedded(self, embedding: Embedding) -> EmbeddedCells:
        """Place the cells in an embedding, whose graph they share with other evaluations."""
        kept = embedding.subset(self.keep)
        return EmbeddedCells(kept.values, self.batches, self.labels, kept.neighbors, why_collapsed(kept.values))

    def sample(self, sample_size: SampleSize) -> Sample:
        """Choose which of the cells are scored against all of them."""
        total = len(self.batches.codes)
        return scored_sample(total, scored_size(total, sample_size), [self.labels.codes, self.batches.codes])


def batched_cells(
    setup: Setup, result: Result, *, need_labels: bool, populations: Labels | None = None
) -> BatchedCells:
    """Choose the cells to score, noting in `result` whatever a reader of the scores should know.

    Any `populations` of `setup.cells` take the place of the labels.
    """
    if setup.batches is None:
        raise ValueError("No batch column was found. Pass batch_key: the obs column whose groups should mix.")
    batches = setup.batches.take(setup.cells)
    labels = unlabelled(len(setup.cells)) if setup.labels is None else setup.labels.take(setup.cells)
    keep, notes = filter_cells(setup.embedding.values, batches, labels, need_labels)
    if populations is not None:
        labels = populations
    result.params |= {"batch_key": setup.batch_key, "label_key": setup.label_key}
    result.params |= {"use_rep": setup.use_rep, "n_cells": int(keep.sum())}
    result.notes |= notes | _layout_note(setup)
    return BatchedCells(keep, batches.take(keep), labels.take(keep))


def _layout_note(setup: Setup) -> dict[str, str]:
    """Recognise a UMAP or t-SNE by its name, or as a copy of an `obsm` entry with such a name."""
    values = setup.embedding.values
    if setup.use_rep is None:
        return {}
    copies = [
        key
        for key, entry in setup.data.obsm.items()
        if _LAYOUT.search(key) and entry.shape[1:] == values.shape[1:] and isinstance(entry, np.ndarray)
        if np.array_equal(entry[setup.cells], values)
    ]
    caution = "A layout distorts distances and can mix or part batches by itself: score the full latent instead."
    for key in (setup.use_rep, *copies):
        if match := _LAYOUT.search(key):
            kind = "UMAP" if match[0].lower() == "umap" else "t-SNE"
            return {"embedding": f"{setup.use_rep!r} is a {kind} layout. {caution}"}
    if values.shape[1] == 2:
        return {"embedding": f"{setup.use_rep!r} has two dimensions, so it may be a layout for plotting. {caution}"}
    return {}
