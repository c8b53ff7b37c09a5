"""The pooling of descriptors under masks. `models/descriptors.py` defines them."""

import math
from functools import partial

import numpy as np

from tokencut_rt.kernels.cpu import jit

compile_kernel = partial(jit.compile_kernel, fastmath=True)


@compile_kernel
def average_tokens(masks: np.ndarray, tokens: np.ndarray, scale: int) -> np.ndarray:
    """Return the (n, channels) mean `tokens` under (n, h, w) `masks` with `scale` cells per patch side."""
    rows, columns = masks.shape[1] // scale, masks.shape[2] // scale
    means = np.zeros((len(masks), tokens.shape[1]), np.float32)
    sums = np.empty(columns * scale, np.float32)
    for index in range(len(masks)):
        mean, total = means[index], np.float32(0)
        for row in range(rows):
            sums[:] = 0
            for y in range(row * scale, (row + 1) * scale):
                for x in range(len(sums)):
                    sums[x] += masks[index, y, x]
            for column in range(columns):
                weight = np.float32(0)
                for x in range(column * scale, (column + 1) * scale):
                    weight += sums[x]
                if weight > 0:
                    weight *= weight
                    total += weight
                    for channel in range(len(mean)):
                        mean[channel] += weight * tokens[row * columns + column, channel]
        for channel in range(len(mean) if total else 0):
            mean[channel] /= total
    return means


@compile_kernel
def count_colours(
    masks: np.ndarray, colours: np.ndarray, offset: float, weight: np.ndarray, bias: np.ndarray
) -> np.ndarray:
    """Return the (n, bins) histograms of (cells, 3) `colours` under (n, cells) `masks`."""
    histograms, fractions = np.zeros((len(masks), len(bias)), np.float32), np.empty_like(bias)
    for index in range(len(masks)):
        histogram, total = histograms[index], masks[index].sum()
        for cell in range(masks.shape[1]):
            if not masks[index, cell]:
                continue
            red, green = colours[cell, 0] + offset, colours[cell, 1] + offset
            blue = colours[cell, 2] + offset
            channel_sum, fraction_sum = red + green + blue, np.float32(0)
            red, green, blue = red / channel_sum, green / channel_sum, blue / channel_sum
            lightness = math.log(channel_sum)
            for i in range(len(bias)):
                logit = red * weight[0, i] + green * weight[1, i] + blue * weight[2, i]
                fractions[i] = _compute_exp(logit + lightness * weight[3, i] + bias[i])
                fraction_sum += fractions[i]
            factor = masks[index, cell] / (fraction_sum * total)
            for i in range(len(bias)):
                histogram[i] += factor * fractions[i]
    return histograms


@jit.compile_subroutine
def _compute_exp(x: np.float32) -> np.float32:
    """Return e^x to 5e-6, for x up to 80. Unlike the library's function, a loop of it is vectorised."""
    power = max(x, np.float32(-20)) * np.float32(1 / math.log(2))  # keeps later products normal
    exponent = np.floor(power)
    fraction, mantissa = power - exponent, np.float32(0.01367031)
    for coefficient in (0.05174500, 0.24160436, 0.69297292, 1.00000349):
        mantissa = mantissa * fraction + np.float32(coefficient)
    return mantissa * np.int32((np.int32(exponent) + 127) << 23).view(np.float32)
