"""Describe work on the chunks of Dask arrays, and hand it to whichever scheduler is active.

Dask is imported only once there is a task, so the same code serves data that have no chunks.
"""

import sys
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

from vae_eval._call import at_end, n_threads, using_threads


@dataclass(frozen=True)
class Pending:
    """The result of a task that has not run yet."""

    key: Any


def active_client() -> Any:
    """Return the `distributed` client that Dask would compute on, or `None` for any other scheduler."""
    if "distributed" not in sys.modules:
        return None
    from dask.base import get_scheduler

    owner = getattr(get_scheduler(), "__self__", None)
    return owner if isinstance(owner, sys.modules["distributed"].Client) else None


class TaskGraph:
    """Tasks to be run together, so that a chunk is read once for all of them."""

    def __init__(self) -> None:
        self._tasks: dict[Any, Any] = {}
        self._collections: dict[int, Any] = {}
        self._token = ""

    def refer(self, collection: Any, key: Any) -> Pending:
        """Stand for one key of a Dask collection."""
        self._collections[id(collection)] = collection
        return Pending(key)

    def task(self, function: Callable[..., Any], *arguments: Any) -> Pending:
        """Add a call, some of whose arguments may be pending. It gets one thread: the scheduler runs several."""
        from dask.task_spec import Task, TaskRef

        self._token = self._token or uuid.uuid4().hex
        key = (f"{function.__name__.strip('_')}-{self._token}", len(self._tasks))
        given = (TaskRef(argument.key) if isinstance(argument, Pending) else argument for argument in arguments)
        self._tasks[key] = Task(key, _alone, function, *given)
        return Pending(key)

    def apply(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a function now if its arguments are at hand, and as a task otherwise."""
        waits = any(isinstance(argument, Pending) for argument in arguments)
        return self.task(function, *arguments) if waits else function(*arguments)

    def compute(self, results: Sequence[Any]) -> list[Any]:
        """Return these results, running the tasks of those that are pending."""
        pending = [result for result in results if isinstance(result, Pending)]
        if not pending:
            return list(results)
        import dask

        chosen = active_client() or dask.config.get("num_workers", None) or dask.config.get("pool", None)
        options = (
            {} if chosen or isinstance(dask.config.get("scheduler", None), Executor) else {"num_workers": n_threads()}
        )
        whole = pending[0] if len(pending) == 1 else self.task(_together, *pending)
        found = self._delayed(whole).compute(**options)
        values = iter([found] if len(pending) == 1 else found)
        return [next(values) if isinstance(result, Pending) else result for result in results]

    def keep(self, results: Sequence[Any]) -> list[Any]:
        """Compute results for the rest of the call: as values or, on a cluster, as delayed objects on the workers."""
        if not isinstance(results[0], Pending) or active_client() is None:
            return self.compute(results)
        import dask
        from distributed import futures_of

        kept = list(dask.persist(*map(self._delayed, results)))
        for future in futures_of(kept):  # else a traceback, or a cycle in Dask's graph, would keep them there
            at_end().callback(future.release)
        return kept

    def _delayed(self, result: Pending) -> Any:
        from dask.delayed import Delayed
        from dask.highlevelgraph import HighLevelGraph

        graph = HighLevelGraph.from_collections(self._token, self._tasks, list(self._collections.values()))
        return Delayed(result.key, graph, layer=self._token)


def _alone(function: Callable[..., Any], *arguments: Any) -> Any:
    with using_threads(1):
        return function(*arguments)


def _together(*results: Any) -> tuple[Any, ...]:
    return results
