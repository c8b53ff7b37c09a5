"""The base class of the CPU pipeline and the GPU pipeline."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial

import numpy as np

from tokencut_rt.errors import SettingsError, TokenCutError
from tokencut_rt.kernels import Array, Kernels
from tokencut_rt.models.detector import DEFAULT_MIN_CONFIDENCE
from tokencut_rt.models.embedding_space import find_embedding_backbone
from tokencut_rt.runtime.background.models import SourceBackground
from tokencut_rt.runtime.cut.segmenter import CutSegmenter
from tokencut_rt.runtime.depth.depth_map import DepthMap
from tokencut_rt.runtime.depth.placement import locate_objects
from tokencut_rt.runtime.detector.segmenter import DetectorSegmenter
from tokencut_rt.runtime.engines.base import Engine
from tokencut_rt.runtime.pipelines.depth_stage import segment_with_depth
from tokencut_rt.runtime.pipelines.job import ImageJob
from tokencut_rt.runtime.pipelines.pixel_stage import apply_pixel_rules
from tokencut_rt.runtime.pipelines.recognition_stage import recognise_objects, select_classes
from tokencut_rt.runtime.recognition.embedding import get_embedder
from tokencut_rt.runtime.refine.refinement import refine_detections
from tokencut_rt.runtime.segmenter import Segmenter
from tokencut_rt.runtime.settings import Settings
from tokencut_rt.runtime.structures.engine_outputs import EngineOutputs, select_image_outputs
from tokencut_rt.runtime.structures.frame import Frame, Stopwatch
from tokencut_rt.runtime.structures.geometry import Geometry
from tokencut_rt.runtime.structures.grid_detections import GridDetections
from tokencut_rt.runtime.structures.prompt import ParsedPrompt, map_prompt_to_crop
from tokencut_rt.runtime.structures.region import Region
from tokencut_rt.runtime.structures.result import (
    Detections,
    DetectionsOrError,
    Locator,
    add_error_source,
)

PendingBatch = Callable[[], list[DetectionsOrError]]


class Pipeline(ABC):
    """Runs the engine, the segmenter and refinement on images.

    Attributes:
        profile: Set it to time each stage on a GPU, which adds a little latency. The CPU pipeline
            always times its stages.
        lookahead: The number of images that `run_in_order` may regroup into batches.
        max_pending_batches: The number of batches that may be submitted and not yet collected.
        video_batch_size: The number of video frames to pass to `compute_keys` at once.
        locator: The function that `Detections.locate` calls.
        create_background: Creates the background of one source, if `background` is set.
    """

    profile = False
    lookahead = 1
    max_pending_batches = 1
    video_batch_size = 1

    def __init__(self, engine: Engine, kernels: Kernels, settings: Settings) -> None:
        self.engine, self.kernels = engine, kernels
        self.segmenter: Segmenter = (
            DetectorSegmenter(settings)
            if engine.model.detector
            else CutSegmenter.from_model(kernels, settings, engine.model)
        )
        model = engine.model
        self.embedder = get_embedder(find_embedding_backbone(model)) if model.detector else None
        self.region = Region()
        self.locator: Locator = locate_objects
        self.create_background: Callable[[], SourceBackground] | None = None

    @property
    def settings(self) -> Settings:
        return self.segmenter.settings

    @property
    def cut_segmenter(self) -> CutSegmenter:
        """The segmenter, for code that only the cut can run."""
        if not isinstance(self.segmenter, CutSegmenter):
            raise SettingsError(f"this step requires the cut, got method={self.settings.method!r}")
        return self.segmenter

    def create_job(
        self,
        frame: Frame,
        stopwatch: Stopwatch,
        source: str | None = None,
        *,
        size: int | str | None = None,
        region: Region | None = None,
        prompts: Sequence[ParsedPrompt] = (),
        depth: DepthMap | None = None,
        timestamp: float | None = None,
        load_rgb: Callable[[], np.ndarray] | None = None,
    ) -> ImageJob:
        """Create the job for an uncropped `frame`. `size` and `region` override the settings."""
        crop = (region or self.region).get_crop(frame.size_hw)
        prompts = [map_prompt_to_crop(prompt, frame.size_hw, crop) for prompt in prompts]
        size, patch = size or self.settings.size, self.engine.model.architecture.patch
        if crop and size == "auto":  # a crop gets the input size that the full image would get
            size = max(Geometry.from_source_size(frame.size_hw, size, patch).input_hw)
        if crop:
            frame = frame.crop_to_box(crop.xyxy)
        geometry = Geometry.from_source_size(frame.size_hw, size, patch)
        guide = frame if self.settings.refine else None
        return ImageJob(
            frame,
            geometry,
            stopwatch,
            source,
            guide,
            crop=crop,
            prompts=prompts,
            depth=depth,
            timestamp=timestamp,
            load_rgb=load_rgb,
        )

    def prepare_geometry(
        self, geometry: Geometry, *, batches: bool = False, motion: bool = False
    ) -> None:
        """Warm up for single images of `geometry` and, if set, for `batches` and `motion`."""
        self.engine.prepare_shape(1, geometry.input_hw)

    def get_max_batch_size(self, job: ImageJob) -> int:
        return 1

    @abstractmethod
    def submit_batch(self, jobs: Sequence[ImageJob]) -> PendingBatch:
        """Start `jobs`, which share a patch grid. Return a function that waits for the results."""

    @abstractmethod
    def detect_candidates(self, job: ImageJob) -> GridDetections:
        """Run the engine and the segmenter on `job`, with no confidence threshold."""

    @abstractmethod
    def compute_keys(self, images: Sequence[Array]) -> list[Array]:
        """Return the keys, on the engine's device, of uint8 RGB `images` at the input size."""

    def select_device(self) -> AbstractContextManager[None]:
        """Return the context that array operations on the engine's outputs must run in."""
        return nullcontext()

    def run_engine(self, job: ImageJob) -> EngineOutputs:
        """Run the engine on `job`, and return its outputs without the batch axis."""
        pixels = job.frame.to_rgb(job.geometry.input_hw)
        job.stopwatch.record_lap("preprocess")
        outputs = self.engine.run(pixels[None])
        job.stopwatch.record_lap("backbone")
        return select_image_outputs(outputs, 0)

    def run_engine_batch(self, jobs: Sequence[ImageJob]) -> list[EngineOutputs]:
        """Apply `run_engine` to `jobs`, which share a patch grid. A GPU runs them as one batch."""
        return [self.run_engine(job) for job in jobs]

    def detect_candidates_batch(self, jobs: Sequence[ImageJob]) -> list[GridDetections]:
        """Apply `detect_candidates` to `jobs`, as `run_engine_batch` does."""
        return [self.detect_candidates(job) for job in jobs]

    def decode_outputs(self, outputs: EngineOutputs, job: ImageJob) -> GridDetections:
        """Return one object for each prompt, or all objects. Call it inside `select_device()`."""
        return self.segmenter.segment_image(outputs, job)

    def filter_detections(self, outputs: EngineOutputs, job: ImageJob) -> GridDetections:
        """Return the objects of `select_objects`, without unprompted ones outside `classes`."""
        detections = self.select_objects(outputs, job)
        return detections if job.prompts else select_classes(detections, self.settings)

    def select_objects(self, outputs: EngineOutputs, job: ImageJob) -> GridDetections:
        """Decode `outputs`, apply the job's depth and `min_confidence`, and recognise the objects."""
        settings, background = self.settings, None if job.prompts else job.background
        if background:  # the depth stage reads the candidates at the default confidence
            min_confidence = min(settings.min_confidence, DEFAULT_MIN_CONFIDENCE)
            outputs = background.suppress_candidates(outputs, min_confidence)
        detections = self.decode_outputs(outputs, job)
        if job.depth is not None:
            detections = segment_with_depth(job, outputs, detections, self.segmenter)
            detections = (
                background.filter_objects(outputs, detections) if background else detections
            )
        elif not job.prompts:
            detections = detections.filter_by_confidence(settings.min_confidence)
        return recognise_objects(job, outputs, detections, settings)

    def postprocess_detections(
        self, job: ImageJob, detections: GridDetections, is_followed: bool = False
    ) -> Detections:
        """Refine `detections` and map them to the full image. Call it inside `select_device()`.

        The area limits do not apply to objects that are prompted, or followed since their prompt.
        """
        geometry, settings = job.geometry, self.settings
        if settings.refine and job.guide and len(detections.masks) and not detections.packed_masks:
            detections = refine_detections(
                self.kernels, settings.refine, detections, job.guide, geometry, prompts=job.prompts
            )
            job.stopwatch.record_lap("refine")
        limits_area = settings.limits_area and not (job.prompts or is_followed)
        detections = apply_pixel_rules(job, detections, settings if limits_area else None)
        if job.crop:
            geometry = replace(geometry, source_hw=job.crop.image_hw, crop=job.crop.xyxy)
        result = Detections.from_grid_detections(
            detections, geometry, job.stopwatch.laps, job.source
        )
        result.stamp, result.depth, result.load_rgb = job.timestamp, job.depth, job.load_rgb
        result.locator = partial(
            self.locator, depth_range=settings.depth_range, gripper_width=settings.gripper_width
        )
        result.embedder = self.embedder
        result.camera_moved = bool(job.background and job.background.has_camera_moved)
        is_nonempty = result.xyxy[:, 2] > 0
        return result if np.count_nonzero(is_nonempty) == len(result) else result[is_nonempty]

    def create_detections(self, job: ImageJob, outputs: EngineOutputs) -> DetectionsOrError:
        """Run every stage after the engine, and return the result or the error."""
        job.stopwatch.restart_lap()
        try:
            with self.select_device():
                return self.postprocess_detections(job, self.filter_detections(outputs, job))
        except TokenCutError as error:
            return add_error_source(job.source, error)

    def configure(self, settings: Settings, region: Region) -> None:
        """Apply `region`, and `settings` that differ only in what `TokenCut.configure` sets."""
        self.segmenter = self.segmenter.with_settings(settings)
        self.region = region

    def close(self) -> None:  # noqa: B027
        """Release the resources that garbage collection would not."""
