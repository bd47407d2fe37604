"""SIMD vectors for numba, on LLVM's portable vector types.

A vector is loaded from an array, supports arithmetic with another vector or a scalar, and is stored back. Its width
is 64 bytes on every CPU, so sums are taken in the same order everywhere. An `index` counts elements from the start of
a C-contiguous array, and is not checked.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

VECTOR_BITS = 512
LANES = 16
"""float32 or uint32 values in a vector."""
WIDE_LANES = 8
"""float64 values in a vector."""
ROW_CHUNK = 8
"""float32 values that `sum_rows` takes from each row."""

intrinsic: Callable[[Any], Any] = extending.intrinsic
"""Callers omit the first parameter, which numba's own annotations do not express."""

type Vector = Any
type Lowering = tuple[Any, Callable[..., Any]]


class VectorType(types.Type):
    """The numba type of a vector with elements of `dtype`."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        self.lanes = VECTOR_BITS // dtype.bitwidth
        super().__init__(f"Vector({dtype})")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: VectorType) -> None:
        super().__init__(manager, vector, ir.VectorType(manager[vector.dtype].get_value_type(), vector.lanes))


def _emit_shuffle(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(ir.IntType(32), len(lanes)), lanes))


def _emit_broadcast(context: Any, builder: Any, value: Any, value_type: Any, vector: VectorType) -> Any:
    """Return a vector unchanged, or a scalar in every lane."""
    if isinstance(value_type, VectorType):
        return value
    scalar = context.cast(builder, value, value_type, vector.dtype)
    first_lane = builder.insert_element(context.get_value_type(vector)(None), scalar, cgutils.int32_t(0))
    return _emit_shuffle(builder, first_lane, first_lane, [0] * vector.lanes)


def _emit_operands(context: Any, builder: Any, signature: Any, values: Any) -> list[Any]:
    """Broadcast all arguments to the type of the first."""
    typed_values = zip(values, signature.args, strict=True)
    return [_emit_broadcast(context, builder, *typed_value, signature.args[0]) for typed_value in typed_values]


def _emit_math(builder: Any, name: str, *operands: Any) -> Any:
    """Call the LLVM intrinsic `name` on vectors of floats."""
    vector = operands[0].type
    full_name = f"llvm.{name}.v{vector.count}{vector.element.intrinsic_name}"
    function_type = ir.FunctionType(vector, [vector] * len(operands))
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, full_name), operands)


def get_element_pointer(context: Any, builder: Any, array_type: Any, array: Any, index: Any, pointee: Any) -> Any:
    """Emit the address of `array.flat[index]`, as a pointer to `pointee`."""
    data = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [index]), pointee.as_pointer())


def _define_operators(operators: list[Any], float_instruction: str = "", integer_instruction: str = "") -> None:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        is_float = isinstance(signature.return_type.dtype, types.Float)
        emit_instruction = getattr(builder, float_instruction if is_float else integer_instruction)
        return emit_instruction(*_emit_operands(context, builder, signature, values))

    for function in operators:
        type_callable(function)(lambda _: lambda a, b: a if isinstance(a, VectorType) else None)
        lower_builtin(function, VectorType, types.Any)(lower)


_define_operators([operator.add, operator.iadd], "fadd", "add")
_define_operators([operator.sub, operator.isub], "fsub", "sub")
_define_operators([operator.mul, operator.imul], "fmul", "mul")
_define_operators([operator.truediv], float_instruction="fdiv")
_define_operators([operator.xor, operator.ixor], integer_instruction="xor")
_define_operators([operator.rshift], integer_instruction="lshr")


@intrinsic
def fill_vector(_: Any, array: Any, value: Any) -> Lowering:
    """Return a vector of the element type of `array`, with `value` in every lane."""
    vector = VectorType(array.dtype)

    def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return _emit_broadcast(context, builder, values[1], value, vector)

    return vector(array, value), lower


@intrinsic
def load_vector(_: Any, array: Any, index: Any) -> Lowering:
    """Return the vector that starts at `array.flat[index]`."""
    vector = VectorType(array.dtype)

    def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
        pointer = get_element_pointer(context, builder, array, values[0], values[1], context.get_value_type(vector))
        return builder.load(pointer, align=4)

    return vector(array, types.intp), lower


@intrinsic
def store_vector(_: Any, array: Any, index: Any, vector: Any) -> Lowering:
    """Write `vector` from `array.flat[index]` on."""

    def lower(context: Any, builder: Any, _: Any, values: Any) -> None:
        pointer = get_element_pointer(context, builder, array, values[0], values[1], values[2].type)
        builder.store(values[2], pointer, align=4)

    return types.none(array, types.intp, vector), lower


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Lowering:
    """Return a·b + c with one rounding, for a vector `a`."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _emit_math(builder, "fma", *_emit_operands(context, builder, signature, values))

    return a(a, b, c), lower


@intrinsic
def sqrt_lanes(_: Any, vector: Any) -> Lowering:
    """Return the square root of each lane."""
    return vector(vector), lambda context, builder, _, values: _emit_math(builder, "sqrt", values[0])


@intrinsic
def sum_lanes(_: Any, vector: Any) -> Lowering:
    """Return the sum of the lanes, taken by halves."""

    def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
        value = values[0]
        while (half := value.type.count // 2) >= 1:
            halves = [_emit_shuffle(builder, value, value, list(range(start, start + half))) for start in (0, half)]
            value = builder.fadd(*halves)
        return builder.extract_element(value, cgutils.int32_t(0))

    return vector.dtype(vector), lower


def _emit_comparison(builder: Any, comparison: str, vector: VectorType, left: Any, right: Any) -> Any:
    emit_instruction = builder.fcmp_ordered if isinstance(vector.dtype, types.Float) else builder.icmp_unsigned
    return emit_instruction(comparison, left, right)


def _define_selection(comparison: str) -> Any:
    @intrinsic
    def select_lanes(_: Any, a: Any, b: Any, if_true: Any, if_false: Any) -> Lowering:
        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            left, right, *choices = _emit_operands(context, builder, signature, values)
            return builder.select(_emit_comparison(builder, comparison, a, left, right), *choices)

        return a(a, b, if_true, if_false), lower

    return select_lanes


select_if_equal = _define_selection("==")
"""(a, b, if_true, if_false), lane by lane, for floats or unsigned integers. A comparison with NaN is false."""
select_if_below = _define_selection("<")
"""As `select_if_equal`, for a < b."""


@intrinsic
def mask_below(_: Any, a: Any, b: Any) -> Lowering:
    """Return an integer whose bit i is set where a[i] < b[i]. A comparison with NaN is false."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        flags = _emit_comparison(builder, "<", a, *_emit_operands(context, builder, signature, values))
        return builder.zext(builder.bitcast(flags, ir.IntType(a.lanes)), ir.IntType(64))

    return types.int64(a, b), lower


@intrinsic
def select_by_mask(_: Any, mask: Any, if_set: Any, if_clear: Any) -> Lowering:
    """Return `if_set` in lane i where bit i of `mask` is set, and the vector `if_clear` elsewhere."""

    def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
        bits = builder.trunc(values[0], ir.IntType(if_clear.lanes))
        flags = builder.bitcast(bits, ir.VectorType(ir.IntType(1), if_clear.lanes))
        return builder.select(flags, _emit_broadcast(context, builder, values[1], if_set, if_clear), values[2])

    return if_clear(types.int64, if_set, if_clear), lower


@intrinsic
def scale_random_bits(_: Any, bits: Any, bound: Any) -> Lowering:
    """Return ⌊bits·bound / 2³²⌋ in each lane: 32 random bits become an integer below `bound`."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        wide = ir.VectorType(ir.IntType(64), LANES)
        factors = [builder.zext(operand, wide) for operand in _emit_operands(context, builder, signature, values)]
        return builder.trunc(builder.lshr(builder.mul(*factors), wide([32] * LANES)), values[0].type)

    return bits(bits, bound), lower


@intrinsic
def sum_rows(_: Any, rows: Any, column: Any, picks: Any, weights: Any, first: Any, stop: Any, out: Any) -> Lowering:
    """Sum picked rows with weights, for `LANES` permutations and `ROW_CHUNK` columns at once.

    out[column + c, lane] = Σ weights[slot, column + c] · rows.flat[picks[slot, lane] + column + c],
    over first ≤ slot < stop.
    """
    row_type = ir.VectorType(ir.FloatType(), ROW_CHUNK)

    def lower(context: Any, builder: Any, _: Any, values: Any) -> None:
        rows_value, first_column, picks_value, weights_value, first_slot, stop_slot, out_value = values
        intp = first_column.type
        width = builder.extract_value(context.make_array(weights)(context, builder, weights_value).shape, 1)
        origin = get_element_pointer(context, builder, rows, rows_value, first_column, ir.FloatType())
        sums = [cgutils.alloca_once_value(builder, row_type([0.0] * ROW_CHUNK)) for _ in range(LANES)]
        for half in (0, LANES // 2):  # eight sums at a time stay in AVX2's sixteen registers
            with cgutils.for_range(builder, stop_slot, start=first_slot) as slot:
                index = builder.add(builder.mul(slot.index, width), first_column)
                pointer = get_element_pointer(context, builder, weights, weights_value, index, row_type)
                weight = builder.load(pointer, align=4)
                for lane in range(half, half + LANES // 2):
                    index = builder.add(builder.mul(slot.index, intp(LANES)), intp(lane))
                    pointer = get_element_pointer(context, builder, picks, picks_value, index, cgutils.int32_t)
                    pointer = builder.gep(origin, [builder.zext(builder.load(pointer), intp)])
                    row = builder.load(builder.bitcast(pointer, row_type.as_pointer()), align=4)
                    builder.store(_emit_math(builder, "fma", row, weight, builder.load(sums[lane])), sums[lane])
        for offset, vector in enumerate(_emit_transpose(builder, [builder.load(total) for total in sums])):
            index = builder.mul(builder.add(first_column, intp(offset)), intp(LANES))
            builder.store(vector, get_element_pointer(context, builder, out, out_value, index, vector.type), align=4)

    return types.none(rows, types.intp, picks, weights, types.intp, types.intp, out), lower


def _emit_transpose(builder: Any, rows: list[Any]) -> list[Any]:
    """Turn `LANES` vectors of `ROW_CHUNK` values into the reverse, by separating even and odd elements three times."""
    vectors = [_emit_shuffle(builder, rows[i], rows[i + 1], list(range(LANES))) for i in range(0, LANES, 2)]
    for _ in range(3):
        vectors = [
            _emit_shuffle(builder, vectors[i], vectors[i + 1], list(range(parity, 2 * LANES, 2)))
            for parity in (0, 1)
            for i in range(0, ROW_CHUNK, 2)
        ]
    return vectors
