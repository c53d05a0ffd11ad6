"""Sum a matrix's rows by group, however it is stored, without holding the sums of many groups at once."""

from collections.abc import Callable

import numpy as np
from scipy import sparse

from vae_eval.data.dask.tasks import TaskGraph
from vae_eval.data.storage.matrix import Block, Matrix
from vae_eval.data.storage.readers import in_memory
from vae_eval.kernels import threads
from vae_eval.kernels.group_sums import GroupSums, is_native
from vae_eval.metrics.perturbation.blockwise import BLOCK_VALUES

Transform = Callable[[Block], Block] | None

MOST_VALUES = 2**30

_VALUES_PER_PASS = 2**26  # of groups × genes, where reading any rows costs a pass over all
_CELLS_PER_GROUP = 8  # a Dask task takes so many, so that its sums are smaller than its cells
_SUMS_AT_ONCE = 4


def check_size(n_groups: int, n_genes: int) -> None:
    """Refuse tables of conditions × genes that would not fit in memory."""
    if n_groups * n_genes > MOST_VALUES:
        raise ValueError(
            f"{n_groups:,} conditions × {n_genes:,} genes are over the limit of {MOST_VALUES:,} values. "
            "Keep fewer genes, or check that the labels are perturbations and cell types."
        )


def sum_groups(
    matrix: Matrix,
    codes: np.ndarray,
    n_groups: int,
    use: Callable[[slice, GroupSums], None],
    *,
    transform: Transform = None,
    noise: bool = True,
    together: int = 1,
) -> None:
    """Call `use(groups, sums)`, perhaps on several threads, for runs of groups. Negative codes are skipped.

    The runs are cut at multiples of `together` groups from the last one. Blocks of cells go through `transform` first.
    """
    source = matrix.source
    layout = getattr(source, "format", None)
    random_access = in_memory(source) and layout != "csc"
    in_place = random_access and layout == "csr" and matrix.columns is None and transform is None
    in_place = in_place and is_native(source.data) and (not noise or source.has_canonical_format)
    size = together * max(1, (BLOCK_VALUES if random_access else _VALUES_PER_PASS) // matrix.shape[1] // together)
    runs = [slice(max(0, stop - size), stop) for stop in range(n_groups, 0, -size)]
    order = np.flatnonzero(codes >= 0)
    places = (n_groups - 1 - codes[order]) // size
    by_run = np.split(order[np.argsort(places, kind="stable")], np.cumsum(np.bincount(places, minlength=len(runs))))

    def work(run: int) -> None:
        rows = by_run[run]
        n = runs[run].stop - runs[run].start
        local_codes = codes[rows] - runs[run].start
        if matrix.in_chunks and len(rows):
            sums = _summed_in_tasks(matrix, rows, local_codes, n, transform, noise)
        else:
            sums = GroupSums.zeros(n, matrix.shape[1], noise=noise)
            if in_place:
                sums.add(source, local_codes, rows)
            for span, block in () if in_place else matrix.blocks(rows):
                sums.add(transform(block) if transform else block, local_codes[span])
        if not np.isfinite(sums.cells).all():
            raise ValueError(f"{matrix.where} has NaN or infinite values. Remove those cells or restore their values.")
        use(runs[run], sums)

    if random_access:
        threads.run(work, range(len(runs)))
    else:
        for run in range(len(runs)):
            work(run)


def _summed_in_tasks(
    matrix: Matrix, rows: np.ndarray, codes: np.ndarray, n_groups: int, transform: Transform, noise: bool
) -> GroupSums:
    """Sum each chunk in a Dask task, and add the sums up in a tree, so that few are in memory at once."""
    graph = TaskGraph()
    spans = matrix.spans(len(rows))
    parts = []
    for taken in threads.spans(len(spans), -(-_CELLS_PER_GROUP * n_groups // spans[0].stop)):
        blocks = [matrix.plan(rows[span], graph) for span in spans[taken]]
        parts.append(
            graph.task(_sum_groups, [codes[span] for span in spans[taken]], n_groups, transform, noise, *blocks)
        )
    while len(parts) > 1:
        parts = [graph.task(_add_sums, *parts[taken]) for taken in threads.spans(len(parts), _SUMS_AT_ONCE)]
    return _add_sums(*graph.compute(parts))  # a copy, since what a cluster returns may be read-only


def _sum_groups(codes: list[np.ndarray], n_groups: int, transform: Transform, noise: bool, *blocks: Block) -> GroupSums:
    sums = GroupSums.zeros(n_groups, blocks[0].shape[1], noise=noise)
    for block, block_codes in zip(blocks, codes, strict=True):
        sums.add(transform(block) if transform else block, block_codes)
    return sums


def _add_sums(*parts: GroupSums) -> GroupSums:
    return GroupSums(np.asarray(sum(p.cells for p in parts)), np.asarray(sum(p.genes for p in parts)))


def unlogged(block: Block) -> Block:
    """Undo log1p, leaving the block as it was and the result as sparse."""
    with np.errstate(over="ignore"):
        if sparse.issparse(block):
            return sparse.csr_array((np.expm1(block.data), block.indices, block.indptr), shape=block.shape)
        return np.expm1(block)
