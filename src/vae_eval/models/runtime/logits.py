"""The logits of a decoder's last layer, computed a tile of rows at a time so that they stay in the cache."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from vae_eval.kernels.products import GROUP, strips, times_strips
from vae_eval.models.runtime.tensors import array

_SAMPLES_PER_DIMENSION = 3  # with fewer, a cell's own product costs more than it saves


@dataclass(frozen=True)
class HiddenLayer:
    """A decoder's only hidden layer before its ReLU: `values` is `z @ slope.T`, plus a constant for each cell."""

    values: Tensor
    z: Tensor
    slope: Tensor


class Rows:
    """The inputs of a last layer, with a constant one for the bias."""

    def __init__(self, inputs: Tensor) -> None:
        self._inputs = _with_column(inputs, 1)

    def times(self, weights: np.ndarray, rows: slice) -> np.ndarray:
        """Multiply some rows by a layer's `weights`. The result has padding columns."""
        return times_strips(self._inputs[rows], weights)


class SampleRows(Rows):
    """The same for many samples of each cell, in about a third of the products.

    Most units are on in nearly all of a cell's samples, or in hardly any. As relu(x) = x + relu(-x), the first kind
    adds a term that is linear in z, and what remains of both kinds is nearly all zeros.
    """

    def __init__(self, layer: HiddenLayer, n_samples: int) -> None:
        values, z = (part.unflatten(0, (-1, n_samples)) for part in (layer.values, layer.z))
        centre = values.mean(dim=1, keepdim=True)
        on = centre > 0
        super().__init__((values * torch.where(on, -1.0, 1.0)).relu_().flatten(0, 1))
        self._linear = _with_column(torch.cat([layer.slope.T * on, centre * on], dim=1), 0)
        self._steps = _with_column((z - z.mean(dim=1, keepdim=True)).flatten(0, 1), 1)
        self._cells = np.arange(len(self._steps)) // n_samples

    @staticmethod
    def pay(layer: HiddenLayer, n_samples: int) -> bool:
        """Say whether so many samples are worth it, and fill the kernel's groups of rows."""
        return n_samples >= _SAMPLES_PER_DIMENSION * (layer.z.shape[1] + 1) and n_samples % GROUP == 0

    def times(self, weights: np.ndarray, rows: slice) -> np.ndarray:
        """Multiply some rows, from a multiple of `GROUP` on, by a layer's `weights`."""
        cells = self._cells[rows]
        linear = self._linear[cells[0] : cells[-1] + 1]
        by_cell = times_strips(linear.reshape(-1, linear.shape[2]), weights).reshape(*linear.shape[:2], -1)
        return times_strips(self._inputs[rows], weights, self._steps[rows], by_cell, cells - cells[0])


class Logits:
    """Rows of `head(inputs)`, on demand. Without a head they are the inputs, and without those there are none."""

    def __init__(self, inputs: Tensor | None, head: torch.nn.Linear | None, rows: Rows | None = None) -> None:
        self._given, self._rows = np.empty((0, 0), np.float32), None
        if inputs is not None and head is not None:
            self._rows = rows or Rows(inputs)
            self._weights = strips(np.column_stack([array(head.weight), array(head.bias)]))
        elif inputs is not None:
            self._given = array(inputs)

    def __getitem__(self, rows: slice) -> np.ndarray:
        return self._given[rows] if self._rows is None else self._rows.times(self._weights, rows)


def _with_column(values: Tensor, constant: float) -> np.ndarray:
    return array(torch.nn.functional.pad(values, (0, 1), value=constant))
