"""Run serial kernels, and whole evaluations, in the package's own threads.

Kernels release the GIL, and are never `parallel=True`: numba's threading layers clash with torch's.
"""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

from vae_eval._call import n_threads, thread_pools, using_threads
from vae_eval._progress import track
from vae_eval._team import Team, current_team

_torch_threads: ContextVar[int | None] = ContextVar("torch's threads outside the team", default=None)


def spans(length: int, size: int) -> list[slice]:
    """Cut `range(length)` into consecutive slices of `size`."""
    return [slice(start, min(start + size, length)) for start in range(0, length, size)]


def run[T, R](work: Callable[[T], R], items: Sequence[T], description: str | None = None) -> list[R]:
    """Apply `work` to each item on all threads, keeping the order. BLAS and torch have one thread in each.

    Calls may be nested: threads that run out of items help with the inner ones. With a `description`, a long run
    shows a progress bar.
    """
    with _team() as team:
        if len(items) < 2 or n_threads() == 1:
            return [work(item) for item in track(items, description, len(items))]
        if description is None:
            return team.map(work, items)
        steps, stepping = iter(track(range(len(items)), description, len(items))), threading.Lock()

        def step(item: T) -> R:
            with stepping:
                next(steps)
            return work(item)

        return team.map(step, items)


def side_by_side(*steps: Callable[[], Any]) -> list[Any]:
    """Run independent steps at the same time, and return their results in order."""
    return run(lambda step: step(), steps)


def serial_blas() -> contextlib.AbstractContextManager[object]:
    """Keep BLAS to one thread. Between small products its idle threads spin, and slow ours and torch's."""
    if current_team() is not None:
        return contextlib.nullcontext()
    return thread_pools().select(user_api="blas").limit(limits=1)


@contextlib.contextmanager
def own_torch_threads() -> Iterator[None]:
    """Give torch back the threads that `run` took from it, for a model that only one thread can use at a time."""
    before = _set_torch_threads(_torch_threads.get())
    try:
        yield
    finally:
        _set_torch_threads(before)


@contextlib.contextmanager
def _team() -> Iterator[Team]:
    if (team := current_team()) is not None:
        yield team
        return
    with contextlib.ExitStack() as stack:
        stack.enter_context(using_threads(n_threads()))
        stack.enter_context(serial_blas())
        stack.callback(_set_torch_threads, before := _set_torch_threads(1))
        stack.callback(_torch_threads.reset, _torch_threads.set(before))
        yield stack.enter_context(Team(n_threads(), lambda: _set_torch_threads(1)))


def _set_torch_threads(count: int | None) -> int | None:
    """Set them for this thread, if torch is loaded. Returns the number to go back to, if it changed."""
    torch = sys.modules.get("torch")
    if count is None or not hasattr(torch, "get_num_threads"):  # another thread may be importing it
        return None
    assert torch is not None
    if (before := torch.get_num_threads()) == count:
        return None
    torch.set_num_threads(count)
    return before
