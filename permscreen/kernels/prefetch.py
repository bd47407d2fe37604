"""Cache hints, for access patterns that a CPU cannot predict. The index may lie past the end of the array."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from permscreen.kernels.vectors import Lowering, get_element_pointer, intrinsic

HIGH_LOCALITY = 3
DATA_CACHE = 1


def _define_prefetch(*, for_write: bool) -> Any:
    @intrinsic
    def prefetch_element(_: Any, array: Any, index: Any) -> Lowering:
        def lower(context: Any, builder: Any, _: Any, values: Any) -> None:
            pointer = get_element_pointer(context, builder, array, values[0], values[1], cgutils.int8_t)
            function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
            function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
            builder.call(function, [pointer, *map(cgutils.int32_t, (int(for_write), HIGH_LOCALITY, DATA_CACHE))])

        return types.void(array, types.intp), lower

    return prefetch_element


prefetch_for_read = _define_prefetch(for_write=False)
"""(array, index): `array.flat[index]` is about to be read."""
prefetch_for_write = _define_prefetch(for_write=True)
"""(array, index): `array.flat[index]` is about to be written."""
