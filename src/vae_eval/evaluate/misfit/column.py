"""Tell a column of misfit that an earlier call wrote from one of the user's."""

import numpy as np

from vae_eval._on_disk import Data, column_of
from vae_eval.results import store


def require_free(data: Data, key: str) -> None:
    """Refuse to replace `obs[key]` unless the result under the same key wrote it, and its sample still agrees."""
    if key not in data.obs.columns:
        return
    column, entry = column_of(data.obs, key), store.entries(data).get(key)
    if entry is not None and entry["tool"] == "misfit" and column.dtype.kind == "f":
        earlier = store.unpack(entry).tables["cells"].drop_duplicates("cell", keep=False).set_index("cell")["misfit"]
        sampled = data.obs_names.isin(earlier.index) & ~data.obs_names.duplicated(keep=False)
        if np.allclose(column.to_numpy()[sampled], earlier[data.obs_names[sampled]], equal_nan=True):
            return
    raise ValueError(
        f"obs[{key!r}] holds values that no stored result of ve.tl.misfit accounts for. "
        "Delete that column, or name another with key_added."
    )
