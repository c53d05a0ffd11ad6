"""Threads that share nested lists of work, and the locks and caches that they can wait for.

A team has a fixed number of places, and a thread needs one to compute. One that has to wait gives its place to
another thread, so no more run than were asked for, and no core is idle while there is work.
"""

import contextlib
import contextvars
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

_MOST_THREADS = 4096  # a formality: they start on demand, and each list bounds its own
_SHORT_WAIT = 0.002  # seconds, for which it does not pay to give up a place

_local = threading.local()


def current_team() -> Team | None:
    """Return the team that this thread works in, if any."""
    return getattr(_local, "team", None)


@dataclass(eq=False)
class _Job:
    """One list of work. `finished` belongs to the thread that waits for its last items."""

    work: Callable[[Any], Any]
    items: Sequence[Any]
    context: contextvars.Context = field(default_factory=contextvars.copy_context)
    results: dict[int, Any] = field(default_factory=dict)
    errors: dict[int, BaseException] = field(default_factory=dict)
    started: int = 0
    running: int = 0
    finished: threading.Event | None = None


class Team:
    """Up to `size` threads at work, the caller's among them. Each further thread begins with `prepare()`."""

    def __init__(self, size: int, prepare: Callable[[], object]) -> None:
        self._size, self._free = size, size - 1
        self._lock = threading.Lock()
        self._jobs: list[_Job] = []
        self._resuming: deque[threading.Event] = deque()
        self._stopped: BaseException | None = None
        self._pool = ThreadPoolExecutor(_MOST_THREADS, "vae-eval", prepare)

    def __enter__(self) -> Team:
        _local.team = self
        return self

    def __exit__(self, *_: object) -> None:
        _local.team = None
        self._stop(CancelledError())
        self._pool.shutdown()

    def map[T, R](self, work: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """Apply `work` to each item, with the help of any thread that is free. Raises what a plain loop would."""
        job = _Job(work, items)
        with self._lock:
            self._jobs.append(job)
            for _ in range(min(self._free, len(items) - 1)):
                self._free -= 1
                self._pool.submit(self._help)
        while self._work_on([job]):
            pass
        with self._lock:
            self._jobs.remove(job)
            job.started = len(items)
            if job.running:
                job.finished = threading.Event()
                self._give_up_place()
        if job.finished is not None:
            job.finished.wait()
        if self._stopped or job.errors:
            raise self._stopped or job.errors[min(job.errors)]
        return [job.results[index] for index in range(len(items))]

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Let another thread have this one's place for a while."""
        with self._lock:
            self._give_up_place()
        yield
        resumed = threading.Event()
        with self._lock:
            if self._free or self._stopped:
                self._free -= 1
                return
            self._resuming.append(resumed)
        resumed.wait()

    def _help(self) -> None:
        _local.team = self
        while not self._resuming and self._work_on(self._jobs):
            pass
        with self._lock:
            self._give_up_place()

    def _work_on(self, jobs: list[_Job]) -> bool:
        """Do the next item of the oldest of these jobs that has one, and say whether there was any."""
        with self._lock:
            if (job := next(filter(self._is_open, jobs), None)) is None:
                return False
            index = job.started
            job.started, job.running = index + 1, job.running + 1
        try:
            job.results[index] = job.context.copy().run(job.work, job.items[index])
        except BaseException as error:  # noqa: BLE001  (`map` raises it)
            job.errors[index] = error
            if isinstance(error, KeyboardInterrupt):
                self._stop(error)
        finally:
            with self._lock:
                job.running -= 1
                if job.finished is not None and not job.running:
                    self._resuming.appendleft(job.finished)  # it gets this thread's place
        return True

    def _is_open(self, job: _Job) -> bool:
        # Items that wait hold their memory, so only so many are begun.
        return job.started < len(job.items) and job.running < 2 * self._size and not (job.errors or self._stopped)

    def _give_up_place(self) -> None:
        if self._resuming:
            self._resuming.popleft().set()
        elif any(map(self._is_open, self._jobs)):
            self._pool.submit(self._help)
        else:
            self._free += 1

    def _stop(self, reason: BaseException) -> None:
        """Begin no further item, and let every thread run on to the end of its own."""
        with self._lock:
            self._stopped = self._stopped or reason
            while self._resuming:
                self._resuming.popleft().set()


class Turn:
    """A re-entrant lock. Use it in place of any other that may be held for long, or around parallel work."""

    def __init__(self) -> None:
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        team = current_team()
        while not self._lock.acquire(timeout=-1 if team is None else _SHORT_WAIT):
            assert team is not None
            with team.waiting(), self._lock:
                pass

    def __exit__(self, *_: object) -> None:
        self._lock.release()


class Memo:
    """Values by key. The first thread to ask for one computes it, and any others wait for that."""

    def __init__(self) -> None:
        self._values: dict[Hashable, Any] = {}
        self._turns: dict[Hashable, Turn] = {}

    def get[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        """Return the value under `key`, computing it the first time."""
        if key not in self._values:
            with self._turns.setdefault(key, Turn()):
                if key not in self._values:
                    self._values[key] = compute()
        return self._values[key]

    def __contains__(self, key: Hashable) -> bool:
        return key in self._values
