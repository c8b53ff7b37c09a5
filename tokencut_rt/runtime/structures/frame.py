"""A pipeline's input frames, and the stopwatch that times their stages."""

from dataclasses import dataclass
from time import perf_counter
from typing import TYPE_CHECKING, cast

import numpy as np

from tokencut_rt.kernels import Array, DeviceArray
from tokencut_rt.runtime.structures.boxes import Box

if TYPE_CHECKING:
    from tokencut_rt.runtime.depth.depth_map import DepthMap

RGB, BGR, GREY = (0, 1, 2), (2, 1, 0), (0, 0, 0)


@dataclass(frozen=True)
class Frame:
    """An upright image on the host or on a GPU."""

    pixels: Array  # uint8 (H, W, C)
    channels: tuple[int, int, int] = RGB  # the channel indices of red, green and blue

    @property
    def size_hw(self) -> tuple[int, int]:
        return self.pixels.shape[0], self.pixels.shape[1]

    @property
    def on_gpu(self) -> bool:
        return hasattr(self.pixels, "__cuda_array_interface__")

    @property
    def device_pixels(self) -> DeviceArray:
        """`pixels` typed as a GPU array. Valid only if `on_gpu`."""
        return cast(DeviceArray, self.pixels)

    def crop_to_box(self, xyxy: Box) -> "Frame":
        """Return a view of the pixels inside `xyxy`."""
        left, top, right, bottom = xyxy
        return Frame(self.pixels[top:bottom, left:right], self.channels)

    def copy_pixels(self) -> "Frame":
        return Frame(self.pixels.copy(), self.channels)

    def create_thumbnail(self, size: int, min_samples: int) -> np.ndarray:
        """Return float32 (size, size, 3) RGB, averaged from at least `min_samples` along each side.

        Subsampling first makes the cost independent of the frame size.
        """
        y_stride, x_stride = (max(1, length // min_samples) for length in self.size_hw)
        subsampled = Frame(self.pixels[::y_stride, ::x_stride], self.channels)
        return subsampled.to_rgb((size, size)).astype(np.float32)

    def to_rgb(self, size_hw: tuple[int, int] | None = None) -> np.ndarray:
        """Return contiguous RGB on the host, area-resized to `size_hw`. It may alias `pixels`."""
        pixels = self.device_pixels.get() if self.on_gpu else self.pixels
        size_hw = size_hw or self.size_hw
        if pixels.shape == (*size_hw, 3) and self.channels == RGB:
            return np.ascontiguousarray(pixels)
        from tokencut_rt.kernels.cpu.resize import resize_by_area

        return resize_by_area(pixels, self.channels, size_hw)


@dataclass(frozen=True)
class DecodedFrame:
    """A frame of a recording, with its frame number and time."""

    rgb: np.ndarray
    frame_number: int
    time_seconds: float
    source: str | None
    stamp: float | None = None  # the ROS header's timestamp, in seconds
    depth: "DepthMap | None" = None


class Stopwatch:
    """Accumulates the milliseconds spent in each stage, in `laps`."""

    def __init__(self) -> None:
        self.laps: dict[str, float] = {}
        self.restart_lap()

    def restart_lap(self) -> None:
        """Discard the time since the last lap, which was idle and belongs to no stage."""
        self._lap_start = perf_counter()

    def record_lap(self, stage: str) -> None:
        """Add the time since the last lap to `stage`."""
        now = perf_counter()
        self.laps[stage] = self.laps.get(stage, 0.0) + (now - self._lap_start) * 1e3
        self._lap_start = now

    def add_laps(self, laps: dict[str, float], image_count: int = 1) -> None:
        """Add the per-image mean of `laps`, which were measured for `image_count` images."""
        for stage, milliseconds in laps.items():
            self.laps[stage] = self.laps.get(stage, 0.0) + milliseconds / image_count
