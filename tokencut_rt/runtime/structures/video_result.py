"""The results for the frames of a video or a live stream."""

from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from tokencut_rt.runtime.structures.frame import Frame
from tokencut_rt.runtime.structures.result import Detections, JsonObject

VideoT = TypeVar("VideoT", bound="VideoDetections")


@dataclass(eq=False, kw_only=True)
class VideoDetections(Detections):
    """The tracked objects of one frame of a recording.

    Example:
        ```python
        for found in cut.video("clip.mp4"):
            print(found.frame_number, found.ids, found.xyxy)
        ```
    """

    frame_number: int
    """The frame's index in its source, from 0."""
    time: float
    """Seconds since the first frame."""
    ids: NDArray[np.int64]
    """(n,) track ids from 1. An object keeps its id from frame to frame."""
    hidden: tuple[int, ...] = ()
    """The ids of the prompted objects that are not visible in this frame."""
    followed: tuple[int, ...] = ()
    """The ids of all prompted objects, visible or not. It is empty with automatic detection."""

    @classmethod
    def from_detections(cls: type[VideoT], detections: Detections, **extra: Any) -> VideoT:
        """Copy the fields of `detections`, and add or override those in `extra`."""
        inherited = {item.name: getattr(detections, item.name) for item in fields(Detections)}
        result = cls(**inherited | extra)
        if result.followed:
            visible_ids = set(result.ids.tolist())
            result.hidden = tuple(i for i in result.followed if i not in visible_ids)
        return result

    def to_dict(self) -> JsonObject:
        """Return `Detections.to_dict`, plus "frame", "time", "hidden" and each object's "id"."""
        record = super().to_dict()
        for item, track_id in zip(record["objects"], self.ids.tolist(), strict=True):
            item["id"] = track_id
        time, hidden = round(self.time, 6), list(self.hidden)
        return record | {"frame": self.frame_number, "time": time, "hidden": hidden}


@dataclass(eq=False, kw_only=True)
class LiveDetections(VideoDetections):
    """The tracked objects of one frame of a live stream, with its latency.

    Example:
        ```python
        for found in cut.stream(0):
            print(found.ids, f"{1e3 * found.age:.0f} ms")
        ```
    """

    capture_time: float
    """The `time.time()` at which this process received the frame."""
    age: float
    """Seconds from `capture_time` until this result was ready."""
    inference_age: float
    """The age of the last frame that the backbone processed. It exceeds `age` only with `every_frame`."""
    dropped: int
    """The number of frames dropped so far because a newer one had arrived."""
    frame: Frame = field(repr=False)
    source_index: int = 0
    """The index of the frame's source in the `sources` of `stream_many`."""

    @property
    def image(self) -> NDArray[np.uint8]:
        """The frame as upright (H, W, 3) RGB. With an iterable source, it may alias the input."""
        return self.frame.to_rgb()

    def to_dict(self) -> JsonObject:
        """Return `VideoDetections.to_dict`, plus "source_index", "capture_time", the ages and "dropped"."""
        ages = {"age": round(self.age, 6), "inference_age": round(self.inference_age, 6)}
        latency = {"capture_time": self.capture_time, **ages, "dropped": self.dropped}
        return super().to_dict() | {"source_index": self.source_index} | latency
