"""The part of a `Broadcast` that lives on a cluster's workers."""

import functools
import pickle
from typing import Any

from distributed import WorkerPlugin


class BroadcastPlugin(WorkerPlugin):
    """A pickled object. The first task that needs it unpickles it, so that its imports do not stall the worker."""

    def __init__(self, pickled: bytes) -> None:
        self._pickled = pickled

    @functools.cached_property
    def content(self) -> Any:
        """The object."""
        return pickle.loads(self._pickled)
