"""Compile with numba, also in a read-only install."""

import atexit
import importlib
import shutil
import tempfile
from collections.abc import Callable
from types import ModuleType
from typing import Any

from numba import config, njit


def compiled(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Compile a function without the GIL, with `njit`'s options. It is cached on disk, if any place is writable."""
    options = {"nogil": True, "no_cfunc_wrapper": True, **options}

    def decorate(function: Callable[..., Any]) -> Any:
        try:
            return njit(cache=True, **options)(function)
        except RuntimeError:  # a read-only install, and no writable home
            return njit(**options)(function)

    return decorate


def kernel(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Compile a loop that makes no array, but works in those that it is given. Division by zero follows NumPy.

    Without allocations and reference counts it compiles far sooner, which the first call after installing waits for.
    """
    return compiled(_nrt=False, error_model="numpy", no_rewrites=True, **options)


def import_compiling(name: str) -> ModuleType:
    """Import a library that insists on numba's cache, as scanpy does. With nowhere to keep it, it is temporary."""
    try:
        njit(cache=True)(import_compiling)  # finds a folder, and compiles nothing
    except RuntimeError:
        config.CACHE_DIR = folder = tempfile.mkdtemp(prefix="numba-")  # type: ignore[attr-defined]
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return importlib.import_module(name)
