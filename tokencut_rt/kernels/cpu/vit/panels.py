"""Vector loads, stores and dot products for contiguous (rows, LANES) panels."""

from llvmlite import ir
from numba import types
from numba.core import cgutils

from tokencut_rt.kernels.cpu.simd import (
    INT8,
    INT32,
    Intrinsic,
    Vector,
    define_intrinsic,
    emit_call,
    emit_load,
    emit_shuffle,
    emit_splat,
    emit_store,
)
from tokencut_rt.kernels.cpu.vit.microkernels import select_microkernel

MICROKERNEL = select_microkernel()
LANES = MICROKERNEL.lane_count  # two registers, so that the float loops do not spill either
TILE_ROWS = MICROKERNEL.tile_rows
_REGISTER = ir.VectorType(INT32, LANES // 2)
_PREFETCH_DISTANCE_QUADS = 1024


@define_intrinsic(lambda value: Vector(value, LANES))
def splat(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """Broadcast `value` to all lanes."""
    return emit_splat(builder, value, LANES)


@define_intrinsic(lambda panel, _: Vector(panel.dtype, LANES))
def load_row(builder: ir.IRBuilder, panel: ir.Value, row: ir.Value) -> ir.Value:
    offset = builder.mul(row, row.type(LANES))
    return emit_load(builder, panel, offset, ir.VectorType(panel.type.pointee, LANES))


@define_intrinsic(lambda *_: types.void)
def store_row(builder: ir.IRBuilder, panel: ir.Value, row: ir.Value, vector: ir.Value) -> None:
    emit_store(builder, panel, builder.mul(row, row.type(LANES)), vector)


@define_intrinsic(lambda *_: types.void)
def store_low_bytes(builder: ir.IRBuilder, array: ir.Value, integers: ir.Value) -> None:
    """Store the low byte of each lane of `integers` at the start of `array`."""
    emit_store(builder, array, INT32(0), builder.trunc(integers, ir.VectorType(INT8, LANES)))


@define_intrinsic(lambda array, _: Vector(array.dtype, LANES))
def splat_element(builder: ir.IRBuilder, array: ir.Value, offset: ir.Value) -> ir.Value:
    """Broadcast the element at a flat `offset`, which avoids index arithmetic in a hot loop."""
    return emit_splat(builder, emit_load(builder, array, offset, array.type.pointee), LANES)


def _define_reduction(operation: str) -> Intrinsic:
    name = f"llvm.vector.reduce.{operation}.v{LANES}f32"
    identity = [ir.FloatType()(0)] if operation == "fadd" else []
    return define_intrinsic(lambda _: types.float32)(
        lambda builder, vector: emit_call(builder, name, ir.FloatType(), *identity, vector)
    )


sum_lanes, min_lane, max_lane = map(_define_reduction, ("fadd", "fmin", "fmax"))


@define_intrinsic(lambda total, _: total)
def add_byte_sums(builder: ir.IRBuilder, total: ir.Value, quads: ir.Value) -> ir.Value:
    """Add to `total` the sum of the four input bytes in each lane of `quads`."""
    ones, halves = _REGISTER([0x01010101] * _REGISTER.count), []
    for lanes in (range(LANES // 2), range(LANES // 2, LANES)):
        half, inputs = emit_shuffle(builder, total, lanes), emit_shuffle(builder, quads, lanes)
        halves.append(MICROKERNEL.emit_step(builder, half, [(inputs, ones)]))
    return _emit_concatenation(builder, *halves)


@define_intrinsic(lambda *_: types.UniTuple(Vector(types.int32, LANES), TILE_ROWS))
def multiply_tile(
    builder: ir.IRBuilder,
    matrix: ir.Value,
    offset: ir.Value,
    panel: ir.Value,
    start: ir.Value,
    stop: ir.Value,
) -> ir.Value:
    """Return the int32 products of TILE_ROWS rows with all lanes, over quads `start` to `stop`.

    The rows' quads are interleaved, beginning at the flat `offset` into `matrix`.
    """
    intp, steps = start.type, range(MICROKERNEL.quads_per_step)
    totals = [
        [cgutils.alloca_once_value(builder, _REGISTER(None)) for _ in range(2)]
        for _ in range(TILE_ROWS)
    ]
    with cgutils.for_range_slice(builder, start, stop, intp(len(steps))) as (quad, _):
        rows = builder.gep(matrix, [builder.add(offset, builder.mul(quad, intp(TILE_ROWS)))])
        _emit_prefetch(builder, builder.gep(rows, [intp(_PREFETCH_DISTANCE_QUADS)]))
        columns = builder.gep(panel, [builder.mul(quad, intp(LANES))])
        inputs = [
            [emit_load(builder, columns, intp(step * LANES + lane), _REGISTER) for step in steps]
            for lane in (0, LANES // 2)
        ]
        for row, row_totals in enumerate(totals):
            weights = [
                MICROKERNEL.emit_broadcast(builder, rows, step * TILE_ROWS + row) for step in steps
            ]
            for total, half in zip(row_totals, inputs, strict=True):
                pairs = list(zip(half, weights, strict=True))
                builder.store(MICROKERNEL.emit_step(builder, builder.load(total), pairs), total)
    return cgutils.pack_array(
        builder, [_emit_concatenation(builder, *map(builder.load, row)) for row in totals]
    )


def _emit_prefetch(builder: ir.IRBuilder, pointer: ir.Value) -> None:
    address = builder.bitcast(pointer, INT8.as_pointer())
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), address, INT32(0), INT32(3), INT32(1))


def _emit_concatenation(builder: ir.IRBuilder, low: ir.Value, high: ir.Value) -> ir.Value:
    return builder.shuffle_vector(low, high, ir.VectorType(INT32, LANES)(list(range(LANES))))
