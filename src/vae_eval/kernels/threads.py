"""Run serial kernels on blocks of work in the package's own threads.

Kernels are `njit(nogil=True)` and never `parallel=True`: numba's threading layers clash with torch's.
"""

import functools
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from threadpoolctl import ThreadpoolController

from vae_eval._progress import track
from vae_eval._settings import settings

T = TypeVar("T")
R = TypeVar("R")

_worker = threading.local()


def n_threads() -> int:
    """Return the number of threads to use."""
    return settings.n_threads or _cpu_allowance()


def spans(length: int, size: int) -> list[slice]:
    """Cut `range(length)` into consecutive slices of `size`."""
    return [slice(start, min(start + size, length)) for start in range(0, length, size)]


def run(work: Callable[[T], R], items: Sequence[T], description: str | None = None) -> list[R]:
    """Apply `work` to each item on all threads, each with a single-threaded BLAS, keeping the order.

    A call from inside `work` runs serially. With a `description`, a long run shows a progress bar.
    """
    if getattr(_worker, "busy", False):
        return [work(item) for item in items]
    with serial_blas():
        if len(items) < 2:
            return [work(item) for item in items]
        pool = ThreadPoolExecutor(n_threads(), initializer=setattr, initargs=(_worker, "busy", True))
        try:
            return list(track(pool.map(work, items), description, len(items)))
        finally:
            pool.shutdown(cancel_futures=True)


def serial_blas() -> AbstractContextManager[Any]:
    """Keep BLAS to one thread. Between small products its idle threads spin, and slow ours and torch's."""
    return _blas(len(sys.modules)).limit(limits=1)


@functools.cache
def _cpu_allowance() -> int:
    from joblib import cpu_count

    return cpu_count()


@functools.lru_cache(maxsize=1)
def _blas(n_modules: int) -> ThreadpoolController:
    # Finding the loaded libraries is slow, and only an import can add one.
    return ThreadpoolController().select(user_api="blas")
