"""Bring one large object to many Dask tasks, sending it to each worker of a cluster only once."""

import contextlib
import functools
import pickle
import uuid
from collections.abc import Iterator
from typing import Any

import cloudpickle

from vae_eval.data.dask.tasks import active_client


class Broadcast:
    """An argument for tasks. In the sender's process it is the object itself, which then need not be picklable."""

    def __init__(self, content: Any, what: str) -> None:
        self._content, self._what = content, what
        self._name = f"vae-eval-{uuid.uuid4().hex}"
        self._delivered = self._travelled = self._withdrawn = False

    def open(self) -> tuple[Any, int | None]:
        """Return the object and, in another process, the number of threads that a task may use there."""
        if self._withdrawn:
            raise RuntimeError("The call that this task belongs to has ended.")
        if not self._travelled:
            return self._content, None
        if not self._delivered:
            return pickle.loads(self._content), 1
        from distributed import get_worker

        worker = get_worker()
        return worker.plugins[self._name].content, worker.state.nthreads  # type: ignore[attr-defined]

    @contextlib.contextmanager
    def delivered(self) -> Iterator["Broadcast"]:
        """Let tasks open it meanwhile: on a cluster, on every worker, also on those that join or restart."""
        client = active_client()
        try:
            with contextlib.nullcontext() if client is None else self._on_workers(client):
                yield self
        finally:
            self._withdrawn = True

    @contextlib.contextmanager
    def _on_workers(self, client: Any) -> Iterator[None]:
        from vae_eval.data.dask.plugin import Keeper

        try:
            client.register_plugin(Keeper(self._packed), self._name)
        except OSError:  # a worker died just then, and the scheduler has dropped it since
            client.register_plugin(Keeper(self._packed), self._name)
        self._delivered = True
        try:
            yield
        finally:
            with contextlib.suppress(OSError, KeyError, RuntimeError):  # a worker may be on its way out, or in
                client.unregister_worker_plugin(self._name)

    @functools.cached_property
    def _packed(self) -> bytes:
        try:
            return cloudpickle.dumps(self._content)
        except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
            raise TypeError(
                f"{self._what} cannot be sent to Dask's workers ({error}). Keep open files and locks out of it, "
                "or compute in this process, under dask.config.set(scheduler='threads')."
            ) from error

    def __getstate__(self) -> dict[str, Any]:
        content = None if self._delivered else self._content if self._travelled else self._packed
        state = {"_name": self._name, "_delivered": self._delivered, "_withdrawn": self._withdrawn}
        return state | {"_content": content, "_travelled": True}
