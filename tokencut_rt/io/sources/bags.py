"""Reader for the frames of a ROS bag, each with its stamp and depth map."""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import TypeVar

from tokencut_rt.errors import TokenCutError
from tokencut_rt.io.decoding.lazy_frame import LazyFrame
from tokencut_rt.io.ros import storage, topics
from tokencut_rt.io.ros.camera import DepthConverter
from tokencut_rt.io.ros.images import get_image_size
from tokencut_rt.io.ros.messages import CameraMessage
from tokencut_rt.io.ros.pairing import (
    HISTORY_LENGTH,
    DepthHistory,
    DepthMessages,
    read_frame_id,
    read_stamp,
)
from tokencut_rt.io.ros.storage import BagMessage, BagStorage
from tokencut_rt.io.ros.transforms import StaticTransforms
from tokencut_rt.io.ros.video import ImageLoader, TopicDecoder
from tokencut_rt.io.sources.bag_topics import BagTopics
from tokencut_rt.io.sources.intrinsics import IntrinsicsLike, read_intrinsics
from tokencut_rt.io.sources.locations import BAG_SUFFIXES
from tokencut_rt.io.sources.paths import get_natural_sort_key
from tokencut_rt.runtime.depth.depth_map import DepthMap, validate_depth_unit
from tokencut_rt.runtime.structures.result import add_error_source

log = logging.getLogger(__name__)

T = TypeVar("T")
_MAX_STAMP_GAP_NS = 24 * 3600 * 10**9  # a longer gap is a clock adjustment, as after boot


@dataclass(frozen=True)
class _DepthLoader:
    """Creates a frame's depth map, or passes the error to `warn` and returns None."""

    converter: DepthConverter
    messages: DepthMessages
    image_frame: str
    load_image: ImageLoader
    warn: Callable[[TokenCutError], None]

    def __call__(self) -> DepthMap | None:
        size_hw = get_image_size(self.load_image())
        try:
            return self.converter.create_depth_map(self.messages, self.image_frame, size_hw)
        except TokenCutError as error:
            self.warn(error)
            return None


_PairedFrame = tuple[BagMessage, ImageLoader, _DepthLoader | None]


class Bag:
    """The frames of one image topic of a bag directory or file.

    `depth_topic` defaults to a depth topic that is aligned to the image or can be registered to it;
    "none" disables depth. A damaged bag yields its readable frames, and then raises `TokenCutError`.
    """

    def __init__(
        self, path: Path, topic: str | None = None, depth_topic: str | None = None
    ) -> None:
        self.path = path
        self._storage = BagStorage(_list_bag_files(path))
        self._topics = found = BagTopics(path, self._storage)
        if not found.image_topics and (errors := self._storage.open_errors):
            raise TokenCutError(f"{path} is not a readable bag: {_join_errors(errors)}")
        if not found.image_topics:
            raise TokenCutError(f"{path} has no frames: it has no image topic with messages")
        self._warned = False
        self.topic = found.resolve_topic("topic", topic) if topic else found.find_image_topic()
        self._converter: DepthConverter | None = None
        if depth_topic is None:
            self._converter = self._find_converter()
        elif depth_topic != "none":
            name = found.resolve_topic("depth_topic", depth_topic)
            try:
                self._converter = self._create_converter(name)
            except TokenCutError as error:
                raise add_error_source(str(path), error) from None

    @property
    def depth_topic(self) -> str | None:
        return self._converter.depth_topic if self._converter else None

    def __len__(self) -> int:
        """Return the message count. A video that starts between key frames has fewer frames."""
        return self._storage.message_counts[self.topic]

    def __iter__(self) -> Iterator[LazyFrame]:
        errors: list[str] = []
        clock, count = _StampClock(), 0
        for message, load, depth in self._read_pairs(errors):
            stamp = read_stamp(message.content)
            seconds = clock.to_seconds(stamp, message.log_time)
            yield LazyFrame(f"{self.path}/{count:06d}", seconds, load, stamp / 1e9, depth)
            count += 1
        if errors:
            raise TokenCutError(f"{self.path}: {_join_errors(errors)}; {count} frames were read")
        if not count:
            raise TokenCutError(f"{self.path} has no frames: {self.topic} has no key frame")
        if (lost := len(self) - count) > 0:
            log.warning("%s: %d of %d video packets produced no frame", self.path, lost, len(self))

    def _read_pairs(self, errors: list[str]) -> Iterator[_PairedFrame]:
        """Yield each frame after reading its depth image, which may be recorded before or after it."""
        decoder: TopicDecoder[BagMessage] = TopicDecoder()
        history = DepthHistory(needs_camera_info=False)
        handlers = self._connect_history(history, self.depth_topic) if self.depth_topic else []
        pending: deque[tuple[BagMessage, ImageLoader]] = deque()
        selected = {self.topic, *(name for name, _ in handlers)}
        for message in self._storage.read_messages(selected, errors):
            if message.topic == self.topic:
                pending += decoder.decode_message(message.content, message)
            for name, add_message in handlers:
                if message.topic == name:
                    add_message(message.content)
            while pending and (
                not handlers
                or len(pending) >= HISTORY_LENGTH
                or history.is_pair_final(read_stamp(pending[0][0].content))
            ):
                yield self._attach_depth(*pending.popleft(), history)
        for message, load in [*pending, *decoder.flush()]:
            yield self._attach_depth(message, load, history)

    def _connect_history(
        self, history: DepthHistory, depth_topic: str
    ) -> list[tuple[str, Callable[[CameraMessage], None]]]:
        """Return each topic with its method of `history`, and add the first calibrations to it."""
        info_topics = self._topics.find_info_topics(self.topic, depth_topic)
        methods = history.add_camera_info, history.add_depth_info
        handlers = [(name, add) for name, add in zip(info_topics, methods, strict=True) if name]
        for name, add_info in handlers:  # they may be recorded after the first images
            if first := self._topics.get_first_message(name):
                add_info(first)
        return [(depth_topic, history.add_depth), *handlers]

    def _attach_depth(
        self, message: BagMessage, load: ImageLoader, history: DepthHistory
    ) -> _PairedFrame:
        if not self._converter:
            return message, load, None
        try:
            pair = history.find_pair(read_stamp(message.content))
        except TokenCutError as error:
            self._warn_no_depth(error)
            return message, load, None
        load = cache(load)  # the depth map also loads the image, to compare sizes
        frame_id = read_frame_id(message.content)
        return (
            message,
            load,
            _DepthLoader(self._converter, pair, frame_id, load, self._warn_no_depth),
        )

    def _warn_no_depth(self, cause: object) -> None:
        if not self._warned:
            log.warning("%s: continuing without depth: %s", self.path, cause)
        self._warned = True

    def _find_converter(self) -> DepthConverter | None:
        errors = []
        for name in self._topics.list_depth_topics(self.topic):
            try:
                return self._create_converter(name)
            except TokenCutError as error:
                errors.append(error)
        if errors:
            self._warn_no_depth(errors[0])
        return None

    def _create_converter(self, depth_topic: str) -> DepthConverter:
        """Create the converter of `depth_topic`, or raise an error if it cannot be aligned."""
        transforms, get_first = StaticTransforms(), self._topics.get_first_message
        converter = DepthConverter(
            self.topic, depth_topic, transforms, topics.is_rectified(self.topic)
        )
        image, depth = get_first(self.topic), get_first(depth_topic)
        if image and depth and read_frame_id(image) != read_frame_id(depth):
            for message in self._storage.read_messages(self._topics.static_transform_topics, []):
                transforms.add_message(message.content)
            info_topic = self._topics.find_info_topics(self.topic, depth_topic)[1]
            messages = DepthMessages(depth, None, info_topic and get_first(info_topic))
            converter.find_transform(messages, read_frame_id(image))
        return converter


def override_bag_calibration(
    frames: Iterable[T], intrinsics: IntrinsicsLike | None, metres_per_unit: float | None
) -> Iterable[T]:
    """Return a bag's `frames` with another image calibration or depth unit. None keeps the bag's."""
    if intrinsics is None and metres_per_unit is None:
        return frames
    camera = None if intrinsics is None else read_intrinsics(intrinsics)
    unit = None if metres_per_unit is None else validate_depth_unit(metres_per_unit)

    def override_frame(frame: T) -> T:
        if isinstance(frame, LazyFrame) and isinstance(loader := frame.load_depth, _DepthLoader):
            converter = replace(loader.converter, camera=camera, metres_per_unit=unit)
            return replace(frame, load_depth=replace(loader, converter=converter))
        return frame

    return map(override_frame, frames)


class _StampClock:
    """Converts header stamps to seconds since the first frame.

    If the stamps do not increase, as when a driver leaves them at zero, the log time is used.
    """

    def __init__(self) -> None:
        self._origin = self._elapsed = 0
        self._log_time: int | None = None

    def to_seconds(self, stamp: int, log_time: int) -> float:
        if self._log_time is None:
            self._origin = stamp
        elif 0 < stamp - self._origin - self._elapsed < _MAX_STAMP_GAP_NS:
            self._elapsed = stamp - self._origin
        else:
            self._elapsed += max(0, log_time - self._log_time)
            if stamp:
                self._origin = stamp - self._elapsed
        self._log_time = log_time
        return self._elapsed / 1e9


def _list_bag_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if listed := storage.read_file_list(path):
        return listed
    names = {entry.name for entry in path.iterdir() if entry.name.endswith(BAG_SUFFIXES)}
    # A recorder that was killed during compression leaves both the original and a .zstd file.
    names -= {f"{name}.zstd" for name in names}
    return [path / name for name in sorted(names, key=get_natural_sort_key) if name[0] != "."]


def _join_errors(errors: Iterable[str]) -> str:
    return "; ".join(list(dict.fromkeys(errors))[:5])
