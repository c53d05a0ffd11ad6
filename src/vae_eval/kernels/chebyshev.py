"""A Chebyshev polynomial of a sparse matrix, applied to a few vectors for about the cost of one."""

import numpy as np

from vae_eval._compiling import compiled
from vae_eval.kernels.lanes import row_adder

WIDTH = 16

_add_row = row_adder(WIDTH)


@compiled()
def polynomial(
    indptr: np.ndarray, indices: np.ndarray, values: np.ndarray, degree: int, newer: np.ndarray, older: np.ndarray
) -> None:
    """Multiply `newer` by the polynomial of an odd `degree`, and leave the product in `older`, which starts as zeros.

    The matrix is float32 CSR with unsigned indices. The others are float32 rows × `WIDTH`, and both are overwritten.
    """
    row = np.zeros(WIDTH, np.float32)
    for power in range(degree):
        factor = np.float32(2 if power else 1)
        for i in range(len(newer)):
            _add_row(indices, values, indptr[i], indptr[i + 1], newer, row, 0)
            for column in range(WIDTH):
                older[i, column], row[column] = factor * row[column] - older[i, column], 0
        older, newer = newer, older
