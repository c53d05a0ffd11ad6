"""Prepare a matrix for PCA: normalise counts, take logs and choose variable genes."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy import sparse

from vae_eval.data.scale import Scale, log_normalise, scale_of
from vae_eval.data.storage.matrix import Block, Matrix, dense

SCALE_SAMPLE = 500

_MANY_GENES = 5_000
_VARIABLE_GENES = 2_000
_MEAN_BINS = 20
_NEARLY_ALL = 0.95


@dataclass(frozen=True)
class Normalised:
    """A matrix of which only `genes` are kept, and whose counts are scaled to `total` and logged."""

    matrix: Matrix
    scale: Scale = "signed"
    total: float = 1.0
    genes: np.ndarray | None = None

    @property
    def is_counts(self) -> bool:
        """Whether the values have yet to be normalised."""
        return self.scale not in ("log", "signed")

    def raw(self, rows: np.ndarray) -> Block:
        """Read cells, dense if signed and else sparse, so that rounding does not depend on how they are stored."""
        block = self.matrix.read(rows)
        return dense(block) if self.scale == "signed" else sparse.csr_array(block)

    def raw_blocks(self, rows: np.ndarray) -> Iterator[Block]:
        """Read cells a block at a time."""
        return (self.raw(rows[span]) for span in self.matrix.spans(len(rows)))

    def transform(self, block: Block) -> Block:
        """Normalise raw values, and keep the chosen genes."""
        block = log_normalise(block, self.total) if self.is_counts else block
        return block if self.genes is None else block[:, self.genes]

    def read(self, rows: np.ndarray) -> Block:
        """Read and transform distinct cells, passing over the storage in order."""
        ordered = np.sort(rows)
        return _vstack([self.transform(block) for block in self.raw_blocks(ordered)])[np.searchsorted(ordered, rows)]


def fit_normalisation(
    matrix: Matrix, rows: np.ndarray, *, choose_genes: bool, expect_counts: bool
) -> tuple[Normalised, Block]:
    """Learn from these cells how to prepare a matrix, and return them prepared."""
    sample = sparse.csr_array(matrix.read(rows[:SCALE_SAMPLE]), copy=True)
    np.nan_to_num(sample.data, copy=False)
    sample.eliminate_zeros()
    source = Normalised(matrix, scale_of(sample, expect_counts=expect_counts))
    ordered = np.sort(rows)
    if choose_genes and matrix.shape[1] > _MANY_GENES and not _nearly_binary(sample, source.scale):
        source = with_variable_genes(source, ordered)
        return source, source.read(rows)
    if sparse.issparse(matrix.source):  # in memory, so blocks would only add copies
        block = source.raw(rows)
    else:
        block = _vstack(list(source.raw_blocks(ordered)))[np.searchsorted(ordered, rows)]
    source = replace(source, total=median_total(block.sum(axis=1)))
    return source, source.transform(block)


def _nearly_binary(sample: Block, scale: Scale) -> bool:
    """Say whether nearly all that was detected was seen once or twice, as in chromatin accessibility.

    Dispersion is then noise, and the signal is spread so thinly that a choice of features would lose it.
    """
    if scale == "signed" or not sample.nnz:
        return False
    values, lengths = np.expm1(sample.data) if scale == "log" else sample.data, np.diff(sample.indptr)
    # After normalisation, a single count is the cell's smallest value.
    once = np.repeat(np.minimum.reduceat(values, sample.indptr[:-1][lengths > 0]), lengths[lengths > 0])
    return bool(np.mean(values / once < 2.5) >= _NEARLY_ALL)


def with_variable_genes(source: Normalised, rows: np.ndarray) -> Normalised:
    """Choose genes by their dispersion among genes of similar mean (Satija et al. 2015); signed values by variance."""
    sums, squares, totals = np.zeros(source.matrix.shape[1]), np.zeros(source.matrix.shape[1]), []
    for block in source.raw_blocks(rows):
        block = block.astype(np.float64)
        totals.append(block.sum(axis=1))
        block = block.expm1() if source.scale == "log" else block
        weights = 1 / np.where((totals[-1] > 0) & source.is_counts, totals[-1], 1)
        sums += weights @ block
        squares += weights**2 @ (block**2 if source.scale == "signed" else block.power(2))
    total = median_total(np.concatenate(totals)) if source.is_counts else 1.0
    mean = total * sums / len(rows)
    variability = total**2 * squares / len(rows) - mean**2
    varying = np.flatnonzero(variability > 0)
    mean, variability = mean[varying], variability[varying]
    if source.scale != "signed" and len(varying):
        dispersion = pd.Series(np.log(variability / mean))
        similar = dispersion.groupby(pd.cut(np.log1p(mean), _MEAN_BINS, labels=False))
        # A gene that is alone at its level of expression counts as one standard deviation above its bin.
        variability = ((dispersion - similar.transform("mean")) / similar.transform("std")).fillna(1).to_numpy()
    names = source.matrix.features[varying].to_numpy(str)
    best = varying[np.lexsort((names, -variability.astype(np.float32)))[:_VARIABLE_GENES]]
    return replace(source, genes=np.sort(best) if len(best) else np.zeros(1, int), total=total)


def median_total(totals: np.ndarray) -> float:
    """Return the median total count of the cells that have any."""
    return float(np.median(totals[totals > 0])) if (totals > 0).any() else 1.0


def _vstack(blocks: list[Block]) -> Block:
    return sparse.vstack(blocks, "csr") if sparse.issparse(blocks[0]) else np.vstack(blocks)
