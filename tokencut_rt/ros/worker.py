"""The node's inference thread, which keeps subscription callbacks from blocking on a frame."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic
from typing import TYPE_CHECKING

import numpy as np
from typing_extensions import Unpack

from tokencut_rt.errors import TokenCutError
from tokencut_rt.io.ros import topics
from tokencut_rt.io.ros.camera import DepthConverter
from tokencut_rt.io.ros.images import get_image_size
from tokencut_rt.io.ros.pairing import DepthHistory, DepthMessages, read_frame_id, read_stamp
from tokencut_rt.io.ros.transforms import StaticTransforms
from tokencut_rt.io.ros.video import ImageLoader, TopicDecoder
from tokencut_rt.io.sources.intrinsics import read_intrinsics
from tokencut_rt.ros.parameters import NodeOptions
from tokencut_rt.ros.prompts import parse_correction, parse_prompt, parse_prompt_list
from tokencut_rt.runtime.depth.depth_map import DepthMap
from tokencut_rt.runtime.engines.validation import create_probe_frames
from tokencut_rt.runtime.settings import ConfigureOptions

if TYPE_CHECKING:
    from geometry_msgs.msg import Point
    from sensor_msgs.msg import CameraInfo, CompressedImage, Image
    from std_msgs.msg import Empty, Header, Int32, String
    from tf2_msgs.msg import TFMessage
    from vision_msgs.msg import BoundingBox2D

    from tokencut_rt.api.tokencut import TokenCut
    from tokencut_rt.runtime.structures.video_result import LiveDetections

_DEPTH_TIMEOUT_SECONDS = 0.5  # a driver publishes the image first, and then aligns the depth
_IMAGE_TIMEOUT_SECONDS = 3.0  # the diagnostics warn after this long without an image


def warm_up_pipeline(cut: TokenCut, options: NodeOptions) -> None:
    """Build the engine and compile the kernels, so that the first frames are not dropped."""
    width, height = options.warmup_size
    frame, depth = create_probe_frames((height, width))[0], None
    if options.use_depth:
        metres = np.ones((height, width), np.float32)
        metres[height // 3 : -height // 3, width // 3 : -width // 3] = 0.9
        depth = DepthMap.from_array(metres, (width, width, width / 2, height / 2), (height, width))
    background = cut.settings.background
    cut.configure(background=None)  # the probe would be reported as a moved camera
    try:
        cut.warmup(options.warmup_size, batches=False, motion=options.motion)
        with cut.follower() as follower:
            follower(frame, depth=depth).plot()  # this also computes any grasps and their order
    finally:
        cut.configure(background=background)


class InferenceWorker:
    """Runs a follower on the latest image, with its depth and the latest prompt.

    `publish` receives each image's header and result, and `warn` each warning. The `on_` methods
    are subscription callbacks.
    """

    def __init__(
        self,
        cut: TokenCut,
        options: NodeOptions,
        image_topic: str,
        depth_topic: str,
        publish: Callable[[Header, LiveDetections], None],
        warn: Callable[[str], None],
    ) -> None:
        self._cut, self._options = cut, options
        self._image_topic = image_topic
        rectified = options.rectified
        self._depth_converter = DepthConverter(
            image_topic,
            depth_topic,
            StaticTransforms(),
            topics.is_rectified(image_topic) if rectified == "auto" else bool(rectified),
            read_intrinsics(options.intrinsics) if options.intrinsics else None,
            options.metres_per_unit,
        )
        self._publish, self._warn = publish, warn
        self._follower = cut.follower(
            motion=options.motion,
            every_frame=options.every_frame,
            target_fps=options.target_fps or None,
        )
        self._decoder: TopicDecoder[Image | CompressedImage] = TopicDecoder()
        self._inference_lock = threading.Lock()

        self._frame_count = self._dropped_count = 0
        self._frame_ms, self._last_report_time, self._last_image_time = 0.0, monotonic(), -np.inf
        self._warning: str | None = None

        self._condition = threading.Condition()  # guards the next four attributes
        self._pending_frame: tuple[Image | CompressedImage, ImageLoader] | None = None
        self._depth_history = DepthHistory(options.depth_tolerance, not options.intrinsics)
        self._unpaired_stamp: int | None = None
        self._closed = False

        self._thread_error: Exception | None = None
        self._thread = threading.Thread(target=self._run_loop, name="tokencut-node", daemon=True)
        self._thread.start()

    def on_image(self, message: Image | CompressedImage) -> None:
        self._last_image_time = monotonic()
        try:
            frames = self._decoder.decode_message(message, message)
        except TokenCutError as error:
            self._report_warning(str(error))
            return
        with self._condition:
            for frame in frames:
                self._dropped_count += self._pending_frame is not None
                self._pending_frame = frame
            self._condition.notify()

    def on_depth(self, message: Image | CompressedImage) -> None:
        with self._condition:
            self._depth_history.add_depth(message)
            self._condition.notify()

    def on_camera_info(self, message: CameraInfo) -> None:
        with self._condition:
            self._depth_history.add_camera_info(message)
            self._condition.notify()

    def on_depth_info(self, message: CameraInfo) -> None:
        with self._condition:
            self._depth_history.add_depth_info(message)

    def on_static_transforms(self, message: TFMessage) -> None:
        self._depth_converter.transforms.add_message(message)

    def on_point(self, point: Point) -> None:
        with self._warn_on_error():
            self._follower.choose(point=(point.x, point.y))

    def on_box(self, box: BoundingBox2D) -> None:
        x, y, dx, dy = box.center.position.x, box.center.position.y, box.size_x / 2, box.size_y / 2
        with self._warn_on_error():
            self._follower.choose(box=(x - dx, y - dy, x + dx, y + dy))

    def on_prompt(self, message: String) -> None:
        with self._warn_on_error():
            self._follower.choose(prompt=parse_prompt_list(message.data))

    def on_add_object(self, message: String) -> None:
        with self._warn_on_error():
            self._follower.add_object(parse_prompt(message.data))

    def on_correct_object(self, message: String) -> None:
        with self._warn_on_error():
            self._follower.correct_object(*parse_correction(message.data))

    def on_remove_object(self, message: Int32) -> None:
        with self._warn_on_error():
            self._follower.remove_object(message.data)

    def on_clear(self, _: Empty) -> None:
        self._follower.clear()

    def configure(self, **settings: Unpack[ConfigureOptions]) -> None:
        """Apply `settings` between two frames."""
        with self._inference_lock:
            self._cut.configure(**settings)

    def collect_diagnostics(self) -> tuple[dict[str, object], str | None]:
        """Return the statistics and any warning since the last call. Re-raise a thread error."""
        if self._thread_error:
            raise self._thread_error
        now, warning = monotonic(), self._warning
        values = {
            "engine": self._cut.engine,
            "fps": round(self._frame_count / (now - self._last_report_time), 1),
            "frame ms": round(self._frame_ms, 2),
            "dropped": self._dropped_count,
        }
        self._frame_count, self._warning, self._last_report_time = 0, None, now
        if now - self._last_image_time > _IMAGE_TIMEOUT_SECONDS:
            warning = warning or f"no images on {self._image_topic}"
        return values, warning

    def close(self) -> None:
        """Finish the current frame and stop the thread."""
        with self._condition:
            self._closed = True
            self._condition.notify()
        self._thread.join()
        self._follower.close()

    @contextmanager
    def _warn_on_error(self) -> Iterator[None]:
        try:
            yield
        except TokenCutError as error:
            self._report_warning(str(error))

    def _report_warning(self, warning: str) -> None:
        self._warning = warning
        self._warn(warning)

    def _run_loop(self) -> None:
        try:
            while frame := self._wait_for_frame():
                with self._warn_on_error():
                    self._process_frame(*frame)
        except Exception as error:
            self._thread_error = error

    def _wait_for_frame(self) -> tuple[Image | CompressedImage, ImageLoader] | None:
        with self._condition:
            self._condition.wait_for(lambda: self._pending_frame or self._closed)
            frame, self._pending_frame = self._pending_frame, None
            return None if self._closed else frame

    def _process_frame(self, message: Image | CompressedImage, load_image: ImageLoader) -> None:
        image, depth = load_image(), None
        if self._options.use_depth:
            depth = self._get_depth_map(message, get_image_size(image))
        with self._inference_lock:
            result = self._follower(image, depth=depth)
        if result.camera_moved:
            self._report_warning(
                "the view does not match cut.background, so all objects are reported"
            )
        self._frame_count += 1
        self._frame_ms = result.timings["total"]
        self._publish(message.header, result)

    def _get_depth_map(
        self, image: Image | CompressedImage, size_hw: tuple[int, int]
    ) -> DepthMap | None:
        """Return an image's depth, or warn and return None: the masks are published regardless."""
        try:
            messages = self._wait_for_depth(read_stamp(image))
            return self._depth_converter.create_depth_map(messages, read_frame_id(image), size_hw)
        except TokenCutError as error:
            self._report_warning(f"no 3D results: {error}")
            return None

    def _wait_for_depth(self, stamp: int) -> DepthMessages:
        history = self._depth_history
        with self._condition:
            # Wait for late depth, but not if the depth topic has stopped: that would delay the masks.
            if self._unpaired_stamp is None or history.can_pair(self._unpaired_stamp):
                self._condition.wait_for(
                    lambda: history.is_pair_final(stamp) or self._closed, _DEPTH_TIMEOUT_SECONDS
                )
            self._unpaired_stamp = stamp  # remains set if `find_pair` raises
            pair = history.find_pair(stamp)
            self._unpaired_stamp = None
            return pair
