"""Finite sources: videos, animations, directories of frames and bags."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from tokencut_rt.errors import SettingsError, TokenCutError
from tokencut_rt.io.decoding.image_files import decode_frames
from tokencut_rt.io.decoding.lazy_frame import LazyFrame
from tokencut_rt.io.decoding.scaling import PixelRange
from tokencut_rt.io.decoding.video_codec import SOFTWARE_DECODING, DecoderOptions
from tokencut_rt.io.sources.bags import override_bag_calibration
from tokencut_rt.io.sources.frame_range import (
    ALL_FRAMES,
    DEFAULT_FPS,
    FrameRange,
    SelectedImage,
    select_images,
)
from tokencut_rt.io.sources.frames import FrameLoader
from tokencut_rt.io.sources.images import get_image_name, is_path
from tokencut_rt.io.sources.intrinsics import IntrinsicsLike
from tokencut_rt.io.sources.locations import Source, SourceKind
from tokencut_rt.io.sources.network import read_url
from tokencut_rt.io.sources.paths import expand_glob, expand_image_path
from tokencut_rt.io.sources.prefetch import preload_image
from tokencut_rt.io.sources.resolve import open_images, resolve_source
from tokencut_rt.io.sources.video_reader import read_video
from tokencut_rt.runtime.pipelines.overlap import map_in_order, read_ahead
from tokencut_rt.runtime.structures.frame import DecodedFrame
from tokencut_rt.runtime.structures.result import add_error_source


def read_recording(
    source: str | os.PathLike[str] | int | Iterable[object],
    color: str = "rgb",
    topic: str | None = None,
    *,
    depth_topic: str | None = None,
    intrinsics: IntrinsicsLike | None = None,
    metres_per_unit: float | None = None,
    pixel_range: PixelRange | None = None,
    frame_range: FrameRange = ALL_FRAMES,
    worker_count: int = 0,
    decoder: DecoderOptions = SOFTWARE_DECODING,
) -> Iterator[DecodedFrame]:
    """Yield the readable frames in `frame_range`, and then raise a `TokenCutError` for any others.

    `source` is the name of a recording, or an iterable of images, which is iterated on the calling
    thread. Frames are decoded ahead on `worker_count` threads.
    """
    images = source
    if isinstance(images, str | os.PathLike | int):
        resolved = resolve_source(images)
        if resolved.kind is SourceKind.VIDEO and not resolved.path.is_file():
            worker_count = 0  # only the main thread's read from a pipe can be interrupted
        images = open_recording(resolved, topic, depth_topic, frame_range, decoder)
    is_list, is_opened = isinstance(images, list | tuple), images is not source
    selected = select_images(
        override_bag_calibration(images, intrinsics, metres_per_unit), frame_range
    )

    def is_transient(item: SelectedImage[object]) -> bool:
        """Return whether the caller's generator may reuse the array or the file of `item`."""
        return not (isinstance(item.image, LazyFrame) or (is_list and is_path(item.image)))

    def preload_frame(item: SelectedImage[object]) -> SelectedImage[object]:
        return replace(item, image=preload_image(item.image))

    if worker_count and is_opened and not is_list:
        # One thread demultiplexes and decodes in order. Any others convert colours.
        pool_size = worker_count - 1 if worker_count > 2 else 0
        preloaded = read_ahead(map_in_order(preload_frame, selected, pool_size))
    else:
        preloaded = map_in_order(preload_frame, selected, worker_count, runs_inline=is_transient)
    return _load_frames(preloaded, FrameLoader(color, pixel_range), copy=not (is_opened or is_list))


def open_recording(
    source: Source,
    topic: str | None = None,
    depth_topic: str | None = None,
    frame_range: FrameRange = ALL_FRAMES,
    decoder: DecoderOptions = SOFTWARE_DECODING,
) -> Iterable[LazyFrame] | list[Path]:
    """Return the frames of `source` without loading them. Iteration may raise `TokenCutError`.

    A video or an animation omits the frames outside `frame_range`. For any source, `select_images`
    then applies it.
    """
    if source.kind is SourceKind.URL:
        return read_url(source, frame_range, decoder)
    if source.kind is SourceKind.VIDEO:
        return read_video(source, frame_range, decoder)
    if source.kind is SourceKind.IMAGE:
        return _read_animation(source, frame_range)
    if source.kind is SourceKind.GLOB:
        matched = expand_glob(source.location)
        if matched and not any(any(expand_image_path(path)) for path in matched):
            raise TokenCutError(f"{source.name} matches {len(matched)} files, expected one video")
    images = open_images(source, topic, depth_topic)
    if isinstance(images, list) and (count := len({path.parent for path in images})) > 1:
        raise TokenCutError(f"{source.name} has frames in {count} directories, expected one")
    return images


def _read_animation(source: Source, frame_range: FrameRange) -> Iterator[LazyFrame]:
    seconds = 0.0
    try:
        frames = islice(decode_frames(source.location, frame_range.__contains__), frame_range.stop)
        for number, (pixels, duration) in enumerate(frames):
            if pixels is not None:
                yield LazyFrame(source.name, seconds, partial(np.asarray, pixels), number=number)
            seconds += duration or 1 / DEFAULT_FPS
    except TokenCutError as error:
        raise add_error_source(source.name, error) from None


def _load_frames(
    images: Iterable[SelectedImage[object]], loader: FrameLoader, copy: bool
) -> Iterator[DecodedFrame]:
    source_error = None
    try:
        for selected in images:
            number, seconds = selected.frame_number, selected.time_seconds
            if loaded := loader.load_frame(selected.image, number):
                # A generator may reuse its buffer while this frame is queued in a window.
                rgb = np.array(loaded.frame.to_rgb()) if copy else loaded.frame.to_rgb()
                name = get_image_name(selected.image)
                yield DecodedFrame(rgb, number, seconds, name, loaded.stamp, loaded.depth)
    except SettingsError:
        raise
    except TokenCutError as error:
        source_error = error
    loader.raise_errors(source_error)
