"""Exit codes, and errors as one plain message."""

import contextlib
import logging
import os
import re
import sys
import traceback
import warnings
from collections.abc import Iterator
from typing import NoReturn

import typer

from vae_eval.data.io import drafts

BY_STATUS = {"pass": 0, "fail": 1, "tie": 3, "inconclusive": 3}
BAD_INPUT = 2  # also what Typer gives for a mistake in the arguments
CRASH = 4  # left to Python, a crash would give 1 and look like a failed model
INTERRUPTED = 130  # as Typer gives

SUMMARY = "Exit codes: 0 pass (or no verdict to give), 1 fail, 2 bad input, 3 tie or inconclusive, 4 unexpected error."

# Quoted text and Python calls are matched only so that they are left unchanged.
_ARGUMENT = re.compile(
    r"""(?<!\w)'[^']*'|\bve\.[\w.]+\([^)]*\)"""
    r"|\b((?:label|batch|split|group|perturbation|replicate|target|query)_key|use_rep|held_out|groupby|prediction_values|"
    r"target_sum|n_top|(?:control|values|predictions|layer|sep|folds|suite|query)(?==))\b"
)


def show(text: str, *, err: bool = False) -> None:
    """Print text. A closed pipe, as after `head`, changes neither outputs nor exit code."""
    try:
        typer.echo(text, err=err)
    except BrokenPipeError:  # Typer would exit with 1, which means fail
        os.dup2(os.open(os.devnull, os.O_WRONLY), (sys.stderr if err else sys.stdout).fileno())


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Turn any error into a message and an exit code."""
    try:
        with _heeding_destructors():
            yield
    except (ValueError, KeyError, TypeError, OSError, ModuleNotFoundError) as error:
        if isinstance(error, drafts.WriteError) and _is_from_hdf5(error.__cause__):
            _abort(BAD_INPUT, error)
        show(f"Error: {_with_options(str(error))}", err=True)
        sys.exit(BAD_INPUT)
    except Exception:  # noqa: BLE001
        traceback.print_exc()
        typer.echo("vae-eval met an unexpected error. This says nothing about the model.", err=True)
        sys.exit(CRASH)


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Keep the libraries' warnings and log lines out of the printed result."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(record=True):
            yield
    finally:
        logging.disable(before)


@contextlib.contextmanager
def _heeding_destructors() -> Iterator[None]:
    """Stop at a Ctrl-C or a failed write inside a destructor, where Python ignores errors. h5py runs thousands."""

    def heed(error: BaseException | None) -> bool:
        if isinstance(error, KeyboardInterrupt):
            _abort(INTERRUPTED)
        if error is not None and _is_from_hdf5(error) and (failure := drafts.write_failure(error)):
            _abort(BAD_INPUT, failure)
        return False

    ignore, print_error = sys.unraisablehook, sys.excepthook  # h5py's destructors call both
    sys.unraisablehook = lambda unraisable: heed(unraisable.exc_value) or ignore(unraisable)
    sys.excepthook = lambda kind, error, trace: heed(error) or print_error(kind, error, trace)
    try:
        yield
    finally:
        sys.unraisablehook, sys.excepthook = ignore, print_error


def _is_from_hdf5(error: BaseException | None) -> bool:
    return "errno = " in str(error)


def _abort(code: int, error: OSError | None = None) -> NoReturn:
    """Exit without unwinding. A destructor cannot raise, and HDF5 crashes at exit once a write has failed."""
    drafts.remove_drafts()
    if error is not None:
        show(f"Error: {error}", err=True)
    os._exit(code)


def _with_options(message: str) -> str:
    """Spell the Python arguments in a message as the options that stand for them."""
    return _ARGUMENT.sub(lambda match: f"--{match[1].replace('_', '-')}" if match[1] else match[0], message)
