"""A Chebyshev polynomial of a sparse matrix, applied to a few vectors for about the cost of one."""

import functools

import numpy as np

from vae_eval._compiling import compiled
from vae_eval.kernels import threads
from vae_eval.kernels.lanes import row_adder

WIDTH = 16

_ROWS = 8_192
_add_row = row_adder(WIDTH)


def polynomial(
    indptr: np.ndarray, indices: np.ndarray, values: np.ndarray, degree: int, newer: np.ndarray, older: np.ndarray
) -> None:
    """Multiply `newer` by the polynomial of an odd `degree`, and leave the product in `older`, which starts as zeros.

    The matrix is float32 CSR with unsigned indices. The others are float32 rows × `WIDTH`, and both are overwritten.
    """
    blocks = threads.spans(len(newer), _ROWS)
    for power in range(degree):
        factor = np.float32(2 if power else 1)
        steps = [
            functools.partial(_step, indptr[rows.start :], indices, values, factor, newer, older[rows])
            for rows in blocks
        ]
        threads.side_by_side(*steps)
        older, newer = newer, older


@compiled()
def _step(
    indptr: np.ndarray, indices: np.ndarray, values: np.ndarray, factor: float, newer: np.ndarray, older: np.ndarray
) -> None:
    """Take one step of the recurrence in the rows that `older` holds, which are the first of `indptr`."""
    row = np.zeros(WIDTH, np.float32)
    for i in range(len(older)):
        _add_row(indices, values, indptr[i], indptr[i + 1], newer, row, 0)
        for column in range(WIDTH):
            older[i, column], row[column] = factor * row[column] - older[i, column], 0
