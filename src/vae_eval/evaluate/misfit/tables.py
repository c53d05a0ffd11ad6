"""Misfit by cell type, by batch and by gene, the worst first."""

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import stdtrit

from vae_eval.data.labels import Labels
from vae_eval.evaluate.misfit.cells import Misfit
from vae_eval.evaluate.setup.setup import Setup
from vae_eval.evaluate.setup.streams import Stream
from vae_eval.metrics.misfit.genes import gene_misfit
from vae_eval.metrics.stats.sampling import Sample
from vae_eval.models.residuals.passes import by_gene

OUTLIER = 3.0
FEWEST_OF_A_GROUP = 10


def per_group(cells: Misfit, groups: Labels, sample: Sample, axis: str) -> pd.DataFrame:
    """Average the cells of each group. The 95% intervals hold for all groups at once (Bonferroni)."""
    kept = sample.uniform_within(groups.codes)[0] & (groups.codes >= 0) & np.isfinite(cells.misfit)
    values = {"misfit": cells.misfit, "outlier_share": cells.misfit > OUTLIER, "excess": cells.excess}
    grouped = pd.DataFrame(values)[kept].groupby(groups.codes[kept])
    sizes, means, errors = grouped.size(), grouped.mean(), grouped.sem()
    tested = sizes.where(sizes >= FEWEST_OF_A_GROUP)
    margins = errors.mul(stdtrit(tested - 1, 1 - 0.025 / max(1, tested.count())), axis=0)
    table = pd.DataFrame(
        {
            "n_cells": sizes,
            "misfit": means["misfit"],
            "misfit_low": (means - margins)["misfit"],
            "misfit_high": (means + margins)["misfit"],
            "outlier_share": means["outlier_share"],
            "excess": means["excess"],
            "excess_low": (means - margins)["excess"],
        }
    )
    return _worst_first(table.set_axis(pd.Index(groups.names[table.index], name=axis)))


def per_gene(setup: Setup, rows: np.ndarray) -> pd.DataFrame:
    """Score every feature of every modality on these cells."""
    inputs, tables = setup.inputs, []
    inputs.prefetch(rows)
    for name, matrix in inputs.matrices.items():
        if not len(measured := rows[inputs.present(name)[rows]]):
            continue
        groups, members = _groups(setup, measured)
        sums = by_gene(inputs, name, measured, members, setup.rng(Stream.MISFIT_GENES))
        genes = gene_misfit(members.sum(axis=1), *sums, continuous=inputs.kinds[name] == "continuous")
        columns = {
            **({"modality": name} if len(inputs.matrices) > 1 else {}),
            "misfit": np.maximum(genes.bias, genes.scatter),
            "bias": genes.bias,
            "worst_in": groups[genes.worst],
            "observed": genes.observed,
            "expected": genes.expected,
            "scatter": genes.scatter,
        }
        tables.append(pd.DataFrame(columns, matrix.features.rename("gene")))
    return _worst_first(pd.concat(tables))


def _groups(setup: Setup, rows: np.ndarray) -> tuple[np.ndarray, sparse.csc_array]:
    """Name all cells, and each batch and type with enough of them, and mark their members (groups × cells)."""
    names, blocks = ["all cells"], [sparse.csr_array(np.ones((1, len(rows)), np.float32))]
    for labels in (groups.take(rows) for groups in (setup.batches, setup.labels) if groups is not None):
        cells, large = np.flatnonzero(labels.codes >= 0), labels.sizes >= FEWEST_OF_A_GROUP
        entries = np.ones(len(cells), np.float32), (labels.codes[cells], cells)
        blocks.append(sparse.csr_array(entries, (len(labels.names), len(rows)))[np.flatnonzero(large)])
        names += list(labels.names[large])
    return np.array(names, object), sparse.vstack(blocks, "csc")


def _worst_first(table: pd.DataFrame) -> pd.DataFrame:
    return table.sort_values("misfit", ascending=False, kind="stable")
