"""`Follow`, the tracking state of one source, and the opening of streams."""

from collections.abc import Sequence
from dataclasses import replace
from time import monotonic

from numpy.typing import ArrayLike

from tokencut_rt.api.arguments import read_depth_arguments, read_prompt, read_prompts, read_region
from tokencut_rt.api.input_types import DepthLike, ImageLike, IntrinsicsLike, StreamSource
from tokencut_rt.api.live_stream import LiveStream
from tokencut_rt.api.stream_options import StreamOptions
from tokencut_rt.api.stream_scheduler import StreamChannel, StreamScheduler
from tokencut_rt.api.video import select_decoder
from tokencut_rt.io.decoding.scaling import PixelScaler
from tokencut_rt.io.sources.capture import Capture
from tokencut_rt.io.sources.feeds import FeedOptions
from tokencut_rt.io.sources.images import to_frame
from tokencut_rt.io.sources.usb import CameraMode
from tokencut_rt.runtime.pipelines.base import Pipeline
from tokencut_rt.runtime.settings import MaskLike, RegionLike, reject_unknown_settings
from tokencut_rt.runtime.structures.frame import Stopwatch
from tokencut_rt.runtime.structures.prompt import Prompt, PromptLike, Prompts
from tokencut_rt.runtime.structures.region import Region
from tokencut_rt.runtime.structures.video_result import LiveDetections
from tokencut_rt.runtime.video.live.async_runner import AsyncRunner
from tokencut_rt.runtime.video.live.runner import LiveFrame, StreamRunner


class Follow:
    """Tracks objects through the frames of one stream. Create it with `TokenCut.follower`.

    Call it with each frame from one thread, or let `stream` read the frames. Any thread may call
    `choose`, `add_object`, `correct_object`, `remove_object`, `clear` and `set_roi`, which take
    effect at the next inference.

    Args:
        pipeline: The pipeline of the `TokenCut` that runs inference.
        color: The channel order of array frames, "rgb" or "bgr".
        motion: Whether the cut also uses optical flow from the previous frame.
        target_fps: The frame rate to which the input size adapts, or None for a fixed size.
        every_frame: Whether inference runs in the background, with its masks warped to each frame.
        source_count: The number of sources that take turns on the engine, each at `target_fps`.

    Example:
        ```python
        with TokenCut("objects") as cut, cut.follower(color="bgr") as follow:
            follow(first_frame, box=(40, 30, 160, 200))
            for frame in later_frames:
                print(follow(frame).xyxy)
        ```
    """

    def __init__(
        self,
        pipeline: Pipeline,
        color: str = "rgb",
        motion: bool = False,
        target_fps: float | None = None,
        every_frame: bool = False,
        source_count: int = 1,
    ) -> None:
        pipeline.settings.reject_tiles("a stream")
        self._pipeline, self._color = pipeline, color
        self._scaler = PixelScaler(pipeline.settings.pixel_range)
        self._runner = StreamRunner(pipeline, motion, target_fps, source_count)
        self._processor = AsyncRunner(self._runner) if every_frame else self._runner
        self._frame_count = 0

    def __call__(
        self,
        image: ImageLike,
        *,
        point: ArrayLike | None = None,
        box: ArrayLike | None = None,
        mask: MaskLike | None = None,
        prompt: PromptLike | None = None,
        depth: DepthLike | None = None,
        intrinsics: IntrinsicsLike | None = None,
        metres_per_unit: float | None = None,
    ) -> LiveDetections:
        """Process the next frame. Prompts replace the followed objects; an empty list leaves none.

        Args:
            image: The frame, in any form that `TokenCut.__call__` accepts.
            point: The (x, y) of a pixel on the object to follow, or a list of them.
            box: The (left, top, right, bottom) of the object to follow, or a list of them.
            mask: The (H, W) mask or mask file of the object to follow, or a list of them.
            prompt: A `Prompt` with several hints about one object, or a list of them.
            depth: A depth array or file, aligned to `image` and of the same size.
            intrinsics: The camera of `depth`: (fx, fy, cx, cy), a 3 x 3 matrix, a `Camera`, or a
                calibration file of ROS, OpenCV, Open3D, RealSense, BOP or Kalibr.
            metres_per_unit: The unit of `depth`. It defaults to the calibration file's; without
                either, uint16 is millimetres and floats are metres.

        Returns:
            The objects in the frame, with ids that persist across frames.

        Raises:
            TokenCutError: The frame or the depth is invalid, a prompt lies outside the region, or
                the previous background inference failed.
        """
        arrival_time, stopwatch = monotonic(), Stopwatch()
        prompts = read_prompts(point, box, mask, prompt)
        frame = to_frame(image, self._color, self._scaler)
        create_depth_map = read_depth_arguments(depth, intrinsics, metres_per_unit)
        depth_map = create_depth_map(frame.size_hw) if create_depth_map else None
        stopwatch.record_lap("load")
        number, seconds = self._frame_count, self._runner.get_elapsed_seconds(arrival_time)
        live_frame = LiveFrame(frame, number, arrival_time, seconds, stopwatch, depth_map, prompts)
        result = self._processor.process_frame(live_frame)
        self._frame_count += 1
        return result

    def stream(
        self,
        source: StreamSource,
        *,
        point: ArrayLike | None = None,
        box: ArrayLike | None = None,
        mask: MaskLike | None = None,
        prompt: PromptLike | None = None,
        topic: str | None = None,
        depth_topic: str | None = None,
        intrinsics: IntrinsicsLike | None = None,
        metres_per_unit: float | None = None,
        camera: CameraMode | None = None,
    ) -> LiveStream:
        """Read and process the frames of `source`, as `TokenCut.stream` does.

        Args:
            source: A camera index or device, a URL, a GStreamer pipeline, a recording, or an
                iterable of frames.
            point: The (x, y) of a pixel on the object to follow in the first frame, or a list.
            box: The (left, top, right, bottom) of the object in the first frame, or a list.
            mask: The (H, W) mask or mask file of the object in the first frame, or a list.
            prompt: A `Prompt` with several hints about one object, or a list of them.
            topic: The image topic of a ROS bag that has several.
            depth_topic: The depth topic of a ROS bag, or "none". Defaults to the aligned topic.
            intrinsics: The calibration of a ROS bag's images, which replaces its camera_info.
            metres_per_unit: The unit of a ROS bag's depth, if it is not millimetres or float metres.
            camera: The size, frame rate and pixel format to request from a USB camera.

        Returns:
            The results. Any thread may close them, which closes the source.

        Raises:
            TokenCutError: The source cannot be opened or read, or a prompt is invalid.
        """
        prompts = read_prompts(point, box, mask, prompt)
        camera = camera or CameraMode()
        options = FeedOptions(topic, depth_topic, intrinsics, metres_per_unit, camera=camera)
        return _create_stream([self], [source], prompts, options, iterates_inline=True)

    def choose(
        self,
        point: ArrayLike | None = None,
        box: ArrayLike | None = None,
        mask: MaskLike | None = None,
        prompt: PromptLike | None = None,
    ) -> None:
        """Queue prompts that select the objects to follow from the next inference on.

        If a prompt lies outside that frame or its region, the prompts are logged and discarded.

        Args:
            point: The (x, y) of a pixel on the object, or a list of them.
            box: The (left, top, right, bottom) of the object, or a list of them.
            mask: The (H, W) mask or mask file of the object, or a list of them.
            prompt: A `Prompt` with several hints about one object, or a list of them.

        Raises:
            TokenCutError: A prompt is malformed, or a mask file cannot be read.
        """
        self._runner.queue_prompts(read_prompts(point, box, mask, prompt))

    def add_object(self, prompt: Prompt, *, reference: LiveDetections | None = None) -> int:
        """Follow one more object from the next inference on, without disturbing the others.

        Automatic detection ends with the first followed object. A prompt that lies outside the frame
        or its region is logged and discarded.

        Args:
            prompt: The hints that select the object.
            reference: An earlier result of this stream, on whose image the prompt was made. That
                costs one more inference. By default, the prompt refers to the next frame.

        Returns:
            The object's id. An object that is already tracked automatically keeps its id.

        Raises:
            TokenCutError: `prompt` is not a `Prompt`, or has only negative points.

        Example:
            ```python
            cup_id = follow.add_object(Prompt(points=[(210, 140)]))
            ```
        """
        return self._runner.edits.add_object(read_prompt(prompt), reference)

    def correct_object(
        self, object_id: int, prompt: Prompt, *, reference: LiveDetections | None = None
    ) -> None:
        """Correct one object's mask at the next inference. The object keeps its id.

        Points add to the present mask, and negative points remove from it. A box, a mask, or points
        on a separate object replace it.

        Args:
            object_id: The id of a followed object, or of a tracked one, which is then followed.
            prompt: The hints that correct the mask.
            reference: As for `add_object`.

        Raises:
            TokenCutError: `object_id` is unknown, or `prompt` is not a `Prompt`.

        Example:
            ```python
            follow.correct_object(cup_id, Prompt(negative_points=[(250, 190)]))
            ```
        """
        self._runner.edits.correct_object(object_id, read_prompt(prompt), reference)

    def remove_object(self, object_id: int) -> None:
        """Stop following one object. After the last, nothing is reported until a prompt or `clear`.

        Args:
            object_id: One of `object_ids`.

        Raises:
            TokenCutError: `object_id` is not followed.
        """
        self._runner.edits.remove_object(object_id)

    @property
    def object_ids(self) -> tuple[int, ...]:
        """The ids of the followed objects, including hidden ones and those still queued."""
        return self._runner.edits.object_ids

    def clear(self) -> None:
        """Stop following the prompted objects, and resume the preset's automatic detection."""
        self._runner.queue_prompts(None)

    def set_roi(self, roi: RegionLike | None) -> None:
        """Override the `roi` setting for this stream.

        Args:
            roi: A box, a polygon, a mask, a mask file or a list of them. None restores the setting.
                A region that lies outside the frame is logged and discarded.

        Raises:
            TokenCutError: `roi` is malformed, or a mask file cannot be read.
        """
        self._runner.set_roi(read_region(roi).roi)

    @property
    def region(self) -> Region:
        """The `roi` and `ignore` shapes that apply to the next frame, after any `set_roi`."""
        return self._runner.region

    def close(self) -> None:
        """Wait for the background inference of `every_frame` to finish, if one is running."""
        self._processor.close()

    def __enter__(self) -> "Follow":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def open_streams(
    pipeline: Pipeline, sources: Sequence[StreamSource], color: str, options: StreamOptions
) -> LiveStream:
    """Open `sources`, each with a new `Follow`. Each iterable that may block gets its own thread."""
    reject_unknown_settings(options, StreamOptions.__annotations__)
    motion, every_frame = options.get("motion", False), options.get("every_frame", False)
    followers = [
        Follow(pipeline, color, motion, options.get("target_fps"), every_frame, len(sources))
        for _ in sources
    ]
    prompts = read_prompts(
        options.get("point"), options.get("box"), options.get("mask"), options.get("prompt")
    )
    camera = CameraMode(
        options.get("camera_size"), options.get("camera_fps"), options.get("camera_format")
    )
    feed_options = FeedOptions(
        options.get("topic"),
        options.get("depth_topic"),
        options.get("intrinsics"),
        options.get("metres_per_unit"),
        camera=camera,
    )
    return _create_stream(followers, sources, prompts, feed_options, iterates_inline=False)


def _create_stream(
    followers: Sequence[Follow],
    sources: Sequence[StreamSource],
    prompts: Prompts,
    options: FeedOptions,
    iterates_inline: bool,
) -> LiveStream:
    pipeline, color = followers[0]._pipeline, followers[0]._color
    decoder = select_decoder(pipeline, is_live=True)
    options = replace(options, pixel_range=pipeline.settings.pixel_range, decoder=decoder)
    capture = Capture(sources, color, options, iterates_inline)
    channels = [StreamChannel(follow._runner, follow._processor, prompts) for follow in followers]
    return LiveStream(StreamScheduler(pipeline, capture, channels), followers)
