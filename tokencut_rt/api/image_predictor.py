"""Inference on single images, with a cache of the last engine outputs for further prompts."""

import os
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from tokencut_rt.api.arguments import DepthMapFactory, read_depth_arguments
from tokencut_rt.api.image_identity import compute_image_identity
from tokencut_rt.api.input_types import ImageLike
from tokencut_rt.errors import SettingsError, TokenCutError
from tokencut_rt.io.decoding.lazy_frame import LazyFrame
from tokencut_rt.io.decoding.scaling import PixelRange, PixelScaler
from tokencut_rt.io.source_image import read_source_image
from tokencut_rt.io.sources.images import get_image_name, is_path, to_frame
from tokencut_rt.runtime.depth.depth_map import DepthMap
from tokencut_rt.runtime.pipelines.background_stage import BackgroundStage
from tokencut_rt.runtime.pipelines.base import Pipeline
from tokencut_rt.runtime.pipelines.job import ImageJob
from tokencut_rt.runtime.pipelines.tiling import run_tiled_job
from tokencut_rt.runtime.structures.engine_outputs import EngineOutputs
from tokencut_rt.runtime.structures.frame import Frame, Stopwatch
from tokencut_rt.runtime.structures.prompt import ParsedPrompt, Prompts, map_prompt_to_crop
from tokencut_rt.runtime.structures.result import Detections, add_error_source, unwrap_or_raise
from tokencut_rt.runtime.structures.source_image import SourceLoader

_NO_PIXELS = Frame(np.zeros((0, 0, 3), np.uint8))


class _CachedImage(NamedTuple):
    key: Hashable
    size_hw: tuple[int, int]
    job: ImageJob  # its only pixels are a private copy of the guide, at the working size
    outputs: EngineOutputs


class ImagePredictor:
    """Creates and runs the jobs for single images. It is thread-safe."""

    def __init__(self, pipeline: Pipeline, uses_background: bool = True) -> None:
        self.pipeline = pipeline
        self._background = BackgroundStage(pipeline) if uses_background else None
        self._cached: _CachedImage | None = None

    def detect_objects(
        self, image: ImageLike, color: str, prompts: Prompts, depth: DepthMapFactory | None
    ) -> Detections:
        pipeline, stopwatch, name = self.pipeline, Stopwatch(), get_image_name(image)
        if prompts is not None:
            pipeline.settings.reject_tiles("prompts")
        is_tiled = pipeline.settings.tile_size is not None
        try:
            # On a GPU, a cache key would cost more than it saves.
            if is_tiled or (pipeline.engine.gpu and prompts is None):
                job = self._create_job(
                    image, color, self._load_frame(image, color), stopwatch, name, depth
                )
                result = (
                    run_tiled_job(pipeline, job) if is_tiled else pipeline.submit_batch([job])()[0]
                )
            else:
                job, outputs = self._compute_outputs(image, color, stopwatch, name, prompts, depth)
                result = pipeline.create_detections(job, outputs)
        except SettingsError:
            raise
        except TokenCutError as error:
            raise add_error_source(name, error) from error.__cause__
        detections = unwrap_or_raise(result)
        return detections if prompts or prompts is None else detections[:0]

    def create_batch_job(
        self, image: ImageLike, color: str, buffer_is_stable: bool
    ) -> ImageJob | TokenCutError:
        """Create a job for batched inference, or return the error for an unreadable image.

        Unless `buffer_is_stable`, the caller may reuse the array, so a job that waits in the queue
        holds a copy of the pixels, and its result holds no reference to the image.
        """
        stopwatch, name = Stopwatch(), get_image_name(image)
        try:
            job = self._create_job(image, color, self._load_frame(image, color), stopwatch, name)
        except SettingsError:
            raise
        except TokenCutError as error:
            return add_error_source(name, error)
        if not (buffer_is_stable or is_path(image) or isinstance(image, LazyFrame)):
            job = replace(job, load_rgb=None)
        if self.pipeline.settings.tile_size:  # tiles need every pixel, and their job is not queued
            return job
        if job.source:
            return job.resize_frames()  # so that large files are not queued at full resolution
        return job if buffer_is_stable or self.pipeline.lookahead == 1 else job.copy_frames()

    def _compute_outputs(
        self,
        image: ImageLike,
        color: str,
        stopwatch: Stopwatch,
        name: str | None,
        prompts: Prompts,
        depth: DepthMapFactory | None,
    ) -> tuple[ImageJob, EngineOutputs]:
        """Return the job and the engine's outputs, from the cache if it has this prompted image."""
        source = os.fspath(image) if is_path(image) else self._load_frame(image, color)
        key, cached = (compute_image_identity(source), self.pipeline.region), self._cached
        # Only prompted calls read the cache, so that benchmarks of plain calls time inference.
        if prompts is not None and key[0] and cached and cached.key == key:
            size_hw, crop = cached.size_hw, cached.job.crop
            job = replace(
                cached.job,
                stopwatch=stopwatch,
                source=name,
                prompts=[map_prompt_to_crop(prompt, size_hw, crop) for prompt in prompts],
                depth=_load_depth(image, size_hw, depth),
                timestamp=image.stamp if isinstance(image, LazyFrame) else None,
                load_rgb=self._create_rgb_loader(image, color, source),
            )
            stopwatch.record_lap("load")
            return job, cached.outputs
        frame = source if isinstance(source, Frame) else self._load_frame(source, color)
        job = self._create_job(image, color, frame, stopwatch, name, depth, prompts or ())
        outputs = self.pipeline.run_engine(job)
        if job.guide:
            job = replace(job, guide=Frame(job.guide.to_rgb(job.geometry.working_hw).copy()))
        stored = ImageJob(_NO_PIXELS, job.geometry, stopwatch, guide=job.guide, crop=job.crop)
        self._cached = _CachedImage(key, frame.size_hw, stored, outputs)
        return job, outputs

    def _create_job(
        self,
        image: ImageLike,
        color: str,
        frame: Frame,
        stopwatch: Stopwatch,
        name: str | None,
        depth: DepthMapFactory | None = None,
        prompts: Sequence[ParsedPrompt] = (),
    ) -> ImageJob:
        job = self.pipeline.create_job(
            frame,
            stopwatch,
            name,
            prompts=prompts,
            depth=_load_depth(image, frame.size_hw, depth),
            timestamp=image.stamp if isinstance(image, LazyFrame) else None,
            load_rgb=self._create_rgb_loader(image, color, frame),
        )
        stopwatch.record_lap("load")
        return self._background.attach_background(job, frame) if self._background else job

    def _load_frame(self, image: ImageLike, color: str) -> Frame:
        return to_frame(image, color, PixelScaler(self.pipeline.settings.pixel_range))

    def _create_rgb_loader(self, image: ImageLike, color: str, frame: ImageLike) -> SourceLoader:
        """Return a result's `load_rgb`, which decodes a file or a `LazyFrame` again on demand."""
        pixel_range = self.pipeline.settings.pixel_range
        if is_path(image):
            image = os.path.abspath(os.path.expanduser(image))
        load_rgb: Callable[[], np.ndarray] = partial(_read_rgb, image, pixel_range)
        if isinstance(frame, Frame) and not (is_path(image) or isinstance(image, LazyFrame)):
            load_rgb = frame.to_rgb
        return SourceLoader(load_rgb, partial(read_source_image, image, color, pixel_range))


def _load_depth(
    image: ImageLike, size_hw: tuple[int, int], depth: DepthMapFactory | None
) -> DepthMap | None:
    """Return the map that `depth` creates or, by default, that of a `LazyFrame`."""
    if not depth and isinstance(image, LazyFrame) and image.load_depth:
        depth = read_depth_arguments(image.load_depth())
    return depth(size_hw) if depth else None


def _read_rgb(image: ImageLike, pixel_range: PixelRange | None) -> np.ndarray:
    return to_frame(image, "rgb", PixelScaler(pixel_range)).to_rgb()
