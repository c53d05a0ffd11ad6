"""Progress bars for long steps."""

from collections.abc import Iterable

from tqdm import tqdm

from vae_eval._settings import settings


def track[T](steps: Iterable[T], description: str | None, total: int | None = None) -> Iterable[T]:
    """Iterate over `steps`, showing a bar once they have taken a second."""
    if description is None or not settings.progress:
        return steps
    return tqdm(steps, desc=description, total=total, delay=1, leave=False)
