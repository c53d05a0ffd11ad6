"""Read a torch file with the restricted loader, admitting only data and activation functions."""

import pickle
import pkgutil
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
import torch

from vae_eval.data.names import listing

_ELEMENTWISE = (
    "abs", "celu", "elu", "exp", "gelu", "hardsigmoid", "hardswish", "hardtanh", "leaky_relu", "log_sigmoid", "mish",
    "relu", "relu6", "selu", "sigmoid", "silu", "softplus", "softsign", "square", "tanh",
)  # fmt: skip
# Containers, and the functions by which the libraries rebuild their arrays and tables.
_BY_NAME = frozenset({
    *(f"builtins.{name}" for name in ("bytes", "dict", "float", "frozenset", "int", "list", "range", "slice", "str")),
    *(f"{module}.{name}" for module in ("torch._C._nn", "torch.nn.functional") for name in _ELEMENTWISE),
    "torch.nn.modules.container.Sequential", "torch.nn.modules.linear.Identity",
    "datetime.date", "datetime.datetime", "datetime.timedelta",
    "numpy.dtype", "numpy.matrix", "numpy.ndarray", "numpy.rec.recarray", "numpy.recarray",
    "numpy._core.multiarray._reconstruct", "numpy._core.multiarray.scalar",
    "numpy.core.multiarray._reconstruct", "numpy.core.multiarray.scalar",
    "numpy.ma.MaskedArray", "numpy.ma.core.MaskedArray", "numpy.ma.core._mareconstruct",
    "pandas.NA", "pandas._libs.missing.NA", "pandas._libs.sparse.IntIndex",
    "pandas._libs.arrays.__pyx_unpickle_NDArrayBacked", "pandas._libs.internals._unpickle_block",
    "pandas._libs.tslibs.timedeltas._timedelta_unpickle", "pandas._libs.tslibs.timestamps._unpickle_timestamp",
    "pandas.core.indexes.base._new_Index", "pandas.core.indexes.datetimes._new_DatetimeIndex",
    "pandas.core.indexes.interval._new_IntervalIndex",
    "pandas.core.internals.managers.BlockManager", "pandas.core.internals.managers.SingleBlockManager",
    "pyarrow.lib._restore_array", "pyarrow.lib.py_buffer", "pyarrow.lib.type_for_alias",
    "jax._src.array._reconstruct_array",
})  # fmt: skip
# By the start of a module's name, the classes whose subclasses there are admitted.
_BY_BASE: dict[str, Any] = {
    "numpy": np.generic,
    "pandas": (pd.DataFrame, pd.Series, pd.Index, pd.api.extensions.ExtensionArray, pd.api.extensions.ExtensionDtype),
    "scipy.sparse": (scipy.sparse.spmatrix, scipy.sparse.sparray),
    "torch.nn.modules.activation": torch.nn.Module,
    # Every save holds the parameters of the Pyro models that ran before it, with their constraints.
    "torch.distributions.constraints": torch.distributions.constraints.Constraint,
    "pyro.distributions.constraints": torch.distributions.constraints.Constraint,
}


class _TorchFunctions:
    """Stands for the namespace from which a pickle takes `torch.exp` and the like."""


def _torch_function(namespace: object, name: object) -> Any:
    if namespace is not _TorchFunctions or name not in _ELEMENTWISE:
        raise pickle.UnpicklingError(f"The file asks for the attribute {name!r}.")
    return getattr(torch, str(name))


_REPLACED: dict[str, Any] = {
    "builtins.getattr": _torch_function,
    "torch._C._VariableFunctionsClass": _TorchFunctions,
    "collections.defaultdict": lambda _factory=None: {},  # the restricted loader fills only plain dicts
}


def read_pickled(file: Path, *, trust: bool) -> Any:
    """Read the file onto the CPU. Only with `trust` can it run code."""
    where = repr(str(file))
    remedy = "If you trust where it came from, pass trust=True (in the shell, --trust)."
    try:
        if trust:
            return torch.load(file, "cpu", weights_only=False)
        needed = torch.serialization.get_unsafe_globals_in_checkpoint(file)
        if not (refused := sorted(name for name in needed if not _is_admitted(name))):
            named = [(_REPLACED.get(name) or _resolve(name), name) for name in needed]
            with torch.serialization.safe_globals([*named, *(getattr(np.dtypes, name) for name in np.dtypes.__all__)]):
                return torch.load(file, "cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise ValueError(f"{where} is damaged, or holds more than an ordinary save does. {remedy}") from error
    except ImportError as error:
        # pandas names a missing pyarrow only in its text.
        package = "pyarrow" if "pyarrow" in str(error) else str(error.name).partition(".")[0]
        raise ModuleNotFoundError(
            f"{where} was saved with {package}, which cannot be imported here ({error}). Install {package}.",
            name=package,
        ) from error
    except Exception as error:  # a damaged archive can raise anything
        raise ValueError(f"{where} cannot be read as a saved model ({error}). Save the model again.") from error
    raise ValueError(f"{where} needs {listing(refused)}, and loading it could run code. {remedy}")


def _is_admitted(name: str) -> bool:
    if name in _BY_NAME or name in _REPLACED:
        return True
    module, _, attribute = name.rpartition(".")
    # Nothing is imported to find out, since an import runs code.
    found = getattr(sys.modules.get(module), "__dict__", {}).get(attribute)
    bases = [base for start, base in _BY_BASE.items() if f"{module}.".startswith(f"{start}.")]
    return isinstance(found, type) and any(issubclass(found, base) for base in bases)


def _resolve(name: str) -> Any:
    return pkgutil.resolve_name(":".join(name.rsplit(".", 1)))
