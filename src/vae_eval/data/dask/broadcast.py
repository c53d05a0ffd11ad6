"""Share one large object among Dask tasks, sending it to each worker only once."""

import contextlib
import functools
import pickle
import uuid
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import cloudpickle

from vae_eval.data.dask.tasks import active_client

if TYPE_CHECKING:
    from distributed import Client


class Broadcast:
    """An argument for tasks. In the sender's process it is the object itself, which then need not be picklable."""

    def __init__(self, content: Any, what: str) -> None:
        self._content = content
        self._what = what
        self._name = f"vae-eval-{uuid.uuid4().hex}"
        self._registered = self._unpickled = self._closed = False

    def open(self) -> tuple[Any, int | None]:
        """Return the object and, in another process, the number of threads that a task may use there."""
        if self._closed:
            raise RuntimeError("The call that this task belongs to has ended.")
        if not self._unpickled:
            return self._content, None
        if not self._registered:
            return pickle.loads(self._content), 1
        from distributed import get_worker

        worker = get_worker()
        return worker.plugins[self._name].content, worker.state.nthreads  # type: ignore[attr-defined]

    @contextlib.contextmanager
    def available(self) -> Iterator[Broadcast]:
        """Let tasks open it inside this context, also on workers that join or restart."""
        client = active_client()
        try:
            with contextlib.nullcontext() if client is None else self._on_workers(client):
                yield self
        finally:
            self._closed = True

    @contextlib.contextmanager
    def _on_workers(self, client: Client) -> Iterator[None]:
        from vae_eval.data.dask.plugin import BroadcastPlugin

        try:
            client.register_plugin(BroadcastPlugin(self._pickled), self._name)
        except OSError:  # a worker died just then, and the scheduler has dropped it since
            client.register_plugin(BroadcastPlugin(self._pickled), self._name)
        self._registered = True
        try:
            yield
        finally:
            with contextlib.suppress(OSError, KeyError, RuntimeError):  # a worker may be starting or stopping
                client.unregister_worker_plugin(self._name)

    @functools.cached_property
    def _pickled(self) -> bytes:
        try:
            return cloudpickle.dumps(self._content)
        except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
            raise TypeError(
                f"{self._what} cannot be sent to Dask's workers ({error}). Keep open files and locks out of it, "
                "or compute in this process, under dask.config.set(scheduler='threads')."
            ) from error

    def __getstate__(self) -> dict[str, Any]:
        content = None if self._registered else self._content if self._unpickled else self._pickled
        state = {"_name": self._name, "_registered": self._registered, "_closed": self._closed}
        return state | {"_content": content, "_unpickled": True}
