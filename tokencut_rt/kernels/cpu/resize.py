"""Image resizing. Area resizing uses integers, so that the CPU and the GPU give identical bytes."""

import numpy as np
from llvmlite import ir
from numba import types

from tokencut_rt.kernels.cpu import simd
from tokencut_rt.kernels.cpu.jit import compile_kernel, compile_subroutine

_PIXEL_LANES = 4  # a vector holds the channels of one pixel
_UNROLLED_TAPS = 4  # the source columns of an output pixel are padded to a multiple of this
_PIXEL_TYPE = ir.VectorType(ir.DoubleType(), _PIXEL_LANES)


def resize_by_area(
    pixels: np.ndarray, channels: tuple[int, int, int], size_hw: tuple[int, int]
) -> np.ndarray:
    """Resize uint8 (H, W, C) `pixels` to RGB of `size_hw`. `channels` indexes red, green and blue."""
    # Normalise the layout and flags, so that Numba compiles only one specialisation.
    source = np.ascontiguousarray(pixels).view()
    source.flags.writeable = False
    out = np.empty((*size_hw, 3), np.uint8)
    if pixels.shape[:2] == size_hw:
        _select_channels(source.ravel(), source.shape[2], *channels, out.ravel())
    else:
        _average_areas(source, *channels, out)
    return out


@compile_kernel
def _select_channels(
    source: np.ndarray, channel_count: int, red: int, green: int, blue: int, out: np.ndarray
) -> None:
    """Copy flat `source` pixels to flat RGB. LLVM vectorises only the loops with constant indices."""
    layout = channel_count, red, green, blue
    if layout == (3, 2, 1, 0):
        _copy_pixels(source, 3, 2, 1, 0, out)
    elif layout == (4, 0, 1, 2):
        _copy_pixels(source, 4, 0, 1, 2, out)
    elif layout == (4, 2, 1, 0):
        _copy_pixels(source, 4, 2, 1, 0, out)
    else:
        _copy_pixels(source, channel_count, red, green, blue, out)


@compile_subroutine
def _copy_pixels(
    source: np.ndarray, channel_count: int, red: int, green: int, blue: int, out: np.ndarray
) -> None:
    for pixel in range(len(out) // 3):
        out[np.uint64(3 * pixel)] = source[np.uint64(channel_count * pixel + red)]
        out[np.uint64(3 * pixel + 1)] = source[np.uint64(channel_count * pixel + green)]
        out[np.uint64(3 * pixel + 2)] = source[np.uint64(channel_count * pixel + blue)]


@compile_kernel
def _average_areas(source: np.ndarray, red: int, green: int, blue: int, out: np.ndarray) -> None:
    # On an axis of `height * out_height` units, source and output pixels both have integer bounds.
    height, width, channel_count = source.shape
    out_height, out_width = out.shape[:2]
    rows = source.reshape(height, width * channel_count)
    out_rows = out.reshape(out_height, out_width * 3)
    taps = (-(-width // out_width) // _UNROLLED_TAPS + 1) * _UNROLLED_TAPS
    line = np.zeros((width + taps) * channel_count + _PIXEL_LANES, np.int32)
    offsets, weights = np.empty(out_width, np.int64), np.empty((out_width, taps))
    for x in range(out_width):
        column = x * width // out_width
        offsets[x] = column * channel_count
        for tap in range(taps):
            weights[x, tap] = _compute_overlap(x, width, column + tap, out_width)

    # The sums are integers that float64 holds exactly. The half that is added to them exceeds the
    # rounding error of the reciprocal, so the product truncates to the integer quotient.
    half_area, inverse_area = height * width // 2 + 0.5, 1 / (height * width)
    means = np.empty(_PIXEL_LANES * out_width, np.uint8)
    for y in range(out_height):
        for index in range(rows.shape[1]):
            line[index] = 0
        for row in range(y * height // out_height, -(-(y + 1) * height // out_height)):
            row_weight, values = np.int32(_compute_overlap(y, height, row, out_height)), rows[row]
            for index in range(len(values)):
                line[index] += row_weight * values[index]
        for x in range(out_width):
            total, offset = _fill_pixel(half_area), offsets[x]
            for group in range(taps // _UNROLLED_TAPS):
                for tap in range(_UNROLLED_TAPS):
                    weight = weights[x, np.uint64(_UNROLLED_TAPS * group + tap)]
                    total, offset = _add_pixel(total, line, offset, weight), offset + channel_count
            _store_pixel(means, _PIXEL_LANES * x, total, inverse_area)
        _select_channels(means, _PIXEL_LANES, red, green, blue, out_rows[y])


@simd.define_intrinsic(lambda _: simd.Vector(types.float64, _PIXEL_LANES))
def _fill_pixel(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return simd.emit_splat(builder, value, _PIXEL_LANES)


@simd.define_intrinsic(lambda total, *_: total)
def _add_pixel(
    builder: ir.IRBuilder, total: ir.Value, line: ir.Value, offset: ir.Value, weight: ir.Value
) -> ir.Value:
    """Add `weight` times the int32 pixel at `offset`. As scalars, LLVM would use slow gathers."""
    pixel = simd.emit_load(builder, line, offset, ir.VectorType(simd.INT32, _PIXEL_LANES))
    weights = simd.emit_splat(builder, weight, _PIXEL_LANES)
    return builder.fadd(total, builder.fmul(builder.sitofp(pixel, _PIXEL_TYPE), weights))


@simd.define_intrinsic(lambda *_: types.void)
def _store_pixel(
    builder: ir.IRBuilder, out: ir.Value, offset: ir.Value, total: ir.Value, scale: ir.Value
) -> None:
    """Write `total` times `scale`, truncated to bytes, at `offset`."""
    scaled = builder.fmul(total, simd.emit_splat(builder, scale, _PIXEL_LANES))
    integers = builder.fptosi(scaled, ir.VectorType(simd.INT32, _PIXEL_LANES))
    pixel = builder.trunc(integers, ir.VectorType(simd.INT8, _PIXEL_LANES))
    simd.emit_store(builder, out, offset, pixel)


@compile_kernel
def _compute_overlap(target: int, target_span: int, source: int, source_span: int) -> int:
    end = min((target + 1) * target_span, (source + 1) * source_span)
    return max(0, end - max(target * target_span, source * source_span))


@compile_kernel
def sample_bilinear(values: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Interpolate 2D `values` on the grid of coordinates `rows` x `columns`, which lie inside it."""
    out = np.empty((len(rows), len(columns)), np.float32)
    lefts = columns.astype(np.uint32)
    rights = np.minimum(lefts + 1, values.shape[1] - 1).astype(np.uint32)
    x_weights = (columns - lefts).astype(np.float32)
    lines = np.empty((2, len(columns)), np.float32)
    for y in range(len(rows)):
        top = int(rows[y])
        if y == 0 or top != int(rows[y - 1]):
            for dy in range(2):
                source = values[min(top + dy, len(values) - 1)]
                for x in range(len(columns)):
                    left, right = source[lefts[x]], source[rights[x]]
                    lines[dy, x] = left + (right - left) * x_weights[x]
        y_weight = np.float32(rows[y] - top)
        for x in range(len(columns)):
            out[y, x] = lines[0, x] + (lines[1, x] - lines[0, x]) * y_weight
    return out
