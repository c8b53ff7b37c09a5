"""Static int8 quantisation: symmetric, as TensorRT requires, with SmoothQuant for outlier channels."""

from dataclasses import dataclass

import numpy as np

_SMOOTHQUANT_ALPHA = 0.6  # how much of a channel's range migrates from activations to weights
_MIN_GELU_OUTPUT = -0.17


@dataclass(frozen=True)
class QuantisedLinear:
    """A linear layer in int8.

    y = dequantise(quantise(x * `smoothing_scale` + `shift`)) @ (`weight` * `weight_scales`) + `bias`
    """

    smoothing_scale: np.ndarray
    shift: float
    input_scale: float
    weight: np.ndarray  # int8 (inputs, outputs)
    weight_scales: np.ndarray
    bias: np.ndarray


def quantise_linear(
    weight: np.ndarray, bias: np.ndarray, input_ranges: np.ndarray, after_gelu: bool
) -> QuantisedLinear:
    """Quantise a linear layer, with one input scale and a weight scale per output channel.

    Args:
        weight: The float weights, (outputs, inputs).
        bias: The bias, (outputs,).
        input_ranges: The calibrated maximum magnitude of each input channel, (inputs,).
        after_gelu: Whether the input is the output of a GELU.
    """
    ranges, weight_ranges = _clamp_to_median(input_ranges), _clamp_to_median(np.abs(weight).max(0))
    smoothing_scale = weight_ranges ** (1 - _SMOOTHQUANT_ALPHA) / ranges**_SMOOTHQUANT_ALPHA
    smoothing_scale /= np.median(smoothing_scale)
    smoothed = (weight / smoothing_scale).T
    weight_scales = np.maximum(np.abs(smoothed).max(0), 1e-12) / 127
    quantised = np.ascontiguousarray(np.rint(smoothed / weight_scales), np.int8)

    # GELU's range is almost non-negative, so it is shifted down to use the negative levels too.
    maximum = float((ranges * smoothing_scale).max())
    minimum = _MIN_GELU_OUTPUT * float(smoothing_scale.max()) if after_gelu else -maximum
    input_scale = (maximum - minimum) / 254
    shift = -input_scale * round((maximum + minimum) / 2 / input_scale)
    bias = bias - shift * quantised.sum(0) * weight_scales
    return QuantisedLinear(smoothing_scale, shift, input_scale, quantised, weight_scales, bias)


def compute_query_key_scales(
    query_ranges: np.ndarray, key_ranges: np.ndarray
) -> tuple[np.ndarray, float]:
    """Return the query's per-channel smoothing scale, and the int8 scale of both query and key.

    The key is divided by the smoothing scale, which gives both the same ranges.
    """
    query, key = _clamp_to_median(query_ranges), _clamp_to_median(key_ranges)
    return np.sqrt(key / query), float(np.sqrt(query * key).max()) / 127


def compute_norm_smoothing_scale(
    gain: np.ndarray, bias: np.ndarray, weight: np.ndarray
) -> np.ndarray:
    """Return the per-channel scale for a layer norm's output. Divide the next `weight` by it.

    It needs no calibration, because the norm's `gain` and `bias` determine each channel's range.
    """
    ranges = _clamp_to_median(3 * np.abs(gain) + np.abs(bias))
    return np.sqrt(_clamp_to_median(np.linalg.norm(weight, axis=0)) / ranges)


def _clamp_to_median(ranges: np.ndarray) -> np.ndarray:
    """Raise small ranges to the median: a channel that was inactive in calibration may activate."""
    return np.maximum(ranges.astype(np.float32), float(np.median(ranges)) + 1e-9)
