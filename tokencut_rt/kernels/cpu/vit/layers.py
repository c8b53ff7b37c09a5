"""Float32 operations that act on each token of a stack of panels independently."""

import numpy as np

from tokencut_rt.kernels.cpu.jit import compile_subroutine
from tokencut_rt.kernels.cpu.simd import Vector, from_bits, maximum, minimum, sqrt, to_int
from tokencut_rt.kernels.cpu.vit.panels import (
    LANES,
    load_row,
    splat,
    store_row,
)

EXPONENT_UNIT = 2**23  # doubling a float32 adds this to its bits
ONE_BITS = 127 * EXPONENT_UNIT  # float32 1.0
# Powers are clamped to 2**-60 and 2**60, since products of smaller ones are denormal, which is slow.
_MIN_BITS, _MAX_BITS = ONE_BITS - 60 * EXPONENT_UNIT, ONE_BITS + 60 * EXPONENT_UNIT
_GELU_LINEAR = -2 * np.sqrt(2 / np.pi) * np.log2(np.e) * EXPONENT_UNIT
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


@compile_subroutine
def approximate_exp2(biased: Vector) -> Vector:
    """Return 2**x to 0.4%, which is one step in 254, for x below 128.

    `biased` is x * EXPONENT_UNIT + ONE_BITS, which callers fold into their last multiply-add. Read
    as a float's bits, it is the power with a linear mantissa (Schraudolph, 1999). A quadratic in
    the mantissa corrects that.
    """
    bits = to_int(maximum(biased, _MIN_BITS))
    mantissa = from_bits(bits & (EXPONENT_UNIT - 1) | ONE_BITS)
    return from_bits(bits) * ((mantissa * 0.23377 - 0.6944) * mantissa + 1.45719)


@compile_subroutine
def apply_gelu(panels: np.ndarray, channel_count: int) -> None:
    """Apply the tanh approximation of GELU (Hendrycks and Gimpel, 2016) in place."""
    for index in range(len(panels)):
        panel = panels[index]
        for row in range(channel_count):
            values = load_row(panel, row)
            biased = (values * values * _GELU_CUBIC + _GELU_LINEAR) * values + ONE_BITS
            store_row(panel, row, values / (approximate_exp2(minimum(biased, _MAX_BITS)) + 1))


@compile_subroutine
def apply_layer_norm(panels: np.ndarray, norm: np.ndarray, epsilon: float, out: np.ndarray) -> None:
    """Normalise `panels` into `out`. `norm` is (2, channels): the gains and the biases."""
    width = panels.shape[1]
    for index in range(len(panels)):
        panel = panels[index]
        total = squares = splat(np.float32(0))
        for row in range(width):
            total = total + load_row(panel, row)
        mean = total / width
        for row in range(width):
            deviation = load_row(panel, row) - mean
            squares = deviation * deviation + squares
        scale = splat(np.float32(1)) / sqrt(squares / width + epsilon)
        for row in range(width):
            standardised = (load_row(panel, row) - mean) * scale
            store_row(out[index], row, standardised * norm[0, row] + norm[1, row])


@compile_subroutine
def add_residual(panels: np.ndarray, residuals: np.ndarray) -> None:
    for row in range(panels.size // LANES):
        store_row(panels, row, load_row(panels, row) + load_row(residuals, row))
