"""Progress bars for long steps."""

import threading
from collections.abc import Iterable, Iterator

from tqdm import tqdm

from vae_eval._settings import settings

_showing = threading.Lock()


def track[T](steps: Iterable[T], description: str | None, total: int | None = None) -> Iterable[T]:
    """Iterate over `steps`, showing a bar once they have taken a second. Of steps side by side, one has a bar."""
    if description is None or not settings.progress:
        return steps
    return _with_bar(steps, description, total)


def _with_bar[T](steps: Iterable[T], description: str, total: int | None) -> Iterator[T]:
    if not _showing.acquire(blocking=False):
        yield from steps
        return
    try:
        yield from tqdm(steps, desc=description, total=total, delay=1, leave=False)
    finally:
        _showing.release()
