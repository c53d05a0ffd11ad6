"""A short vector of float32 as a value inside numba kernels, and the few operations on it that they need.

numba's own vectoriser does not keep a block of running sums in registers, which is where a matrix product
gets its speed. These vectors are plain LLVM ones, so they compile for any processor.
Nothing here checks bounds, and offsets count elements from the start of a C-contiguous array.
"""

import functools
from typing import Any

from llvmlite import ir
from numba import config, extending, types
from numba.core import cgutils, codegen
from numba.extending import models, register_model

# Callers leave out an intrinsic's first argument, which its annotations cannot say.
intrinsic: Any = extending.intrinsic

_CHOSEN_FEATURES = vars(config)["CPU_FEATURES"]
_FEATURES = codegen.get_host_cpu_features() if _CHOSEN_FEATURES is None else _CHOSEN_FEATURES

# Four vectors of sums must fit the registers, with room to spare.
LANES = 64 if "+avx512f" in _FEATURES else 16

_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_INT32 = ir.IntType(32)


class _Lanes(types.Type):
    def __init__(self) -> None:
        super().__init__(name="Lanes")


_lanes = _Lanes()


@register_model(_Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _VECTOR)


@intrinsic
def splat(typing: Any, value: Any) -> Any:
    """Repeat a value in every lane."""
    return _lanes(types.float32), lambda context, builder, signature, args: _splat(builder, args[0])


@intrinsic
def load(typing: Any, array: Any, offset: Any) -> Any:
    """Read consecutive values."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_vector_at(builder, _data(context, builder, array, args[0]), args[1]), align=4)

    return _lanes(array, types.intp), emit


@intrinsic
def store(typing: Any, array: Any, offset: Any, vector: Any) -> Any:
    """Write consecutive values."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _vector_at(builder, _data(context, builder, array, args[0]), args[1]), align=4)

    return types.void(array, types.intp, _lanes), emit


@intrinsic
def prefetch(typing: Any, array: Any, offset: Any) -> Any:
    """Start bringing a value of any type into the cache."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        place = builder.gep(context.make_array(array)(context, builder, args[0]).data, [args[1]])
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT32, _INT32, _INT32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch")
        builder.call(function, [builder.bitcast(place, cgutils.voidptr_t), _INT32(0), _INT32(2), _INT32(1)])

    return types.void(array, types.intp), emit


@intrinsic
def add_scaled(typing: Any, sums: Any, vector: Any, factor: Any) -> Any:
    """Return `sums + vector * factor`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _call(builder, "fmuladd", args[1], _splat(builder, args[2]), args[0])

    return _lanes(_lanes, _lanes, types.float32), emit


@intrinsic
def root(typing: Any, vector: Any) -> Any:
    """Take the square root of each lane."""
    return _lanes(_lanes), lambda context, builder, signature, args: _call(builder, "sqrt", args[0])


@intrinsic
def lesser(typing: Any, first: Any, second: Any) -> Any:
    """Take the smaller value in each lane."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", *args), *args)

    return _lanes(_lanes, _lanes), emit


@intrinsic
def at_most(typing: Any, vector: Any, limit: Any) -> Any:
    """Return an integer with a bit set for each lane that does not exceed the limit."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _bits(builder, builder.fcmp_ordered("<=", args[0], _splat(builder, args[1])))

    return types.int64(_lanes, types.float32), emit


@intrinsic
def not_zero(typing: Any, vector: Any) -> Any:
    """Return an integer with a bit set for each lane that is not zero, as NaN is not."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _bits(builder, builder.fcmp_unordered("!=", args[0], ir.Constant(_VECTOR, None)))

    return types.int64(_lanes), emit


@intrinsic
def lowest_bit(typing: Any, bits: Any) -> Any:
    """Return the place of the lowest set bit."""
    return types.int64(types.int64), lambda context, builder, signature, args: builder.cttz(args[0], cgutils.true_bit)


@intrinsic
def squared_distances(typing: Any, points: Any, rows: Any, panels: Any, panel: Any, lane: Any) -> Any:
    """Return four vectors: from each of four `rows` of `points` to the points of a panel, from `lane` on.

    `panels` is panels × dimensions × points. Squared differences are summed in the order of the dimensions,
    so a pair of points gives the same bits wherever it is met, and either way round.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        packed = context.make_array(panels)(context, builder, args[2])
        _, n_dims, width = cgutils.unpack_tuple(builder, packed.shape)
        first = builder.gep(packed.data, [builder.add(builder.mul(args[3], builder.mul(n_dims, width)), args[4])])
        values = _data(context, builder, points, args[0])
        starts = [builder.gep(values, [builder.mul(row, n_dims)]) for row in cgutils.unpack_tuple(builder, args[1])]
        sums = [cgutils.alloca_once_value(builder, ir.Constant(_VECTOR, None)) for _ in starts]
        with cgutils.for_range(builder, n_dims) as loop:
            others = builder.load(_vector_at(builder, first, builder.mul(loop.index, width)), align=4)
            for start, total in zip(starts, sums, strict=True):
                step = builder.fsub(others, _splat(builder, builder.load(builder.gep(start, [loop.index]))))
                builder.store(_call(builder, "fmuladd", step, step, builder.load(total)), total)
        return context.make_tuple(builder, signature.return_type, [builder.load(total) for total in sums])

    return types.UniTuple(_lanes, 4)(points, types.UniTuple(types.intp, 4), panels, types.intp, types.intp), emit


def row_adder(width: int) -> Any:
    """Make the product of one sparse row with a float32 `block` of `width` columns, whose sums stay in registers.

    It is called as `add(indices, values, start, stop, block, out, offset)`, and adds to `out` from `offset` on.
    """
    vector = ir.VectorType(ir.FloatType(), width)

    def add(typing: Any, indices: Any, values: Any, start: Any, stop: Any, block: Any, out: Any, offset: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            columns = context.make_array(indices)(context, builder, args[0]).data
            weights, rows, result = (_data(context, builder, signature.args[i], args[i]) for i in (1, 4, 5))
            rows, result = (builder.bitcast(p, vector.as_pointer()) for p in (rows, builder.gep(result, [args[6]])))
            # Where the registers allow, two sums take turns, so that no addition waits for the one before it.
            sums = [cgutils.alloca_once_value(builder, ir.Constant(vector, None)) for _ in range(1 + (width <= 32))]
            with cgutils.for_range(builder, args[3], args[2]) as loop:
                column = builder.zext(builder.load(builder.gep(columns, [loop.index])), ir.IntType(64))
                weight = _splat(builder, builder.load(builder.gep(weights, [loop.index])), vector)
                row = builder.load(builder.gep(rows, [column]), align=4)
                first, *others = map(builder.load, sums)
                for total, place in zip([*others, _call(builder, "fmuladd", weight, row, first)], sums, strict=True):
                    builder.store(total, place)
            total = functools.reduce(builder.fadd, map(builder.load, sums), builder.load(result, align=4))
            builder.store(total, result, align=4)

        return types.void(indices, values, types.intp, types.intp, block, out, types.intp), emit

    return intrinsic(add)


def _data(context: Any, builder: Any, kind: Any, array: Any) -> Any:
    if kind.dtype != types.float32 or kind.layout != "C":
        raise TypeError(f"Vectors are read from C-contiguous float32 arrays, not from {kind}.")
    return context.make_array(kind)(context, builder, array).data


def _vector_at(builder: Any, data: Any, offset: Any) -> Any:
    return builder.bitcast(builder.gep(data, [offset]), _VECTOR.as_pointer())


def _bits(builder: Any, marks: Any) -> Any:
    return builder.zext(builder.bitcast(marks, ir.IntType(LANES)), ir.IntType(64))


def _splat(builder: Any, value: Any, vector: Any = _VECTOR) -> Any:
    first = builder.insert_element(ir.Constant(vector, ir.Undefined), value, _INT32(0))
    return builder.shuffle_vector(first, first, ir.Constant(ir.VectorType(_INT32, vector.count), None))


def _call(builder: Any, name: str, *vectors: Any) -> Any:
    vector = vectors[0].type
    kind = ir.FunctionType(vector, [vector] * len(vectors))
    return builder.call(
        cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{vector.count}f32"), vectors
    )
