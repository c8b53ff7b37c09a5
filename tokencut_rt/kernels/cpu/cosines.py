"""Pairwise cosines between keys in int16, whose products cost half as much as float32's.

Each unit key times `SCALE` is rounded into `panels`, (words, channel pairs, 64), where one pair of
channels for 32 nodes is one SIMD vector. `rounding_error`, (nodes, channels), has the remainders.
"""

import numpy as np

from tokencut_rt.kernels.cpu.jit import compile_kernel
from tokencut_rt.kernels.cpu.simd import (
    LANES,
    Vector,
    add_pair_products,
    compare_greater,
    splat,
    store_vector,
)

SCALE = 32767
_ROUNDING_MARGIN = 1e-4  # eight standard deviations of a cosine's rounding error
_PANELS_IN_CACHE = 8


@compile_kernel
def fill_panels(
    keys: np.ndarray, norms: np.ndarray, panels: np.ndarray, rounding_error: np.ndarray
) -> None:
    """Quantise `keys` into `panels` and `rounding_error`. A key whose norm is 0 stays zero."""
    quantised = np.zeros(2 * panels.shape[1], np.int16)
    pairs, panel_pairs = quantised.view(np.int32), panels.view(np.int32)
    for node in range(len(keys)):
        if norms[node]:
            scale = SCALE / np.float64(norms[node])
            for channel in range(keys.shape[1]):
                exact = keys[node, channel] * scale
                quantised[channel] = np.int32(np.rint(exact))
                rounding_error[node, channel] = np.int32((exact - np.rint(exact)) * SCALE)
            for pair in range(len(pairs)):
                panel_pairs[node // LANES, pair, node % LANES] = pairs[pair]


@compile_kernel
def multiply_four_rows(rows: np.ndarray, row: int, columns: np.ndarray) -> tuple[Vector, ...]:
    """Return the dot products of nodes `row` to `row + 3` of panel `rows` with panel `columns`."""
    first = second = third = fourth = splat(np.int32(0))
    for start in range(0, rows.size, 2 * LANES):
        offset = start + 2 * row
        first = add_pair_products(first, columns, start, rows, offset)
        second = add_pair_products(second, columns, start, rows, offset + 2)
        third = add_pair_products(third, columns, start, rows, offset + 4)
        fourth = add_pair_products(fourth, columns, start, rows, offset + 6)
    return first, second, third, fourth


@compile_kernel
def _compute_precise_cosine(
    panels: np.ndarray, rounding_error: np.ndarray, a: int, b: int
) -> float:
    """Return the cosine between nodes `a` and `b` with 30 bits of precision."""
    left, right, total = panels[a // LANES], panels[b // LANES], 0
    for channel in range(np.uint64(rounding_error.shape[1])):
        pair, half = np.uint32(channel // 2), channel % 2
        value_a = left[pair, np.uint32(a % LANES * 2 + half)] * SCALE + rounding_error[a, channel]
        value_b = right[pair, np.uint32(b % LANES * 2 + half)] * SCALE + rounding_error[b, channel]
        total += value_a * value_b
    return total / SCALE**4


@compile_kernel
def fill_bits(
    panels: np.ndarray,
    rounding_error: np.ndarray,
    tau: float,
    bits: np.ndarray,
    shard: int,
    shard_count: int,
) -> None:
    """Write one shard of the bit matrix of cosine > `tau`.

    Each pair of panels is multiplied once, and its tile is written on both sides of the diagonal.
    """
    word_count, node_count = bits.shape
    tile = np.empty(LANES, np.uint32)
    for start in range(shard * _PANELS_IN_CACHE, word_count, shard_count * _PANELS_IN_CACHE):
        for column_word in range(start, word_count):
            columns = min(LANES, node_count - column_word * LANES)
            for row_word in range(start, min(start + _PANELS_IN_CACHE, column_word + 1)):
                _threshold_tile(panels, rounding_error, row_word, column_word, tau, tile)
                rows = min(LANES, node_count - row_word * LANES)
                for row in range(rows):
                    bits[column_word, row_word * LANES + row] = tile[row]
                tile[rows:] = 0
                for column in range(columns):
                    transposed = 0
                    for row in range(LANES):
                        transposed |= ((tile[row] >> column) & 1) << row
                    bits[row_word, column_word * LANES + column] = transposed


@compile_kernel
def _threshold_tile(
    panels: np.ndarray,
    rounding_error: np.ndarray,
    row_word: int,
    column_word: int,
    tau: float,
    tile: np.ndarray,
) -> None:
    """Fill a 32 x 32 bit `tile`. Cosines too close to `tau` for int16 are recomputed precisely."""
    low = splat(np.int32((tau - _ROUNDING_MARGIN) * SCALE**2))
    high = splat(np.int32((tau + _ROUNDING_MARGIN) * SCALE**2))
    rows = len(rounding_error) - row_word * LANES
    columns = min(LANES, len(rounding_error) - column_word * LANES)
    valid_mask = (1 << columns) - 1  # the padding's cosine of 0 would exceed a negative tau
    for first in range(0, min(LANES, rows), 4):
        products = multiply_four_rows(panels[row_word], first, panels[column_word])
        for row in range(first, min(first + 4, rows)):
            tile[row] = compare_greater(products[row - first], high) & valid_mask
            ambiguous = (compare_greater(products[row - first], low) & valid_mask) ^ tile[row]
            if ambiguous:
                for column in range(columns):
                    if ambiguous >> column & 1:
                        a, b = row_word * LANES + row, column_word * LANES + column
                        if _compute_precise_cosine(panels, rounding_error, a, b) > tau:
                            tile[row] |= 1 << column


@compile_kernel
def fill_products(panels: np.ndarray, out: np.ndarray, shard: int, shard_count: int) -> None:
    """Write one shard of the int32 Gram matrix of `panels` to `out`."""
    for word in range(shard, len(panels), shard_count):
        for other_word in range(len(panels)):
            for row in range(0, LANES, 4):
                products = multiply_four_rows(panels[word], row, panels[other_word])
                for i in range(4):
                    store_vector(out[word * LANES + row + i], other_word * LANES, products[i])


@compile_kernel
def fill_distances(products: np.ndarray, out: np.ndarray) -> None:
    """Convert the Gram matrix `products` to Euclidean distances between unit keys."""
    squares = np.diag(products).astype(np.float64)
    for a in range(len(out)):
        for b in range(len(out)):
            square = squares[a] + squares[b] - 2 * np.float64(products[a, b])
            out[a, b] = np.sqrt(np.float32(square / SCALE**2))
