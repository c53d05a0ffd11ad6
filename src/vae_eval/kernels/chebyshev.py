"""A Chebyshev polynomial of a sparse matrix, applied to a few vectors for about the cost of one."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from vae_eval._compiling import compiled
from vae_eval.kernels.lanes import intrinsic

WIDTH = 16

_VECTOR = ir.VectorType(ir.FloatType(), WIDTH)


@compiled()
def polynomial(
    indptr: np.ndarray, indices: np.ndarray, values: np.ndarray, degree: int, newer: np.ndarray, older: np.ndarray
) -> None:
    """Multiply `newer` by the polynomial of an odd `degree`, and leave the product in `older`, which starts as zeros.

    The matrix is float32 CSR with unsigned indices. The others are float32 rows × `WIDTH`, and both are overwritten.
    """
    row = np.empty(WIDTH, np.float32)
    for power in range(degree):
        factor = np.float32(2 if power else 1)
        for i in range(len(newer)):
            _row_product(indices, values, indptr[i], indptr[i + 1], newer, row)
            for column in range(WIDTH):
                older[i, column] = factor * row[column] - older[i, column]
        older, newer = newer, older


@intrinsic
def _row_product(typing: Any, indices: Any, values: Any, start: Any, stop: Any, block: Any, out: Any) -> Any:
    """Write to `out` the sum, over entries from `start` to `stop`, of the value times that index's row of `block`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        columns, weights, rows, result = (
            context.make_array(signature.args[i])(context, builder, args[i]).data for i in (0, 1, 4, 5)
        )
        rows = builder.bitcast(rows, _VECTOR.as_pointer())
        zeros = ir.Constant(_VECTOR, None)
        sums = [cgutils.alloca_once_value(builder, zeros) for _ in range(2)]
        with cgutils.for_range(builder, args[3], args[2]) as loop:
            column = builder.zext(builder.load(builder.gep(columns, [loop.index])), ir.IntType(64))
            weight = builder.load(builder.gep(weights, [loop.index]))
            weight = builder.insert_element(zeros, weight, ir.IntType(32)(0))
            weight = builder.shuffle_vector(weight, weight, ir.Constant(ir.VectorType(ir.IntType(32), WIDTH), None))
            term = builder.fmul(weight, builder.load(builder.gep(rows, [column]), align=4))
            # The two sums take turns, so that no addition waits for the one before it.
            first, second = map(builder.load, sums)
            builder.store(second, sums[0])
            builder.store(builder.fadd(first, term), sums[1])
        builder.store(builder.fadd(*map(builder.load, sums)), builder.bitcast(result, _VECTOR.as_pointer()), align=4)

    return types.void(indices, values, types.intp, types.intp, block, out), emit
