"""Progress bars for long steps."""

from collections.abc import Iterable
from typing import TypeVar

from tqdm import tqdm

from vae_eval._settings import settings

T = TypeVar("T")


def track(steps: Iterable[T], description: str | None, total: int | None = None) -> Iterable[T]:
    """Iterate over `steps`, showing a bar once they have taken a second."""
    if description is None or not settings.progress:
        return steps
    return tqdm(steps, desc=description, total=total, delay=1, leave=False)
