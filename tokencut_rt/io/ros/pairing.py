"""Pairing of an image with its depth image and calibration by stamp, live or from a bag."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from tokencut_rt.errors import TokenCutError
from tokencut_rt.io.ros.messages import CameraInfo, CameraMessage, ImageMessage

DEFAULT_TOLERANCE_SECONDS = 0.1  # half the frame period at 5 fps
HISTORY_LENGTH = 30  # messages: one second at 30 fps


class DepthMessages(NamedTuple):
    """A depth image, with the calibrations of the image and of the depth if they were received."""

    depth: ImageMessage
    image_info: "CameraInfo | None"
    depth_info: "CameraInfo | None" = None


def read_stamp(message: CameraMessage) -> int:
    """Return the stamp of `message` in nanoseconds. The messages of foxglove_msgs have no header."""
    stamp = message.header.stamp if hasattr(message, "header") else message.timestamp
    return stamp.sec * 10**9 + stamp.nanosec


def read_frame_id(message: CameraMessage) -> str:
    """Return the frame id of `message`, without the leading slash that ROS 1 allows."""
    return getattr(message, "header", message).frame_id.lstrip("/")


class DepthHistory:
    """A camera's recent depth images and `CameraInfo` messages.

    Stamps are in nanoseconds, and `tolerance` is in seconds. If `needs_camera_info`, a pair is
    incomplete without the image's `CameraInfo`.
    """

    def __init__(
        self, tolerance: float = DEFAULT_TOLERANCE_SECONDS, needs_camera_info: bool = True
    ) -> None:
        self.tolerance, self._needs_camera_info = tolerance, needs_camera_info
        self._depths: deque[ImageMessage] = deque(maxlen=HISTORY_LENGTH)
        self._infos: deque[CameraInfo] = deque(maxlen=HISTORY_LENGTH)
        self._depth_infos: deque[CameraInfo] = deque(maxlen=HISTORY_LENGTH)

    def add_depth(self, message: ImageMessage) -> None:
        if self._depths and read_stamp(message) < read_stamp(self._depths[-1]):
            self._depths.clear()  # the clock jumped backwards, as when a bag loops
        self._depths.append(message)

    def add_camera_info(self, message: CameraInfo) -> None:
        self._infos.append(message)

    def add_depth_info(self, message: CameraInfo) -> None:
        self._depth_infos.append(message)

    def can_pair(self, stamp: int) -> bool:
        if not self._has_messages():
            return False
        return _get_gap_seconds(_find_nearest(self._depths, stamp), stamp) <= self.tolerance

    def is_pair_final(self, stamp: int) -> bool:
        """Return whether no future depth image can be closer to `stamp`."""
        if not self._has_messages():
            return False
        newest = read_stamp(self._depths[-1])
        period = newest - read_stamp(self._depths[-2]) if len(self._depths) > 1 else 0
        return stamp - newest <= min(period / 2, self.tolerance * 1e9)

    def find_pair(self, stamp: int) -> DepthMessages:
        """Return the depth image and the calibrations that are closest to `stamp`."""
        if not self._depths:
            raise TokenCutError("no depth image was received")
        depth = _find_nearest(self._depths, stamp)
        if (gap := _get_gap_seconds(depth, stamp)) > self.tolerance:
            raise TokenCutError(
                f"the nearest depth image is {gap:.3f} s from the image, "
                f"past the tolerance of {self.tolerance:g} s"
            )
        infos = self._infos, self._depth_infos
        return DepthMessages(depth, *(_find_nearest(i, stamp) if i else None for i in infos))

    def _has_messages(self) -> bool:
        return bool(self._depths and (self._infos or not self._needs_camera_info))


def _find_nearest(messages: Sequence[CameraMessage], stamp: int) -> CameraMessage:
    """Return the message closest to `stamp`. Ties go to the latest, for drivers with zero stamps."""
    return min(reversed(messages), key=lambda message: _get_gap_seconds(message, stamp))


def _get_gap_seconds(message: CameraMessage, stamp: int) -> float:
    return abs(read_stamp(message) - stamp) / 1e9
