"""SIMD vector values for Numba, by default with 32 lanes: one per bit of a graph word.

Numba's loop vectoriser cannot keep a tile in registers or use a word as a lane mask. LLVM lowers
these vectors to the instruction set of the CPU: AVX-512, AVX2 or NEON.
"""

import operator
from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core.base import BaseContext
from numba.core.cgutils import get_or_insert_function
from numba.core.typing import Signature
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable
from numpy.typing import DTypeLike

LANES = 32
INT8, INT16, INT32 = ir.IntType(8), ir.IntType(16), ir.IntType(32)
_CACHE_LINE_BYTES = 64

Emitter = Callable[..., ir.Value]
Intrinsic = Callable[..., Any]


def allocate_aligned(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Return zeros that start at a cache line. A vector load that spans two lines costs double."""
    byte_count = int(np.prod(shape)) * np.dtype(dtype).itemsize
    buffer = np.zeros(byte_count + _CACHE_LINE_BYTES, np.uint8)
    start = -buffer.ctypes.data % _CACHE_LINE_BYTES
    return buffer[start : start + byte_count].view(dtype).reshape(shape)


class Vector(types.Type):
    """The Numba type of `lane_count` values of the scalar type `element`."""

    def __init__(self, element: types.Type, lane_count: int = LANES) -> None:
        self.element, self.lane_count = element, lane_count
        super().__init__(f"tokencut_vector({element}, {lane_count})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: "models.DataModelManager", vector: Vector) -> None:
        element = manager.lookup(vector.element).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lane_count))


def define_intrinsic(infer_type: Callable[..., types.Type]) -> Callable[[Emitter], Intrinsic]:
    """Turn `emit(builder, *values)` into a function that kernels call without the `builder`.

    `infer_type` maps the arguments' Numba types to the result's. `emit` receives a contiguous
    array as the pointer to its data.
    """

    def wrap_emitter(emit: Emitter) -> Intrinsic:
        def emit_body(
            context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: list
        ) -> ir.Value:
            arguments = [
                context.make_array(value_type)(context, builder, value).data
                if isinstance(value_type, types.Array)
                else value
                for value_type, value in zip(signature.args, values, strict=True)
            ]
            return emit(builder, *arguments)

        return intrinsic(wraps(emit)(lambda _, *args: (infer_type(*args)(*args), emit_body)))

    return wrap_emitter


def emit_load(
    builder: ir.IRBuilder, pointer: ir.Value, offset: ir.Value, value_type: ir.Type
) -> ir.Value:
    """Load a `value_type` from `offset` elements after `pointer`."""
    address = builder.bitcast(builder.gep(pointer, [offset]), value_type.as_pointer())
    return builder.load(address, align=1)


def emit_store(builder: ir.IRBuilder, pointer: ir.Value, offset: ir.Value, value: ir.Value) -> None:
    address = builder.bitcast(builder.gep(pointer, [offset]), value.type.as_pointer())
    builder.store(value, address, align=1)


def emit_shuffle(builder: ir.IRBuilder, vector: ir.Value, lanes: Iterable[int]) -> ir.Value:
    indices = list(lanes)
    return builder.shuffle_vector(vector, vector, ir.VectorType(INT32, len(indices))(indices))


def emit_splat(builder: ir.IRBuilder, value: ir.Value, lane_count: int = LANES) -> ir.Value:
    undefined = ir.VectorType(value.type, lane_count)(ir.Undefined)
    vector = builder.insert_element(undefined, value, INT32(0))
    return emit_shuffle(builder, vector, [0] * lane_count)


def emit_call(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    function_type = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(get_or_insert_function(builder.module, function_type, name), arguments)


def emit_pair_products(builder: ir.IRBuilder, left: ir.Value, right: ir.Value) -> ir.Value:
    """Multiply two int16 vectors and add adjacent products in int32: `vpmaddwd` on x86."""
    count = left.type.count
    products = builder.mul(*(builder.sext(v, ir.VectorType(INT32, count)) for v in (left, right)))
    return builder.add(*(emit_shuffle(builder, products, range(i, count, 2)) for i in (0, 1)))


store_vector = define_intrinsic(lambda *_: types.void)(emit_store)


@define_intrinsic(Vector)
def splat(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """Broadcast `value` to all lanes."""
    return emit_splat(builder, value)


@define_intrinsic(lambda total, *_: total)
def add_pair_products(
    builder: ir.IRBuilder,
    total: ir.Value,
    left: ir.Value,
    left_offset: ir.Value,
    right: ir.Value,
    right_offset: ir.Value,
) -> ir.Value:
    """Add to `total` the dot products of 32 int16 pairs of `left` with one pair of `right`."""
    pairs = emit_load(builder, left, left_offset, ir.VectorType(INT16, 2 * LANES))
    pair = emit_splat(builder, emit_load(builder, right, right_offset, INT32))
    products = emit_pair_products(builder, pairs, builder.bitcast(pair, pairs.type))
    return builder.add(total, products)


@define_intrinsic(lambda total, *_: total)
def add_masked(
    builder: ir.IRBuilder, total: ir.Value, addend: ir.Value, word: ir.Value
) -> ir.Value:
    """Add the float vector `addend` to `total` in the lanes whose bit of `word` is set."""
    mask = builder.bitcast(builder.trunc(word, INT32), ir.VectorType(ir.IntType(1), LANES))
    return builder.select(mask, builder.fadd(total, addend), total)


@define_intrinsic(lambda *_: types.uint32)
def compare_greater(builder: ir.IRBuilder, integers: ir.Value, threshold: ir.Value) -> ir.Value:
    """Return a word with a set bit for each lane in which `integers` exceeds `threshold`."""
    return builder.bitcast(builder.icmp_signed(">", integers, threshold), INT32)


@define_intrinsic(lambda _: types.int32)
def count_set_bits(builder: ir.IRBuilder, word: ir.Value) -> ir.Value:
    return builder.ctpop(builder.trunc(word, INT32))


def _define_unary(element: types.Type, emit: Emitter) -> Intrinsic:
    """Define the function `emit(builder, vector, result_type)`, whose lanes are `element`s."""
    scalar = ir.FloatType() if element == types.float32 else INT32
    return define_intrinsic(lambda vector: Vector(element, vector.lane_count))(
        lambda builder, vector: emit(builder, vector, ir.VectorType(scalar, vector.type.count))
    )


to_float = _define_unary(types.float32, ir.IRBuilder.sitofp)
to_int = _define_unary(types.int32, ir.IRBuilder.fptosi)  # rounds towards zero
to_bits = _define_unary(types.int32, ir.IRBuilder.bitcast)
from_bits = _define_unary(types.float32, ir.IRBuilder.bitcast)
floor = _define_unary(
    types.float32, lambda b, x, t: emit_call(b, f"llvm.floor.v{t.count}f32", t, x)
)
sqrt = _define_unary(types.float32, lambda b, x, t: emit_call(b, f"llvm.sqrt.v{t.count}f32", t, x))


def _define_binary(
    function: Intrinsic, emit_float: Emitter | None = None, emit_int: Emitter | None = None
) -> None:
    """Overload `function` for a vector and either a vector or a scalar, which is broadcast."""
    type_callable(function)(
        lambda _: lambda left, right: left if isinstance(left, Vector) else None
    )

    @lower_builtin(function, Vector, Vector)
    @lower_builtin(function, Vector, types.Number)
    def emit_operation(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: list
    ) -> ir.Value:
        (left, right), (vector, right_type) = values, signature.args
        if not isinstance(right_type, Vector):
            scalar = context.cast(builder, right, right_type, vector.element)
            right = emit_splat(builder, scalar, vector.lane_count)
        emit = emit_float if vector.element == types.float32 else emit_int
        assert emit, f"{function.__name__} is not defined for {vector}"
        return emit(builder, left, right)


def maximum(left: Vector, right: Vector | float) -> Vector:
    """Return the larger float of each lane. Only a kernel can call it."""
    raise NotImplementedError


def minimum(left: Vector, right: Vector | float) -> Vector:
    """Return the smaller float of each lane. Only a kernel can call it."""
    raise NotImplementedError


_FMA_FLAGS = ("contract",)  # lets LLVM fuse a multiplication and an addition
_define_binary(operator.add, lambda b, x, y: b.fadd(x, y, flags=_FMA_FLAGS), ir.IRBuilder.add)
_define_binary(operator.sub, lambda b, x, y: b.fsub(x, y, flags=_FMA_FLAGS), ir.IRBuilder.sub)
_define_binary(operator.mul, lambda b, x, y: b.fmul(x, y, flags=_FMA_FLAGS), ir.IRBuilder.mul)
_define_binary(operator.truediv, ir.IRBuilder.fdiv)
_define_binary(operator.lshift, emit_int=ir.IRBuilder.shl)
_define_binary(operator.and_, emit_int=ir.IRBuilder.and_)
_define_binary(operator.or_, emit_int=ir.IRBuilder.or_)
_define_binary(operator.xor, emit_int=ir.IRBuilder.xor)
_define_binary(maximum, lambda b, x, y: b.select(b.fcmp_ordered(">", x, y), x, y))
_define_binary(minimum, lambda b, x, y: b.select(b.fcmp_ordered("<", x, y), x, y))
