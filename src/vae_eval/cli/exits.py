"""Exit codes, and errors as one plain message."""

import contextlib
import logging
import os
import re
import sys
import traceback
import warnings
from collections.abc import Iterator

import typer

BY_STATUS = {"pass": 0, "fail": 1, "inconclusive": 3}
BAD_INPUT = 2  # also what Typer gives for a mistake in the arguments
CRASH = 4  # left to Python, a crash would give 1 and look like a failed model

SUMMARY = "Exit codes: 0 pass (or no verdict to give), 1 fail, 2 bad input, 3 inconclusive, 4 unexpected error."

# Quoted text and Python calls are matched only so that they are left unchanged.
_ARGUMENT = re.compile(
    r"""(?<!\w)'[^']*'|\bve\.[\w.]+\([^)]*\)"""
    r"|\b((?:label|batch|split|group|perturbation|replicate)_key|use_rep|held_out|groupby|(?:control|values|predictions)(?==))\b"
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
        yield
    except (ValueError, KeyError, TypeError, OSError, ModuleNotFoundError) as error:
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


def _with_options(message: str) -> str:
    """Spell the Python arguments in a message as the options that stand for them."""
    return _ARGUMENT.sub(lambda match: f"--{match[1].replace('_', '-')}" if match[1] else match[0], message)
