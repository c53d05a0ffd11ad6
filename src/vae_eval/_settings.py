"""The package's settings."""

import numbers
from dataclasses import dataclass


@dataclass(slots=True)
class Settings:
    """Settings that change how the work is run, never its results.

    Attributes
    ----------
    n_threads
        Threads for all the work of a call: the package's kernels, BLAS, OpenMP and torch. It is capped at what
        the process may use, and `None` takes all of that.
    progress
        Whether steps that last over a second show a progress bar.
    """

    n_threads: int | None = None
    progress: bool = True

    def __setattr__(self, name: str, value: object) -> None:
        if name == "n_threads" and value is not None:
            problem = f"n_threads must be a whole number of 1 or more, or None for all CPUs, not {value!r}."
            if isinstance(value, bool) or not isinstance(value, numbers.Integral):
                raise TypeError(problem)
            if (value := int(value)) < 1:
                raise ValueError(problem)
        object.__setattr__(self, name, value)


settings = Settings()
