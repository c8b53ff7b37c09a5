"""Capture from USB and other V4L2 cameras through OpenCV."""

import logging
import math
import time
from dataclasses import dataclass
from functools import partial
from numbers import Integral, Real
from typing import TYPE_CHECKING

import numpy as np

from tokencut_rt.errors import SettingsError, TokenCutError, import_optional
from tokencut_rt.io.decoding.lazy_frame import LazyFrame
from tokencut_rt.io.sources.connection import Connection, FrameGenerator
from tokencut_rt.io.sources.locations import Source
from tokencut_rt.runtime.structures.geometry import check_pixel_limit

if TYPE_CHECKING:
    import cv2

log = logging.getLogger(__name__)

_MAX_FAILED_READS = 5  # consecutive; a corrupt MJPG frame fails one read, an unplugged camera all
_FPS_TOLERANCE = 0.02  # relative; accepts 29.97 for 30
_GREY_16_FOURCC = "Y16 "
_FOURCC_ALIASES = {"MJPEG": "MJPG", "YUY2": "YUYV"}


@dataclass(frozen=True)
class CameraMode:
    """The mode to request from a camera. A field that is None uses the driver's default."""

    size_wh: tuple[int, int] | None = None
    fps: float | None = None
    fourcc: str | None = None

    def __post_init__(self) -> None:
        if (size := self.size_wh) is not None:
            is_pair = isinstance(size, tuple | list) and len(size) == 2
            if not (is_pair and all(isinstance(side, Integral) and int(side) > 0 for side in size)):
                raise SettingsError(f"camera_size must be (width, height), got {size!r}")
            check_pixel_limit(size[1], size[0])
        if self.fps is not None and not (isinstance(self.fps, Real) and 0 < self.fps < math.inf):
            raise SettingsError(f"camera_fps must be a positive number, got {self.fps!r}")
        if self.fourcc is not None:
            code = _FOURCC_ALIASES.get(str(self.fourcc).upper(), str(self.fourcc).upper()).ljust(4)
            if not (len(code) == 4 and code.isascii() and code.strip().isalnum()):
                raise SettingsError(
                    f"camera_format must be a code such as MJPG, YUYV or Y16, got {self.fourcc!r}"
                )
            object.__setattr__(self, "fourcc", code)


def stream_camera(source: Source, mode: CameraMode, connection: Connection) -> FrameGenerator:
    device = int(source.location) if source.location.isdecimal() else source.location
    camera = import_optional("cv2").VideoCapture(device)
    try:
        if not camera.isOpened():
            raise TokenCutError("the device is absent or busy, or permission is denied")
        _set_mode(camera, mode)
        if mismatches := _find_mismatches(camera, mode):
            log.warning("%s does not support the mode: %s", source.name, "; ".join(mismatches))
        failure_count = 0
        while failure_count < _MAX_FAILED_READS and not connection.cancelled.is_set():
            success, pixels = camera.read()
            failure_count = 0 if success else failure_count + 1
            if success:
                yield LazyFrame(source.name, time.monotonic(), partial(_to_rgb, pixels))
        raise TokenCutError(f"{failure_count} consecutive reads failed")
    finally:
        camera.release()


def _to_rgb(pixels: np.ndarray) -> np.ndarray:
    return pixels[:, :, ::-1] if pixels.ndim == 3 else pixels


def _set_mode(camera: "cv2.VideoCapture", mode: CameraMode) -> None:
    """Set the format, size and rate in that order, because each limits the choices for the next."""
    cv2 = import_optional("cv2")
    if mode.fourcc:
        camera.set(cv2.CAP_PROP_FOURCC, cv2.VideoWriter_fourcc(*mode.fourcc))
    if mode.fourcc == _GREY_16_FOURCC:
        camera.set(cv2.CAP_PROP_CONVERT_RGB, 0)  # the conversion would truncate to 8 bits
    if mode.size_wh:
        camera.set(cv2.CAP_PROP_FRAME_WIDTH, mode.size_wh[0])
        camera.set(cv2.CAP_PROP_FRAME_HEIGHT, mode.size_wh[1])
    if mode.fps:
        camera.set(cv2.CAP_PROP_FPS, mode.fps)


def _find_mismatches(camera: "cv2.VideoCapture", mode: CameraMode) -> list[str]:
    """Describe each difference from `mode`. A driver silently selects its closest mode."""
    cv2, mismatches = import_optional("cv2"), []
    if mode.fourcc:
        code = int(camera.get(cv2.CAP_PROP_FOURCC)) % 2**32
        actual = code.to_bytes(4, "little").decode("ascii", "replace")
        if actual != mode.fourcc:
            mismatches.append(f"got {actual.strip()}, requested {mode.fourcc.strip()}")
    if mode.size_wh:
        size_properties = cv2.CAP_PROP_FRAME_WIDTH, cv2.CAP_PROP_FRAME_HEIGHT
        size_wh = tuple(round(camera.get(name)) for name in size_properties)
        if size_wh != tuple(mode.size_wh):
            mismatches.append("got {}x{}, requested {}x{}".format(*size_wh, *mode.size_wh))
    if mode.fps:
        fps = camera.get(cv2.CAP_PROP_FPS)
        if not math.isclose(fps, mode.fps, rel_tol=_FPS_TOLERANCE):
            mismatches.append(f"got {fps:g} fps, requested {mode.fps:g}")
    return mismatches
