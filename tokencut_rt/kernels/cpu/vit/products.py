"""Matrix products in int8.

Channels are quantised in groups. For each group, a matrix has a scale per row, and a panel has a
scale and an offset per token. Panels are quantised dynamically, so there is no calibration. A *quad*
is four bytes packed in an int32.
"""

from typing import NamedTuple

import numpy as np

from tokencut_rt.kernels.cpu.jit import compile_subroutine
from tokencut_rt.kernels.cpu.simd import (
    Vector,
    allocate_aligned,
    floor,
    maximum,
    minimum,
    to_float,
    to_int,
)
from tokencut_rt.kernels.cpu.vit.panels import (
    LANES,
    MICROKERNEL,
    TILE_ROWS,
    load_row,
    multiply_tile,
    splat,
    splat_element,
    store_row,
)

GROUP_SIZE = 128  # channels; one scale for all channels raises the keys' error by about half
SCALE, SUM, BIAS = range(3)  # indices along the last axis of `QuantisedMatrix.terms`
MIN_SCALE = 1e-12
_BLOCK_ROWS = 64  # their weights stay in the L2 cache for all panels of a stack
_GROUP_QUADS = GROUP_SIZE // 4
MIN_INPUT = MICROKERNEL.min_input
INPUT_SIGN_BITS = np.int32(
    -0x7F7F7F80 if MIN_INPUT else 0
)  # 0x80808080: XOR subtracts 128 per byte

# Where four products share an int16, the positive weights among them may sum to 128 at most, and so
# may the negative ones: 128 x 255 < 2**15. Rounding four weights can add 2 to such a sum.
HAS_INT16_SUMS = MICROKERNEL.quads_per_step == 2
MAX_MAGNITUDE = 126 if HAS_INT16_SUMS else 127


class QuantisedMatrix(NamedTuple):
    """Signed bytes in the order of reading. For a stack of matrices, both have a leading axis."""

    quads: np.ndarray  # (rows / TILE_ROWS, columns / 4, TILE_ROWS)
    terms: np.ndarray  # (rows / TILE_ROWS, groups, TILE_ROWS, 3): scale, sum of the bytes, row bias


class QuantisedPanel(NamedTuple):
    """A panel whose values are byte x scale + offset. A stack of panels has a leading axis."""

    quads: np.ndarray  # (channels / 4, LANES), of the microkernel's input bytes
    scales: np.ndarray  # (groups, LANES)
    offsets: np.ndarray


def count_groups(channel_count: int) -> int:
    return -(-channel_count // GROUP_SIZE)


def quantise_matrix(weight: np.ndarray, bias: np.ndarray) -> QuantisedMatrix:
    """Quantise the (rows, columns) `weight`, whose row count is a multiple of TILE_ROWS."""
    weight = np.pad(weight, ((0, 0), (0, -weight.shape[1] % 8)))
    magnitudes, starts = np.abs(weight), range(0, weight.shape[1], GROUP_SIZE)
    if HAS_INT16_SUMS:  # an int16 sums columns 0, 1, 4 and 5 of every eight, or 2, 3, 6 and 7
        octets = weight.reshape(len(weight), -1, 2, 2, 2)
        positive, negative = (np.maximum(v, 0).sum((2, 4)) for v in (octets, -octets))
        magnitudes = np.maximum(positive, negative).max(-1).repeat(8, -1)
    scales = np.maximum(np.maximum.reduceat(magnitudes, starts, -1), MIN_SCALE) / MAX_MAGNITUDE
    integers = np.rint(weight / scales.repeat(GROUP_SIZE, -1)[:, : weight.shape[1]]).astype(np.int8)
    sums = np.add.reduceat(integers, starts, -1, np.int32)
    terms = np.stack(np.broadcast_arrays(scales, sums, bias[:, None]), -1).astype(np.float32)
    return QuantisedMatrix(_tile_rows(integers.view(np.int32)), _tile_rows(terms))


def _tile_rows(rows: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(rows.reshape(-1, TILE_ROWS, *rows.shape[1:]).swapaxes(1, 2))


def allocate_matrices(count: int, row_count: int, column_count: int) -> QuantisedMatrix:
    tile_count = row_count // TILE_ROWS
    return QuantisedMatrix(
        allocate_aligned((count, tile_count, column_count // 4, TILE_ROWS), np.int32),
        allocate_aligned((count, tile_count, count_groups(column_count), TILE_ROWS, 3), np.float32),
    )


def allocate_quantised_panels(count: int, channel_count: int) -> QuantisedPanel:
    shape = count, count_groups(channel_count), LANES
    terms = allocate_aligned(shape, np.float32), allocate_aligned(shape, np.float32)
    return QuantisedPanel(allocate_aligned((count, channel_count // 4, LANES), np.int32), *terms)


@compile_subroutine
def get_matrix(stack: QuantisedMatrix, index: int) -> QuantisedMatrix:
    return QuantisedMatrix(stack.quads[index], stack.terms[index])


@compile_subroutine
def get_panel(stack: QuantisedPanel, index: int) -> QuantisedPanel:
    return QuantisedPanel(stack.quads[index], stack.scales[index], stack.offsets[index])


@compile_subroutine
def get_rows(matrix: QuantisedMatrix, start: int, stop: int) -> QuantisedMatrix:
    first, last = start // TILE_ROWS, stop // TILE_ROWS
    return QuantisedMatrix(matrix.quads[first:last], matrix.terms[first:last])


@compile_subroutine
def quantise_panel(panel: np.ndarray, out: QuantisedPanel) -> None:
    """Quantise `panel` with an exact zero: most GELU outputs are near 0 and would share a bias."""
    for start in range(0, len(panel), GROUP_SIZE):
        stop = min(start + GROUP_SIZE, len(panel))
        low = high = splat(np.float32(0))
        for row in range(start, stop):
            low = minimum(low, load_row(panel, row))
            high = maximum(high, load_row(panel, row))
        scale = (high - low) * (1 / 254) + MIN_SCALE
        inverse_scale = splat(np.float32(1)) / scale
        min_integer = floor(low * inverse_scale)
        store_row(out.scales, start // GROUP_SIZE, scale)
        store_row(out.offsets, start // GROUP_SIZE, (min_integer - MIN_INPUT) * scale)
        for row in range(start, stop, 4):
            quad = splat(np.int32(0))
            for index in range(4):
                byte = to_int(load_row(panel, row + index) * inverse_scale - (min_integer - 0.5))
                quad = quad | (byte << 8 * index)
            store_row(out.quads, row // 4, quad ^ INPUT_SIGN_BITS)


@compile_subroutine
def multiply_panel(matrix: QuantisedMatrix, panel: QuantisedPanel, out: np.ndarray) -> None:
    """Write matrix x panel + bias to the first rows of `out`."""
    tile_count, quad_count, _ = matrix.quads.shape
    terms, group_count = matrix.terms, matrix.terms.shape[1]
    for tile in range(tile_count):
        for group in range(group_count):
            start = group * _GROUP_QUADS
            stop = min(start + _GROUP_QUADS, quad_count)
            totals = multiply_tile(
                matrix.quads, tile * quad_count * TILE_ROWS, panel.quads, start, stop
            )
            scale, offset = load_row(panel.scales, group), load_row(panel.offsets, group)
            row, term = tile * TILE_ROWS, (tile * group_count + group) * TILE_ROWS * 3
            if group:  # LLVM spills registers if this branch is inside the loop over rows
                for i in range(TILE_ROWS):
                    product = _dequantise_row(totals[i], scale, offset, terms, term + 3 * i)
                    store_row(out, row + i, product + load_row(out, row + i))
            else:
                for i in range(TILE_ROWS):
                    product = _dequantise_row(totals[i], scale, offset, terms, term + 3 * i)
                    store_row(out, row + i, product + splat_element(terms, term + 3 * i + BIAS))


@compile_subroutine
def _dequantise_row(
    total: Vector, scale: Vector, offset: Vector, terms: np.ndarray, term: int
) -> Vector:
    """Apply the panel's `scale` and `offset`, and the row's terms at the flat offset `term`."""
    product = to_float(total) * scale + offset * splat_element(terms, term + SUM)
    return product * splat_element(terms, term + SCALE)


@compile_subroutine
def apply_linear(
    matrix: QuantisedMatrix, panels: np.ndarray, out: np.ndarray, scratch: QuantisedPanel
) -> None:
    """Write matrix x panel + bias to `out`, for the first channels of each of the `panels`."""
    tile_count, quad_count, _ = matrix.quads.shape
    for index in range(len(panels)):
        quantise_panel(panels[index, : 4 * quad_count], get_panel(scratch, index))
    for start in range(0, tile_count * TILE_ROWS, _BLOCK_ROWS):
        block = get_rows(matrix, start, start + _BLOCK_ROWS)
        for index in range(len(panels)):
            multiply_panel(block, get_panel(scratch, index), out[index, start:])
