"""Conversion of raw depth values to metres."""

import numpy as np

from tokencut_rt.kernels.cpu.jit import compile_kernel


@compile_kernel
def scale_depth(
    values: np.ndarray, unit: float, saturated: float, low: float, high: float, out: np.ndarray
) -> None:
    """Write flat `values` times `unit`, or 0 for `saturated` and for a result outside `low` to `high`."""
    for index in range(len(values)):
        value = np.float32(values[index])
        metres = value * np.float32(unit)
        is_in_range = (metres >= np.float32(low)) & (metres <= np.float32(high))  # false for NaN
        out[index] = metres if is_in_range & (value != np.float32(saturated)) else np.float32(0)
