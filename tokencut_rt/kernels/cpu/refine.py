"""Kernels for the bilateral grid and the dense CRF.

The index of a missing neighbour is that of the grid's last cell, whose value stays 0.
"""

import numpy as np

from tokencut_rt.kernels.cpu.jit import compile_kernel


@compile_kernel
def compute_cell_codes(
    rgb: np.ndarray, transforms: np.ndarray, codes: np.ndarray, shard: int, shard_count: int
) -> None:
    """Write each pixel's cell to `codes`, as its layer followed by five 10-bit coordinates."""
    for layer in range(shard, len(codes), shard_count):
        for y in range(rgb.shape[0]):
            line = codes[layer, y]
            line[:] = layer
            for axis in range(5):
                k_y, k_x, k_red, k_green, k_blue, offset = transforms[layer, axis]
                for x in range(rgb.shape[1]):
                    colour = k_red * rgb[y, x, 0] + k_green * rgb[y, x, 1] + k_blue * rgb[y, x, 2]
                    line[x] = line[x] << 10 | (k_y * y + k_x * x + colour + offset) >> 16


@compile_kernel
def find_unique_codes(codes: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """Return the unique `codes` by first occurrence, using open addressing. `cells` gets the inverse."""
    shift = 63
    while 1 << 64 - shift < 2 * len(codes):
        shift -= 1
    table, unique_codes, count = np.zeros(1 << 64 - shift, np.int32), np.empty_like(codes), 0
    for pixel in range(len(codes)):
        slot = np.int64(np.uint64(codes[pixel]) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(shift))
        while table[slot] and unique_codes[table[slot] - 1] != codes[pixel]:
            slot = (slot + 1) & (len(table) - 1)
        if not table[slot]:
            unique_codes[count] = codes[pixel]
            count += 1
            table[slot] = count
        cells[pixel] = table[slot] - 1
    return unique_codes[:count]


@compile_kernel
def link_neighbours(codes: np.ndarray, neighbours: np.ndarray) -> None:
    """Fill (5, cells + 1, 2) `neighbours` with each cell's lower and upper neighbour. `codes` is sorted."""
    count = len(codes)
    neighbours[:] = count
    for axis in range(5):
        other = 0
        for cell in range(count):
            neighbour_code = codes[cell] + (1 << 10 * axis)
            while other < count and codes[other] < neighbour_code:
                other += 1
            if other < count and codes[other] == neighbour_code:
                neighbours[axis, cell, 1], neighbours[axis, other, 0] = other, cell


@compile_kernel
def splat_values(
    cells: np.ndarray, values: np.ndarray, sums: np.ndarray, shard: int, shard_count: int
) -> None:
    """Add each pixel's value to its cell in `sums`.

    Adjacent pixels mostly hit one cell, which serialises their additions, so the image's four quarters are
    interleaved.
    """
    quarter_length = len(values) // 4
    for index in range(shard, len(cells), shard_count):  # layers have disjoint cells
        layer = cells[index]
        for first in range(quarter_length):
            for quarter in range(4):
                pixel = np.uint64(first + quarter * quarter_length)
                sums[np.uint32(layer[pixel])] += values[pixel]
        for remaining in range(4 * quarter_length, len(values)):
            sums[np.uint32(layer[remaining])] += values[remaining]


@compile_kernel
def blur_cells(neighbours: np.ndarray, values: np.ndarray, centre: float, out: np.ndarray) -> None:
    """Write `centre` times each cell's value, plus the values of its `neighbours`, to `out`."""
    for cell in range(len(values)):
        out[cell] = np.float32(centre) * values[cell]
    for pairs in neighbours:
        for cell in range(len(values)):
            out[cell] += values[np.uint32(pairs[cell, 0])] + values[np.uint32(pairs[cell, 1])]


@compile_kernel
def update_beliefs(
    belief: np.ndarray,
    coarse: np.ndarray,
    cells: np.ndarray,
    cell_messages: np.ndarray,
    taps: np.ndarray,
    row_scale: np.ndarray,
    column_scale: np.ndarray,
    out: np.ndarray,
    shard: int,
    shard_count: int,
) -> None:
    """Run one mean-field step from `belief` to `out`, for one shard of the rows.

    A pixel's logit is the sum of its unary term from `coarse`, the separable Gaussian `taps` applied to
    `belief`, and the bilateral `cell_messages` of its `cells`.
    """
    height, width = belief.shape
    radius = len(taps) // 2
    padded, smoothness = np.zeros(width + 2 * radius, np.float32), np.empty(width, np.float32)
    line = padded[radius : radius + width]
    for y in range(shard * height // shard_count, (shard + 1) * height // shard_count):
        for x in range(width):
            line[x] = 0
        for row in range(max(0, y - radius), min(height, y + radius + 1)):
            weight, values = taps[row - y + radius] * row_scale[row], belief[row]
            for x in range(width):
                line[x] += weight * values[x]
        for x in range(width):
            line[x] *= column_scale[x]
            smoothness[x] = 0
        for tap in range(len(taps)):
            weight, values = taps[tap], padded[tap:]
            for x in range(width):
                smoothness[x] += weight * values[x]
        result, unary = out[y], coarse[y]
        for x in range(width):
            result[x] = 0
        for layer in range(len(cells)):
            cell = cells[layer, y]
            for x in range(width):
                result[x] += cell_messages[np.uint32(cell[x])]
        for x in range(width):
            gaussian = smoothness[x] * row_scale[y] * column_scale[x]
            logit = np.float32(1 if unary[x] else -1) + gaussian + result[x]
            result[x] = _approximate_tanh(np.float32(0.5) * logit)


@compile_kernel
def _approximate_tanh(value: np.float32) -> np.float32:
    """Evaluate Lambert's continued fraction, accurate to 1e-4. Unlike libm's tanh, it vectorises."""
    f = np.float32
    x = min(max(value, f(-4.97)), f(4.97))
    square = x * x
    numerator = f(135135) + square * (f(17325) + square * (f(378) + square))
    return x * numerator / (f(135135) + square * (f(62370) + square * (f(3150) + square * f(28))))
