"""Selection of a recording's frames by `start`, `stop` and `stride`."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from numbers import Integral
from typing import Generic, TypeVar

from tokencut_rt.io.decoding.lazy_frame import LazyFrame
from tokencut_rt.runtime.settings import is_positive_integer, validate_setting

log = logging.getLogger(__name__)

Image = TypeVar("Image")
DEFAULT_FPS = 24  # for frames without timestamps


def _is_index(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 0


@dataclass(frozen=True)
class FrameRange:
    """The frame numbers of the slice `[start:stop:stride]`."""

    start: int = 0
    stop: int | None = None
    stride: int = 1

    def __post_init__(self) -> None:
        validate_setting("start", self.start, _is_index(self.start), "an integer of at least 0")
        is_valid = self.stop is None or (_is_index(self.stop) and self.stop >= self.start)
        validate_setting("stop", self.stop, is_valid, f"an integer of at least start={self.start}")
        is_valid = is_positive_integer(self.stride)
        validate_setting("stride", self.stride, is_valid, "a positive integer")

    def find_next_number(self, number: int) -> int | None:
        """Return the first selected frame number that is at least `number`, or None."""
        number = max(number, int(self.start))
        number += (int(self.start) - number) % int(self.stride)
        return number if self.stop is None or number < self.stop else None

    def __contains__(self, number: int) -> bool:
        return self.find_next_number(number) == number

    def count_frames(self, total: int) -> int:
        """Return the number of selected frames in a recording of `total` frames."""
        return len(range(total)[self.start : self.stop : self.stride])


ALL_FRAMES = FrameRange()


@dataclass(frozen=True)
class SelectedImage(Generic[Image]):
    """An image that is not loaded yet, with its number and time in the whole recording."""

    image: Image
    frame_number: int
    time_seconds: float


def select_images(
    images: Iterable[Image], frame_range: FrameRange
) -> Iterator[SelectedImage[Image]]:
    """Yield the `images` in `frame_range`, and request none after the last of them."""
    if frame_range.find_next_number(0) is None:
        return
    origin, is_empty = None, True
    for index, image in enumerate(images):
        number, seconds = index, index / DEFAULT_FPS
        if isinstance(image, LazyFrame) and image.number is not None:
            number, seconds = image.number, image.seconds
        elif isinstance(image, LazyFrame):
            origin = image.seconds if origin is None else origin
            seconds = image.seconds - origin
        if number in frame_range:
            is_empty = False
            yield SelectedImage(image, number, seconds)
        # A reader that skipped frames stops by itself, and then reports any damaged ones.
        if frame_range.find_next_number(index + 1) is None:
            return
    if is_empty and frame_range.start:
        log.warning("start=%d is past the last frame of the recording", frame_range.start)
