"""The part of a `Broadcast` that lives on a cluster's workers."""

import functools
import pickle
from typing import Any

from distributed import WorkerPlugin


class Keeper(WorkerPlugin):
    """A pickled object. The first task to ask unpickles it, so that its imports do not stall the worker."""

    def __init__(self, packed: bytes) -> None:
        self._packed = packed

    @functools.cached_property
    def content(self) -> Any:
        """The object."""
        return pickle.loads(self._packed)
