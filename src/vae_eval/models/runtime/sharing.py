"""Let threads use a model, although a module's mode and torch's generator belong to the whole process."""

import contextlib
import functools
import inspect
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from vae_eval._team import Turn
from vae_eval.kernels.threads import own_torch_threads

TURN = Turn()  # held by the thread that has torch's generator

_local = threading.local()
_counting = threading.Lock()
_in_use: dict[torch.nn.Module, tuple[int, bool]] = {}  # each part's users, and its mode before the first came


@contextlib.contextmanager
def evaluation_mode(module: torch.nn.Module | None) -> Iterator[None]:
    """Switch off training mode. The last thread to leave restores it."""
    parts = [] if module is None else list(module.modules())
    with _counting:
        for part in parts:
            users, mode = _in_use.get(part, (0, part.training))
            _in_use[part] = users + 1, mode
            vars(part)["training"] = False
    try:
        yield
    finally:
        with _counting:
            for part in parts:
                users, mode = _in_use.pop(part)
                if users > 1:
                    _in_use[part] = users - 1, mode
                else:
                    vars(part)["training"] = mode


@contextlib.contextmanager
def alone(device: torch.device) -> Iterator[None]:
    """Have torch's generators and threads to oneself, and put the generators back afterwards."""
    on_cpu = device.type == "cpu"
    with (
        TURN,
        own_torch_threads() if on_cpu else contextlib.nullcontext(),
        torch.random.fork_rng([] if on_cpu else [device], device_type="cuda" if on_cpu else device.type),
    ):
        yield


@contextlib.contextmanager
def beside_others() -> Iterator[None]:
    """Give this thread a CPU generator of its own, which draws what torch's would from the same seed."""
    outer = getattr(_local, "generator", None)
    _local.generator = torch.Generator()
    try:
        with _OwnDraws() if outer is None else contextlib.nullcontext():
            yield
    finally:
        _local.generator = outer


def seed(value: int, device: torch.device) -> None:
    """Seed the generators that this thread draws from: the CPU's, and that of any other device."""
    (getattr(_local, "generator", None) or torch.default_generator).manual_seed(value)
    if device.type != "cpu":
        with torch.accelerator.device_index(device.index):
            torch.get_device_module(device).manual_seed(value)


def usable_device(name: str | torch.device) -> torch.device:
    """Return a device with its index, or say why it cannot be used."""
    try:
        return torch.ones(1, device=name).cpu().to(name).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise ValueError(f"torch cannot compute on the device {name!r} ({error}). Pass device='cpu'.") from error


class _OwnDraws(TorchFunctionMode):
    """torch's distributions take no generator, so the process's one is given this thread's state for each draw."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not _may_draw(function.__name__, inspect.isfunction(function)):
            return function(*args, **(kwargs or {}))
        with TURN:
            shared = torch.default_generator
            before = shared.get_state()
            try:
                shared.set_state(_local.generator.get_state())
                return function(*args, **(kwargs or {}))
            finally:
                _local.generator.set_state(shared.get_state())
                shared.set_state(before)


@functools.cache
def _may_draw(name: str, in_python: bool) -> bool:
    """Go by torch's own tag. A Python function that is no operator may call any."""
    operator: Any = None if name.startswith("__") else getattr(torch.ops.aten, name, None)
    if not hasattr(operator, "overloads"):
        return in_python and not name.startswith("__")
    return any(torch.Tag.nondeterministic_seeded in getattr(operator, each).tags for each in operator.overloads())
