"""Conversion of PyAV frames to arrays in display orientation."""

from typing import TYPE_CHECKING

import numpy as np

from tokencut_rt.runtime.structures.geometry import check_pixel_limit

if TYPE_CHECKING:
    import av

_RAW_PREFIXES = ("gray", "rgb", "bgr", "gbr")  # YUV always uses its full declared bit depth


def to_display_array(
    frame: "av.VideoFrame", pixel_aspect: float = 1.0, oriented_like: "av.VideoFrame | None" = None
) -> np.ndarray:
    """Convert `frame` to upright, square pixels: uint8 RGB, or uint16 for grey or RGB over 8 bits.

    The display matrix is that of `oriented_like`, and by default that of `frame`.
    """
    width = max(1, round(frame.width * pixel_aspect))
    check_pixel_limit(frame.height, width)
    pixels = frame.to_ndarray(width=width, format=_select_array_format(frame.format))
    return np.ascontiguousarray(_apply_display_matrix(pixels, oriented_like or frame))


def _select_array_format(pixel_format: "av.VideoFormat") -> str:
    if pixel_format.components[0].bits <= 8 or not pixel_format.name.startswith(_RAW_PREFIXES):
        return "rgb24"
    return "gray16le" if pixel_format.name.startswith("gray") else "rgb48le"


def _apply_display_matrix(pixels: np.ndarray, frame: "av.VideoFrame") -> np.ndarray:
    """Apply the display matrix, which maps (x, y) to (a x + c y, b x + d y): libavutil/display.h."""
    # `frame.side_data` creates a reference cycle, which retains frames until garbage collection.
    from av.sidedata.sidedata import SideDataContainer

    matrix = SideDataContainer(frame).get("DISPLAYMATRIX")
    if matrix is None:
        return pixels
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    x_sign, y_sign = a, d
    if abs(b) > abs(a):
        pixels = pixels.swapaxes(0, 1)
        x_sign, y_sign = c, b
    return pixels[:: -1 if y_sign < 0 else 1, :: -1 if x_sign < 0 else 1]
