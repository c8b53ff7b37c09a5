"""Real-time sources, each represented by a function that connects to it."""

import os
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from tokencut_rt.errors import SettingsError, import_optional
from tokencut_rt.io.decoding.lazy_frame import LazyFrame
from tokencut_rt.io.decoding.scaling import PixelRange
from tokencut_rt.io.decoding.video_codec import SOFTWARE_DECODING, DecoderOptions
from tokencut_rt.io.sources.bags import override_bag_calibration
from tokencut_rt.io.sources.connection import Connection, replay_in_real_time
from tokencut_rt.io.sources.frame_range import DEFAULT_FPS
from tokencut_rt.io.sources.frames import FrameLoader
from tokencut_rt.io.sources.gstreamer import check_pipeline, is_finite_pipeline, stream_pipeline
from tokencut_rt.io.sources.images import to_frame
from tokencut_rt.io.sources.intrinsics import IntrinsicsLike
from tokencut_rt.io.sources.locations import Source, SourceKind
from tokencut_rt.io.sources.network import check_scheme, stream_url
from tokencut_rt.io.sources.recordings import open_recording
from tokencut_rt.io.sources.usb import CameraMode, stream_camera

ImageGenerator = Generator[object, None, None]


@dataclass(frozen=True)
class Feed:
    name: str | None
    """The display name, with credentials redacted, or None for an iterable."""
    connect: Callable[[Connection], ImageGenerator] = field(repr=False)
    """Yields frames until the connection ends. A dropped frame is decoded but not converted."""
    is_live: bool = True


@dataclass(frozen=True)
class FeedOptions:
    topic: str | None = None
    depth_topic: str | None = None
    intrinsics: IntrinsicsLike | None = None
    metres_per_unit: float | None = None
    pixel_range: PixelRange | None = None
    camera: CameraMode = field(default_factory=CameraMode)
    decoder: DecoderOptions = SOFTWARE_DECODING


def open_feed(source: Source, options: FeedOptions) -> Feed:
    """Validate `source` and `options` as far as possible without connecting, and return a feed."""
    camera = options.camera
    if source.kind is SourceKind.CAMERA:
        import_optional("cv2")
        return Feed(source.name, partial(stream_camera, source, camera))
    if camera != CameraMode():
        raise SettingsError(f"camera size, fps and format require a USB camera, got {source.name}")
    if source.kind is SourceKind.URL:
        check_scheme(source)
        import_optional("av", "video")
        return Feed(source.name, partial(stream_url, source, options.decoder))
    if source.kind is SourceKind.PIPELINE:
        check_pipeline(source)
        return Feed(source.name, partial(stream_pipeline, source), not is_finite_pipeline(source))
    if source.kind is not SourceKind.GLOB and not os.path.lexists(source.location):
        raise SettingsError(f"{source.name}: no such file, and not a camera, URL or pipeline")
    if source.kind is SourceKind.VIDEO:
        import_optional("av", "video")
    images = open_recording(source, options.topic, options.depth_topic, decoder=options.decoder)
    frames = _read_files(images, options.pixel_range) if isinstance(images, list) else images
    frames = override_bag_calibration(frames, options.intrinsics, options.metres_per_unit)
    return Feed(source.name, partial(replay_in_real_time, frames), is_live=False)


def create_iterable_feed(images: Iterable[object]) -> Feed:
    """Return a feed that requests each image only when the previous one is finished."""

    def read_images(connection: Connection) -> ImageGenerator:
        connection.is_finite = True
        for image in images:
            connection.resumed.clear()
            yield image
            connection.resumed.wait()
            if connection.cancelled.is_set():
                return

    return Feed(None, read_images, is_live=False)


def _read_files(paths: list[Path], pixel_range: PixelRange | None) -> Iterator[LazyFrame]:
    """Read every file, so that an unreadable one is reported even if it would be dropped."""
    loader = FrameLoader("rgb", pixel_range, live=True)
    for index, path in enumerate(paths):
        if loaded := loader.load_frame(path, index):
            yield LazyFrame(str(path), index / DEFAULT_FPS, partial(to_frame, loaded.frame))
    loader.raise_errors()
