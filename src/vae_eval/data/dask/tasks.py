"""Build task graphs over the chunks of Dask arrays, and run them on the active scheduler.

Dask is imported only once there is a task, so the same code serves data that have no chunks.
"""

import sys
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from vae_eval._call import at_end, n_threads, using_threads

if TYPE_CHECKING:
    from dask.delayed import Delayed
    from dask.typing import Key
    from distributed import Client


@dataclass(frozen=True)
class Pending:
    """The result of a task that has not run yet."""

    key: Key


def active_client() -> Client | None:
    """Return the `distributed` client that Dask would compute on, or `None` for any other scheduler."""
    if "distributed" not in sys.modules:
        return None
    from dask.base import get_scheduler

    owner = getattr(get_scheduler(), "__self__", None)
    return owner if isinstance(owner, sys.modules["distributed"].Client) else None


class TaskGraph:
    """Tasks to be run together, so that a chunk is read once for all of them."""

    def __init__(self) -> None:
        self._tasks: dict[Key, Any] = {}
        self._collections: dict[int, Any] = {}
        self._token = ""

    def refer(self, collection: Any, key: Key) -> Pending:
        """Refer to one key of a Dask collection."""
        self._collections[id(collection)] = collection
        return Pending(key)

    def task(self, function: Callable[..., Any], *arguments: Any) -> Pending:
        """Add a call, some of whose arguments may be pending. It gets one thread: the scheduler runs several."""
        from dask.task_spec import Task, TaskRef

        self._token = self._token or uuid.uuid4().hex
        key = (f"{function.__name__.strip('_')}-{self._token}", len(self._tasks))
        references = (TaskRef(argument.key) if isinstance(argument, Pending) else argument for argument in arguments)
        self._tasks[key] = Task(key, _single_threaded, function, *references)
        return Pending(key)

    def apply(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a function now if no argument is pending, and as a task otherwise."""
        waits = any(isinstance(argument, Pending) for argument in arguments)
        return self.task(function, *arguments) if waits else function(*arguments)

    def compute(self, results: Sequence[Any]) -> list[Any]:
        """Return these results, running the tasks of those that are pending."""
        pending = [result for result in results if isinstance(result, Pending)]
        if not pending:
            return list(results)
        import dask

        configured = active_client() or dask.config.get("num_workers", None) or dask.config.get("pool", None)
        has_executor = isinstance(dask.config.get("scheduler", None), Executor)
        options = {} if configured or has_executor else {"num_workers": n_threads()}
        root = pending[0] if len(pending) == 1 else self.task(_as_tuple, *pending)
        computed = self._delayed(root).compute(**options)
        values = iter([computed] if len(pending) == 1 else computed)
        return [next(values) if isinstance(result, Pending) else result for result in results]

    def persist(self, results: Sequence[Any]) -> list[Any]:
        """Compute results for the rest of the call: as values or, on a cluster, as delayed objects on the workers."""
        if not isinstance(results[0], Pending) or active_client() is None:
            return self.compute(results)
        import dask
        from distributed import futures_of

        persisted = list(dask.persist(*map(self._delayed, results)))
        for future in futures_of(persisted):  # else a traceback, or a cycle in Dask's graph, would keep them there
            at_end().callback(future.release)
        return persisted

    def _delayed(self, result: Pending) -> Delayed:
        from dask.delayed import Delayed
        from dask.highlevelgraph import HighLevelGraph

        graph = HighLevelGraph.from_collections(self._token, self._tasks, list(self._collections.values()))
        return Delayed(result.key, graph, layer=self._token)


def _single_threaded(function: Callable[..., Any], *arguments: Any) -> Any:
    with using_threads(1):
        return function(*arguments)


def _as_tuple(*results: Any) -> tuple[Any, ...]:
    return results
