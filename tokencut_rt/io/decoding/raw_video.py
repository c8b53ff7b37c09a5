"""Conversion of GStreamer's raw video buffers to arrays.

YUV is converted here, because `videoconvert` has rounding errors of up to five levels and would
also convert dropped frames. The layouts follow video-info.c in gst-plugins-base.
"""

import re
from dataclasses import dataclass

import numpy as np

from tokencut_rt.errors import import_optional
from tokencut_rt.runtime.structures.geometry import check_pixel_limit

_CHROMA_SUBSAMPLING = {"I420": (2, 2), "Y42B": (1, 2), "Y444": (1, 1)}  # vertical, horizontal
_PACKED_FORMATS: dict[str, tuple[np.dtype, int]] = {
    "RGB": (np.dtype("u1"), 3),
    "GRAY16_LE": (np.dtype("<u2"), 1),
}
COLOUR_FORMATS = ("RGB", *_CHROMA_SUBSAMPLING)

# The luma weights of red and blue, by GstVideoColorMatrix: FCC, BT.709, BT.601, SMPTE 240M, BT.2020.
_LUMA_WEIGHTS = {
    2: (0.30, 0.11),
    3: (0.2126, 0.0722),
    4: (0.299, 0.114),
    5: (0.212, 0.087),
    6: (0.2627, 0.0593),
}
_NAMED_MATRICES = {"bt709": 3, "bt601": 4, "smpte240m": 5, "bt2020": 6, "bt2100": 6}
_MAX_SD_HEIGHT = 576  # GStreamer assumes BT.601 for untagged video up to this height, else BT.709


@dataclass(frozen=True)
class RawVideoLayout:
    """The memory layout of one frame."""

    format: str
    size_hw: tuple[int, int]
    colorimetry: str

    @classmethod
    def from_caps(cls, caps: str) -> "RawVideoLayout":
        fields = dict(re.findall(r'([\w-]+)=\(\w+\)"?([^,"\s]+)', caps))
        size_hw = int(fields["height"]), int(fields["width"])
        check_pixel_limit(*size_hw)
        return cls(fields["format"], size_hw, fields.get("colorimetry", ""))

    @property
    def frame_bytes(self) -> int:
        return sum(rows * stride for rows, stride in self._get_plane_shapes())

    def decode_buffer(self, buffer: np.ndarray) -> np.ndarray:
        """Convert a `buffer` of `frame_bytes` bytes to (H, W, 3) RGB, or to (H, W, 1) 16-bit grey."""
        height, width = self.size_hw
        shapes = self._get_plane_shapes()
        starts = np.cumsum([rows * stride for rows, stride in shapes[:-1]], dtype=int)
        planes = list(map(np.reshape, np.split(buffer, starts), shapes))
        if self.format in _PACKED_FORMATS:
            dtype, channels = _PACKED_FORMATS[self.format]
            return planes[0].view(dtype)[:, : width * channels].reshape(height, width, channels)
        cv2 = import_optional("cv2")
        step_y, step_x = _CHROMA_SUBSAMPLING[self.format]
        chroma = (plane[:, : -(-width // step_x)] for plane in planes[1:])
        full = [planes[0], *(cv2.resize(plane, None, fx=step_x, fy=step_y) for plane in chroma)]
        yuv = cv2.merge([plane[:height, :width] for plane in full])
        return cv2.transform(yuv, self._compute_rgb_transform())

    def _get_plane_shapes(self) -> list[tuple[int, int]]:
        """Return the row count and the row stride in bytes of each plane."""
        height, width = self.size_hw
        if self.format in _PACKED_FORMATS:
            dtype, channels = _PACKED_FORMATS[self.format]
            return [(height, _round_up(width * channels * dtype.itemsize, 4))]
        step_y, step_x = _CHROMA_SUBSAMPLING[self.format]
        rows = _round_up(height, step_y)
        chroma = rows // step_y, _round_up(-(-width // step_x), 4)
        return [(rows, _round_up(width, 4)), chroma, chroma]

    def _compute_rgb_transform(self) -> np.ndarray:
        """Compute the 3 x 4 affine transform from (Y, U, V, 1) to RGB.

        `colorimetry` is either a name or has the form range:matrix:transfer:primaries.
        """
        full_range = self.colorimetry.startswith("1:")
        if ":" in self.colorimetry:
            matrix = int(self.colorimetry.split(":")[1])
        else:
            matrix = _NAMED_MATRICES.get(self.colorimetry.partition("-")[0], 0)
        if matrix not in _LUMA_WEIGHTS:
            matrix = _NAMED_MATRICES["bt601" if self.size_hw[0] <= _MAX_SD_HEIGHT else "bt709"]
        red, blue = _LUMA_WEIGHTS[matrix]
        luma = np.array([red, 1 - red - blue, blue])
        u_row, v_row = ([0, 0, 1] - luma) / (2 - 2 * blue), ([1, 0, 0] - luma) / (2 - 2 * red)
        to_yuv = np.array([luma, u_row, v_row])
        if not full_range:
            to_yuv *= np.array([[219], [224], [224]]) / 255
        to_rgb = np.linalg.inv(to_yuv)
        return np.column_stack([to_rgb, -to_rgb @ [0 if full_range else 16, 128, 128]])


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
