"""The package's settings."""

from dataclasses import dataclass


@dataclass(slots=True)
class Settings:
    """Settings that change how the work is run, never its results.

    Attributes
    ----------
    n_threads
        Threads for the package's own loops. `None` takes all that the process may use.
    progress
        Whether steps that last over a second show a progress bar.
    """

    n_threads: int | None = None
    progress: bool = True


settings = Settings()
