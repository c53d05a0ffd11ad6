"""An embedding of cells, with its neighbour graph searched once."""

from dataclasses import dataclass, field

import numpy as np

from vae_eval.kernels.neighbors import nearest


@dataclass(eq=False)
class Embedding:
    """Finite coordinates, one row per cell of `Context.cells`. Never write to `values`."""

    name: str
    values: np.ndarray
    _graph: tuple[np.ndarray, np.ndarray] | None = field(default=None, repr=False)
    _subsets: dict[bytes, "Embedding"] = field(default_factory=dict, repr=False)

    def neighbors(self, k: int) -> tuple[np.ndarray, np.ndarray]:
        """Return indices and distances of each cell's `k` nearest others. Ask for the largest `k` first."""
        if self._graph is None or self._graph[0].shape[1] < k:
            self._graph = nearest(self.values, k)
        return self._graph[0][:, :k], self._graph[1][:, :k]

    def subset(self, keep: np.ndarray) -> "Embedding":
        """Keep the cells of a boolean mask. The same mask gives the same object, and so the same graph."""
        if keep.all():
            return self
        return self._subsets.setdefault(np.packbits(keep).tobytes(), Embedding(self.name, self.values[keep]))
