"""Write files atomically, and leave no draft behind when the disk is full or the process is stopped."""

import contextlib
import os
import re
import shutil
import signal
import threading
import uuid
from collections.abc import Iterator
from pathlib import Path

_STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
# HDF5 and safetensors give the system's error number only in their text.
_ERROR_NUMBER = re.compile(r"(?:errno =|os error) (\d+)")

_destinations: dict[Path, Path] = {}  # by the folder of each draft in progress


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` only if no error is raised, and takes over its permissions.

    Where that is a folder and `path` is one already, its files are moved in, and the other files there stay.
    """
    parent = path if path.is_dir() else path.resolve().parent  # a folder may be a mount, or its parent read-only
    folder = parent / f".vae-eval-{uuid.uuid4().hex}"
    with _removed_when_stopped():
        try:
            _destinations[folder] = path
            folder.mkdir(0o700)
            draft = folder / f"draft{path.suffix}"
            yield draft
            if path.is_dir():
                for file in draft.iterdir():
                    _replace(file, path / file.name)
            else:
                _replace(draft, path.resolve())
        except Exception as error:
            if failure := write_failure(error):
                raise failure from error
            raise
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            del _destinations[folder]


def write_failure(error: BaseException) -> OSError | None:
    """Reword an error that the system gave for the latest draft. Any other error gives `None`."""
    quoted = _ERROR_NUMBER.search(str(error))
    number = int(quoted[1]) if quoted else getattr(error, "errno", None)
    if not number or not _destinations or isinstance(error, WriteError):
        return None
    # A draft may itself be written through a draft.
    named = [path for path in _destinations.values() if _destinations.keys().isdisjoint(path.parents)]
    return WriteError(number, os.strerror(number), str(named[-1]))


class WriteError(OSError):
    """The system refused a write, as on a full disk."""

    def __str__(self) -> str:
        return (
            f"{self.filename!r} could not be written ({self.strerror}), and is left as it was. "
            "Check that the disk has room, or choose another place."
        )


def remove_drafts() -> None:
    """Remove every draft in progress, before the process ends without unwinding."""
    for folder in list(_destinations):
        shutil.rmtree(folder, ignore_errors=True)


def _replace(draft: Path, path: Path) -> None:
    if path.is_file():
        old = path.stat()
        with contextlib.suppress(AttributeError, OSError):  # only a member may give a file to a group
            os.chown(draft, -1, old.st_gid)
            os.chown(draft, old.st_uid, -1)
        with contextlib.suppress(PermissionError):  # some mounts have no modes
            shutil.copystat(path, draft)  # with any access control list
            os.utime(draft)
    draft.replace(path)


@contextlib.contextmanager
def _removed_when_stopped() -> Iterator[None]:
    """Remove the drafts before a signal ends the process. A handler of the program's own stays."""

    def stop(number: int, _: object) -> None:
        remove_drafts()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    with contextlib.ExitStack() as stack:
        for number in _STOP_SIGNALS:
            if threading.current_thread() is threading.main_thread() and signal.getsignal(number) is signal.SIG_DFL:
                stack.callback(signal.signal, number, signal.signal(number, stop))
        yield
