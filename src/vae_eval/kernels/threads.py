"""Run serial kernels on blocks of work in the package's own threads.

Kernels release the GIL, and are never `parallel=True`: numba's threading layers clash with torch's.
"""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager

from vae_eval._call import n_threads, thread_pools, using_threads
from vae_eval._progress import track

_worker = threading.local()


def spans(length: int, size: int) -> list[slice]:
    """Cut `range(length)` into consecutive slices of `size`."""
    return [slice(start, min(start + size, length)) for start in range(0, length, size)]


def run[T, R](work: Callable[[T], R], items: Sequence[T], description: str | None = None) -> list[R]:
    """Apply `work` to each item on all threads, each with a single-threaded BLAS, keeping the order.

    A call from inside `work` runs serially. With a `description`, a long run shows a progress bar.
    """

    def alone(item: T) -> R:
        with using_threads(1):
            return work(item)

    if getattr(_worker, "busy", False):
        return [work(item) for item in items]
    with serial_blas():
        if len(items) < 2:
            return [work(item) for item in items]
        pool = ThreadPoolExecutor(n_threads(), initializer=setattr, initargs=(_worker, "busy", True))
        try:
            return list(track(pool.map(alone, items), description, len(items)))
        finally:
            pool.shutdown(cancel_futures=True)


def serial_blas() -> AbstractContextManager[object]:
    """Keep BLAS to one thread. Between small products its idle threads spin, and slow ours and torch's."""
    return thread_pools().select(user_api="blas").limit(limits=1)
