"""One attention head in int8. Its keys and its values are each packed as a `QuantisedMatrix`.

`qkv` is (panels, 3 x width, LANES), and `first_row` is the row of the head's first channel in it.
"""

import numpy as np

from tokencut_rt.kernels.cpu.jit import compile_subroutine
from tokencut_rt.kernels.cpu.simd import floor, maximum, minimum, to_bits, to_float, to_int
from tokencut_rt.kernels.cpu.vit.layers import EXPONENT_UNIT, ONE_BITS, approximate_exp2
from tokencut_rt.kernels.cpu.vit.panels import (
    LANES,
    MICROKERNEL,
    TILE_ROWS,
    add_byte_sums,
    load_row,
    max_lane,
    min_lane,
    splat,
    store_low_bytes,
    store_row,
    sum_lanes,
)
from tokencut_rt.kernels.cpu.vit.products import (
    BIAS,
    GROUP_SIZE,
    HAS_INT16_SUMS,
    INPUT_SIGN_BITS,
    MAX_MAGNITUDE,
    MIN_INPUT,
    MIN_SCALE,
    SCALE,
    SUM,
    QuantisedMatrix,
    QuantisedPanel,
    get_rows,
    multiply_panel,
    quantise_panel,
)

_PADDING_LOGIT = -1e30  # masks the keys that pad the last panel
_LOG2_E = np.log2(np.e)
_LOG2_MAX_WEIGHT = np.log2(254)  # below 255 to allow for the error of `approximate_exp2`
_GROUP_PANELS = GROUP_SIZE // LANES
_VALUE_RANGE = 2 * MICROKERNEL.max_attention_value
_ROUNDING_OFFSET = 2.0**23  # adding it to a float32 leaves the nearest integer in the low bits


@compile_subroutine
def pack_keys(
    qkv: np.ndarray,
    first_row: int,
    token_count: int,
    out: QuantisedMatrix,
    floats: np.ndarray,
    quads: np.ndarray,
) -> None:
    """Pack a row per token, scaled to give base-2 logits. `floats` and `quads` are scratch panels.

    The mean key is subtracted: softmax is invariant to it, and it would use most of the range.
    """
    head_dim = 4 * out.quads.shape[1]
    means, terms = floats[:head_dim], floats[head_dim:]
    for channel in range(head_dim):
        total = splat(np.float32(0))
        for panel in range(len(qkv)):
            total = total + load_row(qkv[panel], first_row + channel)
        store_row(means, channel, splat(sum_lanes(total)) / (len(qkv) * LANES))

    for panel in range(len(qkv)):
        keys = qkv[panel, first_row:]
        max_magnitude, total = splat(np.float32(MIN_SCALE)), splat(np.float32(0))
        for index in range(head_dim // 4):  # four channels that share an int16; see MAX_MAGNITUDE
            first = index // 2 * 8 + index % 2 * 2
            high = low = splat(np.float32(0))
            for channel in (first, first + 1, first + 4, first + 5):
                centred = load_row(keys, channel) - load_row(means, channel)
                if HAS_INT16_SUMS:
                    high, low = high + maximum(centred, 0), low + minimum(centred, 0)
                else:
                    high, low = maximum(centred, high), minimum(centred, low)
            max_magnitude = maximum(max_magnitude, maximum(high, low * -1))
        inverse_scale = splat(np.float32(MAX_MAGNITUDE)) / max_magnitude
        for row in range(0, head_dim, 4):
            quad = splat(np.int32(0))
            for index in range(4):
                centred = load_row(keys, row + index) - load_row(means, row + index)
                rounded = floor(centred * inverse_scale + 0.5)
                total = total + rounded
                quad = quad | ((to_int(rounded) & 255) << 8 * index)
            store_row(quads, row // 4, quad)
        store_row(terms, SCALE, max_magnitude * (_LOG2_E / MAX_MAGNITUDE / np.sqrt(head_dim)))
        store_row(terms, SUM, total)
        for lane in range(LANES):
            token = panel * LANES + lane
            tile, tile_row = divmod(np.uint64(token), np.uint64(TILE_ROWS))
            for column in range(head_dim // 4):
                out.quads[tile, column, tile_row] = quads[column, lane]
            out.terms[tile, 0, tile_row, SCALE] = terms[SCALE, lane]
            out.terms[tile, 0, tile_row, SUM] = terms[SUM, lane]
            out.terms[tile, 0, tile_row, BIAS] = 0 if token < token_count else _PADDING_LOGIT


@compile_subroutine
def pack_values(qkv: np.ndarray, first_row: int, out: QuantisedMatrix, quads: np.ndarray) -> None:
    """Pack a row per channel. Its bias is the centre of its range, as attention weights sum to 1."""
    for channel in range(len(out.terms) * TILE_ROWS):
        tile, tile_row = divmod(np.uint64(channel), np.uint64(TILE_ROWS))
        row, terms = first_row + channel, out.terms[tile, :, tile_row]
        lows = highs = load_row(qkv[0], row)
        for panel in range(len(qkv)):
            lows = minimum(lows, load_row(qkv[panel], row))
            highs = maximum(highs, load_row(qkv[panel], row))
        low, high = min_lane(lows), max_lane(highs)
        centre, scale = (low + high) / 2, (high - low) / _VALUE_RANGE + MIN_SCALE
        for group in range(len(terms)):
            total = splat(np.float32(0))
            for panel in range(group * _GROUP_PANELS, min((group + 1) * _GROUP_PANELS, len(qkv))):
                rounded = floor((load_row(qkv[panel], row) - centre) * (1 / scale) + 0.5)
                total = total + rounded
                store_low_bytes(quads, to_int(rounded))
                for quad in range(LANES // 4):
                    out.quads[tile, np.uint64(panel * LANES // 4 + quad), tile_row] = quads[0, quad]
            terms[group, SCALE], terms[group, BIAS] = scale, centre
            if MIN_INPUT:  # otherwise the attention weights have no offset
                terms[group, SUM] = sum_lanes(total)


@compile_subroutine
def compute_attention(
    queries: np.ndarray,
    keys: QuantisedMatrix,
    values: QuantisedMatrix,
    logits: np.ndarray,
    quantised: QuantisedPanel,
    weights: QuantisedPanel,
) -> None:
    """Replace the panel `queries` with the head's output. The last three arguments are scratch.

    The attention weights have a scale per group of keys. With a single scale, a key that receives
    most of the attention would round the many small weights to 0.
    """
    quantise_panel(queries, quantised)
    group_count = values.terms.shape[1]
    group_maxima, group_sums = weights.scales, weights.offsets  # reused until the scales are known
    max_logit = splat(np.float32(_PADDING_LOGIT))
    for group in range(group_count):
        start = group * GROUP_SIZE
        key_count = min(GROUP_SIZE, len(keys.terms) * TILE_ROWS - start)
        multiply_panel(get_rows(keys, start, start + key_count), quantised, logits)
        even = odd = load_row(logits, 0)
        for row in range(0, key_count, 2):
            even = maximum(even, load_row(logits, row))
            odd = maximum(odd, load_row(logits, row + 1))
        group_max, total = maximum(even, odd), splat(np.int32(0))
        bias = (group_max - _LOG2_MAX_WEIGHT) * -EXPONENT_UNIT + ONE_BITS
        for row in range(key_count):  # a separate loop, so that it fits in 16 registers
            weight = approximate_exp2(load_row(logits, row) * EXPONENT_UNIT + bias)
            store_row(logits, row, weight + _ROUNDING_OFFSET)
        for row in range(0, key_count, 4):
            quad = splat(np.int32(0))
            for index in range(4):
                bits = to_bits(load_row(logits, row + index))  # a shift discards its top byte
                quad = quad | (bits << 8 * index if index else bits & 255)
            quad = quad ^ INPUT_SIGN_BITS
            total = add_byte_sums(total, quad)
            store_row(weights.quads, (start + row) // 4, quad)
        store_row(group_maxima, group, group_max)
        store_row(group_sums, group, to_float(total - key_count * MIN_INPUT))
        max_logit = maximum(max_logit, group_max)

    denominator = splat(np.float32(0))
    for group in range(group_count):
        exponent = load_row(group_maxima, group) - max_logit
        store_row(weights.scales, group, approximate_exp2(exponent * EXPONENT_UNIT + ONE_BITS))
        denominator = load_row(weights.scales, group) * load_row(group_sums, group) + denominator
    for group in range(group_count):
        scale = load_row(weights.scales, group) / denominator
        store_row(weights.scales, group, scale)
        store_row(weights.offsets, group, scale * -MIN_INPUT)
    multiply_panel(values, weights, queries)
