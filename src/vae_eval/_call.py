"""The state of one public call: its number of threads, and its cache."""

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar

from threadpoolctl import ThreadpoolController

from vae_eval._settings import settings
from vae_eval._team import Memo

_AT_END = object()
_threads: ContextVar[int | None] = ContextVar("threads", default=None)
_cache: ContextVar[Memo | None] = ContextVar("cache", default=None)


@contextlib.contextmanager
def one_call() -> Iterator[None]:
    """Apply the thread setting to every library, and open the cache of `once`. Nested calls share both."""
    if _cache.get() is not None:
        yield
        return
    with contextlib.ExitStack() as stack:
        stack.callback(_cache.reset, _cache.set(Memo()))
        once(_AT_END, lambda: stack)
        if _threads.get() is None:  # otherwise this is a worker thread, and the limits are set already
            importlib.import_module("scipy.linalg")  # its BLAS would escape the limit if it were loaded later
            stack.enter_context(using_threads(n_threads()))
            stack.enter_context(library_threads(n_threads(), raising=settings.n_threads is not None))
        yield


def once[T](key: Hashable, compute: Callable[[], T]) -> T:
    """Compute something the first time that the current call asks for it. Outside a call nothing is cached."""
    cache = _cache.get()
    return compute() if cache is None else cache.get(key, compute)


def at_end() -> contextlib.ExitStack:
    """Return the stack that unwinds when the current call ends. Outside a call it never does."""
    return once(_AT_END, contextlib.ExitStack)


def n_threads() -> int:
    """Return the number of threads to use: the setting, within the process's affinity and CPU quota."""
    if (fixed := _threads.get()) is not None:
        return fixed
    from joblib import cpu_count

    allowed = cpu_count()
    return min(settings.n_threads or allowed, allowed)


@contextlib.contextmanager
def using_threads(count: int) -> Iterator[None]:
    """Fix what `n_threads` returns in this thread."""
    token = _threads.set(count)
    try:
        yield
    finally:
        _threads.reset(token)


@contextlib.contextmanager
def library_threads(count: int, *, raising: bool) -> Iterator[None]:
    """Set the threads of BLAS, OpenMP, torch and zarr. Without `raising`, a lower existing limit stays."""
    torch, zarr = sys.modules.get("torch"), sys.modules.get("zarr")

    def differs(before: int | None) -> bool:
        return before is not None and (before > count or (raising and before < count))

    with contextlib.ExitStack() as stack:
        if torch is not None and differs(before := torch.get_num_threads()):
            torch.set_num_threads(count)
            stack.callback(torch.set_num_threads, before)
        # Through `limit`: after a bare `set_num_threads`, threadpoolctl ignores what other threads ask of OpenBLAS.
        if paths := [pool.filepath for pool in thread_pools().lib_controllers if differs(pool.num_threads)]:
            stack.enter_context(thread_pools().select(filepath=paths).limit(limits=count))
        if raising and zarr is not None and hasattr(zarr, "config"):  # zarr 3
            stack.enter_context(zarr.config.set({"async.concurrency": count}))
        yield


def thread_pools() -> ThreadpoolController:
    """Return the BLAS and OpenMP libraries that are loaded."""
    return _thread_pools(len(sys.modules))


@functools.lru_cache(maxsize=1)
def _thread_pools(n_modules: int) -> ThreadpoolController:
    # Finding the loaded libraries is slow, and only an import can add one.
    return ThreadpoolController()
