"""Run a function on every batch of some cells: here or, where the counts are Dask chunks, as tasks."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from vae_eval import _call
from vae_eval._settings import settings
from vae_eval.data.dask.tasks import TaskGraph
from vae_eval.data.storage.matrix import Block, dense
from vae_eval.data.storage.readers import in_memory
from vae_eval.kernels.threads import spans
from vae_eval.models.inputs import Inputs, batch_of
from vae_eval.models.interface import Adapter, Batch
from vae_eval.models.runtime.sharing import TURN

if TYPE_CHECKING:
    from vae_eval.data.dask.broadcast import Broadcast

type Work[R] = Callable[[Adapter, Batch], R]

_FEWEST_TASKS = 16


def each_batch[R](
    work: Work[R],
    inputs: Inputs,
    rows: np.ndarray,
    size: int,
    rng: np.random.Generator | None = None,
    description: str | None = None,
) -> list[R]:
    """Return `work(model, batch)` for these cells, `size` at a time. With `rng`, torch is seeded for each batch."""
    n_batches = -(-len(rows) // size)
    streams: Sequence[np.random.Generator | None] = [None] * n_batches if rng is None else rng.spawn(n_batches)
    model = inputs.model
    matrices = inputs.matrices.values()
    chunked = [matrix.in_chunks for matrix in matrices if not in_memory(matrix.source)]
    if model.reads_data or not chunked or not all(chunked):
        return inputs.map_batches(lambda i, batch: _seeded(work, model, batch, streams[i]), rows, size, description)

    inputs.require_readable(rows)
    longest = min(matrix.spans(len(rows), size)[0].stop for matrix in matrices)
    graph = TaskGraph()
    tasks = []
    with _call.one_call():
        broadcast = _call.once(("broadcast", model), lambda: _call.at_end().enter_context(_broadcast(model)))
        for task_batches in spans(n_batches, max(1, min(longest // size, n_batches // _FEWEST_TASKS))):
            task_rows = rows[task_batches.start * size : task_batches.stop * size]
            covariates = {key: column[task_rows] for key, column in inputs.covariates.items()}
            blocks = [inputs.matrices[name].plan(task_rows, graph) for name in inputs.matrices]
            tasks.append(
                graph.task(
                    _run_model, work, broadcast, _call.n_threads(), size, streams[task_batches], covariates, *blocks
                )
            )
        return [result for results in graph.compute(tasks) for result in results]


@contextlib.contextmanager
def _broadcast(model: Adapter) -> Iterator[Broadcast]:
    """Broadcast the model. Tasks outlive an error or an interrupt, so on exit wait for the one that is using it."""
    from vae_eval.data.dask.broadcast import Broadcast

    try:
        with Broadcast(model.without_data(), "The model").available() as broadcast:
            yield broadcast
    finally:
        with TURN:
            pass


def _run_model[R](
    work: Work[R],
    broadcast: Broadcast,
    callers_threads: int,
    size: int,
    streams: Sequence[np.random.Generator | None],
    covariates: Mapping[str, np.ndarray],
    *blocks: Block,
) -> list[R]:
    with TURN:
        model, worker_threads = broadcast.open()
        count = worker_threads or callers_threads
        results = []
        raising = worker_threads is not None or settings.n_threads is not None
        with _call.using_threads(count), _call.library_threads(count, raising=raising):
            # A task may be run again, so it must not advance its generators.
            for part, stream in zip(spans(blocks[0].shape[0], size), copy.deepcopy(streams), strict=True):
                values = {m.name: dense(block[part]) for m, block in zip(model.modalities, blocks, strict=True)}
                batch = batch_of(model, values, {key: column[part].copy() for key, column in covariates.items()})
                results.append(_seeded(work, model, batch, stream))
        return results


def _seeded[R](work: Work[R], model: Adapter, batch: Batch, stream: np.random.Generator | None) -> R:
    with model.evaluating():
        if stream is not None:
            model.seed(stream)
        return work(model, batch)
