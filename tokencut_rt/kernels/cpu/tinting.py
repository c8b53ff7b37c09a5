"""Blending colours into an image under run-length encoded masks."""

import numpy as np

from tokencut_rt.kernels.cpu.jit import compile_kernel

_CHUNK_BYTES = 3 * 128


@compile_kernel
def tint_runs(
    runs: np.ndarray, offsets: np.ndarray, colours: np.ndarray, opacity: int, rgb: np.ndarray
) -> None:
    """Blend mask i's row of uint8 `colours` into `rgb`, by `opacity` out of 256. See `runs.py`."""
    lines = rgb.reshape(rgb.shape[0], rgb.shape[1] * 3)
    terms, weight = np.empty(_CHUNK_BYTES, np.uint16), np.uint16(256 - opacity)
    for index in range(len(offsets) - 1):
        for byte in range(_CHUNK_BYTES):  # repeating the colour lets the loop below vectorise
            terms[byte] = colours[index, byte % 3] * opacity + 128
        for run in runs[offsets[index] : offsets[index + 1]]:
            for start in range(3 * run[1], 3 * run[2], _CHUNK_BYTES):
                chunk = lines[run[0], start : min(start + _CHUNK_BYTES, 3 * run[2])]
                for byte in range(len(chunk)):
                    chunk[byte] = np.uint16(chunk[byte] * weight + terms[byte]) >> 8
