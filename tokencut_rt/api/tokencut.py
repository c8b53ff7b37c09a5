"""`TokenCut`, the entry point of the Python API."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from numbers import Integral
from os import PathLike
from typing import Literal, overload

import numpy as np
from numpy.typing import ArrayLike
from typing_extensions import Unpack

from tokencut_rt.api.arguments import (
    locate_with_files,
    read_depth_arguments,
    read_prompts,
    read_region,
)
from tokencut_rt.api.background import open_background
from tokencut_rt.api.example_segmenter import ExampleSegmenter
from tokencut_rt.api.gallery import Gallery, open_gallery
from tokencut_rt.api.image_predictor import ImagePredictor
from tokencut_rt.api.input_types import (
    DepthLike,
    ImageLike,
    ImageSource,
    IntrinsicsLike,
    StreamSource,
)
from tokencut_rt.api.live_stream import LiveStream
from tokencut_rt.api.stream_options import StreamOptions
from tokencut_rt.api.stream_session import Follow, open_streams
from tokencut_rt.api.video import resolve_flow_path, select_decoder
from tokencut_rt.errors import SettingsError, TokenCutError
from tokencut_rt.io.sources.bags import override_bag_calibration
from tokencut_rt.io.sources.frame_range import FrameRange
from tokencut_rt.io.sources.images import is_path
from tokencut_rt.io.sources.prefetch import prefetch_images
from tokencut_rt.io.sources.recordings import read_recording
from tokencut_rt.io.sources.resolve import open_images
from tokencut_rt.io.sources.usb import CameraMode
from tokencut_rt.runtime.engines.base import Engine, GpuEngine
from tokencut_rt.runtime.engines.selection import open_engine
from tokencut_rt.runtime.engines.validation import create_probe_frame
from tokencut_rt.runtime.model_loading import load_model
from tokencut_rt.runtime.pipelines.base import Pipeline
from tokencut_rt.runtime.pipelines.batching import run_in_order
from tokencut_rt.runtime.pipelines.cpu import CpuPipeline
from tokencut_rt.runtime.pipelines.gpu.pipeline import GpuPipeline
from tokencut_rt.runtime.pipelines.overlap import count_workers
from tokencut_rt.runtime.settings import (
    ConfigureOptions,
    MaskLike,
    Settings,
    TokenCutOptions,
    is_positive_integer,
    validate_choice,
    validate_setting,
)
from tokencut_rt.runtime.structures.frame import Frame, Stopwatch
from tokencut_rt.runtime.structures.geometry import check_pixel_limit
from tokencut_rt.runtime.structures.prompt import PromptLike
from tokencut_rt.runtime.structures.result import Detections, DetectionsOrError, unwrap_or_raise
from tokencut_rt.runtime.structures.video_result import VideoDetections
from tokencut_rt.runtime.video.offline.methods import segment_recording
from tokencut_rt.runtime.video.offline.settings import VideoOptions, VideoSettings


class TokenCut:
    """Detects and segments objects in images, recordings and live streams, without labels.

    The first use of a backbone downloads it, and the first use of an engine builds and validates
    it. An instance is thread-safe, and is a context manager that calls `close` on exit. It pickles
    as its settings, so each process opens a separate engine.

    Args:
        preset: The defaults for all other settings. "default" runs the normalised cut with a
            foreground prior, and returns the main object or nothing. "fast" does the same at a long
            side of 320 pixels. "paper" reproduces the published method, and always returns one
            object. "objects" runs the detector, and returns every object. "best" returns the
            detector's most salient object, refined by a CRF.
        engine: The inference engine: "tensorrt", "cupy", "onnxruntime", "openvino", "torch" or
            "numba". "auto" selects one for this machine.
        precision: The backbone's arithmetic: "auto", "fp32", "fp16", "bf16" or "int8". None uses the
            preset's, which is "fp32" for "paper" and otherwise "auto".
        **options: Settings that override the preset, each documented in `TokenCutOptions`:
            `device`, `threads`, `backbone`, `heads`, `size`, `tau`, `method`, `detector`, `rank`,
            `prior`, `refine`, `split`, `solver`, `pixel_range`, `depth_range`, `gripper_width`,
            `roi`, `ignore`, `min_confidence`, `max_objects`, `min_area`, `max_area`, `background`,
            `tile_size`, `gallery` and `classes`.

    Attributes:
        preset: The name of the preset.
        settings: The settings in effect.
        model: The backbone, with the detector head if the method uses one.

    Raises:
        TokenCutError: A setting is invalid, or the model or the engine cannot be loaded.

    Example:
        ```python
        with TokenCut("objects", min_confidence=0.5) as cut:
            found = cut("desk.jpg")
            print(found.xyxy, found.confidence)
        ```
    """

    def __init__(
        self,
        preset: str = "default",
        engine: str = "auto",
        precision: str | None = None,
        **options: Unpack[TokenCutOptions],
    ) -> None:
        overrides = {**options} if precision is None else {**options, "precision": precision}
        self.__setstate__((preset, Settings.from_preset(preset, engine=engine, **overrides)))

    def __getstate__(self) -> tuple[str, Settings]:
        return self.preset, self.settings

    def __setstate__(self, state: tuple[str, Settings]) -> None:
        self.preset, self.settings = state
        region = read_region(self.settings.roi, self.settings.ignore)
        self.model = load_model(self.settings)
        engine = open_engine(self.model, self.settings)
        if isinstance(engine, GpuEngine):
            pipeline: Pipeline = GpuPipeline(engine, self.settings)
        else:
            pipeline = CpuPipeline(engine, self.settings)
        self._example_segmenter = (
            ExampleSegmenter(engine, self.settings) if self.model.detector else None
        )
        self.settings = self._resolve_gallery(self.settings)
        pipeline.configure(self.settings, region)
        pipeline.create_background = open_background(pipeline, self.settings)
        pipeline.locator = partial(locate_with_files, pipeline.locator)
        self._predictor: ImagePredictor | None = ImagePredictor(pipeline)

    def __call__(
        self,
        image: ImageLike,
        color: str = "rgb",
        *,
        point: ArrayLike | None = None,
        box: ArrayLike | None = None,
        mask: MaskLike | None = None,
        prompt: PromptLike | None = None,
        depth: DepthLike | None = None,
        intrinsics: IntrinsicsLike | None = None,
        metres_per_unit: float | None = None,
    ) -> Detections:
        """Detect the objects in one image.

        Each prompt selects one object, regardless of `min_confidence`, `max_objects` and the area
        limits, so an empty list selects none. The result has the objects of `point`, then `box`,
        `mask` and `prompt`, up to 1,000 in total. Further prompts on the same image reuse its
        features, and need no backbone pass.

        Args:
            image: A file path, a PIL image, or a host or GPU array of shape (H, W) or
                (H, W, 1, 3 or 4).
            color: The channel order of an array, "rgb" or "bgr".
            point: The (x, y) of a pixel on an object, or a list of them.
            box: The (left, top, right, bottom) of an object in pixels, or a list of them.
            mask: The (H, W) mask or mask file of an object, or a list of them.
            prompt: A `Prompt`, which joins several hints about one object, or a list of them.
            depth: A depth array or file, aligned to `image` and of the same size. It separates
                touching objects, and provides the result's `placement`.
            intrinsics: The camera of `depth`: (fx, fy, cx, cy), a 3 x 3 matrix, a `Camera`, or a
                calibration file of ROS, OpenCV, Open3D, RealSense, BOP or Kalibr.
            metres_per_unit: The unit of `depth`. It defaults to the calibration file's; without
                either, uint16 is millimetres and floats are metres.

        Returns:
            The objects' boxes, masks and confidences. It is empty if no object is found.

        Raises:
            TokenCutError: The image or the depth is unreadable or exceeds a size limit, or a prompt
                lies outside the image or the region.

        Example:
            ```python
            cup = cut("desk.jpg", point=(210, 140))
            cup.save("cup.jpg")
            ```
        """
        depth_factory = read_depth_arguments(depth, intrinsics, metres_per_unit)
        prompts = read_prompts(point, box, mask, prompt)
        return self._get_predictor().detect_objects(image, color, prompts, depth_factory)

    def configure(self, **changes: Unpack[ConfigureOptions]) -> None:
        """Change settings from the next image on, including in open streams.

        Args:
            **changes: New values for `depth_range`, `gripper_width`, `roi`, `ignore`,
                `min_confidence`, `max_objects`, `min_area`, `max_area`, `background`, `gallery` or
                `classes`, which `ConfigureOptions` documents.

        Raises:
            TokenCutError: Another setting is passed, or a value is invalid. Nothing changes then.
        """
        for name in changes:
            validate_choice("a keyword of configure()", name, ConfigureOptions.__annotations__)
        settings = replace(self.settings, **changes)
        region = read_region(settings.roi, settings.ignore)
        if changes.keys() & {"gallery", "classes"}:
            settings = self._resolve_gallery(settings)
        if "background" in changes:
            self.pipeline.create_background = open_background(self.pipeline, settings)
        self.pipeline.configure(settings, region)
        self.settings = settings

    def create_gallery(self, source: str | PathLike[str] | None = None) -> Gallery:
        """Create a gallery that reads its example images with this engine.

        To name objects with it, pass it as `gallery` to `configure` or to another `TokenCut`.

        Args:
            source: A gallery file, or a directory with a subdirectory of images for each class.
                The default, None, gives an empty gallery.

        Returns:
            The gallery.

        Raises:
            TokenCutError: The method is not the detector, or `source` cannot be read.

        Example:
            ```python
            gallery = cut.create_gallery()
            gallery.add_example("bolt", "tray.jpg", point=(210, 140))
            cut.configure(gallery=gallery)
            ```
        """
        return open_gallery(source, self.model, self._example_segmenter)

    @property
    def gallery(self) -> Gallery | None:
        """The gallery that names objects, or None. Its examples may change at any time."""
        gallery = self.settings.gallery
        return gallery if isinstance(gallery, Gallery) else None

    @overload
    def map(
        self,
        images: ImageSource,
        color: str = ...,
        *,
        return_errors: Literal[False] = ...,
        topic: str | None = ...,
        depth_topic: str | None = ...,
        intrinsics: IntrinsicsLike | None = ...,
        metres_per_unit: float | None = ...,
    ) -> Iterator[Detections]: ...
    @overload
    def map(
        self,
        images: ImageSource,
        color: str = ...,
        *,
        return_errors: bool,
        topic: str | None = ...,
        depth_topic: str | None = ...,
        intrinsics: IntrinsicsLike | None = ...,
        metres_per_unit: float | None = ...,
    ) -> Iterator[DetectionsOrError]: ...
    def map(
        self,
        images: ImageSource,
        color: str = "rgb",
        *,
        return_errors: bool = False,
        topic: str | None = None,
        depth_topic: str | None = None,
        intrinsics: IntrinsicsLike | None = None,
        metres_per_unit: float | None = None,
    ) -> Iterator[DetectionsOrError]:
        """Detect the objects in many images, with prefetched decoding and, on a GPU, batching.

        Args:
            images: A directory, a glob pattern, a ROS bag, or an iterable of images.
            color: The channel order of arrays, "rgb" or "bgr".
            return_errors: Whether an image that fails yields its `TokenCutError` instead of raising
                it, so that iteration continues.
            topic: The image topic of a ROS bag that has several.
            depth_topic: The depth topic of a ROS bag, or "none". Defaults to the aligned topic.
            intrinsics: The calibration of a ROS bag's images, which replaces its camera_info.
            metres_per_unit: The unit of a ROS bag's depth, if it is not millimetres or float metres.

        Returns:
            An iterator over one result for each image, in input order.

        Raises:
            TokenCutError: `images` cannot be opened or is a single image, or, unless
                `return_errors` is set, iteration reaches an image that fails.

        Example:
            ```python
            for found in cut.map("photos/"):
                print(found.source, found.xyxy)
            ```
        """
        predictor, threads = self._get_predictor(), self.settings.thread_count
        _validate_source("images", images)
        if isinstance(images, str | PathLike):
            images = open_images(images, topic, depth_topic)
        images = override_bag_calibration(images, intrinsics, metres_per_unit)
        is_stable = isinstance(images, Sequence) or hasattr(images, "shape")
        create_job = partial(predictor.create_batch_job, color=color, buffer_is_stable=is_stable)
        worker_count = count_workers(self.pipeline) or min(threads - 1, threads // 4 + 1)
        if self.settings.tile_size:  # each prefetched image would keep its full resolution
            worker_count = 0
        jobs = prefetch_images(create_job, images, worker_count)
        results = run_in_order(self.pipeline, jobs, reuses_buffers=not is_stable)
        return results if return_errors else (unwrap_or_raise(result) for result in results)

    def video(
        self,
        source: ImageSource,
        color: str = "rgb",
        *,
        point: ArrayLike | None = None,
        box: ArrayLike | None = None,
        mask: MaskLike | None = None,
        prompt: PromptLike | None = None,
        start: int = 0,
        stop: int | None = None,
        stride: int = 1,
        topic: str | None = None,
        depth_topic: str | None = None,
        intrinsics: IntrinsicsLike | None = None,
        metres_per_unit: float | None = None,
        **options: Unpack[VideoOptions],
    ) -> Iterator[VideoDetections]:
        """Segment or track the objects in every frame of a recording.

        With prompts, it follows the prompted objects. Without, the preset "objects" tracks every
        object, and the other presets segment the moving objects as one mask.

        Args:
            source: A video file or its URL, a directory of frames, a ROS bag, or an iterable of
                frames.
            color: The channel order of arrays, "rgb" or "bgr".
            point: The (x, y) of a pixel on the object to follow in the first frame, or a list.
            box: The (left, top, right, bottom) of the object in the first frame, or a list.
            mask: The (H, W) mask or mask file of the object in the first frame, or a list.
            prompt: A `Prompt` with several hints about the object in the first frame, or a list.
            start: The number of the first frame to process, from 0. Prompts refer to that frame.
            stop: The frame number to stop before, as in a slice. None reads to the end.
            stride: The step between the numbers of the processed frames. Each result keeps the
                `frame_number` and `time` that its frame has in the whole recording.
            topic: The image topic of a ROS bag that has several.
            depth_topic: The depth topic of a ROS bag, or "none". Defaults to the aligned topic.
            intrinsics: The calibration of a ROS bag's images, which replaces its camera_info.
            metres_per_unit: The unit of a ROS bag's depth, if it is not millimetres or float metres.
            **options: The settings of motion segmentation, each documented in `VideoOptions`:
                `flow`, `fusion`, `gap`, `graph`, `window` and `margin`.

        Returns:
            An iterator over one result for each frame. A result releases its image, which `plot()`
            needs, when the next result is requested.

        Raises:
            TokenCutError: An argument is invalid, or the source cannot be opened. If some frames are
                unreadable, it is raised after the results for all readable frames.

        Example:
            ```python
            for found in TokenCut("objects").video("clip.mp4"):
                print(found.frame_number, found.ids, found.xyxy)
            ```
        """
        self.settings.reject_tiles("a video")
        settings = VideoSettings.from_preset(self.preset, **options)
        _validate_source("source", source)
        prompts = read_prompts(point, box, mask, prompt)
        settings = resolve_flow_path(settings, self.pipeline.region)
        recording = read_recording(
            source,
            color,
            topic,
            depth_topic=depth_topic,
            intrinsics=intrinsics,
            metres_per_unit=metres_per_unit,
            pixel_range=self.settings.pixel_range,
            frame_range=FrameRange(start, stop, stride),
            worker_count=count_workers(self.pipeline),
            decoder=select_decoder(self.pipeline, is_live=False),
        )
        return segment_recording(self.pipeline, recording, settings, prompts)

    def stream(
        self,
        source: StreamSource,
        color: str = "rgb",
        *,
        point: ArrayLike | None = None,
        box: ArrayLike | None = None,
        mask: MaskLike | None = None,
        prompt: PromptLike | None = None,
        motion: bool = False,
        target_fps: float | None = None,
        every_frame: bool = False,
        topic: str | None = None,
        depth_topic: str | None = None,
        intrinsics: IntrinsicsLike | None = None,
        metres_per_unit: float | None = None,
        camera_size: tuple[int, int] | None = None,
        camera_fps: float | None = None,
        camera_format: str | None = None,
    ) -> LiveStream:
        """Track the objects in a live stream.

        Each inference takes the newest frame, and frames that arrived in the meantime are dropped.
        An iterable is processed frame by frame instead.

        Args:
            source: A camera index or device, a URL, a GStreamer pipeline, a recording, or an
                iterable of frames.
            color: The channel order of arrays, "rgb" or "bgr".
            point: The (x, y) of a pixel on the object to follow in the first frame, or a list.
            box: The (left, top, right, bottom) of the object in the first frame, or a list.
            mask: The (H, W) mask or mask file of the object in the first frame, or a list.
            prompt: A `Prompt` with several hints about the object in the first frame, or a list.
            motion: Whether the cut also uses optical flow from the previous frame, which costs a
                second backbone pass. The detector does not support it.
            target_fps: A frame rate to sustain by lowering the input size. None keeps the size fixed.
            every_frame: Whether inference runs in the background, while optical flow warps the latest
                masks to each frame.
            topic: The image topic of a ROS bag that has several.
            depth_topic: The depth topic of a ROS bag, or "none". Defaults to the aligned topic.
            intrinsics: The calibration of a ROS bag's images, which replaces its camera_info.
            metres_per_unit: The unit of a ROS bag's depth, if it is not millimetres or float metres.
            camera_size: The (width, height) to request from a USB camera.
            camera_fps: The frame rate to request from a USB camera.
            camera_format: The pixel format to request from a USB camera, such as "MJPG".

        Returns:
            An iterator over the results. Closing it from any thread, or leaving the loop over it,
            closes the source.

        Raises:
            TokenCutError: An argument is invalid, or the source cannot be opened or read.

        Example:
            ```python
            for found in cut.stream(0, target_fps=15):
                print(found.ids, found.xyxy, found.age)
            ```
        """
        follow = self.follower(color, motion=motion, target_fps=target_fps, every_frame=every_frame)
        _validate_stream_source("source", source)
        return follow.stream(
            source,
            point=point,
            box=box,
            mask=mask,
            prompt=prompt,
            topic=topic,
            depth_topic=depth_topic,
            intrinsics=intrinsics,
            metres_per_unit=metres_per_unit,
            camera=CameraMode(camera_size, camera_fps, camera_format),
        )

    def stream_many(
        self, sources: Iterable[StreamSource], color: str = "rgb", **options: Unpack[StreamOptions]
    ) -> LiveStream:
        """Track the objects in several live streams with this one model, in batches on a GPU.

        Each source has its own tracker and ids, and the sources take turns with their newest frames.
        One that stalls or fails is logged, and does not delay the others.

        Args:
            sources: The sources, each as for `stream`. An iterable is iterated on a separate thread.
            color: The channel order of arrays, "rgb" or "bgr".
            **options: The other keywords of `stream`, for every source, as `StreamOptions` describes.

        Returns:
            An iterator, for `for` or `async for`, that ends when every source has ended. A result's
            `source_index` is the index of its source in `sources`.

        Raises:
            TokenCutError: An argument is invalid. The errors of sources that fail later are raised
                after the last result.

        Example:
            ```python
            for found in cut.stream_many([0, "rtsp://camera/stream"]):
                print(found.source_index, found.ids, found.xyxy)
            ```
        """
        listed = list(sources) if isinstance(sources, Iterable) and not is_path(sources) else []
        if not listed:  # the value is not shown, because a URL may have a password
            received = type(sources).__name__
            raise SettingsError(f"sources must be a list of at least one source, got {received}")
        for index, source in enumerate(listed):
            _validate_stream_source(f"sources[{index}]", source)
        return open_streams(self.pipeline, listed, color, options)

    def stream_async(
        self, source: StreamSource, color: str = "rgb", **options: Unpack[StreamOptions]
    ) -> LiveStream:
        """Track the objects in a live stream as `stream` does, without blocking the event loop.

        Args:
            source: As for `stream`. An iterable is iterated on a separate thread.
            color: The channel order of arrays, "rgb" or "bgr".
            **options: The other keywords of `stream`.

        Returns:
            An asynchronous iterator over the results. `await` its `aclose()` from any task, or cancel
            the task that waits for a result, to close the source.

        Raises:
            TokenCutError: An argument is invalid, or the source cannot be opened or read.

        Example:
            ```python
            async with cut.stream_async(0) as stream:
                async for found in stream:
                    await publish(found.to_dict())
            ```
        """
        _validate_stream_source("source", source)
        return open_streams(self.pipeline, [source], color, options)

    def follower(
        self,
        color: str = "rgb",
        *,
        motion: bool = False,
        target_fps: float | None = None,
        every_frame: bool = False,
    ) -> Follow:
        """Create the tracker of one stream, for a program that receives its frames by callback.

        Args:
            color: The channel order of array frames, "rgb" or "bgr".
            motion: Whether the cut also uses optical flow from the previous frame, which costs a
                second backbone pass. The detector does not support it.
            target_fps: A frame rate to sustain by lowering the input size. None keeps the size fixed.
            every_frame: Whether inference runs in the background, while optical flow warps the latest
                masks to each frame.

        Returns:
            A `Follow` to call with each frame.

        Raises:
            TokenCutError: `target_fps` is not positive, or `motion` is set with the detector.
        """
        return Follow(self.pipeline, color, motion, target_fps, every_frame)

    def warmup(
        self, size_wh: tuple[int, int] = (640, 480), *, batches: bool = True, motion: bool = False
    ) -> None:
        """Compile kernels, build engines and capture CUDA graphs before the first real frame.

        Args:
            size_wh: The (width, height) of the frames in pixels.
            batches: Whether to prepare the batched inference of `map` and `video` too.
            motion: Whether to prepare streams with `motion=True` too.

        Raises:
            TokenCutError: `size_wh` is not two positive integers, or exceeds a size limit.
        """
        is_valid = len(size_wh) == 2 and all(map(is_positive_integer, size_wh))
        validate_setting("size_wh", size_wh, is_valid, "(width, height) in pixels")
        check_pixel_limit(size_wh[1], size_wh[0])
        frame = Frame(create_probe_frame()[0]).to_rgb((size_wh[1], size_wh[0]))
        geometry = self.pipeline.create_job(Frame(frame), Stopwatch()).geometry
        self.pipeline.prepare_geometry(geometry, batches=batches, motion=motion)
        predictor = ImagePredictor(self.pipeline, uses_background=False)  # the probe is no scene
        for color in ("rgb", "bgr"):
            found = predictor.detect_objects(frame, color, None, None)
            _ = found.mask, found.labels  # compiles the kernels that paint them
        if motion:
            with self.follower(motion=True) as follow:
                for shift in (0, 3, 6):
                    follow(np.roll(frame, shift, axis=1))

    @property
    def pipeline(self) -> Pipeline:
        """The CPU or GPU pipeline. Set its `profile` to True to time each stage on a GPU."""
        return self._get_predictor().pipeline

    @property
    def engine(self) -> Engine:
        """The selected inference engine, with its `name`, `precision` and `device`."""
        return self.pipeline.engine

    def close(self) -> None:
        """Release the engine and its buffers. Later inference raises a `TokenCutError`."""
        if self._predictor:
            self._predictor.pipeline.close()
        if self._example_segmenter:
            self._example_segmenter.close()
        self._predictor = None

    def __enter__(self) -> "TokenCut":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _resolve_gallery(self, settings: Settings) -> Settings:
        """Return `settings` with a `Gallery` in place of a path, after validating `classes`."""
        if settings.gallery is None:
            return settings
        gallery = open_gallery(settings.gallery, self.model, self._example_segmenter)
        if len(gallery):  # an empty gallery is about to get its classes
            gallery.validate_class_names("classes", settings.classes or ())
        return replace(settings, gallery=gallery)

    def _get_predictor(self) -> ImagePredictor:
        if self._predictor is None:
            raise TokenCutError("this TokenCut is closed; create a new one")
        return self._predictor


def _validate_stream_source(name: str, source: object) -> None:
    if not isinstance(source, Integral):
        _validate_source(name, source)


def _validate_source(name: str, source: object) -> None:
    """Reject a single image, whose rows would otherwise be iterated as separate images."""
    shape = tuple(getattr(source, "shape", ()))
    is_single_image = len(shape) == 2 or (len(shape) == 3 and shape[2] in (1, 3, 4))
    if is_single_image or not (is_path(source) or isinstance(source, Iterable)):
        received = type(source).__name__ + (f" of shape {shape}" if shape else "")
        raise TokenCutError(
            f"{name} must be a path or an iterable of images, got {received}; "
            "for one image, call cut(image)"
        )
